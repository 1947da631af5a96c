"""Make up inputs for tracing a model and for checking its exported file.

A cache holds no inputs, so these are made from the names, shapes, types and ranges that the extraction recorded.
"""

import math

import torch
from torch import Tensor, nn

from skprobe.common.modules import modules_of
from skprobe.network.input_ranges import Shapes
from skprobe.network.inputs import Inputs
from skprobe.provenance import JSON, Provenance
from skprobe.serving.axes import LENGTH_AXIS, recorded_shapes, recorded_varying_axes

_BATCH_SIZES = (3, 1, 5, 8)
# A fault may show on one row in a hundred. So the last batch grows, as far as the model and its inputs are small.
_MAX_ROWS = 512
_MAX_WEIGHTS_TIMES_ROWS = 2**26
_MAX_VALUES = 2**17
# Made-up texts start from the recorded length, brought within these bounds. Each batch then takes one more token off.
_MIN_LENGTH = 7
_MAX_LENGTH = 16


def made_up_batches(model: nn.Module, provenance: Provenance, with_other_lengths: bool) -> list[Inputs]:
    """Return seeded random batches of several sizes. Without other lengths, all have the first recorded shape."""
    choices = _varied_shapes(provenance) if with_other_lengths else recorded_shapes(provenance)[:1]
    sizes = [*_BATCH_SIZES[:-1], *[2] * (len(choices) - len(_BATCH_SIZES)), _largest_batch(model, choices)]
    if provenance.task == "pixels":  # One image has rows enough.
        sizes = [min(size, 2) for size in sizes]
    batches = []
    for seed, n_rows in enumerate(sizes):
        batches.append(_made_up_batch(model, provenance, choices[seed % len(choices)], n_rows, seed))
    return batches


def _varied_shapes(provenance: Provenance) -> list[Shapes]:
    """Return the shapes that the extraction saw. If it saw only one, any sequences in it are shortened in steps."""
    seen = recorded_shapes(provenance)
    if len(seen) > 1:
        return seen
    records = provenance.inputs or []
    is_sequence = [LENGTH_AXIS in axes for axes in recorded_varying_axes(provenance)]
    # A short text is quick to run. A short clip may be less than the model's first filter covers.
    has_clips = any(varies and "float" in record["dtype"] for record, varies in zip(records, is_sequence, strict=True))
    varied = []
    for step in range(len(_BATCH_SIZES)):
        shapes = [list(shape) for shape in seen[0]]
        for shape, varies in zip(shapes, is_sequence, strict=True):
            if varies:
                length = shape[0] if has_clips else min(shape[0], _MAX_LENGTH)
                shape[0] = max(length, _MIN_LENGTH) - step
        varied.append(shapes)
    return varied


def _largest_batch(model: nn.Module, choices: list[Shapes]) -> int:
    n_weights = sum(parameter.numel() for parameter in model.parameters())
    values_per_row = max(sum(map(math.prod, shapes)) for shapes in choices)
    n_rows = min(_MAX_ROWS, _MAX_WEIGHTS_TIMES_ROWS // max(n_weights, 1), _MAX_VALUES // max(values_per_row, 1))
    return max(n_rows, _BATCH_SIZES[-1])


def _made_up_batch(model: nn.Module, provenance: Provenance, shapes: Shapes, n_rows: int, seed: int) -> Inputs:
    generator = torch.Generator().manual_seed(seed)
    embeddings = [module for module in modules_of(model) if isinstance(module, nn.Embedding)]
    n_tokens = embeddings[0].num_embeddings if embeddings else 2
    records = provenance.inputs or []
    all_ranges = provenance.input_ranges or [{} for _ in records]

    args = []
    kwargs = {}
    for record, row_shape, ranges in zip(records, shapes, all_ranges, strict=True):
        name = record["name"] or ""
        dtype = getattr(torch, record["dtype"])
        shape = [n_rows, *row_shape]
        if len(shape) == 2 and (name.endswith("mask") or dtype == torch.bool):
            is_real = _real_tokens(n_rows, shape[LENGTH_AXIS])
            tensor = ~is_real if "pad" in name else is_real
        elif "low" in ranges:
            tensor = _within(ranges, shape, generator, upper_half=name == "input_ids")
        elif dtype.is_floating_point:
            draw = torch.rand if seed % 2 else torch.randn  # A model may expect pixels in [0, 1] or standardised ones.
            tensor = draw(shape, generator=generator)
        elif name == "token_type_ids":
            tensor = torch.zeros(shape)
        else:
            tensor = torch.randint(n_tokens // 2, n_tokens, shape, generator=generator)

        if name:
            kwargs[name] = tensor.to(dtype)
        else:
            args.append(tensor.to(dtype))

    config = getattr(model, "config", None)
    if {"input_ids", "attention_mask"} <= kwargs.keys() and config and getattr(config, "is_encoder_decoder", False):
        _end_texts(kwargs["input_ids"], kwargs["attention_mask"], config.eos_token_id)
    return Inputs(tuple(args), kwargs)


def _within(ranges: JSON, shape: list[int], generator: torch.Generator, upper_half: bool) -> Tensor:
    """Draw uniformly between the recorded bounds of each column, in whole numbers where the column had only those.

    `upper_half` suits the ids of tokens, because special tokens, such as the padding, usually have low ids.
    """
    low = torch.tensor(ranges["low"], dtype=torch.float64)
    high = torch.tensor(ranges["high"], dtype=torch.float64)
    is_whole = torch.tensor([isinstance(bound, int) for bound in ranges["low"]])
    if len(low) != shape[-1]:  # The columns were steps in time, or there is one range for all values.
        low, high, is_whole = low.min(), high.max(), is_whole.all()
    if upper_half:
        low = ((low + high) / 2).ceil()
    fractions = torch.rand(shape, generator=generator, dtype=torch.float64)
    whole_numbers = (low + fractions * (high - low + 1)).floor().minimum(high)
    return torch.where(is_whole, whole_numbers, low + fractions * (high - low))


def _real_tokens(n_rows: int, length: int) -> Tensor:
    """Return a mask in which each row has one real token fewer than the row before, down to about half of them.

    Every row holds both values, so it has real tokens whichever value the model takes to mean padding.
    """
    n_padded = 1 + torch.arange(n_rows) % max(length // 2, 1)
    n_real = (length - n_padded).clamp(min=1)
    return torch.arange(length) < n_real[:, None]


def _end_texts(ids: Tensor, mask: Tensor, end_token: int) -> None:
    """End each row with its only end-of-text token, in place. An encoder-decoder classifier reads that token."""
    ids[ids == end_token] -= 1
    last_tokens = mask.sum(1).long() - 1
    ids[torch.arange(len(ids)), last_tokens] = end_token
