"""Read how a pipeline of transformers prepares its inputs, and call it as its user does.

A pipeline has no public way to show the parameters that it was made with. tests/extraction/test_own_logits.py fails
if the two private attributes that hold them change.
"""

import dataclasses
import io
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from skprobe.common.extras import is_instance
from skprobe.images.decoding import unwrap_image
from skprobe.images.preprocessor import pixels_keyword
from skprobe.messages import option
from skprobe.network.loading.hub import quietly
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.original import Original, private_copy
from skprobe.network.loading.preprocessors import from_tokenizer_option
from skprobe.preprocessing.object_tokenizer import TextRow, as_object_does, measure_limit
from skprobe.preprocessing.texts import TransformersTokenizer

if TYPE_CHECKING:
    from transformers import Pipeline

_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "image-classification",
    "token-classification",
    "ner",
    "image-segmentation",
    "text-generation",
    "text2text-generation",
    "",  # A pipeline that was built directly from its class has no task.
)


def is_pipeline(model: object) -> bool:
    """Tell whether this is a pipeline of transformers, without importing that library."""
    return is_instance(model, "transformers.pipelines", "Pipeline")


def check_task(pipeline: "Pipeline") -> None:
    """Refuse a pipeline that neither classifies inputs, their words or their pixels, nor holds a language model."""
    if pipeline.task.startswith("zero-shot"):
        raise ValueError(
            f"The pipeline's task is {pipeline.task!r}, which gives no fixed set of classes. Zero-shot pipelines are "
            f"not supported: use a language model with {option('prompt')} and {option('answers')}, or build a head "
            "for your classes as docs/recipes.md shows."
        )
    if pipeline.task == "image-segmentation" and "ForSemanticSegmentation" not in type(pipeline.model).__name__:
        raise ValueError(
            f"The pipeline's {type(pipeline.model).__name__} does not give logits for each pixel. Give a model for "
            "semantic segmentation, or wrap this one in a module that returns (batch, classes, height, width)."
        )
    if pipeline.task not in _TASKS:
        raise ValueError(
            f"The pipeline's task is {pipeline.task!r}, and skprobe takes only pipelines that classify texts, images, "
            "words or pixels, or that generate text. For another kind of classifier, give the pipeline's model and a "
            "Dataset of its input tensors, as docs/recipes.md shows."
        )


def described_by_pipeline(pipeline: "Pipeline", loaded: LoadedModel) -> LoadedModel:
    """Return `loaded`, which describes the pipeline's model, with the pipeline's own preprocessing."""
    takes_images = pixels_keyword(loaded.module) is not None
    given = pipeline.image_processor if takes_images else pipeline.tokenizer
    preprocessor = from_tokenizer_option(given, loaded.module)
    # A pipeline that writes texts or finds entities has no scores of a whole input to compare with.
    if pipeline.model.can_generate() or loaded.task == "tokens":
        return dataclasses.replace(loaded, preprocessor=preprocessor)

    duplicate = private_copy(pipeline)
    if isinstance(preprocessor, TransformersTokenizer):
        tokenize_row = partial(_tokenize_row, duplicate)
        own_limit = measure_limit(tokenize_row, preprocessor.max_positions)
        scores = partial(_text_scores, duplicate, own_limit or _safe_length(preprocessor))
        preprocessor = as_object_does(preprocessor, tokenize_row, own_limit)
    else:
        scores = partial(_image_scores, duplicate)
    is_multi_label = _is_multi_label(pipeline, loaded)
    original = Original("the pipeline", scores, preprocessor, is_multi_label=is_multi_label)
    task = "multilabel" if is_multi_label else loaded.task
    return dataclasses.replace(loaded, preprocessor=preprocessor, original=original, task=task)


def _is_multi_label(pipeline: "Pipeline", loaded: LoadedModel) -> bool:
    """Tell whether the pipeline applies a sigmoid to several logits, by its own parameter or by its model's config."""
    function = pipeline._postprocess_params.get("function_to_apply")
    if function is None:
        return loaded.task == "multilabel"
    return getattr(function, "value", function) == "sigmoid" and len(pipeline.model.config.id2label or ()) > 1


def _safe_length(plain: TransformersTokenizer) -> int | None:
    """Return the most tokens to give a pipeline that cuts no text. It is over our limit, if the model allows that.

    A text that is too long may use up the memory, and on a GPU an index error ends all use of the device.
    """
    if plain.max_length is None:
        return None
    return min(2 * plain.max_length, plain.max_positions or 2 * plain.max_length)


def _as_pipeline_input(row: TextRow) -> str | dict[str, str]:
    return row if isinstance(row, str) else {"text": row[0], "text_pair": row[1]}


def _cutting(pipeline: "Pipeline", max_length: int | None) -> dict[str, Any]:
    """Return the parameters that make a pipeline cut texts to `max_length`, in its own way if it has one."""
    if max_length is None:
        return {}
    truncation = pipeline._preprocess_params.get("truncation")
    if truncation in (None, False, "do_not_truncate"):
        truncation = True
    return {"truncation": truncation, "max_length": max_length}


def _tokenize_row(pipeline: "Pipeline", row: TextRow, max_length: int | None) -> Mapping[str, Any]:
    parameters = pipeline._preprocess_params | _cutting(pipeline, max_length)
    with quietly():  # A tokenizer logs a warning if a text is longer than its model takes.
        return pipeline.preprocess(_as_pipeline_input(row), **parameters)


def _text_scores(pipeline: "Pipeline", max_length: int | None, row: TextRow) -> Tensor:
    parameters = {}
    if max_length is not None and _tokenize_row(pipeline, row, None)["input_ids"].shape[-1] > max_length:
        parameters = _cutting(pipeline, max_length)
    return _scores(pipeline, _as_pipeline_input(row), **parameters)


def _image_scores(pipeline: "Pipeline", row: object) -> Tensor:
    image = unwrap_image(row)
    if isinstance(image, Image.Image):
        return _scores(pipeline, image)
    # The file is opened here, because a pipeline would download a path that looks like a URL.
    with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
        return _scores(pipeline, opened)


def _scores(pipeline: "Pipeline", given: object, **parameters: Any) -> Tensor:
    """Return the pipeline's score for each column. That of a column whose name is not its alone is NaN."""
    names = [name for _, name in sorted((pipeline.model.config.id2label or {}).items())]
    with quietly():
        results: Any = pipeline(given, top_k=len(names), **parameters)
    by_name = {result["label"]: result["score"] for result in results}
    shared = {name for name, count in Counter(names).items() if count > 1}
    return torch.tensor([torch.nan if name in shared else by_name[name] for name in names], dtype=torch.float64)
