"""Compare two records of what a model made of the same fixed inputs."""

from typing import Any

import numpy as np


def check_witness(expected: dict[str, Any] | None, found: dict[str, Any] | None) -> None:
    if expected is None or found is None:
        return
    if expected["tokens"] != found["tokens"]:
        change = "turns texts into other tokens than when it was calibrated, as after a change of prompt"
    elif not are_close(expected["logits"], found["logits"], max(expected["rounding"], found["rounding"])):
        change = "gives other logits than when it was calibrated, as after a change of answer words"
    else:
        return
    raise ValueError(f"The model's factory {change}. Restore its code, or extract and calibrate again.")


def other_architecture(expected: dict[str, Any] | None, found: dict[str, Any] | None) -> str | None:
    """The complaint, if the same weights gave other logits for the same noise."""
    if expected is None or found is None:
        return None
    if are_close(expected["logits"], found["logits"], max(expected["rounding"], found["rounding"])):
        return None
    return (
        "The model has the weights that were calibrated, but gives other logits for the same input, so the "
        "calibration does not hold for it. Weights do not show pooling, strides or activations: build the model as "
        "it was built for the extraction, or extract and calibrate again."
    )


def are_close(expected: list[float], found: list[float], rounding: float) -> bool:
    largest = np.abs(np.nan_to_num(expected, neginf=0)).max()
    return len(expected) == len(found) and np.allclose(expected, found, rtol=0, atol=rounding * largest)
