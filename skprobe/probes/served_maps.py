"""Serve probe scaling with linear probes at every pixel, without enlarging a block.

A linear probe is a 1 x 1 convolution, and commutes with bilinear resizing. So it is applied at its block's own size,
and only its logits are resized. What is not linear is computed after that, so the result is that of the head on rows.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.activations import MASKED
from skprobe.common.arrays import row_chunks
from skprobe.network.head import Constants, Head
from skprobe.network.maps import as_map, as_rows, have_same_size
from skprobe.network.pooling import Shape
from skprobe.network.resizing import is_in_graph, resized, resized_bands, resized_energies
from skprobe.probes.applying import LEAST_ENERGY
from skprobe.probes.served import BatchedLinearProbes

_VALUES_PER_BAND = 2**18  # A CPU works on a band of the image at a time, whose logits stay in its cache.
_LOG_OF_2 = math.log(2)


class _Convolution(Constants):
    """One probe as a 1 x 1 convolution. Its outputs are `n_logits` logits, and then any projections for novelty."""

    def __init__(self, block: str, mean: Tensor, weight: Tensor, bias: Tensor, n_logits: int) -> None:
        # A narrow block has fewer directions of novelty than the others, and zeros in place of the rest.
        n_outputs = n_logits + max(1, int(weight[:, n_logits:].any(dim=0).sum()))
        arrays = {"mean": mean[:, None], "weight": weight[:, :n_outputs].T, "bias": bias[:n_outputs, None]}
        super().__init__({name: values.numpy() for name, values in arrays.items()})
        self.block = block

    def forward(self, maps: Mapping[str, Tensor]) -> Tensor:
        state = self.tensors()
        block = maps[self.block]
        weight = state["weight"].expand(block.shape[0], -1, -1)
        return torch.baddbmm(state["bias"], weight, block.flatten(2) - state["mean"]).unflatten(2, block.shape[2:])


class LinearMapHead(nn.Module):
    """Computes from maps what probe scaling's `Head` does from rows, if all of its probes are linear.

    The probes' weighted sum takes their place in that head's own formula, as a single probe with a weight of one.
    """

    def __init__(self, head: Head, readers: list[BatchedLinearProbes]) -> None:
        super().__init__()
        state = head.constants.tensors()
        n_probes = sum(len(reader.inputs) for reader in readers)
        self.weights = state["betas"][0, :n_probes].tolist()
        betas = state["betas"][:, n_probes - 1 :].clone()
        betas[0, 0] = 1
        self.constants = Constants({name: values.numpy() for name, values in (state | {"betas": betas}).items()})
        self.formula = head.formula
        self.centre = head.centre
        self.keeps_top = getattr(head.formula, "keywords", {}).get("keep_top", True)
        self.n_seen = readers[0].n_classes
        self.columns = _seen_and_unseen(readers[0])
        self.fades = readers[0].with_novelty
        self.probes = nn.ModuleList()
        for reader in readers:
            for (block,), parameters in zip(reader.inputs, reader.each_probe(), strict=True):
                self.probes.append(_Convolution(block, *parameters, self.n_seen))

    @classmethod
    def of(cls, head: Head) -> Self | None:
        """Return the form of `head` for maps, or None unless it sums linear probes that read one block each."""
        readers = [reader for reader in head.readers if isinstance(reader, BatchedLinearProbes)]
        if "betas" not in head.constants.names or len(readers) < len(head.readers):
            return None
        if any(len(blocks) > 1 for reader in readers for blocks in reader.inputs):
            return None
        kinds = {
            (reader.with_novelty, *reader.abstention.tensors().get("seen", torch.ones(0)).tolist())
            for reader in readers
        }
        return cls(head, readers) if len(kinds) == 1 else None

    def forward(self, maps: Mapping[str, Tensor], logits: Tensor, grid: Shape) -> Tensor:
        """Return the calibrated logits as a map. The network's `logits` were resized from the size `grid`."""
        size = tuple(logits.shape[2:])
        outputs = [probe(maps) for probe in self.probes]
        if not have_same_size(logits, grid):
            outputs = [resized(output, grid) for output in outputs]
        runs = _runs_of_one_size(outputs)
        terms = [output[:, : self.n_seen] for output in outputs]
        if not self.columns.names:
            terms = [self._weighted(terms[run], run) for run in runs]
        novelty = None
        if self.fades:
            projections = [output[:, self.n_seen :] for output in outputs]
            energies = torch.cat([resized_energies(projections[run], size) for run in runs], dim=1)
            novelty = (energies + LEAST_ENERGY).clamp_(min=LEAST_ENERGY).log()

        if is_in_graph() or logits.requires_grad or not logits.is_cpu or self.keeps_top:
            summed = self._sum([resized(term, size) for term in terms], logits.clamp(min=MASKED))
            rows = self._of_rows(as_rows(logits), as_rows(summed), None if novelty is None else as_rows(novelty))
            return as_map(rows, logits)
        return self._in_bands(terms, logits, novelty)

    def _of_rows(self, logits: Tensor, summed: Tensor, novelty: Tensor | None) -> Tensor:
        return self.formula(self.centre(logits), self.constants.tensors(), (summed[None], novelty))

    def _weighted(self, terms: list[Tensor], probes: slice) -> Tensor:
        """Return the sum of a term for each of these probes, times the probe's weight."""
        first, *others = self.weights[probes]
        total = first * terms[0]
        for weight, term in zip(others, terms[1:], strict=True):
            total.add_(term, alpha=weight)
        return total

    def _sum(self, terms: list[Tensor], logits: Tensor) -> Tensor:
        """Return the probes' weighted sum, less a constant for each pixel, from `terms` of the same size as `logits`.

        If the probes abstain on some classes, as `abstain_on_unseen` says, each must be normalised first, and so the
        terms are their own logits. Otherwise the terms are sums that are weighted already.
        """
        if not self.columns.names:
            return sum(terms[1:], start=terms[0])
        of_seen = self._weighted([term.log_softmax(dim=1) for term in terms], slice(None))
        columns = self.columns.tensors()
        log_p_of_any_seen = logits.index_select(1, columns["seen"]).logsumexp(dim=1, keepdim=True)
        of_unseen = sum(self.weights) * (logits.index_select(1, columns["unseen"]) - log_p_of_any_seen)
        return torch.cat([of_seen, of_unseen], dim=1).index_select(1, columns["order"])

    def _in_bands(self, terms: list[Tensor], logits: Tensor, novelty: Tensor | None) -> Tensor:
        """Return the head's result, running its formula only on the few pixels that `Fade` changes.

        For the others that formula is a weighted sum. This branches on the data, so it cannot be exported.
        """
        state = self.constants.tensors()
        scales = state["betas"][:, 1]
        biases = state["biases"][:, 0, :, None, None] if "biases" in state else scales.new_zeros(len(scales))
        size = tuple(logits.shape[2:])
        bands = list(row_chunks(size[0], logits[:, :, 0].numel(), _VALUES_PER_BAND))
        calibrated = torch.empty_like(logits)
        is_faded = []
        for band, *own_terms in zip(bands, *(resized_bands(term, size, bands) for term in terms), strict=True):
            own_logits = logits[:, :, band].clamp(min=MASKED)
            combined = self._sum(own_terms, own_logits).addcmul_(scales[0], own_logits).add_(biases[0])
            calibrated[:, :, band] = combined
            if novelty is not None:
                fallback = (scales[-1] * own_logits).add_(biases[-1])
                is_faded.append(_is_faded(combined, fallback, novelty[:, :, band], state))

        pixels = torch.cat(is_faded, dim=1).nonzero(as_tuple=True) if is_faded else ()
        faded = None
        if novelty is not None and len(pixels[0]):
            combined, own_logits, own_novelty = (part.movedim(1, -1)[pixels] for part in (calibrated, logits, novelty))
            summed = combined - scales[0] * own_logits.clamp(min=MASKED) - biases[0].flatten()
            faded = self._of_rows(own_logits, summed, own_novelty)
        if "log_prior" in state:
            calibrated += state["log_prior"][:, None, None]
        if faded is not None:
            calibrated.movedim(1, -1)[pixels] = faded
        return calibrated


def _seen_and_unseen(reader: BatchedLinearProbes) -> Constants:
    """Return the seen classes, the unseen ones, and the order that sorts both. It is empty if all were seen."""
    if not reader.abstention.names:
        return Constants({})
    is_seen = reader.abstention.tensors()["seen"].numpy()
    seen, unseen = np.flatnonzero(is_seen), np.flatnonzero(~is_seen)
    return Constants({"seen": seen, "unseen": unseen, "order": np.argsort(np.r_[seen, unseen])})


def _runs_of_one_size(maps: list[Tensor]) -> list[slice]:
    """Divide some maps into runs of neighbours that have the same size."""
    starts = [index for index in range(1, len(maps)) if not have_same_size(maps[index - 1], maps[index])]
    return [slice(start, stop) for start, stop in pairwise([0, *starts, len(maps)])]


def _is_faded(combined: Tensor, fallback: Tensor, novelty: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Tell at which pixels `faded_logits_torch` gives the fallback any weight. This overwrites both kinds of logits."""
    for logits in (combined, fallback):  # Powers of 2 take half as long as powers of e.
        logits.sub_(logits.amax(dim=1, keepdim=True)).div_(_LOG_OF_2)
    odds = fallback.exp2()
    total = odds.sum(dim=1)
    mean_gap = fallback.sub_(combined).mul_(odds).sum(dim=1) / total
    divergence = _LOG_OF_2 * mean_gap + (combined.exp2_().sum(dim=1) / total).log()
    of_divergence, of_novelty, of_classes = state["of_signs"][:, 1].split([1, novelty.shape[1], odds.shape[1]])
    weights = of_divergence * (divergence.clamp(min=0) + state["least_disagreement"]).log()
    weights += (of_novelty[:, None, None] * novelty).sum(dim=1)
    weights += odds.mul_(of_classes[:, None, None]).sum(dim=1) / total
    return weights > 0
