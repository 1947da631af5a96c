"""Files outlive changes to options, fitted attributes and pooling."""

import pickle
import sys
from dataclasses import replace

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from extract import extract_activations
from skprobe import Activations, BaseCalibrator, CalibratedModel, ProbeScalingCalibrator, load, register, save
from tests.synthetic import IN_SAMPLE, images, trained_cnn, with_provenance


class First(BaseCalibrator):
    stored = ("divisor_",)

    def fit_logits(self, logits, targets, weights):
        self.divisor_ = 4.0

    def calibrate(self, logits):
        return logits / self.divisor_


def invert(state):
    state["factor_"] = 1 / state.pop("divisor_")


class Second(BaseCalibrator):
    stored = ("factor_",)
    migrations = (invert,)

    def __init__(self, *, power=1, classes=None):
        self.power = power
        self.classes = classes

    def fit_logits(self, logits, targets, weights):
        self.factor_ = 0.5

    def calibrate(self, logits):
        return logits * self.factor_**self.power


@pytest.fixture
def install(monkeypatch):
    """Make a class the present version of Evolving."""

    def install(kind):
        kind.__name__ = kind.__qualname__ = "Evolving"
        monkeypatch.setattr(sys.modules[__name__], "Evolving", register(kind), raising=False)
        return kind

    return install


FORMATS = {
    "hdf5": (save, load),
    "pickle": (lambda value, path: path.write_bytes(pickle.dumps(value)), lambda path: pickle.loads(path.read_bytes())),
}


@pytest.mark.parametrize(("write", "read"), FORMATS.values(), ids=FORMATS)
def test_an_older_state_is_migrated_once_and_a_newer_one_is_refused(write, read, install, holdout, tmp_path):
    old = install(First)().fit(*holdout)
    write(old, tmp_path / "old")
    install(Second)
    migrated = read(tmp_path / "old")
    assert (type(migrated), migrated.power, migrated.factor_) == (Second, 1, 0.25)
    assert_array_equal(migrated.predict_proba(holdout[0]), old.predict_proba(holdout[0]))
    write(migrated, tmp_path / "new")
    assert read(tmp_path / "new").factor_ == 0.25
    install(First)
    with pytest.raises(ValueError, match="newer version") as refusal:
        read(tmp_path / "new")
    assert "damaged" not in str(refusal.value)


def with_pooling_field(X, value):
    pooling = [{**tap, "later_field": value} for tap in X.schema.provenance.pooling]
    schema = with_provenance(X.schema, pooling=pooling)
    return Activations.from_store(replace(X.store, schema=schema))


@pytest.mark.filterwarnings(f"ignore:{IN_SAMPLE}")
@pytest.mark.parametrize("off", [None, False])
def test_a_new_pooling_field_matters_only_when_it_is_on(off):
    model, (inputs, labels) = trained_cnn(), images(300)
    X, y = extract_activations(model, (inputs, labels), dtype="float32")
    old = ProbeScalingCalibrator().fit(X, y)
    assert_array_equal(old.predict_proba(with_pooling_field(X, off)), old.predict_proba(X))
    served = CalibratedModel(model, ProbeScalingCalibrator().fit(with_pooling_field(X, off), y))
    assert_allclose(served(torch.tensor(inputs)).softmax(dim=1), old.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match="other pooling"):
        old.predict_proba(with_pooling_field(X, "max"))
    with pytest.raises(ValueError, match="'later_field'.*Upgrade"):
        CalibratedModel(model, ProbeScalingCalibrator().fit(with_pooling_field(X, "max"), y))
