"""The paper's five architectures for small images, with a factor on every layer's width.

A probe goes after every member of a network's `blocks`.
"""

from collections import OrderedDict

import torch
from torch import nn

TITLES = {
    "vgg16": "VGG16",
    "vgg19": "VGG19",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "wrn": "WRN-28-10",
}


def build(
    name: str, channels: int, n_classes: int, width: float = 1.0, dropout: float = 0.0, patch: int = 1
) -> nn.Sequential:
    """An untrained network. Only the Wide-ResNet has dropout.

    Each square of `patch` x `patch` pixels is folded into channels first, which cuts the work and loses no pixel.
    """
    channels *= patch**2
    if dropout and name != "wrn":
        raise ValueError(f"{name} has no dropout layers; only wrn takes a dropout rate.")
    if name in ("vgg16", "vgg19"):
        stem, blocks, features = _vgg(channels, width, deep_convs=3 if name == "vgg16" else 4)
    elif name in ("resnet18", "resnet50"):
        stem, blocks, features = _resnet(channels, width, bottleneck=name == "resnet50")
    elif name == "wrn":
        stem, blocks, features = _wide_resnet(channels, width, dropout)
    else:
        raise ValueError(f"Unknown network {name!r}; choose from {', '.join(TITLES)}.")
    head: list[nn.Module] = [nn.BatchNorm2d(features), nn.ReLU()] if name == "wrn" else []
    pool = nn.MaxPool2d(2, ceil_mode=True) if name.startswith("vgg") else nn.AdaptiveAvgPool2d(1)
    head += [pool, nn.Flatten(), nn.Linear(features, n_classes)]
    parts = OrderedDict(fold=nn.PixelUnshuffle(patch), stem=stem, blocks=nn.Sequential(*blocks))
    return nn.Sequential(OrderedDict(**parts, head=nn.Sequential(*head)))


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut, self.activation = branch, shortcut, activation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.activation(self.branch(x) + self.shortcut(x))


Body = tuple[nn.Module, list[nn.Module], int]


def _narrow(channels: int, width: float) -> int:
    return max(2, round(channels * width))


def _conv(n_in: int, n_out: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(n_in, n_out, size, stride, padding=size // 2, bias=False)


def _normed(n_in: int, n_out: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [_conv(n_in, n_out, size, stride), nn.BatchNorm2d(n_out)]


def _vgg(n_in: int, width: float, deep_convs: int) -> Body:
    blocks: list[nn.Module] = []
    for stage, (channels, convs) in enumerate([(64, 2), (128, 2), (256, deep_convs), *[(512, deep_convs)] * 2]):
        n_out = _narrow(channels, width)
        for index in range(convs):
            pool = [nn.MaxPool2d(2, ceil_mode=True)] if stage and not index else []
            blocks.append(nn.Sequential(*pool, *_normed(n_in, n_out), nn.ReLU(inplace=True)))
            n_in = n_out
    return nn.Identity(), blocks, n_in


def _resnet(channels: int, width: float, bottleneck: bool) -> Body:
    n_in = _narrow(64, width)
    stem = nn.Sequential(*_normed(channels, n_in), nn.ReLU(inplace=True))
    blocks: list[nn.Module] = []
    for stage, depth in enumerate((3, 4, 6, 3) if bottleneck else (2, 2, 2, 2)):
        inner = _narrow(64 << stage, width)
        n_out = 4 * inner if bottleneck else inner
        for index in range(depth):
            stride = 2 if stage and not index else 1
            if bottleneck:
                branch = [*_normed(n_in, inner, 1), nn.ReLU(inplace=True), *_normed(inner, inner, 3, stride)]
            else:
                branch = _normed(n_in, inner, 3, stride)
            branch += [nn.ReLU(inplace=True), *_normed(inner, n_out, 1 if bottleneck else 3)]
            # Each block starts as its shortcut. Otherwise ResNet-50 loses its first epochs to the rate of 0.1.
            nn.init.zeros_(branch[-1].get_parameter("weight"))
            same = stride == 1 and n_in == n_out
            shortcut = nn.Identity() if same else nn.Sequential(*_normed(n_in, n_out, 1, stride))
            blocks.append(Residual(nn.Sequential(*branch), shortcut, nn.ReLU(inplace=True)))
            n_in = n_out
    return stem, blocks, n_in


def _wide_resnet(channels: int, width: float, dropout: float) -> Body:
    n_in = min(16, _narrow(160, width))
    stem = _conv(channels, n_in)
    blocks: list[nn.Module] = []
    for stage in range(3):
        n_out = _narrow(160 << stage, width)
        for index in range(4):
            stride = 2 if stage and not index else 1
            branch = [nn.BatchNorm2d(n_in), nn.ReLU(inplace=True), *_normed(n_in, n_out, 3, stride), nn.ReLU()]
            branch += [*([nn.Dropout(dropout)] if dropout else []), _conv(n_out, n_out)]
            shortcut = nn.Identity() if stride == 1 and n_in == n_out else _conv(n_in, n_out, 1, stride)
            blocks.append(Residual(nn.Sequential(*branch), shortcut, nn.Identity()))
            n_in = n_out
    return stem, blocks, n_in
