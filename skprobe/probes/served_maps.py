"""Serve a weighted sum of linear probes at every pixel, without enlarging a block.

A linear probe is a 1 x 1 convolution, and commutes with bilinear resizing. So it is applied at its block's own size,
and only its logits are resized. What is not linear is computed after that, so the result is that of the head on rows.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.activations import MASKED
from skprobe.network.head import Constants, Features, shifted
from skprobe.network.maps import as_map, as_rows, have_same_size
from skprobe.network.pooling import Shape
from skprobe.network.resizing import resized
from skprobe.probes.served import BatchedLinearProbes

LastStep = Callable[[Tensor, Tensor], Tensor]  # It changes rows of calibrated logits, given the network's.

_LOG_OF_2 = math.log(2)


def linear_map_head(
    readers: Sequence[nn.Module], beta: np.ndarray, bias: np.ndarray, last_step: LastStep | None
) -> nn.Module | None:
    """Return a module that computes R(x) beta + bias from maps. `beta` ends with the network's weight.

    The result is None unless all probes are linear, read one block each, and have seen the same classes.
    """
    probes = []
    seen_classes = set()
    for reader in readers:
        if not isinstance(reader, BatchedLinearProbes) or any(len(blocks) > 1 for blocks in reader.inputs):
            return None
        is_seen = reader.abstention.tensors().get("seen", torch.ones(len(bias), dtype=torch.bool))
        seen_classes.add(tuple(is_seen.tolist()))
        for (block,), parameters in zip(reader.inputs, reader.each_probe(), strict=True):
            probes.append(_Convolution(block, *parameters))
    if len(seen_classes) != 1:
        return None
    return _LinearMapHead(probes, np.array(seen_classes.pop()), beta, bias, last_step)


class _Convolution(Constants):
    """One linear probe as a 1 x 1 convolution of its block."""

    def __init__(self, block: str, mean: Tensor, weight: Tensor, bias: Tensor) -> None:
        bias = bias.double() - mean.double() @ weight.double()
        super().__init__({"weight": weight.T.numpy(), "bias": bias[:, None].numpy()})
        self.block = block

    def forward(self, maps: Features) -> Tensor:
        state = self.tensors()
        block = maps[self.block].float()
        weight = state["weight"].expand(block.shape[0], -1, -1)
        return torch.baddbmm(state["bias"], weight, block.flatten(2)).unflatten(2, block.shape[2:])


class _LinearMapHead(nn.Module):
    """The module that `linear_map_head` returns. Its logits differ from the rows' by a constant for each pixel."""

    def __init__(
        self,
        probes: list[_Convolution],
        is_seen: np.ndarray,
        beta: np.ndarray,
        bias: np.ndarray,
        last_step: LastStep | None,
    ) -> None:
        super().__init__()
        self.probes = nn.ModuleList(probes)
        self.probe_weights: list[float] = beta[:-1].tolist()
        self.network_weight = float(beta[-1])
        self.last_step = last_step
        self.has_unseen = not is_seen.all()
        seen, unseen = np.flatnonzero(is_seen), np.flatnonzero(~is_seen)
        order = np.argsort(np.r_[seen, unseen])
        self.constants = Constants({"bias": bias[:, None, None], "seen": seen, "unseen": unseen, "order": order})

    def forward(self, maps: Features, logits: Tensor, grid: Shape) -> Tensor:
        """Return the calibrated logits as a map. The network's `logits` were resized from the size `grid`."""
        outputs = [probe(maps) for probe in self.probes]
        if not have_same_size(logits, grid):
            outputs = [resized(output, grid) for output in outputs]
        calibrated = self._sum_with_unseen(outputs, logits) if self.has_unseen else self._sum(outputs, logits)
        calibrated.add_(self.constants.tensors()["bias"])
        if self.last_step is None:
            return calibrated
        return as_map(self.last_step(as_rows(calibrated), shifted(as_rows(logits))), logits)

    def _sum(self, outputs: list[Tensor], logits: Tensor) -> Tensor:
        """Return R(x) beta. Successive outputs of one size are summed first, so that they are resized only once."""
        sums: list[Tensor] = []
        for weight, output in zip(self.probe_weights, outputs, strict=True):
            if sums and have_same_size(output, sums[-1]):
                sums[-1].add_(output, alpha=weight)
            else:
                sums.append(weight * output)
        total = logits.clamp(min=MASKED).mul_(self.network_weight)
        for term in sums:
            total.add_(resized(term, logits.shape[2:]))
        return total

    def _sum_with_unseen(self, outputs: list[Tensor], logits: Tensor) -> Tensor:
        """Return R(x) beta, if the probes have no logits for some classes.

        As in `abstain_on_unseen`, a probe gives such a class the network's odds against all seen classes together. That
        takes a sum of exponentials for each probe and pixel. Powers of 2 take half as long as powers of e.
        """
        state = self.constants.tensors()
        seen = logits.index_select(1, state["seen"]).clamp_(min=MASKED)
        unseen = logits.index_select(1, state["unseen"]).clamp_(min=MASKED)
        of_seen = self.network_weight * seen
        log_odds = unseen - _log_of_total(seen.mul_(1 / _LOG_OF_2))
        of_unseen = self.network_weight * unseen + sum(self.probe_weights) * log_odds
        for weight, output in zip(self.probe_weights, outputs, strict=True):
            exponents = resized(output / _LOG_OF_2, logits.shape[2:])
            of_seen.add_(exponents, alpha=weight * _LOG_OF_2)
            of_unseen.add_(_log_of_total(exponents), alpha=weight)
        return torch.cat([of_seen, of_unseen], dim=1).index_select(1, state["order"])


def _log_of_total(exponents: Tensor) -> Tensor:
    """Return the natural logarithm of the sum of 2 ** exponents over the classes. This overwrites the exponents."""
    largest = exponents.detach().amax(dim=1, keepdim=True)
    return exponents.sub_(largest).exp2_().sum(dim=1, keepdim=True).log().add_(largest, alpha=_LOG_OF_2)
