"""The commands and the code of docs/guides/responses.md, as they are written, on a tiny random model."""

import numpy as np
import pytest

import skprobe
from extract import extract_activations
from tests.language_models import TEXTS, language_model, saved, tiny_tokenizer
from tests.manual.pages import read, run_page

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")]


def test_from_questions_to_a_served_policy(tmp_path, monkeypatch):
    pd = pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    model = language_model("gpt2", vocab_size=len(tiny_tokenizer()), n_layer=1, n_positions=128)
    folder = saved(tmp_path / "tiny", model)
    words = " ".join(TEXTS).split()
    random = np.random.default_rng(0)
    questions = [" ".join(random.choice(words, 4)) for _ in range(160)]
    questions, new_questions = questions[:120], questions[120:]
    prompt = "Q: What gas do plants take in?\nA: carbon dioxide\nQ: {question}\nA:"
    responses = extract_activations(folder, questions, prompt=prompt, generate=16, progress=False)[0].responses
    answers = [response if response and row % 2 else "zebra" for row, response in enumerate(responses)]
    pd.DataFrame({"question": questions, "answer": answers}).to_csv("questions.csv", index=False)
    pd.DataFrame({"question": new_questions}).to_csv("new.csv", index=False)

    names = run_page(read("docs/guides/responses.md").replace("HuggingFaceTB/SmolLM2-360M-Instruct", folder))

    generated, y = skprobe.load_cache("holdout.h5")
    judged, judged_y = skprobe.load_cache("judged.h5")
    assert y.tolist() == judged_y.tolist() == names["y"].tolist() == [answer != "zebra" for answer in answers]
    np.testing.assert_allclose(judged.logits, generated.logits, rtol=1e-5)
    new, _ = skprobe.load_cache("new.h5")
    served = names["answer"](new_questions[0])
    assert served["text"] == new.responses[0]
    assert served["probability"] == pytest.approx(skprobe.load("policy.h5").predict_proba(new)[0, 1], abs=1e-3)
    assert names["scored"]["text"] == "honey"
