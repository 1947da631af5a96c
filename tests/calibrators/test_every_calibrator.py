"""One suite over all calibrators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_predict, cross_val_score

import skprobe
from skprobe import Activations, Uncalibrated
from skprobe.metrics import scorer
from tests.synthetic import (
    ABSENT_CLASSES,
    IN_SAMPLE,
    margin_rows,
    network_activations,
    nll,
    rebuilt,
    strict_about_warnings,
)

NAMES = [name for name in skprobe.__all__ if name.endswith(("Calibrator", "Uncalibrated"))]
ALL = [getattr(skprobe, name) for name in NAMES if name not in ("BaseCalibrator", "MultiLabelCalibrator")]
LEARNERS = [kind for kind in ALL if kind not in (Uncalibrated, skprobe.LastLayerCalibrator)]
ANIMALS = np.array(["dog", "cat", "owl", "ant"])

pytestmark = strict_about_warnings(IN_SAMPLE, ABSENT_CLASSES, "X has no hidden layers", ".*commonest class")
every = pytest.mark.parametrize("kind", ALL)


@every
def test_is_a_classifier_that_gives_distributions(kind, holdout, unseen):
    calibrator = kind().fit(*holdout)
    proba = calibrator.predict_proba(unseen[0])
    assert is_classifier(calibrator)
    assert_allclose(proba.sum(axis=1), 1)
    assert_allclose(proba, np.exp(calibrator.predict_log_proba(unseen[0])), atol=1e-15)
    assert_array_equal(calibrator.predict(unseen[0]), proba.argmax(axis=1))
    assert_array_equal(pickle.loads(pickle.dumps(calibrator)).predict_proba(unseen[0]), proba)


@pytest.mark.parametrize("kind", LEARNERS)
def test_mends_an_overconfident_network(kind, holdout, unseen):
    assert nll(kind().fit(*holdout), *unseen) < 0.85 * nll(Uncalibrated().fit(*holdout), *unseen)


@every
def test_no_probability_is_zero_after_100_rows(kind):
    X, y = network_activations(2100, n_classes=5)
    proba = kind().fit(X[:100], y[:100]).predict_proba(X[100:])
    assert_allclose(proba.sum(axis=1), 1)
    assert proba.min() > 0


@every
def test_a_holdout_with_no_errors_warns_and_stays_finite(kind, holdout):
    X = holdout[0]
    with pytest.warns(UserWarning, match="no errors"):
        calibrator = kind().fit(X, X.logits.argmax(axis=1))
    proba = calibrator.predict_proba(rebuilt(X, logits=50 * X.logits))
    assert np.isfinite(getattr(calibrator, "weights_", 0)).all()
    assert 0 < proba.min() <= proba.max() < 1


@every
def test_swapped_labels_warn(kind):
    X, y = margin_rows(4)
    with pytest.warns(UserWarning, match="chance"):
        calibrator = kind().fit(X, 1 - y)
    assert_array_equal(getattr(calibrator, "weights_", 0), 0)


@every
def test_columns_come_from_the_logits_not_from_y(kind, holdout, unseen):
    X, y = holdout
    calibrator = kind().fit(X[y != 2], y[y != 2])
    assert_array_equal(calibrator.classes_, [0, 1, 2, 3])
    assert np.isfinite(nll(calibrator, *unseen))
    lacking = unseen[1] == 2
    assert calibrator.score(unseen[0][lacking], unseen[1][lacking]) > 0.4


@every
def test_a_class_with_two_rows_survives_five_folds(kind, holdout):
    X, y = holdout
    rows = np.r_[np.flatnonzero(y != 2)[:150], np.flatnonzero(y == 2)[:2]]
    with pytest.warns(UserWarning, match="least populated"):
        scores = cross_val_score(kind(), X[rows], y[rows], scoring=scorer("nll"), error_score="raise")
    assert np.isfinite(scores).all()


@every
@pytest.mark.parametrize("named_by", ["classes", "class_names"])
def test_string_labels_in_any_column_order(kind, named_by, holdout):
    X, y = holdout
    expected = kind().fit(X, y).predict_proba(X)
    if named_by == "class_names":
        X = rebuilt(X, class_names=ANIMALS)
    calibrator = kind(classes=ANIMALS if named_by == "classes" else None).fit(X, pd.Series(ANIMALS[y]))
    assert_array_equal(calibrator.classes_, sorted(ANIMALS))
    assert_allclose(calibrator.predict_proba(X), expected[:, np.argsort(ANIMALS)])
    assert_array_equal(calibrator.predict(X), ANIMALS[expected.argmax(axis=1)])


@every
def test_classes_wins_over_column_numbers(kind, holdout):
    X, y = holdout
    labels = np.array([3, 1, 0, 2])
    assert_array_equal(kind(classes=labels).fit(X, labels[y]).predict(X), labels[kind().fit(X, y).predict(X)])


@every
def test_renumbered_labels_are_detected(kind, holdout):
    X, y = holdout
    with pytest.raises(ValueError, match="cross_val_predict"):
        cross_val_predict(kind(), rebuilt(X, class_names=ANIMALS), ANIMALS[y], method="predict_proba")
    with pytest.raises(ValueError, match="VotingClassifier"):
        VotingClassifier([("one", kind(classes=ANIMALS))], voting="soft").fit(X, ANIMALS[y])


def test_labels_renumbered_around_a_missing_class_warn():
    y = np.repeat([0, 1, 3], 30)
    logits = 5 * np.eye(4)[y] + np.random.default_rng(0).normal(size=(90, 4))
    with pytest.warns(UserWarning, match="labelled 2 in column 3"):
        Uncalibrated().fit(logits, np.minimum(y, 2))


@every
@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_names_its_row(kind, label, holdout):
    X, y = holdout
    with pytest.raises(ValueError, match=rf"label {label} in row 7 .*classes="):
        kind().fit(X, np.where(np.arange(len(y)) == 7, label, y))


@every
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, r"\+inf")])
def test_a_non_finite_logit_names_its_row(kind, value, name, holdout):
    X, y = holdout
    logits = X.logits.copy()
    logits[7, 1] = value
    with pytest.raises(ValueError, match=f"{name} in row 7"):
        kind().fit(rebuilt(X, logits), y)
    with pytest.raises(ValueError, match=f"{name} in row 7"):
        kind().fit(X, y).predict(rebuilt(X, logits))


@every
def test_a_row_whose_label_is_masked_is_left_out(kind, holdout, unseen):
    X, y = holdout
    logits = X.logits.copy()
    logits[7, y[7]] = -np.inf
    with pytest.warns(UserWarning, match="-inf in 1 row, first in row 7.*from_probabilities"):
        calibrator = kind().fit(rebuilt(X, logits), y)
    assert_allclose(calibrator.predict_proba(unseen[0]), kind().fit(X, y).predict_proba(unseen[0]), atol=0.03)


@every
@pytest.mark.parametrize("fitted_with_masks", [True, False])
def test_a_masked_class_stays_masked(kind, fitted_with_masks, holdout, unseen):
    def masked(X, y):
        logits = 3 * X.logits
        logits[np.arange(0, len(y), 2), (y[::2] + 1) % 4] = -np.inf
        logits[1, np.arange(4) != y[1]] = -np.inf
        return rebuilt(X, logits), y

    X, y = masked(*unseen)
    calibrator = kind().fit(
        *masked(*holdout) if fitted_with_masks else (rebuilt(holdout[0], 3 * holdout[0].logits), holdout[1])
    )
    proba = calibrator.predict_proba(X)
    assert proba[np.isneginf(X.logits)].max() < 1e-300
    assert_allclose(proba.sum(axis=1), 1)
    assert nll(calibrator, X, y) < nll(calibrator, rebuilt(X, 3 * unseen[0].logits), y)


@pytest.mark.parametrize("kind", [skprobe.TemperatureCalibrator, skprobe.ProbeScalingCalibrator])
def test_a_masked_column_moves_no_weight(kind, holdout):
    X, y = holdout
    wider = rebuilt(X, np.pad(3 * X.logits, ((0, 0), (0, 1)), constant_values=-np.inf))
    assert_allclose(kind().fit(wider, y).weights_, kind().fit(rebuilt(X, 3 * X.logits), y).weights_, rtol=1e-4)


@every
def test_fit_predict_proba_fits_and_gives_honest_probabilities(kind):
    X, y = network_activations(2300, widths=(300,))
    calibrator = kind()
    proba = calibrator.fit_predict_proba(X[:300], y[:300])
    assert_array_equal(calibrator.predict_proba(X[300:]), kind().fit(X[:300], y[:300]).predict_proba(X[300:]))
    if hasattr(calibrator, "probes_"):
        own = -np.log(proba[np.arange(300), y[:300]]).mean()
        assert nll(calibrator, X[:300], y[:300]) < 0.8 * own
        assert own == pytest.approx(nll(calibrator, X[300:], y[300:]), rel=0.2)
    else:
        assert_array_equal(proba, calibrator.predict_proba(X[:300]))


@every
def test_a_constant_added_to_a_row_changes_nothing(kind, holdout):
    X, y = holdout
    moved = rebuilt(X, X.logits + np.random.default_rng(0).normal(0, 100, size=(len(y), 1)))
    assert_allclose(kind().fit(moved, y).predict_proba(moved), kind().fit(X, y).predict_proba(X), atol=1e-6)


@every
def test_one_logit_column_means_zero_and_z(kind):
    X, y = network_activations(300, n_classes=2)
    z = X.logits[:, 1:] - X.logits[:, :1]
    single = rebuilt(X, z)
    assert_allclose(kind().fit(single, y).predict_proba(single), kind().fit(X, y).predict_proba(X), atol=1e-6)


@every
def test_integer_weights_are_repeated_rows(kind, holdout, unseen):
    X, y = holdout
    random = np.random.default_rng(0)
    weights = random.integers(4, size=len(y))
    rows = random.permutation(np.repeat(np.arange(len(y)), weights))
    weighted = kind().fit(X, y, sample_weight=weights).predict_proba(unseen[0])
    assert_allclose(weighted, kind().fit(X[rows], y[rows]).predict_proba(unseen[0]), atol=1e-6)
    assert (kind is Uncalibrated) == np.allclose(weighted, kind().fit(X, y).predict_proba(unseen[0]))


@every
def test_every_row_twice_is_every_row_once(kind, holdout, unseen):
    X, y = holdout
    twice = np.tile(np.arange(len(y)), 2)
    assert nll(kind().fit(X[twice], y[twice]), *unseen) == pytest.approx(nll(kind().fit(X, y), *unseen))


@every
@pytest.mark.parametrize("n_rows", [1, 4])
def test_very_few_rows_fit_and_warn(kind, n_rows, holdout, unseen):
    X, y = holdout
    with pytest.warns(UserWarning, match="hold-out|independent row") as caught:
        calibrator = kind().fit(X[:n_rows], y[:n_rows])
    assert {1: "Only 1 hold-out row ", 4: "Only 4 hold-out rows "}[n_rows] in str(caught[0].message)
    assert np.isfinite(nll(calibrator, *unseen))


@every
def test_bad_input_names_the_cause(kind, holdout):
    X, y = holdout
    with pytest.raises(NotFittedError):
        kind().predict(X)
    with pytest.raises(ValueError, match="empty"):
        kind().fit(X[:0], y[:0])
    with pytest.raises(ValueError, match="X has 600 rows and y has 599"):
        kind().fit(X, y[1:])
    with pytest.raises(ValueError, match="-1.0 in row 0"):
        kind().fit(X, y, sample_weight=-np.ones(len(y)))
    with pytest.raises(ValueError, match="None in row 2"):
        kind().fit(X[:3], ["a", "b", None])
    with pytest.raises(ValueError, match="3 distinct labels .* 4 logit columns"):
        kind().fit(X, ANIMALS[y % 3])
    with pytest.raises(ValueError, match="3 logit columns, but the fit had 4"):
        kind().fit(X, y).predict(rebuilt(X, X.logits[:, :3]))
    with pytest.raises(ValueError, match="class names"):
        kind().fit(rebuilt(X, class_names=ANIMALS), y).predict(rebuilt(X, class_names=ANIMALS[::-1]))


@pytest.mark.parametrize("kind", [kind for kind in ALL if not issubclass(kind, skprobe.ProbeScalingCalibrator)])
def test_baselines_read_a_plain_array_as_logits(kind, holdout):
    X, y = holdout
    fitted = kind().fit(X, y)
    assert_array_equal(kind().fit(X.logits, y).predict_proba(X), fitted.predict_proba(X.logits))
    with pytest.warns(UserWarning, match="from_probabilities"):
        kind().fit(fitted.predict_proba(X), y)
    with pytest.raises(ValueError, match="X has none"):
        kind().fit(Activations({"a": X.block("block0")}), y)
