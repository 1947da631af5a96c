"""Tell models apart by their weights, however those are stored."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from skprobe.common.arrays import raw_bytes
from skprobe.provenance import Provenance

_PIECE = 2**22  # Weights are widened this many at a time, as one table of them may take gigabytes.


def fingerprint(model: nn.Module) -> str:
    """A digest of a model's weights and statistics, whatever their names or device."""
    return _digest(_leaves(list(model.state_dict().values())))


def has_fingerprint(model: nn.Module, recorded: str) -> bool:
    found = weights_provenance(model)
    return recorded in (found.fingerprint, found.plain_fingerprint)


def weights_provenance(model: nn.Module) -> Provenance:
    """Return a provenance that holds only the model's fingerprints.

    Files of skprobe 0.1 have a digest of the plain tensors alone, so that is added where it differs.
    """
    values = model.state_dict().values()
    if all(map(_is_plain, values)):
        return Provenance(fingerprint=fingerprint(model))
    return Provenance(fingerprint=fingerprint(model), plain_fingerprint=_digest(filter(_is_plain, values)))


def _digest(leaves: Iterator[torch.Tensor | bytes]) -> str:
    digest = xxhash.xxh3_128()
    for leaf in leaves:
        if isinstance(leaf, bytes):
            digest.update(leaf)
            continue
        digest.update(repr(tuple(leaf.shape)).encode())
        for piece in leaf.detach().reshape(-1).split(_PIECE):
            digest.update(raw_bytes((piece.float() if piece.is_floating_point() else piece).cpu().numpy()))
    return digest.hexdigest()


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or hasattr(value, "__tensor_flatten__"):
        return False
    return value.layout == torch.strided and not value.is_quantized


def _leaves(value: Any) -> Iterator[torch.Tensor | bytes]:
    """All that is in packed parameters and extra state too. Other objects have no form that is sure to be stable."""
    if _is_plain(value):
        yield value
    elif hasattr(type(value), "__tensor_flatten__"):  # It wraps tensors, as torchao's weights do.
        yield from _leaves([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, torch.Tensor):
        yield value.dequantize() if value.is_quantized else value.to_dense()
    elif isinstance(value, torch.ScriptObject):
        yield from _leaves(value.__getstate__())
    elif isinstance(value, Mapping | tuple | list):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(member)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _leaves(value.tolist())
    elif isinstance(value, io.BytesIO):
        yield value.getvalue()
    elif isinstance(value, int | float | str | bytes):
        yield repr(value).encode()
