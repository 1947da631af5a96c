"""The public networks by name, and their activations, which are extracted once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from benchmarks.public import cifar10, imagenette, sst2
from benchmarks.public.workspace import Workspace
from extract import extract_activations
from skprobe import Activations, load_cache
from skprobe.terminal.progress import say

MIRRORED = "train-mirror"
BOTH = "both"  # The training and hold-out sets together. It has no cache of its own.

Inputs = np.ndarray | list[str]
Labelled = tuple[Activations, np.ndarray]


@dataclass(frozen=True)
class Network:
    """How to get a network and its data."""

    load: Callable[[Workspace], nn.Module | str]
    data: Callable[[Workspace, str], tuple[Inputs, np.ndarray]]
    stages: tuple[str, ...]  # The modules whose inputs the rivals read. The last is the head, a linear layer.
    splits: tuple[str, ...] = ("holdout", "test", "train", MIRRORED)
    partner: str | None = None  # Another published network for the same data.


_CIFAR_STAGES = ("layer1", "layer2", "layer3", "linear")
_DISTILBERT_STAGES = (*(f"distilbert.transformer.layer.{index}" for index in range(6)), "pre_classifier", "classifier")
NETWORKS = {
    "cifar10_resnet20": Network(partial(cifar10.network, 20), cifar10.data, _CIFAR_STAGES, partner="cifar10_resnet56"),
    "cifar10_resnet56": Network(partial(cifar10.network, 56), cifar10.data, _CIFAR_STAGES, partner="cifar10_resnet20"),
    "distilbert": Network(sst2.network, sst2.data, _DISTILBERT_STAGES, ("holdout", "test")),
    "imagenette_resnet18": Network(imagenette.network, imagenette.data, ("layer1", "layer2", "layer3", "layer4", "fc")),
}


def activations(workspace: Workspace, name: str, split: str) -> Labelled:
    """A cache has its name only once it is whole, so one that is there needs no sources."""
    path = workspace.cache(name, split)
    if not path.exists():
        say(f"Making {path}")
        network = NETWORKS[name]
        data = network.data(workspace, "train" if split == MIRRORED else split)
        extract_activations(network.load(workspace), data, path, augment="mirror" if split == MIRRORED else None)
    X, y = load_cache(path)
    if y is None:
        raise ValueError(f"{path} has no labels, so this benchmark did not make it. Remove it.")
    return X, y
