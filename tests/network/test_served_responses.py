"""Serving and exporting a calibrator of responses. Every way must give what extraction and `predict_proba` do."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.frozen import FrozenEstimator

import skprobe
from extract import extract_activations
from skprobe import CalibratedModel, DecisionPolicy, ProbeScalingCalibrator, calibrated_pipeline
from skprobe.network.inputs import Inputs
from skprobe.network.loading import load_model
from skprobe.network.loading.prompts import scoring_responses
from tests.language_models import TEXTS, language_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

PROMPT = "Q: {question}\nA:"
TOKENIZER = tiny_tokenizer()
QUESTIONS = [f"{text[:24]} {number}" for number in range(10) for text in TEXTS]


def extract(model, data, **options):
    return extract_activations(model, data, tokenizer=TOKENIZER, dtype="float32", progress=False, **options)[0]


def fitted(family, **config):
    """Return a tiny model, the rows of its own responses, and a calibrator that leans on their hidden layers."""
    model = language_model(family, vocab_size=len(TOKENIZER), **config)
    X = extract(model, QUESTIONS, prompt=PROMPT, generate=4, blocks=["layers.1.*", "statistics"])
    feature = X.block("layers.1.mean")[:, 0]
    y = feature.argsort().argsort() >= len(X) // 2
    return model, X, ProbeScalingCalibrator().fit(X, y.astype(int))


@pytest.mark.parametrize(
    ("family", "config", "n_rereads"),
    [
        ("gpt2", {}, 0),
        ("bart", {}, 0),
        ("gemma2", {"sliding_window": 4, "tie_word_embeddings": False}, 1),  # Its cache forgets the prompt.
    ],
)
def test_the_pipeline_gives_what_scoring_its_text_does(family, config, n_rereads):
    model, X, calibrator = fitted(family, **config)
    expected = calibrator.predict_proba(X[:6])[:, 1]
    assert np.ptp(expected) > 0.05
    widths = []
    first_layer = model.get_encoder().layers[0] if family == "bart" else model.get_input_embeddings()
    first_layer.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    answer = calibrated_pipeline(model, calibrator, tokenizer=TOKENIZER)

    prompts = [{"question": question} for question in QUESTIONS[:6]]
    given = list(zip(prompts, X.responses[:6].tolist(), strict=True))
    for results in (answer(prompts), answer(QUESTIONS[:6], batch_size=4), answer(given, batch_size=5)):
        assert [result["text"] for result in results] == X.responses[:6].tolist()
        np.testing.assert_allclose([result["probability"] for result in results], expected, atol=1e-4)

    widths.clear()
    answer(prompts[2])
    assert sum(width >= widths[0] for width in widths) == 1 + n_rereads
    assert len(answer(prompts[0], max_new_tokens=1)["text"]) <= len(X.responses[0])
    with pytest.raises(TypeError, match="do_sample"):
        answer(prompts[0], do_sample=True)
    with pytest.raises(ValueError, match="each of the fields 'question'"):
        answer({"query": "good"})


def test_the_pipeline_of_judged_responses_writes_as_they_were_written_and_scores_a_row_of_their_table():
    model, X, calibrator = fitted("llama")
    table = pd.DataFrame({"question": QUESTIONS, "reply": X.responses, "correct": calibrator.predict(X)})
    judged = extract(model, table, like=X, response_column="reply")
    answer = calibrated_pipeline(model, ProbeScalingCalibrator().fit(judged, table.correct), tokenizer=TOKENIZER)
    assert [result["text"] for result in answer(QUESTIONS[:3])] == X.responses[:3].tolist()
    assert answer({"question": "bad", "reply": "a joy"}) == answer(("bad", "a joy"))
    assert extract(model, table.assign(reply="dull"), like=judged).responses is None


def test_a_policy_decides_in_the_pipeline_and_the_module():
    model, X, calibrator = fitted("llama")
    others = extract(model, [f"{question}?" for question in QUESTIONS], like=X)
    policy = DecisionPolicy(FrozenEstimator(calibrator), max_error=0.3).fit(others, calibrator.predict(others))
    accepted = policy.accept(X[:12])
    assert 0 < accepted.sum() < 12
    results = calibrated_pipeline(model, policy, tokenizer=TOKENIZER)(QUESTIONS[:12], batch_size=12)
    assert [result["accept"] for result in results] == accepted.tolist()

    preprocessor = scoring_responses(load_model(model, tokenizer=TOKENIZER), PROMPT, chat=False).preprocessor
    tokens = preprocessor.prepare(list(zip(QUESTIONS[:12], X.responses[:12], strict=True))).kwargs
    padded_left = {name: torch.nn.functional.pad(tensor, (3, 0)) for name, tensor in tokens.items()}
    outputs = CalibratedModel(model, policy)(**padded_left)
    np.testing.assert_allclose(outputs["logits"].detach().softmax(1), policy.predict_proba(X[:12]), atol=1e-4)


@pytest.mark.slow
def test_the_scoring_model_exports(tmp_path):
    check_export("gpt2", {"n_layer": 1}, ".onnx", tmp_path)


def check_export(family, config, suffix, tmp_path):
    """Export a scorer, and run the file on responses of other lengths. The benchmarks call this for more models."""
    pytest.importorskip("onnxruntime")
    from skprobe.serving.onnx_file import load_onnx
    from skprobe.serving.program import load_program

    model, X, calibrator = fitted(family, **config)
    example = pd.DataFrame({"question": QUESTIONS[:5]}) if suffix == ".pt2" else None
    path = tmp_path / f"scorer{suffix}"
    report = skprobe.export(model, calibrator, path, tokenizer=TOKENIZER, example=example)
    assert [(each.name, each.shape) for each in report.inputs] == [
        (name, ("batch", "length")) for name in ("input_ids", "attention_mask", "response_mask")
    ]

    pairs = [("a joy", ""), ("bad", "the plot is dull and the film is far too long")]
    preprocessor = scoring_responses(load_model(model, tokenizer=TOKENIZER), PROMPT, chat=False).preprocessor
    run = load_onnx(path) if suffix == ".onnx" else load_program(path)
    with torch.no_grad():
        logits = run(Inputs(*preprocessor.prepare(pairs)))["logits"]
    expected = calibrator.predict_proba(extract(model, pairs, like=X))
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), expected, atol=1e-4)
