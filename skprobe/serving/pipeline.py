"""calibrated_pipeline: a model and its calibrator as a pipeline of transformers."""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sklearn.base import BaseEstimator

from skprobe.calibrators.pipelines import last_step
from skprobe.common.extras import require
from skprobe.images.options import ImageOptions
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.network.identity import text_reference
from skprobe.network.loading import LoadedModel, load_model
from skprobe.network.loading.prompts import prompted, scoring_responses
from skprobe.network.placement import device_of, places_itself
from skprobe.preprocessing.responses import ResponsePreprocessor
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.preprocessing.words import WordTokenizer
from skprobe.provenance import Provenance
from skprobe.serving.model import CalibratedModel
from skprobe.serving.segmentation import SegmentationPipeline
from skprobe.serving.tagging import TaggingPipeline
from skprobe.storage.saving import load

if TYPE_CHECKING:
    from transformers import Pipeline


def calibrated_pipeline(
    model: object,
    calibrator: BaseEstimator | str | os.PathLike[str],
    *,
    tokenizer: object = None,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    transform: Callable[..., object] | None = None,
    **options: Any,
) -> "Pipeline | TaggingPipeline | SegmentationPipeline":
    """Return a text or image classification pipeline of transformers, whose scores are calibrated probabilities.

    Other weights or other preprocessing than were calibrated are refused. With a `DecisionPolicy`, the entry of the
    predicted class also holds the decisions, such as "accept" and "flag".

    For many labels a row, every label is listed with its own probability, and with its own "flag" from a policy.

    For a tagger, the pipeline takes texts or lists of words, of any length. It gives each entity's type, text, place
    and probability as "entity_group", "word", "start", "end" and "score".

    For a segmentation network, it gives an image's "labels" and "confidence" as maps of that image's size.

    For responses, it answers a prompt with a dict of the "text", its "probability" of being right, and the decisions.
    It writes greedily, in at most `max_new_tokens` tokens. A tuple of a prompt and a response is only scored.

    Parameters
    ----------
    model, tokenizer, weights, weights_key, transform : as for `extract_activations`
        The calibrator records which weights of a checkpoint were taken, and how images were prepared. Both are
        repeated without being given again.
    calibrator : fitted calibrator, or the path of a saved one
    **options
        Options of the pipeline, such as `device`, `batch_size` or `top_k`.
    """
    if isinstance(calibrator, str | os.PathLike):
        calibrator = load(calibrator)
    provenance = last_step(calibrator).schema_.provenance
    prompt = provenance.prompt
    loaded = load_model(
        model,
        weights,
        weights_key=weights_key,
        tokenizer=tokenizer,
        images=ImageOptions(transform),
        earlier=provenance,
        language_model=None if prompt is None else "by size",
    )
    if prompt is not None and loaded.task == "responses":
        loaded = scoring_responses(loaded, prompt["prompt"], prompt["chat"])
    elif prompt is not None:
        loaded = prompted(loaded, prompt["prompt"], dict(prompt["answers"]), prompt["chat"])
    served = CalibratedModel(loaded.module, calibrator, upsample=loaded.task == "pixels")
    if places_itself(served):
        options.setdefault("device", device_of(served))

    preprocessor = loaded.preprocessor
    if not isinstance(preprocessor, TextPreprocessor | ImagePreprocessor):
        raise ValueError(
            "The model has no tokenizer or image processor of its own. Pass one as tokenizer=, or give the model by "
            "its name."
        )
    _check_same_preprocessing(loaded, provenance)
    if loaded.task == "tokens":
        return TaggingPipeline(served, WordTokenizer(preprocessor), **options)
    if loaded.task == "pixels" and isinstance(preprocessor, ImagePreprocessor):
        knows_preprocessing = provenance.preprocessing is not None or not preprocessor.passes_uint8
        return SegmentationPipeline(served, preprocessor, knows_preprocessing, **options)

    require("transformers")
    from skprobe.serving.hugging_face import ImagePipeline, TextPipeline
    from skprobe.serving.responses import ResponsePipeline

    if served.is_multilabel:
        options.setdefault("top_k", len(served.class_names))
    if isinstance(preprocessor, ResponsePreprocessor):
        return ResponsePipeline(served, preprocessor, provenance.responses, **options)
    if isinstance(preprocessor, TextPreprocessor):
        return TextPipeline(served, preprocessor, provenance.text_pairs, **options)
    return ImagePipeline(served, preprocessor, **options)


def _check_same_preprocessing(loaded: LoadedModel, recorded: Provenance) -> None:
    """Refuse a model that prepares its inputs otherwise than the extraction recorded."""
    preprocessor = loaded.preprocessor
    if preprocessor is None or recorded.preprocessing is None:  # The user prepared the extracted rows as tensors.
        return
    steps = preprocessor.steps if isinstance(preprocessor, ImagePreprocessor) else None
    found = dataclasses.replace(
        recorded,
        preprocessing=preprocessor.record,
        images={"steps": steps},
        text_reference=text_reference(loaded, recorded.logits_at),
    )
    recorded.check_same_extraction(found)
