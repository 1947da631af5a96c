"""The rows, the network and the estimators that the release's records are about. Only its public names are used."""

from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skprobe
from skprobe import Blockwise, LinearProbes, MLPProbes, NeighborProbes, ProbeScalingCalibrator
from skprobe.metrics import scorer
from tests.synthetic import small_cnn

VERSION1 = Path(__file__).parent / "version1"
RECORDS = Path(__file__).parent / "0.1.0"

TRAINING = slice(40)
HOLDOUT = slice(40, None)

BASELINES = {
    "uncalibrated": skprobe.Uncalibrated,
    "temperature": skprobe.TemperatureCalibrator,
    "platt": skprobe.PlattCalibrator,
    "isotonic": skprobe.IsotonicCalibrator,
    "spline": skprobe.SplineCalibrator,
    "matrix": skprobe.MatrixScalingCalibrator,
    "vector": lambda: skprobe.MatrixScalingCalibrator(structure="vector"),
}
PROBES = {
    "linear": LinearProbes,
    "mlp": lambda: MLPProbes(hidden_units=4),
    "neighbors": lambda: NeighborProbes(n_neighbors=10, n_components=4),
}
# A small alpha, where one is given, leaves weight on the probes, so that they show in the probabilities.
CALIBRATORS = {
    **BASELINES,
    "probe": ProbeScalingCalibrator,
    "frozen": lambda: ProbeScalingCalibrator(probes=FrozenEstimator(trained_probes("linear")), alpha=0.01),
    "kinds": lambda: ProbeScalingCalibrator(probes=[make() for make in PROBES.values()], alpha=0.5),
    "some_classes": lambda: ProbeScalingCalibrator(alpha=0.01),
    "string_labels": lambda: ProbeScalingCalibrator(alpha=0.01),
    "pipeline": lambda: make_pipeline(LinearProbes(), ProbeScalingCalibrator(alpha=0.01)),
    "blockwise": lambda: make_pipeline(Blockwise(PCA(8, svd_solver="full")), ProbeScalingCalibrator(alpha=0.01)),
    "search": lambda: GridSearchCV(
        ProbeScalingCalibrator(), {"alpha": [0.01, 1.0]}, scoring=scorer("ece", n_bins=5), cv=2
    ),
}
UNFADED = {
    "probe": lambda: ProbeScalingCalibrator(fade=False),
    "frozen": lambda: ProbeScalingCalibrator(probes=FrozenEstimator(trained_probes("linear")), fade=False),
    "kinds": lambda: ProbeScalingCalibrator(probes=[make() for make in PROBES.values()], alpha=0.5, fade=False),
    "pipeline": lambda: make_pipeline(LinearProbes(), ProbeScalingCalibrator(fade=False)),
}
REPEATABLE = BASELINES | UNFADED


def all_rows():
    return skprobe.load_cache(VERSION1 / "cache.h5")


def fitting_rows(name):
    """The X and y that the calibrator of this name is fitted on."""
    X, y = all_rows()
    if name == "frozen":
        return X[HOLDOUT], y[HOLDOUT]
    if name == "some_classes":
        return X[y != 0], y[y != 0]
    if name == "string_labels":
        return X, np.array(X.class_names)[y]
    return X, y


def trained_probes(kind):
    X, y = all_rows()
    return PROBES[kind]().fit(X[TRAINING], y[TRAINING])


def probe_logits(probes):
    X, _ = all_rows()
    return np.asarray(probes.transform(X))


def network():
    """The network that the cache came from."""
    model = small_cnn()
    model.load_state_dict({key: torch.tensor(value) for key, value in np.load(VERSION1 / "weights.npz").items()})
    return model
