"""Images get what the flags say, else what the checkpoint records, else a default that is announced."""

import argparse
import pickle
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from torch.utils.data import DataLoader, Subset
from typer.testing import CliRunner

import skprobe
from extract import Extractor, extract_activations
from extract.cli import app
from skprobe.images.options import ImageOptions
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from tests.network.test_checkpoints import network
from tests.photos import logits_of, write_folder
from tests.synthetic import with_provenance

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
T = torchvision.transforms

pytestmark = pytest.mark.filterwarnings(
    "error::skprobe.messages.CalibrationWarning", "ignore:THE NETWORK IS NEAR CHANCE"
)

FINISH = [T.ToTensor(), T.Normalize(0.5, 0.25)]
WHOLE = T.Compose([T.Resize((32, 32)), *FINISH])
CROPPED = T.Compose([T.Resize(37), T.CenterCrop(32), *FINISH])
FLAGS = {"image_size": 32, "mean": 0.5, "std": 0.25}
TIMM = "timm:test_resnet"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()


@pytest.fixture
def run(folder, model, tmp_path):
    """Extract with a checkpoint that holds these settings."""

    def run(settings=None, data=folder, spec=TIMM, state=None, **options):
        torch.save({"state_dict": state or model.state_dict(), **(settings or {})}, tmp_path / "w.pt")
        return extract_activations(spec, data, weights=tmp_path / "w.pt", progress=False, workers=0, **options)[0]

    return run


@contextmanager
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def assert_logits(X, model, transform, folder):
    assert_allclose(X.stored(None, slice(None)), logits_of(model, transform, folder), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "options", "transform"),
    [
        ({}, FLAGS, WHOLE),
        ({}, FLAGS | {"resize": 37}, CROPPED),
        ({}, FLAGS | {"image_size": "32x40", "std": "0.25,0.25,0.25"}, T.Compose([T.Resize((32, 40)), *FINISH])),
        ({}, {"transform": CROPPED}, CROPPED),
        ({}, {"transform": lambda image: CROPPED(image)}, CROPPED),
        ({"img_size": 32, "mean": [0.5] * 3, "std": [0.25] * 3}, {}, WHOLE),
        ({"hyper_parameters": {"image_size": 32}}, {"mean": 0.5, "std": 0.25}, WHOLE),
        ({"args": {"val_resize_size": 37, "val_crop_size": 32, "mean": 0.5, "std": 0.25}}, {}, CROPPED),
    ],
)
def test_the_scripts_own_logits(run, model, folder, settings, options, transform):
    assert_logits(run(settings, **options), model, transform, folder)


def test_what_nothing_says_is_warned_of(run, model, folder):
    with pytest.warns(CalibrationWarning, match="size or the normalisation.*image_size=.*mean= and std="):
        X = run()
    assert_logits(X, model, load_model(model).preprocessor.transform, folder)
    with pytest.warns(CalibrationWarning, match="not record the normalisation"):
        run({"img_size": 32})
    run(data=torch.rand(2, 3, 32, 32))


def test_a_record_of_the_models_own_settings_changes_nothing(run, model):
    config = model.pretrained_cfg
    X = run({"img_size": config["input_size"][1], "mean": config["mean"], "std": config["std"]})
    assert X.schema.provenance.preprocessing == load_model(model).preprocessor.record


@pytest.mark.parametrize("options", [FLAGS, {"transform": WHOLE}])
def test_a_flag_wins_and_says_so(run, model, folder, options):
    with pytest.warns(CalibrationWarning, match="size 48 x 48, and not 32 x 32; the mean 0.1, and not 0.5"):
        X = run({"img_size": 48, "mean": 0.1, "std": 0.25}, **options)
    assert_logits(X, model, WHOLE, folder)


@pytest.mark.parametrize("changes", [{}, {"crop_mode": "squash", "crop_pct": 0.9}, {"in_chans": 1, "gp": "max"}])
def test_what_timms_own_saver_writes(folder, tmp_path, changes):
    unset = dict.fromkeys(["input_size", "in_chans", "crop_pct", "gp"])
    args = unset | {"model": "test_resnet", "img_size": 32, "mean": [0.4], "std": [0.3], "interpolation": ""} | changes
    model = timm.create_model("test_resnet", num_classes=3, in_chans=args["in_chans"] or 3, global_pool=args["gp"])
    average = timm.utils.ModelEmaV3(model)
    torch.nn.init.normal_(average.module.fc.weight)
    optimizer = torch.optim.SGD(model.parameters())
    saver = timm.utils.CheckpointSaver(model, optimizer, argparse.Namespace(**args), average, checkpoint_dir=tmp_path)
    saver.save_checkpoint(0, metric=np.float64(0.5))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(args, model=model))
    if args["in_chans"] == 1:
        transform = T.Compose([T.Grayscale(), transform])

    options = {"weights": tmp_path / "model_best.pth.tar", "progress": False, "workers": 0}
    with pytest.warns(CalibrationWarning, match="'state_dict' were taken, and not 'state_dict_ema'.*weights.key"):
        assert_logits(extract_activations(TIMM, folder, **options)[0], model, transform, folder)
    X, _ = extract_activations(TIMM, folder, weights_key="state_dict_ema", **options)
    assert_logits(X, average.module, transform, folder)
    assert_logits(extract_activations(TIMM, folder, like=X, **options)[0], average.module, transform, folder)


def test_an_opaque_transform_of_another_size_says_so(run):
    with pytest.warns(CalibrationWarning, match="size 48 x 48, and not 32 x 32"):
        run({"img_size": 48}, transform=lambda image: WHOLE(image))


def test_a_grey_timm_object_keeps_its_preprocessing(folder):
    model = timm.create_model(
        "test_resnet", num_classes=3, in_chans=1, pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.6)}
    )
    config = timm.data.resolve_model_data_config(model) | {"mean": [0.3], "std": [0.5]}
    X, _ = extract_activations(model, folder, progress=False, workers=0)
    assert_logits(X, model, T.Compose([T.Grayscale(), timm.data.create_transform(**config)]), folder)


def test_a_transformer_is_built_for_its_size(run, folder):
    model = timm.create_model("test_vit", num_classes=3, img_size=32)
    arguments = {"spec": "timm:test_vit", "state": model.state_dict()}
    X = run(**arguments, **FLAGS)
    for made in (X, run(**arguments, like=X), run(**arguments, transform=WHOLE), run(FLAGS, **arguments)):
        assert_logits(made, model, WHOLE, folder)
    with pytest.raises(ValueError, match="pos_embed.*image.size"):
        run(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("has_heads", "transforms"), [(True, False), (False, False), (True, True)])
def test_a_googlenet_runs_as_it_was_built(run, folder, has_heads, transforms):
    model = torchvision.models.GoogLeNet(3, aux_logits=has_heads, transform_input=transforms, init_weights=False)
    arguments = {"state": model.state_dict(), "blocks": ["conv1"]}
    X = run(spec=f"torchvision:googlenet.{'IMAGENET1K_V1' if transforms else 'NONE'}", **arguments, **FLAGS)
    with pytest.warns(CalibrationWarning, match=f"transform_input, and {not has_heads} is assumed.*NONE"):
        guessed = run(spec="torchvision:googlenet", **arguments, **FLAGS)
    repeated = run(spec="torchvision:googlenet", like=X, **arguments)
    own, _ = extract_activations(model, folder, blocks=["conv1"], transform=WHOLE, progress=False)
    for made in (X, repeated):
        assert_allclose(made.to_numpy(), own.to_numpy(), atol=1e-5)
    if transforms == has_heads:
        with pytest.raises(ValueError, match="transform_input"):
            X.schema.check(guessed.schema)
    else:
        assert_allclose(guessed.to_numpy(), own.to_numpy(), atol=1e-5)


def test_recorded_classes_name_the_columns(run, folder):
    X = run(FLAGS | {"class_to_idx": {"Owl": 0, "Cat": 1, "Dog": 2}})
    assert X.class_names == ["Owl", "Cat", "Dog"]
    run(FLAGS).schema.check(run(FLAGS | {"classes": ["Cat", "Dog", "Owl"]}).schema)
    with pytest.warns(CalibrationWarning, match="Those that you gave are used"):
        assert run(FLAGS | {"classes": X.class_names}, classes=["Dog", "Cat", "Owl"]).class_names[0] == "Dog"
    for names, cause in [(["a", "b", "c"], "no label is among them"), (["Cat", "Dog"], "the model has 3")]:
        with pytest.warns(CalibrationWarning, match=cause):
            assert run(FLAGS | {"classes": names}).class_names == ["cat", "dog", "owl"]


@pytest.mark.parametrize("options", [FLAGS | {"resize": 37}, {"transform": CROPPED}])
def test_like_repeats_the_preprocessing(run, model, folder, options):
    first = run(**options)
    assert_logits(run(like=first), model, CROPPED, folder)
    assert_logits(run(like=first, image_size=32, mean=0.5), model, CROPPED, folder)
    with pytest.raises(ValueError, match="contradict .*like.*mean 0.4"):
        run(like=first, mean=0.4)


def test_like_needs_an_opaque_transform_again(run, model, folder):
    def mine(image):
        return CROPPED(image)

    first = run(transform=mine)
    assert_logits(run(like=first, transform=mine), model, CROPPED, folder)
    with pytest.raises(ValueError, match="transform="):
        run(like=first)


def test_like_repeats_an_extraction_that_did_not_read_the_record(run, model, folder):
    with quiet():
        old = run()
    old.store.schema = with_provenance(old.schema, images=None)
    assert_logits(run(FLAGS, like=old), model, load_model(model).preprocessor.transform, folder)


def test_a_loader_with_the_models_own_transform_goes_with_a_folder(model, folder):
    def extracted(data):
        return extract_activations(model, data, progress=False, workers=0, classes=["Cat", "Dog", "Owl"])[0]

    def loader(transform):
        return DataLoader(Subset(torchvision.datasets.ImageFolder(folder, transform), range(6)), 4, shuffle=True)

    own = load_model(model).preprocessor.transform
    files = extracted(folder)
    released = with_provenance(files.schema, images=None)
    for transform in (own, lambda image: own(image)):
        loaded = extracted(loader(transform))
        assert loaded.schema.provenance.preprocessing is None
        assert_allclose(loaded.to_numpy(), files.to_numpy(), atol=1e-3)
        for schema in (files.schema, released):
            schema.check(loaded.schema)
            loaded.schema.check(schema)
    brighter = T.Compose([own, T.Normalize(-0.1, 1)])
    with pytest.raises(ValueError, match="other preprocessing.*raw inputs instead, with like="):
        files.schema.check(extracted(loader(brighter)).schema)


def test_like_repeats_a_datasets_transform_only_if_that_is_all(model, folder):
    class Mirrored(torchvision.datasets.ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.flip(-1), label

    options = {"progress": False, "workers": 0}
    first, _ = extract_activations(model, torchvision.datasets.ImageFolder(folder, CROPPED), **options)
    assert_logits(extract_activations(model, folder, like=first, **options)[0], model, CROPPED, folder)
    other, _ = extract_activations(model, Mirrored(folder, CROPPED), **options)
    assert other.schema.provenance.images["steps"] is None


def test_statistics_that_the_network_applies_are_not_applied_twice(tmp_path):
    lines = [f"from {network.__module__} import network", "def build():", "    net = network()"]
    (tmp_path / "net.py").write_text("\n".join([*lines, "    net.mean = net.std = 0.5", "    return net"]))
    torch.save({"model": network().state_dict(), "mean": 0.5, "std": 0.5, "img_size": 8}, tmp_path / "w.pt")
    loaded = load_model(f"{tmp_path}/net.py:build", tmp_path / "w.pt")
    assert [step["step"] for step in loaded.preprocessor.steps] == ["resize", "divide", "channels_first"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image_size": "big"}, "96, 128"),
        ({"image_size": 0.5}, "whole number"),
        ({"mean": [124, 116, 104]}, "divide both"),
        ({"std": 0}, "above 0"),
        ({"mean": [0.1, 0.2]}, "2 numbers"),
        ({"resize": 20, "image_size": 32}, "no larger"),
        ({"transform": WHOLE, "mean": 0.5}, "Drop mean="),
        ({"transform": T.Compose([T.RandomCrop(8), T.ToTensor()])}, "is random"),
        ({"data": torch.rand(2, 3, 8, 8), "mean": 0.5}, "mean= would have no effect"),
        ({"data": torch.rand(2, 3, 8, 8), "image_size": 9}, "image_size= would have no effect"),
    ],
)
def test_bad_options(folder, options, cause):
    with pytest.raises(ValueError, match=cause):
        extract_activations(**{"model": network(), "data": folder, "progress": False} | options)


@pytest.mark.parametrize("name", ["CROPPED", "made", "function"])
def test_a_transform_in_a_file_reaches_a_worker(tmp_path, folder, name):
    lines = [f"from {__name__} import CROPPED", "def made(): return CROPPED", "function = lambda image: CROPPED(image)"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    loaded = load_model(network(), images=ImageOptions(f"{tmp_path}/mine.py:{name}"))
    prepare = pickle.loads(pickle.dumps(loaded.preprocessor)).transform
    assert_allclose(logits_of(network(), prepare, folder), logits_of(network(), CROPPED, folder))


def test_an_extractor_takes_a_transform(model, folder):
    paths = sorted(map(str, folder.glob("*/*.jpg")))
    extractor = clone(Extractor(model, transform=CROPPED))
    assert_logits(extractor.transform(paths), model, CROPPED, folder)
    assert_logits(extractor.set_params(transform=None, **FLAGS).fit(paths).transform(paths), model, WHOLE, folder)


def test_the_command_says_what_it_used(model, folder, tmp_path):
    torch.save({"model": model.state_dict(), "mean": 0.5, "std": [0.1, 0.2, 0.3]}, tmp_path / "w.pt")
    command = [TIMM, str(folder), "--weights", str(tmp_path / "w.pt"), "--image-size", "32x40", "--workers", "0"]
    line = (
        "preprocessing  images are resized whole to 32 x 40 px (bilinear), divided by 255, normalised with mean 0.5 "
        "and std 0.1,0.2,0.3. Set by the checkpoint, --image-size\n"
    )
    assert line in CliRunner().invoke(app, [*command, "--dry-run"]).stderr
    assert line in CliRunner().invoke(app, [*command, "-o", str(tmp_path / "cache.h5")]).stderr


@pytest.mark.parametrize("form", ["files", "arrays", "dataset"])
def test_serving_knows_the_size_that_all_images_had(model, folder, form):
    arguments = {
        "files": {"data": folder, **FLAGS},
        "arrays": {"data": (torch.rand(6, 3, 32, 32), [0, 1, 2] * 2)},
        "dataset": {"data": torchvision.datasets.ImageFolder(folder, lambda image: WHOLE(image))},
    }
    with quiet():
        X, y = extract_activations(model, **arguments[form], progress=False, workers=0)
        served = skprobe.CalibratedModel(model, skprobe.TemperatureCalibrator().fit(X, y))
    assert served(torch.rand(2, 3, 32, 32)).shape == (2, 3)
    with pytest.warns(CalibrationWarning, match=r"the images that were calibrated had the size \(3, 32, 32\)"):
        served(torch.rand(2, 3, 64, 64))


@pytest.mark.parametrize("key", ["val_img_size", "eval_image_size", "TEST_IMG_SIZE"])
def test_the_size_for_evaluation_wins_over_that_for_training(run, model, folder, key):
    X = run({"config": {"img_size": 24, key: 32, "val_size": 500, "mean": 0.5, "std": 0.25}})
    assert_logits(X, model, WHOLE, folder)


@pytest.mark.parametrize(
    "sizes", [{"crop_size": 32}, {"img_size": 37, "crop_size": 32}, {"img_size": 32, "resize": (37, 37)}]
)
def test_a_crop_from_an_unknown_size_is_announced_and_the_advice_works(run, model, folder, sizes):
    settings = {"config": {"mean": 0.5, "std": 0.25, **sizes}}
    with pytest.warns(CalibrationWarning, match="mentions a crop.*nothing is cut.*resize="):
        assert_logits(run(settings), model, WHOLE, folder)
    assert_logits(run(settings, image_size=32, resize=37), model, CROPPED, folder)


def test_a_wrapper_around_the_weights_and_their_average_leaves_the_usual_choice(run, model, folder):
    state = {f"backbone.{key}": value for key, value in model.state_dict().items()}
    average = {f"module.{key}": value * 2 for key, value in state.items()}
    with pytest.warns(CalibrationWarning, match="'state_dict.backbone' were taken, and not 'ema.module.backbone'"):
        assert_logits(run({"ema": average}, state=state, **FLAGS), model, WHOLE, folder)


PIXELS = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("settings", "most"), [({}, 255), (FLAGS, 255), (FLAGS, 1)])
def test_floats_on_another_scale_than_the_models_are_announced(run, model, settings, most):
    with pytest.warns(CalibrationWarning, match=f"values from .* to {most}, and the model's own preprocessing gives -"):
        X = run(settings, data=(PIXELS * most).numpy())
    assert_allclose(X.logits, model(PIXELS * most).detach(), rtol=1e-4, atol=1e-4)


def test_floats_that_may_be_as_in_training_pass_in_silence(run, model):
    normalised = (PIXELS - 0.5) / 0.25
    assert_allclose(run(FLAGS, data=normalised).logits, model(normalised).detach(), atol=1e-5)
    for X in (run(data=PIXELS), extract_activations(model, PIXELS, progress=False)[0]):
        assert_allclose(X.logits, model(PIXELS).detach(), atol=1e-5)
