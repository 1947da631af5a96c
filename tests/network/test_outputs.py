"""Of several outputs, the logits are found, announced or asked for."""

import dataclasses
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import skprobe
from extract import Extractor, extract_activations
from extract.cli import app
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import load_model
from skprobe.network.logits import logits_in
from skprobe.serving.export import export_verified
from tests.exported import run_exported
from tests.synthetic import strict_about_warnings

pytestmark = strict_about_warnings("THE NETWORK IS NEAR CHANCE")

ROWS = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(30) % 3
Pair = namedtuple("Pair", "first second")
Named = namedtuple("Named", "early logits")


@dataclasses.dataclass(slots=True)
class Result:
    body: torch.Tensor
    scores: torch.Tensor


class Many(nn.Module):
    """Returns what `pick` makes of its tensors."""

    def __init__(self, pick, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.pick = pick
        self.one = nn.Linear(4, 8)
        self.two = nn.Linear(8, width)
        self.head = nn.Linear(width, 3)
        self.twin = nn.Linear(width, 3)
        self.wide = nn.Linear(width, 7)
        self.early = nn.Linear(8, 3)
        self.decoder = nn.Linear(3, 4)

    def tensors(self, x):
        low = self.one(x).relu()
        linear = self.two(low)
        features = linear.relu()
        z = self.head(features)
        others = {"twin": self.twin(features), "wide": self.wide(features), "early": self.early(low)}
        return SimpleNamespace(linear=linear, features=features, z=z, decoded=self.decoder(z), **others)

    def forward(self, x):
        return self.pick(self.tensors(x))


def extracted(model, data=(ROWS, LABELS), **options):
    return extract_activations(model, data, progress=False, device="cpu", **options)[0]


def own(model, name="z"):
    return getattr(model.tensors(ROWS), name).detach().numpy()


FOUND = {
    "features first": lambda t: (t.features, t.z),
    "linear features first": lambda t: (t.linear, t.z),
    "normalised features first": lambda t: [functional.normalize(t.features), t.z],
    "a map first": lambda t: (t.features.view(-1, 1, t.features.shape[1]), t.z),
    "dict": lambda t: {"features": t.linear, "pred": t.z},
    "out is features": lambda t: {"out": t.linear, "cls": t.z},
    "loss": lambda t: (t.z.mean(), t.z),
    "loss of shape (1,)": lambda t: (t.z.mean()[None], t.z),
    "namedtuple": lambda t: Pair(t.features, t.z),
    "dataclass": lambda t: Result(t.features, t.z),
    "namespace": lambda t: SimpleNamespace(a=t.features, b=t.z),
    "nested": lambda t: ([t.linear, t.features], {"heads": (None, t.z)}),
    "called logits": lambda t: Named(t.twin, t.z),
    "called aux": lambda t: {"aux": t.twin, "main": t.z},
    "probabilities": lambda t: (t.features, t.z.softmax(1)),
    "logits first": lambda t: (t.z, t.features),
    "and their softmax": lambda t: (t.z, t.z.softmax(1), t.z.argmax(1)),
    "and a projection": lambda t: (t.z, t.wide),
}


@pytest.mark.parametrize("width", [2, 3, 16])
@pytest.mark.parametrize("case", FOUND)
def test_the_logits_are_found_and_give_the_blocks_of_a_plain_model(case, width):
    model = Many(FOUND[case], width)
    X = extracted(model)
    assert_allclose(X.logits, own(model), atol=1e-6)
    assert_allclose(X.to_numpy(), extracted(Many(lambda t: t.z, width)).to_numpy(), atol=1e-6)


def test_labels_that_come_with_the_items_tell_the_logits_too():
    model = Many(lambda t: (t.linear, t.z), width=2)
    X = extracted(model, TensorDataset(ROWS, LABELS.sort().values), batch_size=4)
    assert_allclose(X.logits, own(model), atol=1e-6)


@pytest.mark.parametrize("other", ["early", "twin", "decoded"])
def test_a_first_output_that_has_a_rival_is_announced(other):
    model = Many(lambda t: (t.z, getattr(t, other)))
    with pytest.warns(CalibrationWarning, match="The output '0' is taken as the logits.*output="):
        X = extracted(model)
    assert_allclose(X.logits, own(model), atol=1e-6)
    assert "logits_at" not in X.schema.origin
    assert extracted(model, output=0).schema == X.schema


@pytest.mark.parametrize(
    "pick",
    [
        lambda t: (t.wide, t.z),
        lambda t: (t.features, t.z, t.twin),
        lambda t: (t.z.softmax(1).amax(1), t.z),
    ],
    ids=["projection", "two heads", "confidence"],
)
def test_an_unclear_choice_is_refused_and_the_advice_works(pick):
    model = Many(pick)
    with pytest.raises(ValueError, match=r"'0' of shape \(3,.*'1' of shape \(3, 3\).*output="):
        extracted(model)
    with pytest.raises(ValueError, match="output="):
        Extractor(model).fit(ROWS, LABELS)
    assert_allclose(extracted(model, output=1).logits, own(model), atol=1e-6)
    assert_allclose(Extractor(model, output=1).fit_transform(ROWS, LABELS).logits, own(model), atol=1e-6)


def test_a_first_head_is_taken_before_a_deeper_one_which_is_named():
    model = Many(lambda t: (t.early, t.z))
    with pytest.warns(CalibrationWarning, match="'0' is taken as the logits, though '1' lies deeper.*output="):
        X = extracted(model)
    assert_allclose(X.logits, own(model, "early"), atol=1e-6)
    assert_allclose(extracted(model, output=1).logits, own(model), atol=1e-6)


def test_a_head_too_narrow_for_the_labels_does_not_displace_the_first():
    model = Many(lambda t: (t.wide, t.z))
    with pytest.warns(CalibrationWarning, match="'0' is taken as the logits.*output="):
        X = extracted(model, (ROWS, torch.arange(30) % 5))
    assert_allclose(X.logits, own(model, "wide"), atol=1e-6)


def heads(t):
    return t.features, {"colour": t.z, "a.b": t.twin, 7: t.early}


@pytest.mark.parametrize(
    ("output", "name"), [("1.colour", "z"), ("-1.0", "z"), ("1.a.b", "twin"), ("1.7", "early"), ("1.-1", "early")]
)
def test_an_output_is_named_by_keys_and_indices(output, name):
    assert_allclose(extracted(Many(heads), output=output).logits, own(Many(heads), name), atol=1e-6)


@pytest.mark.parametrize(
    ("pick", "output", "cause"),
    [(heads, "colour", "returns .*'1.colour' of shape"), (heads, 1, "no tensor"), (lambda t: t.z, 1, "one tensor")],
)
def test_an_output_that_is_not_there_is_refused(pick, output, cause):
    with pytest.raises(ValueError, match=cause):
        extracted(Many(pick), output=output)


@pytest.fixture(scope="module")
def calibrator():
    X = extracted(Many(heads), output="1.a.b")
    return skprobe.TemperatureCalibrator().fit(X, np.r_[LABELS[:9], X.logits[9:].argmax(1)])


def test_like_repeats_the_output_and_another_is_refused(calibrator):
    model = Many(heads)
    assert_allclose(Extractor(model, like=calibrator).transform(ROWS).logits, own(model, "twin"), atol=1e-6)
    assert_allclose(extracted(model, like=calibrator, output="1.1").logits, own(model, "twin"), atol=1e-6)
    with pytest.raises(ValueError, match="like= were extracted from another"):
        extracted(model, like=calibrator, output="1.colour")
    with pytest.raises(ValueError, match="another of the model's outputs"):
        calibrator.predict_proba(extracted(model, output="1.colour"))


def test_serving_reads_the_same_output(calibrator):
    served = skprobe.CalibratedModel(Many(heads), calibrator)
    expected = calibrator.predict_proba(extracted(Many(heads), like=calibrator))
    assert_allclose(served(ROWS).softmax(1).detach(), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_export_reads_the_same_output(calibrator, tmp_path):
    export_verified(calibrator, load_model(Many(heads)), tmp_path / "m.pt2")
    expected = calibrator.predict_proba(extracted(Many(heads), like=calibrator))
    assert_allclose(torch.tensor(run_exported(tmp_path / "m.pt2", ROWS.numpy())).softmax(1), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("wrap", "route"),
    [(Pair, ("second",)), (Result, ("scores",)), (lambda a, b: (a, {7: b}), ("1", "7"))],
)
def test_fetching_an_output_compiles_whole(wrap, route):
    torch.compiler.reset()
    fetch = torch.compile(lambda x: logits_in(wrap(x, x + 1), route), fullgraph=True, backend="eager")
    assert torch.equal(fetch(ROWS), ROWS + 1)


def test_the_command_takes_an_output_and_tells_it_from_the_cache(tmp_path):
    np.savez(tmp_path / "data.npz", X=ROWS, y=LABELS)
    (tmp_path / "net.py").write_text(f"from {__name__} import Many, heads\ndef build(): return Many(heads)")
    command = [f"{tmp_path}/net.py:build", f"{tmp_path}/data.npz", "--output"]
    assert CliRunner().invoke(app, [*command, "1.7", "-o", f"{tmp_path}/a.h5"]).exit_code == 0
    assert_allclose(skprobe.load_cache(tmp_path / "a.h5")[0].logits, own(Many(heads), "early"), atol=1e-6)
    assert "-o holdout.h5" in CliRunner().invoke(app, [*command, "holdout.h5"]).output
