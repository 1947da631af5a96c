import os

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from torch import nn

from extract import Extractor, extract_activations, model_cache
from skprobe import ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.metrics import scorer
from tests import hugging_face as hf

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

TEXTS = hf.texts(60)
LABELS = hf.labels_for(hf.own_logits(hf.bert(), TEXTS))


def mlp(n_classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, n_classes))


def points(n_rows=30):
    return np.random.default_rng(0).standard_normal((n_rows, 4), np.float32)


def counted(model):
    """A list that gains the size of each forward pass."""
    sizes = []
    model.register_forward_hook(lambda module, args, output: sizes.append(len(getattr(output, "logits", output))))
    return sizes


def test_it_gives_what_extraction_gives():
    options = {"tokenizer": hf.tokenizer(), "dtype": "float32", "batch_size": 4}
    expected, _ = extract_activations(hf.bert(), TEXTS, progress=False, **options)
    extractor = Extractor(hf.bert(), **options)
    for rows in ([3], [5, 3, 3, 9], [7], [8], range(60)):
        X = extractor.transform([TEXTS[row] for row in rows])
        expected.schema.check(X.schema)
        assert_allclose(X.to_numpy(), expected[list(rows)].to_numpy(), atol=1e-4)


def test_a_pipeline_fits_clones_and_survives_joblib(tmp_path):
    folder = hf.saved(tmp_path / "model", hf.bert(), hf.tokenizer())
    pipeline = make_pipeline(Extractor(folder), ProbeScalingCalibrator()).fit(TEXTS, LABELS)
    assert pipeline[-1].column_labels_.tolist() == ["positive", "negative"]  # The model's order, in y's spelling.
    new = ["good", *hf.texts(5, seed=1)]
    expected = pipeline.predict_proba(new)
    joblib.dump(pipeline, tmp_path / "pipeline.joblib")
    reloaded = joblib.load(tmp_path / "pipeline.joblib")
    assert_allclose(reloaded.predict_proba(new[:1]), expected[:1], atol=1e-3)
    assert_allclose(clone(pipeline).fit(TEXTS, LABELS).predict_proba(new), expected, atol=1e-6)
    other = clone(pipeline).set_params(extractor__blocks=["bert.pooler"])
    assert other.get_params()["extractor__blocks"] == other.fit(TEXTS, LABELS)[0].transform(new).block_names
    assert repr(other[0]).startswith("Extractor(blocks=['bert.pooler'],")


def test_cross_validation_loads_once_and_runs_each_row_once(monkeypatch):
    loads = []
    load = model_cache.load_for_extraction
    monkeypatch.setattr(model_cache, "load_for_extraction", lambda *args: loads.append(1) or load(*args))
    model = hf.bert()
    sizes = counted(model)
    Extractor(model, tokenizer=hf.tokenizer()).fit(TEXTS, LABELS)
    planning = sum(sizes)
    for cv in (3, LeaveOneOut()):
        sizes.clear()
        loads.clear()
        pipeline = make_pipeline(Extractor(model, tokenizer=hf.tokenizer()), TemperatureCalibrator())
        assert np.isfinite(cross_val_score(pipeline, TEXTS[:12], LABELS[:12], cv=cv, scoring=scorer("nll"))).all()
        assert (sum(sizes) - planning, len(loads)) == (12, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict({key: value + 1 for key, value in model.state_dict().items()}),
        lambda model: model[0].weight.data[0, 0].add_(1),
        lambda model: model.__setitem__(1, nn.LeakyReLU(0.5)),
    ],
)
@pytest.mark.parametrize("n_rows", [1, 30])
def test_a_changed_model_gives_no_stale_rows(change, n_rows):
    model = mlp()
    extractor = Extractor(model)
    X = np.abs(points(n_rows)) * [9, -1, 1, 1]
    before = extractor.transform(X).logits
    change(model)
    expected = model(torch.tensor(X).float()).detach()
    assert not np.allclose(before, expected)
    for each in (extractor, clone(extractor)):
        assert_allclose(each.transform(X).logits, expected, atol=1e-5)


def test_changed_files_give_no_stale_rows(tmp_path):
    model, processor = hf.vit()
    folder = hf.saved(tmp_path / "model", model, processor)
    images = hf.pictures(3)
    paths = [tmp_path / "a.bmp", tmp_path / "b.bmp"]
    for image, path in zip(images, paths, strict=False):
        image.save(path)
    extractor = Extractor(folder)
    expected = extractor.transform(images).logits
    assert_allclose(extractor.transform(paths).logits, expected[:2], atol=1e-5)

    status = paths[0].stat()
    images[2].save(paths[0])
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))  # Now only the content differs.
    assert_allclose(extractor.transform(list(map(str, paths))).logits, expected[[2, 1]], atol=1e-5)

    model.classifier.bias.data += 1
    model.save_pretrained(folder)
    assert_allclose(extractor.transform(images).logits, expected + 1, atol=1e-5)


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(model_cache, "MEMORY_BYTES", 3000)  # Ten rows.
    model = mlp()
    sizes = counted(model)
    extractor = Extractor(model)
    first = extractor.transform(points())
    sizes.clear()
    assert_allclose(extractor.transform(points()).logits, first.logits, atol=1e-6)
    assert sizes == [20]


def test_a_table_keeps_its_ids_and_groups():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": ["a", "b"], "review": TEXTS[:2], "group": [1, 1], "label": ["x", None]})
    X = Extractor(hf.bert(), tokenizer=hf.tokenizer()).transform(frame)
    assert_allclose(X.logits, hf.own_logits(hf.bert(), TEXTS[:2]), atol=1e-5)
    assert (X.row_ids.tolist(), X.groups.tolist()) == (["a", "b"], ["1", "1"])


def test_the_classes_that_are_present_come_from_the_fit():
    extractor = Extractor(mlp(), classes=["Owl", "Cat", "Dog"], keep_classes="present")
    X = extractor.fit(points(), ["dog", "owl"] * 15).transform(points(2))
    assert X.class_names == ["owl", "dog"]
    assert_array_equal(X.logits, Extractor(mlp()).transform(points(2)).logits[:, [0, 2]])


@pytest.mark.parametrize(
    ("options", "X", "y", "cause"),
    [
        ({}, "good film", None, r"in a list"),
        ({}, [], None, "empty"),
        ({}, ["good", None], None, "Row 1 holds None"),
        ({}, ["good", "bad"], ["positive", "POSITIVE"], "both as 'POSITIVE' and as 'positive'"),
        ({}, ["good", "bad"], ["positive", "neutral"], "match none.*'neutral'"),
        ({"classes": [1, 0]}, ["good", "bad"], [0, 1], "stand for the columns 1, 0"),
        ({"skip_bad": True}, ["good"], None, "no option 'skip_bad'"),
    ],
)
def test_bad_input_names_the_cause(options, X, y, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Extractor(hf.bert(), tokenizer=hf.tokenizer(), **options).fit(X, y)
