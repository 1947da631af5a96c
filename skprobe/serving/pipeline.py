"""calibrated_pipeline: a model and its calibrator as a pipeline of transformers."""

import dataclasses
import os
from typing import Any

from skprobe.calibrators.pipelines import last_step
from skprobe.common.extras import require
from skprobe.images.options import ImageOptions
from skprobe.network.loading import LoadedModel, load_model
from skprobe.network.loading.prompts import prompted
from skprobe.network.witness import witness_of
from skprobe.schema import Schema
from skprobe.serving.model import CalibratedModel
from skprobe.storage.saving import load


def calibrated_pipeline(
    model: Any,
    calibrator: Any,
    *,
    tokenizer: Any = None,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    transform: Any = None,
    **options: Any,
) -> Any:
    """A text or image classification pipeline of transformers, whose scores are calibrated probabilities.

    Parameters
    ----------
    model, tokenizer, weights, weights_key, transform : as for `extract_activations`
        The calibrator's own choice of weights and its images' steps are repeated.
        Other weights or other preprocessing than were calibrated are refused.
    calibrator : fitted calibrator, or the path of a saved one
    **options
        For the pipeline, such as `device`, `batch_size` or `top_k`.
    """
    require("transformers")
    from skprobe.serving.hugging_face import ImagePipeline, TextPipeline

    if isinstance(calibrator, str | os.PathLike):
        calibrator = load(calibrator)
    schema = last_step(calibrator).schema_
    record = schema.provenance.prompt
    loaded = load_model(
        model,
        weights,
        weights_key=weights_key,
        tokenizer=tokenizer,
        images=ImageOptions(transform),
        earlier=schema.provenance,
        language_model=None if record is None else "by size",
    )
    if record is not None:
        loaded = prompted(loaded, record["prompt"], dict(record["answers"]), record["chat"])
    served = CalibratedModel(loaded.module, calibrator)
    _check_preprocessing(loaded, schema)
    return (ImagePipeline if loaded.tokenize is None else TextPipeline)(served, loaded, **options)


def _check_preprocessing(loaded: LoadedModel, schema: Schema) -> None:
    if loaded.tokenize is None and loaded.prepare_image is None:
        raise ValueError("The model brings no tokenizer or image processor. Pass it as tokenizer=, or name the model.")
    if schema.provenance.preprocessing is not None:  # Else the rows were tensors, which the user had prepared.
        found = dataclasses.replace(
            schema.provenance,
            preprocessing=loaded.preprocessing,
            images={"steps": loaded.image_steps},
            text_reference=witness_of(loaded),
        )
        schema.provenance.check_same_extraction(found)
