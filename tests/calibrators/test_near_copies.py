"""Near copies within a set count as one. Between sets they get a note, and the very same rows an error."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from extract import extract_activations
from skprobe import Activations, LinearProbes, ProbeScalingCalibrator, compare, load, save
from skprobe.rows import near_copies
from skprobe.rows.near_copies import shared_rows
from tests.synthetic import images, network_activations, rebuilt, strict_about_warnings, trained_cnn

pytestmark = strict_about_warnings()


def jittered(X, deviation, seed=0):
    random = np.random.default_rng(seed)
    return rebuilt(X, blocks={name: random.normal(X.block(name), deviation) for name in X.block_names})


def copied(n_originals, n_copies):
    X, y = network_activations(n_originals, signal=0, widths=(200,))
    groups = np.repeat(np.arange(n_originals), n_copies)
    return jittered(X[groups], 0.05), y[groups], groups


@pytest.mark.parametrize("n_copies", [2, 5, 20])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_fit_treats_them_as_their_true_groups(n_copies, in_pipeline):
    X, y, groups = copied(120, n_copies)
    calibrator = ProbeScalingCalibrator()
    with pytest.warns(UserWarning, match="near copies.* count as only 120") as caught:
        (make_pipeline(LinearProbes(), calibrator) if in_pipeline else calibrator).fit(X, y)
    assert len(caught) == 1
    told = ProbeScalingCalibrator().fit(X, y, groups=groups)
    assert calibrator.weights_[0] < 0.05
    assert calibrator.alpha_ == pytest.approx(told.alpha_, rel=0.3)


def test_compare_notes_them_and_widens_its_intervals():
    X, y, groups = copied(120, 4)
    found, told = (compare(X, y, methods=["uncalibrated"], groups=given) for given in (None, groups))
    assert [note["kind"] for note in found.notes] == ["near copies"]
    assert (found.verdict, found.recommended, told.notes) == ("no clear difference", "temperature", [])
    widths = [np.ptp(result.scores["cross-validation"]["uncalibrated"]["nll_interval"]) for result in (found, told)]
    assert widths[0] == pytest.approx(widths[1], rel=0.1)


def test_many_rows_are_not_all_compared(monkeypatch):
    X, _, groups = copied(6000, 2)
    pairs = []
    distances = near_copies.squared_distances

    def counting(points, others):
        pairs.append(len(points) * len(others))
        return distances(points, others)

    monkeypatch.setattr(near_copies, "squared_distances", counting)
    found = near_copies.with_near_copies(X, np.ones(len(X)), None)[0]
    assert 0 < sum(pairs) < len(X) ** 2 / 2
    assert np.mean(found[::2] == found[1::2]) > 0.99
    assert len(np.unique(found)) >= len(np.unique(groups))


@pytest.mark.parametrize("dimension", [1, 2, 3, 6, 40])
@pytest.mark.parametrize("n_rows", [30, 300, 3000])
@pytest.mark.slow
def test_rows_that_are_close_by_chance_are_not_copies(dimension, n_rows):
    random = np.random.default_rng(dimension)
    features = np.maximum(random.normal(size=(2 * n_rows, dimension)) @ random.normal(size=(dimension, 64)) + 0.5, 0)
    X = Activations({"hidden": features}, random.normal(size=(2 * n_rows, 2)))
    y = X.logits.argmax(axis=1)
    assert near_copies.with_near_copies(X, np.ones(len(X)), None) == (None, None)
    R = LinearProbes(max_iter=1).fit(X[:n_rows], y[:n_rows]).transform(X[n_rows:])
    assert shared_rows(R.trained_on, R.sketches, R.source)[1].near <= 0.04


@pytest.mark.parametrize("n_fresh", [0, 2000])
@pytest.mark.slow
def test_the_guard_knows_rows_again_in_mixed_precision(n_fresh, tmp_path):
    model, (inputs, labels) = trained_cnn(), images(3000)
    probes = FrozenEstimator(LinearProbes().fit(*extract_activations(model, (inputs[:900], labels[:900]))))
    fresh = extract_activations(model, (inputs[900:], labels[900:]), amp=True)
    save(ProbeScalingCalibrator(probes=probes).fit(*fresh), tmp_path / "c.h5")
    rows = slice(900 - 128, 900 + n_fresh)
    again = extract_activations(model, (inputs[rows], labels[rows]), amp=True)
    assert probes.transform(again[0]).trained_on.mean() < 0.01
    with pytest.raises(ValueError, match="trained on 1\\d\\d of these"):
        load(tmp_path / "c.h5").fit(*again)
    with pytest.raises(ValueError, match="overlap"):
        compare(*fresh, test=(again[0][:128], again[1][:128]), methods=[ProbeScalingCalibrator(probes=probes)])


def test_the_guard_knows_rows_again_under_tf32(train):
    X, y = train[0][:128], train[1][:128]
    rounded = {name: (X.block(name).view(np.uint32) & 0xFFFFC000).view(np.float32) for name in X.block_names}
    with pytest.raises(ValueError, match="trained on 128 of these 128"):
        ProbeScalingCalibrator(probes=FrozenEstimator(LinearProbes().fit(*train))).fit(rebuilt(X, blocks=rounded), y)
    with pytest.raises(ValueError, match="also in the training set"):
        compare(rebuilt(X, blocks=rounded), y, train=train)


def test_between_sets_they_are_a_note_and_no_error(train, holdout):
    # The changes range from less than rounding makes to ten times as much.
    near = jittered(train[0][:500], np.linspace(0.002, 0.15, 500)[:, None]), train[1][:500]
    with pytest.warns(UserWarning, match="hold-out set have a near copy in the probes' training set"):
        ProbeScalingCalibrator(probes=FrozenEstimator(LinearProbes().fit(*train))).fit(*near)
    for result, other in [
        (compare(*holdout, train=train, test=near, methods=[]), "training set"),
        (compare(*train, test=near, methods=[]), "hold-out set"),
    ]:
        assert_array_equal([note["kind"] for note in result.notes], ["near copies"])
        assert f"near copy in the {other}" in result.notes[0]["text"]


def test_distances_to_a_sketch_do_not_overflow():
    distances = near_copies.squared_distances(np.array([[100, 0]], np.float32), np.array([[-100, 50]], np.int8))
    assert_array_equal(distances, [[200**2 + 50**2]])


@pytest.mark.parametrize(("deviation", "expected"), [(0.001, (1, 1)), (0.1, (0, 1)), (3, (0, 0))])
def test_copies_are_found_in_another_set_whose_features_span_few_dimensions(deviation, expected):
    random = np.random.default_rng(0)
    X = Activations({"hidden": np.maximum(random.normal(size=(500, 10)) @ random.normal(size=(10, 64)), 0)})
    sketch = near_copies.sketch_of(X, np.arange(500), 500)
    _, overlap = shared_rows(np.zeros(500, bool), [sketch], jittered(X, deviation))
    assert overlap == pytest.approx(expected, abs=0.03)
