"""Each calibrator's prediction as a torch module, from pooled features and logits to calibrated logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.activations import LOG_OF_ZERO
from skprobe.calibrators.matrix import MatrixScalingCalibrator
from skprobe.calibrators.one_vs_rest import CurveCalibrator
from skprobe.calibrators.platt import PlattCalibrator
from skprobe.calibrators.temperature import TemperatureCalibrator
from skprobe.calibrators.uncalibrated import Uncalibrated


class Head(nn.Module):
    """`blocks` names the features that it takes. Its arrays follow the model's device, but keep their precision."""

    blocks: tuple[str, ...] = ()

    def keep(self, dtype: torch.dtype = torch.float32, **arrays: Any) -> None:
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(np.asarray(array), dtype=dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(moved, recurse)


def checked_logits(logits: Tensor) -> Tensor:
    """As the estimators read them: each row's largest is zero, and -inf is very small."""
    logits = logits - logits.amax(dim=1, keepdim=True)
    lowest = logits.nan_to_num(neginf=0.0).amin(dim=1, keepdim=True)
    return torch.maximum(logits, (lowest - 1).clamp(max=LOG_OF_ZERO))


class ScaleHead(Head):
    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = float(weight)

    def forward(self, features: list[Tensor], logits: Tensor) -> Tensor:
        return logits * self.weight


class PlattHead(Head):
    slope: Tensor
    intercept: Tensor

    def __init__(self, calibrator: PlattCalibrator) -> None:
        super().__init__()
        self.keep(slope=calibrator.coef_, intercept=calibrator.intercept_)

    def forward(self, features: list[Tensor], logits: Tensor) -> Tensor:
        is_best = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(dim=1, keepdim=True)
        others = torch.where(is_best, -torch.inf, logits)
        rest = others.logsumexp(dim=1, keepdim=True)
        log_odds = torch.where(is_best, -rest, logits - torch.log1p(rest.exp() - others.exp()))
        z = log_odds * self.slope + self.intercept
        return z.clamp(max=0.0) - torch.log1p((-z.abs()).exp())  # ONNX spells logsigmoid in a way that underflows.


class MatrixHead(Head):
    weight: Tensor
    bias: Tensor

    def __init__(self, calibrator: MatrixScalingCalibrator) -> None:
        super().__init__()
        self.scale, self.floor = float(calibrator.inverse_temperature_), float(np.log(calibrator.floor_))
        self.keep(weight=calibrator.coef_, bias=calibrator.intercept_)

    def forward(self, features: list[Tensor], logits: Tensor) -> Tensor:
        z = (logits * self.scale).log_softmax(dim=1).clamp(min=self.floor)
        return functional.linear(z, self.weight, self.bias) if self.weight.dim() == 2 else z * self.weight + self.bias


class CurveHead(Head):
    """A piecewise linear curve is a sum of ramps. It takes float64, as steps near 1 can be very narrow."""

    starts: Tensor
    widths: Tensor
    rises: Tensor
    first: Tensor

    def __init__(self, calibrator: CurveCalibrator) -> None:
        super().__init__()
        self.scale, self.floor = float(getattr(calibrator, "inverse_temperature_", 1)), float(calibrator.floor_)
        length = 1 + max(curve.shape[1] for curve in calibrator.curves_)
        padded = [np.pad(curve, ((0, 0), (0, length - curve.shape[1])), "edge") for curve in calibrator.curves_]
        x, y = np.stack(padded, axis=1)
        widths = np.where(np.diff(x) > 0, np.diff(x), 1)
        self.keep(torch.float64, starts=x[:, :-1], widths=widths, rises=np.diff(y), first=y[:, 0])

    def forward(self, features: list[Tensor], logits: Tensor) -> Tensor:
        scores = (logits.double() * self.scale).softmax(dim=1)
        climbed = ((scores[..., None] - self.starts) / self.widths).clamp(0.0, 1.0)
        return (self.first + (climbed * self.rises).sum(dim=2)).float().clamp(self.floor, 1.0).log()


def logit_head(calibrator: Any) -> Head:
    match calibrator:
        case Uncalibrated():
            return ScaleHead(1)
        case TemperatureCalibrator():
            return ScaleHead(calibrator.weights_[0])
        case PlattCalibrator():
            return PlattHead(calibrator)
        case MatrixScalingCalibrator():
            return MatrixHead(calibrator)
        case CurveCalibrator():
            return CurveHead(calibrator)
    raise TypeError(f"{type(calibrator).__name__} is not one of skprobe's calibrators, so it cannot be served.")
