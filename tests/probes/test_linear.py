import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, ShuffleSplit

from skprobe import Activations, LinearProbes
from skprobe.probes.training import loader
from tests.synthetic import network_activations, rebuilt


def first_probe(R):
    return R.stack(slice(None))[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("n_rows", "width", "alpha", "in_float32"),
    [(400, 30, 0, False), (400, 30, 0.01, False), (50, 300, 0.1, False), (1000, 100, 0.01, True)],
)
def test_a_converged_probe_equals_logistic_regression(n_rows, width, alpha, in_float32, monkeypatch):
    if in_float32:  # A large problem is solved in that precision.
        monkeypatch.setattr("skprobe.probes.linear._MAX_FLOAT64_VALUES", 0)
    X, y = network_activations(n_rows, widths=(width,))
    weights = np.random.default_rng(0).uniform(0.5, 2, n_rows)
    probes = LinearProbes(solver="lbfgs", alpha=alpha).fit(X, y, sample_weight=weights)
    fitted = probes.probes_["block0"]
    features = (X.block("block0").astype(np.float64) - fitted["mean"]) / fitted["scale"]
    oracle = LogisticRegression(C=1 / (alpha * weights.sum()) if alpha else 1e15, tol=1e-10, max_iter=5000)
    oracle.fit(features, y, sample_weight=weights)
    tolerance = 2e-3 if in_float32 else 1e-5
    assert_allclose(np.exp(first_probe(probes.transform(X))), oracle.predict_proba(features), atol=tolerance)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("alpha", [0, 1e-4])
@pytest.mark.parametrize("case", ["plain", "copied columns", "constant", "separable"])
def test_many_rows_converge_in_few_passes(case, alpha):
    X, y = network_activations(4200, widths=(20,))  # These are more rows than the solver samples.
    x = X.block("block0")
    x = {"copied columns": np.tile(x[:, :2], 10), "constant": 0 * x, "separable": x + 30 * np.eye(20)[y]}.get(case, x)
    probes = LinearProbes(solver="lbfgs", alpha=alpha, max_iter=60)
    probes.fit_transform(Activations({"block0": x}), y)
    fitted = probes.probes_["block0"]
    features = (x.astype(np.float64) - fitted["mean"]) / fitted["scale"]
    errors = softmax(features @ fitted["weight"].T + fitted["bias"], axis=1) - np.eye(4)[y]
    assert np.abs(errors.T @ features / len(y) + alpha * fitted["weight"]).max() < 1e-6


def test_an_unconverged_probe_warns_at_the_users_line(train):
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        LinearProbes(solver="lbfgs", max_iter=1).fit(*train)
    assert {warning.filename for warning in caught} == {__file__}


def test_sgd_is_the_papers_recipe(train):
    X, y = train[0][:100], train[1][:100]  # One batch, so the order of rows plays no part.
    layer = torch.nn.Linear(12, 4)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.005, momentum=0.9)
    for _ in range(50):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(layer(torch.tensor(X.block("block0"))), torch.tensor(y)).backward()
        optimiser.step()
    fitted = LinearProbes(solver="sgd", alpha=0).fit(X, y).probes_["block0"]
    assert_allclose(fitted["weight"], layer.weight.detach(), atol=1e-6)


@pytest.mark.parametrize("width", [30, 600])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_default_solver_comes_near_the_optimum(width, streamed, monkeypatch):
    X, y = network_activations(2600, widths=(30,))
    features = X.block("block0") @ np.random.default_rng(0).normal(size=(30, width)).astype(np.float32) + 100
    order = np.r_[np.argsort(y[:1600]), 1600:2600]  # The training rows are sorted by class, as in a folder.
    X, y = Activations({"a": features}, X.logits)[order], y[order]

    def loss(**options):
        log_p = first_probe(LinearProbes(alpha=0.01, **options).fit(X[:1600], y[:1600]).transform(X[1600:]))
        return -log_p[np.arange(1000), y[1600:]].mean()

    if streamed:
        for name, values in {"_KEPT_VALUES": 0, "_BUFFER_VALUES": 900 * width, "_RUN_VALUES": 8 * width}.items():
            monkeypatch.setattr(loader, name, values)
    assert loss() == pytest.approx(loss(solver="lbfgs"), rel=0.015)


def test_many_classes_with_few_rows_come_near_the_optimum():
    random = np.random.default_rng(0)
    y = np.tile(np.arange(120), 30)
    centres = random.normal(size=(10, 64))[np.arange(120) % 10] + 0.5 * random.normal(size=(120, 64))
    features = centres[y] + 0.6 * random.normal(size=(len(y), 64))

    def objective(**options):
        probes = LinearProbes(alpha=0.005, **options).fit(features, y)
        (probe,) = probes.probes_.values()
        log_p = first_probe(probes.transform(features))
        return -log_p[np.arange(len(y)), y].mean() + 0.005 / 2 * np.square(probe["weight"]).sum()

    optimum = objective(solver="lbfgs")
    assert objective() < 1.1 * optimum


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
def test_fit_transform_is_out_of_fold_and_transform_is_not(solver):
    X, y = network_activations(200, signal=0, widths=(300,))
    rows = np.tile(np.arange(200), 2)
    probes = LinearProbes(solver=solver, cv=KFold(4) if solver == "lbfgs" else 5)
    assert np.mean(first_probe(probes.fit_transform(X[rows], y[rows])).argmax(1) == y[rows]) < 0.35
    assert np.mean(first_probe(probes.transform(X)).argmax(1) == y) > 0.9
    plain = LinearProbes(solver=solver).fit(X, y)
    assert_allclose(first_probe(probes.transform(X)), first_probe(plain.transform(X)), atol=1e-3)


def test_a_splitter_must_cover_every_row(train):
    with pytest.raises(ValueError, match="exactly once"):
        LinearProbes(cv=ShuffleSplit(3, random_state=0)).fit_transform(*train)


def test_the_scale_of_features_does_not_matter(train):
    X, y = train
    expected = first_probe(LinearProbes(solver="lbfgs").fit(X, y).transform(X))
    for factor in (1e-12, 1e12):
        scaled = rebuilt(X, blocks={"block0": X.block("block0") * np.float32(factor)})
        assert_allclose(first_probe(LinearProbes(solver="lbfgs").fit(scaled, y).transform(scaled)), expected, atol=1e-4)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, r"\+inf"), (-np.inf, "-inf")])
def test_a_non_finite_feature_names_its_row(value, name, train):
    X, y = train
    features = X.block("block1").copy()
    features[7, 3] = value
    bad = rebuilt(X, blocks={"block0": X.block("block0"), "block1": features})
    with pytest.raises(ValueError, match=f"{name} in row 7, column 3 of block 'block1'"):
        LinearProbes().fit(bad, y)
    with pytest.raises(ValueError, match=f"{name} in row 7, column 3 of block 'block1'"):
        LinearProbes().fit(X, y).transform(bad)


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "sgd"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_users_arrays_are_left_alone(solver, dtype, train):
    features = train[0].block("block0").astype(dtype)
    before = features.copy()
    LinearProbes(solver=solver, max_iter=2 if solver == "sgd" else None).fit_transform(features, train[1])
    assert np.array_equal(features, before)


def test_one_row_of_a_reversed_array(train):
    features = train[0].block("block0")
    probes = LinearProbes().fit(features, train[1])
    assert_allclose(first_probe(probes.transform(features[::-1][:1])), first_probe(probes.transform(features[-1:])))


@pytest.mark.parametrize(
    ("n_rows", "n_classes", "epochs"),
    [(3000, 4, 6), (3000, 40, 8), (7000, 40, 6), (12_000, 40, 4), (2**15, 4, 4), (2**17, 4, 2)],
)
def test_the_epochs_depend_on_the_rows_and_the_classes(n_rows, n_classes, epochs):
    assert LinearProbes().fit(*network_activations(n_rows, n_classes, widths=(3,))).n_iter_ == epochs
