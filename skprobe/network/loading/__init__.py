"""Build a model, with its own preprocessing and class names, from the way that a command names it."""

import os

from torch import nn

from skprobe.network.loading.factories import call_factory
from skprobe.network.loading.loaded import LoadedModel

__all__ = ["LoadedModel", "load_model"]


def load_model(spec: str | nn.Module, weights: str | os.PathLike[str] | None = None) -> LoadedModel:
    if not isinstance(spec, str):
        return LoadedModel(spec)
    module, source_digest = call_factory(spec)
    if not isinstance(module, nn.Module):
        raise TypeError(f"{spec} returned {type(module).__name__}; it must return a torch.nn.Module.")
    return LoadedModel(module, spec, source_digest=source_digest)
