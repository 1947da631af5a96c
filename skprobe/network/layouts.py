"""Read a block's output also where it is a packed sequence, or quantized."""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from skprobe.network.inputs import main_tensor


def block_tensor(output: Any) -> torch.Tensor | None:
    """What is pooled of a module's output. Of packed sequences it is each row's mean, in the rows' own order."""
    if isinstance(output, torch.Tensor) and not output.is_quantized:  # The usual case, which serving pays for.
        return main_tensor(output)
    found = stored_block(output)
    if isinstance(found, PackedSequence):
        padded, lengths = pad_packed_sequence(found, batch_first=True)
        return padded.flatten(2).sum(1, dtype=torch.float32) / lengths.to(padded.device)[:, None]
    return found.dequantize() if found is not None and found.is_quantized else found


def stored_block(output: Any) -> torch.Tensor | PackedSequence | None:
    """The same, in the form that the module gave it."""
    first = output[0] if type(output) in (tuple, list) and output else output
    if isinstance(first, PackedSequence):
        return first if first.data.is_floating_point() and first.data.dim() > 1 else None
    if isinstance(first, torch.Tensor) and first.is_quantized:
        return first
    return main_tensor(output)
