"""A row's result is its own: it does not depend on chance, on its batch or on padding, or else the user is told."""

import random
import warnings

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import skprobe
from extract import Extractor, extract_activations, row_check
from extract.forward import Forward
from skprobe.messages import CalibrationWarning
from skprobe.network.inputs import Inputs
from skprobe.network.lengths import keep_lengths_on_cpu
from tests.language_models import ANSWERS, PROMPT, TEXTS, classifier, language_model, tiny_tokenizer, transformers

# The models are untrained, so some warnings are due. One about a row's result fails any test that does not expect it.
pytestmark = pytest.mark.filterwarnings(
    "ignore::skprobe.messages.CalibrationWarning", "error:(A row's result|The features of|The model is random)"
)

ROWS = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(24) % 3
LENGTHS = torch.tensor([61, 120, 47, 90, 33, 75, 104, 58] * 3)
CLIPS = [torch.randn(length, generator=torch.Generator().manual_seed(row)) for row, length in enumerate(LENGTHS)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def extracted(model, data, out=None, **options):
    return extract_activations(model, data, out, dtype="float32", progress=False, device="cpu", **options)[0]


def assert_same_rows(X, other):
    assert X.schema.block_sizes == other.schema.block_sizes
    assert_allclose(X.to_numpy(), other.to_numpy(), rtol=1e-3, atol=1e-4)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(middle):
    return nn.Sequential(nn.Linear(6, 16), middle, nn.ReLU(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    "middle",
    [
        nn.BatchNorm1d(16, track_running_stats=False),
        Function(lambda x: x / x.abs().max()),
        Function(lambda x: (x @ x.T).softmax(1) @ x),
        Function(lambda x: x + torch.arange(len(x))[:, None]),
    ],
    ids=["batch statistics", "maximum", "attention across rows", "position in the batch"],
)
def test_logits_that_depend_on_the_batch(middle):
    with pytest.warns(CalibrationWarning, match="depends on its batch"):
        X = extracted(mlp(middle), (ROWS, LABELS))
    assert len(X.block_names) == 1


@pytest.mark.parametrize("noise", [lambda x: functional.dropout(x, 0.5), lambda x: x + torch.randn_like(x)])
def test_a_random_model(noise):
    with pytest.warns(CalibrationWarning, match="The model is random") as caught:
        extracted(mlp(Function(noise)), (ROWS, LABELS))
    assert not any("its batch" in str(warning.message) for warning in caught)


def test_mc_dropout_is_not_called_random():
    model = mlp(Function(lambda x: functional.dropout(x, 0.5)))
    assert_same_rows(*(extracted(model, (ROWS, LABELS), mc_dropout=2, batch_size=size) for size in (5, 24)))


def test_the_check_draws_no_random_numbers_that_the_run_would_have(monkeypatch):
    model = mlp(Function(lambda x: functional.dropout(x, 0.5) + random.random()))

    def seeded_logits():
        torch.manual_seed(1)
        random.seed(1)
        with warnings.catch_warnings(action="ignore"):
            return extracted(model, (ROWS, LABELS)).logits

    checked = seeded_logits()
    monkeypatch.setattr(row_check.RowCheck, "start", lambda self, plan, *_: plan)
    assert_array_equal(checked, seeded_logits())


class Shuffling(nn.Module):
    """Its first layer sees the rows in reverse, and the logits are in the right order again."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.second = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.second(self.first(x.flip(0)).relu().flip(0)).relu())


def test_a_block_that_is_not_its_rows_own_is_left_out_unless_it_was_named():
    with pytest.warns(CalibrationWarning, match="'first' depend on the other rows.*left out"):
        assert list(extracted(Shuffling(), (ROWS, LABELS)).block_names) == ["second"]
    with pytest.warns(CalibrationWarning, match="'first' depend on the other rows.*may not hold"):
        assert list(extracted(Shuffling(), (ROWS, LABELS), blocks=["first"]).block_names) == ["first"]


class Convolutional(nn.Module):
    """It takes clips with no mask, so it averages their padding too."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(1, 4, 5, stride=2)
        self.second = nn.Conv1d(4, 6, 4, stride=3)
        self.head = nn.Linear(6, 3)

    def frames(self, clips):
        return self.second(self.first(clips[:, None]).relu()).relu()

    def masked_logits(self, clips, lengths):
        frames = self.frames(clips)
        n_real = ((lengths[:, None] - 5) // 2 + 1 - 4) // 3 + 1
        is_real = torch.arange(frames.shape[2]) < n_real
        return self.head((frames * is_real[:, None]).sum(2) / n_real)

    def forward(self, clips):
        return self.head(self.frames(clips).mean(2))


class WithMask(Convolutional):
    def forward(self, clips, mask=None):
        return super().forward(clips) if mask is None else self.masked_logits(clips, mask.flatten(1).sum(1))


class WithLengths(Convolutional):
    def forward(self, clips, clip_lens):
        return self.masked_logits(clips, clip_lens)


class WithOnesOnPadding(Convolutional):
    def forward(self, clips, mask):
        return self.masked_logits(clips, (~mask).sum(1))


class WithOtherNames(Convolutional):
    def forward(self, clips, n=None, valid=None):
        return self.masked_logits(clips, valid.sum(1) if n is None else n)


class WithShares(Convolutional):
    def forward(self, clips, wav_lens):
        return self.masked_logits(clips, (wav_lens * clips.shape[1]).round().long())


def padded(width):
    return torch.stack([functional.pad(clip, (0, width - len(clip))) for clip in CLIPS])


def mask(width):
    return torch.arange(width) < LENGTHS[:, None]


def pad_to_longest(items):
    items = sorted(items, key=lambda item: -len(item[0]))
    return pad_sequence([clip for clip, _ in items], batch_first=True), torch.stack([label for _, label in items])


def loader(items=None, batch_size=8):
    return DataLoader(items or list(zip(CLIPS, LABELS, strict=True)), batch_size, collate_fn=pad_to_longest)


def test_a_loader_that_pads_with_no_mask():
    with pytest.warns(CalibrationWarning, match="depends on its padding.*one at a time"):
        extracted(Convolutional(), loader())
    extracted(Convolutional(), loader(batch_size=1))


def test_a_stream_of_batches_that_differ_in_width():
    stream = DataLoader(list(loader(batch_size=3)), batch_size=None)
    with pytest.warns(CalibrationWarning, match="depends on its padding"):
        extracted(Convolutional(), stream)


class IgnoringItsMask(Convolutional):
    def forward(self, clips, mask):
        return super().forward(clips)


def test_a_mask_that_is_ignored_matters_once_a_row_is_padded():
    is_real = torch.ones(24, 30, dtype=torch.bool)
    extracted(IgnoringItsMask(), ({"clips": padded(120)[:, :30], "mask": is_real}, LABELS))
    is_real[20, 10:] = False
    inputs = {"clips": padded(120)[:, :30] * is_real, "mask": is_real}
    with pytest.warns(CalibrationWarning, match="depends on its padding"):
        extracted(IgnoringItsMask(), (inputs, LABELS), batch_size=4)
    with pytest.warns(CalibrationWarning, match="depends on its padding"):
        Extractor(IgnoringItsMask()).fit_transform(inputs)


def test_zeros_alone_are_not_padding():
    model = Convolutional()
    assert_allclose(extracted(model, (padded(130), LABELS)).logits, model(padded(130)).detach(), atol=1e-6)


class WithCategory(Convolutional):
    def forward(self, clips, **features):
        return super().forward(clips) + sum(features.values())[:, None] / 100


@pytest.mark.parametrize(("name", "clips"), [("category", padded(130)), ("trip_length", ROWS.repeat(1, 25))])
def test_an_integer_that_is_no_length_is_not_padding(name, clips):
    X = extracted(WithCategory(), ({"clips": clips, name: 121 + LABELS}, LABELS))
    assert not any("frames" in entry for entry in X.schema.provenance.pooling)


def test_a_random_crop_in_the_dataset_is_not_blamed_on_the_model():
    class Cropped(list):
        def __getitem__(self, row):
            start = int(torch.randint(10, ()))
            return CLIPS[row][start : start + 20], LABELS[row]

    assert len(extracted(Convolutional(), loader(Cropped(CLIPS)))) == len(CLIPS)


MASKED = {
    "mask": (WithMask, lambda width: {"mask": mask(width)}),
    "mask with a channel": (WithMask, lambda width: {"mask": mask(width)[:, None].float()}),
    "lengths": (WithLengths, lambda width: {"clip_lens": LENGTHS}),
    "lengths of any name": (WithOtherNames, lambda width: {"n": LENGTHS}),
    "a mask of any name": (WithOtherNames, lambda width: {"valid": mask(width)}),
    "shares of the width": (WithShares, lambda width: {"wav_lens": LENGTHS / width}),
    "ones on the padding": (WithOnesOnPadding, lambda width: {"mask": ~mask(width)}),
}


@pytest.mark.parametrize(("build", "arguments"), MASKED.values(), ids=MASKED)
def test_a_strided_block_is_the_mean_of_its_own_frames(build, arguments):
    model = build().requires_grad_(False)
    X = extracted(model, ({"clips": padded(120), **arguments(120)}, LABELS))
    assert_allclose(X.block("second"), torch.cat([model.frames(clip[None]).mean(2) for clip in CLIPS]), atol=1e-5)
    noise = torch.randn(24, 201) * ~mask(201) if build in (WithMask, WithLengths) else 0
    assert_same_rows(X, extracted(model, ({"clips": padded(201) + noise, **arguments(201)}, LABELS)))


@pytest.mark.slow
def test_a_clip_is_served_at_any_padding_as_it_was_extracted(tmp_path):
    model = WithMask()
    X = extracted(model, ({"clips": padded(120), "mask": mask(120)}, LABELS))
    calibrator = skprobe.ProbeScalingCalibrator().fit(X, X.block("second")[:, 0].argsort().argsort() // 8)
    expected = calibrator.predict_proba(X)
    served = skprobe.CalibratedModel(model, calibrator).requires_grad_(False)
    assert served._blocks
    assert_allclose(served(CLIPS[4][None]).softmax(1)[0], expected[4], atol=1e-3)
    assert_allclose(served(padded(150), mask(150)).softmax(1), expected, atol=1e-3)
    skprobe.export(model, calibrator, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    assert_allclose(exported(clips=padded(150), mask=mask(150)).detach().softmax(1), expected, atol=1e-3)


def test_rows_that_were_pooled_with_their_padding_are_extracted_so_again(tmp_path, monkeypatch):
    model = WithMask()
    data = {"clips": padded(120), "mask": mask(120)}, LABELS
    with monkeypatch.context() as patch:  # This is how version 0.2 extracted.
        patch.setattr(row_check.RowCheck, "start", lambda self, plan, *_: plan)
        old = extracted(model, data, tmp_path / "old.h5")
        named = extracted(model, data, blocks=["second"])
    for options in ({"like": old}, {"like": named, "blocks": ["second"]}, {"out": tmp_path / "old.h5"}):
        with pytest.warns(CalibrationWarning, match="'second' depend on padding.*may not hold"):
            again = extracted(model, data, **options)
        assert again.schema.provenance.pooling == options.get("like", old).schema.provenance.pooling
    assert extracted(model, data).schema.block_sizes != old.schema.block_sizes


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 3, (2, 3), stride=2)
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        self.head = nn.Linear(6, 3)

    def forward(self, clips, lengths):
        spectra = clips.unfold(1, 4, 2).mT[:, None]
        frames = self.convolution(spectra).relu().flatten(1, 2).mT
        n_real = ((lengths - 4) // 2 + 1 - 3) // 2 + 1
        is_padding = torch.arange(frames.shape[1]) >= n_real[:, None]
        return self.head(self.layer(frames, src_key_padding_mask=is_padding)[:, 0])


def test_a_block_with_an_axis_of_frequencies_keeps_them():
    model = Spectral().eval().requires_grad_(False)
    X, other = (extracted(model, ({"clips": padded(width), "lengths": LENGTHS}, LABELS)) for width in (120, 170))
    assert_same_rows(X, other)
    alone = model.convolution(CLIPS[2][None].unfold(1, 4, 2).mT[:, None]).relu()
    assert_allclose(X.block("convolution")[2], alone.mean(3).flatten(), atol=1e-5)


class Recurrent(nn.Module):
    """It finds the padding of its tokens by itself."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.rnn = nn.GRU(4, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0][torch.arange(len(ids)), (ids != 0).sum(1) - 1])


def test_tokens_that_a_loader_pads_and_the_model_ignores_are_left_out():
    model = Recurrent().requires_grad_(False)
    texts = sorted((torch.randint(1, 9, (length // 10,)) for length in LENGTHS), key=len, reverse=True)
    X = extracted(model, loader(list(zip(texts, LABELS, strict=True))))
    assert_allclose(
        X.block("rnn"), torch.stack([model.rnn(model.embedding(ids))[0].mean(0) for ids in texts]), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("kind", ["wav2vec2", "hubert", "wavlm"])
def test_an_audio_encoder(kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3), "feat_extract_norm": "layer"}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "num_labels": 3}
    config = transformers.AutoConfig.for_model(kind, **sizes, **convolutions, **positions)
    model = transformers.AutoModelForAudioClassification.from_config(config)
    data = [({"input_values": padded(width), "attention_mask": mask(width).long()}, LABELS) for width in (120, 240)]
    X = extracted(model, data[0])
    assert {f"{kind}.encoder.layers.{layer}" for layer in range(2)} <= set(X.block_names)
    assert_same_rows(X, extracted(model, data[1]))


@pytest.mark.slow
def test_layers_with_four_axes():
    sizes = {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 4, "laurel_rank": 2, "head_dim": 8}
    layers = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0], "num_key_value_heads": 1}
    model = language_model("gemma3n_text", **sizes, **layers, layer_types=["sliding_attention", "full_attention"])
    options = {"tokenizer": tiny_tokenizer(), "prompt": PROMPT, "answers": ANSWERS}
    X = extracted(model, (TEXTS, None), **options)
    assert list(X.block_names) == [f"lm.model.layers.{layer}{end}" for layer in range(2) for end in ("", ":last")]
    assert_same_rows(X, extracted(model, (TEXTS, None), batch_size=1, **options))


def phi3():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 100.0}
    return classifier("phi3", rope_parameters=rope, original_max_position_embeddings=32)


@pytest.mark.slow
def test_a_long_row_late_in_the_data_changes_the_positions_of_its_batch():
    short, long = TEXTS * 20, " ".join(TEXTS * 2)
    extracted(phi3(), (short, None), tokenizer=tiny_tokenizer(), batch_size=4)
    with pytest.warns(CalibrationWarning, match="depends on its padding"):
        extracted(phi3(), ([*short, long, "bad"], None), tokenizer=tiny_tokenizer(), batch_size=4)
    extractor = Extractor(phi3(), tokenizer=tiny_tokenizer())
    extractor.fit_transform(TEXTS)
    with pytest.warns(CalibrationWarning, match="depends on its padding"):
        extractor.transform(["a film", long])


def test_later_calls_of_an_extractor_run_only_their_own_rows():
    model = classifier("bert")
    batch_sizes = []
    model.classifier.register_forward_hook(lambda module, args, output: batch_sizes.append(len(output)))
    extractor = Extractor(model, tokenizer=tiny_tokenizer())
    extractor.fit(TEXTS)
    batch_sizes.clear()
    extractor.transform(["a film", " ".join(TEXTS)])
    assert batch_sizes == [2]


class OnDevice(torch.Tensor):
    """A tensor that says that it is on a GPU, until it is moved."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class Packing(Recurrent):
    def __init__(self, moves_lengths):
        super().__init__()
        self.moves_lengths = moves_lengths

    def forward(self, ids, lengths):
        self.was_given_cpu_lengths = lengths.is_cpu
        lengths = lengths.cpu() if self.moves_lengths else lengths
        if not lengths.is_cpu:
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        packed = pack_padded_sequence(self.embedding(ids), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0][:, 0])


@pytest.mark.parametrize("moves_lengths", [False, True])
def test_lengths_stay_on_the_cpu_only_for_a_model_that_needs_them_there(moves_lengths):
    model = Packing(moves_lengths)
    inputs = Inputs((torch.ones(2, 3, dtype=torch.int64), torch.tensor([3, 2]).as_subclass(OnDevice)))
    keep_lengths_on_cpu(model, inputs)
    assert model(*inputs.args).shape == (2, 3)
    assert model.was_given_cpu_lengths != moves_lengths


@pytest.mark.parametrize(("is_supported", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_amp_on_cuda_is_bfloat16_where_the_device_has_it(monkeypatch, is_supported, dtype):
    monkeypatch.setattr("extract.forward.DeviceLink", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_supported)
    assert Forward(nn.Linear(2, 2), torch.device("cuda"), "float16", True, 1)._amp_dtype == dtype
