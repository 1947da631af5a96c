import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skprobe import (
    Activations,
    Blockwise,
    LinearProbes,
    MLPProbes,
    NeighborProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
)
from skprobe.metrics import scorer
from skprobe.probes import logits as probe_logits
from tests.synthetic import IN_SAMPLE, network_activations, nll, rebuilt, strict_about_warnings

pytestmark = strict_about_warnings(IN_SAMPLE)


@pytest.fixture
def frozen(train):
    return FrozenEstimator(LinearProbes().fit(*train))


@pytest.mark.parametrize("options", [{}, {"loss": "brier"}, {"solver": "sgd", "alpha": 0}])
def test_beats_temperature_scaling_when_the_blocks_know_more(options, frozen, holdout, unseen):
    baseline = nll(TemperatureCalibrator().fit(*holdout), *unseen)
    assert nll(ProbeScalingCalibrator(**options).fit(*holdout), *unseen) < 0.9 * baseline
    assert nll(ProbeScalingCalibrator(probes=frozen, **options).fit(*holdout), *unseen) < 0.9 * baseline


@pytest.mark.parametrize("loss", ["log", "brier"])
@pytest.mark.parametrize("alpha", [0, 0.05, "auto"])
def test_beta_meets_the_optimality_conditions(loss, alpha):
    X, y = network_activations(1500)
    misleading = np.where(np.arange(1500)[:, None] < 1000, 1, -1) * X.block("block0")
    X = rebuilt(X, blocks={"misleading": misleading, "useful": X.block("block1")})
    R, y = LinearProbes().fit(X[:1000], y[:1000]).transform(X[1000:]), y[1000:]
    weights = np.random.default_rng(0).uniform(0.5, 2, 500)
    fitted = ProbeScalingCalibrator(loss=loss, alpha=alpha).fit(R, y, sample_weight=weights)
    stack, onehot = np.asarray(R).reshape(500, 3, 4), np.eye(4)[y]

    def objective(beta):
        log_p = log_softmax(np.einsum("ndk,d->nk", stack, beta), axis=1)
        losses = -(log_p * onehot).sum(1) if loss == "log" else ((np.exp(log_p) - onehot) ** 2).sum(1)
        return np.average(losses, weights=weights) + fitted.alpha_ / 2 * beta[:-1] @ beta[:-1]

    gradient = approx_fprime(fitted.weights_, objective)
    assert fitted.weights_[0] == 0
    assert gradient[0] > 1e-3
    assert fitted.weights_[1:].min() > 0
    assert_allclose(gradient[1:], 0, atol=2e-6)


def test_the_limit_of_alpha_is_temperature_scaling(holdout):
    expected = TemperatureCalibrator().fit(*holdout).predict_proba(holdout[0])
    for alpha in (1e12, np.inf):
        assert_allclose(
            ProbeScalingCalibrator(alpha=alpha).fit(*holdout).predict_proba(holdout[0]), expected, atol=1e-8
        )


def test_sgd_is_the_papers_algorithm(frozen, holdout):
    X, y = holdout[0][:100], holdout[1][:100]  # One batch, so the order of rows plays no part.
    stack, beta = np.asarray(frozen.transform(X)).reshape(100, 3, 4), np.array([0.0, 0.0, 1.0])
    for _ in range(50):
        error = softmax(np.einsum("ndk,d->nk", stack, beta), axis=1) - np.eye(4)[y]
        beta = np.maximum(beta - 0.005 * np.einsum("ndk,nk->d", stack, error) / 100, 0)
    assert_allclose(ProbeScalingCalibrator(probes=frozen, solver="sgd", alpha=0).fit(X, y).weights_, beta)


def test_noise_blocks_cost_under_one_percent():
    """benchmarks/test_noise_blocks.py repeats this with more draws and sizes."""
    test = network_activations(2000, signal=0, seed=100, widths=(20,) * 8)
    draws = [network_activations(300, signal=0, seed=seed, widths=(20,) * 8) for seed in range(3)]
    ours, theirs = (
        np.mean([nll(kind().fit(*draw), *test) for draw in draws])
        for kind in (ProbeScalingCalibrator, TemperatureCalibrator)
    )
    assert ours <= 1.01 * theirs


def test_pipelines_give_the_same_results(frozen, holdout, unseen):
    for first, probes in ((LinearProbes(), None), (frozen, frozen)):
        piped = make_pipeline(first, ProbeScalingCalibrator()).fit(*holdout)
        direct = ProbeScalingCalibrator(probes=probes).fit(*holdout)
        assert_allclose(piped.predict_proba(unseen[0]), direct.predict_proba(unseen[0]), rtol=1e-10)
    baseline = make_pipeline(frozen, TemperatureCalibrator()).fit(*holdout)
    assert baseline[-1].temperature_ == TemperatureCalibrator().fit(*holdout).temperature_


def test_weights_and_groups_are_routed_to_both_steps(holdout):
    X, y = holdout
    extra = {"sample_weight": np.arange(len(y)) % 3, "groups": np.arange(len(y)) // 6}
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator())
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(pipeline, X, y, params=extra, cv=GroupKFold(2), scoring=scorer("nll"))
        pipeline.fit(X, y, **extra)
    assert np.isfinite(scores).all()
    assert_array_equal(pipeline[-1].weights_, ProbeScalingCalibrator().fit(X, y, **extra).weights_)
    for name in extra:
        assert not np.allclose(
            pipeline[-1].weights_, ProbeScalingCalibrator().fit(X, y, **{name: extra[name]}).weights_
        )


def test_groups_keep_related_rows_from_leaking():
    X, y = network_activations(150, signal=0, widths=(200,))
    rows = np.repeat(np.arange(150), 4)
    jitter = np.random.default_rng(0).normal(0, 0.9, size=(600, 200))
    X, y = Activations({"a": X.block("block0")[rows] + jitter}, X.logits[rows]), y[rows]
    assert ProbeScalingCalibrator().fit(X, y).weights_[0] > 0.5
    assert ProbeScalingCalibrator().fit(X, y, groups=rows).weights_[0] < 0.05


@pytest.mark.parametrize("path", ["frozen", "pipeline", "transform", "float16", "scaled", "mixed"])
def test_training_rows_never_reach_beta(path, frozen, train, holdout):
    X, y = train[0][::-1][:300], train[1][::-1][:300]
    calibrator = ProbeScalingCalibrator(probes=frozen)
    if path == "pipeline":
        calibrator = make_pipeline(frozen, ProbeScalingCalibrator())
    elif path == "transform":
        calibrator, X = ProbeScalingCalibrator(), frozen.transform(X)
    elif path == "float16":
        X = rebuilt(X, blocks={name: X.block(name).astype(np.float16) for name in X.block_names})
    elif path == "scaled":
        steps = make_pipeline(Blockwise(StandardScaler()), LinearProbes()).fit(*train)
        calibrator = ProbeScalingCalibrator(probes=FrozenEstimator(steps))
    elif path == "mixed":
        X, y = (part[970:1600] for part in network_activations(3600))
    with pytest.raises(ValueError, match=r"trained on (300 of these 300|30 of these 630)"):
        calibrator.fit(X, y)


def test_a_stray_few_training_rows_are_left_out(frozen, holdout):
    X, y = (part[998:1600] for part in network_activations(3600))
    with pytest.warns(UserWarning, match="2 of 602"):
        calibrator = ProbeScalingCalibrator(probes=frozen).fit(X, y)
    assert_allclose(calibrator.weights_, ProbeScalingCalibrator(probes=frozen).fit(*holdout).weights_, rtol=1e-5)


def test_constant_blocks_are_no_leak_and_no_harm(train, holdout):
    (X, y), (X_new, y_new) = ((rebuilt(X, blocks={"dead": np.zeros((len(X), 40))}), y) for X, y in (train, holdout))
    baseline = nll(TemperatureCalibrator().fit(X_new, y_new), X, y)
    for probes in (None, FrozenEstimator(LinearProbes().fit(X, y))):
        assert nll(ProbeScalingCalibrator(probes=probes).fit(X_new, y_new), X, y) == pytest.approx(baseline, rel=2e-3)


def test_fitted_probes_must_be_frozen(frozen, holdout):
    calibrator = ProbeScalingCalibrator(probes=frozen.estimator)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        calibrator.fit(*holdout)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        clone(calibrator)


def test_options_are_passed_on_to_unfitted_probes(holdout):
    fitted = ProbeScalingCalibrator(probes=LinearProbes(alpha=0.5, random_state=3), cv=3).fit(*holdout).probes_
    assert (fitted.alpha, fitted.cv, fitted.random_state) == (0.5, 3, 3)


def test_mismatches_at_prediction_are_named(frozen, holdout):
    X, y = holdout
    with pytest.raises(ValueError, match=r"other blocks.*block1 \(30\).*late \(30\)"):
        ProbeScalingCalibrator().fit(X, y).predict(
            rebuilt(X, blocks={"block0": X.block("block0"), "late": X.block("block1")})
        )
    after_probes = ProbeScalingCalibrator().fit(frozen.transform(X), y)
    with pytest.raises(ValueError, match="output of probes"):
        after_probes.predict(X)
    with pytest.raises(ValueError, match="other probes"):
        after_probes.predict(LinearProbes().fit(X, y).transform(X))


@pytest.mark.parametrize(
    "options", [{"loss": "hinge"}, {"solver": "adam"}, {"alpha": -1}, {"cv": 1}, {"device": "tpu"}]
)
def test_a_bad_option_is_named(options, holdout):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        ProbeScalingCalibrator(**options).fit(*holdout)


def test_a_plain_array_is_one_block_and_warns(holdout):
    X, y = holdout
    with pytest.warns(UserWarning, match="no logits"):
        calibrator = ProbeScalingCalibrator().fit(X.block("block1"), y + 10)
    assert_array_equal(calibrator.classes_, [10, 11, 12, 13])
    assert calibrator.weights_.shape == (1,)
    assert calibrator.score(X.block("block1"), y + 10) > 0.5


def test_logits_too_large_for_memory_give_the_same_weights(holdout, monkeypatch):
    expected = ProbeScalingCalibrator().fit(*holdout).weights_
    monkeypatch.setattr(probe_logits, "_MEMORY_BYTES", 0)
    monkeypatch.setattr("skprobe.calibrators.beta.KEPT_VALUES", 0)
    assert_allclose(ProbeScalingCalibrator().fit(*holdout).weights_, expected)


def test_a_list_mixes_frozen_and_cross_fitted_kinds(frozen, train, holdout, unseen):
    calibrator = clone(ProbeScalingCalibrator(probes=[frozen, MLPProbes(hidden_units=16), NeighborProbes()])).fit(
        *holdout
    )
    assert calibrator.probe_names_ == [f"block{i}:{kind}" for kind in ("linear", "mlp", "neighbors") for i in (0, 1)]
    assert len(calibrator.weights_) == 7
    assert nll(calibrator, *unseen) < 0.9 * nll(TemperatureCalibrator().fit(*holdout), *unseen)
    with pytest.raises(ValueError, match="trained on"):
        ProbeScalingCalibrator(probes=[NeighborProbes(), frozen]).fit(*train)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        ProbeScalingCalibrator(probes=[MLPProbes(), frozen.estimator]).fit(*holdout)
    with pytest.raises(ValueError, match="empty list"):
        ProbeScalingCalibrator(probes=[]).fit(*holdout)


def test_probes_and_calibrator_must_agree_on_renumbered_columns():
    (X, columns), classes = network_activations(200), [2, 0, 3, 1]
    y = np.array(classes)[columns]
    with pytest.raises(ValueError, match="Give the probes the same classes="):
        make_pipeline(LinearProbes(), ProbeScalingCalibrator(classes=classes)).fit(X, y)
    agreed = make_pipeline(LinearProbes(classes=classes), ProbeScalingCalibrator(classes=classes)).fit(X, y)
    assert_allclose(agreed[-1].weights_, ProbeScalingCalibrator().fit(X, columns).weights_)


def test_integer_labels_held_as_objects():
    X, y = network_activations(200)
    assert nll(TemperatureCalibrator().fit(X, y.astype(object)), X, y) == nll(TemperatureCalibrator().fit(X, y), X, y)


def test_bare_logits_at_prediction_are_told_how_to_be_passed():
    X, y = network_activations(100)
    with pytest.raises(ValueError, match=r"Pass Activations\(logits=X\)"):
        ProbeScalingCalibrator().fit(Activations(logits=X.logits), y).predict(X.logits)
