"""Each release's names, parameters, attributes, flags and keys. More may be added; none may go or change."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from sklearn.base import clone

import skprobe
from tests.released import examples, surface

# The records hold predictions for the few rows that were fitted on, which skprobe warns about.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

RELEASES = {path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/surface.json")}
# The guarantees hold with either value, and docs/upgrading.md says how to get the earlier split.
CHANGED_ON_PURPOSE = {
    "signatures": [f"0.2.0/skprobe.DecisionPolicy/defaults/threshold_share was '0.5', and is {repr('auto')!r}"]
}


def breaks(released, today, place=""):
    """Each way in which `today` fails a program written for `released`."""
    if not (isinstance(released, dict) and isinstance(today, dict)):
        return [] if released == today else [f"{place} was {released!r}, and is {today!r}"]
    found = []
    for key, value in released.items():
        if key not in today:
            found.append(f"{place}/{key} is gone")
        elif key == "required":
            found += [f"{place} now requires {name}" for name in today[key] if name not in value]
        else:
            found += breaks(value, today[key], f"{place}/{key}")
    return found


def breaks_in(part, today):
    """The same, for one part of the record of every release that has that part."""
    recorded = {version: record[part] for version, record in RELEASES.items() if part in record}
    assert recorded
    return [found for version, released in recorded.items() for found in breaks(released, today, version)]


@pytest.mark.parametrize("part", ["names", "signatures", "flags", "descriptions"])
def test_declarations_are_kept(part):
    assert breaks_in(part, getattr(surface, part)()) == CHANGED_ON_PURPOSE.get(part, [])


@pytest.mark.slow
def test_documented_attributes_are_kept():
    found = surface.attributes()
    plt.close("all")
    assert breaks_in("attributes", found) == []


def test_fade_is_a_dict_or_none():
    calibrator = skprobe.ProbeScalingCalibrator(alpha=0.01).fit(*examples.all_rows())
    assert isinstance(calibrator.fade_, dict)
    assert clone(calibrator).set_params(fade=False).fit(*examples.all_rows()).fade_ is None


@pytest.mark.slow
def test_the_keys_of_a_comparison_are_kept():
    assert breaks_in("comparisons", surface.comparisons()) == []


def test_the_columns_of_predictions_are_kept(tmp_path):
    assert breaks_in("predictions", surface.predictions(tmp_path)) == []


@pytest.mark.slow
def test_pt2_metadata_is_kept(tmp_path):
    assert breaks_in("pt2_metadata", surface.pt2_metadata(tmp_path)) == []


@pytest.mark.slow
def test_onnx_metadata_is_kept(tmp_path):
    pytest.importorskip("onnxruntime")
    assert breaks_in("onnx_metadata", surface.onnx_metadata(tmp_path)) == []


@pytest.mark.slow
def test_what_the_commands_give_for_policies_is_kept(tmp_path):
    pytest.importorskip("onnxruntime")
    assert breaks_in("policies", surface.policies(tmp_path)) == []


def test_the_warning_keeps_its_import():
    from skprobe.messages import CalibrationWarning

    X, y = examples.all_rows()
    with pytest.warns(CalibrationWarning):
        skprobe.ProbeScalingCalibrator().fit(X.block("0"), y)


@pytest.mark.parametrize(
    ("changed", "allowed"),
    [
        pytest.param(lambda a, b=1, d=0, *, c=2, e=0: None, True, id="additions"),
        pytest.param(lambda a=0, b=1, c=2: None, True, id="loosened"),
        pytest.param(lambda a, b=1: None, False, id="removed"),
        pytest.param(lambda x, b=1, *, c=2: None, False, id="renamed"),
        pytest.param(lambda a, b=3, *, c=2: None, False, id="other default"),
        pytest.param(lambda a, d=0, b=1, *, c=2: None, False, id="moved"),
        pytest.param(lambda a, *, b=1, c=2: None, False, id="keyword only"),
        pytest.param(lambda a, /, b=1, *, c=2: None, False, id="positional only"),
        pytest.param(lambda a, b=1, *, c=2, d: None, False, id="newly required"),
    ],
)
def test_only_changes_that_break_a_call_are_reported(changed, allowed):
    released = surface.signature(lambda a, b=1, *, c=2: None)
    assert (breaks(released, surface.signature(changed)) == []) == allowed
