import json

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skprobe import (
    Activations,
    Blockwise,
    LinearProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    compare,
    wilcoxon_holm,
)
from skprobe.calibrators.catalogue import METHODS
from skprobe.evaluation.significance import paired_interval
from skprobe.scoring.contributions import measure_contributions
from tests.evaluation.situations import verdicts_on_blocks_of_noise
from tests.synthetic import SHARED, needs_shared, network_activations, nll, rebuilt


def test_every_method_is_scored_on_the_test_set(train, holdout, unseen):
    result = compare(*holdout, train=train, test=unseen)
    scores = result.scores["test"]
    assert result.verdict == "better"
    assert list(scores) == [*METHODS, "last layer both", "probe both", "memory both"]
    direct = ProbeScalingCalibrator(probes=FrozenEstimator(LinearProbes().fit(*train))).fit(*holdout)
    probe = scores["probe"]
    baseline = nll(TemperatureCalibrator().fit(*holdout), *unseen)
    assert probe["nll"] == pytest.approx(nll(direct, *unseen))
    assert probe["nll_interval"][0] < probe["nll"] - baseline < probe["nll_interval"][1] < 0
    gain = (probe["changed_for_better"] - probe["changed_for_worse"]) / len(unseen[1])
    assert gain == pytest.approx(probe["accuracy"] - scores["uncalibrated"]["accuracy"])
    assert scores["temperature"]["changed"] == 0
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"] == "better"
    for shown in (str(result), result._repr_html_()):
        assert f"{probe['nll']:.4f}" in shown
        assert "Verdict: better" in shown


@pytest.mark.slow
def test_without_a_test_set_every_step_is_refitted_in_folds():
    X, y = network_activations(300, signal=0, widths=(400,))
    result = compare(X, y, methods=["isotonic"])
    scores = result.scores["cross-validation"]
    assert list(scores) == ["temperature", "isotonic", "probe"]
    assert scores["probe"]["nll"] > 0.98 * scores["temperature"]["nll"]  # In sample, it would be far lower.
    assert scores["temperature"]["nll"] > nll(TemperatureCalibrator().fit(X, y), X, y)
    with joblib.parallel_config(backend="threading"):  # Each new process would take seconds to import torch.
        in_parallel = compare(X, y, methods=["isotonic"], n_jobs=2).scores["cross-validation"]
    assert in_parallel["probe"]["nll"] == pytest.approx(scores["probe"]["nll"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A worker stopped while some jobs")  # joblib restarts a worker whose memory grows.
def test_folds_give_the_same_scores_in_other_processes(holdout):
    X, y = holdout
    alone, in_parallel = (compare(X.logits, y, methods=[], n_jobs=n_jobs) for n_jobs in (None, 2))
    expected = alone.scores["cross-validation"]["temperature"]["nll"]
    assert in_parallel.scores["cross-validation"]["temperature"]["nll"] == pytest.approx(expected)


@pytest.mark.parametrize(("n_draws", "with_test"), [(2, False), (5, True)])
def test_blocks_of_noise_are_not_called_better(n_draws, with_test):
    """benchmarks/test_comparison_sweeps.py measures the rate over many seeds."""
    assert "better" not in verdicts_on_blocks_of_noise(n_draws, with_test)


def test_named_test_sets_show_a_shift(holdout, unseen):
    X, y = unseen
    misleading = rebuilt(X, blocks={name: np.roll(X.block(name), 1, axis=0) * 0.9 for name in X.block_names})
    result = compare(*holdout, test={"clean": unseen, "<moved>": (misleading, y)}, methods=[])
    assert result.verdicts == {"clean": "better", "<moved>": "worse"}
    assert "<moved>" in result.advice
    assert "<moved>" not in result._repr_html_()
    assert compare(*holdout, test=(misleading, y), methods=[]).verdict == "worse"


def test_overlap_is_an_error(train, holdout, unseen):
    for arguments, cause in [
        ({"test": holdout}, "test set 'test' are also in the hold-out"),
        ({"train": (holdout[0][:50], holdout[1][:50])}, "50 of the 600 rows of the hold-out"),
        ({"train": train, "test": {"a": unseen, "b": train}}, "'b' are also in the training"),
    ]:
        with pytest.raises(ValueError, match=cause):
            compare(*holdout, **arguments)
    with pytest.raises(ValueError, match="overlap"):
        compare(holdout[0].logits, holdout[1], test=(holdout[0].logits[:100], holdout[1][:100]))


def test_rounded_logits_are_no_overlap():
    X, y = network_activations(4000, n_classes=2, widths=())
    z = (X.logits[:, 1:] - X.logits[:, :1]).round(2)
    assert "no hidden layers" in compare(z[:2000], y[:2000], test=(z[2000:], y[2000:]), methods=[]).advice


def test_groups_hold_for_folds_probes_and_intervals():
    X, y = network_activations(100, signal=0, widths=(200,))
    rows = np.repeat(np.arange(100), 4)
    jitter = np.random.default_rng(0).normal(0, 0.9, size=(400, 200))  # Too far apart to be found as near copies.
    X, y = Activations({"a": X.block("block0")[rows] + jitter}, X.logits[rows]), y[rows]
    assert compare(X, y, methods=[]).verdict == "better"
    for methods in ([], [make_pipeline(LinearProbes(), ProbeScalingCalibrator())]):
        assert compare(X, y, methods=methods, groups=rows).verdict == "no clear difference"
    differences = np.random.default_rng(0).normal(size=100)
    assert_allclose(paired_interval(differences[rows], rows), paired_interval(differences, np.arange(100)))


def test_string_labels(holdout, unseen):
    names = np.array(["dog", "cat", "owl", "ant"])
    named = compare(holdout[0], names[holdout[1]], test=(unseen[0], names[unseen[1]]), methods=[], classes=names)
    assert (
        named.scores["test"]["probe"]["nll"]
        == compare(*holdout, test=unseen, methods=[]).scores["test"]["probe"]["nll"]
    )


def test_bad_input_names_the_cause(holdout, unseen):
    with pytest.raises(ValueError, match="must be one of .*'platt'"):
        compare(*holdout, methods=["plat"])
    with pytest.raises(TypeError, match="pair"):
        compare(*holdout, test=unseen[0])
    with pytest.raises(ValueError, match="In the test set 'test'.*y is None"):
        compare(*holdout, test=(unseen[0], None))
    with pytest.raises(ValueError, match="one group"):
        compare(*holdout, groups=np.zeros(600))


@needs_shared
@pytest.mark.parametrize("name", ["imdb", "20news"])
def test_public_probabilities(name):
    proba, y = (np.load(SHARED / "data" / f"{name}_{part}.npy") for part in ("probabilities", "labels"))
    X = Activations.from_probabilities(proba)
    scores = compare(X[::2], y[::2], test=(X[1::2], y[1::2])).scores["test"]
    assert np.isfinite([method["nll"] for method in scores.values()]).all()


def test_contribution_ignores_a_probes_logit_scale(train, holdout):
    R = LinearProbes().fit(*train).transform(holdout[0])
    before = measure_contributions(ProbeScalingCalibrator(alpha=0).fit(R, holdout[1]), R, holdout[1])
    R.tables[0].write(slice(0, len(R)), 10 * R.tables[0].read(slice(None)))
    after = measure_contributions(ProbeScalingCalibrator(alpha=0).fit(R, holdout[1]), R, holdout[1])
    assert after.weights[0] == pytest.approx(before.weights[0] / 10, rel=1e-4)
    assert_allclose(after.contributions, before.contributions, rtol=1e-4)
    assert_allclose(before.depths, [1 / 3, 2 / 3, 1])
    assert before.accuracies[-1] == np.mean(holdout[0].logits.argmax(axis=1) == holdout[1])


def test_wilcoxon_with_holm():
    base = np.ones(8)
    steps = np.arange(1, 9) / 100
    result = wilcoxon_holm({"temperature": base, "a": base - steps, "b": base - steps * np.r_[-1, [1] * 7], "c": base})
    assert [result[name]["p_value"] for name in "abc"] == [2 / 256, 4 / 256, 1]
    assert [result[name]["p_holm"] for name in "abc"] == [6 / 256, 8 / 256, 1]
    with pytest.raises(ValueError, match="7 runs"):
        wilcoxon_holm({"temperature": base, "a": base[1:]})


@pytest.mark.parametrize("names", [["dog", "cat", "owl", "ant"], [2, 0, 3, 1]])
def test_methods_that_name_the_columns_score_as_they_do_alone(names):
    sets = [network_activations(200, seed=seed) for seed in range(3)]
    train, holdout, test = ((X, np.array(names)[y]) for X, y in sets)
    methods = {
        "temperature": TemperatureCalibrator(classes=names),
        "probe": ProbeScalingCalibrator(probes=FrozenEstimator(LinearProbes(classes=names).fit(*train))),
    }
    scores = compare(*holdout, test=test, methods=methods, classes=names).scores["test"]
    for name, method in methods.items():
        assert scores[name]["nll"] == pytest.approx(nll(method.fit(*holdout), *test))
    with pytest.raises(ValueError, match="Give both the same classes="):
        compare(*holdout, test=test, methods=methods)


def test_a_pipeline_learns_its_probes_from_the_training_set():
    train, holdout, test = (network_activations(200, seed=seed) for seed in range(3))
    methods = {
        "steps": make_pipeline(LinearProbes(), ProbeScalingCalibrator()),
        "unchanged": make_pipeline(Blockwise(FunctionTransformer()), ProbeScalingCalibrator()),
        "probe": ProbeScalingCalibrator(),
    }
    scores = compare(*holdout, train=train, test=test, methods=methods).scores["test"]
    assert [scores["steps"]["nll"], scores["unchanged"]["nll"]] == pytest.approx([scores["probe"]["nll"]] * 2)


def test_frozen_probes_are_not_scored_on_their_training_rows():
    train, holdout = (network_activations(200, seed=seed) for seed in range(2))
    probes = FrozenEstimator(LinearProbes().fit(*train))
    for method in (ProbeScalingCalibrator(probes=probes), make_pipeline(probes, ProbeScalingCalibrator())):
        with pytest.raises(ValueError, match="trained on 200 of the 200 rows of the test set"):
            compare(*holdout, test=train, methods=[method])


def test_tables_of_logits_must_have_their_columns_in_one_order():
    pandas = pytest.importorskip("pandas")
    sets = (network_activations(100, seed=seed) for seed in range(2))
    holdout, (table, y) = ((pandas.DataFrame(X.logits, columns=list("dcba")), y) for X, y in sets)
    with pytest.raises(ValueError, match="X has the columns 'a', 'b', 'c', 'd', but the fit had 'd'"):
        compare(*holdout, test=(table[list("abcd")], y))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_labels_whose_probability_was_rounded_to_zero_get_a_note(n_classes):
    X, y = network_activations(400, n_classes)
    exact = softmax(X.logits, axis=1)
    rounded = exact.round(2)
    finding = f"exactly 0 in {np.count_nonzero(rounded[np.arange(400), y] == 0)} of the 400 hold-out rows"
    with pytest.warns(UserWarning, match=finding):
        TemperatureCalibrator().fit(Activations.from_probabilities(rounded), y)
    [note] = compare(Activations.from_probabilities(rounded), y, methods=[]).notes
    assert note["kind"] == "zero probabilities"
    assert finding in note["text"]
    assert not compare(Activations.from_probabilities(exact), y, methods=[]).notes
