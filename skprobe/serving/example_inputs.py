"""Made-up inputs for tracing a model and for checking its exported file, and the axes of theirs that may vary.

A cache holds no inputs, so these are made from the names, shapes and types that the extraction recorded.
"""

import torch
from torch import Tensor, nn

from skprobe.network.inputs import Inputs
from skprobe.provenance import InputRecord, Provenance

# For each input, by its name in the exported file: the number and the name of each axis whose size may vary.
DynamicAxes = dict[str, dict[int, str]]

_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")
_LENGTH_AXIS = 1
# Made-up texts start from the recorded length, brought within these bounds. Each seed then takes one more token off.
_MIN_LENGTH = 7
_MAX_LENGTH = 16


def dynamic_axes(provenance: Provenance, model: nn.Module) -> DynamicAxes:
    """Return the axes that may vary, in the order of the inputs: the batch, and the length if the model allows."""
    records = provenance.inputs or []
    n_unnamed = sum(record["name"] is None for record in records)
    axes = {}
    for index, record in enumerate(records):
        name = record["name"]
        if not name:
            name = "input" if n_unnamed == 1 else f"input{index}"
        axes[name] = {0: "batch"}
        if _is_sequence(record, provenance):
            axes[name][_LENGTH_AXIS] = "length"

    has_length = any(_LENGTH_AXIS in varying for varying in axes.values())
    if has_length and not _takes_any_length(model, provenance, axes):
        return {name: {0: "batch"} for name in axes}
    return axes


def _is_sequence(record: InputRecord, provenance: Provenance) -> bool:
    """Tell whether this input's second axis counts tokens, and the probes would accept another number of them."""
    # A masked block with a grid is averaged over its tokens. One with no grid is flattened, which fixes their number.
    masked_blocks = [block for block in provenance.pooling or [] if block["masked"]]
    is_averaged = [block["grid"] is not None for block in masked_blocks]
    if record["name"] in _TOKEN_ARGUMENTS:
        return all(is_averaged)
    if not any(is_averaged) or not record["shape"]:
        return False
    # An input of any other name counts tokens if it is as long as an input of ids or a mask.
    for other in provenance.inputs or []:
        is_ids_or_mask = len(other["shape"]) == 1 and "float" not in other["dtype"]
        if is_ids_or_mask and other["shape"][0] == record["shape"][0]:
            return True
    return False


def _takes_any_length(model: nn.Module, provenance: Provenance, axes: DynamicAxes) -> bool:
    """Tell whether the model runs on two lengths. One that adds a whole table of positions to its tokens does not."""
    try:
        with torch.no_grad():
            for seed in range(2):
                inputs = example_inputs(model, provenance, axes, n_rows=2, seed=seed)
                model(*inputs.args, **inputs.kwargs)
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


def example_inputs(model: nn.Module, provenance: Provenance, axes: DynamicAxes, n_rows: int, seed: int) -> Inputs:
    """Return seeded random inputs of the recorded shapes. Texts get another length for each seed, and some padding."""
    generator = torch.Generator().manual_seed(seed)
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    n_tokens = embeddings[0].num_embeddings if embeddings else 2

    args = []
    kwargs = {}
    for record, varying in zip(provenance.inputs or [], axes.values(), strict=True):
        name = record["name"] or ""
        dtype = getattr(torch, record["dtype"])
        shape = [n_rows, *record["shape"]]
        if _LENGTH_AXIS in varying:
            shape[_LENGTH_AXIS] = min(max(shape[_LENGTH_AXIS], _MIN_LENGTH), _MAX_LENGTH) - seed

        if len(shape) == 2 and (name.endswith("mask") or dtype == torch.bool):
            is_real = _real_tokens(n_rows, shape[_LENGTH_AXIS])
            tensor = ~is_real if "pad" in name else is_real
        elif dtype.is_floating_point:
            draw = torch.rand if seed % 2 else torch.randn  # A model may expect pixels in [0, 1] or standardised ones.
            tensor = draw(shape, generator=generator)
        elif name == "token_type_ids":
            tensor = torch.zeros(shape)
        else:  # Special tokens, such as the padding, usually have low ids.
            tensor = torch.randint(n_tokens // 2, n_tokens, shape, generator=generator)

        if name:
            kwargs[name] = tensor.to(dtype)
        else:
            args.append(tensor.to(dtype))

    config = getattr(model, "config", None)
    if {"input_ids", "attention_mask"} <= kwargs.keys() and config and getattr(config, "is_encoder_decoder", False):
        _end_texts(kwargs["input_ids"], kwargs["attention_mask"], config.eos_token_id)
    return Inputs(tuple(args), kwargs)


def _real_tokens(n_rows: int, length: int) -> Tensor:
    """Return a mask in which each row has one real token fewer than the row before.

    Every row holds both values, so it has real tokens whichever value the model takes to mean padding.
    """
    n_real = (length - 1 - torch.arange(n_rows)).clamp(min=1)
    return torch.arange(length) < n_real[:, None]


def _end_texts(ids: Tensor, mask: Tensor, end_token: int) -> None:
    """End each row with its only end-of-text token, in place. An encoder-decoder classifier reads that token."""
    ids[ids == end_token] -= 1
    last_tokens = mask.sum(1).long() - 1
    ids[torch.arange(len(ids)), last_tokens] = end_token
