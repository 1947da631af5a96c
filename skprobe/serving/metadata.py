"""What an exported file says of its classes and of how to prepare its inputs, each as JSON."""

import json
from dataclasses import replace
from typing import Any

from skprobe.network.loading import LoadedModel
from skprobe.provenance import Provenance

_DECODE = {"step": "decode"}
_WITH_PILLOW = "Use Pillow's Image.resize with this interpolation, on each channel."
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


def export_metadata(class_names: list[Any], provenance: Provenance, model: LoadedModel) -> dict[str, str]:
    """`image_steps` is null for texts, and where the preprocessing is opaque, as `preprocessing_text` then says."""
    if provenance.images is None and provenance.preprocessing == model.preprocessing:  # Version 0.1 recorded no steps.
        provenance = replace(provenance, images={"steps": model.image_steps})
    steps = provenance.image_steps
    entries = {
        "class_names": class_names,
        "preprocessing": provenance.preprocessing,
        "preprocessing_text": provenance.describe_preprocessing(),
        "image_steps": steps and [step | {"rule": _RULES[step["step"]]} for step in [_DECODE, *steps]],
    }
    return {key: json.dumps(value) for key, value in entries.items()}
