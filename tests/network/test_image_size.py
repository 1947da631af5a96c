"""Serving holds images to the size that was calibrated."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import skprobe
from extract import extract_activations
from skprobe.messages import CalibrationWarning
from tests.synthetic import with_provenance

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def fitted(data=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    data = data or (torch.rand(30, 3, 8, 10), np.arange(30) % 2)
    X, y = extract_activations(model, data, max_features=4, batch_size=1, progress=False)
    return model, skprobe.TemperatureCalibrator().fit(X, y)


def test_another_size_is_refused_by_a_record_of_the_release():
    model, calibrator = fitted()
    preprocessing = {"kind": "timm", "input_size": [3, 8, 10]}
    calibrator.schema_ = with_provenance(calibrator.schema_, images=None, preprocessing=preprocessing)
    served = skprobe.CalibratedModel(model, calibrator)
    assert served(torch.rand(2, 3, 8, 10)).shape == (2, 2)
    for call in (served, lambda images: served(input=images)):
        with pytest.raises(ValueError, match=r"\(2, 3, 10, 8\).*size \(3, 8, 10\)"):
            call(torch.rand(2, 3, 10, 8))
    assert skprobe.CalibratedModel(model, calibrator, allow_other_sizes=True)(torch.rand(2, 3, 5, 5)).shape == (2, 2)


def test_images_of_several_sizes_are_still_served():
    rows = [(torch.rand(3, 8 + row % 3, 8), row % 2) for row in range(30)]
    served = skprobe.CalibratedModel(*fitted(torch.utils.data.Subset(rows, range(30))))
    with warnings.catch_warnings(action="error"):
        served(torch.rand(1, 3, 8, 8))
    with pytest.warns(CalibrationWarning, match="first that were calibrated"):
        assert served(torch.rand(1, 3, 9, 8)).shape == (1, 2)


def test_one_image_with_no_axis_of_rows_is_told_from_another_size():
    with pytest.raises(ValueError, match=r"no axis of rows.*unsqueeze"):
        skprobe.CalibratedModel(*fitted())(torch.rand(3, 8, 10))
