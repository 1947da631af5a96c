"""A model that is already built, with what it tells of its inputs and classes."""

import sys
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.from_keras import described_by_keras
from skprobe.network.loading.from_timm import described_by_timm
from skprobe.network.loading.from_transformers import described_by_transformers
from skprobe.network.loading.images import PlainImage
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import own_names


def from_object(model: Any) -> LoadedModel:
    """The model itself is never changed."""
    if is_keras(model):
        loaded = described_by_keras(model)
    elif isinstance(model, nn.Module):
        loaded = _described(unwrapped(model))
    else:
        raise TypeError(f"The model must be a torch.nn.Module or a name, not {type(model).__name__}.")
    names = getattr(model, "class_names", getattr(loaded.module, "class_names", None))
    if isinstance(names, str | Mapping | Set):
        raise TypeError(f"The model's class_names is a {type(names).__name__}. Make it a list, in the logits' order.")
    if names is not None:
        loaded.class_names, loaded.class_aliases = own_names([str(name) for name in names])
    return loaded


def _described(model: nn.Module) -> LoadedModel:
    if "transformers.modeling_utils" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return described_by_transformers(model)
    plain = PlainImage.suiting(model)
    if "timm" in sys.modules and getattr(model, "pretrained_cfg", None) and not plain.grey:
        return described_by_timm(model)
    return LoadedModel(model, prepare_image=plain, preprocessing=plain.describe())
