import ast
import json
import re
import shlex
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from typer.testing import CliRunner

from extract import extract_activations
from extract.cli import app as extract_app
from skprobe import CalibratedModel, ProbeScalingCalibrator, TemperatureCalibrator, load, load_cache
from skprobe.cli import app
from skprobe.messages import CalibrationWarning
from tests.commands import FACTORY
from tests.exported import run_exported

KEPT = [2, 5, 9]
NAMES = list("abcdefghijkl")
RANDOM = np.random.default_rng(0)
INDICES = np.sort(RANDOM.integers(3, size=200))  # Sorted, so that the first batch does not show every class.
LABELS = np.array(KEPT)[INDICES]
INPUTS = (RANDOM.normal(size=(200, 12)) + 2 * np.eye(12)[LABELS]).astype(np.float32)


def network(*ending):
    model = nn.Sequential(nn.Sequential(nn.Linear(12, 12), nn.ReLU()), nn.Dropout(0.1), nn.Linear(12, 12), *ending)
    for layer in (model[0][0], model[2]):
        nn.init.eye_(layer.weight)
        nn.init.ones_(layer.bias)
    return model.eval()


def extracted(data=(INPUTS, LABELS), model=None, **options):
    return extract_activations(model or network(), data, **{"device": "cpu", "progress": False, **options})


def every_column(**options):
    return extracted((INPUTS, None), **options)[0]


def dataset():
    return TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    torch.save(network(), tmp_path / "net.pt")
    (tmp_path / "net.py").write_text(FACTORY)
    np.savez(tmp_path / "data.npz", X=INPUTS, y=LABELS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(program, command):
    result = CliRunner().invoke(program, shlex.split(command))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    "data",
    [(INPUTS, LABELS), dataset(), DataLoader(dataset(), 16, shuffle=True), Stream(list(dataset()))],
    ids=["arrays", "dataset", "loader", "stream"],
)
def test_present_keeps_the_columns_of_the_data(data, tmp_path):
    for _ in range(2):  # The second run verifies the first.
        X, y = extracted(data, keep_classes="present", out=tmp_path / "kept.h5")
    assert X.class_names == KEPT
    assert_array_equal(y, INDICES)
    assert_allclose(X.logits, every_column().logits[:, KEPT], atol=1e-6)


def test_a_list_is_matched_as_labels_are(tmp_path):
    (tmp_path / "kept.txt").write_text("J\nc\n\n5\n")
    for wanted in (["j", 2, "F"], np.array([9, 5, 2]), "j, c,5", tmp_path / "kept.txt"):
        X, y = extracted(keep_classes=wanted, classes=NAMES)
        assert X.class_names == ["c", "f", "j"]
        assert_array_equal(y, INDICES)


@pytest.mark.parametrize(
    ("data", "wanted", "cause"),
    [
        ((INPUTS, None), "present", "without labels. List the classes"),
        (TensorDataset(torch.tensor(INPUTS)), "present", "without labels. List the classes"),
        ((INPUTS, 0 * LABELS), "present", "only one class"),
        (Stream(iter(list(dataset()))), "present", "only once. List the classes"),
        ((INPUTS, LABELS), [2, 5], "not kept: 9. Add"),
        (dataset(), [2, 5], "not kept: 9. Add"),
        ((INPUTS, LABELS), [2, 12, -1], "none of the 12 classes: 12, -1"),
        ((INPUTS, LABELS), "2,5,9,2.0", "more than once: '2', '2.0'"),
        ((INPUTS, LABELS), [2], "at least two"),
        ((INPUTS, LABELS), [], "at least two"),
        ((INPUTS, LABELS), "2", "at least two"),
    ],
)
def test_a_bad_choice_is_refused(data, wanted, cause):
    with pytest.raises(ValueError, match=cause):
        extracted(data, keep_classes=wanted)


@pytest.mark.parametrize("kind", [TemperatureCalibrator, ProbeScalingCalibrator])
@pytest.mark.parametrize(("ending", "passes"), [((), None), ((), 3), ((nn.Softmax(dim=1),), None)])
def test_serving_gives_the_kept_columns(kind, ending, passes):
    model = network(*ending)
    X, y = extracted(model=model, keep_classes="present", mc_dropout=passes, dtype="float32")
    assert_array_equal(X.logits, every_column(model=model, mc_dropout=passes).logits[:, KEPT])
    calibrator = kind().fit(X, y)
    served = CalibratedModel(model, calibrator)
    assert served.class_names == KEPT
    inputs = INPUTS[:20] + 0.1  # The calibrator warns of rows that it was fitted on.
    new, _ = extracted((inputs, None), model=model, like=calibrator, dtype="float32")
    assert_allclose(served(torch.tensor(inputs)).softmax(dim=1).detach(), calibrator.predict_proba(new), atol=1e-4)


def test_a_head_of_another_width_is_not_served():
    calibrator = TemperatureCalibrator().fit(*extracted(keep_classes="present"))
    served = CalibratedModel(network(nn.Linear(12, 20)), calibrator, allow_other_weights=True)
    with pytest.raises(ValueError, match="20 logits, but the classes were kept from 12"):
        served(torch.tensor(INPUTS))


@pytest.mark.parametrize("classes", [None, NAMES, list(range(1, 13))])
@pytest.mark.parametrize("other", [None, [1, 5, 9], [2, 5]])
def test_other_columns_are_refused_with_what_to_pass(classes, other):
    labels = LABELS if classes is None else np.array(classes)[LABELS]
    X, y = extracted((INPUTS, labels), keep_classes="present", classes=classes)
    calibrator = TemperatureCalibrator().fit(X, y)
    with pytest.raises(ValueError, match="Extract X again with keep_classes=") as caught:
        calibrator.predict(every_column(keep_classes=other, classes=classes))
    advised = ast.literal_eval(re.search(r"keep_classes=(\[.*\])", str(caught.value))[1])
    assert_array_equal(calibrator.predict(every_column(keep_classes=advised, classes=classes)), calibrator.predict(X))


def test_all_columns_and_kept_ones_do_not_mix():
    X, y = extracted(keep_classes="present", classes=NAMES)
    with pytest.warns(CalibrationWarning):  # The rows lack most of the network's classes.
        of_all_columns = TemperatureCalibrator().fit(every_column(), LABELS)
    with pytest.raises(ValueError, match="again without keep_classes="):
        of_all_columns.predict(X)
    calibrator = TemperatureCalibrator().fit(X, y)
    with pytest.raises(ValueError, match=re.escape("logits[:, [2, 5, 9]]")):
        calibrator.predict(every_column().logits)
    assert_array_equal(calibrator.predict(every_column(keep_classes=KEPT)), calibrator.predict(X))


def test_keeping_every_column_is_not_choosing():
    assert every_column(keep_classes=range(12)).schema == every_column().schema
    assert "keep_classes" not in every_column().schema.origin


def test_few_of_the_classes_get_one_warning():
    with pytest.warns(CalibrationWarning, match="only 3 of the network's 12 classes.*keep_classes='present'") as caught:
        extracted()
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        extracted(keep_classes=range(12))
        extracted((np.eye(12, dtype=np.float32)[:4], np.arange(4)))  # Too few rows to tell.


def test_an_interrupted_run_resumes(tmp_path, capsys):
    def stop(module, inputs):
        if torch.equal(inputs[0][0], torch.tensor(INPUTS[128])):
            raise KeyboardInterrupt

    failing = network()
    failing.register_forward_pre_hook(stop)
    with pytest.raises(KeyboardInterrupt):
        extracted(dataset(), failing, keep_classes="present", out=tmp_path / "kept.h5")
    X, y = extracted(dataset(), keep_classes="present", out=tmp_path / "kept.h5", progress=True)
    assert "Resuming after 128 rows" in capsys.readouterr().err
    assert_array_equal(X.logits, every_column().logits[:, KEPT])
    assert_array_equal(y, INDICES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kept.onnx", "kept.pt2"])
def test_the_commands_show_the_original_numbers(folder, name):
    onnx = pytest.importorskip("onnx")
    run(extract_app, "net.py:build data.npz --keep-classes present -o kept.h5")
    run(app, "fit kept.h5 --method temperature -o calibrator.h5")
    described = run(app, "info calibrator.h5")
    assert re.search(r"classes +3 of the network.s 12: 2, 5, 9", described)
    assert re.search(r"kept classes +2,5,9", described)
    run(app, "predict calibrator.h5 kept.h5 -o found.npz")
    assert np.unique(np.load("found.npz")["predicted"]).tolist() == KEPT

    run(app, f"export calibrator.h5 net.py:build -o {name}")
    found = torch.tensor(run_exported(folder / name, INPUTS)).softmax(dim=1)
    assert_allclose(found, load("calibrator.h5").predict_proba(load_cache("kept.h5")[0]), atol=2e-3)
    metadata = {"class_names": ""}
    if name.endswith(".onnx"):
        metadata = {entry.key: entry.value for entry in onnx.load(name).metadata_props}
    else:
        torch.export.load(name, extra_files=metadata)
    assert json.loads(metadata["class_names"]) == KEPT
