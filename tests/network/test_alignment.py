"""A served text gets the result that was fitted, whichever side its padding is on."""

import pytest
import torch
from numpy.testing import assert_allclose

import skprobe
from extract import extract_activations
from tests import hugging_face as hf
from tests.hugging_face import transformers

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

TEXTS = hf.texts(60)


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(hf.tokenizer()), bos_token_id=0, eos_token_id=0, **sizes)
    config.pad_token_id = hf.tokenizer().pad_token_id
    return transformers.GPT2ForSequenceClassification(config).eval()


def xlnet():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "n_layer": 2, "n_head": 2, "d_inner": 8, "initializer_range": 0.5}
    config = transformers.XLNetConfig(vocab_size=len(hf.tokenizer()), **sizes)
    return transformers.XLNetForSequenceClassification(config).eval()


def tokens(side):
    return dict(hf.tokenizer()(TEXTS, padding=True, padding_side=side, return_tensors="pt"))


def fitted(model, inputs, **options):
    """Return a calibrator, and its probabilities for the rows that it was fitted on."""
    X, _ = extract_activations(model, (inputs, None), dtype="float32", progress=False, **options)
    margins = X.logits[:, 1] - X.logits[:, 0]
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, (margins > sorted(margins)[30]).astype(int))
    probabilities = calibrator.predict_proba(X)
    assert probabilities[:, 0].std() > 0.1
    return calibrator, probabilities


@pytest.mark.parametrize("build", [gpt2, hf.bert, xlnet])
def test_texts_may_be_padded_on_either_side(build):
    model = build()
    calibrator, expected = fitted(model, TEXTS, tokenizer=hf.tokenizer())
    served = skprobe.CalibratedModel(model, calibrator)
    for side in ("left", "right"):
        assert_allclose(served(**tokens(side)).softmax(1).detach(), expected, atol=1e-3)


def test_tensors_that_the_user_padded_are_served_as_they_were_fitted():
    model = gpt2()
    with pytest.warns(UserWarning, match="depends on its padding"):
        calibrator, expected = fitted(model, tokens("left"))
    served = skprobe.CalibratedModel(model, calibrator)
    assert_allclose(served(**tokens("left")).softmax(1).detach(), expected, atol=1e-3)


@pytest.mark.slow
def test_an_exported_file_takes_either_side(tmp_path):
    model = hf.bert()
    calibrator, expected = fitted(model, TEXTS, tokenizer=hf.tokenizer())
    skprobe.export(model, calibrator, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    assert_allclose(exported(**tokens("left")).softmax(1).detach(), expected, atol=1e-3)
