"""The paper's study at its smoke scale, and its parts."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.study import data, imagenet, methods, networks, training
from benchmarks.study.cli import main
from benchmarks.study.results import Pair, gather
from benchmarks.study.storage import StudyError, atomic, write_json
from benchmarks.study.tables import tables

CPU = torch.device("cpu")


def stamps(out):
    return {str(path.relative_to(out)): path.stat().st_mtime_ns for path in out.glob("runs/*/*/*/*")}


def write_images(folder, per_class, seed, size=8):
    """Noisy images, which are darker in the class "dark" than in "light"."""
    random = np.random.default_rng(seed)
    for name, level in (("dark", 110), ("light", 140)):
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = random.normal(level + random.normal(0, 15), 30, (size, size, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The network's own logits contribute only")  # Its networks are barely trained.
def test_smoke_scale_runs_then_resumes_and_redoes(tmp_path, monkeypatch, capsys):
    command = ["smoke", "--out", str(tmp_path), "--device", "cpu"]
    main(command)
    pairs, first = gather(tmp_path), stamps(tmp_path)
    assert [pair.variant for pair in pairs] == ["vgg16", "resnet18", "wrn-mc0.1"]
    assert all(pair.methods == list(methods.METHODS) for pair in pairs)
    assert all(pair.scores("probe", "accuracy")[0] > 0.6 for pair in pairs)  # Chance is a third.
    # The logits count as a probe, as in the paper's d.
    depths = [len(pair.repeats[0]["paper"]["contribution"]["names"]) for pair in pairs]
    assert depths == [14, 9, 13]
    assert len(first) == 4 * len(pairs)  # A network and three groups' results; no cache is left.
    assert len(list(tmp_path.glob("figures/*.png"))) == 2
    text = (tmp_path / "tables.md").read_text(encoding="utf-8")
    assert "| WRN-28-10, MC 0.1 |" in text
    assert "against temperature, 2 pairs" in text

    monkeypatch.setattr("benchmarks.study.figures.draw", lambda *_: None)  # Drawing is most of a rerun's time.
    (tmp_path / "runs/synthetic/wrn-mc0.1/0/paper.json").unlink()
    main([*command, "--networks", "wrn-mc0.1", "--redo", "probe"])
    second = stamps(tmp_path)
    assert sorted(name for name in first if first[name] != second[name]) == [
        f"runs/synthetic/wrn-mc0.1/0/{group}.json" for group in ("paper", "probe")
    ]
    main(command)
    assert stamps(tmp_path) == second
    assert (tmp_path / "tables.md").read_text(encoding="utf-8") == text

    with pytest.raises(SystemExit):
        main([*command, "--train-rows", "100", "--redo", "probe"])
    assert "differs in train_rows" in capsys.readouterr().err
    assert stamps(tmp_path) == second


def test_interrupted_training_ends_with_the_same_weights(tmp_path, monkeypatch):
    rows = data.load("synthetic", None, tmp_path)[1]
    run_epoch, epochs_run = training._run_epoch, []

    def trained(name):
        torch.manual_seed(0)
        network = networks.build("wrn", 1, 3, width=1 / 64, dropout=0.2)
        training.train(network, rows, 3, 0, tmp_path / name, CPU)
        return network.state_dict()

    def interrupted_once(*args):
        epochs_run.append(args[-2])
        if len(epochs_run) == 2:
            raise KeyboardInterrupt
        return run_epoch(*args)

    unbroken = trained("unbroken.pt")
    monkeypatch.setattr(training, "_run_epoch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        trained("resumed.pt")
    torch.testing.assert_close(trained("resumed.pt"), unbroken, rtol=0, atol=0)
    assert epochs_run == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("name", "blocks", "millions"),
    [("vgg16", 13, 14.7), ("vgg19", 16, 20.0), ("resnet18", 8, 11.2), ("resnet50", 16, 23.5), ("wrn", 12, 36.5)],
)
def test_full_width_networks_have_their_usual_size(name, blocks, millions):
    with torch.device("meta"):
        network = networks.build(name, 3, 10)
        assert network(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert len(network.blocks) == blocks
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6, 1) == millions


def test_holdout_is_a_tenth_apart_from_training_and_differs_by_repeat():
    rows = data.Rows(np.zeros((100, 1, 2, 2), np.uint8), np.arange(100))
    train, holdout = data.split(rows, 0, None)
    assert len(holdout.labels) == 10
    assert sorted([*train.labels, *holdout.labels]) == list(range(100))
    assert data.split(rows, 0, 30)[0].labels.tolist() == train.labels[:30].tolist()
    assert set(data.split(rows, 1, None)[1].labels) != set(holdout.labels)


def test_idx_files_are_read_packed_or_plain(tmp_path):
    images, labels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), np.array([7, 1], np.uint8)
    for name, values in (("images-idx3", images), ("labels-idx1", labels)):
        content = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(content))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(content)
    for rows in data.load("fashion-mnist", tmp_path, tmp_path):
        np.testing.assert_array_equal(rows.images, images[:, None])
        assert rows.labels.tolist() == [7, 1]


def test_class_folders_are_numbered_by_the_training_split(tmp_path):
    with pytest.raises(StudyError, match="neither idx files"):
        data.load("cifar10", tmp_path, tmp_path)
    write_images(tmp_path / "train", 2, seed=0)
    write_images(tmp_path / "test", 1, seed=1)
    shutil.rmtree(tmp_path / "test/dark")
    train, test = data.load("cifar10", tmp_path, tmp_path)
    assert (train.labels.tolist(), test.labels.tolist()) == ([0, 0, 1, 1], [1])
    np.testing.assert_array_equal(test.images[0].transpose(1, 2, 0), Image.open(tmp_path / "test/light/0.png"))


@pytest.mark.parametrize(
    ("name", "kind", "stored", "labels", "channels"),
    [
        ("cifar10", "CIFAR10", (2, 6, 6, 3), "targets", 3),
        ("cifar100", "CIFAR100", (2, 6, 6, 3), "targets", 3),
        ("svhn", "SVHN", (2, 3, 6, 6), "labels", 3),
        ("fashion-mnist", "FashionMNIST", (2, 6, 6), "targets", 1),
    ],
)
def test_torchvision_layouts_become_channels_first(name, kind, stored, labels, channels, tmp_path, monkeypatch):
    found = type(kind, (), {"data": np.zeros(stored, np.uint8), labels: [1, 0]})
    monkeypatch.setattr(f"torchvision.datasets.{kind}", lambda *args, **options: found)
    monkeypatch.setattr(data, "DEBIAN_FASHION_MNIST", tmp_path / "absent")
    train, _ = data.load(name, None, tmp_path)
    assert (train.images.shape, train.labels.tolist()) == ((2, channels, 6, 6), [1, 0])


PRETRAINED = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2))
    model[0].weight.data.fill_(1 / 3)
    model[0].bias.data.zero_()
    model[4].weight.data = torch.tensor([[-5.0, -5.0], [5.0, 5.0]])
    model[4].bias.data = torch.tensor([4.9, -4.9])
    model.class_names = ["dark", "light"]
    return model
"""


@pytest.mark.slow
def test_imagenet_c_is_scored_without_the_holdout_images(tmp_path):
    write_images(tmp_path / "clean/train", 40, seed=0)
    write_images(tmp_path / "clean/val", 100, seed=1)
    # With copies for corruptions, the scores match the test set's only if the same images are left out.
    for severity in "12":
        shutil.copytree(tmp_path / "clean/val", tmp_path / "c/copy" / severity)
    (tmp_path / "net.py").write_text(PRETRAINED)
    options = {"out": "out", "imagenet": "clean", "imagenet-c": "c", "imagenet-model": "net.py:build"}
    main(["smoke", *(f"--{flag}={tmp_path / name}" for flag, name in options.items()), "--device=cpu"])
    clean, corrupted = gather(tmp_path / "out")
    assert (clean.dataset, corrupted.dataset) == ("imagenet", "imagenet-c")
    assert clean.methods == [method for method in methods.METHODS if method != "paper"]
    assert clean.scores("uncalibrated", "accuracy")[0] > 0.75
    assert corrupted.scores("probe", "nll") == pytest.approx(clean.scores("probe", "nll"))
    assert "| ImageNet-C, NLL |" in (tmp_path / "out/tables.md").read_text(encoding="utf-8")
    with pytest.raises(StudyError, match="gaussian_noise/1"):
        imagenet.corrupted_sets(tmp_path / "clean")


def scored(**nll):
    return {method: dict.fromkeys(methods.METRICS, value) for method, value in nll.items()}


def test_tables_give_spread_gain_wins_and_the_papers_figure():
    repeats = [scored(temperature=0.4, paper=0.2), scored(temperature=0.4, paper=0.5)]
    found = tables([Pair("fashion-mnist", "vgg16", repeats)])
    assert "| VGG16 | .4000 | .3500 (-12.5%, 1 of 2) | .274 to .199 (-27.4%) |" in found["fashion-mnist-summary"]
    assert "| paper's recipe | .3500 ± .2121 |" in found["fashion-mnist-nll"]
    six = [scored(temperature=1, paper=1 - gain / 10, probe=1 - gain / 10) for gain in range(1, 7)]
    # Six wins have p = 2 / 64, which Holm's correction doubles for two methods.
    assert "| paper's recipe | -0.3500 (p = 0.062) |" in tables([Pair("svhn", "wrn", six)])["wilcoxon-runs"]


def test_publishing_replaces_marked_tables_and_ignores_unfinished_repeats(tmp_path, monkeypatch, capsys):
    def draw(pairs, folder):
        write_json(folder / "study-a.png", "drawn")

    monkeypatch.setattr("benchmarks.study.figures.draw", draw)
    for name, method, nll in (("0/baselines", "temperature", 0.5), ("0/probe", "probe", 0.25)):
        write_json(tmp_path / f"runs/svhn/wrn/{name}.json", {method: {"test": scored(x=nll)["x"]}})
    write_json(tmp_path / "runs/svhn/wrn/1/baselines.json", {"temperature": {"test": scored(x=9)["x"]}})
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table svhn-summary -->\nstale\n<!-- end -->\n![](images/study-a.png)\n")
    command = ["smoke", "--out", str(tmp_path), "--report-only", "--publish", str(page)]
    main(command)
    text = page.read_text()
    assert text.startswith("Before\n<!-- table svhn-summary -->\n")
    assert "| WRN-28-10 | .5000 | .2500 (-50.0%, 1 of 1) |" in text
    assert "stale" not in text
    assert json.loads((tmp_path / "images/study-a.png").read_text()) == "drawn"
    long = (tmp_path / "page-tables.md").read_text(encoding="utf-8")
    assert "[the study](page.md)" in long
    assert long.count("| skprobe default | .2500 |") == len(methods.METRICS)
    assert "in the paper" not in long

    page.write_text(text.replace("svhn", "cifar10"))
    with pytest.raises(SystemExit):
        main(command)
    assert "cifar10-summary" in capsys.readouterr().err


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupted():
        with atomic(tmp_path / "result.json") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    write_json(tmp_path / "result.json", 1)
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("result.json", "1")]
