"""Across the families of transformers: the model's own logits, the layers as blocks, and no trace of the batch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax

import skprobe
from extract import extract_activations
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from skprobe.serving.export import export_verified
from tests.exported import run_exported
from tests.language_models import ANSWERS, PROMPT, TEXTS, classifier, language_model, tiny_tokenizer

# The models are untrained, so some warnings are due. One about a row's result would be a false alarm.
pytestmark = pytest.mark.filterwarnings(
    "ignore::skprobe.messages.CalibrationWarning", "error:(A row's result|The features of|The model is random)"
)

LAYERS = {
    "bert": ["bert.encoder.layer"],
    "roberta": ["roberta.encoder.layer"],
    "deberta-v2": ["deberta.encoder.layer"],
    "modernbert": ["model.layers"],
    "xlnet": ["transformer.layer"],
    "longformer": ["longformer.encoder.layer"],
    "gpt2": ["transformer.h"],
    "llama": ["model.layers"],
    "qwen2": ["model.layers"],
    "gemma2": ["model.layers"],
    "opt": ["model.decoder.layers"],
    "t5": ["transformer.encoder.block", "transformer.decoder.block"],
    "bart": ["model.encoder.layers", "model.decoder.layers"],
}
GENERATIVE = {kind: LAYERS[kind] for kind in ("gpt2", "llama", "qwen2", "gemma2", "opt", "bart")}
GENERATIVE["t5"] = ["encoder.block", "decoder.block"]


def extracted(model, tokenizer, texts=TEXTS, **options):
    return extract_activations(model, (texts, None), tokenizer=tokenizer, dtype="float32", progress=False, **options)[0]


def own_logits(model, tokenizer, texts=TEXTS):
    with torch.no_grad():
        return torch.cat([model(input_ids=torch.tensor([tokenizer(text)["input_ids"]])).logits for text in texts])


def assert_same_blocks(X, other):
    assert X.block_names == other.block_names
    for name in X.block_names:
        assert_allclose(X.block(name), other.block(name), rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.slow
def test_a_classifier(kind):
    model = classifier(kind)
    tokenizer = tiny_tokenizer()
    X = extracted(model, tokenizer)
    assert_allclose(X.logits, own_logits(model, tokenizer), atol=1e-4)
    assert X.schema.block_sizes == {f"{stack}.{layer}": 16 for stack in LAYERS[kind] for layer in range(2)}
    assert_same_blocks(X, extracted(model, tokenizer, batch_size=1))
    assert tokenizer.padding_side == "right"


@pytest.mark.parametrize("kind", GENERATIVE)
@pytest.mark.slow
def test_a_prompted_model(kind):
    model = language_model(kind)
    tokenizer = tiny_tokenizer()
    X = extracted(model, tokenizer, prompt=PROMPT, answers=ANSWERS)
    is_causal = not model.config.is_encoder_decoder
    tokens = tokenizer.convert_tokens_to_ids([f"Ġ{word}" if is_causal else word for word in ANSWERS])
    for row, text in enumerate(TEXTS):
        ids = torch.tensor([tokenizer(PROMPT.format(text=text))["input_ids"]])
        inputs = {"input_ids": ids[:, :-1]}
        if not is_causal:
            inputs = {"input_ids": ids, "decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id, 0]])}
        with torch.no_grad():
            own = model(**inputs, output_hidden_states=True)
        assert_allclose(X.logits[row], own.logits[0, -1, tokens], atol=1e-4)
        first_layer = (own.hidden_states if is_causal else own.encoder_hidden_states)[1][0]
        assert_allclose(X.block(X.block_names[0])[row], first_layer.mean(0), rtol=1e-3, atol=1e-3)
        assert_allclose(X.block(X.block_names[1])[row], first_layer[-1], rtol=1e-3, atol=1e-3)
    layers = [f"lm.{stack}.{layer}" for stack in GENERATIVE[kind] for layer in range(2)]
    assert list(X.block_names) == [layer + ending for layer in layers for ending in ("", ":last")]
    assert_same_blocks(X, extracted(model, tokenizer, prompt=PROMPT, answers=ANSWERS, batch_size=1))


@pytest.mark.parametrize("config_pad", [None, 1, 2])
@pytest.mark.parametrize("tokenizer_pad", [None, "</s>", "<pad>"])
def test_a_decoder_classifies_the_same_token_whatever_pads_it(config_pad, tokenizer_pad):
    model = classifier("llama", pad_token_id=config_pad)
    tokenizer = tiny_tokenizer(pad_token=tokenizer_pad)
    X = extracted(model, tokenizer)
    assert (model.config.pad_token_id, tokenizer.pad_token) == (config_pad, tokenizer_pad)
    assert_allclose(X.logits, own_logits(model, tokenizer), atol=1e-4)


@pytest.mark.slow
def test_a_decoder_under_an_adapter_classifies_its_last_token():
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(classifier("llama", pad_token_id=None), adapter).eval()
    tokenizer = tiny_tokenizer(pad_token=None)
    assert_allclose(extracted(model, tokenizer).logits, own_logits(model, tokenizer), atol=1e-4)


def test_a_head_that_reads_the_padding_gets_a_warning():
    with pytest.warns(CalibrationWarning, match="depends on its padding"):
        extracted(classifier("xlnet", summary_type="mean"), tiny_tokenizer())


def test_a_layer_that_pools_tokens_with_the_padding_is_left_out():
    with pytest.warns(CalibrationWarning, match="'funnel.encoder.blocks.1.0' depend on padding.*left out"):
        X = extracted(classifier("funnel"), tiny_tokenizer())
    assert list(X.block_names) == ["funnel.encoder.blocks.0.0"]
    alone = extracted(classifier("funnel"), tiny_tokenizer(), batch_size=1, max_features=1)
    assert len(alone.block_names) == 2
    assert not any("frames" in entry for entry in alone.schema.provenance.pooling)


def test_a_model_that_mixes_in_padding_gets_a_warning_with_a_way_on():
    model = classifier("fnet")
    tokenizer = tiny_tokenizer()
    with pytest.warns(CalibrationWarning, match="depends on its padding.*batch_size=1, max_features=1"):
        extracted(model, tokenizer)
    X = extracted(model, tokenizer, batch_size=1, max_features=1)
    assert_allclose(X.logits, own_logits(model, tokenizer), atol=1e-4)


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.t5 = language_model("t5")

    def forward(self, input_ids, attention_mask):
        start = torch.ones_like(input_ids[:, :1])
        return self.t5(input_ids, attention_mask, decoder_input_ids=start).logits[:, 0, [7, 8]]


def test_the_blocks_of_a_wrapped_encoder_decoder_are_its_layers():
    X = extracted(Wrapped(), tiny_tokenizer())
    assert list(X.block_names) == [f"t5.{side}.block.{layer}" for side in ("encoder", "decoder") for layer in range(2)]


def test_topics_for_an_nli_model_are_not_met_with_advice_to_rename_its_classes():
    model = classifier("bert", id2label=dict(enumerate(["contradiction", "neutral", "entailment"])))
    with pytest.raises(ValueError, match="Zero-shot .* not supported") as refusal:
        extract_activations(model, (TEXTS, ["sport", "art", "war"] * 2), tokenizer=tiny_tokenizer())
    assert "--classes" not in str(refusal.value)


# The time of an export grows with the number of layers, so these models have one.
EXPORTED = {
    "bart": {"encoder_layers": 1, "decoder_layers": 1},
    "gpt2": {"n_layer": 1, "pad_token_id": None},
    "t5": {"num_layers": 1},
    "llama": {"num_hidden_layers": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_prompted", "suffix"),
    [("bart", False, ".onnx"), ("gpt2", False, ".pt2"), ("t5", True, ".onnx"), ("llama", True, ".pt2")],
)
def test_the_exported_file_agrees_with_predict_proba(tmp_path, kind, is_prompted, suffix):
    pytest.importorskip("onnxruntime")
    build = language_model if is_prompted else classifier
    model = build(kind, **EXPORTED[kind])
    tokenizer = tiny_tokenizer("<s> $A" if kind == "llama" else "<s> $A </s>")
    texts = [f"{first} {second}" for first in TEXTS for second in TEXTS]
    X = extracted(model, tokenizer, texts, **({"prompt": PROMPT, "answers": ANSWERS} if is_prompted else {}))
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, np.array(["good" in text for text in texts], int))
    export_verified(calibrator, load_model(model), tmp_path / f"model{suffix}")
    tokens = tokenizer([PROMPT.format(text=text) if is_prompted else text for text in texts], padding=True)
    inputs = {name: np.array(tokens[name]) for name in ("input_ids", "attention_mask")}
    served = softmax(run_exported(tmp_path / f"model{suffix}", inputs), axis=1)
    assert_allclose(served, calibrator.predict_proba(X), atol=1e-3)
