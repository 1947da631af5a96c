"""The public benchmark, on tiny made-up files in the layout of its sources."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.special import softmax
from torch import nn
from typer.testing import CliRunner

from benchmarks.public import cifar10, imagenette, rivals, runs, sst2
from benchmarks.public.caches import Network
from benchmarks.public.cli import app
from benchmarks.public.features import kept_features, read_features
from benchmarks.public.table import markdown
from benchmarks.public.workspace import Workspace
from skprobe import TemperatureCalibrator, load_cache
from skprobe.preprocessing import Arguments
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


@pytest.fixture
def tiny_networks(monkeypatch):
    """Two small networks in the place of the ResNets, and few draws and rounds."""
    monkeypatch.setattr("benchmarks.public.table._RESAMPLES", 10)
    monkeypatch.setattr("benchmarks.public.clock._MIN_SECONDS", 0)
    sizes = {"holdout": 90, "test": 80, "train": 70}
    tiny = Network(lambda _: trained_cnn(), lambda _, split: images(sizes[split], seed=sizes[split]), ("1", "4"))
    monkeypatch.setitem(runs.NETWORKS, "cifar10_resnet20", replace(tiny, partner="cifar10_resnet56"))
    monkeypatch.setitem(runs.NETWORKS, "cifar10_resnet56", replace(tiny, load=lambda _: trained_cnn(dropout=0.5)))


def problem_of(workspace, n_classes=3):
    """Rows whose labels are drawn from a linear head's softmax at the temperature 3, and 2,000 test rows."""
    random = np.random.default_rng(0)
    head = nn.Linear(6, n_classes, bias=False)
    head.weight.data = torch.tensor(3 * random.normal(size=(n_classes, 6)), dtype=torch.float32)

    def rows(n_rows):
        inputs = random.normal(size=(n_rows, 6)).astype(np.float32)
        logits = inputs @ head.weight.detach().numpy().T
        return [inputs, logits], (logits / 3 + random.gumbel(size=logits.shape)).argmax(axis=1)

    return rivals.Problem(*rows(500), rows(500), head, workspace), rows(2000)[0]


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_networks")
def test_it_runs_and_then_needs_only_its_work_folder(workspace, monkeypatch):
    network = ["--networks", "cifar10_resnet20"]
    arguments = [*network, "--rivals", "head,ensemble", "--probe-splits", "holdout,train,train-mirror"]
    first = printed(workspace, *arguments)
    sources = ["hold-out set", "training set", "training set, mirrored"]
    assert [row[1:3] for row in first] == [
        ["temperature", "hold-out set"],
        ["refitted head", "hold-out set"],
        ["refitted head", "both sets"],
        ["mean of both ResNets", "hold-out set"],
        *([method, source] for source in sources for method in ("probe", "memory")),
    ]
    assert len({row[3] for row in first}) > 6
    assert len(load_cache(workspace.cache("cifar10_resnet20", "train-mirror"))[0]) == 140

    fitted = []
    make_calibrator = runs.make_calibrator
    monkeypatch.setattr(runs, "make_calibrator", lambda name: fitted.append(name) or make_calibrator(name))
    with monkeypatch.context() as without_sources:
        without_sources.setitem(
            runs.NETWORKS, "cifar10_resnet20", replace(runs.NETWORKS["cifar10_resnet20"], load=None, data=None)
        )
        assert printed(workspace, *arguments, "--reuse") == first
    assert fitted == []
    again = printed(workspace, *network, "--rivals", "", "--probe-splits", "train", "--methods", "probe")
    assert [row[:-2] for row in again] == [first[0][:-2], first[6][:-2]]
    assert fitted == ["temperature", "probe"]


@pytest.mark.usefixtures("tiny_networks")
def test_a_rival_that_is_absent_is_skipped_with_the_reason(workspace, monkeypatch):
    monkeypatch.setitem(rivals.RIVALS, "laplace", replace(rivals.RIVALS["laplace"], packages=("absent.module",)))
    monkeypatch.setitem(rivals.RIVALS, "density", replace(rivals.RIVALS["density"], packages=()))
    result = invoke(workspace, "--networks", "cifar10_resnet56", "--rivals", "laplace,density", "--methods", "")
    assert [row[1] for row in cells(result.stdout)] == ["temperature"]
    assert "Skipping last-layer Laplace on cifar10_resnet56: absent.module is not installed" in result.stderr
    assert "git clone --depth 1 https://github.com/futakw/DensityAwareCalibration" in result.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    ("name", "n_classes"), [("matrix", 3), ("laplace", 3), ("density", 3), ("head", 3), ("head", 2)]
)
def test_a_rival_finds_the_true_probabilities(name, n_classes):
    workspace = Workspace(Path(os.environ.get("SKPROBE_SOURCES", "sources")), None)
    if reason := rivals.RIVALS[name].missing(workspace):
        pytest.skip(reason)
    problem, test = problem_of(workspace, n_classes)
    truth = softmax(test[-1] / 3, axis=1)
    error = np.abs(np.exp(rivals.RIVALS[name].fit(problem)(test)) - truth).mean()
    assert error < 0.3 * np.abs(softmax(test[-1], axis=1) - truth).mean()


def test_the_mean_of_networks_cancels_their_errors():
    problem, test = problem_of(None)

    def with_opposite_errors(features):
        inputs, logits = features
        return [logits + 9 * inputs[:, :3], logits - 9 * inputs[:, :3]]

    predict = rivals.mean_of_networks(problem._replace(holdout=with_opposite_errors(problem.holdout)))
    expected = TemperatureCalibrator().fit(problem.holdout[-1], problem.labels).predict_log_proba(test[-1])
    assert_allclose(predict(with_opposite_errors(test)), expected, atol=1e-4)


def test_the_distances_are_to_the_fiftieth_neighbour():
    pytest.importorskip("faiss")
    problem, test = problem_of(None)
    distances = rivals.neighbour_distances(problem.holdout)(test)
    for found, new, known in zip(distances, test, problem.holdout, strict=True):
        assert_allclose(found, 2 * np.sort(cdist(new, known, "cosine"))[:, 49], atol=1e-5)


@pytest.mark.usefixtures("tiny_networks")
def test_the_features_are_the_mean_inputs_of_the_stages(workspace):
    model, inputs = trained_cnn(), torch.tensor(images(80, seed=80)[0])
    with torch.no_grad():
        expected = [model[0](inputs).mean(dim=(2, 3)), model[:4](inputs), model(inputs)]
    for found, values in zip(kept_features(workspace, "cifar10_resnet20", "test"), expected, strict=True):
        assert_allclose(found, values, atol=1e-5)


def test_the_features_of_a_text_leave_out_its_padding():
    class Model(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return self.stage(super().forward(input_ids))[:, 0]

    model = Model.from_pretrained(torch.tensor([[100.0], [1.0], [2.0]]))
    model.stage = nn.Identity()
    tokens = torch.tensor([[1, 2, 0], [2, 0, 0]])
    means, _ = read_features(model, ["stage"], Arguments((), {"input_ids": tokens, "attention_mask": tokens > 0}))
    assert_array_equal(means, [[1.5], [2.0]])


def test_the_table_has_the_right_values():
    """Of 200 rows, the method gains only on the 30 that are nearest."""
    labels = np.zeros(200, int)
    baseline = np.log(np.tile([0.5, 0.3, 0.2], (200, 1)))
    log_proba = baseline.copy()
    log_proba[-30:] = np.log([0.5**0.5, 0.2, 0.8 - 0.5**0.5])
    outcome = runs.Outcome(log_proba, fit_seconds=123.4, serving_ratio=1.057)
    result = runs.Result("net", "memory", "train", labels, outcome, baseline, distances=np.arange(200)[::-1])
    _, _, _, nll, change, far_change, accuracy, _, _, fit, serve = cells(markdown([result]))[0]
    assert nll.startswith(f"{0.925 * np.log(2):.4f} ± ")
    value, margin = change.split(" ± ")
    assert value == "-7.5%"
    assert float(margin) == pytest.approx(100 * 1.96 * 0.5 * np.sqrt(0.15 * 0.85 / 200), rel=0.15)
    assert far_change == "+0.0% ± 0.0"
    assert accuracy == "1.0000 ± 0.0000"
    assert (fit, serve) == ("120 s", "1.06x")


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
