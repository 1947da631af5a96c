"""Check an exported file's decisions against its policy's."""

from typing import Any

import numpy as np
from scipy.special import softmax

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import network_order

_ROUNDING = 1e-3  # Of a logit.
_TOLERANCE = 0.02  # Of an output that is a number, such as a p-value.


def check_decisions(outputs: dict[str, np.ndarray], policy: Any, X: Activations) -> None:
    """`outputs` are the file's for X, and their logits are known to be right.

    A row within rounding of a threshold may go either way, so a decision need only match the policy's for the
    file's own logits, or for those made a little sharper or flatter.
    """
    order = network_order(policy)
    logits = outputs["logits"].astype(np.float64)[:, np.argsort(order)]
    is_top = logits == logits.max(axis=1, keepdims=True)
    variants = [policy.decisions(X, softmax(logits + nudge * is_top, axis=1)) for nudge in (0, -_ROUNDING, _ROUNDING)]
    for name in variants[0]:
        allowed = np.array([variant[name] for variant in variants], np.float64)
        allowed = allowed[:, :, order] if allowed.ndim == 3 else allowed
        found = outputs[name].astype(np.float64)
        is_right = (allowed.min(axis=0) - _TOLERANCE <= found) & (found <= allowed.max(axis=0) + _TOLERANCE)
        if not is_right.all():
            raise ValueError(
                f"The exported model's output {name!r} differs from the policy's. No file was kept. Try the other "
                "format, or serve it from Python with skprobe.CalibratedModel."
            )
