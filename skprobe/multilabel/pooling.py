"""Fit the weights beta that all labels share, and a line for each label that is shrunk towards a shared one.

The calibrated log-odds of label l are `R(x)_l . beta + slope_l * z_l + intercept_l`, where z is the network's logits.
The slopes have a normal prior around zero, and the intercepts around their own mean. This is *partial pooling*: a label
with many positives gets its own Platt scaling, and a label with none gets the shared curve. The widths of both priors
are estimated from the data, by MacKay's evidence update.

`PooledObjective` is the loss as a function of beta alone, with the best lines for that beta put in. The search for
beta and for its penalty is therefore the one in `skprobe.calibrators.beta`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.beta import KEPT_VALUES, Point, choose_penalty, independent_rows, newton
from skprobe.calibrators.probing import HoldOut
from skprobe.common.arrays import row_chunks
from skprobe.rows.identity import effective_rows

# Before any evidence, a label's log-odds are expected to lie this far from the shared curve: at the label's centre
# because of its intercept, and one standard deviation away from there because of its slope.
_PRIOR_DEVIATION = 0.5
_PRIOR_COUNT = 2  # That expectation counts as much as this many labels whose lines the data determine well.
_NETWORK_UPDATES = 4  # The number of evidence updates for the network alone.
_PROBE_UPDATES = 2  # The number of further updates once the probes have their weights.

_MAX_STEPS = 100  # Newton's method needs far fewer steps, so this only ends a search that does not converge.
_MAX_HALVINGS = 40  # A step is then 1e-12 of its full size.
_MAX_LOG_ODDS = 100  # The odds are capped here, so that they cannot overflow.
# A search stops when it expects to gain less than this, in nats over all rows. The lines are fitted more closely than
# beta, whose search relies on them.
_BETA_TOLERANCE = 1e-5
_LINE_TOLERANCE = 1e-8
_CHUNK_CELLS = 2**14  # The few arrays of this size that one step needs fit the processor's cache.


class Fit(NamedTuple):
    """The calibrated log-odds are `R(x) weights + coef * z + intercept`. The last weight is the network's."""

    alpha: float
    weights: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray


def fit_pooled(holdout: HoldOut, alpha: float | str) -> Fit:
    """Return the fit for hold-out targets that are a matrix of 0, 1 and -1. `alpha` is the penalty, or "auto"."""
    depth = holdout.R.depth

    # 1. Calibrate the network alone, which is much cheaper than with the probes.
    objective = PooledObjective(holdout)
    point = objective.minimum(np.zeros(1), math.inf)
    objective.n_independent = independent_rows(objective, point, holdout, of=slice(None))
    objective.centre_lines()
    for _ in range(_NETWORK_UPDATES):
        point = objective.minimum(point.beta, math.inf)
        objective.update_priors()
    point = objective.minimum(point.beta, math.inf)
    beta = np.r_[np.zeros(depth - 1), point.beta]
    if depth == 1 or alpha == math.inf:
        return Fit(math.inf, beta, *objective.coefficients())

    # 2. From there, find the penalty and the weights of the probes.
    objective.include_probes()
    if alpha == "auto":
        alpha, point = choose_penalty(objective, objective(beta), holdout)
    else:
        point = objective.minimum(beta, float(alpha))
    for _ in range(_PROBE_UPDATES):
        objective.update_priors()
        point = objective.minimum(point.beta, float(alpha))
    return Fit(float(alpha), point.beta, *objective.coefficients())


@dataclass(frozen=True)
class _LineHessian:
    """The Hessian with respect to the lines, with their priors. A line is a slope and then an intercept.

    It has a 2 x 2 block for each label, less a matrix of rank one because the intercepts' prior is around their mean.
    """

    inverse_blocks: np.ndarray  # (n_labels, 2, 2)
    intercept_penalty: float

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply vectors of shape (..., n_labels, 2) by the inverse Hessian, with the Sherman-Morrison formula."""
        by_block = np.einsum("lij,...lj->...li", self.inverse_blocks, vectors)
        direction, denominator = self._rank_one_term()
        amounts = by_block[..., 1].sum(axis=-1) / denominator
        return by_block + direction * amounts[..., None, None]

    def posterior_variances(self) -> np.ndarray:
        """Return the summed variance of the slopes, and that of the intercepts around their mean, for one row."""
        direction, denominator = self._rank_one_term()
        n_labels = len(direction)
        variances = np.einsum("lii->i", self.inverse_blocks) + np.square(direction).sum(axis=0) / denominator
        total = direction[:, 1].sum()
        variance_of_intercept_sum = total + total**2 / denominator
        return variances - [0, variance_of_intercept_sum / n_labels]

    def _rank_one_term(self) -> tuple[np.ndarray, float]:
        """Return v and c, such that the inverse Hessian is the inverse blocks plus the outer product v v / c."""
        direction = self.inverse_blocks[:, :, 1]
        limit = len(direction) / self.intercept_penalty
        denominator = limit - direction[:, 1].sum()
        return direction, max(denominator, 1e-14 * limit)  # The subtraction may round a positive number to zero.


class _Lines(NamedTuple):
    """A line for each label, with the penalised loss and its derivatives there."""

    values: np.ndarray  # (n_labels, 2)
    loss: float
    gradient: np.ndarray
    hessian: _LineHessian


class PooledObjective:
    """The weighted mean over rows of the summed log loss of their known labels, as a function of beta.

    At first beta is only the network's weight. After `include_probes` it has a weight for every column of R(x).
    """

    bounds_network_weight = True  # The targets are smoothed, so there is always a finite optimum.

    def __init__(self, holdout: HoldOut) -> None:
        self.holdout = holdout
        self.normalised_weights = holdout.weights / holdout.weights.sum()
        self.n_independent = effective_rows(holdout.R.keys, holdout.weights)
        self._has_missing = bool((holdout.targets < 0).any())
        self._has_probes = False
        self._kept_stacks: list[tuple[slice, np.ndarray]] = []

        # Platt's smoothed targets replace 0 and 1. They count the cells of all labels together.
        row_counts = self.n_independent * self.normalised_weights
        n_present = row_counts @ (holdout.targets == 1).sum(axis=1)
        n_absent = row_counts @ (holdout.targets == 0).sum(axis=1)
        self._smoothed = np.array([1 / (n_absent + 2), (n_present + 1) / (n_present + 2)])

        n_labels = holdout.targets.shape[1]
        self._variances = np.full(2, _PRIOR_DEVIATION**2)  # The prior variances of a slope and of an intercept.
        base_log_odds = math.log((n_present + 1) / (n_absent + 1))
        self._lines = np.tile([0.0, base_log_odds], (n_labels, 1))
        self._scores: np.ndarray = np.zeros(holdout.targets.shape)  # R(x) beta.
        self._beta = np.zeros(1)
        self._line_derivatives = np.zeros((1, n_labels, 2))  # How the best lines move with beta.
        self._centre_logits()

    def __call__(self, beta: np.ndarray) -> Point:
        """Fit the lines for this beta. Return the loss with their penalty, and its derivatives as the lines follow."""
        for rows, stack in self._stacks():
            self._scores[rows] = combined_logits(stack, beta)
        expected_change = np.tensordot(beta - self._beta, self._line_derivatives, 1)
        lines = self._best_lines(start=self._lines + expected_change)

        # In the subscripts, d runs over the columns of R(x), n over the rows, and l over the labels.
        row_gradients = np.empty((len(beta), len(self._scores)))
        hessian = np.zeros((len(beta), len(beta)))
        mixed = np.zeros((len(beta), *lines.values.shape))  # The second derivatives by beta and by the lines.
        for rows, stack in self._stacks():
            _, residuals, curvatures = self._cells(rows, lines.values)
            weights = self.normalised_weights[rows]
            row_gradients[:, rows] = np.einsum("dnl,nl->dn", stack, residuals) * weights
            weighted = stack * (curvatures * weights[:, None])
            hessian += weighted.reshape(len(beta), -1) @ stack.reshape(len(beta), -1).T
            mixed[..., 0] += np.einsum("dnl,nl->dl", weighted, self._standardised[rows])
            mixed[..., 1] += weighted.sum(axis=1)

        self._beta = beta
        self._lines = lines.values
        self._line_hessian = lines.hessian
        self._line_derivatives = -lines.hessian.solve(mixed)
        hessian += np.einsum("dli,eli->de", mixed, self._line_derivatives)
        gradient = row_gradients.sum(axis=1) + np.einsum("dli,li->d", self._line_derivatives, lines.gradient)
        return Point(beta, lines.loss, gradient, hessian, row_gradients)

    def minimum(self, beta: np.ndarray, alpha: float) -> Point:
        """Return the optimum under the penalty `alpha`, from a search that starts at `beta`."""
        point = newton(self, self(beta), alpha, tolerance=_BETA_TOLERANCE / self.n_independent)
        if self._beta is not point.beta:  # The search ended with a step that it rejected.
            point = self(point.beta)
        return point

    def include_probes(self) -> None:
        """Make beta the weights of all columns of R(x), with the probes' at zero."""
        R = self.holdout.R
        self._has_probes = True
        self._beta = np.r_[np.zeros(R.depth - 1), self._beta]
        self._line_derivatives = np.zeros((R.depth, *self._lines.shape))
        if R.shape[0] * R.shape[1] <= KEPT_VALUES:
            self._kept_stacks = list(self._stacks())

    def centre_lines(self) -> None:
        """Measure each label's intercept at the logit where the present fit is least sure of that label.

        The lines stay the same. But the errors of a slope and an intercept become uncorrelated, as their priors assume.
        """
        curvatures = np.empty_like(self._scores)
        for rows in self._chunks():
            _, _, curvatures[rows] = self._cells(rows, self._lines)
        coef, intercept = self.coefficients()
        self._centre_logits(curvatures)
        self._lines = np.column_stack([coef * self._spread, intercept + coef * self._centres])

    def update_priors(self) -> None:
        """Move the variances of the slopes and of the intercepts towards those that the fitted lines show."""
        n_labels = len(self._lines)
        posterior = self._line_hessian.posterior_variances() / self.n_independent
        n_free = np.array([n_labels, n_labels - 1])  # The intercepts lose one degree of freedom to their mean.
        n_determined = np.maximum(n_free - posterior / self._variances, 0)
        squares = np.square(_deviations(self._lines)).sum(axis=0)
        self._variances = (squares + _PRIOR_COUNT * _PRIOR_DEVIATION**2) / (n_determined + _PRIOR_COUNT)

    def coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope and the intercept of each label's line, in terms of the network's own logit."""
        coef = self._lines[:, 0] / self._spread
        return coef, self._lines[:, 1] - coef * self._centres

    def _centre_logits(self, cell_weights: np.ndarray | float = 1.0) -> None:
        """Standardise the logits that the lines act on, with a centre for each label and one spread for all."""
        logits = self.holdout.logits
        weights = np.broadcast_to(cell_weights * self.normalised_weights[:, None], logits.shape)
        totals = np.maximum(weights.sum(axis=0), 1e-300)  # This avoids a division by zero.
        self._centres = np.einsum("nl,nl->l", weights, logits) / totals
        self._standardised = logits - self._centres
        variance = np.einsum("nl,nl,nl->", weights, self._standardised, self._standardised) / totals.sum()
        # Logits that are constant differ from their centres only by rounding, which must not be blown up.
        rounding_variance = 1e-20 * np.square(self._centres).mean()
        self._spread = math.sqrt(variance) if variance > rounding_variance else 1.0
        self._standardised /= self._spread

    def _best_lines(self, start: np.ndarray) -> _Lines:
        """Minimise the penalised loss over the lines, by Newton's method with backtracking."""
        lines = self._evaluate(start)
        for _ in range(_MAX_STEPS):
            step = lines.hessian.solve(lines.gradient)
            if np.vdot(step, lines.gradient) <= _LINE_TOLERANCE / self.n_independent:
                break
            for size in 0.5 ** np.arange(_MAX_HALVINGS):
                trial = self._evaluate(lines.values - size * step)
                if trial.loss < lines.loss:
                    break
            else:
                break  # What is left to gain is lost in rounding.
            lines = trial
        return lines

    def _evaluate(self, lines: np.ndarray) -> _Lines:
        """Return the penalised loss at these lines and the present beta, and its derivatives by the lines."""
        penalties = 1 / (self._variances * self.n_independent)
        gradient = penalties * _deviations(lines)
        loss = float(np.vdot(gradient, _deviations(lines))) / 2
        blocks = np.tile(np.diag(penalties), (len(lines), 1, 1))
        for rows in self._chunks():
            losses, residuals, curvatures = self._cells(rows, lines)
            weights = self.normalised_weights[rows]
            z = self._standardised[rows]
            loss += (weights @ losses).sum()
            gradient[:, 1] += weights @ residuals
            gradient[:, 0] += weights @ (residuals * z)
            blocks[:, 1, 1] += weights @ curvatures
            curvatures *= z
            blocks[:, 0, 1] += weights @ curvatures
            blocks[:, 0, 0] += weights @ (curvatures * z)
        blocks[:, 1, 0] = blocks[:, 0, 1]
        return _Lines(lines, loss, gradient, _LineHessian(np.linalg.inv(blocks), penalties[1]))

    def _cells(self, rows: slice, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the loss of each label in some rows, and its first and second derivatives by the log-odds.

        All three are zero where the label is missing.
        """
        labels = self.holdout.targets[rows]
        targets = self._smoothed.take(labels)
        log_odds = self._standardised[rows] * np.ascontiguousarray(lines[:, 0])
        log_odds += np.ascontiguousarray(lines[:, 1])
        log_odds += self._scores[rows]

        odds = np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
        p_absent = 1 / (1 + odds)
        p_present = odds * p_absent
        # The first term is what the cap took away. Beyond the cap, log(1 + odds) grows as the log-odds do.
        losses = np.maximum(log_odds - _MAX_LOG_ODDS, 0) - np.log(p_absent) - targets * log_odds
        results = losses, p_present - targets, p_present * p_absent
        if self._has_missing:
            for values in results:
                values *= labels >= 0
        return results

    def _chunks(self) -> Iterator[slice]:
        """Return the ranges of rows that are worked on at a time."""
        n_rows, n_labels = self._scores.shape
        return row_chunks(n_rows, n_labels, _CHUNK_CELLS)

    def _stacks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield chunks of rows with the columns of R(x) that beta weighs, in the shape (depth, n_rows, n_labels)."""
        if self._kept_stacks:
            yield from self._kept_stacks
            return
        for rows in self._chunks():
            if self._has_probes:
                yield rows, self.holdout.R.stack(rows)
            else:
                yield rows, self.holdout.logits[None, rows]


def _deviations(lines: np.ndarray) -> np.ndarray:
    """Return how far each line is from the centre of the prior, which is no slope and the mean intercept."""
    return lines - [0, lines[:, 1].mean()]
