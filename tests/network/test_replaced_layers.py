"""A checkpoint whose head or first convolution was replaced is refused, with a factory that gives its logits."""

import textwrap

import pytest
import torch
from torch import nn

from skprobe.network.loading import load_model
from skprobe.terminal.command import plain_errors

timm, models = pytest.importorskip("timm"), pytest.importorskip("torchvision").models

BUILDERS = {
    "torchvision:shufflenet_v2_x0_5": lambda: models.shufflenet_v2_x0_5(num_classes=5),
    "torchvision:mnasnet0_5": lambda: models.mnasnet0_5(),
    "timm:resnet10t": lambda: timm.create_model("resnet10t"),
}
SHUFFLENET, MNASNET, RESNET = BUILDERS


def with_dropout(n_features):
    return nn.Sequential(nn.Dropout(), nn.Linear(n_features, 5))


def grey():
    return nn.Conv2d(1, 24, 3, 2, 1, bias=False)


def refusal(spec, layers, path):
    model = BUILDERS[spec]()
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer)
    torch.save(model.state_dict(), path)
    with pytest.raises(ValueError, match="The checkpoint") as caught:
        load_model(spec, path)
    return model.eval(), caught.value


@pytest.mark.parametrize(
    ("spec", "layers", "cause"),
    [
        (SHUFFLENET, {"fc": with_dropout(1024)}, "its head (fc), which"),
        (SHUFFLENET, {"conv1.0": grey()}, "its first convolution (conv1.0), which"),
        (SHUFFLENET, {"conv1.0": grey(), "fc": with_dropout(1024)}, "(conv1.0) and head (fc)"),
        (MNASNET, {"classifier.1": with_dropout(1280)}, "head (classifier.1)"),
        (MNASNET, {"classifier": nn.Linear(1280, 5)}, "head (classifier)"),
        (RESNET, {"fc": with_dropout(512)}, "head (fc)"),
    ],
)
def test_the_drafted_factory_gives_the_trained_logits(tmp_path, spec, layers, cause):
    model, error = refusal(spec, layers, tmp_path / "w.pt")
    assert cause in str(error)
    (tmp_path / "mynet.py").write_text(textwrap.dedent("\n".join(error.__notes__[1:])))
    loaded = load_model(f"{tmp_path}/mynet.py:build", tmp_path / "w.pt")
    x = torch.randn(2, 1 if "conv1.0" in layers else 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert torch.equal(loaded.module.eval()(x), model(x))
    assert loaded.class_names is None


def test_an_activation_is_left_to_the_user_and_the_terminal_keeps_the_lines(tmp_path, capsys):
    head = nn.Sequential(nn.Linear(1024, 8), nn.GELU(), nn.Linear(8, 5))
    _, error = refusal(SHUFFLENET, {"fc": head}, tmp_path / "w.pt")
    with pytest.raises(RuntimeError), plain_errors():
        raise error
    assert "\n        model.fc = nn.Sequential(nn.Linear(1024, 8), ..., nn.Linear(8, 5))\n" in capsys.readouterr().err


def test_other_differences_are_not_blamed_on_the_head(tmp_path):
    _, error = refusal(SHUFFLENET, {"fc": with_dropout(1024), "conv5": nn.Identity()}, tmp_path / "w.pt")
    assert "Name the architecture that it was trained with" in str(error)
