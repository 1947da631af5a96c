"""Whatever public object a release dumped with joblib opens, and does what it did. record.py made the files."""

from pathlib import Path

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import skprobe
from tests.released import examples, objects

# The records hold predictions for the few rows that were fitted on, which skprobe warns about.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

FOLDER = Path(__file__).parent
RECORDED = [(version, name) for version, makers in objects.MAKERS.items() for name in makers]


def loaded(version, name):
    return joblib.load(FOLDER / version / "objects" / f"{name}.joblib")


def assert_as_recorded(value, version, name):
    found = objects.observed(value)
    plt.close("all")
    with np.load(FOLDER / version / "objects" / "expected.npz") as arrays:
        expected = {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{name}/")}
    assert expected
    for key, array in expected.items():
        if array.dtype.kind == "f":
            assert_allclose(found[key], array, atol=0.025 if key == "familiarity" else 1e-3, err_msg=key)
        elif key in ("sets", "accepted"):
            # A threshold is the score of one of these rows, which another processor may round to its other side.
            assert np.count_nonzero(found[key] != array) <= 1, key
        else:
            assert_array_equal(found[key], array, err_msg=key)


@pytest.mark.parametrize(("version", "name"), RECORDED)
def test_an_object_does_what_it_did_and_can_be_dumped_again(version, name, tmp_path):
    value = loaded(version, name)
    joblib.dump(value, tmp_path / "again.joblib")
    assert repr(value)
    assert_as_recorded(value, version, name)
    assert_as_recorded(joblib.load(tmp_path / "again.joblib"), version, name)


@pytest.mark.parametrize(("version", "name"), [case for case in RECORDED if case[1].startswith("served_")])
def test_a_state_dict_loads_into_a_model_that_is_built_today(version, name):
    calibrator, state_dict = loaded(version, f"{name}.state_dict")
    served = objects.served(name, calibrator)
    served.load_state_dict(state_dict)
    assert_as_recorded(served, version, name)


@pytest.mark.parametrize(("version", "name"), [case for case in RECORDED if case[1] == "comparison"])
def test_a_comparison_writes_its_report(version, name, tmp_path):
    result = loaded(version, name)
    result.save_report(tmp_path / "report.html")
    assert "temperature" in (tmp_path / "report.html").read_text()
    assert "temperature" in result._repr_html_()
    assert result.to_dict()["verdict"] == result.verdict


@pytest.mark.parametrize(
    ("name", "recommended"), [("comparison", "temperature"), ("comparison_in_folds", "temperature")]
)
def test_a_comparison_of_the_first_release_recommends_what_it_advised(name, recommended):
    result = loaded("0.1.0", name)
    assert result.recommended == recommended
    assert result.notes == []
    assert result.advice in repr(result).replace("\n", " ")


def test_a_state_dict_of_the_first_release_replaces_the_arrays_of_a_baseline():
    X, y = examples.all_rows()
    served = objects.served("served_platt", skprobe.PlattCalibrator().fit(X[:30], y[:30]))
    _, state_dict = loaded("0.1.0", "served_platt.state_dict")
    # The served model is nested in another module, so the keys have a prefix.
    torch.nn.Sequential(served).load_state_dict({f"0.{key}": value for key, value in state_dict.items()})
    assert_as_recorded(served, "0.1.0", "served_platt")


@pytest.mark.parametrize(
    ("built_as", "saved_as", "error", "cause"),
    [
        ("kinds", "probe", ValueError, "written by skprobe 0.1.*Build the CalibratedModel from the calibrator"),
        ("probe", "temperature", RuntimeError, "Missing key"),
        ("platt", "temperature", RuntimeError, "Missing key"),
        ("temperature", "isotonic", RuntimeError, "Unexpected key"),
    ],
)
def test_a_state_dict_of_the_first_release_is_refused_for_another_calibrator(built_as, saved_as, error, cause):
    served = loaded("0.1.0", f"served_{built_as}")
    _, state_dict = loaded("0.1.0", f"served_{saved_as}.state_dict")
    with pytest.raises(error, match=cause):
        served.load_state_dict(state_dict)


@pytest.mark.parametrize("name", ["served_probe", "served_kinds"])
def test_a_served_model_of_the_first_release_fades_unfamiliar_rows_as_its_calibrator_does(name):
    calibrator, _ = loaded("0.1.0", f"{name}.state_dict")
    inputs = torch.cat([torch.tensor(objects.STORED["inputs"]) * scale for scale in (1.5, 3, -4)])
    expected = objects.served(name, calibrator)(inputs).softmax(dim=1)
    assert_allclose(loaded("0.1.0", name)(inputs).softmax(dim=1), expected, atol=1e-4)
    calibrator.fade_ = None
    assert not torch.allclose(objects.served(name, calibrator)(inputs).softmax(dim=1), expected, atol=0.01)
