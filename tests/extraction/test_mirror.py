"""Extraction with augment="mirror". tests/test_torchrun.py checks that ranks keep each pair whole."""

import json
import shlex

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.frozen import FrozenEstimator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from typer.testing import CliRunner

from extract import extract_activations
from extract.cli import app as extract_app
from extract.job import Job
from skprobe import LinearProbes, ProbeScalingCalibrator
from skprobe.cli import app
from skprobe.messages import CalibrationWarning
from tests.commands import write_job
from tests.synthetic import images, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")

MODEL = trained_cnn()
INPUTS, LABELS = images(50)
IDS = [f"{row}{suffix}" for row in range(50) for suffix in ("", "#mirror")]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS, strict=True)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def dataset():
    return TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))


SOURCES = {
    "arrays": lambda: (INPUTS, LABELS),
    "keyword": lambda: ({"input": INPUTS}, LABELS),
    "dataset": dataset,
    "loader": lambda: DataLoader(dataset(), 9, shuffle=True),
    "stream": Stream,
}


def extracted(data, model=MODEL, **options):
    defaults = {"augment": "mirror", "batch_size": 7, "device": "cpu", "progress": False}
    return extract_activations(model, data, **defaults | options)


def assert_pairs(X, inputs=INPUTS, model=MODEL, width_axis=3):
    with torch.no_grad():
        plain = model(torch.tensor(inputs)).numpy()
        mirrored = model(torch.tensor(inputs).flip(width_axis)).numpy()
    assert not np.allclose(plain, mirrored, atol=1e-3)
    assert_allclose(X.logits[::2], plain, atol=1e-5)
    assert_allclose(X.logits[1::2], mirrored, atol=1e-5)


def run(program, command):
    result = CliRunner().invoke(program, shlex.split(command))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_job(tmp_path, 50)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_each_image_is_followed_by_its_mirror(source, on_disk, tmp_path):
    X, y = extracted(SOURCES[source](), out=tmp_path / "out.h5" if on_disk else None)
    assert_pairs(X)
    assert_array_equal(y, LABELS.repeat(2))
    assert_array_equal(X.groups, np.arange(50).repeat(2))
    assert X.row_ids.tolist() == IDS


@pytest.mark.parametrize("source", ["arrays", "dataset", "stream"])
def test_it_resumes(source, tmp_path, monkeypatch, capsys):
    launch = Job.launch

    def interrupted(job, start, *rest):
        if start >= 70:
            raise KeyboardInterrupt
        return launch(job, start, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "launch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            extracted(SOURCES[source](), out=tmp_path / "out.h5")
    X, _ = extracted(SOURCES[source](), out=tmp_path / "out.h5", progress=True)
    assert "Resuming after 56 rows" in capsys.readouterr().err  # The whole batches among the 64 rows that were saved.
    assert_pairs(X)
    assert X.row_ids.tolist() == IDS
    extracted(SOURCES[source](), out=tmp_path / "out.h5", progress=True)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(FileExistsError, match="another model, data or options"):
        extracted(SOURCES[source](), out=tmp_path / "out.h5", augment=None)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_table_keeps_its_groups_and_loses_both_rows_of_a_bad_image(folder, on_disk):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8), dtype=np.uint8)
    for name, image in zip("acd", pixels, strict=True):
        Image.fromarray(image).save(f"{name}.png")
    (folder / "b.png").write_text("no image")
    (folder / "rows.csv").write_text("path,label,group\na.png,0,x\nb.png,0,y\nc.png,2,x\nd.png,2,z\n")
    with pytest.warns(CalibrationWarning, match=r"\(1 in all\): b.png$"):
        X, y = extracted("rows.csv", "net.py:build", out="out.h5" if on_disk else None, skip_bad=True)
    assert_pairs(X, pixels[:, None].astype(np.float32) / 255)
    assert X.row_ids.tolist() == [f"{name}.png{suffix}" for name in "acd" for suffix in ("", "#mirror")]
    assert X.groups.tolist() == list("xxxxzz")
    assert y.tolist() == [0, 0, 2, 2, 2, 2]


def test_kept_classes():
    rows = LABELS != 1
    data = TensorDataset(torch.tensor(INPUTS[rows]), torch.tensor(LABELS[rows]))
    X, y = extracted(data, keep_classes="present")
    assert X.class_names == [0, 2]
    assert_array_equal(y, LABELS[rows].repeat(2) // 2)


@pytest.mark.parametrize(
    ("shape", "last"), [((6, 5, 3), True), ((6, 5, 13), True), ((13, 6, 5), False), ((3, 6, 2), False)]
)
def test_the_width_axis_is_found(shape, last):
    torch.manual_seed(0)
    layers = [nn.Conv2d(shape[-1 if last else 0], 2, 1), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3)]
    model = (ChannelsLast if last else nn.Sequential)(*layers)
    inputs = torch.randn(4, *shape)
    model(inputs)
    assert_pairs(extracted((inputs, None), model)[0], inputs.numpy(), model, 2 if last else 3)


@pytest.mark.slow
def test_keras_says_where_its_channels_are(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "torch":
        pytest.skip("needs KERAS_BACKEND=torch")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(2, 1, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(3)]
    with keras.device("cpu"):
        model = keras.Sequential([keras.Input((3, 4, 3)), *layers])
        inputs = np.random.default_rng(0).normal(size=(4, 3, 4, 3)).astype(np.float32)
        assert_pairs(extracted((inputs, None), model)[0], inputs, model, width_axis=2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((4, 64)), r"has the shape \(64,\)"),
        (np.zeros((4, 8, 8)), r"has the shape \(8, 8\)"),
        (np.zeros((4, 1, 1, 64)), r"has the shape \(1, 1, 64\)"),
        (np.zeros((4, 3, 8, 3)), "cannot tell"),
        (np.zeros((4, 8, 8, 8)), "cannot tell"),
        ({"image": INPUTS, "boxes": np.zeros((50, 4))}, "each row has 2 tensors"),
    ],
)
def test_what_is_not_clearly_an_image_is_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        extracted((inputs, None))


def test_an_unknown_augmentation_is_refused():
    with pytest.raises(ValueError, match=r"augment.*mirror"):
        extracted((INPUTS, LABELS), augment="flip")


def test_mirrored_probes_serve_plain_rows():
    probes = FrozenEstimator(LinearProbes().fit(*extracted((INPUTS, LABELS))))
    X, y = extracted(images(100, seed=1), augment=None)
    assert "augment" not in X.schema.origin
    assert X.groups is None
    assert ProbeScalingCalibrator(probes=probes).fit_predict_proba(X, y).shape == (100, 3)


def test_the_commands_show_it(folder):
    plan = run(extract_app, "net.py:build data.npz --augment mirror --dry-run")
    assert "followed by its mirror" in plan
    assert "100 rows of" in plan
    run(extract_app, "net.py:build data.npz --augment mirror -o out.h5")
    assert ["augment", "mirror"] in [line.split() for line in run(app, "info out.h5").splitlines()]
    assert json.loads(run(app, "info out.h5 --json"))["augment"] == "mirror"
