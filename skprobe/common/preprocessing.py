"""Say a recorded preprocessing in plain words."""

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


def preprocessing_text(origin: dict[str, Any]) -> str:
    """One line, with no full stop."""
    record = origin.get("preprocessing")
    steps = (origin.get("images") or {}).get("steps")
    if steps is not None:
        return f"images are {steps_text(steps)}"
    if record is None:
        return "none is known; the inputs go to the model as the data gives them"
    if record["kind"] == "transform":
        return f"images go through {record['transform']}, which is opaque: its steps are not known"
    if record.get("max_length"):
        done = "put in the prompt and tokenised" if record.get("prompt") else "tokenised"
        return f"texts are {done}, to at most {record['max_length']:,} tokens"
    return f"the model's own ({record['kind']}), whose steps are not known"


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


def are_prepared_alike(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Of two origins whose `preprocessing` is spelled differently: whether the images' pixels are the same."""
    first, second = (origin.get("images") or {} for origin in (ours, theirs))
    if first.get("steps") is not None and first["steps"] == second.get("steps"):
        return True
    named = [origin["preprocessing"] or images.get("same_as") for origin, images in ((ours, first), (theirs, second))]
    return named[0] is not None and named[0] == named[1]


def preprocessing_mismatch(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Why rows of the second origin are refused by a fit on the first, and the way on."""
    found, expected = (_detailed(origin) for origin in (theirs, ours))
    if theirs["preprocessing"] is None:
        remedy = (
            "X came as tensors. Give the raw inputs instead, with --like (like=), or a Dataset that keeps the same "
            "evaluation transform in its .transform"
        )
    elif ours["preprocessing"] is None and not (ours.get("images") or {}).get("steps"):
        remedy = "The fit's rows came as tensors. Prepare X in the same way, or extract both from the raw inputs"
    elif (ours["preprocessing"] or {}).get("kind") == "transform" and not (ours.get("images") or {}).get("steps"):
        remedy = "That transform is opaque, so give it again: from its factory, or as --transform (transform=)"
    else:
        remedy = "Extract both from the same model with the same options, which --like (like=) repeats"
    return f"X was extracted with other preprocessing than the rows fitted on ({found}, not {expected}). {remedy}."


def _detailed(origin: dict[str, Any]) -> str:
    steps = (origin.get("images") or {}).get("steps")
    return f"{origin['preprocessing']!s:.200}" if steps is None else f"[{steps_text(steps)}]"


def transforms_input(origin: dict[str, Any]) -> bool | None:
    """Whether a named GoogLeNet or Inception rescaled its input, which no weight shows. None for other models."""
    name = (origin.get("model") or "").lower().partition(".")[0]
    is_one = name in ("torchvision:googlenet", "torchvision:inception_v3")
    return origin.get("transform_input", True) if is_one else None
