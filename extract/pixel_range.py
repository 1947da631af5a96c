"""Doubt tensors whose values are not on the scale that the model's own preprocessing gives."""

import numpy as np
import torch

from skprobe.images.steps import ImageStep as Step
from skprobe.messages import warn
from skprobe.network.loading import LoadedModel

_FAR_BEYOND = 10  # Times the largest value. Another mean and std do not stretch the range so far.


def doubt_pixel_range(images: torch.Tensor, model: LoadedModel) -> None:
    """`images` are a few rows that go to the model as they are."""
    if model.image_steps is None or model.range_doubt or not images.is_floating_point():
        return
    least, most = _range_after(model.image_steps)
    low = images.min().item()
    high = images.max().item()
    is_too_large = high > _FAR_BEYOND * max(most, -least)
    is_unscaled = 0 <= low < high <= 1 and (least < 0 or most > _FAR_BEYOND) and _is_as_trained(model)
    if is_too_large or is_unscaled:
        warn(
            f"The first images have values from {low:.3g} to {high:.3g}, and the model's own preprocessing gives "
            f"{least:.3g} to {most:.3g}. Floats go to the model as they are. Unless it was trained on such values, "
            "prepare them as in training, or give them as uint8 from 0 to 255, which get its preprocessing."
        )


def _range_after(steps: list[Step]) -> tuple[float, float]:
    ends = np.array([[0.0], [255.0]])
    for step in steps:
        if step["step"] == "divide":
            ends = ends / step["by"]
        elif step["step"] == "normalize":
            ends = (ends - step["mean"]) / step["std"]
    return ends.min(), ends.max()


def _is_as_trained(model: LoadedModel) -> bool:
    """A model of the user's own may have learnt from 0 to 1, whatever its architecture's default is."""
    is_named = model.spec is not None and model.source_digest is None
    return (is_named or model.has_own_preprocessing) and not model.image_doubts
