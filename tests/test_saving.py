"""`save` and `load` keep a calibrator whole, and refuse a file that is damaged or is not ours."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from extract import extract_activations
from skprobe import Blockwise, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator, load, load_cache, save
from skprobe.calibrators.catalogue import METHODS, make_calibrator
from skprobe.storage import hdf5
from tests.synthetic import images, margin_rows, rebuilt, trained_cnn

ANIMALS = np.array(["dog", "cät", "owl", "ant"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calibrator.h5"


def round_trip(calibrator, path, X):
    save(calibrator, path)
    loaded = load(path)
    assert type(loaded) is type(calibrator)
    assert_array_equal(loaded.predict_log_proba(X), calibrator.predict_log_proba(X))
    assert_array_equal(loaded.predict(X), calibrator.predict(X), strict=True)
    return loaded


@pytest.mark.parametrize(
    ("method", "label_type"), [*((method, "text") for method in METHODS), ("probe", "numbers"), ("probe", "objects")]
)
def test_every_calibrator_comes_back(method, label_type, holdout, unseen, path):
    X, y = holdout
    new_rows = unseen[0][:200]
    labels = {"numbers": np.arange(4), "text": ANIMALS, "objects": ANIMALS.astype(object)}[label_type]
    calibrator = make_calibrator(method).set_params(classes=labels).fit(X, labels[y])
    loaded = round_trip(calibrator, path, new_rows)
    assert_array_equal(clone(loaded).fit(X, labels[y]).predict_proba(new_rows), calibrator.predict_proba(new_rows))


def test_frozen_probes_are_stored_once_and_keep_their_guard(train, holdout, unseen, path):
    frozen = FrozenEstimator(LinearProbes(device="cpu").fit(*train))
    loaded = round_trip(ProbeScalingCalibrator(probes=frozen).fit(*holdout), path, unseen[0])
    assert loaded.probes.estimator is loaded.probes_
    with pytest.raises(ValueError, match="trained on"):
        loaded.fit(*train)
    for first in (frozen, LinearProbes()):
        round_trip(make_pipeline(first, ProbeScalingCalibrator()).fit(*holdout), path, unseen[0])


def test_what_json_lacks(holdout, unseen, path):
    X, y = margin_rows(4)
    with pytest.warns(UserWarning, match="chance"):
        always_wrong = TemperatureCalibrator().fit(X, 1 - y)
    assert round_trip(always_wrong, path, X).temperature_ == np.inf
    calibrator = ProbeScalingCalibrator(cv=KFold(3)).fit(*holdout)
    with pytest.warns(UserWarning, match="cv is an object"):
        round_trip(calibrator, path, unseen[0])


def test_it_keeps_where_the_activations_came_from(path):
    X, y = extract_activations(trained_cnn(), images(200), classes=["a", "b", "c"])
    loaded = round_trip(ProbeScalingCalibrator().fit(X[:150], y[:150]), path, X[150:])
    assert loaded.schema_ == X.schema
    with pytest.raises(ValueError, match="class names"):
        loaded.predict(rebuilt(X, class_names=["b", "a", "c"]))


def test_what_cannot_be_saved_is_named_and_harms_nothing(holdout, path):
    path.write_text("the old one")
    pipeline = make_pipeline(Blockwise(StandardScaler()), ProbeScalingCalibrator()).fit(*holdout)
    with pytest.raises(TypeError, match="Blockwise cannot be saved.*joblib"):
        save(pipeline, path)
    with pytest.raises(NotFittedError):
        save(TemperatureCalibrator(), path)
    with pytest.raises(TypeError, match="then a path"):
        save(path, pipeline)
    assert [file.read_text() for file in path.parent.iterdir()] == ["the old one"]


def test_a_file_cannot_name_code(holdout, path):
    save(TemperatureCalibrator().fit(*holdout), path)
    with h5py.File(path, "r+") as file:
        header = json.loads(file["header"][()])
        header["calibrator"]["estimator"]["class"] = "load_cache"
        del file["header"]
        file["header"] = np.bytes_(json.dumps(header))
        file.attrs["header_checksum"] = np.uint64(hdf5.checksum(json.dumps(header).encode()))
    with pytest.raises(ValueError, match="'load_cache' .* not an estimator"):
        load(path)


def test_the_two_kinds_of_file_are_told_apart(holdout, path, tmp_path):
    save(TemperatureCalibrator().fit(*holdout), path)
    extract_activations(trained_cnn(), images(30), tmp_path / "cache.h5")
    with pytest.raises(ValueError, match="is a calibrator, not a cache"):
        load_cache(path)
    with pytest.raises(ValueError, match="is a cache, not a calibrator"):
        load(tmp_path / "cache.h5")


@pytest.mark.parametrize("reader", ["cache", "calibrator"])
@pytest.mark.parametrize("n_trials", [90])
def test_a_damaged_file_gives_an_error_or_the_right_result(reader, tmp_path, n_trials):
    """benchmarks/test_exports.py runs many more trials."""
    X, y = extract_activations(trained_cnn(), images(70), tmp_path / "cache", max_features=16)
    save(ProbeScalingCalibrator().fit(X[:60], y[:60]), tmp_path / "calibrator")

    def read(path):
        if reader == "calibrator":
            return load(path).predict_proba(X[60:])
        found, labels = load_cache(path)
        return np.column_stack([found.to_numpy(), labels])

    original = (tmp_path / reader).read_bytes()
    expected = read(tmp_path / reader)
    refused = 0
    random = np.random.default_rng(0)
    for trial in range(n_trials):
        data = bytearray(original)
        position = int(random.integers(len(original)))
        if trial % 6 == 0:
            del data[position:]
        elif trial % 6 == 1:
            data[position : position + 8] = b"\xff" * 8
        else:
            data[position] ^= 1 << int(random.integers(8))
        (tmp_path / f"{trial}.h5").write_bytes(data)
        try:
            found = read(tmp_path / f"{trial}.h5")
        except ValueError as error:
            refused += 1
            assert "damaged" in str(error)  # noqa: PT017
        else:
            assert_array_equal(found, expected)
    assert refused > n_trials / 2


@pytest.mark.parametrize("stand_in", ["huge", "external"])
def test_a_dataset_must_lie_in_the_file(stand_in, holdout, path, tmp_path):
    save(TemperatureCalibrator().fit(*holdout), path)
    save(TemperatureCalibrator().fit(*holdout), tmp_path / "other.h5")
    with h5py.File(path, "r+") as file:
        del file["arrays/0"]
        if stand_in == "huge":
            file.create_dataset("arrays/0", (10**12,), "f8", chunks=(1000,))
        else:
            file["arrays/0"] = h5py.ExternalLink(tmp_path / "other.h5", "arrays/0")
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_a_prior_keeps_its_labels(holdout, unseen, path):
    prior = pd.Series(holdout[1]).value_counts() ** 2
    loaded = round_trip(ProbeScalingCalibrator(class_prior=prior, keep_top=True).fit(*holdout), path, unseen[0])
    assert loaded.class_prior == prior.to_dict()
