"""An adapter is merged as it was for the extraction, whatever precision the model is then loaded in."""

import pytest
import torch
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import skprobe
from extract import extract_activations
from skprobe.cli import app
from tests import hugging_face as hf
from tests.hugging_face import transformers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")]

TEXTS = hf.texts(40)
OPTIONS = {"prompt": "{text} very", "answers": ["good", "bad"], "progress": False}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    peft = pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("models")
    base = hf.saved(folder / "base", hf.language_model().to(torch.bfloat16), hf.tokenizer())
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    return hf.saved(folder / "adapter", model)


def test_an_adapter_that_was_merged_in_bfloat16_is_exported(adapter, tmp_path):
    X, y = extract_activations(adapter, (TEXTS, ["good", "bad"] * 20), amp=True, **OPTIONS)
    skprobe.save(skprobe.TemperatureCalibrator().fit(X, y), tmp_path / "calibrator.h5")
    arguments = ["export", str(tmp_path / "calibrator.h5"), adapter, "-o", str(tmp_path / "model.pt2")]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("amp", [True, False])
def test_like_repeats_the_precision_of_the_merge(amp, adapter):
    X, _ = extract_activations(adapter, TEXTS, amp=amp, **OPTIONS)
    again, _ = extract_activations(adapter, TEXTS, amp=not amp, like=X, progress=False)
    assert again.schema.provenance.fingerprint == X.schema.provenance.fingerprint
    assert_allclose(again.logits, X.logits, atol=0.05 * abs(X.logits).max())
