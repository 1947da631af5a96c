"""Take a model that is already built, and read what it tells of its inputs and its classes."""

import dataclasses
import sys
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from skprobe.common.extras import is_instance
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.transforms import PlainTransform
from skprobe.labels.model_names import own_names
from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.from_encoder import from_cross_encoder, from_encoder, is_cross_encoder, is_encoder
from skprobe.network.loading.from_keras import described_by_keras
from skprobe.network.loading.from_pipeline import check_task, described_by_pipeline, is_pipeline
from skprobe.network.loading.from_scikit_learn import from_scikit_learn, is_scikit_learn
from skprobe.network.loading.from_timm import described_by_timm
from skprobe.network.loading.from_transformers import check_problem, described_by_transformers
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import from_tokenizer_option


def from_object(model: Any) -> LoadedModel:
    """Describe a torch or Keras model, a pipeline, a CrossEncoder, (model, tokenizer) or (sentence encoder, head).

    The model itself is never changed.
    """
    if is_pipeline(model):
        check_task(model)
        return described_by_pipeline(model, from_object(model.model))
    if is_scikit_learn(model):
        return from_scikit_learn(model)
    if is_encoder(model):
        raise ValueError("A sentence encoder gives embeddings, not logits. Pass it with its head, as (encoder, head).")
    if _is_encoder_with_head(model):
        loaded = from_encoder(*model)
    elif is_cross_encoder(model):
        loaded = from_cross_encoder(model, _from_module(model.model))
    elif _is_list_of_models(model):
        raise TypeError(
            f"The model is a {type(model).__name__} of models. To calibrate an ensemble, put its members in one "
            "torch.nn.Module whose forward combines their outputs, as docs/recipes.md shows."
        )
    elif isinstance(model, tuple | list) and len(model) == 2:
        loaded = from_object(model[0])
        loaded.preprocessor = from_tokenizer_option(model[1], loaded.module)
        return loaded
    elif is_keras(model):
        loaded = described_by_keras(model)
    elif isinstance(model, nn.Module):
        loaded = _from_module(unwrapped(model))
    else:
        library = type(model).__module__.partition(".")[0]
        raise TypeError(
            "The model must be a torch.nn.Module, a Keras model, an MLPClassifier, a pipeline of transformers or a "
            f"model's name, because skprobe reads its hidden layers. It is a {type(model).__name__} from {library}. "
            "docs/recipes.md shows how to bring other kinds of model."
        )

    names = getattr(model, "class_names", getattr(loaded.module, "class_names", None))
    if isinstance(names, str | Mapping | Set):
        raise TypeError(f"The model's class_names is a {type(names).__name__}. Make it a list, in the logits' order.")
    if names is not None:
        loaded.class_names, loaded.class_aliases = own_names([str(name) for name in names])
    return loaded


def is_composite(model: object) -> bool:
    """Tell whether an object holds a classifier with its preprocessing, and is not itself the module to be tapped."""
    return is_scikit_learn(model) or is_pipeline(model) or is_cross_encoder(model) or _is_encoder_with_head(model)


def _is_list_of_models(model: object) -> bool:
    """Tell whether this only holds some models, and does not say how to combine them."""
    if not isinstance(model, tuple | list | nn.ModuleList):
        return False
    if isinstance(model, nn.ModuleList) and type(model).forward is not nn.Module.forward:
        return False
    return len(model) > 0 and all(map(_is_model, model))


def _is_model(member: object) -> bool:
    """Tell whether this is an estimator or a module with weights. A transform of torchvision is a module with none."""
    return is_scikit_learn(member) or (isinstance(member, nn.Module) and next(member.parameters(), None) is not None)


def _is_encoder_with_head(model: object) -> bool:
    return isinstance(model, tuple | list | nn.Sequential) and len(model) == 2 and is_encoder(model[0])


def _from_module(model: Any) -> LoadedModel:
    inner = model.get_base_model() if is_instance(model, "peft", "PeftModel") else model
    if is_instance(inner, "transformers.modeling_utils", "PreTrainedModel"):
        _refuse_dual_encoder(inner)
        check_problem("The model", inner.config)
        return dataclasses.replace(described_by_transformers(inner), module=model)
    if "timm" in sys.modules and getattr(model, "pretrained_cfg", None):
        return described_by_timm(model)
    transform = PlainTransform.for_model(model)
    return LoadedModel(model, preprocessor=ImagePreprocessor(transform, transform.record(), passes_uint8=True))


def _refuse_dual_encoder(model: nn.Module) -> None:
    """Refuse a model such as CLIP, whose logits compare the images of a batch with its texts."""
    is_dual = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    if is_dual and model.forward.__module__.startswith("transformers.") and type(model).__name__.endswith("Model"):
        raise ValueError(
            f"A {type(model).__name__} is not a classifier: it compares images with texts, and has no classes of its "
            "own. Give it a zero-shot head, made from a text for each class, as docs/recipes.md shows."
        )
