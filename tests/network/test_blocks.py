"""Which module calls are probed."""

import pytest
import torch
from torch import nn

from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs
from skprobe.network.plan import make_plan


def blocks_of(model, *shape, blocks="auto", **kwargs):
    example = Inputs((torch.rand(2, *shape),) if shape else (), kwargs)
    taps = make_plan(working_copy(model), example, blocks, 256).taps
    return [tap.name + (f"+{tap.activation}" if tap.activation else "") for tap in taps]


def staged(template, depths):
    return [template.format(stage, index) for stage, depth in depths.items() for index in range(depth)]


@pytest.fixture(scope="module")
def models():
    return pytest.importorskip("torchvision").models


@pytest.fixture(scope="module")
def resnet(models):
    return models.resnet18(num_classes=3)


def test_resnet(resnet):
    assert blocks_of(resnet, 3, 32, 32) == staged("layer{}.{}", {1: 2, 2: 2, 3: 2, 4: 2})


def test_vgg_is_probed_after_each_activation(models):
    with torch.device("meta"):  # Its own classifier has 120 million weights.
        vgg = models.VGG(nn.Identity(), init_weights=False)
    vgg.features = models.vgg.make_layers([4, "M", 8, 8, "M"], batch_norm=True)
    vgg.classifier = nn.Sequential(nn.Linear(392, 8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 3))
    assert blocks_of(vgg, 3, 16, 16) == ["features.2", "features.6", "features.9", "classifier.1"]


def test_torchvision_convnext(models):
    stages = [models.convnext.CNBlockConfig(8, 16, 2), models.convnext.CNBlockConfig(16, None, 3)]
    assert blocks_of(models.ConvNeXt(stages), 3, 32, 32) == staged("features.{}.{}", {1: 2, 3: 3})


@pytest.mark.slow
def test_torchvision_efficientnet(models):
    depths = {1: 1, 2: 2, 3: 2, 4: 3, 5: 3, 6: 4, 7: 1}
    assert blocks_of(models.efficientnet_b0(), 3, 32, 32) == staged("features.{}.{}", depths)


def test_torchvision_densenet(models):
    expected = [f"features.denseblock{number}" for number in (1, 2, 3)]
    assert blocks_of(models.DenseNet(4, (2, 3, 2), 8), 3, 32, 32) == expected


def test_torchvision_vit(models):
    expected = [f"encoder.layers.encoder_layer_{index}" for index in range(3)]
    assert blocks_of(models.VisionTransformer(16, 4, 3, 2, 8, 16), 3, 16, 16) == expected


def test_torchvision_swin(models):
    swin = models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4])
    assert blocks_of(swin, 3, 32, 32) == staged("features.{}.{}", {1: 2, 3: 2})


SWIN = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2)}
TIMM = {
    "resnet10t": ({}, staged("layer{}.{}", {1: 1, 2: 1, 3: 1, 4: 1})),
    "convnext_atto": ({"depths": (1, 2, 2, 1)}, staged("stages.{}.blocks.{}", {0: 1, 1: 2, 2: 2, 3: 1})),
    "efficientnet_b0": ({}, staged("blocks.{}.{}", dict(enumerate([1, 2, 2, 3, 3, 4, 1])))),
    "densenet121": ({"block_config": (2, 2, 3)}, [f"features.denseblock{number}" for number in (1, 2, 3)]),
    "vit_tiny_patch16_224": ({"img_size": 32, "depth": 3}, ["blocks.0", "blocks.1", "blocks.2"]),
    "swin_tiny_patch4_window7_224": (SWIN, staged("layers.{}.blocks.{}", {0: 2, 1: 2})),
}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    options, expected = TIMM[name]
    assert blocks_of(pytest.importorskip("timm").create_model(name, **options), 3, 32, 32) == expected


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        ("bert", "bert.encoder.layer.{}"),
        ("roberta", "roberta.encoder.layer.{}"),
        ("distilbert", "distilbert.transformer.layer.{}"),
        ("gpt2", "transformer.h.{}"),
    ],
)
def test_text_transformers(kind, template):
    assert text_blocks(kind, 3) == [template.format(index) for index in range(3)]


def test_a_transformer_of_one_layer_is_not_taken_apart():
    assert text_blocks("distilbert", 1) == ["distilbert.transformer.layer.0", "pre_classifier+relu"]


def test_alberts_one_layer_is_a_block_each_time_it_runs():
    group = "albert.encoder.albert_layer_groups.0"
    assert text_blocks("albert", 3) == [group, f"{group}#2", f"{group}#3"]


def text_blocks(kind, depth):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=depth, pad_token_id=0, **sizes)
    model, ids = transformers.AutoModelForSequenceClassification.from_config(config), torch.randint(3, 50, (2, 7))
    return blocks_of(model, input_ids=ids, attention_mask=torch.ones_like(ids))


def test_a_sequential_mlp():
    layers = [nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)]
    assert blocks_of(nn.Sequential(*layers), 4) == ["1", "5"]


def test_an_mlp_whose_activations_are_functions():
    class MLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.second, self.first = nn.Linear(8, 3), nn.Linear(8, 8), nn.Linear(4, 8)

        def forward(self, x):
            return self.last(torch.tanh(self.second(self.first(x).relu())))

    assert blocks_of(MLP(), 4) == ["first+relu", "second+tanh"]


def test_a_linear_model_has_no_blocks():
    assert blocks_of(nn.Linear(4, 3), 4) == []


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (["layer3", "layer1"], ["layer1", "layer3"]),
        ("layer*", ["layer1", "layer2", "layer3", "layer4"]),
        (["layer[12].1", "layer1.*"], ["layer1.0", "layer1.1", "layer2.1"]),
        ("layer1.0.relu", ["layer1.0.relu", "layer1.0.relu#2"]),
        ("layer1.0.relu#2", ["layer1.0.relu#2"]),
    ],
)
def test_names_and_patterns(resnet, blocks, expected):
    assert blocks_of(resnet, 3, 32, 32, blocks=blocks) == expected


def test_an_unknown_block_shows_near_names(resnet):
    with pytest.raises(ValueError, match="'layer5'.*'layer4'"):
        blocks_of(resnet, 3, 32, 32, blocks=["layer1", "layer5"])
