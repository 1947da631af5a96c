"""A cache gives back the rows that were extracted, and refuses to when its file is unfinished or damaged."""

import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from extract import extract_activations
from skprobe import TemperatureCalibrator, load_cache
from skprobe.storage.cache import reader
from tests.synthetic import images, small_cnn, trained_cnn


@pytest.fixture
def path(tmp_path):
    extract_activations(trained_cnn(), images(200), tmp_path / "cache.h5")
    return tmp_path / "cache.h5"


def test_plain_h5py_reads_it(path):
    X, y = load_cache(path)
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 1
        assert json.loads(file["header"][()])["blocks"] == [["0", 256], ["1", 54]]
        assert (file["blocks/1"].dtype, file["logits"].dtype, file["blocks/1"].chunks) == (np.float16, np.float32, None)
        assert_array_equal(file["blocks/1"], X.block("1"))
        assert_array_equal(file["logits"], X.logits)
        assert_array_equal(file["labels"], y)


def test_any_rows_in_any_order_equal_those_in_memory(path, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_BYTES", 1)
    in_memory, cached = extract_activations(trained_cnn(), images(200))[0], load_cache(path)[0]
    for rows in (np.random.default_rng(0).integers(200, size=300), slice(60, 131), slice(0), [199]):
        assert_array_equal(cached[rows].to_numpy(), in_memory[rows].to_numpy())


def test_a_view_outlives_a_change_of_folder_but_not_of_content(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    X = load_cache(path.name)[0][5:9]
    expected, stored = X.logits, pickle.dumps(X)
    monkeypatch.chdir("/")
    assert_array_equal(pickle.loads(stored).logits, expected)
    extract_activations(trained_cnn(), images(200, seed=1), path, force=True)
    for read in (lambda: X.logits, lambda: pickle.loads(stored)):
        with pytest.raises(ValueError, match="replaced"):
            read()


def test_changing_a_loaded_schema_leaves_the_next_load_alone(path):
    load_cache(path)[0].schema.provenance.pooling.clear()
    assert len(load_cache(path)[0].schema.provenance.pooling) == 2


def test_missing_and_foreign_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_cache(tmp_path / "none.h5")
    with pytest.raises(IsADirectoryError, match="folder"):
        load_cache(tmp_path)
    (tmp_path / "text.h5").write_text("hello")
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["logits"] = [1.0]
    for name in ("text.h5", "other.h5"):
        with pytest.raises(ValueError, match="not a skprobe cache"):
            load_cache(tmp_path / name)


def test_unfinished_and_newer_caches(path):
    with h5py.File(path, "r+") as file:
        file["rows_done"][0] = 128
    with pytest.raises(ValueError, match="unfinished: 128 of 200"):
        load_cache(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(ValueError, match="version 4, which is newer.*Upgrade"):
        load_cache(path)
    shutil.move(path, f"{path}.partial")
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_cache(path)


def test_truncated_and_altered_caches(path):
    X = load_cache(path)[0]
    X.to_numpy()
    with h5py.File(path, "r+") as file:
        file["blocks/1"][150, 0] += 1
    with pytest.raises(ValueError, match="damaged.*blocks/1.*row 128"):
        X.block("1")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_cache(path)


def test_activations_of_other_weights_are_refused(path):
    calibrator = TemperatureCalibrator().fit(*load_cache(path))
    with pytest.raises(ValueError, match="other network weights"):
        calibrator.predict(extract_activations(small_cnn(seed=1), (images(5)[0], None))[0])
