"""Each labelled token or pixel becomes a row."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from extract import Extractor, extract_activations, to_disk
from extract.api import plan_job
from extract.options import Options
from skprobe import load_cache
from tests.positions import (
    IGNORED,
    Labelled,
    Patches,
    Tagger,
    UNet,
    at_rows,
    built,
    extracted,
    images_and_masks,
    resized,
    texts_and_tags,
)

pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")


def output_of(model, name, inputs):
    outputs = []
    handle = model.get_submodule(name).register_forward_hook(lambda module, args, output: outputs.append(output))
    with torch.no_grad():
        result = model(*inputs.args, **inputs.kwargs)
    handle.remove()
    return outputs[0], result


def assert_same_rows(first, second):
    (X, y), (other, other_y) = first, second
    np.testing.assert_array_equal(X.to_numpy(), other.to_numpy())
    np.testing.assert_array_equal(y, other_y)
    for name in ("row_ids", "groups", "positions"):
        np.testing.assert_array_equal(getattr(X, name), getattr(other, name))


def test_pixels_are_sampled_bilinearly_from_blocks_that_keep_them():
    model = built(UNet)
    inputs, masks = images_and_masks(model)
    X, y = extracted(model, Labelled(inputs, masks), batch_size=5)
    assert X.block_names == ["down", "middle", "up"]
    np.testing.assert_array_equal(y, masks[masks != IGNORED])
    np.testing.assert_array_equal(y, at_rows(masks, X))
    np.testing.assert_array_equal(X.groups, X.row_ids)
    middle, logits = output_of(model, "middle", inputs)
    np.testing.assert_allclose(X.block("middle"), at_rows(resized(middle, (16, 24)).movedim(1, -1), X), atol=1e-5)
    np.testing.assert_allclose(X.logits, at_rows(logits.movedim(1, -1), X), atol=1e-4)
    np.testing.assert_array_equal(X[5:9].with_blocks({"a": np.ones((4, 1))}, "a test").positions, X.positions[5:9])


def test_patches_are_resized_to_the_logits_and_then_to_the_mask():
    model = built(Patches)
    inputs, masks = images_and_masks(model)
    X, _ = extracted(model, Labelled(inputs, masks))
    assert X.block_names == ["embed", "mix", "refine"]
    tokens, result = output_of(model, "mix", inputs)
    expected = resized(resized(tokens[:, 1:].mT.reshape(-1, 8, 4, 6), (8, 12)), (16, 24))
    np.testing.assert_allclose(X.block("mix"), at_rows(expected.movedim(1, -1), X), atol=1e-5)
    np.testing.assert_allclose(X.logits, at_rows(resized(result["out"], (16, 24)).movedim(1, -1), X), atol=1e-4)
    assert X.block("refine").min() == 0  # The network applies its ReLU as a plain function.


class WithRegisters(nn.Module):
    """It has extra tokens before patches of 8 pixels. With `merges`, each 2 x 2 of those become one at first."""

    def __init__(self, n_extra, is_linear=False, merges=False):
        super().__init__()
        self.embed = nn.Linear(192, 8) if is_linear else nn.Conv2d(3, 8, 8, stride=8)
        self.extra = nn.Parameter(torch.randn(1, n_extra, 8))
        self.mix = nn.Sequential(nn.Linear(8, 8), nn.GELU())
        self.classify = nn.Linear(8, 3)
        self.side = 2 if merges else 4

    def forward(self, x):
        if isinstance(self.embed, nn.Linear):
            grid = self.embed(functional.unfold(x, 8, stride=8).mT).mT.unflatten(2, (4, 4))
        else:
            grid = self.embed(x)
        patches = functional.adaptive_avg_pool2d(grid, self.side).flatten(2).mT
        mixed = self.mix(torch.cat([self.extra.expand(len(x), -1, -1), patches], dim=1))
        return self.classify(mixed[:, self.extra.shape[1] :]).mT.unflatten(2, (self.side, self.side))


@pytest.mark.parametrize("is_linear", [False, True])
def test_a_block_with_many_extra_tokens_is_not_given_another_grid(is_linear):
    model = built(WithRegisters, 9, is_linear)  # Its 16 + 9 tokens would also tile the image, at a stride of 7.
    source = Labelled(*images_and_masks(model, n_images=3, size=(32, 32)))
    assert not any(name.startswith("mix") for name in extracted(model, source)[0].block_names)
    with pytest.raises(ValueError, match="'mix' does not keep the pixels apart"):
        extracted(model, source, blocks="mix")

    merging = built(WithRegisters, 1, is_linear, True)
    X, _ = extracted(merging, source, blocks="mix")
    np.testing.assert_allclose(merging.classify(torch.tensor(X.block("mix"))).detach(), X.logits, atol=1e-5)


def test_a_binary_mask_of_probabilities_gives_two_logits():
    model = built(UNet, 1)
    inputs, masks = images_and_masks(model)
    X, _ = extracted(nn.Sequential(model, nn.Sigmoid()), Labelled(inputs, masks))
    logits = at_rows(model(*inputs.args).detach()[:, 0], X)
    np.testing.assert_allclose(X.logits[:, 1] - X.logits[:, 0], logits, atol=0.02)


class PackedTagger(Tagger):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(8, 4, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        packed = pack_padded_sequence(self.embed(input_ids), attention_mask.sum(1), True, enforce_sorted=False)
        return self.classify(pad_packed_sequence(self.encoder(packed)[0], True, total_length=input_ids.shape[1])[0])


@pytest.mark.parametrize(
    ("kind", "blocks"), [(Tagger, ["encoder.layers.0", "encoder.layers.1"]), (PackedTagger, ["encoder"])]
)
def test_tokens_are_read_where_they_lie(kind, blocks):
    model = built(kind)
    inputs, tags = texts_and_tags(model, n_texts=14)
    X, y = extracted(model, Labelled(inputs, tags), batch_size=5)
    assert X.block_names == blocks
    np.testing.assert_array_equal(y, at_rows(tags, X))
    last, logits = output_of(model, "encoder", inputs)
    if kind is PackedTagger:
        last, _ = pad_packed_sequence(last[0], batch_first=True)
    np.testing.assert_allclose(X.block(blocks[-1]), at_rows(last, X), atol=1e-5)
    np.testing.assert_allclose(X.logits, at_rows(logits, X), atol=1e-5)


def test_a_tagger_that_reads_its_padding_is_warned_of():
    class Careless(Tagger):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, torch.ones_like(attention_mask))

    model = built(Careless)
    with pytest.warns(UserWarning, match="depends on its padding"):
        extracted(model, Labelled(*texts_and_tags(model, n_texts=8)))


@pytest.mark.parametrize("identity", ["fixed", None])
def test_a_resumed_run_gives_the_same_rows(tmp_path, identity):
    model = built(UNet)
    inputs, masks = images_and_masks(model, n_images=22)
    masks[:5] = masks[8:12] = IGNORED  # Whole batches have no rows.

    def source():
        return Labelled(inputs, masks, identity, skipped=(13,))

    def without_input_13(data, out):
        with pytest.warns(UserWarning, match="left out .*input13"):
            return extracted(model, data, out=out, batch_size=4)

    failing = source()
    failing.fails_from = 20
    with pytest.raises(KeyboardInterrupt):
        extracted(model, failing, out=tmp_path / "cache.h5", batch_size=4)
    second = source()
    resumed = without_input_13(second, tmp_path / "cache.h5")
    assert_same_rows(resumed, without_input_13(source(), None))
    assert_same_rows(resumed, without_input_13(source(), tmp_path / "cache.h5"))
    assert set(resumed[0].row_ids) == {f"input{number}" for number in (5, 6, 7, 12, *range(14, 22))}
    if identity is not None:
        assert 12 not in second.first_inputs


def test_ranks_give_the_same_rows(tmp_path, monkeypatch):
    model = built(UNet)
    inputs, masks = images_and_masks(model)
    masks[4:8] = IGNORED  # The second rank has no rows.
    options = Options.among({"task": "pixels", "dtype": "float32", "batch_size": 4, "progress": False})
    job = plan_job(model, Labelled(inputs, masks), options)
    shards = []

    class Rank:
        size = 3

        def gather(self, value):
            if isinstance(value, tuple):
                shards.insert(0, value)
                return shards
            return [value]

    monkeypatch.setattr(to_disk, "current_ranks", Rank)
    for Rank.rank in (2, 1, 0):
        to_disk.run_to_disk(job, tmp_path / "cache.h5")
    assert_same_rows(load_cache(tmp_path / "cache.h5"), extracted(model, Labelled(inputs, masks), batch_size=4))


def test_bad_input_is_refused_by_name():
    model = built(UNet)
    inputs, masks = images_and_masks(model, n_images=4)
    for network in (model, built(Patches)):
        with pytest.raises(ValueError, match="task='pixels'"):
            extract_activations(network, (inputs.args[0], [0, 1, 2, 0]), progress=False)
    with pytest.raises(ValueError, match=r"needs \(batch, classes, height, width\)"):
        extracted(nn.Sequential(model, nn.AdaptiveAvgPool2d(1), nn.Flatten()), Labelled(inputs, masks))
    with pytest.raises(ValueError, match="'squeeze' does not keep the pixels"):
        extracted(model, Labelled(inputs, masks), blocks="squeeze")
    with pytest.raises(ValueError, match="every position is ignored"):
        extracted(model, Labelled(inputs, torch.full_like(masks, IGNORED)))
    with pytest.raises(ValueError, match="task='pixels' gives many"):
        Extractor(model, like=extracted(model, Labelled(inputs, masks))).transform(inputs.args[0])
    masks[2, 0, 0] = 255
    with pytest.raises(ValueError, match=r"Input 2 \(input2\) has a label .*255.*ignore_label"):
        extracted(model, Labelled(inputs, masks))
