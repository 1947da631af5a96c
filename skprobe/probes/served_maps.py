"""Serve probe scaling with linear probes at every pixel, without enlarging a block.

A linear probe is a 1 x 1 convolution, and commutes with bilinear resizing. So it is applied at its block's own size,
and only its few outputs are resized. What is not linear, such as novelty, is computed from those afterwards.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.activations import MASKED
from skprobe.network.head import Constants, Head
from skprobe.network.maps import as_map, as_rows, have_same_size
from skprobe.probes.applying import LEAST_ENERGY
from skprobe.probes.served import BatchedLinearProbes

Resize = Callable[[Tensor], Tensor]  # It brings a map from its block's size to that of the output.

_VECTOR_WIDTH = 8  # A CPU resizes a multiple of this many channels several times quicker than any other number.


class _Convolution(Constants):
    """A 1 x 1 convolution of a block less its `mean`. Zeros pad the output to a multiple of the vector width."""

    def __init__(self, block: str, mean: Tensor, weight: Tensor, bias: Tensor) -> None:
        padding = (0, -len(bias) % _VECTOR_WIDTH)
        weight, bias = functional.pad(weight, padding), functional.pad(bias, padding)
        super().__init__({"mean": mean[:, None].numpy(), "weight": weight.numpy(), "bias": bias.numpy()})
        self.block = block

    def forward(self, maps: Mapping[str, Tensor]) -> Tensor:
        """Return a map whose channels are last in memory, where they are quickest to resize."""
        state = self.tensors()
        block = maps[self.block]
        centred = block.flatten(2) - state["mean"]
        outputs = centred.mT.bmm(state["weight"].expand(block.shape[0], -1, -1)) + state["bias"]
        return outputs.unflatten(1, block.shape[2:]).movedim(-1, 1)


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
        self.keeps_top = head.formula.keywords["keep_top"]  # type: ignore[attr-defined]
        self.n_seen = readers[0].n_classes
        self.abstention = readers[0].abstention

        self.probes = nn.ModuleList()
        self.novelties = nn.ModuleList()
        for reader in readers:
            for (block,), (mean, weight, bias) in zip(reader.inputs, reader.each_probe(), strict=True):
                self.probes.append(_Convolution(block, mean, weight[:, : self.n_seen], bias[: self.n_seen]))
                if reader.with_novelty:
                    # A narrow block has fewer directions of novelty, and the others are zeros.
                    directions = weight[:, self.n_seen :]
                    directions = directions[:, : max(1, int(directions.any(dim=0).sum()))]
                    self.novelties.append(_Convolution(block, mean, directions, torch.zeros(directions.shape[1])))

    @classmethod
    def of(cls, head: Head) -> Self | None:
        """Return the form of `head` for maps, or None unless it sums linear probes that read one block each."""
        readers = [reader for reader in head.readers if isinstance(reader, BatchedLinearProbes)]
        is_probe_scaling = "betas" in head.constants.names and isinstance(head.formula, partial)
        if not is_probe_scaling or not readers or len(readers) < len(head.readers):
            return None
        read_one_block = all(len(blocks) == 1 for reader in readers for blocks in reader.inputs)
        seen = {reader.abstention.tensors().get("seen", torch.ones(0)).numpy().tobytes() for reader in readers}
        return cls(head, readers) if read_one_block and len(seen) == 1 else None

    def forward(self, maps: Mapping[str, Tensor], logits: Tensor, resize: Resize) -> Tensor:
        """Return the calibrated logits, as a map. The network's `logits` already have the output's size."""
        logits = logits.clamp(min=MASKED)
        if self.abstention.names:
            summed = self._sum_with_abstention(maps, logits, resize)
        else:
            summed = self._sum(maps, resize)
        novelty = None
        if self.novelties:
            lengths = [
                torch.linalg.vector_norm(resize(project(maps)).movedim(1, -1), dim=-1) for project in self.novelties
            ]
            novelty = (torch.stack(lengths, dim=1).square() + LEAST_ENERGY).log()
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or self.keeps_top:
            rows = self._of_rows(as_rows(logits), as_rows(summed), None if novelty is None else as_rows(novelty))
            return as_map(rows, logits)
        return self._with_few_faded(logits, summed, novelty)

    def _of_rows(self, logits: Tensor, summed: Tensor, novelty: Tensor | None) -> Tensor:
        return self.formula(self.centre(logits), self.constants.tensors(), (summed[None], novelty))

    def _sum(self, maps: Mapping[str, Tensor], resize: Resize) -> Tensor:
        """Return the weighted sum of the probes' logits. Those of one size are added before they are resized."""
        sums: list[Tensor] = []
        for weight, probe in zip(self.weights, self.probes, strict=True):
            outputs = weight * probe(maps)
            index = next((index for index, other in enumerate(sums) if have_same_size(other, outputs)), None)
            if index is None:
                sums.append(outputs)
            else:
                sums[index] = sums[index] + outputs
        total = resize(sums[0])
        for other in sums[1:]:
            total += resize(other)
        return total[:, : self.n_seen].contiguous()

    def _sum_with_abstention(self, maps: Mapping[str, Tensor], logits: Tensor, resize: Resize) -> Tensor:
        """Return the weighted sum of what `abstain_on_unseen` gives each probe, less a constant for each pixel.

        That depends on each probe's normalisation, which is not linear. So the probes are resized one by one.
        """
        state = self.abstention.tensors()
        is_seen = state["seen"][:, None, None]
        total = logits.new_zeros(logits.shape[0], self.n_seen, *logits.shape[2:])
        for weight, probe in zip(self.weights, self.probes, strict=True):
            total.add_(resize(probe(maps))[:, : self.n_seen].contiguous().log_softmax(dim=1), alpha=weight)
        log_odds = logits - logits.masked_fill(~is_seen, MASKED).logsumexp(dim=1, keepdim=True)
        return torch.where(is_seen, total.index_select(1, state["places"]), sum(self.weights) * log_odds)

    def _with_few_faded(self, logits: Tensor, summed: Tensor, novelty: Tensor | None) -> Tensor:
        """Return the head's result, running its formula only on the few pixels that `Fade` changes.

        For the others that formula is a weighted sum. This branches on the data, so it cannot be exported.
        """
        state = self.constants.tensors()
        betas = state["betas"]

        def weighted(index: int) -> Tensor:
            bias = state["biases"][index, 0, :, None, None] if "biases" in state else logits.new_zeros(())
            return torch.addcmul(bias, betas[index, 1], logits)

        calibrated = weighted(0).add_(summed)
        is_faded = None
        if novelty is not None:
            is_faded = _fallback_weights(calibrated, weighted(-1), novelty, state) > 0
        if "log_prior" in state:
            calibrated += state["log_prior"][:, None, None]
        if novelty is not None and is_faded is not None:
            pixels = is_faded.nonzero(as_tuple=True)
            if len(pixels[0]):
                rows = [values.movedim(1, -1)[pixels] for values in (logits, summed, novelty)]
                calibrated.movedim(1, -1)[pixels] = self._of_rows(*rows)
        return calibrated


def _fallback_weights(combined: Tensor, fallback: Tensor, novelty: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Return the weight that `faded_logits_torch` gives the fallback at each pixel, before it is clipped to [0, 1]."""
    log_q = fallback.log_softmax(dim=1)
    q = log_q.exp()
    divergence = ((log_q - combined.log_softmax(dim=1)) * q).sum(dim=1) + state["least_disagreement"]
    of_divergence, of_novelty, of_classes = state["of_signs"][:, 1].split([1, novelty.shape[1], q.shape[1]])
    linear = of_novelty[None] @ novelty.flatten(2) + of_classes[None] @ q.flatten(2)
    return of_divergence * divergence.log() + linear.view_as(divergence)
