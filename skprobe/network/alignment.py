"""Move the padding of served texts to the side on which extraction padded them.

Many models number their positions from the start of the batch, or classify its first token. Padding on the other side
then changes a text's result, although the mask hides it.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.lengths import by_name, parameter_names
from skprobe.provenance import Provenance

_MASK = "attention_mask"
_TOKEN_ARGUMENTS = ("input_ids", "token_type_ids", "response_mask", _MASK)


@dataclass(frozen=True)
class TokenAlignment:
    """Rotates each row of tokens so that its padding is on one side. It has no branch on values, so it exports."""

    parameters: tuple[str, ...]  # The names of the parameters of the model's `forward`.
    pads_left: bool

    @classmethod
    def recorded(cls, provenance: Provenance, model: nn.Module) -> Self | None:
        """Return the alignment that extraction used, or None if the user's own code padded the rows."""
        record = provenance.preprocessing or {}
        if "vocabulary" not in record:  # Only a tokenizer of transformers records one, and skprobe chooses its side.
            return None
        return cls(parameter_names(model), record.get("padding_side") == "left")

    def __call__(self, inputs: Inputs) -> Inputs:
        """Return the aligned inputs. They are left as they are if any other tensor, such as positions, is given."""
        indices = self._indices(inputs)
        if indices is None:
            return inputs
        return inputs.map(lambda tokens: tokens.gather(1, indices.to(tokens.device)))

    def restored(self, output: Tensor, inputs: Inputs) -> Tensor:
        """Return an output for each aligned token, of shape (n_rows, length, ...), in the order of the `inputs`."""
        indices = self._indices(inputs)
        if indices is None:
            return output
        inverse = indices.scatter(1, indices, torch.ones_like(indices).cumsum(1) - 1).to(output.device)
        if output.dim() == 3:
            inverse = inverse[:, :, None].expand_as(output)
        return output.gather(1, inverse)

    def _indices(self, inputs: Inputs) -> Tensor | None:
        """Return the index in `inputs` of each aligned token, or None if they cannot be aligned."""
        arguments = by_name(inputs, self.parameters)
        mask = arguments.get(_MASK)
        others = [value for name, value in arguments.items() if name not in _TOKEN_ARGUMENTS]
        if not isinstance(mask, Tensor) or mask.dim() != 2 or next(tensors_in(others), None) is not None:
            return None
        n_real_so_far = (mask != 0).long().cumsum(1)
        if self.pads_left:
            shift = (n_real_so_far < n_real_so_far[:, -1:]).sum(1, keepdim=True) + 1
        else:
            shift = (n_real_so_far == 0).sum(1, keepdim=True)
        counts = torch.ones_like(n_real_so_far).cumsum(1)
        width = counts[:, -1:]
        indices = counts - 1 + shift
        return torch.where(indices < width, indices, indices - width)
