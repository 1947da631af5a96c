"""The same weights, in a model that is built otherwise."""

import warnings

import pytest
import torch
from torch import nn

from extract import extract_activations
from skprobe import CalibratedModel, ProbeScalingCalibrator, load, save
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import LoadedModel
from skprobe.serving.export import export_verified
from tests.synthetic import images

COMPLAINT = "gives other logits for the same input"
CHANGES = {"no pooling": {"pool": nn.Identity()}, "activation": {"activation": nn.Tanh}, "stride": {"stride": 2}}


def network(pool=None, activation=nn.ReLU, stride=1):
    torch.manual_seed(0)
    channels = images(1)[0].shape[1]
    stem = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), activation(), pool or nn.MaxPool2d(2))
    body = nn.Sequential(nn.Conv2d(8, 8, 3, stride, padding=1), activation())
    return nn.Sequential(stem, body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3, bias=False))


def rows_of(model, seed=0):
    inputs, _ = images(80, seed=seed)
    return extract_activations(model, (inputs, None), blocks=["0", "1"], max_features=8)[0]


def complaints(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [warning for warning in caught if COMPLAINT in str(warning.message)]


@pytest.fixture(scope="module")
def calibrator(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "calibrator.h5"
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # The network is untrained.
        save(ProbeScalingCalibrator().fit(rows_of(network()), images(80)[1]), path)
    return load(path)


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_announced_and_never_exported(change, calibrator, tmp_path):
    other = network(**CHANGES[change])
    assert complaints(lambda: CalibratedModel(other, calibrator))
    assert complaints(lambda: calibrator.predict_proba(rows_of(other, seed=1)))
    assert not complaints(lambda: CalibratedModel(other, calibrator, allow_other_weights=True))
    with pytest.warns(CalibrationWarning, match=COMPLAINT), pytest.raises(ValueError, match="not built as the one"):
        export_verified(calibrator, LoadedModel(other), tmp_path / "model.pt2")
    assert not (tmp_path / "model.pt2").exists()


def test_the_same_model_in_any_precision_is_not(calibrator):
    for same in (network(), network().double(), network().to(memory_format=torch.channels_last)):
        assert not complaints(lambda same=same: CalibratedModel(same, calibrator))
    assert not complaints(lambda: calibrator.predict_proba(rows_of(network(), seed=1)))


def test_the_users_hooks_stay_and_never_see_the_noise(calibrator):
    model, seen = network(), []
    model[0].register_forward_hook(lambda *args: seen.append(1))
    assert not complaints(lambda: CalibratedModel(model, calibrator))
    assert seen == []
    model(torch.from_numpy(images(2)[0]))
    assert seen == [1]


def test_a_model_that_draws_random_numbers_leaves_no_record():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    assert rows_of(network()).schema.provenance.noise_reference is not None
    with pytest.warns(CalibrationWarning, match="The model is random"):
        assert rows_of(network(pool=Noisy())).schema.provenance.noise_reference is None


class WithFeatures(nn.Module):
    """A network that returns its features before its logits."""

    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.body = network()[:-1]
        self.head = nn.Sequential(nn.Linear(8, 8), activation(), nn.Linear(8, 3))

    def forward(self, x):
        features = self.body(x)
        return features, self.head(features)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_the_logits_are_read_among_several_outputs():
    def rows(model):
        return extract_activations(model, (images(80)[0], None), output="1", max_features=8)[0]

    fitted = ProbeScalingCalibrator().fit(rows(WithFeatures()), images(80)[1])
    assert complaints(lambda: CalibratedModel(WithFeatures(nn.Tanh), fitted))
    assert complaints(lambda: fitted.predict_proba(rows(WithFeatures(nn.Tanh))))
    assert not complaints(lambda: CalibratedModel(WithFeatures(), fitted))

    # Version 0.2 recorded the first output alone.
    del fitted.schema_.provenance.noise_reference["chosen"]
    assert not complaints(lambda: CalibratedModel(WithFeatures(), fitted))
    assert not complaints(lambda: fitted.predict_proba(rows(WithFeatures())))
