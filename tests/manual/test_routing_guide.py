"""The commands and the code of docs/guides/routing.md, as they are written, on a tiny random encoder."""

import re
from pathlib import Path

import numpy as np
import pytest

import skprobe
from tests.manual.pages import read, run_commands

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")]

# The requests of each label draw on words of their own, so that even a random encoder tells them apart.
WORDS = {"praise": ["good", "fine"], "blame": ["bad", "dull"], "story": ["film", "plot"], "oos": ["very", "not"]}


def requests(n_rows, frequencies, seed):
    """Return a table of texts, which are all different, and their labels."""
    import pandas as pd

    random = np.random.default_rng(seed)
    labels = random.choice(list(WORDS), n_rows, p=frequencies)
    texts = [" ".join(random.choice(WORDS[label], random.integers(12, 24))) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels}).drop_duplicates()


def test_an_intent_router(tmp_path, monkeypatch):
    for package in ("sentence_transformers", "onnxruntime", "pandas"):
        pytest.importorskip(package)
    from tests import hugging_face as hf

    monkeypatch.chdir(tmp_path)
    folder = hf.saved(tmp_path / "tiny", hf.bert(num_hidden_layers=1, hidden_size=16).bert, hf.tokenizer())
    traffic = [0.3, 0.3, 0.3, 0.1]
    requests(90, [1 / 3, 1 / 3, 1 / 3, 0], seed=0).to_csv("train.csv", index=False)
    requests(700, traffic, seed=1).to_csv("holdout.csv", index=False)
    new = requests(200, traffic, seed=2)
    new[["text"]].to_csv("new.csv", index=False)

    page = read("docs/guides/routing.md").replace("sentence-transformers/all-MiniLM-L6-v2", folder)
    names = {"__name__": "page"}
    for language, code in re.findall("^```(sh|python)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "sh":
            run_commands(code)
        elif "def build" in code:
            Path("router.py").write_text(code)
        else:
            exec(code, names)

    served = np.array(names["route"](new["text"].tolist()))
    is_accepted = np.array([intent is not None for intent in served])
    assert is_accepted.mean() > 0.6
    # A tenth of the requests are out of scope, so a router that accepted them would be far above this.
    assert np.mean(served[is_accepted] != new["label"][is_accepted]) < 0.05
    X_new, _ = skprobe.load_cache("new.h5")
    assert np.mean(is_accepted == skprobe.load("policy.h5").accept(X_new)) > 0.98
    assert np.mean(is_accepted == names["policy"].accept(names["X_new"])) > 0.9
    assert set(names["routed"]) == {"praise", "blame", "story"}
