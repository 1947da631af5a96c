"""Other people's methods for classes. Each is fitted by a function, which returns a function that predicts."""

import importlib.util
import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler, normalize
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.public.caches import BOTH
from benchmarks.public.features import Features
from benchmarks.public.workspace import Workspace
from skprobe.calibrators.temperature_solver import inverse_temperature

_DENSITY_CLONE = "futakw/DensityAwareCalibration"
_DENSITY_FILES = ("density_aware_calib.py", "utils/util_calibration.py")
_NEIGHBOURS = 50  # The authors' setting for CIFAR-10.
_INVERSE_PENALTIES = np.logspace(-4, 1, 6)
_BATCH_SIZE = 128
# Laplace's prior precision is searched from 1e-4 to 1e4, as by the package's default, and in its steps of about a
# twelfth of a decade. These three grids, each around the best of the last, need 25 trials where the default needs 100.
_GRIDS = ((4.0, 9), (1.0, 7), (1 / 3, 9))  # Each is half its width in decades, and its number of points.

Predict = Callable[[Features], np.ndarray]  # It returns log-probabilities, of shape (n_rows, n_classes).


class Problem(NamedTuple):
    """What a rival is given. Its features are only those that it asks for."""

    holdout: Features
    labels: np.ndarray
    train: tuple[Features, np.ndarray] | None  # The network's training set, if the rival is to use it.
    head: nn.Module  # The network's last layer.
    workspace: Workspace


def matrix_scaling(problem: Problem) -> Predict:
    """Fit what probmetrics recommends: structured matrix scaling, or for two classes a quadratic of the logit."""
    from probmetrics.calibrators import LogisticCalibrator

    def probabilities(features: Features) -> np.ndarray:
        return softmax(features[-1].astype(np.float64), axis=1)

    calibrator = LogisticCalibrator().fit(probabilities(problem.holdout), problem.labels)
    return lambda features: _logarithm(calibrator.predict_proba(probabilities(features)))


def last_layer_laplace(problem: Problem) -> Predict:
    """Fit laplace-torch's default approximation, and choose its prior precision by the NLL of the hold-out set."""
    from laplace import Laplace

    def batches(features: Features, labels: np.ndarray) -> DataLoader:
        return DataLoader(TensorDataset(torch.from_numpy(features[0]), torch.from_numpy(labels).long()), _BATCH_SIZE)

    # The layers before the head are fixed in this method, so the head alone, on their output, gives the same result.
    posterior = Laplace(nn.Sequential(problem.head), "classification", "last_layer", "kron", last_layer_name="0")
    posterior.fit(batches(*(problem.train or (problem.holdout, problem.labels))))
    centre = 0.0
    for half_width, n_points in _GRIDS:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "By default `link_approx` is `probit`")
            posterior.optimize_prior_precision(
                method="gridsearch",
                val_loader=batches(problem.holdout, problem.labels),
                log_prior_prec_min=centre - half_width,
                log_prior_prec_max=centre + half_width,
                grid_size=n_points,
            )
        centre = posterior.prior_precision.log10().item()

    def predict(features: Features) -> np.ndarray:
        parts = [posterior(part) for part in torch.from_numpy(features[0]).split(_BATCH_SIZE)]
        return _logarithm(torch.cat(parts).numpy())

    return predict


def density_aware(problem: Problem) -> Predict:
    """Fit density-aware calibration and then ensemble temperature scaling, as its authors' demonstration does.

    That minimises the squared error. Their code also offers the log loss, so the hold-out set's NLL chooses.
    """
    density, scaling = (_module_at(problem.workspace.source(_DENSITY_CLONE, path)) for path in _DENSITY_FILES)
    distances_of = neighbour_distances(problem.holdout if problem.train is None else problem.train[0])
    distances = distances_of(problem.holdout)
    logits = problem.holdout[-1].astype(np.float64)
    n_classes = logits.shape[1]
    one_hot = np.eye(n_classes)[problem.labels]

    def fit(loss: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        calibrator = density.DAC(ood_values_num=len(distances))
        calibrator.optimize(logits, one_hot, distances, loss=loss)
        scaled = calibrator.calibrate_before_softmax(logits, distances)
        temperature = scaling.temperature_scaling(scaled, one_hot, loss)
        weights = scaling.ensemble_scaling(scaled, one_hot, loss, temperature, n_classes)

        def calibrate(new_logits: np.ndarray, new_distances: np.ndarray) -> np.ndarray:
            new = calibrator.calibrate_before_softmax(new_logits, new_distances)
            mixture = weights[0] * softmax(new / temperature, axis=1) + weights[1] * softmax(new, axis=1)
            return _logarithm(mixture + weights[2] / n_classes)

        return calibrate

    with redirect_stdout(io.StringIO()), warnings.catch_warnings():  # Their code prints, and is for an older scipy.
        warnings.filterwarnings("ignore", ".*disp")
        fits = [fit("mse"), fit("ce")]
    best = min(fits, key=lambda calibrate: _nll(calibrate(logits, distances), problem.labels))
    return lambda features: best(features[-1].astype(np.float64), distances_of(features))


def neighbour_distances(known: Features) -> Callable[[Features], np.ndarray]:
    """Return a function for the squared distance to the 50th nearest known row, of shape (n_stages, n_rows).

    The authors' `KNNScorer` gives the same, but builds its index again for every batch, which would slow its serving.
    """
    import faiss

    indexes = []
    for values in known:
        indexes.append(faiss.IndexFlatL2(values.shape[1]))
        indexes[-1].add(normalize(values))

    def distances_of(features: Features) -> np.ndarray:
        pairs = zip(indexes, features, strict=True)
        return np.array([index.search(normalize(values), _NEIGHBOURS)[0][:, -1] for index, values in pairs], float)

    return distances_of


def refitted_head(problem: Problem) -> Predict:
    """Fit a logistic regression on the head's inputs, for the hold-out rows and any training rows.

    Its penalty and a temperature are chosen on five folds of the hold-out set. The training rows are in every fold.
    """
    inputs, labels = problem.holdout[0], problem.labels
    if problem.train is not None:
        inputs = np.concatenate([inputs, problem.train[0][0]])
        labels = np.concatenate([labels, problem.train[1]])
    scaler = StandardScaler().fit(inputs)
    inputs = scaler.transform(inputs)

    out_of_fold = np.empty((len(_INVERSE_PENALTIES), *problem.holdout[-1].shape))
    for _, scored in StratifiedKFold(5, shuffle=True, random_state=0).split(problem.holdout[0], problem.labels):
        fold = np.delete(inputs, scored, axis=0), np.delete(labels, scored)
        regression = LogisticRegression(max_iter=1000, warm_start=True)
        for trial, inverse_penalty in enumerate(_INVERSE_PENALTIES):
            regression.set_params(C=inverse_penalty).fit(*fold)
            out_of_fold[trial, scored] = _logits_of(regression, inputs[scored])
    best, inverse = _best_with_temperature(list(out_of_fold), problem.labels)

    head = LogisticRegression(C=_INVERSE_PENALTIES[best], max_iter=1000).fit(inputs, labels)
    return lambda features: log_softmax(inverse * _logits_of(head, scaler.transform(features[0])), axis=1)


def mean_of_networks(problem: Problem) -> Predict:
    """Average the networks' logits or their probabilities, as the hold-out set prefers, and fit a temperature."""

    def means(features: Features) -> list[np.ndarray]:
        logits = np.array(features, np.float64)
        return [logits.mean(axis=0), _logarithm(softmax(logits, axis=2).mean(axis=0))]

    best, inverse = _best_with_temperature(means(problem.holdout), problem.labels)
    return lambda features: log_softmax(inverse * means(features)[best], axis=1)


@dataclass(frozen=True)
class Rival:
    """A method, and what it needs."""

    title: str
    fit: Callable[[Problem], Predict]
    reads: Literal["logits", "head", "stages"] = "logits"  # The inputs of the head or stages come before the logits.
    splits: tuple[str, ...] = ("holdout",)  # What it learns from. Without a training set, the hold-out set stands in.
    packages: tuple[str, ...] = ()  # They are imported before the fit is timed.
    clone: str | None = None
    needs_partner: bool = False  # Whether the features of a second network follow the first's.

    def missing(self, workspace: Workspace) -> str | None:
        """Return why the method cannot run here, or None if it can."""
        for package in self.packages:
            if importlib.util.find_spec(package.partition(".")[0]) is None:
                return f'{package} is not installed. Run: pip install ".[rivals]"'
        if self.clone is not None:
            try:
                workspace.source(self.clone, "")
            except FileNotFoundError as error:
                return str(error)
        return None


RIVALS = {
    "matrix": Rival("structured matrix scaling", matrix_scaling, packages=("probmetrics.calibrators",)),
    "laplace": Rival("last-layer Laplace", last_layer_laplace, "head", ("train",), ("laplace",)),
    "density": Rival("density-aware calibration", density_aware, "stages", ("train",), ("faiss",), _DENSITY_CLONE),
    "head": Rival("refitted head", refitted_head, "head", ("holdout", BOTH)),
    "ensemble": Rival("mean of both ResNets", mean_of_networks, needs_partner=True),
}


def _best_with_temperature(candidates: list[np.ndarray], labels: np.ndarray) -> tuple[int, float]:
    """Return which of these arrays of logits has the lowest NLL after temperature scaling, and its 1 / T."""
    inverses = []
    losses = []
    for logits in candidates:
        shifted = logits - logits.max(axis=1, keepdims=True)
        inverses.append(inverse_temperature(shifted, labels, np.ones(len(labels))))
        losses.append(_nll(log_softmax(inverses[-1] * shifted, axis=1), labels))
    best = int(np.argmin(losses))
    return best, inverses[best]


def _logits_of(regression: LogisticRegression, inputs: np.ndarray) -> np.ndarray:
    scores = regression.decision_function(inputs).astype(np.float64)
    if scores.ndim == 1:
        return np.column_stack([np.zeros_like(scores), scores])
    return scores


def _nll(log_proba: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_proba[np.arange(len(labels)), labels].mean())


def _logarithm(proba: np.ndarray) -> np.ndarray:
    """Return log-probabilities in float64. A probability that was rounded to zero must not make an NLL infinite."""
    return log_softmax(np.log(np.maximum(proba, np.finfo(np.float32).tiny, dtype=np.float64)), axis=1)


def _module_at(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
