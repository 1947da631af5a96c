"""An adapter is merged as it was for the extraction, whatever precision the model is then loaded in."""

import pytest
import torch
from numpy.testing import assert_allclose

from extract import extract_activations
from skprobe.network.identity import has_fingerprint
from skprobe.network.loading import load_model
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


def test_an_adapter_that_was_merged_in_bfloat16_has_those_weights_in_float32(adapter):
    X, _ = extract_activations(adapter, TEXTS, amp=True, **OPTIONS)
    provenance = X.schema.provenance
    assert not has_fingerprint(load_model(adapter, language_model="float32").module, provenance.fingerprint)
    for_export = load_model(adapter, earlier=provenance, language_model="float32").module
    assert has_fingerprint(for_export, provenance.fingerprint)
    assert for_export.dtype == torch.float32


@pytest.mark.parametrize("amp", [True, False])
def test_like_repeats_the_precision_of_the_merge(amp, adapter):
    X, _ = extract_activations(adapter, TEXTS, amp=amp, **OPTIONS)
    again, _ = extract_activations(adapter, TEXTS, amp=not amp, like=X, progress=False)
    assert again.schema.provenance.fingerprint == X.schema.provenance.fingerprint
    assert_allclose(again.logits, X.logits, atol=0.05 * abs(X.logits).max())
