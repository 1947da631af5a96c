"""Check that the torch form of a user's own class computes what its estimator does."""

from typing import Any

import numpy as np
import torch

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step, listed, network_order, parts_of, steps_of, thawed
from skprobe.network.head import Head
from skprobe.schema import Schema

_TOLERANCE = 1e-3
_LOGIT_SCALES = np.geomspace(0.1, 30, 32)[:, None]  # One a row, from undecided to saturated.


def check_agreement(calibrator: Any, head: Head) -> None:
    """A subclass may override any method, so this runs both forms. skprobe's own classes are held to it by tests."""
    final = last_step(calibrator)
    kinds = steps_of(calibrator)[:-1] or listed(getattr(final, "probes_", None))
    modules = {type(thawed(part)).__module__.partition(".")[0] for part in (*parts_of(calibrator), *kinds)}
    if modules <= {"skprobe", "sklearn"}:
        return
    X = _made_up(final.schema_)
    features = {name: torch.from_numpy(X.block(name)) for name in X.block_names}
    logits = torch.from_numpy(X.shifted_logits()).float()
    for kind in kinds if head.blocks else []:  # Made-up rows may fade, which would hide the probes.
        R = kind.transform(X)
        readers = kind.served(np.arange(len(R.names)), with_novelty=False)
        served = torch.cat([reader(features, logits)[0] for reader in readers])
        _compare(kind, served, np.exp(R.stack(slice(None))[:-1]), "probe_logits")
    expected = calibrator.predict_proba(X)[:, network_order(calibrator)]
    _compare(final, head(features, logits), expected, "calibrate and calibrate_torch")


def _made_up(schema: Schema) -> Activations:
    random = np.random.default_rng(0)
    n_rows = len(_LOGIT_SCALES)
    blocks = {name: random.standard_normal((n_rows, size), np.float32) for name, size in schema.block_sizes.items()}
    return Activations(blocks, _LOGIT_SCALES * random.standard_normal((n_rows, schema.n_classes or 0)))


def _compare(estimator: Any, logits: torch.Tensor, expected: np.ndarray, hooks: str) -> None:
    gap = np.abs(logits.softmax(dim=-1).numpy(force=True) - expected).max()
    if not gap <= _TOLERANCE:
        raise TypeError(
            f"{type(estimator).__name__} cannot be served: its torch form differs from its own predictions by "
            f"{gap:.2g}. Put the whole formula in {hooks}; see docs/guides/extending.md."
        )
