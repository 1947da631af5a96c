"""Work that several methods, or several kinds of probe, have in common is done once, and changes no result."""

import weakref

import pytest
from sklearn.frozen import FrozenEstimator

from skprobe import LinearProbes, MemoryProbes, ProbeScalingCalibrator, compare
from skprobe.probes.base import BaseProbes
from skprobe.rows import identity, near_copies
from tests.synthetic import network_activations

HOLDOUT = network_activations(200, seed=1)
TEST = network_activations(200, seed=2)
TRAIN = network_activations(200, seed=3)
PROTOCOLS = {"folds": {}, "test set": {"test": TEST}, "training set": {"train": TRAIN, "test": TEST}}


@pytest.fixture
def calls(monkeypatch):
    def spy(owner, name):
        seen = []
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.append(given) or original(*given))
        return seen

    return spy


def figures(result, method):
    return {key: value for key, value in next(iter(result.scores.values()))[method].items() if key != "fit_seconds"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_kind_is_trained_once_with_the_results_of_each_method_alone(protocol, calls):
    alone = {
        name: compare(*HOLDOUT, methods={"probe": ProbeScalingCalibrator(probes=probes)}, **PROTOCOLS[protocol])
        for name, probes in {"probe": None, "memory": [LinearProbes(), MemoryProbes()]}.items()
    }
    fits = calls(BaseProbes, "_fit")
    together = compare(*HOLDOUT, methods=["probe", "platt", "memory"], **PROTOCOLS[protocol])
    assert [probes.kind for probes, _ in fits] == ["linear", "memory"] * (5 if protocol == "folds" else 1)
    assert list(next(iter(together.scores.values()))) == ["temperature", "probe", "platt", "memory"]
    for name, result in alone.items():
        assert figures(together, name) == figures(result, "probe")


@pytest.mark.parametrize("options", [[{}, {"alpha": 1.0}], [{}, {"random_state": 1}], [{"random_state": None}] * 2])
def test_probes_with_other_options_or_no_seed_are_not_shared(options, calls):
    fits = calls(BaseProbes, "_fit")
    compare(*HOLDOUT, test=TEST, methods=[ProbeScalingCalibrator(probes=LinearProbes(**each)) for each in options])
    assert len(fits) == 2


def test_logits_that_no_later_method_needs_are_freed(monkeypatch):
    tables = []
    n_alive = []
    fit = BaseProbes._fit

    def watched(probes, data):
        n_alive.append(sum(table() is not None for table in tables))
        outputs = fit(probes, data)
        tables.append(weakref.ref(outputs[0].table))
        return outputs

    monkeypatch.setattr(BaseProbes, "_fit", watched)
    methods = [ProbeScalingCalibrator(probes=[LinearProbes(), LinearProbes(alpha=alpha)]) for alpha in (1, 2, 3)]
    compare(*HOLDOUT, test=TEST, methods=methods)
    assert n_alive == [0, 1, 1, 1]


def test_probes_from_one_training_set_cost_no_further_overlap_checks(calls):
    linear, memory = (FrozenEstimator(kind.fit(*TRAIN)) for kind in (LinearProbes(), MemoryProbes()))
    checks = calls(near_copies, "_overlap")
    compare(*HOLDOUT, test=TEST, methods=[ProbeScalingCalibrator(probes=linear)])
    n_for_one_method = len(checks)
    checks.clear()
    compare(*HOLDOUT, test=TEST, methods=[ProbeScalingCalibrator(probes=each) for each in (linear, [linear, memory])])
    assert 0 < len(checks) == n_for_one_method


def test_a_fit_of_several_kinds_hashes_and_sketches_its_rows_once(calls):
    hashes = calls(identity, "_keys")
    linear, memory = ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()]).fit(*HOLDOUT).probes_
    assert len(hashes) == 1
    assert linear.training_sketch_ is memory.training_sketch_


def test_nothing_is_reused_after_the_rows_change():
    X, y = network_activations(200)
    before = ProbeScalingCalibrator().fit(X, y).probes_
    X.store.arrays["block1"] += 1
    after = ProbeScalingCalibrator().fit(X, y).probes_
    assert not set(before.training_keys_) & set(after.training_keys_)
