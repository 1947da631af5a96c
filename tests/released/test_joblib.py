"""Objects that the release dumped with joblib keep working. record.py made the files."""

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

import skprobe
from tests.released import examples
from tests.released.examples import CALIBRATORS, PROBES, RECORDS, VERSION1

# The records hold predictions for the few rows that were fitted on, which skprobe warns about.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

EXPECTED = dict(np.load(RECORDS / "dumped.npz"))
STORED = dict(np.load(VERSION1 / "expected.npz"))
SAVED_AND_SERVED = [name for name in CALIBRATORS if name not in ("blockwise", "search")]


def loaded(name):
    return joblib.load(RECORDS / f"{name}.joblib")


@pytest.fixture
def X():
    return examples.all_rows()[0]


@pytest.mark.parametrize("name", CALIBRATORS)
def test_a_calibrator_predicts_the_same(name, X):
    calibrator = loaded(name)
    classes = EXPECTED[f"{name}_classes"]
    assert_array_equal(calibrator.classes_, classes)
    assert_allclose(calibrator.predict_proba(X), EXPECTED[name], atol=1e-5)
    assert_array_equal(calibrator.predict(X), classes[EXPECTED[name].argmax(axis=1)])


@pytest.mark.parametrize("name", [*CALIBRATORS, *PROBES, "unfitted"])
def test_an_estimator_shows_itself_and_has_every_option(name):
    estimator = loaded(name)
    assert repr(estimator).startswith(f"{type(estimator).__name__}(")
    assert estimator.get_params().keys() == clone(estimator).get_params().keys()


@pytest.mark.parametrize("name", CALIBRATORS)
def test_a_calibrator_and_its_clone_refit_alike(name, X):
    calibrator = loaded(name)
    rows = examples.fitting_rows(name)
    fresh = clone(calibrator).fit(*rows)
    assert_array_equal(fresh.classes_, EXPECTED[f"{name}_classes"])
    assert_allclose(fresh.predict_proba(X).sum(axis=1), 1)
    assert_allclose(calibrator.fit(*rows).predict_proba(X), fresh.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("name", SAVED_AND_SERVED)
def test_a_calibrator_is_saved(name, X, tmp_path):
    skprobe.save(loaded(name), tmp_path / "calibrator.h5")
    assert_allclose(skprobe.load(tmp_path / "calibrator.h5").predict_proba(X), EXPECTED[name], atol=1e-5)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_a_calibrator_is_dumped_again(name, X, tmp_path):
    joblib.dump(loaded(name), tmp_path / "again.joblib")
    assert_allclose(joblib.load(tmp_path / "again.joblib").predict_proba(X), EXPECTED[name], atol=1e-5)


@pytest.mark.parametrize("name", SAVED_AND_SERVED)
def test_a_calibrator_is_served(name):
    served = skprobe.CalibratedModel(examples.network(), loaded(name))
    probabilities = served(torch.tensor(STORED["inputs"])).softmax(dim=1)
    assert served.class_names == ["dog", "cat", "owl"]
    columns = np.argsort(served.class_names) if name == "string_labels" else slice(None)
    assert_allclose(probabilities[:, columns], EXPECTED[name], atol=2e-3)


def test_a_search_keeps_its_scorer():
    assert loaded("search").score(*examples.all_rows()) == pytest.approx(EXPECTED["search_score"], abs=1e-5)


@pytest.mark.parametrize("kind", PROBES)
def test_probes_give_the_same_logits(kind):
    assert_allclose(examples.probe_logits(loaded(kind)), EXPECTED[kind], atol=1e-4)


@pytest.mark.parametrize("kind", PROBES)
def test_a_clone_of_probes_refits(kind):
    X, y = examples.all_rows()
    probes = clone(loaded(kind)).fit(X[examples.TRAINING], y[examples.TRAINING])
    assert_allclose(examples.probe_logits(probes), EXPECTED[kind], atol=1e-4)


@pytest.mark.parametrize("kind", PROBES)
def test_probes_refuse_their_training_rows(kind):
    calibrator = skprobe.ProbeScalingCalibrator(probes=FrozenEstimator(loaded(kind)))
    with pytest.raises(ValueError, match="trained on 40 of these 100"):
        calibrator.fit(*examples.all_rows())


def test_the_frozen_probes_of_a_calibrator_refuse_their_training_rows():
    with pytest.raises(ValueError, match="trained on 40 of these 100"):
        clone(loaded("frozen")).fit(*examples.all_rows())


def test_an_unfitted_calibrator_fits():
    X, y = examples.all_rows()
    assert_allclose(loaded("unfitted").fit(X, y).predict_proba(X), np.load(RECORDS / "fits.npz")["probe"], atol=1e-4)


@pytest.mark.parametrize("name", ["activations_in_memory", "activations_of_cache"])
def test_activations_hold_the_same_rows(name, monkeypatch):
    monkeypatch.chdir(VERSION1)  # The dump names its cache by a relative path.
    X = loaded(name)
    assert repr(X).startswith("Activations(34 rows")
    assert X.block_names == ["0", "1"]
    assert X.class_names == ["dog", "cat", "owl"]
    assert_array_equal(X.row_ids, np.arange(0, 100, 3))
    assert_array_equal(X[1:].to_numpy(), STORED["activations"][3::3])
    assert_allclose(loaded("probe").predict_proba(X), EXPECTED["probe"][::3], atol=1e-5)
