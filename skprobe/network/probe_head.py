"""Probe scaling as a torch module. Probes of weight zero are left out, and their blocks are not tapped."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from torch import Tensor
from torch.nn import functional

from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.network.heads import Head, ScaleHead
from skprobe.probes.base import BaseProbes, abstaining


def probe_head(calibrator: ProbeScalingCalibrator, probes: Any) -> Head:
    """`probes` is the step before the calibrator in a Pipeline, if there is one."""
    if calibrator.schema_.n_logits is None:
        raise ValueError("The calibrator was fitted without logits, so it belongs to no network. Fit it on a cache.")
    if not calibrator.weights_[:-1].any():
        return ScaleHead(calibrator.weights_[-1])
    probes = probes or calibrator.probes_
    probes = probes.estimator if isinstance(probes, FrozenEstimator) else probes
    if probes is None:
        raise ValueError("This calibrator was fitted on the output of probes. Serve the whole Pipeline.")
    if not isinstance(probes, BaseProbes):
        raise TypeError(
            f"Probes inside a {type(probes).__name__} cannot be served. Fit the probes on the cache itself."
        )
    if probes.fit_id_ != calibrator.probes_id_:
        raise ValueError("The probes were refitted after the calibrator. Fit the calibrator again.")
    return ProbeHead(calibrator, probes)


class ProbeHead(Head):
    mean: Tensor
    weight: Tensor
    bias: Tensor
    beta: Tensor
    seen: Tensor
    places: Tensor

    def __init__(self, calibrator: ProbeScalingCalibrator, probes: BaseProbes) -> None:
        super().__init__()
        used = np.flatnonzero(calibrator.weights_[:-1])
        self.blocks = tuple(calibrator.probe_blocks_[index] for index in used)
        self.network_weight, self.abstains = float(calibrator.weights_[-1]), not probes.seen_.all()
        fitted, beta = [probes.probes_[block] for block in self.blocks], calibrator.weights_[used]
        self.sizes = [len(probe["mean"]) for probe in fitted]
        # A probe that abstains is renormalised before it is weighted. All others fold in their weight.
        folded = np.ones(len(used)) if self.abstains else beta
        weights = [factor * probe["weight"] / probe["scale"] for factor, probe in zip(folded, fitted, strict=True)]
        biases = folded[:, None] * np.array([probe["bias"] for probe in fitted])
        self.keep(mean=np.concatenate([probe["mean"] for probe in fitted]), weight=np.hstack(weights), beta=beta)
        self.keep(bias=biases if self.abstains else biases.sum(axis=0))
        self.keep(torch.bool, seen=probes.seen_)
        self.keep(torch.int64, places=np.maximum(np.cumsum(probes.seen_) - 1, 0))

    def forward(self, features: list[Tensor], logits: Tensor) -> Tensor:
        centred = torch.cat(features, dim=1) - self.mean
        if not self.abstains:
            return functional.linear(centred, self.weight, self.bias).add(logits, alpha=self.network_weight)
        pairs = zip(centred.split(self.sizes, dim=1), self.weight.split(self.sizes, dim=1), strict=True)
        scores = torch.stack([functional.linear(x, weight) for x, weight in pairs]) + self.bias[:, None]
        scores = abstaining(scores.index_select(2, self.places), logits, self.seen)
        return (scores * self.beta[:, None, None]).sum(dim=0).add(logits, alpha=self.network_weight)
