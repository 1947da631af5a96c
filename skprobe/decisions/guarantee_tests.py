"""Measure a policy's guarantees on labelled rows, and test whether they fail by more than chance explains."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from skprobe.decisions.drift_samples import Sample


class Trial(NamedTuple):
    """How one guarantee did on each of the new rows."""

    applies: np.ndarray  # Whether the guarantee is about the row, as the error rate is about accepted rows only.
    has_failed: np.ndarray
    classes: np.ndarray  # If the guarantee is by class, this holds each row's class, and otherwise zeros.
    max_rate: float  # The guaranteed rate of failures.
    n_supporting: np.ndarray  # For each value of `classes`, how many threshold rows the guarantee rests on.

    @property
    def rate(self) -> float:
        """The rate of failures, by row."""
        return float(self.has_failed[self.applies].mean())

    def p_value(self, rows: np.ndarray, sample: Sample) -> float:
        """Test the guarantee on a sample of `rows`. Each class is tested, with Bonferroni's correction.

        A threshold from finitely many rows has a true failure rate that is only close to `max_rate`. That rate is
        given a beta distribution, so the number of failures is beta-binomial.
        """
        rows = rows[sample.rows]
        rows = rows[self.applies[rows]]
        if not len(rows):
            return 1.0
        worth = sample.size / len(sample.rows)
        classes, indices = np.unique(self.classes[rows], return_inverse=True)
        n_rows = np.ceil(worth * np.bincount(indices))
        n_failed = np.rint(worth * np.bincount(indices, self.has_failed[rows]))
        alpha = self.max_rate * self.n_supporting[classes] + 1
        beta = (1 - self.max_rate) * self.n_supporting[classes] + 1
        return float(min(1, len(classes) * stats.betabinom.sf(n_failed - 1, n_rows, alpha, beta).min()))
