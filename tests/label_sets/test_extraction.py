"""Extraction of many labels a row: where the task comes from, and that every kind of data gives the same matrix."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from extract import Extractor, extract_activations
from skprobe import MultiLabelCalibrator, load_cache
from skprobe.messages import CalibrationWarning
from skprobe.metrics import scorer
from skprobe.reading import reading_lines
from tests import hugging_face as hf

NAMES = ["joy", "anger", "love"]
INPUTS = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
Y = np.random.default_rng(0).integers(0, 2, (20, 3))
LISTS = [[NAMES[column] for column in np.flatnonzero(row)] for row in Y]
NUMBERS = [np.flatnonzero(row).tolist() for row in Y]
FRAME = pd.DataFrame(Y, columns=NAMES)[["love", "joy", "anger"]]
TEXTS = hf.texts(20)


def network(*ending, n_outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, n_outputs), *ending)


def tagger():
    return hf.bert(id2label=dict(enumerate(NAMES)), problem_type="multi_label_classification"), hf.tokenizer()


def extracted(model, data, out=None, **options):
    return extract_activations(model, data, out, **{"batch_size": 6, "progress": False} | options)


class Stream(IterableDataset):
    def __init__(self):
        self.rows = zip(INPUTS, torch.tensor(Y), strict=True)

    def __iter__(self):
        return self.rows


DATA = {
    "array": lambda: (INPUTS, Y),
    "tensor": lambda: (INPUTS, torch.tensor(Y).bool()),
    "sparse": lambda: (INPUTS, sparse.csr_array(Y)),
    "frame": lambda: (INPUTS, FRAME),
    "lists of names": lambda: (INPUTS, LISTS),
    "cells": lambda: (INPUTS, [",".join(row) for row in LISTS]),
    "items with tensors": lambda: list(zip(INPUTS, torch.tensor(Y).float(), strict=True)),
    "items with lists": lambda: list(zip(INPUTS, Y.tolist(), strict=True)),
    "items with numbers": lambda: [{"input": x, "labels": row} for x, row in zip(INPUTS, NUMBERS, strict=True)],
    "items with an index": lambda: list(zip(INPUTS, Y, range(20), strict=True)),
    "loader": lambda: DataLoader(list(zip(INPUTS, Y, strict=True)), batch_size=3, shuffle=True),
    "stream that is read once": Stream,
}


@pytest.mark.parametrize("kind", DATA)
def test_a_final_sigmoid_gives_the_task_for_any_data(kind):
    X, y = extracted(network(nn.Sigmoid()), DATA[kind](), classes=NAMES)
    assert X.schema.task == "multilabel"
    assert y.dtype == np.int8
    assert_array_equal(y, Y)
    assert_allclose(X.logits, network()(INPUTS).detach(), atol=1e-6)


@pytest.mark.parametrize("kind", [kind for kind in DATA if kind != "cells"])
def test_many_labels_are_refused_as_classes(kind):
    with pytest.raises(ValueError, match="task='multilabel'"):
        extracted(network(), DATA[kind]())


def test_joined_sigmoids_are_not_taken_for_logits():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = network()

        def forward(self, x):
            return torch.stack([logit.sigmoid() for logit in self.body(x).T], dim=1)

    X, _ = extracted(Heads(), (INPUTS, Y))
    assert X.schema.task == "multilabel"
    assert_allclose(X.logits, network()(INPUTS).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        (network(nn.Sigmoid()), "classes", "several sigmoids"),
        (network(nn.Softmax(1)), "multilabel", "sum to 1"),
        (network(n_outputs=1), "multilabel", "one output"),
    ],
)
def test_a_task_that_contradicts_the_model_is_refused(model, task, message):
    with pytest.raises(ValueError, match=message):
        extracted(model, (INPUTS, None), task=task)


def test_ignore_label_is_refused():
    with pytest.raises(ValueError, match="ignore_label="):
        extracted(network(nn.Sigmoid()), (INPUTS, Y), ignore_label=255)


def test_items_may_have_an_index_and_name_the_columns():
    items = [(x, row, index) for index, (x, row) in enumerate(zip(INPUTS, LISTS, strict=True))]
    X, y = extracted(network(), items, task="multilabel")
    assert X.class_names == sorted(NAMES)
    assert_array_equal(y, Y[:, np.argsort(NAMES)])


def test_a_short_last_batch_is_read_like_the_first():
    items = list(zip(INPUTS[:3], [[1], [], [0, 1]], strict=True))
    _, y = extracted(network(n_outputs=2), items, task="multilabel", batch_size=2)
    assert y.tolist() == [[0, 1], [0, 0], [1, 1]]


def test_a_cache_keeps_missing_labels_and_is_not_extracted_twice(tmp_path, capsys):
    labels = Y.astype(float)
    labels[3, 1] = np.nan
    np.savez(tmp_path / "data.npz", X=INPUTS.numpy(), y=labels)
    for _ in range(2):
        extracted(network(), tmp_path / "data.npz", tmp_path / "cache.h5", task="multilabel", progress=True)
    X, y = load_cache(tmp_path / "cache.h5")
    assert_array_equal(y, np.nan_to_num(labels, nan=-1))
    assert "1 of 60 are missing" in "\n".join(reading_lines(X.schema))
    assert "already finished" in capsys.readouterr().err
    assert extracted(network(), (INPUTS, Y), like=X)[0].schema.task == "multilabel"


@pytest.mark.filterwarnings("ignore:The network's logits are no higher")
def test_the_word_for_no_label_is_recorded_for_later_steps():
    cells = ["|".join(row) or "No Finding" for row in LISTS]
    options = {"classes": NAMES, "task": "multilabel", "unknown": "No Finding", "progress": False}
    X, _ = extracted(network(), (INPUTS, cells), **options)
    assert "No Finding" in cells
    assert_array_equal(extracted(network(), (INPUTS, cells), like=X)[1], Y)
    pipeline = make_pipeline(Extractor(network(), **options), MultiLabelCalibrator(method="pooled")).fit(INPUTS, cells)
    assert scorer("nll")(pipeline, INPUTS, cells) == scorer("nll")(pipeline, INPUTS, Y)


def test_a_stopped_run_resumes(tmp_path, capsys):
    class Failing(list):
        stop = 17

        def __getitem__(self, row):
            if row == self.stop:
                raise OSError("The disk has gone.")
            return super().__getitem__(row)

    items = Failing(zip(INPUTS, NUMBERS, strict=True))
    with pytest.raises(OSError, match="disk"):
        extracted(network(), items, tmp_path / "cache.h5", task="multilabel")
    items.stop = None
    _, y = extracted(network(), items, tmp_path / "cache.h5", task="multilabel", progress=True)
    assert "Resuming after" in capsys.readouterr().err
    assert_array_equal(y, Y)


def test_labels_are_dropped_with_their_logits():
    X, y = extracted(network(nn.Sigmoid()), (INPUTS, FRAME[["love", "joy"]]), classes=NAMES, keep_classes="present")
    assert X.class_names == ["joy", "love"]
    assert_array_equal(y, Y[:, [0, 2]])
    assert_allclose(X.logits, network()(INPUTS).detach()[:, [0, 2]], atol=1e-6)


TABLES = {
    "columns.csv": lambda: FRAME.assign(text=TEXTS, stars=3),
    "cells.csv": lambda: pd.DataFrame({"text": TEXTS, "labels": ["|".join(row) for row in LISTS]}),
    "lists.csv": lambda: pd.DataFrame({"text": TEXTS, "tags": LISTS}),
    "lists.parquet": lambda: pd.DataFrame({"text": TEXTS, "labels": NUMBERS}),
    "lists.jsonl": lambda: pd.DataFrame({"text": TEXTS, "labels": LISTS}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_texts(tmp_path, name):
    path = tmp_path / name
    frame = TABLES[name]()
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    model = tagger()
    X, y = extracted(model, path)
    assert X.class_names == NAMES
    assert_array_equal(y, Y)
    assert_allclose(X.logits, hf.own_logits(model[0], TEXTS), atol=1e-5)


def test_the_numbers_of_a_dataset_follow_its_own_names():
    datasets = pytest.importorskip("datasets")
    own = sorted(NAMES)
    data = datasets.Dataset.from_dict({"text": TEXTS, "labels": [list(map(own.index, row)) for row in LISTS]})
    data = data.cast_column("labels", datasets.Sequence(datasets.ClassLabel(names=own)))
    assert_array_equal(extracted(tagger(), data)[1], Y)
    assert_array_equal(extracted(tagger(), list(zip(TEXTS, torch.tensor(Y), strict=True)))[1], Y)


def test_a_table_of_images_for_a_network_that_ends_in_sigmoids(tmp_path):
    names = [f"{row}.png" for row in range(20)]
    for name, picture in zip(names[1:], hf.pictures(19), strict=True):
        picture.save(tmp_path / name)
    FRAME.assign(path=names, age=range(40, 60)).to_csv(tmp_path / "scans.csv", index=False)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), network(nn.Sigmoid()))
    with pytest.warns(CalibrationWarning) as caught:
        X, y = extracted(
            model, tmp_path / "scans.csv", tmp_path / "cache.h5", skip_bad=True, augment="mirror", mean=0, std=1
        )
    assert any("0.png" in str(warning.message) for warning in caught)
    assert X.class_names == list(FRAME)
    assert_array_equal(y, FRAME.to_numpy()[1:].repeat(2, axis=0))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_extractor_of_a_multi_label_mlp():
    model = MLPClassifier(5, max_iter=5, random_state=0).fit(INPUTS.numpy(), Y[:, :2])
    X = Extractor(model).fit_transform(INPUTS.numpy(), pd.DataFrame(Y[:, :2], columns=NAMES[:2]))
    assert (X.schema.task, X.class_names) == ("multilabel", NAMES[:2])
    assert_allclose(expit(X.logits), model.predict_proba(INPUTS.numpy()), atol=1e-6)


def test_labels_in_another_order_are_noticed():
    inputs = torch.randn(200, 4, generator=torch.Generator().manual_seed(1))
    with pytest.warns(CalibrationWarning, match="NEAR CHANCE"):
        extracted(network(nn.Sigmoid()), (inputs, np.random.default_rng(0).integers(0, 2, (200, 3))))
