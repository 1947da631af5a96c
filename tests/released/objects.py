"""Public objects that a user might keep with joblib, and what each is seen to do. Only public names are used."""

import json
from functools import partial

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

import extract
import skprobe
from tests.released import examples
from tests.synthetic import images, small_cnn

NAMES = ["dog", "cat", "owl"]
STORED = dict(np.load(examples.VERSION1 / "expected.npz"))


def fitted(make):
    return make().fit(*examples.all_rows())


def with_weight(**options):
    """A small alpha leaves weight on the probes, so that they show in the probabilities."""
    return skprobe.ProbeScalingCalibrator(alpha=0.01, **options)


def memory():
    return with_weight(probes=[skprobe.LinearProbes(), skprobe.MemoryProbes()])


def prior_and_top():
    return with_weight(class_prior=[0.6, 0.3, 0.1], keep_top=True)


def policy():
    return skprobe.DecisionPolicy(memory(), coverage=0.8, max_error=0.4, confidence=0.6)


def policy_by_class():
    return skprobe.DecisionPolicy(skprobe.TemperatureCalibrator(), coverage=0.7, by_class=True, set_score="adaptive")


def frozen_policy():
    X, y = examples.all_rows()
    calibrator = FrozenEstimator(with_weight().fit(X[:60], y[:60]))
    return skprobe.DecisionPolicy(calibrator, coverage=0.8).fit(X[60:], y[60:])


def comparison():
    X, y = examples.all_rows()
    return skprobe.compare(X[:60], y[:60], test=(X[60:], y[60:]))


def comparison_in_folds():
    X, y = examples.all_rows()
    return skprobe.compare(X.logits, y, methods=["temperature", "platt"])


def display(name):
    """Its figure is taken off, since matplotlib does not promise to open the pickles of its other versions."""
    X, y = examples.all_rows()
    shown = getattr(skprobe, name).from_estimator(with_weight().fit(X[:60], y[:60]), X[60:], y[60:])
    for attribute in [key for key in vars(shown) if key.endswith("_")]:
        delattr(shown, attribute)
    return shown


def network_with_dropout():
    model = small_cnn(dropout=0.2)
    model.load_state_dict(examples.network().state_dict())
    return model


def fitted_with(rows=slice(None), **options):
    inputs, labels = images(120)
    X, y = extract.extract_activations(network_with_dropout(), (inputs[rows], labels[rows]), progress=False, **options)
    return with_weight().fit(X, y)


def served(name, calibrator):
    """The makers whose names start with "served_" give a calibrator, and this puts its network before it."""
    has_dropout = name in ("served_mc_dropout", "served_some_classes")
    return skprobe.CalibratedModel(network_with_dropout() if has_dropout else examples.network(), calibrator)


def rows_in_memory():
    """A pickle of rows of the cache would name its path, which holds on one machine only."""
    return extract.extract_activations(examples.network(), images(5), max_features=40, classes=NAMES, progress=False)[0]


def extractor_pipeline(**options):
    inputs, labels = images(120)
    kept = np.isin(np.array(NAMES)[labels], options.get("keep_classes", NAMES))
    extractor = extract.Extractor(examples.network(), classes=NAMES, max_features=40, **options)
    return make_pipeline(extractor, with_weight()).fit(inputs[kept], np.array(NAMES)[labels[kept]])


DISPLAYS = ["ReliabilityDisplay", "RiskCoverageDisplay", "ProbeContributionDisplay"]
SERVED = ["uncalibrated", "temperature", "platt", "isotonic", "spline", "matrix", "vector", "kinds", "pipeline"]

IN_BOTH_RELEASES = {
    "comparison": comparison,
    "comparison_in_folds": comparison_in_folds,
    **{name: partial(display, name) for name in DISPLAYS},
    **{f"served_{name}": partial(fitted, examples.CALIBRATORS[name]) for name in SERVED},
    "served_probe": partial(fitted, with_weight),
    "served_mc_dropout": partial(fitted_with, mc_dropout=2),
}
FROM_SECOND_RELEASE = {
    **{name: partial(fitted, examples.CALIBRATORS[name]) for name in [*SERVED, "blockwise"]},
    "last_layer": lambda: fitted(skprobe.LastLayerCalibrator),
    "memory": partial(fitted, memory),
    "prior_and_top": partial(fitted, prior_and_top),
    "policy": partial(fitted, policy),
    "policy_by_class": partial(fitted, policy_by_class),
    "frozen_policy": frozen_policy,
    "drift_check": lambda: fitted(policy).check(*examples.all_rows()),
    "extractor_pipeline": extractor_pipeline,
    "extractor_of_some_classes": partial(extractor_pipeline, keep_classes=["dog", "owl"]),
    "served_last_layer": lambda: fitted(skprobe.LastLayerCalibrator),
    "served_prior_and_top": partial(fitted, prior_and_top),
    "served_policy": partial(fitted, policy),
    "served_some_classes": partial(fitted_with, images(120)[1] != 1, keep_classes=[0, 2]),
    "activations": rows_in_memory,
    "probe_logits": lambda: examples.trained_probes("linear").transform(rows_in_memory()),
    "scorer": lambda: skprobe.metrics.scorer("ece", n_bins=5),
}
MAKERS = {"0.1.0": IN_BOTH_RELEASES, "0.2.0": IN_BOTH_RELEASES | FROM_SECOND_RELEASE}


def observed(value):
    """Use the object as its owner would, and return the results as named arrays."""
    X, y = examples.all_rows()
    kind = type(value).__name__
    if kind == "CalibratedModel":
        with torch.no_grad():
            outputs = value(torch.tensor(STORED["inputs"]))
        outputs = outputs if isinstance(outputs, dict) else {"logits": outputs}
        logits = outputs.pop("logits")
        return {"probabilities": logits.softmax(dim=1).numpy()} | {key: item.numpy() for key, item in outputs.items()}
    if kind == "Comparison":
        scores = [figures["nll"] for methods in value.scores.values() for figures in methods.values()]
        return {"nll": np.array(scores), "verdict": np.array(value.verdict)}
    if kind == "DriftCheck":
        return {"json": np.array(json.dumps(value.to_dict(), default=str))}
    if kind in DISPLAYS:
        lines = value.plot().ax_.lines
        return {"drawn": np.concatenate([np.ravel(line.get_xydata()) for line in lines] or [[]])}
    if kind == "Activations":
        return {"values": value.to_numpy()}
    if kind == "ProbeLogits":
        return {"values": np.asarray(value)}
    if not hasattr(value, "predict_proba"):
        return {"score": np.array(value(fitted(skprobe.TemperatureCalibrator), X, y))}
    if kind == "Pipeline" and type(value[0]).__name__ == "Extractor":
        X = STORED["inputs"]
    results = {"probabilities": value.predict_proba(X), "predictions": value.predict(X)}
    if kind == "DecisionPolicy":
        results |= {"sets": value.predict_set(X), "familiarity": value.familiarity(X)}
        if value.max_error is not None:
            results["accepted"] = value.accept(X)
    return results
