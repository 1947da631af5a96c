"""The commands and the code of docs/guides/checkpoint.md, as they are written, on a ResNet-18 tuned at 96 px."""

import contextlib
import json
import re

import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

import skprobe
from tests.commands import python
from tests.manual.pages import blocks, read, run_commands
from tests.photos import logits_of, photo, write_folder

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
onnxruntime = pytest.importorskip("onnxruntime")
T = torchvision.transforms

pytestmark = pytest.mark.slow

PAGE = read("docs/guides/checkpoint.md")
COMMANDS = "".join(blocks(PAGE, "sh"))
TRANSFORM = T.Compose([T.Resize((96, 96)), T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)])
SERVE = """
import pathlib, sys
print(json.dumps([classify(path) for path in sorted(pathlib.Path("photos/new").iterdir())]))
assert not {"torch", "skprobe", "scipy"} & set(sys.modules)
"""


def tuned(folder, architecture="resnet18"):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=3, zero_init_last=False)
    images, labels = next(iter(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, TRANSFORM), 12)))
    optimizer = torch.optim.SGD(model.parameters(), 0.002)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.optim.swa_utils.update_bn([images], model)
    return model.eval()


def write_new_photos(folder):
    folder.mkdir()
    photo(1, (211, 120)).save(folder / "first.jpg")
    photo(2, (97, 230)).save(folder / "tall.jpg")
    photo(3, (150, 101)).convert("L").save(folder / "grey.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(4, (180, 111)).save(folder / "turned.jpg", exif=exif)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """The folder, the tuned model, and what the page's commands said."""
    folder = tmp_path_factory.mktemp("guide")
    model = tuned(write_folder(folder / "train", 4))
    torch.save({"net": model.state_dict(), "epoch": 3}, folder / "best.pt")
    write_folder(folder / "photos" / "val", 20)
    write_new_photos(folder / "photos" / "new")
    with contextlib.chdir(folder):
        yield folder, model, run_commands(COMMANDS)


def assert_served_like_predict_proba(folder):
    result = python("-c", "".join(blocks(PAGE, "python")) + SERVE, cwd=folder)
    assert result.returncode == 0, result.stderr
    served = [list(row.values()) for row in json.loads(result.stdout.splitlines()[-1])]
    expected = skprobe.load("calibrator.h5").predict_proba(skprobe.load_cache("new.h5")[0])
    assert expected.std(axis=0).max() > 0.02  # Or any preprocessing would pass.
    assert_allclose(served, expected, atol=2e-3)


def test_the_scripts_own_logits_reach_the_cache(done):
    folder, model, said = done
    X, _ = skprobe.load_cache("holdout.h5")
    assert_allclose(X.stored(None, slice(None)), logits_of(model, TRANSFORM, folder / "photos" / "val"), atol=1e-4)
    assert blocks(PAGE, "text")[0] in said
    assert "does not record" not in said


def test_without_flags_it_warns(done):
    said = run_commands("python -m extract timm:resnet18 photos/new --weights best.pt --no-labels --dry-run")
    assert re.search("WARNING.*--image-size.*--mean and --std", said)


def test_the_recipe_agrees_with_predict_proba(done):
    assert_served_like_predict_proba(done[0])


def test_the_file_refuses_another_size(done):
    with pytest.raises(Exception, match="Got: 224 Expected: 96"):
        onnxruntime.InferenceSession("calibrated.onnx").run(None, {"input": torch.rand(1, 3, 224, 224).numpy()})


def test_the_recipe_with_a_recorded_crop_and_chosen_weights(done, tmp_path):
    folder = done[0]
    model = tuned(folder / "train", "test_resnet")  # This small ResNet of timm's is much quicker to export.
    raw = timm.create_model("test_resnet", num_classes=3).state_dict()
    args = {"img_size": 96, "mean": [0.5], "std": [0.5], "crop_pct": None}
    torch.save({"state_dict": raw, "state_dict_ema": model.state_dict(), "args": args}, tmp_path / "best.pt")
    (tmp_path / "photos").symlink_to(folder / "photos")
    commands = COMMANDS.replace("--image-size 96 --mean 0.5 --std 0.5", "--weights-key state_dict_ema")
    commands = commands.replace("timm:resnet18", "timm:test_resnet")
    with contextlib.chdir(tmp_path):
        said = run_commands(commands)
        side = int(96 / model.pretrained_cfg["crop_pct"])
        assert f"shorter side of {side} px ({model.pretrained_cfg['interpolation']}), centre cropped to 96 x 96" in said
        assert "several sets" not in said
        assert_served_like_predict_proba(tmp_path)
