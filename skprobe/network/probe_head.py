"""Probe scaling as a torch module. Probes of weight zero are left out, and their blocks are not tapped."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.calibrators.fading import LEAST_DISAGREEMENT, RAMP
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.network.heads import Head, ScaleHead
from skprobe.probes.base import BaseProbes, Parameters, abstaining, log_novelty
from skprobe.probes.linear import LinearProbes


def probe_head(calibrator: ProbeScalingCalibrator, probes: Any) -> Head:
    """`probes` is the step before the calibrator in a Pipeline, if there is one."""
    if calibrator.schema_.n_logits is None:
        raise ValueError("The calibrator was fitted without logits, so it belongs to no network. Fit it on a cache.")
    if not calibrator.weights_[:-1].any():
        return ScaleHead(calibrator.weights_[-1])
    probes = probes or calibrator.probes_
    if probes is None:
        raise ValueError("This calibrator was fitted on the output of probes. Serve the whole Pipeline.")
    kinds = probes if isinstance(probes, list) else [probes]
    for kind in kinds:
        if not isinstance(kind, BaseProbes):
            raise TypeError(f"Probes inside a {type(kind).__name__} cannot be served. Fit them on the cache itself.")
    if "+".join(kind.fit_id_ for kind in kinds) != calibrator.probes_id_:
        raise ValueError("The probes were refitted after the calibrator. Fit the calibrator again.")
    return ProbeHead(calibrator, kinds)


class _Probe(Head):
    """One probe's logits times `factor`, and beside them the projections that measure novelty."""

    mean: Tensor
    folded_weight: Tensor
    folded_bias: Tensor

    def __init__(self, kind: BaseProbes, probe: Parameters, factor: float, novelty: bool) -> None:
        super().__init__()
        self.factor, self.scores = factor, None if isinstance(kind, LinearProbes) else kind._scores
        weights, biases = [probe["novelty"][: None if novelty else 0]] if "novelty" in probe else [], np.zeros(0)
        if self.scores is None:
            weights, biases = [factor * probe["weight"], *weights], factor * probe["bias"]
        self.names = [] if self.scores is None else [name for name in probe if name != "novelty"]
        for name in self.names:
            self.keep(torch.float32 if probe[name].dtype.kind == "f" else torch.int64, **{name: probe[name]})
        weight = np.vstack(weights) / probe["scale"]
        self.keep(mean=probe["mean"], folded_weight=weight, folded_bias=np.pad(biases, (0, len(weight) - len(biases))))
        self.columns = [len(biases), len(weight) - len(biases)]

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        folded = functional.linear(features - self.mean, self.folded_weight, self.folded_bias)
        if self.scores is None:
            scores, projections = folded.split_with_sizes(self.columns, 1)
            return scores, projections
        return self.scores({name: getattr(self, name) for name in self.names}, features) * self.factor, folded


class ProbeHead(Head):
    beta: Tensor
    seen: Tensor
    places: Tensor
    novelty_weights: Tensor
    allowances: Tensor

    def __init__(self, calibrator: ProbeScalingCalibrator, kinds: list[BaseProbes]) -> None:
        super().__init__()
        used, fade = np.flatnonzero(calibrator.weights_[:-1]), calibrator.fade_
        every = [(kind, block) for kind in kinds for block in kind.probes_]
        chosen, beta = [every[index] for index in used], calibrator.weights_[used]
        self.blocks = tuple(block for block in calibrator.schema_.block_sizes if any(block == b for _, b in chosen))
        self.inputs = [self.blocks.index(block) for _, block in chosen]
        seen = np.array([kind.seen_ for kind, _ in chosen])
        self.network_weight, self.abstains = float(calibrator.weights_[-1]), not seen.all()
        # A probe that abstains is renormalised before it is weighted. Otherwise its weight is folded in.
        self.probes = nn.ModuleList(
            _Probe(kind, kind.probes_[block], 1.0 if self.abstains else float(weight), fade is not None)
            for (kind, block), weight in zip(chosen, beta, strict=True)
        )
        self.keep(beta=beta[:, None, None])
        self.keep(torch.bool, seen=seen[:, None])
        self.keep(torch.int64, places=np.maximum(np.cumsum(seen, axis=1) - 1, 0))
        self.fades = fade is not None
        if fade is not None:
            self.inverse_temperature, scale = fade["inverse_temperature"], fade["novelty_scale"]
            allowances = scale * fade["usual_novelty"][:, None] + fade["threshold"]  # Beliefs sum to one.
            self.keep(novelty_weights=scale * beta[:, None], allowances=allowances)

    def forward(self, features: list[Tensor], logits: Tensor) -> Tensor:
        outputs = [probe.forward(features[i]) for probe, i in zip(self.probes, self.inputs, strict=True)]
        scores, projections = zip(*outputs, strict=True)
        if self.abstains:
            spread = torch.stack([values.index_select(1, self.places[i]) for i, values in enumerate(scores)])
            weighted = abstaining(spread, logits, self.seen) * self.beta
        else:
            weighted = torch.stack(scores)
        probed = weighted.sum(dim=0).add(logits, alpha=self.network_weight).log_softmax(dim=1)
        return self._faded(probed, logits, projections) if self.fades else probed

    def _faded(self, probed: Tensor, logits: Tensor, projections: tuple[Tensor, ...]) -> Tensor:
        """As skprobe.calibrators.fading does it, with no branch on the data."""
        tempered = (logits * self.inverse_temperature).log_softmax(dim=1)
        beliefs = tempered.exp()
        disagreement = (beliefs * (tempered - probed)).sum(dim=1, keepdim=True).clamp(min=0.0)
        novelty = log_novelty(torch.stack(projections, dim=1))
        doubt = torch.addmm((disagreement + LEAST_DISAGREEMENT).log(), novelty, self.novelty_weights)
        share = torch.addmm(doubt, beliefs, self.allowances, beta=1 / RAMP, alpha=-1 / RAMP).clamp(0.0, 1.0)
        kept, faded = probed + (1 - share).clamp(min=1e-30).log(), tempered + share.log()
        larger = torch.maximum(kept, faded)  # ONNX spells logaddexp in a way that underflows.
        return larger + torch.log1p((torch.minimum(kept, faded) - larger).exp())
