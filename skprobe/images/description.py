"""Describe the steps that prepare an image in plain words."""

from typing import Any

Step = dict[str, Any]

_PHRASES = {
    "resize": "resized whole to {height} x {width} px ({interpolation})",
    "resize_shorter_side": "resized to a shorter side of {size} px ({interpolation})",
    "resize_to_cover": "resized to cover {height} x {width} px ({interpolation})",
    "resize_to_fit": "resized to fit in {height} x {width} px ({interpolation})",
    "center_crop": "centre cropped to {height} x {width} px",
    "grey": "made grey",
    "divide": "divided by {by:g}",
}


def steps_text(steps: list[Step]) -> str:
    is_resized = any(step["step"].startswith(("resize", "center_crop")) for step in steps)
    phrases = [] if is_resized else ["left at their own size"]
    phrases += [_phrase(step) for step in steps if step["step"] != "channels_first"]
    if not any(step["step"] == "normalize" for step in steps):
        phrases.append("not normalised")
    return ", ".join(phrases)


def numbers_text(numbers: Any) -> str:
    """As the flags take them."""
    return ",".join(f"{number:g}" for number in (numbers[:1] if len(set(numbers)) == 1 else numbers))


def _phrase(step: Step) -> str:
    if step["step"] == "normalize":
        return f"normalised with mean {numbers_text(step['mean'])} and std {numbers_text(step['std'])}"
    return _PHRASES[step["step"]].format(**step)
