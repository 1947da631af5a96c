"""Handle class frequencies that differ between training, the hold-out set and live data (label shift).

The logits of each probe, and those of the network, include the class frequencies of their training data. With the
option `class_prior`, those frequencies are subtracted, so that beta weighs only the evidence. beta is fitted with the
hold-out set's frequencies added, and predicts with the frequencies that the user gave. Applying Bayes' rule after an
ordinary fit does worse, because beta has by then used the probes as a substitute for the frequencies.

A probe records its training frequencies, but the network does not. `InterceptModels` estimates them, by fitting a
temperature and an intercept for each class: what the intercepts need not add, the network already has.

Logits that predict no class, such as a response's own log-odds, lack the frequencies altogether, and beta has no
intercept that could supply them. So they always take this path, by default with the hold-out set's own frequencies.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize

from skprobe.activations import MASKED
from skprobe.calibrators.probing import HoldOut
from skprobe.calibrators.temperature_solver import inverse_temperature
from skprobe.common.arrays import as_numpy, log_softmax, row_chunks, row_max
from skprobe.messages import advice, listing
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.traits import row_traits

ClassPrior = ArrayLike | Mapping[Any, float]

# These are the precisions of normal priors on the parameters of `InterceptModels`.
_TEMPERATURE_PRECISION = 0.25  # On the log of the factor by which the temperature changes.
_MULTIPLE_PRECISION = 4.0  # On the multiple of the log-frequencies. Its mean is one: the network lacks all of them.
_INTERCEPT_PRECISION = 1.0  # On the rest of each intercept, in nats.

_MIN_RELATIVE_GAIN = 0.02  # A smaller share of the loss is not worth a model that is harder to explain.
_CHANCE_GAIN = 2.5  # In nats over all rows. A useless parameter gains more than this about once in forty times.


def resolve_prior(class_prior: ClassPrior, labels: np.ndarray, names: Sequence[Hashable] | None) -> np.ndarray:
    """Return the option `class_prior` as frequencies that sum to one, in the network's column order.

    `labels` and `names` hold the label and the class name of each column.
    """
    if isinstance(class_prior, str) and class_prior == "uniform":
        return np.full(len(labels), 1 / len(labels))
    if hasattr(class_prior, "items"):  # This is a dict or a pandas Series.
        by_column = _in_column_order(dict(class_prior.items()), labels.tolist(), names)
        frequencies = _checked_frequencies(by_column, len(labels), class_prior)
    else:
        by_sorted_label = _checked_frequencies(class_prior, len(labels), class_prior)
        frequencies = by_sorted_label[np.sort(labels).searchsorted(labels)]
    return frequencies / frequencies.sum()


def _in_column_order(
    frequencies: Mapping[Any, float], labels: list[Hashable], names: Sequence[Hashable] | None
) -> list[float]:
    """Return the frequency of each column. The keys are read as class names if more of them are names than labels."""
    keys = labels
    if names is not None and len(frequencies.keys() & names) > len(frequencies.keys() & labels):
        keys = list(names)
    unknown = [key for key in frequencies if key not in keys]
    if unknown:
        raise ValueError(f"{_option_name()} names {listing(unknown)}, but the classes are {listing(keys)}. Use those.")
    missing = [key for key in keys if key not in frequencies]
    if missing:
        raise ValueError(f"{_option_name()} lacks {listing(missing)}. Give every class a frequency, which may be 0.")
    return [as_numpy(frequencies[key]).tolist() for key in keys]


def _checked_frequencies(values: object, n_classes: int, class_prior: ClassPrior) -> np.ndarray:
    """Return `values` as an array of one valid frequency for each class. An error quotes `class_prior`."""
    forms = advice(
        shell=f"'uniform', or {n_classes} frequencies, one for each class",
        python=f"'uniform', a dict of label to frequency, or {n_classes} frequencies in the order of classes_",
    )
    message = f"{_option_name()} must be {forms}, with none negative and not all zero. Got {class_prior!r:.200}."
    try:
        frequencies = as_numpy(values).astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(message) from None
    is_valid = np.isfinite(frequencies) & (frequencies >= 0)
    if frequencies.shape != (n_classes,) or not is_valid.all() or not frequencies.any():
        raise ValueError(message)
    return frequencies


def _option_name() -> str:
    return advice(shell="--class-prior", python="class_prior")


@dataclass(frozen=True)
class NetworkAlone:
    """The network calibrated without probes, as softmax(inverse_temperature * logits + bias).

    The search for beta starts here, and out-of-distribution rows fall back to it.
    """

    inverse_temperature: float
    bias: np.ndarray

    def with_intercepts_if_better(self, holdout: HoldOut) -> NetworkAlone:
        """Return a calibration with an intercept for each class if that is clearly better, and otherwise this one."""
        models = InterceptModels.of(holdout)
        best = models.best_from(models.temperature)
        if best is models.temperature:
            return self
        return NetworkAlone(best.inverse_temperature, best.bias)


@dataclass(frozen=True)
class Priors:
    """The logs of class frequencies, up to a constant, in the network's column order."""

    implied: np.ndarray  # The shape is (d, n_classes): the frequencies that each part of R(x) includes.
    holdout: np.ndarray


def estimate_priors(holdout: HoldOut) -> tuple[Priors, NetworkAlone]:
    """Return the class frequencies in R(x) and in the hold-out set, and the network calibrated for equal ones."""
    if row_traits(holdout.R.source.schema.task).predicts_class:
        models = InterceptModels.of(holdout)
        best = models.best_from(models.with_frequencies(fit_multiple=False))
    else:
        models, best = _fit_from_any_level(holdout)
    # A class that the hold-out set lacks counts as half a row.
    holdout_prior = np.full(len(models.seen), np.log(0.5 / models.n_rows))
    holdout_prior[models.seen] = np.log(models.frequencies)
    network_prior = _centred(holdout_prior - best.bias, models.seen)
    implied = _implied_priors(holdout.R, network_prior, best.inverse_temperature)
    alone = NetworkAlone(best.inverse_temperature, -best.inverse_temperature * implied[-1])
    return Priors(implied, holdout_prior), alone


def _fit_from_any_level(holdout: HoldOut) -> tuple[InterceptModels, InterceptModel]:
    """Fit a temperature and an intercept for each class, to logits whose level says nothing. This is Platt scaling.

    The priors of `InterceptModels` expect small intercepts, so the fit is made on logits that are centred on their
    mean. The model that is returned is for the logits as they were given.
    """
    is_unmasked = (holdout.logits > MASKED).all(axis=1)
    weights = holdout.weights * is_unmasked
    centre = weights @ holdout.logits / (weights.sum() or 1)
    centred = holdout.logits - centre
    models = InterceptModels(centred - row_max(centred), holdout.targets, holdout.weights, holdout.effective_size)
    model = models.with_intercepts()
    return models, replace(model, bias=model.bias - model.inverse_temperature * centre)


def _implied_priors(R: ProbeLogits, network_prior: np.ndarray, inverse: float) -> np.ndarray:
    """Return the log-frequencies in each part of R(x). `network_prior` is that of `inverse` times the logits."""
    priors = []
    for frequencies in R.class_shares:
        if frequencies is None:  # Probes from an old file record none. They most likely shared the network's data.
            priors.append(network_prior)
        else:
            is_seen = frequencies > 0
            priors.append(_centred(np.log(np.where(is_seen, frequencies, 1)), is_seen))
    if R.depth > len(priors):
        priors.append(network_prior / inverse)
    return np.array(priors)


def _centred(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Subtract the mean of the known values, and set the others to zero, as for an average class."""
    return np.where(is_known, values - values[is_known].mean(), 0)


@dataclass(frozen=True)
class InterceptModel:
    """The model softmax(inverse_temperature * logits + bias), with its mean log loss on the rows of its fit."""

    inverse_temperature: float
    bias: np.ndarray
    loss: float
    frequency_multiple: float = 0.0  # `bias` includes this multiple of the log of each class's frequency.


class _Derivatives(NamedTuple):
    loss: float
    log_scale_gradient: float  # With respect to the log of the inverse temperature.
    bias_gradient: np.ndarray
    bias_curvature: np.ndarray  # The diagonal of the Hessian. It stays zero unless it is asked for.


class InterceptModels:
    """Three nested models of a hold-out set, each a temperature plus a bias.

    The bias is zero, a multiple of the log of the class frequencies, or that plus a free intercept for each class.
    The models use only the classes that occur in `targets`, and give the others a bias of zero. `n_rows` is the
    number of independent rows that the data are worth.
    """

    def __init__(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, n_rows: float) -> None:
        self.n_rows = n_rows
        self.seen = np.bincount(targets, minlength=logits.shape[1]) > 0
        self._targets = np.cumsum(self.seen)[targets] - 1
        self._normalised_weights = weights / weights.sum()
        self._logits = logits
        if not self.seen.all():
            self._logits = logits[:, self.seen] - logits[:, self.seen].max(axis=1, keepdims=True)
        self.frequencies = np.bincount(self._targets, self._normalised_weights)
        self._log_frequencies = np.log(self.frequencies) - self.frequencies @ np.log(self.frequencies)
        self._has_errors = bool((self._logits.argmax(axis=1) != self._targets).any())

        inverse = 1.0
        if self.seen.sum() > 1:
            inverse = inverse_temperature(self._logits, self._targets, weights)
        # The fits multiply this inverse temperature by a factor, so it must not be zero.
        self._start_inverse = inverse
        if inverse == 0:
            typical_logit = np.abs(self._logits[self._logits > MASKED]).mean()
            self._start_inverse = 1 / (typical_logit or 1)
        self.temperature = self._model(max(inverse, 1e-6 * self._start_inverse), np.zeros(len(self.frequencies)))

    @classmethod
    def of(cls, holdout: HoldOut) -> Self:
        return cls(holdout.logits, holdout.targets, holdout.weights, holdout.effective_size)

    def with_frequencies(self, fit_multiple: bool) -> InterceptModel:
        """Return the model whose bias is the log of each class's frequency, or a fitted multiple of that."""
        if not self._has_errors:  # Nothing can be fitted, so each parameter stays at the mean of its prior.
            return replace(self._model(self._start_inverse, self._log_frequencies), frequency_multiple=1.0)
        return self._fit(each_class=False, fit_multiple=fit_multiple)

    def with_intercepts(self) -> InterceptModel:
        """Return the model that has a free intercept for each class."""
        if not self._has_errors:
            return self.with_frequencies(fit_multiple=False)
        return self._fit(each_class=True, fit_multiple=False)

    def best_from(self, simplest: InterceptModel) -> InterceptModel:
        """Return `simplest`, unless a model with more parameters is clearly better."""
        if not self._has_errors:
            return simplest
        derivatives = self._evaluate(simplest.inverse_temperature, simplest.bias[self.seen], with_curvature=True)
        curvature = derivatives.bias_curvature
        # This is twice the gain that one Newton step predicts. If even that is too small, the fits can be skipped.
        possible_gain = np.sum(derivatives.bias_gradient**2 / (curvature + 1 / self.n_rows))
        if possible_gain < _MIN_RELATIVE_GAIN * simplest.loss:
            return simplest

        best = simplest
        by_frequency = self._fit(each_class=False)
        if self.is_better(by_frequency, best):
            best = by_frequency
        by_class = self._fit(each_class=True)
        n_parameters = float(np.sum(curvature / (curvature + _INTERCEPT_PRECISION / self.n_rows)))
        if self.is_better(by_class, best, n_parameters):
            best = by_class
        return best

    def is_better(self, model: InterceptModel, other: InterceptModel, n_parameters: float = 0) -> bool:
        """Return whether `model`, which has `n_parameters` more, wins by Akaike's criterion with a margin."""
        gain = other.loss - model.loss
        return gain > max(_MIN_RELATIVE_GAIN * other.loss, (_CHANCE_GAIN + n_parameters) / self.n_rows)

    def _fit(self, each_class: bool, fit_multiple: bool = True) -> InterceptModel:
        """Return the model with the lowest penalised loss.

        The parameters are the log of the factor on the inverse temperature, the frequency multiple minus one, and,
        with `each_class`, the rest of each class's bias.
        """
        n_intercepts = len(self.frequencies) if each_class else 0
        precisions = [_TEMPERATURE_PRECISION, _MULTIPLE_PRECISION] + [_INTERCEPT_PRECISION] * n_intercepts
        ridge = np.array(precisions) / self.n_rows

        def inverse_and_bias(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            bias = (1 + parameters[1]) * self._log_frequencies
            if each_class:
                bias = bias + parameters[2:]
            return self._start_inverse * np.exp(parameters[0]), bias

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            loss, log_scale_gradient, bias_gradient, _ = self._evaluate(*inverse_and_bias(parameters))
            gradient = np.r_[log_scale_gradient, bias_gradient @ self._log_frequencies, bias_gradient[:n_intercepts]]
            return loss + ridge @ parameters**2 / 2, gradient + ridge * parameters

        # The multiple is at most one, because a network cannot lack more than all of the frequencies. Without this
        # bound, a few rows of a rare class often suggest that it does.
        multiple_bounds = (None, 0.0) if fit_multiple else (0.0, 0.0)
        bounds = [(-10.0, 10.0), multiple_bounds, *[(None, None)] * n_intercepts]
        options = {"maxiter": 100, "ftol": 1e-10, "gtol": 1e-7}
        found = minimize(objective, np.zeros(len(ridge)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return replace(self._model(*inverse_and_bias(found.x)), frequency_multiple=float(1 + found.x[1]))

    def _model(self, inverse: float, bias: np.ndarray) -> InterceptModel:
        """Return the model with these parameters. `bias` has a value for each class that occurs."""
        full_bias = np.zeros(len(self.seen))
        full_bias[self.seen] = bias - self.frequencies @ bias
        return InterceptModel(float(inverse), full_bias, self._evaluate(inverse, bias).loss)

    def _evaluate(self, inverse: float, bias: np.ndarray, with_curvature: bool = False) -> _Derivatives:
        """Return the mean log loss of softmax(inverse * logits + bias), and its derivatives."""
        loss = 0.0
        log_scale_gradient = 0.0
        bias_gradient = np.zeros(len(bias))
        bias_curvature = np.zeros(len(bias))
        for rows in row_chunks(len(self._logits), len(bias), 2**17):
            scaled = inverse * self._logits[rows]
            weights = self._normalised_weights[rows]
            log_p = log_softmax(scaled + bias)
            at_label = np.arange(len(log_p)), self._targets[rows]
            loss -= weights @ log_p[at_label]
            p = np.exp(log_p)
            if with_curvature:
                bias_curvature += weights @ (p * (1 - p))
            residuals = p  # p is not needed again, so it is changed in place.
            residuals[at_label] -= 1
            log_scale_gradient += weights @ np.einsum("nk,nk->n", residuals, scaled)
            bias_gradient += weights @ residuals
        return _Derivatives(float(loss), float(log_scale_gradient), bias_gradient, bias_curvature)
