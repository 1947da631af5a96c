"""Rows of no class keep their own label from extraction on, and nothing takes them for rows of a class."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from typer.testing import CliRunner

import skprobe
from extract import Extractor, extract_activations
from extract.cli import app as extract_app
from skprobe import LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator, load_cache
from skprobe.cli import app
from skprobe.files.scores import ScoreOptions, read_scores
from skprobe.messages import CalibrationWarning
from skprobe.metrics import scorer
from skprobe.storage import hdf5
from tests.commands import FACTORY

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

CLASSES = ["cat", "owl", "pig"]
_RNG = np.random.default_rng(0)
Y = _RNG.choice([-1, 0, 1, 2], 400, p=[0.1, 0.3, 0.3, 0.3])
KNOWN = Y >= 0
NAMES = np.array([*CLASSES, "oos"])[Y]  # "oos" sorts between two classes.
INPUTS = (_RNG.normal(size=(400, 4)) + 2.5 * np.eye(4)[Y]).astype(np.float32)
VERSION_2_CACHE = Path(__file__).parent / "released" / "cache2" / "cache.h5"


def network():
    """Return a network whose logits are the first three inputs, where those are positive."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 3, bias=False))
    model[0].weight.data = torch.eye(4)
    model[2].weight.data = torch.eye(4)[:3]
    return model


def extracted(data, *arguments, **options):
    return extract_activations(network(), data, *arguments, **{"progress": False} | options)


def dataset(labels, classes=None):
    items = TensorDataset(torch.tensor(INPUTS), torch.tensor(labels))
    if classes is not None:
        items.classes = classes
    return items


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, NAMES.tolist(), strict=True)


def version_of(path):
    with h5py.File(path) as file:
        return file.attrs["format_version"]


@pytest.fixture(scope="module")
def rows():
    return extracted((INPUTS, NAMES), unknown="oos")


LISTED = dataset(np.array([0, 2, 3, 1])[Y], ["cat", "oos", "owl", "pig"])
SOURCES = {
    "names": ((INPUTS, NAMES), {"unknown": "oos"}),
    "another spelling": ((INPUTS, NAMES), {"unknown": "OOS"}),
    "minus one": ((INPUTS, Y), {"unknown": -1}),
    "a number as text": ((INPUTS, Y % 4), {"unknown": "3"}),
    "floats": ((INPUTS, Y.astype(float)), {"unknown": np.int64(-1)}),
    "numbers and a name": ((INPUTS, [*np.where(KNOWN, Y.astype(object), "oos")]), {"unknown": "oos"}),
    "stars": ((INPUTS, Y + 1), {"unknown": 0, "classes": [1, 2, 3]}),
    "a loader": (DataLoader(dataset(Y), batch_size=1), {"unknown": -1, "batch_size": 100}),
    "a listed name": (LISTED, {"unknown": "oos"}),
    "a listed number": (LISTED, {"unknown": 1}),
    "an unlisted number": (dataset(Y, CLASSES), {"unknown": -1}),
    "a stream": (Stream(), {"unknown": "oos", "classes": CLASSES}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_minus_one(name):
    data, options = SOURCES[name]
    X, y = extracted(data, **options)
    assert_array_equal(y, Y)
    assert X.schema.provenance.unknown == options["unknown"]


def test_a_folder_may_hold_them(tmp_path):
    for index, name in enumerate(["cat", "oos", "owl"]):
        (tmp_path / name).mkdir()
        Image.new("RGB", (2, 2), (index, 0, 0)).save(tmp_path / name / "a.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    X, y = extract_activations(model, tmp_path, image_size=2, mean=0, std=1, unknown="oos", progress=False)
    assert (X.class_names, y.tolist()) == (["cat", "owl"], [0, -1, 1])


@pytest.mark.parametrize("keep_classes", ["present", ["cat", "owl"]])
def test_they_need_no_kept_class(keep_classes):
    some = Y != 2
    X, y = extracted((INPUTS[some], NAMES[some]), classes=CLASSES, keep_classes=keep_classes, unknown="oos")
    assert X.class_names == ["cat", "owl"]
    assert_array_equal(y, Y[some])


def test_like_repeats_the_label_and_may_be_given_another(rows, recwarn):
    assert_array_equal(extracted((INPUTS, NAMES), like=rows)[1], Y)
    assert_array_equal(extracted((INPUTS, np.where(KNOWN, NAMES, "other")), like=rows, unknown="other")[1], Y)
    extracted((INPUTS[KNOWN], NAMES[KNOWN]), like=rows)
    assert not recwarn


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((INPUTS, NAMES), {}, "4 distinct labels.*give it as unknown="),
        ((INPUTS, NAMES), {"classes": CLASSES}, "match none.*give it as unknown="),
        ((INPUTS, Y), {}, "labelled '-1'.*give it as unknown="),
        ((INPUTS, NAMES), {"classes": CLASSES, "unknown": "Owl"}, "'Owl' is one of the classes"),
        ((INPUTS, Y), {"unknown": 2}, "2 is one of the classes"),
        (LISTED, {"classes": CLASSES, "unknown": 2}, "2 is one of the classes"),
        ((INPUTS, NAMES), {"unknown": ["oos", "other"]}, "must be one label"),
    ],
)
def test_errors_name_the_option(data, options, message):
    with pytest.raises(ValueError, match=message):
        extracted(data, **options)


def test_only_a_cache_with_such_rows_has_the_new_version(tmp_path):
    extracted((INPUTS, NAMES), tmp_path / "with.h5", unknown="oos")
    extracted((INPUTS, None), tmp_path / "unlabelled.h5", like=tmp_path / "with.h5")
    with pytest.warns(CalibrationWarning, match="No row has the label 'oss'"):
        extracted((INPUTS[KNOWN], NAMES[KNOWN]), tmp_path / "without.h5", unknown="oss")
    assert [version_of(tmp_path / f"{name}.h5") for name in ("with", "unlabelled", "without")] == [2, 1, 1]
    with pytest.raises(ValueError, match="Upgrade skprobe"), hdf5.opened(tmp_path / "with.h5", "cache", 1):
        pass


def test_a_stored_cache_of_version_2_opens():
    X, y = load_cache(VERSION_2_CACHE)
    assert (version_of(VERSION_2_CACHE), X.schema.provenance.unknown, X.class_names) == (2, "oos", CLASSES)
    assert_array_equal(y, Y[:40])


def test_an_unfinished_cache_resumes(tmp_path, capsys):
    extracted((INPUTS, NAMES), tmp_path / "whole.h5", unknown="oos")
    shutil.copy(tmp_path / "whole.h5", tmp_path / "cache.h5.partial")
    with h5py.File(tmp_path / "cache.h5.partial", "r+") as file:
        file["rows_done"][0] = 128
        file["labels"][128:] = 0
    _, y = extracted((INPUTS, NAMES), tmp_path / "cache.h5", unknown="oos", progress=True)
    assert "Resuming after 128 rows" in capsys.readouterr().err
    assert_array_equal(y, Y)


def test_the_commands_count_them_and_measure_accuracy_on_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(network(), "net.pt")
    Path("net.py").write_text(FACTORY)
    np.savez("data.npz", X=INPUTS, y=NAMES)
    accuracy = np.mean(INPUTS[KNOWN, :3].clip(0).argmax(axis=1) == Y[KNOWN])
    extraction = CliRunner().invoke(extract_app, "net.py:build data.npz -o cache.h5 --unknown oos")
    for result in (extraction, CliRunner().invoke(app, "info cache.h5")):
        assert f"{np.sum(~KNOWN)} rows of no class, labelled 'oos'" in result.output
        assert f"{accuracy:.4f}" in result.output


ESTIMATORS = {
    "temperature": TemperatureCalibrator,
    "matrix": skprobe.MatrixScalingCalibrator,
    "probe scaling": ProbeScalingCalibrator,
    "a class prior": lambda: ProbeScalingCalibrator(class_prior="uniform"),
    "probes as a step": lambda: make_pipeline(LinearProbes(), ProbeScalingCalibrator()),
    "memory probes": lambda: ProbeScalingCalibrator(probes=skprobe.MemoryProbes()),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_fit_is_that_of_the_other_rows(name, rows):
    X, y = rows
    fitted = ESTIMATORS[name]().fit(X, y)
    assert fitted.classes_.tolist() == [0, 1, 2]
    expected = ESTIMATORS[name]().fit(X[KNOWN], y[KNOWN]).predict_proba(X[~KNOWN])
    assert_allclose(fitted.predict_proba(X[~KNOWN]), expected, atol=1e-4)


def test_probes_in_a_pipeline_and_given_splits_take_them(rows):
    X, _ = rows
    probes = make_pipeline(skprobe.Blockwise(PCA(3)), LinearProbes())
    calibrator = ProbeScalingCalibrator(probes=probes, cv=list(KFold(3).split(Y)))
    assert calibrator.fit_predict_proba(X, NAMES).shape == (400, 3)
    assert calibrator.classes_.tolist() == CLASSES
    with pytest.raises(ValueError, match="All .* rows are of no class"):
        TemperatureCalibrator().fit(X[~KNOWN], Y[~KNOWN])


@pytest.mark.parametrize("name", ["nll", "accuracy", "ece", "smooth_ece", "aurc", "auc"])
def test_scores_are_those_of_the_other_rows(name, rows):
    X, y = rows
    calibrator = TemperatureCalibrator().fit(X, y)
    assert scorer(name)(calibrator, X, y) == pytest.approx(scorer(name)(calibrator, X[KNOWN], y[KNOWN]))
    assert calibrator.score(X, y) == pytest.approx(np.mean(calibrator.predict(X)[KNOWN] == y[KNOWN]))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (NAMES, {"unknown": "oos"}),
        (Y % 4, {"unknown": 3}),
        (np.array([-1, 1, 5, 9])[Y], {"unknown": 9, "classes": [-1, 1, 5]}),
    ],
)
def test_an_extractor_tells_the_next_step(labels, options, rows):
    pipeline = make_pipeline(Extractor(network(), **options), TemperatureCalibrator())
    expected = TemperatureCalibrator().fit(*rows)
    assert_allclose(pipeline.fit(INPUTS, labels).predict_proba(INPUTS), expected.predict_proba(rows[0]))
    some = np.isin(Y, [0, 1])
    assert pipeline.score(INPUTS[some], labels[some]) == expected.score(rows[0][some], Y[some])
    assert np.isfinite(cross_val_score(pipeline, INPUTS, labels, cv=2, scoring=scorer("nll"))).all()


@pytest.mark.parametrize(
    ("labels", "of_extractor", "of_policy"),
    [
        (NAMES, {"unknown": "oos"}, {"unknown": "oos"}),
        (NAMES, {"unknown": "oos"}, {}),
        (NAMES, {"classes": CLASSES}, {"unknown": "oos"}),
        (NAMES, {}, {"unknown": "oos"}),
        (Y, {}, {"unknown": -1}),
    ],
)
def test_either_step_of_a_pipeline_may_name_the_label(labels, of_extractor, of_policy):
    policy = skprobe.DecisionPolicy(TemperatureCalibrator(), max_error=0.1, **of_policy)
    pipeline = make_pipeline(Extractor(network(), **of_extractor), policy).fit(INPUTS, labels)
    is_accepted = policy.accept(pipeline[0].transform(INPUTS))
    assert policy.classes_.tolist() == np.unique(labels[KNOWN]).tolist()
    assert is_accepted.mean() > 0.5
    assert np.mean(pipeline.predict(INPUTS)[is_accepted] != labels[is_accepted]) < 0.1
    assert np.isfinite(scorer("nll")(pipeline, INPUTS, labels))


@pytest.mark.parametrize("classes", [CLASSES, None])
def test_a_label_that_no_step_knows_is_refused(classes):
    with pytest.raises(ValueError, match="'oos'.* give it as unknown="):
        make_pipeline(Extractor(network(), classes=classes), TemperatureCalibrator()).fit(INPUTS, NAMES)


def write_scores(path, header, labels):
    lines = [",".join([*map(str, row), str(label)]) for row, label in zip(INPUTS[:, :3], labels, strict=True)]
    path.write_text("\n".join([f"{header},label", *lines]))
    return path


@pytest.mark.parametrize(
    ("header", "labels", "unknown"), [("cat,owl,pig", NAMES, "oos"), ("z0,z1,z2", NAMES, "oos"), ("z0,z1,z2", Y, "-1")]
)
def test_a_score_file_may_hold_them(header, labels, unknown, tmp_path):
    path = write_scores(tmp_path / "scores.csv", header, labels)
    X, y = read_scores(path, ScoreOptions(logits=True, unknown=unknown))
    assert_array_equal(y, Y)
    assert_array_equal(read_scores(path, ScoreOptions(logits=True), like=X.schema)[1], Y)
    with pytest.raises(ValueError, match="If a label marks rows of no class"):
        read_scores(path, ScoreOptions(logits=True))


def test_a_policy_from_a_score_file_remembers_the_label(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scores(Path("scores.csv"), "cat,owl,pig", NAMES)
    fit = CliRunner().invoke(app, "fit scores.csv --logits --unknown oos --max-error 0.1 -o policy.h5")
    assert f"{np.sum(~KNOWN)} rows of no class, labelled 'oos'" in fit.output
    check = CliRunner().invoke(app, "check policy.h5 scores.csv --logits --json")
    assert json.loads(check.stdout)["measured"]["unknown"] == pytest.approx(np.mean(~KNOWN))


def test_a_score_files_label_is_checked(tmp_path):
    path = write_scores(tmp_path / "scores.csv", "cat,owl,pig", np.array(CLASSES)[Y])
    with pytest.raises(ValueError, match="'owl' is one of the classes"):
        read_scores(path, ScoreOptions(logits=True, unknown="owl"))
    with pytest.warns(CalibrationWarning, match="No row has the label 'oos'"):
        read_scores(path, ScoreOptions(logits=True, unknown="oos"))
