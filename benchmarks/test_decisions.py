"""What the guarantees cost on the reference networks, on public probabilities and on an intent router."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks import clinc
from benchmarks.reference import REFERENCE, activations, trained_probes
from skprobe import DecisionPolicy, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.calibrators.probing import transformed
from tests.decisions.draws import shares_accepted

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
N_SPLITS = 6
N_DRAWS = 500


@cache
def probe_logits(name, split):
    """Return the logits of linear and memory probes that were trained on the training set, and the labels."""
    X, y = activations(name, split)
    return transformed([trained_probes(name, kind).estimator for kind in ("linear", "memory")], X), y


def mean_outcome(name, calibrator, max_error):
    """Return the share of test rows accepted, their error rate, and the size and coverage of a 95% set."""
    test, labels = probe_logits(name, "test")
    outcomes = []
    for seed in range(N_SPLITS):
        policy = DecisionPolicy(calibrator, coverage=0.95, max_error=max_error, threshold_share=0.5, random_state=seed)
        proba = policy.fit(*probe_logits(name, "holdout")).predict_proba(test)
        decisions = policy.decisions(test, proba)
        is_accepted = decisions["accept"]
        sets = decisions["prediction_set"]
        errors = np.mean(proba.argmax(axis=1)[is_accepted] != labels[is_accepted])
        outcomes.append([is_accepted.mean(), errors, sets.sum(axis=1).mean(), sets[range(len(sets)), labels].mean()])
    means = dict(zip(["accepted", "errors", "size", "coverage"], np.mean(outcomes, axis=0).tolist(), strict=True))
    print(name, type(calibrator).__name__, {key: round(value, 4) for key, value in means.items()})
    return means


def test_cifar10_accepts_more_at_the_same_errors():
    plain = mean_outcome("cifar10_resnet20", TemperatureCalibrator(), 0.02)
    probed = mean_outcome("cifar10_resnet20", ProbeScalingCalibrator(), 0.02)
    assert probed["errors"] <= 0.02
    assert probed["accepted"] >= max(0.78, plain["accepted"] + 0.03)


def test_cifar100_sets_are_smaller():
    plain = mean_outcome("vgg_cifar100", TemperatureCalibrator(), 0.15)
    probed = mean_outcome("vgg_cifar100", ProbeScalingCalibrator(), 0.15)
    assert probed["size"] <= 0.8 * plain["size"]


@pytest.mark.parametrize(("name", "max_error", "target"), [("cifar10", 0.02, 0.75), ("imdb", 0.05, 0.64)])
def test_acceptance_is_steady_from_1000_rows(name, max_error, target):
    path = REFERENCE.parent / "data" / f"{name}_probabilities.npy"
    if not path.exists():
        pytest.skip("needs the public probabilities in ../shared")
    proba = np.load(path).astype(np.float64)
    logits = np.log(np.maximum(proba, np.finfo(np.float64).tiny))
    shares, errors = shares_accepted(logits, np.load(path.with_name(f"{name}_labels.npy")), max_error, N_DRAWS)
    print(name, f"accepted {shares.mean():.3f}, nothing {np.mean(shares == 0)}, broken {np.mean(errors > max_error)}")
    assert shares.mean() >= target
    assert np.mean(shares == 0) <= 0.03
    assert (errors > max_error).sum() <= binom.ppf(0.99, N_DRAWS, 0.1)


@pytest.mark.parametrize(("calibrator", "n_draws"), [(TemperatureCalibrator(), 50), (ProbeScalingCalibrator(), 5)])
def test_the_bound_holds_on_clinc150_with_its_rows_of_no_class(calibrator, n_draws):
    X, y = clinc.activations()
    outcomes = []
    for seed in range(n_draws):
        holdout, others = np.split(np.random.default_rng(seed).permutation(len(y)), [3000])
        policy = DecisionPolicy(calibrator, max_error=0.03, unknown=clinc.UNKNOWN).fit(X[holdout], y[holdout])
        is_accepted = policy.accept(X[others])
        is_wrong = policy.predict(X[others]) != y[others]
        of_no_class = is_accepted[y[others] == clinc.UNKNOWN].mean()
        outcomes.append([is_accepted.mean(), is_wrong[is_accepted].mean(), of_no_class, policy.rejection_ is not None])
    shares, errors, of_no_class, has_rejection = np.transpose(outcomes)
    print(
        f"{type(calibrator).__name__}: accepted {shares.mean():.3f} (least {shares.min():.3f}), "
        f"errors {errors.mean():.4f}, broken {(errors > 0.03).sum()} of {n_draws}, "
        f"rows of no class accepted {of_no_class.mean():.3f}, familiarity used {has_rejection.mean():.0%}"
    )
    assert shares.min() > 0
    assert (errors > 0.03).sum() <= binom.ppf(0.99, n_draws, 0.1)
