"""Take a model that is already built, and read what it tells of its inputs and its classes."""

import dataclasses
import sys
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Any

from torch import nn

from skprobe.common.extras import is_instance
from skprobe.images.preprocessor import ImagePreprocessor, pixels_keyword
from skprobe.images.transforms import PlainTransform
from skprobe.labels.model_names import own_names
from skprobe.messages import option
from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.from_encoder import from_encoder, is_encoder
from skprobe.network.loading.from_keras import described_by_keras
from skprobe.network.loading.from_timm import described_by_timm
from skprobe.network.loading.from_transformers import check_problem, described_by_transformers
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import from_tokenizer_option

if TYPE_CHECKING:
    from transformers import Pipeline

_PIPELINE_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "image-classification",
    "text-generation",
    "text2text-generation",
    "",  # A pipeline that was built directly from its class has no task.
)


def from_object(model: Any) -> LoadedModel:
    """Describe a torch module, a Keras model, a pipeline, (model, tokenizer) or (sentence encoder, head).

    The model itself is never changed.
    """
    if _is_pipeline(model):
        return _from_pipeline(model)
    if is_encoder(model):
        raise ValueError("A sentence encoder gives embeddings, not logits. Pass it with its head, as (encoder, head).")
    if _is_encoder_with_head(model):
        loaded = from_encoder(*model)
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
            "The model must be a torch.nn.Module, a Keras model, a pipeline of transformers or a model's name, "
            f"because skprobe reads its hidden layers. It is a {type(model).__name__} from {library}. "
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
    return _is_pipeline(model) or _is_encoder_with_head(model)


def _is_pipeline(model: object) -> bool:
    return is_instance(model, "transformers.pipelines", "Pipeline")


def _is_encoder_with_head(model: object) -> bool:
    return isinstance(model, tuple | list | nn.Sequential) and len(model) == 2 and is_encoder(model[0])


def _from_pipeline(pipeline: "Pipeline") -> LoadedModel:
    if pipeline.task.startswith("zero-shot"):
        raise ValueError(
            f"The pipeline's task is {pipeline.task!r}, which gives no fixed set of classes. Zero-shot pipelines are "
            f"not supported: use a language model with {option('prompt')} and {option('answers')}, or build a head "
            "for your classes as docs/recipes.md shows."
        )
    if pipeline.task not in _PIPELINE_TASKS:
        raise ValueError(
            f"The pipeline's task is {pipeline.task!r}, and skprobe takes only pipelines that classify a whole text "
            "or a whole image. For another kind of classifier, give the pipeline's model and a Dataset of its input "
            "tensors, as docs/recipes.md shows."
        )
    loaded = from_object(pipeline.model)
    takes_images = pixels_keyword(loaded.module) is not None
    given = pipeline.image_processor if takes_images else pipeline.tokenizer
    loaded.preprocessor = from_tokenizer_option(given, loaded.module)
    return loaded


def _from_module(model: Any) -> LoadedModel:
    inner = model.get_base_model() if is_instance(model, "peft", "PeftModel") else model
    if is_instance(inner, "transformers.modeling_utils", "PreTrainedModel"):
        check_problem("The model", inner.config)
        return dataclasses.replace(described_by_transformers(inner), module=model)
    if "timm" in sys.modules and getattr(model, "pretrained_cfg", None):
        return described_by_timm(model)
    transform = PlainTransform.for_model(model)
    return LoadedModel(model, preprocessor=ImagePreprocessor(transform, transform.record(), passes_uint8=True))
