"""Temperature scaling with an intercept for each class, which a network needs if it expects another class mix."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from skprobe.activations import MASKED
from skprobe.calibrators.tempering import inverse_temperature
from skprobe.common.arrays import log_softmax, row_chunks

# Normal priors, as precisions: on the log of the change of temperature, on how much of the hold-out set's class
# frequencies the network lacks (all of them, by default), and on what remains of each intercept, in nats.
_PRECISIONS = (0.25, 4.0, 1.0)
_LEAST_GAIN = 0.02  # Of the NLL. Less is not worth a model that is harder to explain.
_CHANCE_GAIN = 2.5  # In nats over all rows. A useless parameter gains more about once in forty times.


@dataclass(frozen=True)
class Intercepts:
    """softmax(inverse_temperature * logits + bias), and its NLL on the rows that it was fitted on."""

    inverse_temperature: float
    bias: np.ndarray
    loss: float
    lacking: float = 0.0  # The multiple of the log-frequencies that is in `bias`.


class InterceptModels:
    """Nested models of a hold-out set. They see only the classes that it has, and give no other a bias."""

    def __init__(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, n_rows: float) -> None:
        """`n_rows` is how many independent rows these are worth."""
        self.n_rows = n_rows
        self.seen = np.bincount(targets, minlength=logits.shape[1]) > 0
        self._targets = np.cumsum(self.seen)[targets] - 1
        self._shares = weights / weights.sum()
        self._logits = logits
        if not self.seen.all():
            self._logits = logits[:, self.seen] - logits[:, self.seen].max(axis=1, keepdims=True)
        self.frequencies = np.bincount(self._targets, self._shares)
        self._log_frequencies = np.log(self.frequencies) - self.frequencies @ np.log(self.frequencies)
        self._has_errors = bool(self._logits[np.arange(len(targets)), self._targets].any())
        inverse = inverse_temperature(self._logits, self._targets, weights) if self.seen.sum() > 1 else 1.0
        self._unit = inverse or 1 / (np.abs(self._logits[self._logits > MASKED]).mean() or 1)
        self.temperature = self._model(max(inverse, 1e-6 * self._unit), np.zeros(len(self.frequencies)))

    def with_frequencies(self, fit_multiple: bool) -> Intercepts:
        """The bias is the log of each class's frequency, or a multiple of that."""
        if not self._has_errors:  # Nothing can be measured, so the prior stands.
            return replace(self._model(self._unit, self._log_frequencies), lacking=1.0)
        return self._fit(each_class=False, fit_multiple=fit_multiple)

    def best_from(self, simplest: Intercepts) -> Intercepts:
        """`simplest`, unless a richer model is clearly better."""
        if not self._has_errors:
            return simplest
        _, _, slopes, curvatures = self._evaluate(simplest.inverse_temperature, simplest.bias[self.seen])
        if np.sum(slopes**2 / (curvatures + 1 / self.n_rows)) < _LEAST_GAIN * simplest.loss:
            return simplest  # That is twice the gain that a Newton step foretells.
        by_frequency = self._fit(each_class=False)
        best = by_frequency if self.is_better(by_frequency, simplest) else simplest
        by_class = self._fit(each_class=True)
        n_parameters = float(np.sum(curvatures / (curvatures + _PRECISIONS[2] / self.n_rows)))
        return by_class if self.is_better(by_class, best, n_parameters) else best

    def is_better(self, model: Intercepts, other: Intercepts, n_parameters: float = 0) -> bool:
        """By Akaike's criterion, with a margin."""
        gain = other.loss - model.loss
        return gain > max(_LEAST_GAIN * other.loss, (_CHANCE_GAIN + n_parameters) / self.n_rows)

    def _fit(self, each_class: bool, fit_multiple: bool = True) -> Intercepts:
        """The parameters are the log of the change of temperature, `lacking` - 1, and the rest of each bias."""
        n_free = len(self.frequencies) if each_class else 0
        ridge = np.repeat(_PRECISIONS, [1, 1, n_free]) / self.n_rows

        def unpacked(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            bias = (1 + parameters[1]) * self._log_frequencies
            return self._unit * np.exp(parameters[0]), bias + parameters[2:] if each_class else bias

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            loss, by_log_scale, by_bias, _ = self._evaluate(*unpacked(parameters))
            gradient = np.r_[by_log_scale, by_bias @ self._log_frequencies, by_bias[:n_free]]
            return loss + ridge @ parameters**2 / 2, gradient + ridge * parameters

        # A network cannot lack more than all of the frequencies. A few rows of a rare class often suggest that it does.
        bounds = [(-10.0, 10.0), (None if fit_multiple else 0.0, 0.0)] + [(None, None)] * n_free
        options = {"maxiter": 100, "ftol": 1e-10, "gtol": 1e-7}
        found = minimize(objective, np.zeros(2 + n_free), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return replace(self._model(*unpacked(found.x)), lacking=float(1 + found.x[1]))

    def _model(self, inverse: float, bias: np.ndarray) -> Intercepts:
        of_all_classes = np.zeros(len(self.seen))
        of_all_classes[self.seen] = bias - self.frequencies @ bias
        return Intercepts(float(inverse), of_all_classes, self._evaluate(inverse, bias)[0])

    def _evaluate(self, inverse: float, bias: np.ndarray) -> tuple[float, float, np.ndarray, np.ndarray]:
        """The NLL; its slope by the log of `inverse`; and its slope and curvature by each bias."""
        loss = by_log_scale = 0.0
        by_bias, curvatures = np.zeros((2, len(bias)))
        for rows in row_chunks(len(self._logits), len(bias), 2**17):
            tempered = inverse * self._logits[rows]
            shares = self._shares[rows]
            log_p = log_softmax(tempered + bias)
            of_label = np.arange(len(log_p)), self._targets[rows]
            errors = np.exp(log_p)
            curvatures += shares @ (errors * (1 - errors))
            errors[of_label] -= 1
            loss -= shares @ log_p[of_label]
            by_log_scale += shares @ np.einsum("nk,nk->n", errors, tempered)
            by_bias += shares @ errors
        return float(loss), float(by_log_scale), by_bias, curvatures
