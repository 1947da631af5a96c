"""Transforms spelled out as steps, and the docs' recipe that follows them without torch."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from skprobe.images.decoding import decode
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.transforms import PlainTransform, ProcessorTransform, StepsTransform
from skprobe.images.translation import steps_of
from skprobe.network.loading import LoadedModel
from skprobe.provenance import Provenance
from skprobe.serving.metadata import export_metadata
from tests.manual.pages import blocks, read
from tests.photos import photo

timm = pytest.importorskip("timm")
T = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")

(RECIPE,) = blocks(read("docs/guides/checkpoint.md"), "python")
NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])


def processor(name, **options):
    return ProcessorTransform(getattr(pytest.importorskip("transformers"), f"{name}ImageProcessor")(**options))


EXACT = {
    "whole": lambda: T.Compose([T.Resize((24, 31)), T.ToTensor(), NORMALIZE]),
    "cropped": lambda: T.Compose([T.Resize(29, Image.BICUBIC), T.CenterCrop(24), T.ToTensor(), NORMALIZE]),
    "padded": lambda: T.Compose([T.CenterCrop((45, 64)), T.ToTensor()]),
    "tensor first": lambda: T.Compose([T.ToTensor(), T.Resize(26), T.CenterCrop(23), T.Normalize(0.5, 0.5)]),
    "grey": lambda: T.Compose([T.Resize((20, 20)), T.Grayscale(), T.ToTensor(), T.Normalize([0.5], [0.2])]),
    "grey thrice": lambda: T.Compose([T.Grayscale(3), T.ToTensor(), NORMALIZE]),
    "v2": lambda: v2.Compose([v2.Resize(27), v2.CenterCrop(24), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
    "preset": lambda: pytest.importorskip("torchvision.models").ResNet50_Weights.DEFAULT.transforms(),
    "timm": lambda: timm.data.create_transform(32, crop_pct=0.95, interpolation="bicubic"),
    "timm oblong": lambda: timm.data.create_transform((3, 24, 40)),
    "timm squash": lambda: timm.data.create_transform(32, crop_mode="squash"),
    "timm border": lambda: timm.data.create_transform(32, crop_mode="border"),
    "keras": lambda: PlainTransform(False, True, (20, 30), 255),
}
# These resize 8-bit tensors in torch.
NEAR = {
    "v2 tensor": lambda: v2.Compose([v2.ToImage(), v2.Resize((24, 24)), v2.ToDtype(torch.float32, scale=True)]),
    "ViT": lambda: processor("ViT", size={"height": 32, "width": 24}),
    "ConvNext": lambda: processor("ConvNext", size={"shortest_edge": 32}),
    "CLIP": lambda: processor("CLIP", size={"shortest_edge": 32}, crop_size={"height": 29, "width": 29}),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for seed, size in enumerate([(61, 40), (37, 58), (50, 50), (203, 41), (15, 22), (100, 103)]):
        photo(seed, size).save(folder / f"{seed}.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(6, (70, 41)).save(folder / "turned.jpg", exif=exif)
    photo(7, (70, 41)).convert("L").save(folder / "grey.jpg")
    photo(8, (41, 70)).convert("CMYK").save(folder / "cmyk.jpg")
    Image.merge("RGBA", [*photo(9, (41, 70)).split(), photo(0, (41, 70)).convert("L")]).save(folder / "clear.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("name", [*EXACT, *(pytest.param(name, marks=pytest.mark.slow) for name in NEAR)])
def test_the_steps_and_the_recipe_give_the_transforms_pixels(name, files):
    transform = (EXACT | NEAR)[name]()
    steps = steps_of(transform)
    metadata = export_metadata([], Provenance(images={"steps": steps}), LoadedModel(None))
    recipe = {}
    exec(RECIPE.partition("\nsession =")[0].replace("import onnxruntime", ""), recipe)
    for path in files:
        expected = transform(decode(str(path))).numpy()
        tolerance = 1e-4 if name in EXACT else 2.1 * np.ptp(expected) / 200
        assert_allclose(StepsTransform(steps)(decode(str(path))), expected, atol=tolerance)
        assert_allclose(recipe["prepared"](path, json.loads(metadata["image_steps"])), expected, atol=tolerance)


class Resize(T.Resize):
    def forward(self, image):
        return super().forward(image).rotate(90)


@pytest.mark.parametrize(
    "part", [T.Lambda(lambda image: image), T.RandomHorizontalFlip(), Resize(20), T.Resize(20, max_size=25), T.Pad(2)]
)
def test_other_parts_are_opaque(part):
    assert steps_of(T.Compose([part, T.ToTensor()])) is None


def test_steps_that_give_other_pixels_are_not_claimed():
    assert steps_of(T.Compose([T.ToTensor(), T.Resize(20, antialias=False)])) is None


def test_the_metadata_says_when_it_has_no_steps():
    origin = {"preprocessing": {"kind": "transform", "transform": "mine"}, "images": {"steps": None}}
    metadata = export_metadata([], Provenance.from_json(origin), LoadedModel(None))
    assert metadata["image_steps"] == "null"
    assert "mine, which is opaque" in metadata["preprocessing_text"]


def test_a_calibrator_without_steps_takes_those_of_the_same_preprocessing():
    record = PlainTransform().record()
    model = LoadedModel(None, preprocessor=ImagePreprocessor(PlainTransform(), record))
    steps = json.loads(export_metadata([], Provenance(preprocessing=record), model)["image_steps"])
    assert [step["step"] for step in steps] == ["decode", "divide", "channels_first"]
    assert export_metadata([], Provenance(), model)["image_steps"] == "null"
