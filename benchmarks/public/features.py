"""What the rivals read of a network. skprobe's caches hold other blocks, which are pooled in another way."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.public.caches import NETWORKS, Inputs
from benchmarks.public.workspace import Workspace
from benchmarks.study.storage import atomic
from skprobe.network.loading import LoadedModel, load_model
from skprobe.preprocessing import Arguments
from skprobe.terminal.progress import say

_BATCH_SIZE = 64

# One array for the input of each stage, of shape (n_rows, n_channels), and then the logits.
Features = list[np.ndarray]


def arguments_of(loaded: LoadedModel, inputs: Inputs, rows: np.ndarray) -> Arguments:
    """Return the network's arguments for these rows of some images or texts."""
    if isinstance(inputs, np.ndarray):
        return Arguments((torch.from_numpy(inputs[rows]),), {})
    assert loaded.preprocessor is not None
    return loaded.preprocessor.prepare([inputs[row] for row in rows])


@torch.no_grad()
def read_features(model: nn.Module, stages: Sequence[str], batch: Arguments) -> Features:
    """Run the network once, and return the mean input of each named module, and then the logits."""
    means: dict[str, Tensor] = {}

    def keep(name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        means[name] = _mean_over_positions(args[0], batch)

    with ExitStack() as hooks:
        for name in stages:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(keep, name)))
        output = model(*batch.args, **batch.kwargs)
    logits = getattr(output, "logits", output)
    return [*(means[name].numpy() for name in stages), logits.numpy()]


def kept_features(workspace: Workspace, name: str, split: str) -> Features:
    """Return the features of a split, which are computed once and kept."""
    path = workspace.features(name, split)
    if not path.exists():
        say(f"Making {path}")
        features = _read_split(workspace, name, split)
        with atomic(path) as file:
            np.savez(file, *features)
    with np.load(path) as arrays:
        return list(arrays.values())


def _read_split(workspace: Workspace, name: str, split: str) -> Features:
    network = NETWORKS[name]
    loaded = load_model(network.load(workspace))
    inputs, _ = network.data(workspace, split)
    order = np.argsort([len(row) for row in inputs], kind="stable")  # Texts of one length need little padding.
    parts = []
    for start in range(0, len(order), _BATCH_SIZE):
        batch = arguments_of(loaded, inputs, order[start : start + _BATCH_SIZE])
        parts.append(read_features(loaded.module, network.stages, batch))
    return [np.concatenate(arrays)[np.argsort(order)] for arrays in zip(*parts, strict=True)]


def _mean_over_positions(values: Tensor, batch: Arguments) -> Tensor:
    """Return the mean over an image's pixels or a text's real tokens. A vector is returned as it is."""
    if values.ndim == 4:
        return values.mean(dim=(2, 3))
    if values.ndim == 3:
        is_real = batch.kwargs["attention_mask"].unsqueeze(2)
        return (values * is_real).sum(dim=1) / is_real.sum(dim=1)
    return values.clone()
