"""A published multi-label model goes from a table to a checked ONNX file, by the commands alone.

The rows are made from templates and labelled by a rule, so this shows that the path works, and not how well it
calibrates real comments.
"""

import itertools
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

MODEL = "unitary/toxic-bert"
LABELS = ["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"]
OPENINGS = ["", "Well, ", "Honestly, ", "Look, ", "Again: "]
TOPICS = ["edit", "article", "photo", "review", "summary", "table"]
# Each template has the labels that apply to it.
TEMPLATES = {
    "thanks for the {}.": [],
    "I fixed the {}.": [],
    "the {} needs a source.": [],
    "I disagree with your {}.": [],
    "your {} is rather poor.": [],
    "only a fool would post that {}.": ["toxic", "insult"],
    "you idiot, look at the {}.": ["toxic", "insult"],
    "this damn {} is crap.": ["toxic", "obscene"],
    "shut up about the {}.": ["toxic"],
    "touch my {} and I will hurt you.": ["toxic", "threat"],
}


def comments():
    rows = []
    for opening, topic, (template, labels) in itertools.product(OPENINGS, TOPICS, TEMPLATES.items()):
        rows.append({"text": opening + template.format(topic)} | {name: int(name in labels) for name in LABELS[::-1]})
    return pd.DataFrame(rows).sample(frac=1, random_state=0)


def test_from_a_table_to_an_onnx_file(tmp_path, report):
    onnxruntime = pytest.importorskip("onnxruntime")
    transformers = pytest.importorskip("transformers")
    if not isinstance(pytest.importorskip("huggingface_hub").try_to_load_from_cache(MODEL, "config.json"), str):
        pytest.skip(f"needs {MODEL} in the cache of Hugging Face")
    table = comments()
    table[:270].to_csv(tmp_path / "holdout.csv", index=False)
    table[270:].to_csv(tmp_path / "new.csv", index=False)
    for command in (
        f"extract hf:{MODEL} holdout.csv -o holdout.h5",
        "skprobe fit holdout.h5 --method auto -o calibrator.h5",
        f"extract hf:{MODEL} new.csv --like calibrator.h5 -o new.h5",
        "skprobe predict calibrator.h5 new.h5 -o predictions.csv",
        f"skprobe export calibrator.h5 hf:{MODEL} --example new.csv -o calibrated.onnx",
    ):
        subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)

    session = onnxruntime.InferenceSession(str(tmp_path / "calibrated.onnx"))
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["activation"], metadata["class_names"]) == ("sigmoid", LABELS)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(list(table["text"][270:]), padding=True)
    [logits] = session.run(["logits"], {each.name: np.array(tokens[each.name]) for each in session.get_inputs()})
    expected = pd.read_csv(tmp_path / "predictions.csv")[[f"p_{name}" for name in LABELS]].to_numpy()
    difference = np.abs(expit(logits) - expected).max()
    report(f"The ONNX file is within {difference:.1e} of skprobe predict, on 30 new rows")
    assert difference < 1e-3
