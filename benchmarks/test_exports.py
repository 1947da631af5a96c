"""The combinations of calibrator, model and format that the test suite leaves out, and many damaged files."""

import pytest

from skprobe.calibrators.catalogue import METHODS
from tests import test_saving
from tests.network import test_export, test_export_example, test_program

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


@pytest.mark.parametrize("method", METHODS)
def test_every_calibrator_exports_to_onnx(method, tmp_path):
    test_export.test_a_calibrator_exports_to_onnx(method, tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        test_export.test_mc_dropout_and_abstention,
        test_export.test_text_of_any_length,
        test_export.test_a_vision_transformer,
    ],
)
def test_every_kind_of_model_exports_to_pt2(check, tmp_path):
    check(tmp_path, suffix=".pt2")


def test_an_lstm_exports_to_onnx(tmp_path):
    test_export_example.test_an_lstm_has_a_free_length_and_a_branch_gives_a_limit(tmp_path, suffix=".onnx")


def test_a_pt2_file_of_bert_runs_on_any_device(tmp_path):
    test_program.test_a_text_model(tmp_path, kind="bert")


@pytest.mark.parametrize("reader", ["cache", "calibrator"])
def test_many_damaged_files(reader, tmp_path):
    test_saving.test_a_damaged_file_gives_an_error_or_the_right_result(reader, tmp_path, n_trials=600)
