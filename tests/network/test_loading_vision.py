"""timm and torchvision."""

import pickle
from urllib.error import URLError

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from skprobe.network.loading import load_model

timm, models = pytest.importorskip("timm"), pytest.importorskip("torchvision").models

IMAGE = Image.radial_gradient("L").convert("RGB")


def test_a_published_timm_model():
    try:
        loaded = load_model("timm:resnet18.a1_in1k")
    except OSError as error:
        pytest.skip(f"needs a download: {error}")
    assert not loaded.module.training
    config = timm.data.resolve_model_data_config(loaded.module)
    assert loaded.preprocessor.record["crop_pct"] == config["crop_pct"]
    in_a_worker = pickle.loads(pickle.dumps(loaded.preprocessor))
    assert_close(in_a_worker.transform(IMAGE), timm.data.create_transform(**config)(IMAGE))
    assert loaded.class_names[:2] == ["tench", "goldfish"]
    assert loaded.module.bn1.running_mean.any()


def test_imagenet_names_are_distinct_and_alike_in_both_libraries(tmp_path):
    torch.save(models.squeezenet1_1().state_dict(), tmp_path / "w.pt")
    first, second = (
        load_model(timm.create_model("test_resnet")),
        load_model("torchvision:squeezenet1_1", tmp_path / "w.pt"),
    )
    assert first.class_names == second.class_names
    assert len({name.casefold() for name in first.class_names}) == 1000
    assert first.class_names[134] == "crane (n02012849)"
    assert {"n01440764", "Tinca tinca"} <= set(first.class_aliases[0]) & set(second.class_aliases[0])
    assert "crane bird" in second.class_aliases[134]


def test_a_timm_object_with_another_head_has_no_names():
    assert load_model(timm.create_model("test_resnet", num_classes=5)).class_names is None


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        ("timm:test_resnet", lambda: timm.create_model("test_resnet", num_classes=5)),
        ("torchvision:squeezenet1_1", lambda: models.squeezenet1_1(num_classes=5)),
        ("torchvision:mnasnet0_5.IMAGENET1K_V1", lambda: models.mnasnet0_5(num_classes=5)),
        (
            "torchvision:googlenet.IMAGENET1K_V1",
            lambda: models.googlenet(num_classes=5, transform_input=True, aux_logits=False, init_weights=False),
        ),
    ],
)
def test_a_fine_tuned_head_loses_the_pretrained_names(tmp_path, spec, build):
    model, x = build().eval(), torch.randn(1, 3, 64, 64)
    torch.save(torch.nn.DataParallel(model).cpu().state_dict(), tmp_path / "w.pt")
    loaded = load_model(spec, tmp_path / "w.pt")
    assert (loaded.class_names, loaded.class_aliases) == (None, None)
    assert torch.equal(loaded.module(x), model(x))
    assert pickle.loads(pickle.dumps(loaded.preprocessor)).transform(IMAGE).shape[0] == 3


def test_a_timm_folder(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2)
    config = {"label_names": ["dog", "cat"]}
    timm.models._hub.save_for_hf(model, tmp_path, model_config=config, safe_serialization=True)
    loaded = load_model(tmp_path)
    assert loaded.class_names == ["dog", "cat"]
    assert_close(loaded.module.state_dict(), model.state_dict())


@pytest.mark.parametrize("spec", ["timm:resnet81", "torchvision:resnet81"])
def test_a_misspelt_name_shows_near_ones(spec):
    with pytest.raises(ValueError, match="'resnet18'"):
        load_model(spec)


def test_a_failed_download_names_the_way_round(monkeypatch):
    def fail(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setattr(models._api, "load_state_dict_from_url", fail)
    with pytest.raises(OSError, match="no route.*squeezenet1_1.*weights="):
        load_model("torchvision:squeezenet1_1")
