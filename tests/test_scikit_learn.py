"""The estimators inside scikit-learn: its own checks, and its tools on a cached X."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, config_context
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import skprobe
from extract import extract_activations
from skprobe import Activations, Blockwise, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.calibrators.base import BaseCalibrator
from skprobe.metrics import scorer
from skprobe.probes.base import BaseProbes
from skprobe.storage.cache.reader import CacheFile
from tests.synthetic import images, nll, rebuilt, trained_cnn

PUBLIC = [getattr(skprobe, name) for name in skprobe.__all__ if not name.startswith("Base")]
# The checks give features of any width, which a MultiLabelCalibrator takes only if it has probes.
ARGUMENTS = {Blockwise: [StandardScaler()], skprobe.MultiLabelCalibrator: [LinearProbes()]}
ESTIMATORS = [
    kind(*ARGUMENTS.get(kind, [])) for kind in PUBLIC if isinstance(kind, type) and issubclass(kind, BaseEstimator)
]
# These checks give an X that does not have one logit for each class.
NOT_K_WIDE = [
    "check_estimators_overwrite_params",
    "check_estimators_fit_returns_self",
    "check_readonly_memmap_input",
    "check_sample_weights_pandas_series",
    "check_sample_weights_not_an_array",
    "check_sample_weights_shape",
    "check_sample_weights_not_overwritten",
    "check_classifier_data_not_an_array",
    "check_classifiers_classes",
    "check_classifiers_train",
    "check_fit2d_1feature",
]
# This one does too, but a calibrator that fits each class on its own passes it.
ONE_LABEL = "check_classifiers_one_label"
ONE_VS_REST = (skprobe.IsotonicCalibrator, skprobe.PlattCalibrator, skprobe.SplineCalibrator)
# These checks give class numbers or names as y, or expect one prediction for each row.
NOT_LABEL_MATRIX = [
    "check_sample_weights_not_an_array",
    ONE_LABEL,
    "check_estimators_dtypes",
    "check_sample_weights_shape",
    "check_sample_weights_not_overwritten",
    "check_classifier_data_not_an_array",
    "check_classifiers_classes",
    "check_classifiers_train",
    "check_classifiers_regression_target",
    "check_decision_proba_consistency",
    "check_classifier_not_supporting_multiclass",
    "check_fit2d_1feature",
]
# These checks expect fit_transform to equal transform, but the fit_transform of probes is out of fold.
OUT_OF_FOLD = ["check_transformer_general", "check_transformer_data_not_an_array"]


def inapplicable_checks(estimator):
    if isinstance(estimator, skprobe.MultiLabelCalibrator):
        return NOT_LABEL_MATRIX
    if isinstance(estimator, ONE_VS_REST):
        return NOT_K_WIDE
    if isinstance(estimator, BaseCalibrator) and not isinstance(estimator, ProbeScalingCalibrator):
        return [*NOT_K_WIDE, ONE_LABEL]
    if isinstance(estimator, BaseProbes):
        return OUT_OF_FOLD
    return []


def applicable_checks():
    for template in ESTIMATORS:
        for estimator, check in estimator_checks_generator(template):
            name = check.func.__name__
            if name not in inapplicable_checks(estimator):
                yield pytest.param(estimator, check, id=f"{type(estimator).__name__}-{name}")


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize(("estimator", "check"), list(applicable_checks()))
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    return extract_activations(trained_cnn(), images(400), tmp_path_factory.mktemp("cache") / "holdout.h5")


def test_splitting_and_pickling_read_no_rows(cached, monkeypatch):
    X, y = cached
    monkeypatch.setattr(CacheFile, "read", lambda *args: pytest.fail("rows were read"))
    first, second, *_ = train_test_split(X, y, stratify=y)
    assert (len(first), len(second)) == (300, 100)
    assert len(pickle.dumps(first)) < 8 * 300 + 600
    assert pickle.loads(pickle.dumps(first)).shape == first.shape


def test_baselines_read_no_blocks(cached, monkeypatch):
    keys, read = set(), CacheFile.read
    monkeypatch.setattr(CacheFile, "read", lambda self, key, *args: (keys.add(key), read(self, key, *args)))
    cross_val_score(TemperatureCalibrator(), *cached, scoring=scorer("nll"))
    assert keys == {"logits"}


@pytest.mark.slow
def test_cross_validation_in_two_processes(cached):
    X, y = cached
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator())
    scores = cross_val_score(pipeline, X, y, cv=3, scoring=scorer("nll"), n_jobs=2)
    assert_allclose(
        scores, cross_val_score(ProbeScalingCalibrator(), rebuilt(X), y, cv=3, scoring="neg_log_loss"), rtol=1e-4
    )

    frozen = FrozenEstimator(LinearProbes().fit(X[:200], y[:200]))
    pipeline = make_pipeline(frozen, ProbeScalingCalibrator())
    grid = {"probescalingcalibrator__alpha": [0.01, 1e9]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring=scorer("nll"), n_jobs=2, error_score="raise").fit(
        X[200:], y[200:]
    )
    baseline = cross_val_score(TemperatureCalibrator(), X[200:], y[200:], cv=3, scoring=scorer("nll"))
    assert search.cv_results_["mean_test_score"][1] == pytest.approx(baseline.mean())


def test_blockwise_transforms_blocks_and_leaves_the_logits(holdout, unseen):
    X, y = holdout
    reduced = Blockwise(PCA(5)).fit_transform(X, y)
    assert isinstance(reduced, Activations)
    assert reduced.block_sizes == [5, 5]
    assert_array_equal(reduced.logits, X.logits)
    pipeline = make_pipeline(Blockwise(StandardScaler()), LinearProbes(), ProbeScalingCalibrator()).fit(X, y)
    assert nll(pipeline, *unseen) == pytest.approx(nll(ProbeScalingCalibrator().fit(X, y), *unseen), rel=0.02)


def test_blockwise_never_passes_y(holdout):
    class Spy(StandardScaler):
        def fit(self, X, y=None):
            self.y_ = y
            return super().fit(X)

    assert [spy.y_ for spy in Blockwise(Spy()).fit(*holdout).transformers_.values()] == [None, None]


def test_a_bare_transformer_is_refused(holdout):
    with pytest.raises(TypeError, match=r"Blockwise.*\.logits.*\.to_numpy"):
        make_pipeline(StandardScaler(), ProbeScalingCalibrator()).fit(*holdout)


def test_pandas_output_does_not_wrap_probe_logits(holdout, unseen):
    with sklearn.config_context(transform_output="pandas"):
        pipeline = make_pipeline(Blockwise(StandardScaler()), LinearProbes(), ProbeScalingCalibrator())
        assert np.isfinite(nll(pipeline.fit(*holdout), *unseen))


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_set_output_leaves_a_pipelines_result_as_it_is(output, holdout, unseen):
    pipeline = make_pipeline(Blockwise(StandardScaler()), LinearProbes(), ProbeScalingCalibrator())
    expected = clone(pipeline).fit(*holdout).predict_proba(unseen[0])
    assert_allclose(pipeline.set_output(transform=output).fit(*holdout).predict_proba(unseen[0]), expected)
    with config_context(transform_output=output):
        assert_allclose(pipeline.fit(*holdout).predict_proba(unseen[0]), expected, atol=1e-6)


def test_options_of_the_default_probes(holdout):
    found = ProbeScalingCalibrator().set_params(probes__alpha=0.3).fit(*holdout)
    assert_allclose(found.weights_, ProbeScalingCalibrator(probes=LinearProbes(alpha=0.3)).fit(*holdout).weights_)
    with pytest.raises(ValueError, match="Set or search probes itself"):
        ProbeScalingCalibrator(probes=[LinearProbes()]).set_params(probes__alpha=0.3)


def test_a_pipeline_as_probes_takes_the_calibrators_folds(holdout):
    def weights(inner, outer):
        probes = make_pipeline(Blockwise(StandardScaler()), LinearProbes(cv=inner))
        return ProbeScalingCalibrator(probes=probes, cv=outer).fit(*holdout).weights_.tolist()

    assert weights(5, 3) == weights(3, 5) != weights(5, 5)
