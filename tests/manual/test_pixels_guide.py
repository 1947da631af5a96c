"""The guide to segmentation, run as it is written, but for a tiny model in place of the one that it names."""

import csv
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from tests.manual.pages import read, run_page
from tests.masks import scene, scenes, write_scenes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")]

MODEL = """
from tests.masks import Brightest

def build():
    model = Brightest()
    model.class_names = ["background", "person", "car"]
    return model
"""


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(MODEL)
    images, masks = scenes(60, size=(8, 12), cell=2)
    random = np.random.default_rng(0)
    for mask in masks:
        mask[(mask == 2) & (random.random(mask.shape) < 0.4)] = 1  # The network takes many people for cars.
        mask[0] = 255
    noise = random.integers(-20, 21, (60, 8, 12, 3))
    noise[:, -1] = 0  # Some pixels recur in other images, as those of a black border do.
    write_scenes(Path("val"), map(Image.fromarray, (np.stack(images) + noise).astype(np.uint8)), masks)
    Path("new").mkdir()
    image, colours = scene(100, size=(8, 12), cell=2)
    image.save("new/street.png")

    page = read("docs/guides/pixels.md").replace(" torchvision:deeplabv3_resnet50", " net.py:build --task pixels")
    names = run_page(page.replace("torchvision:deeplabv3_resnet50", "net.py:build"))
    assert np.array_equal(names["is_person"], colours == 1)
    assert np.array_equal(names["is_unsure"], colours == 2)
    assert np.array_equal(names["may_be_person"], colours > 0)

    with open("pixels.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == colours.size
    served = [names["maps"]["confidence"][int(row["row"]), int(row["column"])] for row in rows]
    assert_allclose(served, [float(row["confidence"]) for row in rows], atol=2e-3)
