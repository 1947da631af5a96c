"""Calibrate for other class frequencies than the hold-out set's.

Each probe's logits, and the network's, carry the frequencies that it was trained on. With those taken off, beta
weighs only evidence. It is fitted with the hold-out set's frequencies added, and predicts with the wanted ones.
Bayes' rule applied afterwards does worse, as beta has by then used the probes as a stand-in for the frequencies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skprobe.calibrators.intercepts import InterceptModels, Intercepts
from skprobe.messages import listing
from skprobe.probes.logits import ProbeLogits


@dataclass(frozen=True)
class Priors:
    """Logs of class frequencies, up to a constant, in the network's column order."""

    implied: np.ndarray  # (d, n_classes): those in each part of R(x).
    holdout: np.ndarray

    @classmethod
    def of(cls, R: ProbeLogits, models: InterceptModels, base: Intercepts) -> Priors:
        """`base` is the network, calibrated to the hold-out set. What it did not have to add, the network had."""
        holdout = np.full(len(models.seen), np.log(0.5 / models.n_rows))  # A class with no rows counts as half of one.
        holdout[models.seen] = np.log(models.frequencies)
        of_network = _centred(holdout - base.bias, models.seen)
        # Probes from before the frequencies were stored most likely trained on what the network did.
        of_probes = [
            of_network if shares is None else _centred(np.log(np.where(shares > 0, shares, 1)), shares > 0)
            for shares in R.class_shares
        ]
        implied = np.array([*of_probes, of_network / base.inverse_temperature][: R.depth])
        return cls(implied, holdout)


def resolve_prior(class_prior: Any, labels: np.ndarray, names: Sequence[Any] | None) -> np.ndarray:
    """The option `class_prior` as frequencies that sum to one. `labels` and `names` are those of the columns."""
    if isinstance(class_prior, str) and class_prior == "uniform":
        return np.full(len(labels), 1 / len(labels))
    by_label = hasattr(class_prior, "items")  # A dict, or a pandas Series.
    given = _by_column(dict(class_prior.items()), labels.tolist(), names) if by_label else class_prior
    try:
        values = np.array(given, np.float64)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != labels.shape or not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError(
            f"class_prior must be 'uniform', a dict of label to frequency, or {len(labels)} frequencies in the order "
            f"of classes_; none negative, and not all zero. Got {class_prior!r:.200}."
        )
    if not by_label:
        values = values[np.sort(labels).searchsorted(labels)]
    return values / values.sum()


def _by_column(frequencies: Mapping[Any, Any], labels: list[Any], names: Sequence[Any] | None) -> list[Any]:
    """The keys are labels, or else class names."""
    is_named = names is not None and not frequencies.keys() & set(labels)
    keys = list(names or ()) if is_named else labels
    if unknown := [key for key in frequencies if key not in keys]:
        raise ValueError(f"class_prior names {listing(unknown)}, and the classes are {listing(keys)}. Correct it.")
    if missing := [key for key in keys if key not in frequencies]:
        raise ValueError(f"class_prior lacks {listing(missing)}. Give every class a frequency, which may be 0.")
    return [frequencies[key] for key in keys]


def _centred(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A class of which nothing is known is an average one."""
    return np.where(known, values - values[known].mean(), 0)
