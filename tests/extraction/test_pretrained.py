import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from sklearn.datasets import load_sample_image

from extract import extract_activations
from skprobe import ProbeScalingCalibrator
from skprobe.messages import CalibrationWarning


def save_crops(folder, photo, box, count):
    folder.mkdir(parents=True)
    image = Image.fromarray(load_sample_image(photo))
    for number, shift in enumerate(np.random.default_rng(0).integers(-25, 25, (count, 4))):
        image.crop(tuple(box + shift)).save(folder / f"{number}.jpg")


@pytest.mark.slow
def test_a_folder_with_a_few_of_imagenets_classes(tmp_path):
    pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:  # Each HTTP client has its own kinds.
        pytest.skip(f"needs the weights of timm/resnet18.a1_in1k: {error}")
    # ImageNet has no dahlia, so that photo goes under the class that it looks most like.
    save_crops(tmp_path / "few/Sea_Anemone", "flower.jpg", (130, 40, 500, 400), 12)
    save_crops(tmp_path / "few/n09332890", "china.jpg", (380, 150, 610, 400), 12)
    save_crops(tmp_path / "other", "china.jpg", (30, 30, 400, 400), 6)
    with pytest.warns(CalibrationWarning, match="only 2 of the network's 1,000 classes"):
        X, y = extract_activations("timm:resnet18.a1_in1k", tmp_path / "few", tmp_path / "few.h5")
    assert_array_equal(y, [108] * 12 + [975] * 12)
    assert (X.class_names[108], X.class_names[975]) == ("sea anemone", "lakeside")
    assert (X.logits.argmax(axis=1) == y).mean() > 0.5

    other, _ = extract_activations("timm:resnet18.a1_in1k", tmp_path / "other")
    own = other.logits.argmax(axis=1)
    assert not set(own) & set(y)
    with pytest.warns(CalibrationWarning):  # The hold-out set lacks most of the classes.
        calibrator = ProbeScalingCalibrator().fit(X, y)
    assert calibrator.predict_proba(other).shape == (6, 1000)
    assert (calibrator.predict(other) == own).mean() > 0.8
