"""The column names of a DataFrame say which class, or which input, each column is."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy.special import softmax
from sklearn.pipeline import make_pipeline
from torch import nn

import skprobe
from extract import Extractor, extract_activations
from skprobe import Activations, DecisionPolicy, TemperatureCalibrator, compare, metrics
from skprobe.files.scores import ScoreOptions, read_scores
from skprobe.messages import CalibrationWarning

pd = pytest.importorskip("pandas")

NAMES = np.array(["billing", "login", "refund", "other"])
RANDOM = np.random.default_rng(0)
COLUMNS = np.arange(240) % 4
LOGITS = RANDOM.normal(size=(240, 4)) + 2 * np.eye(4)[COLUMNS]
PROBA = softmax(LOGITS, axis=1)
TOP = LOGITS.argmax(axis=1)


@pytest.fixture(params=["pandas", "polars"])
def frame(request):
    """A function that makes a DataFrame of either library."""
    if request.param == "pandas":
        return lambda values, header: pd.DataFrame(values, columns=list(header))
    polars = pytest.importorskip("polars")
    return lambda values, header: polars.DataFrame(values, schema=[str(name) for name in header], orient="row")


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        (NAMES, NAMES),
        ([f"logit_{name}" for name in NAMES], NAMES.astype(object)),
        ([f"P({name.upper()})" for name in NAMES], NAMES),
        ([f"bert_{name}" for name in NAMES], NAMES),
        (NAMES, np.arange(4)),
        ([1, 2, 3, 4], np.array([1, 2, 3, 4])),
        ([2, 0, 3, 1], np.array([2.0, 0.0, 3.0, 1.0])),
        (["p_10", "p_-1", "p_5", "p_7"], np.array([10, -1, 5, 7])),
        (["z2", "z0", "z3", "z1"], np.array(["c", "a", "d", "b"])),
        (["LABEL_2", "LABEL_0", "LABEL_3", "LABEL_1"], np.array(["LABEL_2", "LABEL_0", "LABEL_3", "LABEL_1"])),
        (range(4), np.sort(NAMES)),
        (["col0", "col1", "col2", "col3"], np.sort(NAMES)),
        (["V1", "V2", "V3", "V4"], np.arange(4)),
    ],
)
def test_a_header_names_the_classes_in_every_form_of_input(frame, header, labels):
    y = labels[COLUMNS]
    logits, proba = frame(LOGITS, header), frame(PROBA, header)
    for X in (logits, Activations(logits=logits), Activations.from_probabilities(proba)):
        assert TemperatureCalibrator().fit(X, y).predict(X).tolist() == labels[TOP].tolist()
    assert metrics.negative_log_likelihood(y, proba) == metrics.negative_log_likelihood(COLUMNS, PROBA)


@pytest.mark.parametrize("labels", [NAMES, np.array([3, 1, 4, 2]), np.array([2, 0, 3, 1])])
def test_policies_comparisons_and_displays_follow_the_header(frame, labels):
    X, y = frame(LOGITS, labels), labels[COLUMNS]
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9).fit(X, y)
    assert policy.predict(X).tolist() == labels[TOP].tolist()
    assert metrics.scorer("accuracy")(policy, X, y) == np.mean(TOP == COLUMNS)

    def scores(X, y):
        comparison = compare(X[:120], y[:120], test=(X[120:], y[120:]), methods=["temperature"])
        return comparison.scores["test"]["temperature"]["nll"]

    mixed = compare(X[:120], y[:120], test=(LOGITS[120:], y[120:]), methods=["temperature"], classes=np.sort(labels))
    assert mixed.scores["test"]["temperature"]["nll"] == pytest.approx(scores(X, y))
    assert scores(X, y) == pytest.approx(scores(LOGITS, COLUMNS))
    assert metrics.accuracy(y, frame(PROBA, labels), labels=np.sort(labels)) == np.mean(TOP == COLUMNS)
    display = skprobe.RiskCoverageDisplay.from_predictions(y, frame(PROBA, labels), ax=Figure().subplots())
    assert display.risk[-1] == pytest.approx(np.mean(TOP != COLUMNS))


@pytest.mark.filterwarnings("ignore:The network's own logits contribute")
@pytest.mark.parametrize("labels", [NAMES, np.array([2, 0, 3, 1])])
@pytest.mark.parametrize("has_classes", [False, True])
def test_probes_follow_the_header(labels, has_classes):
    blocks = {"hidden": np.random.default_rng(1).normal(size=(240, 3))}
    X = Activations(blocks, pd.DataFrame(LOGITS, columns=labels))
    classes = np.sort(labels) if has_classes else None
    calibrator = skprobe.ProbeScalingCalibrator(cv=2, classes=classes).fit(X, labels[COLUMNS])
    assert calibrator.column_labels_.tolist() == calibrator.probes_.column_labels_.tolist() == labels.tolist()


def test_the_header_names_classes_that_have_no_rows():
    rows = COLUMNS != 1
    assert metrics.accuracy(NAMES[COLUMNS][rows], pd.DataFrame(PROBA[rows], columns=NAMES)) > 0.7


def test_given_names_reorder_the_columns_or_rename_them():
    logits = pd.DataFrame(LOGITS, columns=NAMES)
    assert Activations(logits=logits).class_names == NAMES.tolist()
    np.testing.assert_array_equal(
        Activations(logits=logits, class_names=NAMES[[1, 2, 0, 3]]).logits, LOGITS[:, [1, 2, 0, 3]]
    )
    np.testing.assert_array_equal(Activations(logits=logits, class_names=list("dcba")).logits, LOGITS)


@pytest.mark.parametrize(
    ("name", "labels"), [("p_cat", ["dog", "cat"]), ("p_dog", ["cat", "dog"]), ("False", [True, False]), (0, [0, 1])]
)
def test_a_single_column_scores_the_class_that_it_names(name, labels):
    column = pd.Series([0.9, 0.2, 0.7], name=name)
    y = np.array(labels)[[1, 0, 1]]
    assert metrics.accuracy(y, column) == metrics.accuracy(y, column.to_frame()) == 1


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("labels", [NAMES, np.arange(4), np.array([2, 0, 3, 1])])
@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: Activations(logits=X)])
def test_columns_in_another_order_than_the_fit_are_refused(frame, labels, wrap, tmp_path):
    y = labels[COLUMNS]
    order = np.argsort(labels) if labels[0] else [1, 0, 2, 3]
    reordered = wrap(frame(LOGITS[:, order], labels[order]))
    fits = [TemperatureCalibrator().fit(wrap(frame(LOGITS, labels)), y)]
    if labels[0] != 2:  # The header 0, 1, 2, 3 names no class, so only another header can contradict it.
        fits.append(TemperatureCalibrator(classes=labels).fit(LOGITS, y))
    for calibrator in fits:
        skprobe.save(calibrator, tmp_path / "calibrator.h5")
        with pytest.raises(ValueError, match="same order"):
            skprobe.load(tmp_path / "calibrator.h5").predict(reordered)


def test_a_file_is_put_in_the_order_of_the_frame_that_was_fitted_on(tmp_path):
    labels = np.array([2, 0, 3, 1])
    logits = pd.DataFrame(LOGITS, columns=labels).add_prefix("logit_")
    calibrator = TemperatureCalibrator().fit(logits, labels[COLUMNS])
    logits.sort_index(axis=1).assign(label=labels[COLUMNS]).to_csv(tmp_path / "new.csv", index=False)
    X, columns = read_scores(tmp_path / "new.csv", ScoreOptions(logits=True), like=calibrator.schema_)
    assert calibrator.predict(X).tolist() == labels[TOP].tolist()
    assert columns.tolist() == COLUMNS.tolist()


def test_a_header_that_does_not_name_the_labels_is_mentioned():
    y = np.sort(NAMES)[COLUMNS]
    with pytest.warns(CalibrationWarning, match="none of them names the labels.*sorted order.*labels="):
        assert metrics.accuracy(y, pd.DataFrame(PROBA, columns=list("wxyz"))) == np.mean(TOP == COLUMNS)
    with pytest.raises(ValueError, match="none of them names the labels 'other'"):
        metrics.accuracy(y, pd.DataFrame(PROBA, columns=["billing", "login", "refund", "othr"]))
    with pytest.warns(CalibrationWarning, match=r"read as column numbers.*labels=\[1, 2, 3, 4\]"):
        metrics.accuracy(COLUMNS.clip(1), pd.DataFrame(PROBA, columns=[1, 2, 3, 4]))


def test_errors_of_metrics_leave_the_users_text_alone():
    with pytest.raises(ValueError, match="'classes=' in row 0.*or labels="):
        metrics.accuracy(["classes="], [[0.5, 0.5]], labels=["a", "b"])


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


@pytest.mark.filterwarnings("ignore:The network")
def test_an_extractor_refuses_inputs_in_another_order(frame, network):
    inputs = LOGITS.astype(np.float32)
    pipeline = make_pipeline(Extractor(network), TemperatureCalibrator()).fit(frame(inputs, "abcd"), COLUMNS)
    assert pipeline.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="Feature names must be in the same order"):
        pipeline.predict(frame(inputs[:, ::-1], "dcba"))
    with pytest.warns(CalibrationWarning, match="matched by position"):
        renamed = pipeline.predict(frame(inputs, "abcx"))
    assert pipeline.predict(inputs).tolist() == renamed.tolist()
    assert not hasattr(pipeline.fit(inputs, COLUMNS), "feature_names_in_")


def test_caches_of_inputs_in_different_orders_do_not_match(network, tmp_path):
    inputs = pd.DataFrame(LOGITS[:8].astype(np.float32), columns=list("abcd"))
    first, _ = extract_activations(network, inputs, tmp_path / "first.h5", progress=False)
    second, _ = extract_activations(network, inputs[list("bacd")], tmp_path / "second.h5", progress=False)
    with pytest.raises(ValueError, match="X has the columns 'b', 'a', 'c', 'd', but the fit had 'a'"):
        first.schema.check(second.schema)
    with pytest.raises(ValueError, match="same order"):
        Extractor(network, like=first).transform(inputs[list("bacd")])
