"""A model that is already built, with what it tells of its inputs and classes."""

import dataclasses
import sys
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from skprobe.common.extras import is_instance
from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.from_encoder import from_encoder, is_encoder
from skprobe.network.loading.from_keras import described_by_keras
from skprobe.network.loading.from_timm import described_by_timm
from skprobe.network.loading.from_transformers import check_problem, described_by_transformers
from skprobe.network.loading.images import PlainImage
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import own_names
from skprobe.network.loading.preprocessors import add_preprocessor

_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "image-classification",
    "text-generation",
    "text2text-generation",
    "",
)
_NO_ZERO_SHOT = "Zero-shot pipelines are not supported: use a language model with prompt= and answers=."


def from_object(model: Any) -> LoadedModel:
    """The model itself is never changed."""
    if is_instance(model, "transformers.pipelines", "Pipeline"):
        return _from_pipeline(model)
    if is_encoder(model):
        raise ValueError("A sentence encoder gives embeddings, not logits. Pass it with its head, as (encoder, head).")
    if _has_encoder(model):
        loaded = from_encoder(*model)
    elif isinstance(model, tuple | list) and len(model) == 2:
        loaded = from_object(model[0])
        add_preprocessor(loaded, model[1])
        return loaded
    elif is_keras(model):
        loaded = described_by_keras(model)
    elif isinstance(model, nn.Module):
        loaded = _described(unwrapped(model))
    else:
        raise TypeError(f"The model must be a torch.nn.Module, a pipeline or a name, not {type(model).__name__}.")
    names = getattr(model, "class_names", getattr(loaded.module, "class_names", None))
    if isinstance(names, str | Mapping | Set):
        raise TypeError(f"The model's class_names is a {type(names).__name__}. Make it a list, in the logits' order.")
    if names is not None:
        loaded.class_names, loaded.class_aliases = own_names([str(name) for name in names])
    return loaded


def is_composite(model: Any) -> bool:
    """Whether it holds a classifier and its preprocessing, and is not itself the module that is tapped."""
    return is_instance(model, "transformers.pipelines", "Pipeline") or _has_encoder(model)


def _has_encoder(model: Any) -> bool:
    return isinstance(model, tuple | list | nn.Sequential) and len(model) == 2 and is_encoder(model[0])


def _from_pipeline(pipeline: Any) -> LoadedModel:
    if pipeline.task not in _TASKS:
        remedy = _NO_ZERO_SHOT if pipeline.task.startswith("zero-shot") else "Give one that classifies texts or images."
        raise ValueError(f"The pipeline's task is {pipeline.task!r}, which gives no fixed set of classes. {remedy}")
    loaded = from_object(pipeline.model)
    add_preprocessor(loaded, pipeline.image_processor if loaded.image_keyword else pipeline.tokenizer)
    return loaded


def _described(model: Any) -> LoadedModel:
    inner = model.get_base_model() if is_instance(model, "peft", "PeftModel") else model
    if is_instance(inner, "transformers.modeling_utils", "PreTrainedModel"):
        check_problem("The model", inner.config)
        return dataclasses.replace(described_by_transformers(inner), module=model)
    if "timm" in sys.modules and getattr(model, "pretrained_cfg", None):
        return described_by_timm(model)
    plain = PlainImage.suiting(model)
    return LoadedModel(model, prepare_image=plain, preprocessing=plain.describe())
