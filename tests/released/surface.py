"""Describe the public surface of the skprobe that is imported, as values that JSON can hold."""

import csv
import inspect
import json
import re
from numbers import Real

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from typer.main import get_command
from typer.testing import CliRunner

import extract
import skprobe
import skprobe.metrics
from extract.cli import app as extract_app
from skprobe.cli import app as skprobe_app
from tests.released import examples, objects
from tests.released.examples import VERSION1

MODULES = [skprobe, skprobe.metrics, extract]
CACHE = VERSION1 / "cache.h5"
VERSION2 = VERSION1.with_name("version2")
FACTORY = "from tests.released.examples import network\n"

ESTIMATOR = "classes_ n_features_in_"
ATTRIBUTES = {
    "Activations": "block_names block_sizes class_names groups logits ndim row_ids shape",
    "Blockwise": "transformers_",
    "CalibratedModel": "class_names",
    "Comparison": "advice notes recommended scores verdict verdicts",
    "DecisionPolicy": "accept_thresholds_ accepted_share_ calibrator_ classes_ guarantees_ mean_set_size_ "
    "n_threshold_rows_ set_thresholds_",
    "DriftCheck": "advice cause class_prior classes drifted expected_accuracy measured n_independent n_rows p_values",
    "IsotonicCalibrator": ESTIMATOR,
    "LastLayerCalibrator": f"{ESTIMATOR} weights_",
    "LinearProbes": f"{ESTIMATOR} probes_ seen_",
    "MLPProbes": f"{ESTIMATOR} seen_",
    "MatrixScalingCalibrator": f"{ESTIMATOR} coef_ floor_ intercept_ inverse_temperature_",
    "MemoryProbes": f"{ESTIMATOR} seen_",
    "NeighborProbes": f"{ESTIMATOR} seen_",
    "PlattCalibrator": f"{ESTIMATOR} coef_ intercept_",
    "ProbeContributionDisplay": "accuracies accuracy_ax_ ax_ bars_ contributions depths figure_ lines_ names",
    "ProbeScalingCalibrator": f"{ESTIMATOR} alpha_ bias_ log_prior_ probe_names_ probes_ weights_",
    "ReliabilityDisplay": "accuracy ax_ bands_ confidence count_ax_ counts edges figure_ line_ name",
    "RiskCoverageDisplay": "ax_ coverage figure_ line_ name risk",
    "SplineCalibrator": f"{ESTIMATOR} curves_ floor_ inverse_temperature_",
    "TemperatureCalibrator": f"{ESTIMATOR} temperature_ weights_",
    "Uncalibrated": ESTIMATOR,
}


def outline(value):
    """A value's keys and types, without its figures."""
    if isinstance(value, dict):
        return {str(key): outline(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return f"{value.ndim}-D array"
    if isinstance(value, Real) and not isinstance(value, bool):
        return "number"
    if type(value) is list and value:
        return {"list of": outline(value[0])}
    return type(value).__name__


def names():
    """Each module's exports, and the methods that its estimators inherit from scikit-learn."""
    found = {module.__name__: dict.fromkeys(module.__all__, "exported") for module in MODULES}
    for name, value in _exports().items():
        if inspect.isclass(value) and issubclass(value, BaseEstimator):
            found[name] = dict.fromkeys(_public_methods(value), "method")
    return found


def signatures():
    """Of each function, class and method. A method that a library supplies is the library's to change."""
    found = {}
    for name, value in (_exports() | {"Comparison": type(_baseline_comparison())}).items():
        if callable(value) and name != "Comparison":
            found[name] = signature(value)
        if inspect.isclass(value):
            methods = _public_methods(value).items()
            found |= {f"{name}.{key}": signature(method) for key, method in methods if _is_own(method)}
    return found


def signature(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = [p.name for p in named if p.kind != p.KEYWORD_ONLY]
    return {
        "positions": {str(place): name for place, name in enumerate(positional)},
        "keywords": {p.name: "accepted" for p in named if p.kind != p.POSITIONAL_ONLY},
        "defaults": {p.name: repr(p.default) for p in named if p.default is not p.empty},
        "variadic": {p.kind.description: "accepted" for p in parameters if p not in named},
        "required": [p.name for p in named if p.default is p.empty],
    }


def flags():
    main = get_command(skprobe_app)
    commands = {f"skprobe {name}": command for name, command in main.commands.items()}
    commands |= {"skprobe": main, "python -m extract": get_command(extract_app)}
    return {name: _usage(command) for name, command in commands.items()}


def attributes():
    """The documented attributes, read from fitted objects."""
    found = {}
    for value in _fitted_objects():
        name = type(value).__name__
        found[name] = {key: outline(getattr(value, key)) for key in ATTRIBUTES[name].split() if hasattr(value, key)}
    for arrays in found["LinearProbes"].get("probes_", {}).values():
        arrays.pop("novelty", None)  # Not documented.
    return found


def comparisons():
    X, y = examples.all_rows()
    with_training = skprobe.compare(X[40:70], y[40:70], train=(X[:40], y[:40]), test={"new": (X[70:], y[70:])})
    return {
        "Comparison.to_dict, with train and test": outline(with_training.to_dict()),
        "Comparison.to_dict, with no blocks": outline(_baseline_comparison().to_dict()),
        "skprobe compare --json": outline(json.loads(_run("compare", CACHE, "--json"))),
    }


def descriptions():
    """What `skprobe info --json` gives for each stored file."""
    files = sorted(VERSION1.glob("*.h5"))
    described = {file.name: json.loads(_run("info", file, "--json")) for file in files}
    return {name: outline(facts) | _naming(facts) for name, facts in described.items()}


def predictions(folder, calibrator=VERSION1 / "probe.h5"):
    """The columns and arrays that `skprobe predict` writes."""
    for name in ("out.csv", "out.npz"):
        _run("predict", calibrator, CACHE, "-o", folder / name)
    header = next(csv.reader((folder / "out.csv").read_text("utf-8-sig").splitlines()))
    with np.load(folder / "out.npz") as arrays:
        members = {name: f"{array.dtype.kind} {array.shape}" for name, array in arrays.items()}
    return {"csv": dict.fromkeys(header, "column"), "npz": members}


def policies(folder):
    """The keys and columns that the commands give for the calibrators of format 2, a policy among them."""
    policy = VERSION2 / "policy.h5"
    found = {file.name: outline(json.loads(_run("info", file, "--json"))) for file in sorted(VERSION2.glob("*.h5"))}
    checked = CliRunner().invoke(skprobe_app, ["check", str(policy), str(CACHE), "--json"])
    found["skprobe check --json"] = outline(json.loads(checked.stdout))
    found["predictions"] = predictions(folder, policy)
    found["onnx"] = _onnx_file(folder, policy)
    return found


def _onnx_file(folder, calibrator):
    import onnxruntime

    session = onnxruntime.InferenceSession(_exported(folder / f"{calibrator.stem}.onnx", calibrator))
    return {
        "metadata": {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()},
        "outputs": {str(place): f"{entry.name} {entry.type}" for place, entry in enumerate(session.get_outputs())},
    }


def pt2_metadata(folder):
    extras = {"class_names": "", "preprocessing": ""}
    torch.export.load(_exported(folder / "out.pt2"), extra_files=extras)
    return {key: json.loads(text) for key, text in extras.items() if text}


def onnx_metadata(folder):
    import onnxruntime

    session = onnxruntime.InferenceSession(_exported(folder / "out.onnx"))
    stored = session.get_modelmeta().custom_metadata_map
    return {
        "metadata": {key: json.loads(stored[key]) for key in ("class_names", "preprocessing") if key in stored},
        "inputs": [entry.name for entry in session.get_inputs()],
        "first output": session.get_outputs()[0].name,
    }


def _exports():
    return {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def _public_methods(cls):
    return {name: method for name, method in inspect.getmembers(cls, callable) if not name.startswith("_")}


def _is_own(method):
    return bool(re.match(r"(skprobe|extract)\b", getattr(method, "__module__", None) or ""))


def _usage(command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    required = [f"argument {place}" for place, argument in enumerate(arguments) if argument.required]
    return {
        "positions": {str(place): argument.name for place, argument in enumerate(arguments)},
        "flags": {flag: _option(option) for option in options for flag in option.opts + option.secondary_opts},
        "required": required + [max(option.opts, key=len) for option in options if option.required],
    }


def _option(option):
    takes = "no value" if option.is_flag else "a value"
    found = {"takes": takes, "default": repr(option.default)}
    if option.multiple:
        found["repeats"] = True
    return found | {f"spelled {flag}": True for flag in option.opts}


def _fitted_objects():
    X, y = examples.all_rows()
    baselines = [make().fit(X, y) for name, make in examples.BASELINES.items() if name != "vector"]
    calibrator = skprobe.ProbeScalingCalibrator().fit(X[:60], y[:60])
    policy = objects.policy().fit(X, y)
    displays = [skprobe.ProbeContributionDisplay, skprobe.ReliabilityDisplay, skprobe.RiskCoverageDisplay]
    return [
        X,
        calibrator,
        policy,
        policy.check(X, y),
        skprobe.LastLayerCalibrator().fit(X, y),
        skprobe.MemoryProbes().fit(X, y),
        *baselines,
        *map(examples.trained_probes, examples.PROBES),
        *(display.from_estimator(calibrator, X[60:], y[60:]) for display in displays),
        skprobe.Blockwise(PCA(2)).fit(X),
        skprobe.CalibratedModel(examples.network(), calibrator),
        skprobe.compare(X[:60], y[:60], test=(X[60:], y[60:])),
    ]


def _baseline_comparison():
    X, y = examples.all_rows()
    return skprobe.compare(X.logits, y, methods=["temperature"])


def _naming(facts):
    """The values that a program would branch on."""
    return {key: facts[key] for key in ("kind", "method") if key in facts}


def _exported(path, calibrator=VERSION1 / "probe.h5"):
    factory = path.with_name("net.py")
    factory.write_text(FACTORY)
    _run("export", calibrator, f"{factory}:network", "-o", path)
    return path


def _run(*arguments):
    result = CliRunner().invoke(skprobe_app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout
