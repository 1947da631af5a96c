"""The metadata of an exported file: its class names, its guarantees, and how to prepare its inputs."""

import json
from collections.abc import Sequence
from dataclasses import replace

from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.messages import warn
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.names import tokenizer_name
from skprobe.preprocessing.repeating import why_not_repeatable
from skprobe.provenance import Provenance
from skprobe.serving.label_sets import SIGMOID_ADVICE

_WITH_PILLOW = "Use Pillow's Image.resize with this interpolation, on each channel."
# What each image step does, in words, for someone who has the exported file and not skprobe.
_RULES = {
    "decode": "Turn the image upright by its EXIF orientation, lay any transparency on white, and convert it to "
    "8-bit RGB, with the axes (height, width, channel).",
    "grey": "Convert it with Pillow's convert('L'), and repeat the result on this many channels.",
    "resize": f"Resize the whole image to height x width. {_WITH_PILLOW}",
    "resize_shorter_side": f"Each side becomes size * side // (the shorter side), rounded down. {_WITH_PILLOW}",
    "resize_to_cover": "Each side becomes side / min(image height / height, image width / width), rounded half to "
    f"even. {_WITH_PILLOW}",
    "resize_to_fit": "Each side becomes side / max(image height / height, image width / width), rounded half to "
    f"even. {_WITH_PILLOW}",
    "center_crop": "Pad a side that is too short with fill, the odd pixel going last. Then cut out height x width, "
    "from (image height - height) / 2 down and (image width - width) / 2 across, rounded as rounding says.",
    "divide": "Convert to float32, and divide by this number.",
    "normalize": "Take each channel's mean off, and divide by its std.",
    "channels_first": "Order the axes as (channel, height, width).",
}


def export_metadata(
    class_names: Sequence[object], provenance: Provenance, model: LoadedModel, guarantees: Sequence[str] | None = None
) -> dict[str, str]:
    """Return the entries of the metadata, each as JSON. `guarantees` are a policy's sentences.

    `image_steps` is null for texts. It is also null where the steps are not known, as `preprocessing_text` then says.
    If the entries are not enough to give texts their tokens, that text says so, and there is a warning.
    """
    preprocessor = model.preprocessor
    is_as_recorded = preprocessor is not None and preprocessor.record == provenance.preprocessing
    if provenance.images is None and is_as_recorded and isinstance(preprocessor, ImagePreprocessor):
        # Version 0.1 recorded no steps. The model has the same preprocessing as was recorded, so its steps hold.
        provenance = replace(provenance, images={"steps": preprocessor.steps})
    steps = provenance.image_steps
    if steps:
        steps = [step | {"rule": _RULES[step["step"]]} for step in [{"step": "decode"}, *steps]]
    tokenizer = provenance.tokenizer
    if tokenizer is None and is_as_recorded:  # Version 0.2 recorded only a digest of the tokenizer.
        tokenizer = tokenizer_name(preprocessor)
    text = provenance.describe_preprocessing()
    obstacle = why_not_repeatable(provenance.preprocessing, preprocessor)
    if obstacle is not None:
        text += f". This cannot be repeated from the metadata alone: {obstacle}"
        warn(
            f"The file's metadata is not enough to prepare texts for it: {obstacle}. Other tokens give wrong "
            "probabilities, with no error. Make the tokens in your server with the same object or code as here, or "
            "serve with skprobe.calibrated_pipeline."
        )
    entries = {
        "class_names": class_names,
        "preprocessing": provenance.preprocessing,
        "preprocessing_text": text,
        "image_steps": steps,
        "tokenizer": tokenizer,
        "input_columns": provenance.input_header,
        "guarantees": guarantees,
    }
    if provenance.task == "multilabel":
        entries |= {"task": "multilabel", "activation": "sigmoid", "activation_text": SIGMOID_ADVICE}
    return {key: json.dumps(value) for key, value in entries.items()}
