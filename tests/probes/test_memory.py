"""What is particular to memory probes. test_every_probe.py holds the contract that they share."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from typer.testing import CliRunner

from skprobe import (
    Activations,
    LinearProbes,
    MemoryProbes,
    NeighborProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    compare,
    save,
)
from skprobe.cli import app
from skprobe.probes.memory.formula import Memory
from tests.synthetic import network_activations, nll, rebuilt, with_counts


def sharpest(R):
    return R.stack(slice(None))[3]


def across_blocks(n_rows, seed=0):
    """Return rows whose label is whether two blocks agree. Neither one block nor a linear function predicts it."""
    random = np.random.default_rng(seed)
    signs = random.choice([-1, 1], size=(2, n_rows, 1))
    y = (signs[0] == signs[1])[:, 0].astype(int)
    blocks = {name: sign + random.normal(size=(n_rows, 6)) for name, sign in zip("ab", signs, strict=True)}
    return Activations(blocks, 2 * np.eye(2)[y] + 2 * random.normal(size=(n_rows, 2))), y


def test_compare_recommends_it_where_blocks_matter_together():
    result = compare(*across_blocks(600), test=across_blocks(1000, seed=1))
    assert (result.recommended, result.verdict) == ("memory", "no clear difference")
    assert "projections of your rows" in result.advice


@pytest.mark.parametrize("how", ["groups", "splitter", "near copies"])
@pytest.mark.filterwarnings("ignore:.*near copies")
def test_no_row_gets_a_vote_from_its_group(how):
    X, y = network_activations(150, signal=0, widths=(100,))
    groups = np.repeat(np.arange(150), 3)
    features = np.random.default_rng(0).normal(X.block("block0")[groups], 0.03 if how == "near copies" else 0.6)
    X, y = Activations({"a": features}, X.logits[groups]), y[groups]
    probes = MemoryProbes(cv=GroupKFold(3) if how == "splitter" else 5)
    R = probes.fit_transform(X, y, groups=None if how == "near copies" else groups)
    assert np.mean(sharpest(R).argmax(axis=1) == y) < 0.35
    if how == "groups":
        assert np.mean(sharpest(probes.fit_transform(X, y)).argmax(axis=1) == y) > 0.9


def test_weights_act_as_repeated_rows(train, unseen):
    X, y = train
    weights = np.arange(len(y)) % 3
    rows = np.repeat(np.arange(len(y)), weights)[::-1]
    weighted, repeated = MemoryProbes().fit(X, y, weights), MemoryProbes().fit(X[rows], y[rows])
    assert_allclose(weighted.transform(unseen[0]), repeated.transform(unseen[0]), atol=1e-5)
    tilted = MemoryProbes().fit(X, y, np.where(y == 0, 10, 1)).transform(unseen[0])
    assert np.exp(tilted.stack(slice(None))[0, :, 0]).mean() > 0.6


def test_max_rows_bounds_the_work_and_keeps_every_class(monkeypatch):
    X, y = with_counts((1500, 1500, 1000, 2))
    pairs = []
    tally = Memory.tally

    def counting_tally(self, points, is_excluded):
        pairs.append(is_excluded.numel())
        return tally(self, points, is_excluded)

    monkeypatch.setattr(Memory, "tally", counting_tally)
    probes = MemoryProbes(max_rows=200, n_components=16)
    probes.fit_transform(X, y)
    memory = probes.probes_["memory"]
    assert (probes.remembered_rows(), memory["rows"].dtype, memory["rows"].shape[1]) == (200, np.int8, 16)
    assert_array_equal(np.unique(memory["run_classes"]), np.arange(4))
    assert sum(pairs) <= 1.25 * 200 * len(y)


def test_the_folds_of_neighbour_probes_are_bounded(monkeypatch):
    sizes = []
    probe_logits = NeighborProbes.probe_logits

    def recording_logits(self, parameters, features):
        sizes.append(len(parameters["references"]))
        return probe_logits(self, parameters, features)

    monkeypatch.setattr("skprobe.probes.neighbors._MAX_ROWS_IN_A_FOLD", 100)
    monkeypatch.setattr(NeighborProbes, "probe_logits", recording_logits)
    probes = NeighborProbes()
    probes.fit_transform(*network_activations(500))
    assert (max(sizes), probes.remembered_rows()) == (100, 500)


def test_a_row_does_not_depend_on_its_batch_or_the_features_unit(train, unseen):
    X = unseen[0][:50]
    probes = MemoryProbes().fit(*train)
    assert_allclose(probes.transform(X[7:8]), np.asarray(probes.transform(X))[7:8], atol=1e-4)

    def huge(X):
        return rebuilt(X, blocks={name: X.block(name) * 2.0**30 for name in X.block_names})

    rescaled = MemoryProbes().fit(huge(train[0]), train[1]).transform(huge(X))
    assert_allclose(np.exp(sharpest(rescaled)), np.exp(sharpest(probes.transform(X))), atol=0.03)


def test_a_pipeline_gives_what_the_option_gives(holdout, unseen):
    pipeline = make_pipeline(MemoryProbes(), ProbeScalingCalibrator()).fit(*holdout)
    calibrator = ProbeScalingCalibrator(probes=MemoryProbes()).fit(*holdout)
    assert_allclose(pipeline.predict_proba(unseen[0]), calibrator.predict_proba(unseen[0]))
    assert calibrator.fade_ is not None


def test_a_uniform_prior_mends_a_skewed_memory(unseen):
    data = with_counts((500, 500, 20, 5))
    calibrator = ProbeScalingCalibrator(probes=[LinearProbes(), MemoryProbes()], class_prior="uniform").fit(*data)
    assert nll(calibrator, *unseen) < nll(TemperatureCalibrator().fit(*data), *unseen)


@pytest.mark.parametrize(("kind", "expected"), [(MemoryProbes, 1000), (NeighborProbes, 1000), (LinearProbes, 0)])
def test_info_says_that_the_file_holds_rows(kind, expected, train, holdout, tmp_path):
    save(ProbeScalingCalibrator(probes=FrozenEstimator(kind().fit(*train))).fit(*holdout), tmp_path / "c.h5")
    text, facts = (CliRunner().invoke(app, ["info", str(tmp_path / "c.h5"), *flag]).stdout for flag in ([], ["--json"]))
    assert json.loads(facts)["remembered_rows"] == expected
    assert ("projections of 1,000" in text) == bool(expected)


def test_torch_still_has_its_private_int8_product():
    assert hasattr(torch, "_int_mm"), (
        "torch._int_mm is gone, so memory probes fall back to slower float32 products. "
        "Use its successor in skprobe/probes/memory/formula.py."
    )


def test_int8_and_float32_products_agree(train, unseen, monkeypatch):
    """Any CPU can compute the 8-bit product, though only some do so quickly."""
    probes = MemoryProbes().fit(*train)
    found = []
    for use_int8 in (False, True):
        monkeypatch.setattr("skprobe.probes.memory.formula._USE_INT8_PRODUCTS", use_int8)
        found.append(np.asarray(probes.transform(unseen[0][:200])))
    assert 0 < np.abs(found[0] - found[1]).max() <= 2e-3


def test_the_vote_is_the_same_in_tiles(monkeypatch):
    X, y = network_activations(600)
    whole = MemoryProbes().fit_transform(X, y).stack(slice(None))
    monkeypatch.setattr("skprobe.probes.memory.formula._TILE_VALUES", 2**14)
    assert_allclose(MemoryProbes().fit_transform(X, y).stack(slice(None)), whole, atol=1e-5)
