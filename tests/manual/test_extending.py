"""The guide to extending skprobe, run as it is written; and subclasses that must not be served or saved wrongly."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax

from extract import extract_activations
from skprobe import (
    Activations,
    BaseCalibrator,
    BaseProbes,
    CalibratedModel,
    LinearProbes,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    load,
    load_cache,
    register,
    save,
)
from tests.commands import python, write_job
from tests.exported import run_exported
from tests.manual.pages import blocks, read, run_page
from tests.synthetic import IN_SAMPLE, images, trained_cnn

pytestmark = pytest.mark.filterwarnings(f"ignore:{IN_SAMPLE}")

PAGE = read("docs/guides/extending.md")
CODE = blocks(PAGE, "python")
MODEL, (IMAGES, LABELS) = trained_cnn(), images(400)
X, Y = extract_activations(MODEL, (IMAGES, LABELS), dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the guide's code was run."""
    folder = tmp_path_factory.mktemp("guide")
    write_job(folder, 10)
    extract_activations(MODEL, (IMAGES, LABELS), folder / "holdout.h5", dtype="float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_page(PAGE, model=MODEL)
    return folder


@pytest.mark.parametrize("name", ["top class", "centroid"])
def test_the_guides_classes_are_saved_and_served(name, folder):
    calibrator = load(folder / f"{name}.h5")
    expected = calibrator.predict_proba(X)
    assert np.abs(expected - TemperatureCalibrator().fit(X, Y).predict_proba(X)).max() > 0.01
    assert_allclose(CalibratedModel(MODEL, calibrator)(torch.tensor(IMAGES)).softmax(dim=1), expected, atol=1e-4)


# A new process knows neither class until the factory's file is run. One process runs all three commands.
COMMANDS = """
from typer.testing import CliRunner
from skprobe.cli import app

print(CliRunner().invoke(app, ["info", "centroid.h5"]).stderr)
for name in ["top class", "centroid"]:
    result = CliRunner().invoke(app, ["export", f"{name}.h5", "mynet.py:build", "-o", f"{name}.onnx"])
    assert result.exit_code == 0, result.output
"""


@pytest.mark.slow
def test_the_command_exports_them_once_the_factory_registers_them(folder):
    pytest.importorskip("onnxruntime")
    (folder / "mynet.py").write_text("\n".join([*CODE[:2], "from net import build"]))
    result = python("-c", COMMANDS, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "skprobe.register" in result.stdout
    assert "damaged" not in result.stdout
    for name in ["top class", "centroid"]:
        expected = load(folder / f"{name}.h5").predict_proba(load_cache(folder / "holdout.h5")[0])
        assert_allclose(softmax(run_exported(folder / f"{name}.onnx", IMAGES), axis=1), expected, atol=1e-4)


class OtherNumpyForm(TemperatureCalibrator):
    def calibrate(self, logits):
        return np.maximum(super().calibrate(logits), -1000)


class OtherProbabilities(TemperatureCalibrator):
    def predict_proba(self, X):
        return 0.9 * super().predict_proba(X) + 0.1 / 3


class WrongTorchForm(TemperatureCalibrator):
    def calibrate_torch(self, logits, state):
        return logits


class OtherTransform(LinearProbes):
    def transform(self, X):
        return super().transform(Activations({name: -X.block(name) for name in X.block_names}, X.logits))


@pytest.mark.parametrize(
    "calibrator",
    [OtherNumpyForm(), OtherProbabilities(), WrongTorchForm(), ProbeScalingCalibrator(probes=OtherTransform())],
    ids=repr,
)
def test_a_subclass_is_never_served_with_another_formula(calibrator):
    with pytest.raises(TypeError, match="(Other|Wrong)\\w+ cannot be served"):
        CalibratedModel(MODEL, calibrator.fit(X, Y))


class SquashedProbes(LinearProbes):
    def probe_logits(self, parameters, features):
        return 3 * super().probe_logits(parameters, features).tanh()


class OnlyRenamed(TemperatureCalibrator):
    pass


@pytest.mark.parametrize("calibrator", [OnlyRenamed(), ProbeScalingCalibrator(probes=SquashedProbes())], ids=repr)
def test_a_subclass_is_served_with_its_own_formula(calibrator):
    served = CalibratedModel(MODEL, calibrator.fit(X, Y))
    assert_allclose(served(torch.tensor(IMAGES)).softmax(dim=1), calibrator.predict_proba(X), atol=1e-5)


def test_saving_needs_a_registered_class_that_lists_its_state(tmp_path):
    class Forgetful(BaseCalibrator):
        def fit_logits(self, logits, targets, weights):
            self.scale_ = 0.5

    with pytest.raises(TypeError, match="Forgetful cannot be saved until.*register"):
        save(Forgetful().fit(X, Y), tmp_path / "c.h5")
    with pytest.raises(TypeError, match="would lose 'scale_'.*Forgetful.stored"):
        save(register(Forgetful)().fit(X, Y), tmp_path / "c.h5")
    with pytest.raises(ValueError, match="its own TemperatureCalibrator"):
        register(type("TemperatureCalibrator", (BaseCalibrator,), {}))
    with pytest.raises(TypeError, match="subclass of BaseCalibrator"):
        register(dict)


@pytest.mark.parametrize(("name", "message"), [("mean", "keeps a parameter 'mean'"), ("own", "not finite")])
def test_a_faulty_probe_is_named(name, message):
    class Faulty(BaseProbes):
        def fit_probe(self, features, targets, weights, n_classes):
            return {name: torch.full((n_classes, features.shape[1]), torch.nan)}

        def probe_logits(self, parameters, features):
            return features @ parameters[name].T

    with pytest.raises(ValueError, match=message):
        Faulty().fit_transform(X, Y)
