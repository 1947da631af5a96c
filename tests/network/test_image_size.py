"""A served model warns about images of another size than was calibrated."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import skprobe
from extract import extract_activations
from skprobe.messages import CalibrationWarning
from tests.synthetic import with_provenance

# The network is untrained, so fitting warns that its accuracy is that of chance.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def fitted(data=None):
    """Return a network that takes images of any size, and a calibrator for it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    data = data or (torch.rand(30, 3, 8, 8), np.arange(30) % 2)
    X, y = extract_activations(model, data, max_features=4, batch_size=1, progress=False)
    return model, skprobe.TemperatureCalibrator().fit(X, y)


@pytest.mark.parametrize("is_first_release", [False, True])
def test_another_size_gives_a_warning_unless_it_is_allowed(is_first_release):
    model, calibrator = fitted()
    if is_first_release:
        preprocessing = {"kind": "timm", "input_size": [3, 8, 8]}
        calibrator.schema_ = with_provenance(calibrator.schema_, images=None, preprocessing=preprocessing)
    served = skprobe.CalibratedModel(model, calibrator)
    allowing = skprobe.CalibratedModel(model, calibrator, allow_other_sizes=True)
    larger = torch.rand(2, 3, 9, 9)
    with warnings.catch_warnings(action="error"):
        served(torch.rand(2, 3, 8, 8))
        expected = allowing(larger)
    message = r"\(2, 3, 9, 9\), but the images that were calibrated had the size \(3, 8, 8\).*allow_other_sizes=True"
    with pytest.warns(CalibrationWarning, match=message) as caught:
        assert torch.equal(served(larger), expected)
    assert caught[0].filename == __file__
    with pytest.warns(CalibrationWarning, match=message):
        served(input=larger)


def test_the_warning_says_so_if_only_the_first_size_is_known():
    rows = [(torch.rand(3, 8 + row % 3, 8), row % 2) for row in range(30)]
    served = skprobe.CalibratedModel(*fitted(torch.utils.data.Subset(rows, range(30))))
    with warnings.catch_warnings(action="error"):
        served(torch.rand(1, 3, 8, 8))
    with pytest.warns(CalibrationWarning, match="first that were calibrated"):
        assert served(torch.rand(1, 3, 9, 8)).shape == (1, 2)


def test_one_image_with_no_axis_of_rows_is_told_from_another_size():
    served = skprobe.CalibratedModel(*fitted())
    with pytest.warns(CalibrationWarning, match=r"no axis of rows.*unsqueeze"), pytest.raises(RuntimeError):
        served(torch.rand(3, 8, 8))
