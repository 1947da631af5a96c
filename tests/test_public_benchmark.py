"""The public benchmark, on tiny made-up files in the layout of its sources."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from typer.testing import CliRunner

from benchmarks.public import cifar10, imagenette, runs, sst2
from benchmarks.public.caches import Network
from benchmarks.public.cli import app
from benchmarks.public.table import markdown
from benchmarks.public.workspace import Workspace
from skprobe import load_cache
from tests.synthetic import images, trained_cnn

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "sources", tmp_path / "work")


def invoke(workspace, *arguments):
    return CliRunner().invoke(app, ["--sources", str(workspace.sources), "--work", str(workspace.work), *arguments])


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def printed(workspace, *arguments):
    result = invoke(workspace, *arguments)
    assert result.exit_code == 0, result.output
    return cells(result.stdout)


def write_images(folder, classes, per_class, suffix, seed):
    random = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
                folder / name / f"{index}{suffix}"
            )


def write(path, text):
    path.parent.mkdir(parents=True)
    path.write_text(text)


@pytest.mark.slow
def test_it_runs_and_then_needs_only_its_work_folder(workspace, monkeypatch):
    monkeypatch.setattr("benchmarks.public.table._RESAMPLES", 10)
    sizes = {"holdout": 90, "test": 80, "train": 70}
    tiny = Network(lambda _: trained_cnn(), lambda _, split: images(sizes[split], seed=sizes[split]))
    monkeypatch.setitem(runs.NETWORKS, "cifar10_resnet20", tiny)
    arguments = ["--networks", "cifar10_resnet20", "--probe-splits", "holdout,train,train-mirror"]
    first = printed(workspace, *arguments)
    sources = ["hold-out set", "training set", "training set, mirrored"]
    expected = [["temperature", ""], *([method, source] for source in sources for method in ("probe", "memory"))]
    assert [row[1:3] for row in first] == expected
    assert len({row[3] for row in first}) > 3
    assert len(load_cache(workspace.cache("cifar10_resnet20", "train-mirror"))[0]) == 140

    fitted = []
    make_calibrator = runs.make_calibrator
    monkeypatch.setitem(runs.NETWORKS, "cifar10_resnet20", Network(None, None))
    monkeypatch.setattr(runs, "make_calibrator", lambda name: fitted.append(name) or make_calibrator(name))
    assert printed(workspace, *arguments, "--reuse") == first
    assert fitted == []
    assert printed(workspace, *arguments[:2], "--probe-splits", "train", "--methods", "probe") == [first[0], first[3]]
    assert fitted == ["temperature", "probe"]


def test_the_table_has_the_right_values():
    """Of 200 rows, the method gains only on the 30 that are nearest."""
    labels = np.zeros(200, int)
    baseline = np.log(np.tile([0.5, 0.3, 0.2], (200, 1)))
    log_proba = baseline.copy()
    log_proba[-30:] = np.log([0.5**0.5, 0.2, 0.8 - 0.5**0.5])
    result = runs.Result("net", "memory", "train", labels, log_proba, baseline, distances=np.arange(200)[::-1])
    _, _, _, nll, change, far_change, accuracy, _, _ = cells(markdown([result]))[0]
    assert nll.startswith(f"{0.925 * np.log(2):.4f} ± ")
    value, margin = change.split(" ± ")
    assert value == "-7.5%"
    assert float(margin) == pytest.approx(100 * 1.96 * 0.5 * np.sqrt(0.15 * 0.85 / 200), rel=0.15)
    assert far_change == "+0.0% ± 0.0"
    assert accuracy == "1.0000 ± 0.0000"


def test_a_missing_source_says_what_to_clone(workspace):
    result = invoke(workspace, "--networks", "distilbert")
    assert result.exit_code != 0
    assert "git clone --depth 1 https://github.com/TaoCesc/binary_cls" in result.output


def test_the_cifar_files(workspace):
    write_images(workspace.sources / "CIFAR-10-dataset" / "test", ["cat", "bird"], 3, ".png", seed=0)
    inputs, labels = cifar10.data(workspace, "holdout")
    assert inputs.shape == (3, 3, 32, 32)
    assert_array_equal(labels, [0, 0, 1])
    assert_array_equal(cifar10.data(workspace, "test")[1], [0, 1, 1])

    torch.manual_seed(0)
    saved = cifar10.ResNet(20).eval()
    path = workspace.sources / "pytorch_resnet_cifar10" / "pretrained_models" / "resnet20-12fca82f.th"
    path.parent.mkdir(parents=True)
    torch.save({"state_dict": {f"module.{name}": value for name, value in saved.state_dict().items()}}, path)
    assert sum(weights.numel() for weights in saved.parameters()) == 269_722
    assert torch.equal(cifar10.network(20, workspace)(torch.tensor(inputs)), saved(torch.tensor(inputs)))


def test_the_sst2_files(workspace):
    write(workspace.sources / "pytorch-sentiment-classification/data/SST2/test.tsv", "dull\t0\na joy\t1")
    write(workspace.sources / "binary_cls/data/SST-2/dev.tsv", 'text\tlabel\n" dull " \t0\nfine \t1\n')
    for split, expected in (("holdout", ["dull", "a joy"]), ("test", ['" dull "', "fine"])):
        texts, labels = sst2.data(workspace, split)
        assert texts == expected
        assert_array_equal(labels, [0, 1])


@pytest.mark.slow
def test_the_fine_tuned_network_is_kept(workspace, monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.create_model

    def untrained(name, pretrained=False, **options):
        torch.manual_seed(0)
        return create("test_resnet", **options)

    monkeypatch.setattr(timm, "create_model", untrained)
    monkeypatch.setattr(imagenette, "_BATCH_SIZE", 2)
    folder = workspace.sources / "imagenette" / "train"
    write_images(folder, ["n01440764", "n02102040"], 12, ".JPEG", seed=0)
    tuned = imagenette.network(workspace)
    assert tuned.get_classifier().out_features == 2
    assert not torch.equal(tuned.layer1[0].conv1.weight, untrained("").layer1[0].conv1.weight)

    monkeypatch.delattr(imagenette, "_fine_tune")
    assert torch.equal(imagenette.network(workspace).fc.weight, tuned.fc.weight)
