"""MultiLabelCalibrator: its values against independent computations, and its place in scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, average_precision_score, get_scorer
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

import skprobe
from skprobe import Activations, LinearProbes, MemoryProbes, MultiLabelCalibrator
from skprobe.calibrators.probing import HoldOut
from skprobe.messages import CalibrationWarning
from skprobe.metrics import scorer
from skprobe.multilabel.calibrator import METHODS
from skprobe.multilabel.pooling import PooledObjective
from skprobe.rows.notes import skipping_diagnostics
from tests.multilabel.rows import nll, tagged_rows

X, Y, _ = tagged_rows(600)
X_NEW, Y_NEW, TRUE_PROBA = tagged_rows(2000, seed=1)
NAMES = ["joy", "anger", "love", "fear", "calm"]


def new_nll(calibrator, X_new=X_NEW, Y_new=Y_NEW):
    return nll(Y_new, calibrator.predict_proba(X_new))


def with_missing(labels, share=0.3):
    return np.where(np.random.default_rng(0).random(labels.shape) < share, -1, labels)


def platt_by_regression(z, y):
    """Return Platt's sigmoid, as a logistic regression on each row twice with the weights of his smoothed targets."""
    targets = np.where(y == 1, (y.sum() + 1) / (y.sum() + 2), 1 / ((1 - y).sum() + 2))
    doubled = np.r_[z, z][:, None].astype(float), np.repeat([1, 0], len(z)), np.r_[targets, 1 - targets]
    return LogisticRegression(C=1e12, tol=1e-10).fit(*doubled)


@pytest.mark.parametrize("probes", [None, MemoryProbes(), [LinearProbes(), MemoryProbes()]])
def test_probes_recover_much_of_what_the_logits_lost(probes):
    calibrator = MultiLabelCalibrator(probes).fit(X, Y)
    platt = new_nll(MultiLabelCalibrator(method="platt").fit(X, Y))
    assert (calibrator.weights_ >= 0).all()
    assert new_nll(calibrator) < platt - 0.15 * (platt - nll(Y_NEW, TRUE_PROBA))


def test_blocks_of_noise_do_no_harm():
    random = np.random.default_rng(0)
    noise, new_noise = (Activations({"noise": random.normal(size=(len(x), 32))}, x.logits) for x in (X, X_NEW))
    calibrator = MultiLabelCalibrator([LinearProbes(), MemoryProbes()]).fit(noise, Y)
    assert new_nll(calibrator, new_noise) < 1.005 * new_nll(MultiLabelCalibrator(method="platt").fit(X, Y))


def test_one_label_on_logits_is_platt_scaling():
    calibrator = MultiLabelCalibrator().fit(X.logits[:, :1], Y[:, :1])
    expected = platt_by_regression(X.logits[:, 0], Y[:, 0]).predict_proba(X_NEW.logits[:, :1])[:, 1:]
    assert_allclose(calibrator.predict_proba(X_NEW.logits[:, :1]), expected, atol=1e-3)


def test_labels_that_differ_widely_get_their_own_curves():
    rows, labels, _ = tagged_rows(4000)
    scales, shifts = np.array([0.1, 1, 10, -1, 3]), np.array([5, 0, -20, 0, 2])
    logits, new_logits = rows.logits * scales + shifts, X_NEW.logits * scales + shifts
    pooled, platt = (MultiLabelCalibrator(method=method) for method in ("pooled", "platt"))
    with skipping_diagnostics():
        assert new_nll(pooled.fit(logits, labels), new_logits) < 1.003 * new_nll(platt.fit(logits, labels), new_logits)


def test_the_objective_is_the_minimum_over_the_lines_and_has_its_derivatives():
    labels = with_missing(Y)
    weights = np.random.default_rng(0).integers(1, 4, len(Y)).astype(float)
    R = LinearProbes().fit_transform(X, labels)
    stack = R.stack(slice(None))
    objective = PooledObjective(HoldOut.of(R, stack[-1], labels, weights))
    objective.include_probes()
    beta = np.array([0.2, 0.5, 0.3])
    point = objective(beta)

    n_present, n_absent = (weights @ (labels == value).sum(axis=1) for value in (1, 0))
    targets = np.where(labels == 1, (n_present + 1) / (n_present + 2), 1 / (n_absent + 2))
    centred = stack[-1] - np.average(stack[-1], axis=0, weights=weights)
    standardised = centred / np.sqrt(np.average(centred**2, axis=0, weights=weights).mean())

    def penalised_loss(lines):
        slopes, intercepts = lines.reshape(2, -1)
        log_odds = np.tensordot(beta, stack, 1) + slopes * standardised + intercepts
        losses = (np.logaddexp(0, log_odds) - targets * log_odds) * (labels >= 0)
        prior = (slopes @ slopes + len(slopes) * intercepts.var()) / (2 * 0.5**2)
        return (weights @ losses.sum(axis=1) + prior) / weights.sum()

    assert point.loss == pytest.approx(minimize(penalised_loss, np.zeros(10), tol=1e-9).fun, abs=1e-8)
    sides = [(objective(beta + step), objective(beta - step)) for step in 1e-3 * np.eye(3)]
    assert_allclose(point.gradient, [(up.loss - down.loss) / 2e-3 for up, down in sides], atol=1e-5)
    assert_allclose(point.hessian, [(up.gradient - down.gradient) / 2e-3 for up, down in sides], atol=1e-4)


def test_the_usual_methods_leave_out_missing_labels():
    labels = with_missing(Y)
    logits = np.round(X.logits * 64) / 64
    proba = {name: MultiLabelCalibrator(method=name).fit(logits, labels).predict_proba(logits) for name in METHODS}
    assert_allclose(proba["uncalibrated"], expit(logits), atol=1e-6)
    factor = minimize_scalar(lambda factor: nll(labels, expit(factor * logits.astype(float))), bounds=(0, 1)).x
    assert_allclose(proba["temperature"], expit(factor * logits), atol=1e-4)
    for column, known in enumerate((labels >= 0).T):
        z, y = logits[known, column], labels[known, column]
        platt = platt_by_regression(z, y).predict_proba(z[:, None])[:, 1]
        assert_allclose(proba["platt"][known, column], platt, atol=0.02)
        isotonic = IsotonicRegression().fit_transform(z, y)
        assert_allclose(proba["isotonic"][known, column], isotonic, atol=0.51 / len(y))


def test_nan_and_minus_one_are_missing_and_are_not_zeros():
    labels = with_missing(Y, 0.5)
    proba = MultiLabelCalibrator().fit(X, labels).predict_proba(X_NEW)
    assert_array_equal(MultiLabelCalibrator().fit(X, np.where(labels < 0, np.nan, Y)).predict_proba(X_NEW), proba)
    assert proba.mean() == pytest.approx(Y_NEW.mean(), rel=0.1)


@pytest.mark.parametrize(("value", "never"), [(0, "present"), (-1, "known")])
def test_a_label_without_positives_keeps_its_ranking_and_a_sensible_level(value, never):
    rows, labels, _ = tagged_rows(300, 12, rarest=-7)
    new_rows, _, true_proba = tagged_rows(2000, 12, seed=1, rarest=-7)
    labels[:, 0] = value
    with pytest.warns(CalibrationWarning, match=f"never {never} in the hold-out set: 0"):
        calibrator = MultiLabelCalibrator([LinearProbes(), MemoryProbes()]).fit(rows, labels)
    proba = calibrator.predict_proba(new_rows)[:, 0]
    assert 0.25 < proba.mean() / true_proba[:, 0].mean() < 4
    assert np.corrcoef(np.log(proba), np.log(true_proba[:, 0]))[0, 1] > 0.7


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("method", METHODS)
def test_degenerate_sets_give_finite_probabilities_without_a_failed_search(method, recwarn):
    constant = Activations({"early": np.ones((600, 32)), "late": np.ones((600, 32))}, np.full((600, 5), 0.3))
    for rows, labels in [(X, X.logits > 0), (X, 0 * Y), (X, 0 * Y + 1), (X[:1], Y[:1]), (constant, Y)]:
        log_odds = MultiLabelCalibrator(method=method).fit(rows, labels).decision_function(X_NEW[:50])
        assert np.isfinite(log_odds).all()
    assert {warning.category for warning in recwarn} <= {CalibrationWarning}


def test_weights_are_copies_and_the_order_of_rows_does_not_matter():
    counts = np.random.default_rng(0).integers(0, 3, len(Y))
    copies = np.random.default_rng(0).permutation(np.repeat(np.arange(len(Y)), counts))
    weighted = MultiLabelCalibrator().fit(X, Y, sample_weight=counts)
    copied = MultiLabelCalibrator().fit(X[copies], Y[copies])
    assert_allclose(weighted.predict_proba(X_NEW), copied.predict_proba(X_NEW), atol=1e-5)


def test_groups_keep_a_memory_from_trusting_the_labels_that_a_group_shares():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 5)
    block = random.normal(size=(100, 32))[groups] + 0.7 * random.normal(size=(500, 32))
    rows = Activations({"voice": block}, X.logits[groups])
    with skipping_diagnostics():
        fits = [MultiLabelCalibrator(MemoryProbes()).fit(rows, Y[groups], groups=given) for given in (groups, None)]
    assert fits[0].weights_[:-1].sum() < 0.2 < 0.5 < fits[1].weights_[:-1].sum()


def test_frozen_probes_are_used_and_their_own_rows_are_refused():
    training = tagged_rows(1500, seed=2)
    probes = FrozenEstimator(LinearProbes().fit(training.X, training.Y))
    assert new_nll(MultiLabelCalibrator(probes).fit(X, Y)) < new_nll(MultiLabelCalibrator().fit(X, Y))
    with pytest.raises(ValueError, match="The probes were trained on 1,500 of these"):
        MultiLabelCalibrator(probes).fit(training.X, training.Y)


def test_every_form_of_labels_gives_the_same_fit_in_the_networks_order():
    expected = MultiLabelCalibrator().fit(X, Y)
    lists = [[NAMES[column] for column in np.flatnonzero(row)] for row in Y]
    for labels in (lists, [",".join(row) for row in lists], pd.DataFrame(Y, columns=NAMES)):
        calibrator = MultiLabelCalibrator(classes=NAMES).fit(X, labels)
        assert calibrator.classes_.tolist() == NAMES
        assert_array_equal(calibrator.predict_proba(X_NEW), expected.predict_proba(X_NEW))
    assert expected.classes_.tolist() == [0, 1, 2, 3, 4]


def test_named_columns_in_another_order_are_matched_with_a_warning_about_scorers():
    with pytest.warns(CalibrationWarning, match="compare columns by position"):
        calibrator = MultiLabelCalibrator(classes=NAMES).fit(X.logits, pd.DataFrame(Y, columns=NAMES)[sorted(NAMES)])
    assert_array_equal(calibrator.intercept_, MultiLabelCalibrator().fit(X.logits, Y).intercept_)


@pytest.mark.parametrize("classes", [[1, 2], [3, 7]])
def test_scorers_do_not_take_two_numbered_labels_for_two_classes(classes, tmp_path):
    logits, labels = X.logits[:, 3:], Y[:, 3:]
    skprobe.save(MultiLabelCalibrator(classes=classes).fit(logits, labels), tmp_path / "calibrator.h5")
    calibrator = skprobe.load(tmp_path / "calibrator.h5")
    assert calibrator.classes_.tolist() == classes
    expected = average_precision_score(labels, logits)
    assert get_scorer("average_precision")(calibrator, logits, labels) == pytest.approx(expected)


def test_a_line_for_each_label_of_an_input_is_pointed_out():
    rows, columns = np.nonzero(Y)
    with pytest.warns(CalibrationWarning, match="No row has more than one label"):
        MultiLabelCalibrator(classes=NAMES).fit(X.logits[rows], np.array(NAMES)[columns])


def test_a_column_of_ones_and_gaps_is_pointed_out():
    labels = np.column_stack([np.where(Y[:, 0], 1, np.nan), Y[:, 1:]])
    with pytest.warns(CalibrationWarning) as caught:
        MultiLabelCalibrator(classes=NAMES).fit(X.logits, labels)
    assert any("present or missing in every row: 'joy'." in str(warning.message) for warning in caught)


@pytest.mark.parametrize("method", ["pooled", "platt", "temperature"])
def test_probabilities_that_were_rounded_to_0_and_1_do_not_flatten_the_curves(method, tmp_path):
    rows, new_rows = (Activations.from_probabilities(expit(x.logits).round(2), task="multilabel") for x in (X, X_NEW))
    skprobe.save(MultiLabelCalibrator(method=method).fit(rows, Y), tmp_path / "calibrator.h5")
    calibrator = skprobe.load(tmp_path / "calibrator.h5")
    unrounded = MultiLabelCalibrator(method=method).fit(X.logits, Y)
    assert new_nll(calibrator, new_rows) < 1.02 * new_nll(unrounded, X_NEW.logits)
    served = calibrator.head()({}, torch.tensor(new_rows.logits))
    assert_allclose(served, calibrator.decision_function(new_rows), atol=1e-4)


def test_labels_in_another_order_and_probabilities_are_pointed_out():
    with pytest.warns(CalibrationWarning, match="follows the logit of"):
        MultiLabelCalibrator().fit(X.logits, Y[:, [0, 1, 2, 4, 3]])
    with pytest.warns(CalibrationWarning, match="lie between 0 and 1"):
        MultiLabelCalibrator().fit(expit(X.logits), Y)
    with pytest.warns(CalibrationWarning, match="lie between 0 and 1"):
        MultiLabelCalibrator().fit(X.logits, Y).predict(expit(X.logits))


def test_it_works_in_a_pipeline_and_with_scorers():
    direct = MultiLabelCalibrator().fit(X, Y)
    pipeline = make_pipeline(LinearProbes(), MultiLabelCalibrator()).fit(X, Y)
    assert_allclose(pipeline.predict_proba(X_NEW), direct.predict_proba(X_NEW))
    assert direct.score(X_NEW, Y_NEW) == accuracy_score(Y_NEW, direct.predict_proba(X_NEW) > 0.5)
    labels = with_missing(Y_NEW)
    assert scorer("nll")(pipeline, X_NEW, labels) == pytest.approx(-new_nll(direct, Y_new=labels))
    with pytest.raises(ValueError, match="score with 'nll' or 'brier'"):
        scorer("ece")(direct, X_NEW, Y_NEW)

    on_logits = MultiLabelCalibrator(method="pooled", classes=NAMES)
    for scoring, least in {"average_precision": 0.5, "roc_auc": 0.75, "f1_micro": 0.4, None: 0.3}.items():
        assert cross_val_score(on_logits, X, Y, scoring=scoring, cv=2, error_score="raise").min() > least
    proba = cross_val_predict(on_logits, X, Y, cv=KFold(2), method="predict_proba")
    assert_allclose(proba[:300], on_logits.fit(X[300:], Y[300:]).predict_proba(X[:300]))


@pytest.mark.filterwarnings("ignore:These labels are never")
@pytest.mark.parametrize("options", [{"probes": [LinearProbes(), MemoryProbes()]}, *({"method": m} for m in METHODS)])
def test_saved_and_served_forms_give_the_same_log_odds(options, tmp_path):
    labels = with_missing(Y)
    labels[:, 1] = -1
    calibrator = MultiLabelCalibrator(**options).fit(X, labels)
    rows = X_NEW[:100]
    expected = calibrator.decision_function(rows)
    skprobe.save(calibrator, tmp_path / "calibrator.h5")
    for restored in (skprobe.load(tmp_path / "calibrator.h5"), pickle.loads(pickle.dumps(calibrator))):
        assert_array_equal(restored.decision_function(rows), expected)
    head = pickle.loads(pickle.dumps(calibrator.head()))
    features = {name: torch.tensor(rows.block(name)) for name in rows.block_names}
    assert_allclose(head(features, torch.tensor(rows.logits)), expected, atol=1e-4)


def test_each_calibrator_refuses_the_rows_of_the_other_task():
    many = X.with_task("multilabel")
    for kind in (skprobe.TemperatureCalibrator, skprobe.ProbeScalingCalibrator, skprobe.LastLayerCalibrator):
        for rows, labels in [(many, Y), (many, Y.argmax(axis=1)), (X, Y)]:
            with pytest.raises(ValueError, match="[Uu]se MultiLabelCalibrator"):
                kind().fit(rows, labels)
    with pytest.raises(ValueError, match="Use MultiLabelCalibrator"):
        skprobe.ProbeScalingCalibrator(probes=FrozenEstimator(LinearProbes().fit(X_NEW, Y_NEW))).fit(X, Y.argmax(1))
    with pytest.raises(ValueError, match="trained on one class a row"):
        MultiLabelCalibrator(FrozenEstimator(LinearProbes().fit(X_NEW, Y_NEW.argmax(axis=1)))).fit(X, Y)
    with pytest.raises(ValueError, match="its task is 'tokens'"):
        MultiLabelCalibrator().fit(X.with_task("tokens"), Y)


@pytest.mark.parametrize(
    ("calibrator", "rows", "labels", "message"),
    [
        (MultiLabelCalibrator(), X.logits, Y[:, :4], "4 columns, but there are 5 logit columns"),
        (MultiLabelCalibrator(), X, Y[1:], "inconsistent lengths"),
        (MultiLabelCalibrator(), np.where(np.arange(600)[:, None] == 7, np.inf, X.logits), Y, "inf in row 7"),
        (MultiLabelCalibrator(skprobe.NeighborProbes()), X, Y, "NeighborProbes learns one class a row"),
        (MultiLabelCalibrator(LinearProbes(), method="platt"), X, Y, "reads only the logits"),
    ],
)
def test_bad_input_is_refused(calibrator, rows, labels, message):
    with pytest.raises(ValueError, match=message):
        calibrator.fit(rows, labels)


@pytest.mark.gpu
def test_a_gpu_gives_the_fit_of_a_cpu():
    fits = [MultiLabelCalibrator([LinearProbes(), MemoryProbes()], device=device) for device in ("cpu", "cuda")]
    assert_allclose(*(each.fit(X, with_missing(Y)).predict_proba(X_NEW) for each in fits), atol=5e-3)
