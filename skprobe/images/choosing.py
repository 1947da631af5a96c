"""Choose how a model's images are prepared.

Four things can say how. In order of priority, they are the user's options, an earlier extraction that is to be
repeated, what the checkpoint records, and the model's own default. A transform of the user's own counts for more
than the checkpoint does.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import nn

from skprobe.common.modules import modules_of
from skprobe.images.options import ImageOptions
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.steps import (
    ImageStep,
    canonical,
    center_crop,
    changes_size,
    channels_after,
    divide,
    normalize,
    numbers_text,
    resize,
    setting_of,
    size_after,
)
from skprobe.images.transforms import PlainTransform, StepsTransform
from skprobe.images.translation import common_shape, steps_of, trial_outputs
from skprobe.messages import option
from skprobe.preprocessing import JSON, as_stored


@dataclass(frozen=True)
class RecordedImageSettings:
    """What a checkpoint records of the images that it was trained on. A field is None where it does not say."""

    size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: int | None = None  # The shorter side before a crop.
    crop_pct: float | None = None  # The share of each side that the crop keeps, as in timm.
    crop_mode: str | None = None
    interpolation: str | None = None
    lacks_resize: bool = False  # Whether it mentions a crop, but not the size that the crop is cut from.
    ignored: list[str] = field(default_factory=list)  # The entries that cannot be read, or that disagree.

    @property
    def is_empty(self) -> bool:
        return not any([self.size, self.mean, self.std, self.resize, self.crop_pct, self.interpolation])


class EarlierPreprocessing(Protocol):
    """The part of an extraction's provenance that says how its images were prepared."""

    @property
    def preprocessing(self) -> JSON | None: ...

    @property
    def image_steps(self) -> list[ImageStep] | None: ...


def choose_image_preprocessor(
    model: nn.Module,
    own: ImagePreprocessor | None,
    options: ImageOptions,
    recorded: RecordedImageSettings | None,
    earlier: EarlierPreprocessing | None,
) -> ImagePreprocessor | None:
    """Return the preprocessor to use, with its warnings, or None if nothing says that the model takes images.

    `own` is the preprocessor that the model has so far, which is the user's if `options` has a transform. `recorded`
    is None if there is no checkpoint.
    """
    chosen = own or ImagePreprocessor.missing("The model has no image preprocessing.", model)
    chosen.warnings += _range_warnings(chosen, options, earlier)
    if recorded is not None:
        recorded = _about_images(recorded, model, channels_after(chosen.steps or []))
    if options.transform is not None:
        chosen.set_by.append(option("transform"))
    else:
        steps = _choose_steps(model, chosen, options, recorded, earlier)
        if steps is not None and steps != chosen.steps:
            record = _record_of_steps(steps, chosen.record or {})
            chosen = replace(chosen, transform=StepsTransform(steps), record=record, passes_uint8=False)
    if own is None and chosen.record is None:
        return None
    if recorded is not None and earlier is None:
        chosen.warnings += _contradiction_warnings(recorded, chosen)
        if not chosen.is_from_user:
            chosen.warnings += _assumption_warnings(recorded, options, model)
            chosen.warnings += _crop_warnings(recorded, options, chosen)
    return chosen


def _choose_steps(
    model: nn.Module,
    own: ImagePreprocessor,
    options: ImageOptions,
    recorded: RecordedImageSettings | None,
    earlier: EarlierPreprocessing | None,
) -> list[ImageStep] | None:
    """Return the steps to use, or None to keep an opaque transform. This adds to `own.set_by` and `own.warnings`."""
    repeated = _steps_to_repeat(own, earlier)
    if repeated is not None:
        own.set_by.append(option("like"))
        return _with_options(repeated, options, None)

    earlier_used_default = earlier is not None and earlier.preprocessing == own.record
    if recorded is None or own.is_from_user or earlier_used_default:
        recorded = RecordedImageSettings()
    if not options.given and recorded.is_empty:
        return own.steps

    steps = own.steps
    if steps is None and own.record is not None:
        cause = (
            "The model's own transform is not made of known steps. Change that transform, or give another as "
            f"{option('transform')}."
        )
        if options.given:
            raise ValueError(f"{option(options.given[0])} cannot be used. {cause}")
        own.warnings.append(f"What the checkpoint records of its images is not used. {cause}")
        return None
    if steps is None:  # The model brings no preprocessing at all.
        steps = steps_of(PlainTransform.for_model(model)) or []
        if not (options.mean or options.std or recorded.mean or recorded.std):
            own.warnings.append(f"Nothing says how the model's images are normalised. Give {_mean_and_std()}.")

    if not recorded.is_empty:
        own.set_by.append("the checkpoint")
    own.set_by += map(option, options.given)
    steps = _with_recorded(steps, recorded)
    return _with_options(steps, options, None if own.is_from_user else recorded)


def _steps_to_repeat(own: ImagePreprocessor, earlier: EarlierPreprocessing | None) -> list[ImageStep] | None:
    """Return the steps of the earlier extraction, if they are to replace the model's own.

    A transform of the user's is replaced only if it was replaced then too. Otherwise a change in that transform would
    be hidden, where it should be refused.
    """
    if earlier is None:
        return None
    was_replaced = "steps" in (earlier.preprocessing or {})
    if own.is_from_user and not was_replaced:
        return None
    return earlier.image_steps


def _about_images(recorded: RecordedImageSettings, model: nn.Module, channels: int) -> RecordedImageSettings:
    """Drop the settings that are meant for the network itself, such as an MLP's `input_size`."""
    if not any(isinstance(module, nn.Conv2d) for module in modules_of(model)):
        recorded = replace(recorded, size=None)
    statistics = [numbers for numbers in (recorded.mean, recorded.std) if numbers]
    if any(len(numbers) not in (1, channels) for numbers in statistics):
        ignored = [*recorded.ignored, f"mean={recorded.mean}, std={recorded.std}"]
        return replace(recorded, mean=None, std=None, ignored=ignored)
    if _normalises_inside(model):
        return replace(recorded, mean=None, std=None)
    return recorded


def _normalises_inside(model: nn.Module) -> bool:
    """Tell whether the first module that has an attribute like `std` or `pixel_std` also has one for the mean."""
    for module in modules_of(model):
        if hasattr(module, "pretrained_cfg"):  # timm's models may hold these numbers, but do not apply them.
            continue
        names = [*vars(module), *module._buffers, *module._parameters]
        last_words = {name.lower().rpartition("_")[2] for name in names}
        if "std" in last_words:
            return "mean" in last_words
    return False


def _with_recorded(steps: list[ImageStep], recorded: RecordedImageSettings) -> list[ImageStep]:
    """Return the steps, changed as the checkpoint says."""
    steps = _with_statistics(steps, recorded.mean, recorded.std)
    size = recorded.size or size_after(steps)
    if size is not None and (recorded.resize or recorded.crop_pct or size != size_after(steps)):
        return _with_size(steps, size, recorded)
    # The size is the model's own and no crop is recorded, so the model's own crop stays.
    if recorded.interpolation is None:
        return steps
    change = {"interpolation": recorded.interpolation}
    return [step | change if "interpolation" in step else step for step in steps]


def _with_options(
    steps: list[ImageStep], options: ImageOptions, recorded: RecordedImageSettings | None
) -> list[ImageStep]:
    """Return the steps, changed as the options say.

    `recorded` is None if the steps are the user's own or an earlier extraction's. Their resize and crop then stay if
    they already give the size that is asked for.
    """
    steps = _with_statistics(steps, options.mean, options.std)
    size = options.image_size
    if size is None:
        return steps
    if recorded is None:
        if options.resize is None and size == size_after(steps):
            return steps
        recorded = RecordedImageSettings()
    if options.resize is not None or size != recorded.size:
        recorded = replace(recorded, resize=options.resize)
    return _with_size(steps, size, recorded)


def _with_size(steps: list[ImageStep], size: tuple[int, int], recorded: RecordedImageSettings) -> list[ImageStep]:
    """Return the steps, with their resize and crop replaced by ones that give `size`."""
    to_grey = [step for step in steps if step["step"] == "grey"]
    others = [step for step in steps if step["step"] != "grey" and not changes_size(step)]
    return canonical([*to_grey, *_resize_and_crop(steps, size, recorded), *others])


def _resize_and_crop(steps: list[ImageStep], size: tuple[int, int], recorded: RecordedImageSettings) -> list[ImageStep]:
    """Return the steps that bring an image to `size`. Unless a crop is recorded, the whole image is resized."""
    if recorded.resize is not None:
        return [resize(recorded.resize, recorded.interpolation or "bilinear"), center_crop(size)]
    if recorded.crop_pct is None:
        return [resize(size, recorded.interpolation or "bilinear")]
    # The rest follows timm's transform for evaluation.
    interpolation = recorded.interpolation or setting_of(steps, "interpolation") or "bilinear"
    height, width = (math.floor(side / recorded.crop_pct) for side in size)
    if recorded.crop_mode == "squash":
        return [resize((height, width), interpolation), center_crop(size)]
    if recorded.crop_mode == "border":
        mean = setting_of(steps, "mean") or [0]
        fill = [round(255 * value) for value in mean]
        return [resize((height, width), interpolation, "resize_to_fit"), center_crop(size, fill)]
    if height == width:
        return [resize(height, interpolation), center_crop(size)]
    return [resize((height, width), interpolation, "resize_to_cover"), center_crop(size)]


def _with_statistics(
    steps: list[ImageStep], mean: tuple[float, ...] | None, std: tuple[float, ...] | None
) -> list[ImageStep]:
    """Return the steps with this mean and std, which are for pixels from 0 to 1. None keeps the steps' own."""
    if mean is None and std is None:
        return steps
    channels = channels_after(steps)
    for name, numbers in (("mean", mean), ("std", std)):
        if numbers is not None and len(numbers) not in (1, channels):
            raise ValueError(
                f"The {name} has {len(numbers)} numbers, and the model's images have {channels} channel(s). Give "
                f"{option(name)} as one number, or as one for each channel."
            )
    new_mean = mean or setting_of(steps, "mean") or 0
    new_std = std or setting_of(steps, "std") or 1
    others = [step for step in steps if step["step"] not in ("divide", "normalize")]
    return canonical([*others, divide(255), normalize(new_mean, new_std)])


def _record_of_steps(steps: list[ImageStep], own_record: JSON) -> JSON:
    """Return the record for these steps. It keeps the kind and the keys of the model's own record where it can."""
    size = size_after(steps)
    channels = channels_after(steps)
    resizing = next(filter(changes_size, steps), {})
    record = {
        "kind": "steps",
        "steps": steps,
        "mean": setting_of(steps, "mean") or [0] * channels,
        "std": setting_of(steps, "std") or [1] * channels,
        "input_size": None if size is None else [channels, *size],
        "interpolation": resizing.get("interpolation"),
    }
    resize_size: list[Any] = [resizing.get("height"), resizing.get("width")]
    if "size" in resizing:
        resize_size = [resizing["size"]]
    if size is not None and own_record.get("kind") == "timm":
        crop_mode = {"resize": "squash", "resize_to_fit": "border"}.get(resizing["step"], "center")
        record |= {"kind": "timm", "crop_pct": size[0] / resize_size[0], "crop_mode": crop_mode}
    if size is not None and own_record.get("kind") == "torchvision":
        crop_size = size[:1] if size[0] == size[1] else size
        record |= {"kind": "torchvision", "resize_size": resize_size, "crop_size": crop_size}
    if "channels_last" in own_record:
        record["channels_last"] = own_record["channels_last"]
    return as_stored(record)


def _mean_and_std() -> str:
    return f"{option('mean')} and {option('std')}"


def _range_warnings(own: ImagePreprocessor, options: ImageOptions, earlier: EarlierPreprocessing | None) -> list[str]:
    """Warn if the range of the pixels is a guess, or if the options scale pixels that the model scales itself."""
    if options.mean is None and options.std is None:
        is_guessed = earlier is None and not own.is_from_user
        return [own.range_warning] if own.range_warning and is_guessed else []
    if (own.record or {}).get("maximum") == 255:
        return [
            "The model scales pixels from 0 to 255 itself, so they are scaled twice. Unless they were scaled twice in "
            f"training too, drop {_mean_and_std()}."
        ]
    return []


def _contradiction_warnings(recorded: RecordedImageSettings, chosen: ImagePreprocessor) -> list[str]:
    """Warn of each setting in which the chosen preprocessing differs from what the checkpoint records."""
    differences = []
    if recorded.size is not None:
        size = _output_size(chosen)
        if size is not None and size != recorded.size:
            differences.append("the size {} x {}, and not {} x {}".format(*recorded.size, *size))
    if chosen.steps is not None:
        for name, numbers, default in (("mean", recorded.mean, [0]), ("std", recorded.std, [1])):
            used = numbers_text(setting_of(chosen.steps, name) or default)
            if numbers is not None and numbers_text(numbers) != used:
                differences.append(f"the {name} {numbers_text(numbers)}, and not {used}")
        shorter_side = setting_of(chosen.steps, "size")
        if recorded.resize is not None and shorter_side not in (None, recorded.resize):
            differences.append(f"a resize to {recorded.resize}, and not {shorter_side}")
    if not differences:
        return []
    winner = "Your own preprocessing" if chosen.is_from_user else "What you gave"
    return [f"The checkpoint records {'; '.join(differences)}. {winner} is used."]


def _output_size(preprocessor: ImagePreprocessor) -> tuple[int, ...] | None:
    """Return the height and the width of the prepared images, or None if they are not known to be fixed."""
    if preprocessor.steps is not None:
        return size_after(preprocessor.steps)
    shape = common_shape(trial_outputs(preprocessor.transform))
    if shape is None or len(shape) != 3:
        return None
    return shape[1:]


def _assumption_warnings(recorded: RecordedImageSettings, options: ImageOptions, model: nn.Module) -> list[str]:
    """Warn if neither the checkpoint nor the user gives the size or the normalisation, so that a default is used."""
    unknown = []
    remedies = []
    if not (recorded.size or options.image_size):
        unknown.append("size")
        remedies.append(option("image_size"))
    is_normalisation_known = (recorded.mean or options.mean) and (recorded.std or options.std)
    if not is_normalisation_known and not _normalises_inside(model):
        unknown.append("normalisation")
        remedies.append(_mean_and_std())
    if not unknown:
        return []
    message = (
        f"The checkpoint does not record the {' or the '.join(unknown)} of its images, so the model's default is "
        f"assumed. If training used another, the calibration will be wrong. Give {', '.join(remedies)}, or the whole "
        f"preprocessing as {option('transform')}."
    )
    if recorded.ignored:
        message += f" These entries are not used, as they disagree or cannot be read: {'; '.join(recorded.ignored)}."
    return [message]


def _crop_warnings(recorded: RecordedImageSettings, options: ImageOptions, chosen: ImagePreprocessor) -> list[str]:
    """Warn if the checkpoint records a crop without the size that it is cut from."""
    if not recorded.lacks_resize or recorded.size is None or options.image_size:
        return []
    assumed = "the model's default is assumed"
    if any(step["step"] == "resize" for step in chosen.steps or []):
        assumed = "the whole image is resized, and nothing is cut"
    return [
        f"The checkpoint mentions a crop, but gives no one size for the shorter side before it, so {assumed}. Give "
        f"{option('image_size')} and, for a crop, {option('resize')}. Or give the whole preprocessing as "
        f"{option('transform')}."
    ]
