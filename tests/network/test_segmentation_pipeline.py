"""The pipeline of a segmentation network gives maps that agree with the calibrator's rows."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from skprobe import DecisionPolicy, ProbeScalingCalibrator, TemperatureCalibrator, calibrated_pipeline
from tests.masks import Brightest, extracted, scene, scenes
from tests.positions import Patches, built

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def with_noisy_masks(n_images):
    images, masks = scenes(n_images)
    random = np.random.default_rng(0)
    return images, [np.where(random.random(mask.shape) < 0.2, (mask + 1) % 3, mask) for mask in masks]


def test_maps_equal_the_rows_where_the_logits_are_smaller_than_the_image():
    model = built(Patches)
    images, masks = with_noisy_masks(40)
    X, y = extracted((images, masks), model, positions=20)
    policy = DecisionPolicy(ProbeScalingCalibrator(), coverage=0.8).fit(X, y)
    results = calibrated_pipeline(model, policy, batch_size=3)(images[:4], probabilities=True)

    def at_rows(name):
        return np.stack([result[name] for result in results])[X.row_ids[:80], ..., *X.positions[:80].T]

    expected = policy.predict_proba(X[:80])
    assert np.ptp(expected, axis=0).max() > 0.1
    assert_allclose(at_rows("probabilities"), expected, atol=2e-3)
    assert_allclose(at_rows("confidence"), expected.max(axis=1), atol=2e-3)
    assert_array_equal(at_rows("labels"), at_rows("probabilities").argmax(axis=1))
    assert np.mean(at_rows("prediction_set") == policy.predict_set(X[:80])) > 0.98


def test_maps_are_moved_back_to_the_image(tmp_path):
    options = {"resize": 48, "image_size": 48, "mean": 0, "std": 1}
    calibrator = TemperatureCalibrator().fit(*extracted(with_noisy_masks(6), **options))
    pipeline = calibrated_pipeline(Brightest(), calibrator)
    image, mask = scene(9)
    image.save(tmp_path / "wide.png")
    expected = np.pad(mask[:, 4:28].astype(int), ((0, 0), (4, 4)), constant_values=-1)
    result = pipeline(tmp_path / "wide.png")
    assert_array_equal(result["labels"], expected)
    assert_array_equal(np.isnan(result["confidence"]), expected == -1)

    large = image.crop((0, 0, 24, 24)).resize((192, 192), Image.Resampling.NEAREST)
    first, second = pipeline([large, np.asarray(image)])
    assert np.mean(first["labels"] == mask[:, :24].repeat(8, 0).repeat(8, 1)) > 0.99
    assert_array_equal(second["labels"], expected)
    with pytest.raises(ValueError, match=r"absent\.png cannot be read"):
        pipeline([image, tmp_path / "absent.png"])


def test_raw_images_are_refused_if_nothing_says_how_the_calibrated_tensors_were_made():
    images, masks = with_noisy_masks(6)
    tensors = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 100 - 1
    pipeline = calibrated_pipeline(Brightest(), TemperatureCalibrator().fit(*extracted((tensors, masks))))
    assert_array_equal(pipeline(tensors[1])["labels"], scene(1)[1])
    with pytest.raises(ValueError, match="transform="):
        pipeline(images[0])
