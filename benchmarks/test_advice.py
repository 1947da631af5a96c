"""Hold-out sets that mislead, on real networks: what is noted, and what the fits and the advice then give."""

import warnings
from functools import cache

import numpy as np
import pytest
from scipy.special import softmax

from benchmarks.reference import activations, images, network, nll, trained_probes
from benchmarks.targets import KnownMiss, assert_at_most
from extract import extract_activations
from skprobe import LastLayerCalibrator, ProbeScalingCalibrator, TemperatureCalibrator, compare, metrics
from skprobe.messages import CalibrationWarning

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
on_both = pytest.mark.parametrize("name", ["vgg", "cifar10_resnet20"])
DRAWS = range(6)


def drawn(name, counts, seed, split="holdout"):
    """Return the indices of random rows of a split, with these counts of the classes in a random order."""
    _, y = activations(name, split)
    random = np.random.default_rng(seed)
    counts = random.permutation(np.broadcast_to(counts, 10))
    return np.concatenate([random.permutation(np.flatnonzero(y == k))[:count] for k, count in enumerate(counts)])


def taken(name, rows, split="holdout"):
    X, y = activations(name, split)
    return X[rows], y[rows]


def plain(name, seed, n_rows=1000, split="holdout"):
    _, y = activations(name, split)
    return taken(name, np.random.default_rng(seed).choice(len(y), n_rows, replace=False), split)


@cache
def with_copies(name, n_copies, seed):
    """Return X, y and the true groups of copies of 300 images, with brightness x 0.9 to 1.1 and noise of 0.01."""
    pixels, y = images(name, "holdout")
    random = np.random.default_rng(seed)
    groups = np.repeat(random.choice(len(y), 300, replace=False), n_copies)
    copies = pixels[groups] * random.uniform(0.9, 1.1, (len(groups), 1, 1, 1))
    copies = np.clip(copies + 0.01 * random.standard_normal(copies.shape), 0, 1).astype(np.float32)
    return *extract_activations(network(name), (copies, y[groups]), progress=False), groups


SKEWS = {"100 to 1": np.rint(np.geomspace(450, 4.5, 10)).astype(int), "2 rows in half": [200] * 5 + [2] * 5}


def kinds(result):
    return {note["kind"] for note in result.notes}


def warnings_of_a_fit(data):
    """Return the warnings of one fit, which match the notes of `compare` at a fifth of the cost."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        LastLayerCalibrator().fit(*data)
    return " ".join(str(warning.message) for warning in caught if issubclass(warning.category, CalibrationWarning))


def gain(result, method="probe"):
    scores = next(iter(result.scores.values()))
    return 1 - scores[method]["nll"] / scores["temperature"]["nll"]


def losses_on_test(name, data, *calibrators):
    return [nll(calibrator.fit(*data), *activations(name, "test")) for calibrator in calibrators]


@on_both
@pytest.mark.parametrize("n_copies", [2, 5])
def test_near_copies(name, n_copies, report):
    losses = []
    gains = []
    for seed in DRAWS:
        X, y, groups = with_copies(name, n_copies, seed)
        losses.append(losses_on_test(name, (X, y), ProbeScalingCalibrator(), TemperatureCalibrator()))
        found, told = (compare(X, y, methods=["probe"], groups=given) for given in (None, groups))
        assert "near copies" in kinds(found)
        gains.append([gain(found), gain(told)])
    ours, baseline = np.mean(losses, axis=0)
    found, told = np.mean(gains, axis=0)
    report(f"{ours / baseline:.3f}x temperature's NLL; cross-validated gain {found:+.1%}, with true groups {told:+.1%}")
    assert ours <= 1.02 * baseline
    assert abs(found - told) <= 0.05


@pytest.mark.parametrize("name", ["vgg", "cifar10_resnet20", "distilbert"])
def test_clean_sets_get_no_note_of_copies(name, report):
    noted = 0
    for seed, n_rows in enumerate(np.geomspace(100, len(activations(name, "holdout")[1]), 20).astype(int)):
        noted += "near copies" in warnings_of_a_fit(plain(name, seed, n_rows))
    report(f"noted in {noted} of 20 draws")
    assert noted <= 1


@on_both
@pytest.mark.parametrize("skew", SKEWS)
def test_skewed_classes(name, skew, report):
    losses = []
    for seed in DRAWS:
        data = taken(name, drawn(name, SKEWS[skew], seed))
        assert "class mix" in warnings_of_a_fit(data)
        methods = ProbeScalingCalibrator(class_prior="uniform"), ProbeScalingCalibrator(), TemperatureCalibrator()
        losses.append(losses_on_test(name, data, *methods))
    uniform, unaware, baseline = np.mean(losses, axis=0)
    report(f"{uniform / baseline:.3f}x temperature's NLL with a uniform prior, {unaware / baseline:.3f}x with none")
    assert uniform <= 1.05 * baseline


@on_both
def test_a_prior_is_no_worse_than_bayes_rule(name, report):
    losses = []
    for seed in DRAWS:
        data = plain(name, seed, 3000)
        X, y = taken(name, drawn(name, [500] + [50] * 9, seed, "test"), "test")
        prior = np.bincount(y) / len(y)
        log_p = ProbeScalingCalibrator().fit(*data).predict_log_proba(X)
        afterwards = softmax(log_p + np.log(prior / np.bincount(data[1])), axis=1)
        given = ProbeScalingCalibrator(class_prior=prior).fit(*data)
        losses.append([nll(given, X, y), metrics.negative_log_likelihood(y, afterwards)])
    given, afterwards = np.mean(losses, axis=0)
    report(f"NLL {given:.4f} with the prior, {afterwards:.4f} by Bayes' rule afterwards")
    known = {"vgg": KnownMiss(1.003, limit=1.01, is_strict=True)}
    assert_at_most(given / afterwards, 1, known.get(name))


@on_both
@pytest.mark.parametrize("protocol", ["training set", "hold-out only"])
def test_keep_top(name, protocol, report):
    probes = trained_probes(name) if protocol == "training set" else None
    losses = []
    X = activations(name, "test")[0]
    for seed in DRAWS:
        kept, free = (ProbeScalingCalibrator(probes=probes, keep_top=keep_top) for keep_top in (True, False))
        losses.append(losses_on_test(name, plain(name, seed, 4000), kept, free, TemperatureCalibrator()))
        assert (kept.predict_proba(X).argmax(axis=1) == X.logits.argmax(axis=1)).all()
    kept, free, baseline = np.mean(losses, axis=0)
    report(f"{(baseline - kept) / (baseline - free):.0%} of the gain is kept")
    assert baseline - kept >= 0.75 * (baseline - free)


SITUATIONS = {
    "plain": lambda name, seed: plain(name, seed, int(300 * 10 ** (seed / 9))),
    "near copies": lambda name, seed: with_copies(name, 2, seed)[:2],
    "skewed": lambda name, seed: taken(name, drawn(name, SKEWS["100 to 1"], seed)),
    "class subset": lambda name, seed: taken(name, drawn(name, [200] * 3 + [0] * 7, seed)),
    "seen by network": lambda name, seed: plain(name, seed, split="train"),
}


@pytest.mark.parametrize("situation", SITUATIONS)
@on_both
def test_without_a_note_the_recommended_method_is_near_the_best(name, situation, report):
    """The advice comes from cross-validation. The test rows only judge it."""
    X_test, y_test = activations(name, "test")
    ratios = []
    for seed in range(10):
        data = SITUATIONS[situation](name, seed)
        if warnings_of_a_fit(data):
            continue
        advice = compare(*data)
        if advice.notes:
            continue
        scores = compare(*data, test=(X_test, y_test)).scores["test"]
        ratios.append(scores[advice.recommended]["nll"] / min(row["nll"] for row in scores.values()))
    report(f"{10 - len(ratios)} noted; the others over the best row: {' '.join(f'{ratio:.3f}' for ratio in ratios)}")
    assert sum(ratio > 1.03 for ratio in ratios) <= len(ratios) // 10
