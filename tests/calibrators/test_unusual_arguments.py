"""Tied logits, classes that are named by numbers, tensors on a GPU, and estimators from other libraries."""

import numpy as np
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import skprobe
from skprobe import Activations, ProbeScalingCalibrator, TemperatureCalibrator, compare, metrics
from skprobe.messages import CalibrationWarning

RANDOM = np.random.default_rng(0)
Y = np.arange(300) % 3
TELLING = RANDOM.normal(size=(300, 3)) + 3 * np.eye(3)[Y]
LOGITS = RANDOM.normal(size=(300, 3)) + 1.5 * np.eye(3)[Y]


@pytest.mark.parametrize("class_prior", [None, "uniform"])
def test_the_probes_get_weight_if_all_logits_are_tied(class_prior):
    X = Activations({"hidden": TELLING}, np.zeros((300, 3)))
    with pytest.warns(CalibrationWarning) as caught:
        proba = ProbeScalingCalibrator(cv=2, class_prior=class_prior).fit_predict_proba(X, Y)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "no better than chance" in messages
    assert "no errors" not in messages
    assert metrics.accuracy(Y, proba) > 0.9
    assert metrics.negative_log_likelihood(Y, proba) < 0.2


def test_a_network_whose_only_errors_are_ties_does_not_become_certain():
    logits = 2 * np.eye(3)[Y] * (np.arange(300) >= 90)[:, None]
    calibrator = ProbeScalingCalibrator(cv=2).fit(Activations({"hidden": TELLING}, logits), Y)
    assert calibrator.weights_[0] > 0.1
    assert calibrator.weights_[-1] == pytest.approx(1 / TemperatureCalibrator().fit(logits, Y).temperature_)


@pytest.mark.parametrize(("prior", "commonest"), [({1: 98, 4: 1, 7: 1}, 0), ({0: 1, 1: 98, 2: 1}, 1)])
def test_a_class_prior_may_name_kept_classes_by_their_numbers_in_the_network(prior, commonest):
    X = Activations(logits=LOGITS, class_names=[1, 4, 7])
    calibrator = ProbeScalingCalibrator(class_prior=prior).fit(X, Y)
    assert np.exp(calibrator.log_prior_[commonest]) == pytest.approx(0.98)


class OnGPU(torch.Tensor):
    """A tensor that, like one on a GPU, must be moved to the CPU before numpy can read it."""

    def __array__(self, *args, **kwargs):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")

    numpy = __array__

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def on_gpu(values):
    return torch.tensor(values).as_subclass(OnGPU)


def test_every_argument_may_be_a_tensor_on_a_gpu(tmp_path):
    weights, groups, prior = 1.0 + Y % 2, np.arange(300) // 2, np.array([0.5, 0.25, 0.25])

    def results(convert):
        X, y = Activations(logits=convert(LOGITS)), convert(Y)
        calibrator = ProbeScalingCalibrator(class_prior=convert(prior), classes=convert(np.arange(3)))
        calibrator.fit(X, y, convert(weights), convert(groups))
        skprobe.save(calibrator, tmp_path / "calibrator.h5")
        proba = skprobe.load(tmp_path / "calibrator.h5").predict_proba(X)
        policy = skprobe.DecisionPolicy(coverage=0.9).fit(X, y, convert(groups))
        policy.check(X, y, convert(groups))
        by_label = dict(enumerate(convert(prior)))
        comparison = compare(X, y, methods=["temperature"], groups=convert(groups), class_prior=by_label)
        return [
            metrics.brier_score(y, convert(proba), sample_weight=convert(weights)),
            Activations.from_probabilities(convert(proba)).logits.sum(),
            policy.mean_set_size_,
            comparison.scores["cross-validation"]["probe"]["nll"],
        ]

    assert results(on_gpu) == results(np.asarray)


def test_compare_takes_any_classifier_that_gives_probabilities():
    methods = {
        "of ours": CalibratedClassifierCV(TemperatureCalibrator(), cv=2),
        "on arrays": CalibratedClassifierCV(LogisticRegression(), cv=2),
        "search": GridSearchCV(LogisticRegression(), {"C": [1.0]}, cv=2),
    }
    scores = compare(LOGITS[:150], Y[:150], test=(LOGITS[150:], Y[150:]), methods=methods).scores["test"]
    direct = CalibratedClassifierCV(LogisticRegression(), cv=2).fit(LOGITS[:150], Y[:150])
    assert scores["on arrays"]["nll"] == pytest.approx(-metrics.scorer("nll")(direct, LOGITS[150:], Y[150:]))
    assert all(scores[name]["nll"] < 0.8 for name in methods)
