"""scikit-learn's MLPClassifier as the model, alone or at the end of a Pipeline."""

import copy
import pickle
import warnings

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from torch.utils.data import TensorDataset

import skprobe
from extract import Extractor, extract_activations
from skprobe import ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.common.estimator_digest import estimator_digest
from skprobe.messages import CalibrationWarning
from tests.exported import run_exported

pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(240, 5)) * [1, 2, 1, 3, 1] + 2
COLUMNS = (FEATURES[:, :3] + RANDOM.normal(size=(240, 3))).argmax(axis=1)
NAMES = np.array(["owl", "cat", "dog"])[COLUMNS]
TABLE = pd.DataFrame(FEATURES, columns=["age", "class", "id", "income", "height"])  # Two have the names of roles.
MIXED = TABLE.assign(age=TABLE["age"].mask(TABLE["height"] > 3), city=RANDOM.choice(["Oslo", "Rome", None], 240))
TEXTS = [" ".join([name, *RANDOM.choice(["the", "big", "owl", "cat", "dog", "ran", "far"], 5)]) for name in NAMES]


def mlp(hidden=(8, 6), **options):
    return MLPClassifier(hidden, **{"learning_rate_init": 0.05, "max_iter": 40, "random_state": 0} | options)


def fitted(model, inputs=FEATURES, labels=NAMES):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(inputs, labels)


def on_mixed_columns():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return make_pipeline(make_column_transformer((numbers, ["age", "class", "id"]), (OneHotEncoder(), ["city"])), mlp())


def assert_own_probabilities(X, model, inputs):
    expected = model.predict_proba(inputs)
    assert np.ptp(expected, axis=0).max() > 0.05
    logits = X.logits if X.logits.shape[1] > 1 else np.hstack([0 * X.logits, X.logits])
    assert_allclose(softmax(logits, axis=1), expected, atol=2e-6)


@pytest.mark.parametrize("labels", [NAMES, NAMES == "cat"], ids=["three", "two"])
@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
def test_the_hidden_layers_are_the_blocks(activation, labels):
    model = fitted(mlp(activation=activation), labels=labels)
    X, y = extract_activations(model, (FEATURES, labels), dtype="float32")
    assert_own_probabilities(X, model, FEATURES)
    assert_array_equal(model.classes_[y], labels)
    assert X.schema.block_sizes == {"hidden1": 8, "hidden2": 6}
    assert_allclose((X.block("hidden2") @ model.coefs_[-1] + model.intercepts_[-1])[:, -1], X.logits[:, -1], atol=1e-4)


@pytest.mark.parametrize("hidden", [(), (7,), (6, 6, 6)])
def test_any_depth(hidden):
    model = fitted(mlp(hidden))
    X = Extractor(model).transform(FEATURES)
    assert tuple(X.schema.block_sizes.values()) == hidden
    assert_own_probabilities(X, model, FEATURES)


def test_float64_keeps_a_small_difference_between_large_features():
    model = fitted(mlp())
    model.intercepts_[0] -= 1e8 * model.coefs_[0].sum(axis=0)
    assert_own_probabilities(Extractor(model).transform(FEATURES + 1e8), model, FEATURES + 1e8)


class Ratio(TransformerMixin, BaseEstimator):
    """A step that does not record the columns that it was fitted on."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X[["age", "class", "id"]].div(X["height"].abs() + 1, axis=0)


def scaled():
    return make_pipeline(StandardScaler(), mlp())


MODELS = {
    "float32": (mlp, FEATURES.astype(np.float32)),
    "integers": (mlp, FEATURES.round().astype(int)),
    "lists": (mlp, FEATURES.tolist()),
    "sparse": (mlp, sparse.coo_matrix(FEATURES.clip(2) - 2)),
    "names": (mlp, TABLE),
    "scaler": (scaled, FEATURES),
    "pandas output": (lambda: scaled().set_output(transform="pandas"), TABLE.set_axis(range(300, 60, -1))),
    "nested": (lambda: make_pipeline("passthrough", make_pipeline(KNNImputer(), None, scaled())), FEATURES),
    "own step": (lambda: make_pipeline(Ratio(), mlp()), TABLE),
    "mixed columns": (on_mixed_columns, MIXED),
    "texts": (lambda: make_pipeline(TfidfVectorizer(stop_words=["the"]), mlp()), TEXTS),
    "search": (lambda: GridSearchCV(scaled(), {"mlpclassifier__alpha": [1.0]}, cv=2), FEATURES),
    "frozen": (lambda: FrozenEstimator(fitted(scaled())), FEATURES),
}


@pytest.mark.parametrize("kind", MODELS)
def test_our_probabilities_are_its_own_and_it_is_left_as_it_was(kind):
    build, inputs = MODELS[kind]
    model = fitted(build(), inputs)
    before = pickle.dumps(model)
    X, _ = extract_activations(model, (inputs, NAMES), batch_size=100)
    again = Extractor(model).fit_transform(inputs, NAMES)
    assert pickle.dumps(model) == before
    assert X.class_names == again.class_names == ["cat", "dog", "owl"]
    assert_own_probabilities(X, model, inputs)
    assert_own_probabilities(again, model, inputs)
    assert estimator_digest(pickle.loads(before)) == estimator_digest(model)


def test_a_step_that_works_in_place_does_not_write_to_the_data():
    model = fitted(make_pipeline(StandardScaler(copy=False), mlp()), FEATURES.copy())
    inputs = FEATURES.copy()
    assert_own_probabilities(Extractor(model).fit_transform(inputs, NAMES), model, FEATURES.copy())
    assert_array_equal(inputs, FEATURES)


@pytest.mark.parametrize(
    "classes",
    [[0, 1, 2], [1, 2, 3], [10, 2, -1], [1, 2, 1], [-1, 1, 1], [1.0, 2.0, 0.0], [True, False, True], ["b", "a", "C"],
     ["a", "A", "b"], ["2", "10", "1"], ["1", "0", "2"]],
    ids=str,
)  # fmt: skip
def test_its_classes_name_the_columns(classes):
    labels = np.array(classes)[COLUMNS]
    model = fitted(mlp(), labels=labels)
    pipeline = make_pipeline(Extractor(model), skprobe.Uncalibrated()).fit(FEATURES, labels)
    assert_array_equal(pipeline.classes_, model.classes_)
    assert_array_equal(pipeline.predict(FEATURES), model.predict(FEATURES))
    assert_allclose(pipeline.predict_proba(FEATURES), model.predict_proba(FEATURES), atol=1e-6)
    _, y = extract_activations(model, (FEATURES, labels))
    assert_array_equal(model.classes_[y], labels)


@pytest.mark.parametrize(("build", "table"), [(mlp, TABLE), (scaled, TABLE), (on_mixed_columns, MIXED)])
def test_its_feature_names_bind(build, table):
    model = fitted(build(), table)
    shuffled = table[table.columns[::-1]].assign(note="x")
    assert_own_probabilities(Extractor(model).fit(shuffled, NAMES).transform(table), model, table)
    X, y = extract_activations(model, shuffled.assign(label=NAMES, group=np.arange(240) // 2))
    assert_own_probabilities(X, model, table)
    assert_array_equal(model.classes_[y], NAMES)
    assert_array_equal(X.groups, np.arange(240) // 2)
    with pytest.raises(ValueError, match="(?s)missing.*age"):
        Extractor(model).transform(table.rename(columns={"age": "years"}))


def test_a_table_of_texts_and_an_npz_go_through_the_steps(tmp_path):
    model = fitted(make_pipeline(TfidfVectorizer(), mlp()), TEXTS)
    X, _ = extract_activations(model, pd.DataFrame({"label": NAMES, "words": TEXTS}))
    assert_own_probabilities(X, model, TEXTS)
    with pytest.raises(ValueError, match="one text a row.*text_column="):
        extract_activations(model, pd.DataFrame({"title": TEXTS, "words": TEXTS}))

    model = fitted(scaled())
    np.savez(tmp_path / "rows.npz", X=FEATURES, y=NAMES)
    X, _ = extract_activations(model, tmp_path / "rows.npz", tmp_path / "cache.h5")
    assert_own_probabilities(X, model, FEATURES)
    for data in [TensorDataset(torch.tensor(FEATURES)), ({"input": FEATURES}, NAMES), tmp_path / "rows.csv"]:
        with pytest.raises(TypeError, match="takes what its predict_proba does"):
            extract_activations(model, data)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_cross_validation_a_search_and_joblib(tmp_path):
    model = fitted(on_mixed_columns(), MIXED[:90], NAMES[:90])
    before = pickle.dumps(model)
    table, labels = MIXED[90:], NAMES[90:]
    pipeline = make_pipeline(Extractor(model), ProbeScalingCalibrator())
    assert cross_val_score(pipeline, table, labels, cv=2, error_score="raise").min() > 0.5

    grid = {"extractor__blocks": [["hidden1"], ["hidden2"]], "extractor__model": [FrozenEstimator(model)]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(table, labels)
    joblib.dump(search, tmp_path / "search.joblib")
    assert_allclose(joblib.load(tmp_path / "search.joblib").predict_proba(MIXED[:9]), search.predict_proba(MIXED[:9]))

    with pytest.raises(ValueError, match="never trains or changes its model"):
        GridSearchCV(pipeline, {"extractor__model__mlpclassifier__alpha": [9.0]}, cv=2).fit(table, labels)
    with pytest.raises(ValueError, match="not fitted.*FrozenEstimator"):
        GridSearchCV(pipeline, {"extractor__model": [model]}, cv=2, error_score="raise").fit(table, labels)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model[0].fit(FEATURES[:99]), "other preprocessing"),
        (lambda model: model[0].set_params(with_mean=False), "other preprocessing"),
        (lambda model: model.steps.pop(0), "other preprocessing"),
        (lambda model: model[1].partial_fit(FEATURES, NAMES), "other network weights"),
    ],
)
def test_a_change_to_any_step_is_noticed(change, cause):
    model = fitted(scaled())
    pipeline = make_pipeline(Extractor(model), TemperatureCalibrator()).fit(FEATURES, NAMES)
    pipeline.predict(FEATURES[:1])
    change(model)
    with pytest.raises(ValueError, match=cause):
        pipeline.predict(FEATURES[:1])


def test_the_digest_sees_functions_and_inner_state_but_not_how_they_are_stored():
    def scaling(factor):
        return FunctionTransformer(lambda x: x * factor)

    steps = [scaling(2), scaling(3), FunctionTransformer(lambda x: x + 2), FunctionTransformer(lambda x: x - 2)]
    steps += [FunctionTransformer(np.log1p), FunctionTransformer(np.sqrt)]
    steps += [KNNImputer().fit(FEATURES), KNNImputer().fit(FEATURES + 1)]
    steps += [TfidfVectorizer().fit(TEXTS), TfidfVectorizer().fit(TEXTS[1:])]
    steps += [FunctionTransformer(kw_args={"means": means}) for means in (TABLE.mean(), TABLE.median())]
    digests = [estimator_digest(step) for step in steps]
    assert len(set(digests)) == len(steps)
    assert [estimator_digest(step) for step in copy.deepcopy(steps)] == digests
    assert estimator_digest({1, 9}) == estimator_digest({9, 1})  # These two sets list their members in other orders.


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (mlp, "MLPClassifier is not fitted"),
        (scaled, "MLPClassifier is not fitted"),
        (lambda: GridSearchCV(mlp(), {}), "GridSearchCV is not fitted"),
        (lambda: fitted(GridSearchCV(mlp(), {}, cv=2, refit=False)), "refit=False"),
        (lambda: fitted(mlp(), labels=0 * COLUMNS), "one class"),
        (MLPRegressor, "MLPRegressor is a regressor"),
        (lambda: make_pipeline(StandardScaler()), r"StandardScaler\(\), which is not a classifier"),
        (lambda: make_pipeline(StandardScaler(), RandomForestClassifier()), "a RandomForestClassifier.*predict_proba"),
        (LinearSVC, "a LinearSVC.*decision_function"),
    ],
)
def test_other_estimators_get_the_cause_and_the_fix(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Extractor(build()).fit(FEATURES, NAMES)


def test_a_calibrated_model_takes_what_the_steps_give_and_says_so():
    model = fitted(scaled())
    X, y = extract_activations(model, (FEATURES, NAMES))
    calibrator = TemperatureCalibrator().fit(X, y)
    for given in (model, model[-1]):
        with pytest.warns(CalibrationWarning, match=r"earlier steps \(StandardScaler\) are not part of"):
            served = skprobe.CalibratedModel(given, calibrator)
        probabilities = served(torch.tensor(model[:-1].transform(FEATURES))).softmax(dim=1)
        assert_allclose(probabilities, calibrator.predict_proba(X), atol=1e-5)

    model[0].fit(FEATURES[:99])
    with pytest.raises(ValueError, match="earlier steps are not the ones that were calibrated"):
        skprobe.CalibratedModel(model, calibrator)

    X, y = extract_activations(model[-1], (model[:-1].transform(FEATURES), NAMES))
    skprobe.CalibratedModel(model[-1], TemperatureCalibrator().fit(X, y))  # Nothing is left out, so it does not warn.


@pytest.mark.slow
@pytest.mark.parametrize(("name", "example"), [("model.onnx", None), ("model.pt2", MIXED)], ids=["onnx", "pt2"])
def test_an_exported_file_takes_what_the_steps_give_and_says_so(name, example, tmp_path):
    pytest.importorskip("onnxruntime")
    model = fitted(on_mixed_columns(), MIXED, NAMES == "cat")
    X, y = extract_activations(model, (MIXED, NAMES == "cat"), dtype="float32")
    calibrator = TemperatureCalibrator().fit(X, y)
    with pytest.warns(CalibrationWarning, match=r"earlier steps \(ColumnTransformer\) are not part of") as caught:
        skprobe.export(model, calibrator, tmp_path / name, example=example)
    assert len(caught) == 1
    logits = run_exported(tmp_path / name, model[:-1].transform(MIXED))
    assert_allclose(softmax(logits, axis=1), calibrator.predict_proba(X), atol=1e-5)

    model[0].fit(MIXED[:99])
    cause = "earlier steps are not the ones|other preprocessing"
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=cause):
        skprobe.export(model, calibrator, tmp_path / name, example=example)


class Softened(MLPClassifier):
    def predict_proba(self, X):
        return softmax(np.log(super().predict_proba(X)) / 2, axis=1)


@pytest.mark.parametrize("labels", [NAMES, NAMES == "cat"], ids=["three", "two"])
@pytest.mark.parametrize("table", [TABLE, FEATURES], ids=["table", "array"])
def test_a_predict_proba_of_its_own_is_noticed(table, labels):
    model = fitted(make_pipeline(StandardScaler(), Softened(max_iter=40, random_state=0)), table, labels)
    with pytest.warns(CalibrationWarning, match="differ from what the Pipeline itself gives.*subclass"):
        Extractor(model).fit(table, labels)


def test_a_step_that_depends_on_its_batch_is_noticed():
    model = fitted(make_pipeline(FunctionTransformer(lambda rows: rows - rows.mean(axis=0)), mlp()))
    with pytest.warns(CalibrationWarning, match="other rows"):
        Extractor(model).fit(FEATURES, NAMES)
