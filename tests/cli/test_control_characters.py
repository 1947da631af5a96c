"""No name of the user's can steer a terminal."""

import re
from collections import OrderedDict

import pytest
from torch import nn
from typer.testing import CliRunner

from extract import extract_activations
from extract.cli import app as extract_app
from skprobe import compare
from skprobe.cli import app
from skprobe.messages import CalibrationWarning, escaped, warn
from tests.commands import write_job
from tests.synthetic import images, trained_cnn

NAME = "a\x1b[2J\x07\x9b\u202eb"
SHOWN = r"a\x1b[2J\x07\x9b\u202eb"
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def test_only_control_characters_change():
    assert escaped("кот 猫 👩‍🔬 C:\\new\r\n\udc9b") == "кот 猫 👩‍🔬 C:\\new\\r\\n\\udc9b"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    write_job(folder, 100)
    model = nn.Sequential(OrderedDict((f"{NAME}{place}", layer) for place, layer in enumerate(trained_cnn())))
    for seed, name in enumerate([NAME, "test"]):
        extract_activations(model, images(100, seed), folder / f"{name}.h5", classes=[NAME, "b", "c"], progress=False)
    assert CliRunner().invoke(app, ["fit", f"{folder}/{NAME}.h5", "-o", f"{folder}/calibrator.h5"]).exit_code == 0
    return folder


@pytest.mark.parametrize(
    ("command", "arguments", "status"),
    [
        (app, ["info", f"{NAME}.h5"], 0),
        (app, ["info", "calibrator.h5"], 0),
        (app, ["info", f"{NAME}-absent.h5"], 1),
        (app, ["info", "test.h5", f"{NAME}.h5"], 2),
        (app, ["fit", "test.h5", "-o", f"{NAME}-fit.h5"], 0),
        (app, ["predict", "calibrator.h5", "test.h5", "-o", f"{NAME}.csv"], 0),
        (app, ["compare", f"{NAME}.h5", "--methods", "temperature", "--test", f"{NAME}=test.h5"], 0),
        (extract_app, ["net.py:build", "data.npz", "-o", f"{NAME}-new.h5"], 0),
        (extract_app, ["net.py:build", "data.npz", NAME], 2),
    ],
)
def test_commands(command, arguments, status, folder, monkeypatch):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(command, arguments, color=True)
    assert result.exit_code == status
    assert SHOWN in result.output
    assert not CONTROLS.search(result.output)


def test_a_line_break_in_a_name_starts_no_line(holdout, unseen):
    text = repr(compare(*holdout, test={f"{NAME}\nVerdict": unseen}))
    assert f"{SHOWN}\\nVerdict (" in text
    assert not CONTROLS.search(text)


def test_warnings():
    with pytest.warns(CalibrationWarning, match=re.escape(SHOWN)):
        warn(f"{NAME} was left out.")
