"""`train=`: probes that learn from the training set and the hold-out set together."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skprobe import (
    Activations,
    Blockwise,
    LinearProbes,
    MemoryProbes,
    MLPProbes,
    MultiLabelCalibrator,
    NeighborProbes,
    ProbeScalingCalibrator,
)
from skprobe.messages import CalibrationWarning
from skprobe.metrics import scorer
from skprobe.rows.both_sets import TrainingRows
from tests.synthetic import network_activations, nll, rebuilt

X, Y = network_activations(200, seed=0)
TRAIN = network_activations(300, seed=1)
X_NEW, Y_NEW = network_activations(1000, seed=2)
NAMES = np.array(["owl", "cat", "elk", "dog"])


@pytest.fixture(scope="module")
def expected():
    return ProbeScalingCalibrator().fit(X, Y, train=TRAIN).predict_proba(X_NEW)


def noise(n_rows, seed):
    """Return rows whose wide block says nothing about the label, so that only a leak can predict it."""
    return network_activations(n_rows, signal=0, seed=seed, widths=(200,))


def probe_accuracy(R, y):
    return (R.stack(slice(None))[-2].argmax(axis=1) == y).mean()


def test_each_fold_learns_from_all_training_rows_and_the_other_folds():
    folds = list(KFold(3).split(Y))
    probes = LinearProbes(solver="lbfgs", alpha=0.1, cv=folds)
    R = probes.fit_transform(X, Y, train=TRAIN)
    assert R.source is X
    stored = probes.probes_["block0"]
    features = (np.vstack([X.block("block0"), TRAIN[0].block("block0")]) - stored["mean"]) / stored["scale"]
    labels = np.r_[Y, TRAIN[1]]
    for others, fold in folds:
        rows = np.r_[others, 200:500]
        model = LogisticRegression(C=1 / (0.1 * len(rows)), tol=1e-8).fit(features[rows], labels[rows])
        assert_allclose(np.exp(R.stack(fold)[0]), model.predict_proba(features[fold]), atol=2e-3)


def test_both_sets_gain_more_than_either():
    both = ProbeScalingCalibrator().fit(X, Y, train=TRAIN)
    frozen = FrozenEstimator(LinearProbes().fit(*TRAIN))
    for probes in (None, frozen):
        assert nll(both, X_NEW, Y_NEW) < nll(ProbeScalingCalibrator(probes=probes).fit(X, Y), X_NEW, Y_NEW)


@pytest.mark.parametrize("kind", [LinearProbes(), MemoryProbes(), MemoryProbes(cv=KFold(3)), NeighborProbes()])
def test_hold_out_rows_in_the_training_set_do_not_leak(kind):
    X, y = noise(200, seed=0)
    with pytest.warns(CalibrationWarning, match="200 of the 200 hold-out rows are also in train"):
        R = kind.fit_transform(X, y, train=(X[::-1], y[::-1]))
    assert probe_accuracy(R, y) < 0.4


@pytest.mark.filterwarnings("ignore:About .* have a near copy")
def test_a_group_in_both_sets_does_not_leak():
    X, y = noise(200, seed=0)
    related = rebuilt(X, blocks={"block0": X.block("block0") + noise(200, seed=1)[0].block("block0")})
    names = np.array([f"patient {row}" for row in range(200)])
    leaking = ProbeScalingCalibrator().fit(X, y, groups=names, train=(related, y))
    assert leaking.weights_[0] > 1
    train = related[::-1], y[::-1], None, names[::-1]
    assert ProbeScalingCalibrator().fit(X, y, groups=names, train=train).weights_[0] < 0.2


@pytest.mark.parametrize("dtype", [int, float, object, str, bytes])
def test_groups_are_matched_whatever_their_type(dtype):
    train = TrainingRows.of((TRAIN[0][:3], TRAIN[1][:3], None, np.array([9.0, 7.5, 7.0])))
    numbered = train.with_group_numbers(np.array([7, 8, 9]).astype(dtype), np.arange(3))
    assert_array_equal(numbered.groups, [2, -1, 0])


def test_hold_out_rows_that_are_rounded_otherwise_are_refused():
    rounded = rebuilt(X, blocks={name: X.block(name) * 1.002 for name in X.block_names})
    with pytest.raises(ValueError, match="also in train=?, where they are rounded otherwise"):
        ProbeScalingCalibrator().fit(X, Y, train=(rounded, Y))


def test_the_probes_remember_the_rows_of_both_sets():
    calibrator = ProbeScalingCalibrator().fit(X, Y, train=TRAIN)
    for rows, labels in [(X, Y), TRAIN]:
        with pytest.warns(CalibrationWarning, match="probes were trained on rows of X"):
            calibrator.predict_proba(rows)
        with pytest.raises(ValueError, match="The probes were trained on"):
            ProbeScalingCalibrator(probes=FrozenEstimator(calibrator.probes_)).fit(rows, labels)


@pytest.mark.parametrize(("is_y_named", "is_train_named"), [(True, True), (True, False), (False, True)])
def test_labels_may_be_names_in_either_set(is_y_named, is_train_named, expected):
    train = rebuilt(TRAIN[0], class_names=NAMES), NAMES[TRAIN[1]] if is_train_named else TRAIN[1]
    calibrator = ProbeScalingCalibrator().fit(X, NAMES[Y] if is_y_named else Y, train=train)
    order = np.argsort(NAMES) if is_y_named else np.arange(4)
    assert_allclose(calibrator.predict_proba(X_NEW), expected[:, order], atol=1e-6)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_either_set_may_lack_a_class():
    names = np.sort(NAMES)
    has_rows, has_training_rows = Y != 0, TRAIN[1] != 3
    train = TRAIN[0][has_training_rows], names[TRAIN[1][has_training_rows]]
    calibrator = ProbeScalingCalibrator().fit(X[has_rows], names[Y[has_rows]], train=train)
    assert_array_equal(calibrator.classes_, names)
    assert calibrator.probes_.seen_.all()


def test_a_weight_acts_as_copies_in_either_set():
    counts, training_counts = np.arange(200) % 3, np.arange(300) % 2
    weighted = ProbeScalingCalibrator(fade=False).fit(X, Y, counts, train=(*TRAIN, training_counts))
    rows, training_rows = np.repeat(np.arange(200), counts), np.flatnonzero(training_counts)
    train = TRAIN[0][training_rows], TRAIN[1][training_rows]
    repeated = ProbeScalingCalibrator(fade=False).fit(X[rows], Y[rows], train=train)
    assert_allclose(weighted.predict_proba(X_NEW), repeated.predict_proba(X_NEW), atol=1e-4)


def test_pipelines_and_cross_validation_pass_the_whole_training_set(expected):
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator())
    assert_allclose(pipeline.fit(X, Y, linearprobes__train=TRAIN).predict_proba(X_NEW), expected, atol=1e-6)
    folds = list(KFold(2).split(Y))
    by_hand = [-nll(ProbeScalingCalibrator().fit(X[a], Y[a], train=TRAIN), X[b], Y[b]) for a, b in folds]
    options = {"cv": folds, "scoring": scorer("nll"), "params": {"train": TRAIN}}
    assert_allclose(cross_val_score(ProbeScalingCalibrator(), X, Y, **options), by_hand)
    with config_context(enable_metadata_routing=True):
        assert_allclose(cross_val_score(pipeline, X, Y, **options), by_hand, atol=1e-6)


def test_only_the_latest_fit_says_whether_it_had_both_sets():
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator())
    assert pipeline.fit(X, Y, linearprobes__train=TRAIN)[-1].fitted_on_both_sets_
    assert not hasattr(pipeline.fit(X, Y)[-1], "fitted_on_both_sets_")


def test_a_pipeline_of_probes_transforms_both_sets():
    scaler = Blockwise(StandardScaler()).fit(X)
    train = scaler.transform(TRAIN[0]), TRAIN[1]
    by_hand = ProbeScalingCalibrator().fit(scaler.transform(X), Y, train=train).predict_proba(scaler.transform(X_NEW))
    calibrator = ProbeScalingCalibrator(probes=make_pipeline(Blockwise(StandardScaler()), LinearProbes()))
    assert_allclose(calibrator.fit(X, Y, train=TRAIN).predict_proba(X_NEW), by_hand, atol=1e-6)
    with pytest.raises(ValueError, match="Only one of X and train= has gone through Blockwise"):
        ProbeScalingCalibrator().fit(scaler.transform(X), Y, train=TRAIN)


def test_frozen_probes_are_refused():
    frozen = FrozenEstimator(LinearProbes().fit(*TRAIN))
    for probes in (frozen, [MLPProbes(), frozen]):
        with pytest.raises(ValueError, match="frozen, so they cannot learn from train="):
            ProbeScalingCalibrator(probes=probes).fit(X, Y, train=TRAIN)
    with pytest.raises(ValueError, match="frozen, or were fitted without train="):
        make_pipeline(frozen, ProbeScalingCalibrator()).fit(X, Y, probescalingcalibrator__train=TRAIN)


def with_nan(X):
    blocks = {name: X.block(name).copy() for name in X.block_names}
    blocks["block1"][7, 2] = np.nan
    return rebuilt(X, blocks=blocks)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (TRAIN[0], "must be a pair"),
        ((TRAIN[0], None), "In the training set: .* y is None"),
        ((TRAIN[0], TRAIN[1][:5]), "In the training set: X and y have inconsistent lengths"),
        ((TRAIN[0], np.r_[9, TRAIN[1][1:]]), "rows start at 200: The label 9 in row 200"),
        (network_activations(50, widths=(12, 31)), "In the training set: X has other blocks"),
        (network_activations(50, n_classes=3), "In the training set: X has 3 logit columns"),
        ((with_nan(TRAIN[0]), TRAIN[1]), "In the training set: X contains NaN in row 7"),
    ],
)
def test_a_bad_training_set_is_refused(train, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ProbeScalingCalibrator().fit(X, Y, train=train)


@pytest.mark.parametrize(
    ("labels", "finding"),
    [
        (np.array([0, 3, 2, 1])[TRAIN[1]], "puts most rows labelled 1 in column 3, not 1"),
        (TRAIN[1][::-1], r"has an accuracy of 0\.2"),
    ],
)
def test_training_labels_that_contradict_the_network_get_a_warning(labels, finding):
    X_train = rebuilt(TRAIN[0], logits=TRAIN[0].logits + 8 * np.eye(4)[TRAIN[1]])
    with pytest.warns(CalibrationWarning, match=f"training set, the network {finding}"):
        ProbeScalingCalibrator().fit(X, Y, train=(X_train, labels))
    with pytest.warns(CalibrationWarning, match=f"training set, the network {finding}"):
        LinearProbes().fit(X_train, labels)


@pytest.mark.filterwarnings("error")
def test_training_labels_that_are_right_or_have_no_weight_get_no_warning():
    weights = np.arange(300) < 120
    ProbeScalingCalibrator().fit(X, Y, train=(TRAIN[0], np.where(weights, TRAIN[1], (TRAIN[1] + 1) % 4), weights))
    one_logit = rebuilt(X, logits=X.logits[:, :1] - X.logits[:, 1:].max(axis=1, keepdims=True))
    LinearProbes().fit(one_logit, Y == 0)


def test_logits_alone_have_no_use_for_a_training_set():
    with pytest.raises(ValueError, match="train= is for the probes"):
        ProbeScalingCalibrator().fit(Activations(logits=X.logits), Y, train=TRAIN)
    with pytest.raises(ValueError, match="Leave out train="):
        MultiLabelCalibrator(method="platt").fit(X, np.eye(4)[Y], train=TRAIN)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")  # The labels exclude each other.
def test_many_labels_are_matched_by_name():
    pandas = pytest.importorskip("pandas")
    table, training_table = (pandas.DataFrame(np.eye(4)[y], columns=NAMES) for y in (Y, TRAIN[1]))
    probes = [LinearProbes(), MemoryProbes()]
    named = MultiLabelCalibrator(probes).fit(X, table, train=(TRAIN[0], training_table[NAMES[::-1]]))
    plain = MultiLabelCalibrator(probes).fit(X, table.to_numpy(), train=(TRAIN[0], training_table.to_numpy()))
    assert_allclose(named.predict_proba(X_NEW), plain.predict_proba(X_NEW))
    alone = MultiLabelCalibrator(probes).fit(X, table)
    assert nll(plain, X_NEW, np.eye(4)[Y_NEW]) < nll(alone, X_NEW, np.eye(4)[Y_NEW])


def test_texts_that_both_sets_number_from_zero_stay_apart():
    def words(X):
        texts = np.arange(len(X)) // 5
        X = rebuilt(X).with_task("tokens")
        X.store.columns.update(row_ids=texts, groups=texts)
        return X

    plain = LinearProbes().fit_transform(words(X), Y, train=(words(TRAIN[0]), TRAIN[1]))
    renamed = LinearProbes().fit_transform(words(X), Y, train=(words(TRAIN[0]), TRAIN[1], None, 1000 + np.arange(300)))
    assert_array_equal(plain.stack(slice(None)), renamed.stack(slice(None)))
    X_noise, y = noise(200, seed=0)
    with pytest.warns(CalibrationWarning, match="also in train"):
        R = LinearProbes().fit_transform(words(X_noise), y, train=(words(X_noise[::-1]), y[::-1]))
    assert probe_accuracy(R, y) < 0.4


def test_a_large_training_set_is_read_in_parts(monkeypatch):
    monkeypatch.setattr("skprobe.probes.training.loader._KEPT_VALUES", 0)
    monkeypatch.setattr("skprobe.probes.training.loader._BUFFER_VALUES", 2**14)
    X_train, y_train = network_activations(6000, seed=1)
    X_train = Activations.from_store(watched := WatchedStore(X_train))
    ProbeScalingCalibrator().fit(X, Y, train=(X_train, y_train))
    assert 0 < watched.most_rows <= 4096


class WatchedStore:
    """A store that records the most rows of a whole block that were read at once."""

    def __init__(self, X):
        self.X, self.schema, self.n_rows, self.most_rows = X, X.schema, len(X), 0

    def read(self, block, rows, columns=None):
        values = self.X.stored(block, rows, columns)
        if columns is None:
            self.most_rows = max(self.most_rows, len(values))
        return values

    def column(self, name, rows):
        return None
