"""Texts are batched by length, which changes nothing but the work."""

from functools import partial

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from extract import extract_activations
from extract.options import Options
from extract.sources.texts import TextSource
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import FunctionTokenizer
from tests import hugging_face as hf

TEXTS = hf.texts(150)


def extracted(model, out=None, batch_size=4):
    options = {"tokenizer": hf.tokenizer(), "batch_size": batch_size, "dtype": "float32", "workers": 0}
    return extract_activations(model, TEXTS, out, **options)[0]


def watched(fail_after=None):
    """Return a model, and a list that collects the attention mask of each of its forward passes."""
    masks = []

    def watch(module, args, kwargs):
        masks.append(kwargs["attention_mask"])
        if len(masks) == fail_after:
            raise KeyboardInterrupt

    model = hf.bert()
    model.register_forward_pre_hook(watch, with_kwargs=True)
    return model, masks


def test_rows_keep_their_order_and_features_with_little_padding():
    model, masks = watched()
    X = extracted(model)
    assert_allclose(X.logits, hf.own_logits(hf.bert(), TEXTS), atol=1e-4)
    assert_allclose(X.to_numpy(), extracted(hf.bert(), batch_size=150).to_numpy(), atol=1e-4)
    full = [mask for mask in masks if len(mask) == 4]
    assert sum(mask.sum() for mask in full) / sum(mask.numel() for mask in full) > 0.9


class OnGpu(torch.Tensor):
    """A tensor that must be brought to the CPU before numpy can read it, as one on a GPU must."""

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_texts_are_sorted_by_length_when_their_tokens_are_made_on_a_gpu():
    class TokenizerOnGpu(FunctionTokenizer):
        def tokenize(self, texts, pairs=None):
            return {name: tensor.as_subclass(OnGpu) for name, tensor in super().tokenize(texts).items()}

    preprocessor = TokenizerOnGpu(partial(hf.tokenizer(), padding=True))
    model = LoadedModel(hf.bert(), preprocessor=preprocessor)
    source = TextSource(["good bad film", "good", "very good"], None, model, Options(batch_size=2, workers=0))
    (batch,) = source.batches(0, 3, 3)
    assert batch.order.tolist() == [1, 2, 0]


def test_an_interrupted_run_resumes_to_the_same_rows(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        extracted(watched(fail_after=30)[0], tmp_path / "out.h5")
    model, masks = watched()
    X = extracted(model, tmp_path / "out.h5")
    assert "Resuming after 64 rows" in capsys.readouterr().err
    assert sum(len(mask) for mask in masks) < 150  # The stored rows are not all computed again.
    assert_array_equal(X.to_numpy(), extracted(hf.bert()).to_numpy())
    extracted(hf.bert(), tmp_path / "out.h5")
    assert "already finished" in capsys.readouterr().err
