"""Make the fixed inputs for which a model's reference output is recorded. They owe nothing to the user's rows.

Files hold the logits for these inputs, so the way in which they are made must never change.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from skprobe.common.modules import modules_of
from skprobe.network.inputs import Inputs
from skprobe.provenance import InputRecord

_N_FLOAT_ROWS = 2
# Short sequences are cheap. With more rows it is unlikely that all logits are near 0, where rounding would look large.
_N_INTEGER_ROWS = 8
_LENGTH = 8


def are_floats(inputs: Sequence[InputRecord]) -> bool:
    """Tell whether all of a model's inputs are floats."""
    return all("float" in record["dtype"] for record in inputs)


def with_fixed_length(inputs: Sequence[InputRecord]) -> list[InputRecord]:
    """Give each sequence of integers one short length, and do the same to any other input that is as long as one."""
    lengths = [record["shape"] for record in inputs if len(record["shape"]) == 1 and not are_floats([record])]
    fixed = []
    for record in sorted(inputs, key=lambda record: record["name"] or ""):
        shape = record["shape"]
        if shape[:1] in lengths:
            shape = [_LENGTH, *shape[1:]]
        fixed.append(InputRecord(name=record["name"], shape=shape, dtype=record["dtype"]))
    return fixed


def noise_for(model: nn.Module, inputs: Sequence[InputRecord]) -> Inputs:
    """Return a batch with the names and row shapes of `inputs`."""
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every version of numpy.
    n_rows = _N_FLOAT_ROWS if are_floats(inputs) else _N_INTEGER_ROWS
    args = []
    kwargs = {}
    for record in inputs:
        fractions = random.random_sample((n_rows, *record["shape"]))
        if are_floats([record]):
            tensor = torch.from_numpy(fractions).float()
        else:
            tensor = torch.from_numpy(_integers(model, record, fractions)).to(getattr(torch, record["dtype"]))
        if record["name"] is None:
            args.append(tensor)
        else:
            kwargs[record["name"]] = tensor
    return Inputs(tuple(args), kwargs)


def _integers(model: nn.Module, record: InputRecord, fractions: np.ndarray) -> np.ndarray:
    """Return whole numbers in the shape of `fractions`.

    On a GPU, an index that is out of range breaks the whole process. So an input of unknown meaning gets only ones and
    then zeros, which are valid as ids, as categories, and as a mask of either sense.
    """
    if record["name"] == "input_ids" and (text_model := _text_model(model)) is not None:
        return _token_ids(text_model, fractions)
    if record["name"] == "token_type_ids":
        return np.zeros_like(fractions)
    if record["name"] == "attention_mask" or not record["shape"]:  # One number a row may be a length, and so not 0.
        return np.ones_like(fractions)
    if record["dtype"] == "uint8" and len(record["shape"]) >= 3:  # These are pixels.
        return np.floor(256 * fractions)
    n_rows, length = fractions.shape[:2]
    values = np.zeros_like(fractions)
    for row in range(n_rows):
        values[row, : 1 + row % max(length - 1, 1)] = 1
    return values


def _text_model(model: nn.Module) -> Any:
    """Return the outermost module that tells the size of its vocabulary, as those of transformers do, or else None."""
    module: Any
    for module in modules_of(model):
        with suppress(AttributeError, NotImplementedError):
            if module.get_input_embeddings().num_embeddings:
                return module
    return None


def _token_ids(text_model: Any, fractions: np.ndarray) -> np.ndarray:
    """Return ids from the second quarter of the vocabulary, because special tokens are usually at either end of it."""
    ids = np.floor((1 + fractions) * text_model.get_input_embeddings().num_embeddings / 4)
    config: Any = getattr(text_model, "config", None)
    if getattr(config, "is_encoder_decoder", False) and isinstance(getattr(config, "eos_token_id", None), int):
        ids[..., -1] = config.eos_token_id  # An encoder-decoder classifier reads this token.
    return ids
