"""Texts are batched by length, which changes nothing but the work."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from extract import extract_activations
from skprobe import load_cache
from tests import hugging_face as hf
from tests.commands import torchrun

TEXTS = hf.texts(150)


def extracted(model, out=None, batch_size=4):
    options = {"tokenizer": hf.tokenizer(), "batch_size": batch_size, "dtype": "float32", "workers": 0}
    return extract_activations(model, TEXTS, out, **options)[0]


def watched(fail_after=None):
    """A model, and the masks of its passes."""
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


def test_an_interrupted_run_resumes_to_the_same_rows(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        extracted(watched(fail_after=30)[0], tmp_path / "out.h5")
    model, masks = watched()
    X = extracted(model, tmp_path / "out.h5")
    assert "Resuming after 64 rows" in capsys.readouterr().err
    assert sum(len(mask) == 4 for mask in masks) == 1 + (150 - 64) // 4  # One pass checks the stored rows.
    assert_array_equal(X.to_numpy(), extracted(hf.bert()).to_numpy())
    extracted(hf.bert(), tmp_path / "out.h5")
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_give_the_rows_of_one_process(tmp_path):
    hf.saved(tmp_path / "model", hf.bert(), hf.tokenizer())
    (tmp_path / "rows.csv").write_text("\n".join(["text", *TEXTS]))
    command = "-m extract model rows.csv -o out.h5 --batch-size 4 --dtype float32 --device cpu"
    result = torchrun(2, *command.split(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "out.h5.shards").glob("*.h5"))) == 2
    assert_allclose(load_cache(tmp_path / "out.h5")[0].to_numpy(), extracted(hf.bert()).to_numpy(), atol=1e-4)
