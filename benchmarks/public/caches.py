"""The public networks by name, and their activations, which are extracted once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from benchmarks.public import cifar10, imagenette, sst2
from benchmarks.public.workspace import Workspace
from extract import extract_activations
from skprobe import Activations, load_cache
from skprobe.terminal.progress import say

MIRRORED = "train-mirror"

Labelled = tuple[Activations, np.ndarray]


@dataclass(frozen=True)
class Network:
    load: Callable[[Workspace], nn.Module | str]
    data: Callable[[Workspace, str], tuple[Any, np.ndarray]]
    splits: tuple[str, ...] = ("holdout", "test", "train", MIRRORED)


NETWORKS = {
    "cifar10_resnet20": Network(partial(cifar10.network, 20), cifar10.data),
    "cifar10_resnet56": Network(partial(cifar10.network, 56), cifar10.data),
    "distilbert": Network(sst2.network, sst2.data, ("holdout", "test")),
    "imagenette_resnet18": Network(imagenette.network, imagenette.data),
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
