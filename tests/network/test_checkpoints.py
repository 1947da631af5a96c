"""Checkpoints as their trainers save them: which weights are taken, and what else is read."""

import argparse
import collections
import copy
import datetime
import pathlib
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.provenance import Provenance
from tests import hugging_face as hf

pytestmark = pytest.mark.filterwarnings("error::skprobe.messages.CalibrationWarning")


def network(seed=0, width=4):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)]
    return nn.Sequential(*layers)


OURS = network(1).state_dict()
OTHERS = network(2).state_dict()


def under(prefix, state=OURS):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "net.py").write_text(f"from {__name__} import network")

    def load(content=None, **options):
        if content is not None:
            torch.save(content, tmp_path / "w.pt")
        return load_model(f"{tmp_path}/net.py:network", tmp_path / "w.pt", **options)

    return load


def record_of(tmp_path, settings, **options):
    torch.save({"state_dict": OURS, **settings}, tmp_path / "w.pt", **options)
    return Checkpoint.at(tmp_path / "w.pt").record


LAYOUTS = {
    "any nest": {"net": OURS, "acc": 0.9},
    "deep nest": {"run": {"best": {"weights": OURS}}},
    "a tuple": (OURS, 3),
    "any prefix": under("net.backbone."),
    "a loss": {"state_dict": under("model.") | {"loss.weight": torch.ones(3), "val_acc.tp": torch.ones(3)}},
    "a loss without a prefix": {**OURS, "criterion.weight": torch.ones(3), "epoch": 3},
    "averaged": AveragedModel(network(1)).state_dict(),
    "compiled inside": under("net._orig_mod."),
    "a parallel part": {key.replace("0.", "0.module."): value for key, value in OURS.items()},
    "an optimiser": {"w": OURS, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "rng": torch.ones(9)},
    "equal copies": {"last": OURS, "best": copy.deepcopy(OURS)},
    "a wider teacher": {"teacher": network(2, width=8).state_dict(), "student": OURS},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found_anywhere(load, layout):
    assert_close(load(LAYOUTS[layout]).module.state_dict(), OURS)


@pytest.mark.parametrize(
    ("content", "taken", "other"),
    [
        ({"state_dict_ema": OTHERS, "state_dict": OURS}, "state_dict", "state_dict_ema"),
        ({"model": OTHERS, "state_dict": OURS}, "state_dict", "model"),
        ({"state_dict": under("model.") | under("ema.module.", OTHERS)}, "state_dict.model", "ema"),
        (OURS | under("ema.", OTHERS), "no prefix", "ema"),
    ],
)
def test_the_usual_weights_are_announced_beside_others(load, content, taken, other):
    with pytest.warns(CalibrationWarning, match=f"'{taken}' were taken.*{other}.*weights_key="):
        first = load(content)
    assert_close(first.module.state_dict(), OURS)
    assert_close(load(earlier=Provenance(weights_key=first.weights_key)).module.state_dict(), OURS)
    second = load(weights_key=other)
    assert_close(second.module.state_dict(), OTHERS)
    assert_close(load(earlier=Provenance(weights_key=second.weights_key)).module.state_dict(), OTHERS)


@pytest.mark.parametrize(
    "content", [{"teacher": OTHERS, "student": OURS}, {"state_dict": under("teacher.", OTHERS) | under("student.")}]
)
def test_sets_that_fit_equally_well_need_a_key(load, content):
    with pytest.raises(ValueError, match="several sets.*weights_key="):
        load(content)
    with pytest.raises(ValueError, match="under 'pupil'.*student"):
        load(weights_key="pupil")
    assert_close(load(weights_key="student").module.state_dict(), OURS)


def test_layers_outside_the_prefix_are_never_dropped_in_silence(load):
    with pytest.raises(ValueError, match="'head.weight', which would fit after"):
        load(under("backbone.") | under("head.", nn.Linear(3, 2).state_dict()))
    with pytest.warns(CalibrationWarning, match="'temperature', which are left out"):
        load(under("net.") | {"temperature": torch.ones(1)})
    assert_close(load(weights_key="net").module.state_dict(), OURS)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_kinds_of_file_are_named(load, tmp_path):
    torch.jit.save(torch.jit.script(network()), tmp_path / "w.pt")
    with pytest.raises(ValueError, match="TorchScript"):
        load()
    torch.save(OURS, tmp_path / "w.pt", pickle_protocol=4)
    with pytest.raises(ValueError, match="pickle protocol"):
        load()


def test_a_key_needs_a_checkpoint():
    with pytest.raises(ValueError, match="Give the checkpoint as weights="):
        load_model(network(), weights_key="ema")


@pytest.mark.parametrize("is_zip", [True, False])
def test_plain_objects_beside_the_weights(tmp_path, is_zip):
    settings = {
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "recent": collections.deque([1.0], maxlen=3),
        "random": np.random.RandomState(0).get_state(),
        "args": argparse.Namespace(out=pathlib.Path("runs"), img_size=np.int64(96), mean=np.array([0.1, 0.2, 0.3])),
        "std": np.float32(0.25),
        "classes": np.array(["b", "a", "c"]),
    }
    if is_zip:
        settings |= {"when": datetime.datetime(2020, 1, 1), "torch": torch.__version__, "loss": nn.CrossEntropyLoss()}
    record = record_of(tmp_path, settings, _use_new_zipfile_serialization=is_zip)
    assert (record.size, record.mean, record.std) == ((96, 96), (0.1, 0.2, 0.3), (0.25,))
    assert record.classes == ["b", "a", "c"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_nothing_that_the_file_names_is_run(load, tmp_path):
    mark = str(tmp_path / "mark.npy")
    with pytest.raises(ValueError, match="io.open"):
        load({"model": OURS, "extra": Calls(open, mark, "w")})
    assert_close(load({"model": OURS, "extra": Calls(np.save, mark, [1])}).module.state_dict(), OURS)
    assert not pathlib.Path(mark).exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"config": {"data": {"input_size": [3, 64, 96]}}}, {"size": (64, 96)}),
        ({"IMG_SIZE": (64, 96, 3)}, {"size": (64, 96)}),
        ({"mean": torch.full((1, 3, 1, 1), 127.5), "std": [51]}, {"mean": (0.5,), "std": (0.2,)}),
        ({"class_to_idx": {"b": 1, "a": 2, "c": 0}}, {"classes": ["c", "b", "a"]}),
        ({"id2label": {"1": "b", "0": "a"}}, {"classes": ["a", "b"]}),
        ({"classes": 3, "metrics": {"mean": 0.9}}, {"classes": None, "mean": None}),
        ({"img_size": 96, "args": {"image_size": 64}}, {"size": None}),
        ({"args": {"img_size": "auto"}}, {"size": None, "ignored": ["img_size='auto'"]}),
    ],
)
def test_what_is_recorded(tmp_path, settings, expected):
    record = record_of(tmp_path, settings)
    assert {name: getattr(record, name) for name in expected} == expected


def test_the_metadata_of_safetensors(tmp_path):
    metadata = {"img_size": "96", "mean": "(0.1, 0.2, 0.3)", "std": "0.5,0.5,0.5", "classes": "['b', 'a']"}
    safetensors.torch.save_file(OURS, tmp_path / "w.safetensors", metadata)
    record = Checkpoint.at(tmp_path / "w.safetensors").record
    assert (record.size, record.mean, record.std, record.classes) == ((96, 96), (0.1, 0.2, 0.3), (0.5,), ["b", "a"])


def test_the_processor_saved_with_the_weights_is_used(tmp_path):
    model, processor = hf.vit()
    base = hf.saved(tmp_path / "base", model, processor)
    processor.image_mean = [0.1, 0.2, 0.3]
    tuned = load_model(base, hf.saved(tmp_path / "tuned", model, processor))
    assert (tuned.preprocessor.record["image_mean"], tuned.preprocessor.warnings) == ([0.1, 0.2, 0.3], [])
    (warning,) = load_model(base, hf.saved(tmp_path / "bare", model)).preprocessor.warnings
    assert "does not record the size or the normalisation" in warning


@pytest.mark.slow
def test_what_lightning_writes(load, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, image_size, mean, std, folder, class_names):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(1)
            self.loss = nn.CrossEntropyLoss(torch.ones(3))

        def training_step(self, batch):
            return self.loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(12, np.array([0.5] * 3), 0.25, tmp_path, ["b", "a", "c"])
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, default_root_dir=tmp_path)
        trainer.fit(task, torch.utils.data.DataLoader([(torch.rand(3, 12, 12), 1)] * 2, 2))
        trainer.save_checkpoint(tmp_path / "w.pt")
    loaded = load()
    assert_close(loaded.module.state_dict(), task.net.state_dict())
    assert (loaded.preprocessor.record["input_size"], loaded.preprocessor.record["std"]) == ([3, 12, 12], [0.25] * 3)
    assert (loaded.recorded_classes, loaded.preprocessor.warnings) == (["b", "a", "c"], [])


@pytest.mark.slow
def test_what_the_trainer_of_transformers_writes(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    base = hf.saved(tmp_path / "base", hf.bert(), hf.tokenizer())
    model = hf.bert(seed=1)
    model.config.id2label = {0: "up", 1: "down"}
    model.config.label2id = {"up": 0, "down": 1}
    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [2, 5, 3], "labels": 1}] * 2).train()
    model.save_pretrained(tmp_path / "shards", max_shard_size=2000)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1

    for weights in ("run/checkpoint-1", "run/checkpoint-1/model.safetensors", "shards"):
        loaded = load_model(base, tmp_path / weights)
        assert_close(loaded.module.state_dict(), model.state_dict())
        assert loaded.class_names == ["up", "down"]
    with pytest.raises(FileNotFoundError, match="'checkpoint-1'"):
        load_model(base, tmp_path / "run")
    next((tmp_path / "shards").glob("*.safetensors")).unlink()
    with pytest.raises(FileNotFoundError, match="lacks the shards"):
        load_model(base, tmp_path / "shards")
