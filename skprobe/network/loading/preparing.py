"""Settle how a model's images are prepared. A flag wins, then an earlier extraction, the checkpoint, and the model."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from skprobe.images.description import numbers_text
from skprobe.images.options import ImageOptions
from skprobe.network.loading.images import PlainImage, as_json
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.own_transforms import add_transform, given_transform
from skprobe.network.loading.preprocessors import add_preprocessor
from skprobe.network.loading.record import Record
from skprobe.network.loading.steps import (
    Step,
    Steps,
    center_crop,
    is_geometry,
    normalize,
    one_shape,
    resize,
    size_after,
    tidied,
    trial_rows,
)
from skprobe.network.loading.translation import steps_of
from skprobe.provenance import Provenance

_SIZE = "--image-size (image_size=)"
_STATISTICS = "--mean and --std (mean=, std=)"
_SCALED_TWICE = (
    "The model scales pixels from 0 to 255 itself, so they are scaled twice. Unless they were in training too, "
    f"drop {_STATISTICS}."
)
_OPAQUE = "The model's own transform is not made of known steps. Change that, or give another as --transform."


def settle_images(
    loaded: LoadedModel, options: ImageOptions, record: Record | None, earlier: Provenance | None
) -> None:
    """`record` is the checkpoint's, if there is one, and `earlier` the provenance of an extraction to repeat."""
    if loaded.tokenize is not None:
        if options.given:
            raise ValueError(f"{options.given[0]} is for images, and the model takes texts. Drop it.")
        return
    if options.transform is not None:
        _take_transform(loaded, options.transform)
    elif loaded.preprocessing is not None and loaded.prepare_image is not None:
        loaded.image_steps = steps_of(loaded.prepare_image)
    if loaded.range_doubt and not (options.mean or options.std or loaded.has_own_preprocessing or earlier):
        loaded.image_doubts.append(loaded.range_doubt)
    if (options.mean or options.std) and (loaded.preprocessing or {}).get("maximum") == 255:
        loaded.image_doubts.append(_SCALED_TWICE)
    own = loaded.image_steps
    record = record and _applicable(record, loaded.module, _entry(own or [], "channels") or 3)
    steps = _wanted_steps(loaded, options, record, earlier) if options.transform is None else own
    if steps is not None and steps != own:
        loaded.prepare_image = Steps(steps)
        loaded.preprocessing = _restated(loaded.preprocessing or {}, steps)
        loaded.image_steps = steps
    if record is not None and earlier is None:
        loaded.image_doubts += _contradictions(record, loaded)
        if not loaded.has_own_preprocessing:
            loaded.image_doubts += _assumptions(record, options, loaded) + _unknown_resize(record, options, loaded)


def _take_transform(loaded: LoadedModel, transform: Any) -> None:
    if hasattr(transform, "to_json_string"):
        add_preprocessor(loaded, transform)
    else:
        add_transform(loaded, given_transform(transform), "The transform")
    assert loaded.prepare_image is not None
    loaded.image_steps = steps_of(loaded.prepare_image)
    loaded.image_sources.append("--transform")


def _wanted_steps(
    loaded: LoadedModel, options: ImageOptions, record: Record | None, earlier: Provenance | None
) -> list[Step] | None:
    steps = loaded.image_steps
    if earlier is not None and (repeated := _repeated(loaded, earlier)) is not None:
        loaded.image_sources.append("--like")
        return _with_options(repeated, options, None)
    if record is None or loaded.has_own_preprocessing or not _may_use_record(loaded, earlier):
        record = Record()
    is_recorded = any([record.size, record.mean, record.std, record.resize, record.crop_pct, record.interpolation])
    if not options.given and not is_recorded:
        return steps
    if steps is None and loaded.preprocessing is not None:
        if not options.given:
            loaded.image_doubts.append(f"What the checkpoint records of its images is not used. {_OPAQUE}")
            return None
        raise ValueError(f"{options.given[0]} cannot be used. {_OPAQUE}")
    if steps is None:
        steps = _bare_steps(loaded, options, record)
    loaded.image_sources += ["the checkpoint"] if is_recorded else []
    loaded.image_sources += options.given
    return _with_options(_with_record(steps, record), options, record if not loaded.has_own_preprocessing else None)


def _repeated(loaded: LoadedModel, earlier: Provenance) -> list[Step] | None:
    """A transform of the user's own is replaced only if it was then, so that a change in it is refused."""
    if loaded.has_own_preprocessing and "steps" not in (earlier.preprocessing or {}):
        return None
    return earlier.image_steps


def _may_use_record(loaded: LoadedModel, earlier: Provenance | None) -> bool:
    """Not if the extraction to repeat had the model's own preprocessing."""
    return earlier is None or earlier.preprocessing != loaded.preprocessing


def _applicable(record: Record, model: nn.Module, channels: int) -> Record:
    """Without what is meant for the network itself: an MLP's input_size, or statistics that it applies inside."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        record = replace(record, size=None)
    if {len(record.mean or [0]), len(record.std or [1])} - {1, channels}:
        return replace(record, mean=None, std=None, doubts=[*record.doubts, f"mean={record.mean}, std={record.std}"])
    return replace(record, mean=None, std=None) if _normalises_inside(model) else record


def _normalises_inside(model: nn.Module) -> bool:
    for module in model.modules():
        names = [*vars(module), *module._buffers, *module._parameters]
        if any(name.lower().rpartition("_")[2] == "std" for name in names) and not hasattr(module, "pretrained_cfg"):
            return any(name.lower().rpartition("_")[2] == "mean" for name in names)
    return False


def _bare_steps(loaded: LoadedModel, options: ImageOptions, record: Record) -> list[Step]:
    """For a model that brings no preprocessing at all."""
    if not (options.mean or options.std or record.mean or record.std):
        loaded.image_doubts.append(f"Nothing says how the model's images are normalised. Give {_STATISTICS}.")
    return steps_of(PlainImage.suiting(loaded.module)) or []


def _with_record(steps: list[Step], record: Record) -> list[Step]:
    steps = _with_statistics(steps, record.mean, record.std)
    size = record.size or size_after(steps)
    if size is not None and (record.resize or record.crop_pct or size != size_after(steps)):
        return _with_geometry(steps, _geometry(size, record, steps))
    # At the model's own size, with no word of a crop, its own crop stands.
    changed = {} if record.interpolation is None else {"interpolation": record.interpolation}
    return [step | changed if "interpolation" in step else step for step in steps]


def _with_options(steps: list[Step], options: ImageOptions, record: Record | None) -> list[Step]:
    """Without a record, the steps are the user's own, and stand if they end at the size that is asked for."""
    steps = _with_statistics(steps, options.mean, options.std)
    size = options.image_size
    if size is None or (record is None and options.resize is None and size == size_after(steps)):
        return steps
    record = record or Record()
    if options.resize is not None or size != record.size:
        record = replace(record, resize=options.resize)
    return _with_geometry(steps, _geometry(size, record, steps))


def _geometry(size: tuple[int, int], record: Record, steps: list[Step]) -> list[Step]:
    if record.resize is not None:
        return [resize(record.resize, record.interpolation or "bilinear"), center_crop(size)]
    if record.crop_pct is None:
        return [resize(size, record.interpolation or "bilinear")]
    # As timm evaluates.
    interpolation = record.interpolation or _entry(steps, "interpolation") or "bilinear"
    height, width = (math.floor(side / record.crop_pct) for side in size)
    if record.crop_mode == "squash":
        return [resize((height, width), interpolation), center_crop(size)]
    if record.crop_mode == "border":
        fill = [round(255 * value) for value in _entry(steps, "mean") or [0]]
        return [resize((height, width), interpolation, "resize_to_fit"), center_crop(size, fill)]
    return [resize(height if height == width else (height, width), interpolation, "resize_to_cover"), center_crop(size)]


def _with_geometry(steps: list[Step], geometry: list[Step]) -> list[Step]:
    grey = [step for step in steps if step["step"] == "grey"]
    return tidied([*grey, *geometry, *(step for step in steps if step not in grey and not is_geometry(step))])


def _with_statistics(steps: list[Step], mean: tuple[float, ...] | None, std: tuple[float, ...] | None) -> list[Step]:
    if mean is None and std is None:
        return steps
    channels = _entry(steps, "channels") or 3
    for name, numbers in (("mean", mean), ("std", std)):
        if numbers is not None and len(numbers) not in (1, channels):
            raise ValueError(
                f"The {name} has {len(numbers)} numbers, and the model's images have {channels} channel(s). "
                f"Give --{name} ({name}=) as one number, or one a channel."
            )
    scaling = [
        {"step": "divide", "by": 255},
        normalize(mean or _entry(steps, "mean") or 0, std or _entry(steps, "std") or 1),
    ]
    return tidied([*(step for step in steps if step["step"] not in ("divide", "normalize")), *scaling])


def _entry(steps: list[Step], key: str) -> Any:
    return next((step[key] for step in steps if key in step), None)


def _restated(own: dict[str, Any], steps: list[Step]) -> dict[str, Any]:
    """The steps, beside the fields that the model's own record has and that can be told from them."""
    size = size_after(steps)
    channels = _entry(steps, "channels") or 3
    first = next(filter(is_geometry, steps), {})
    resized: list[Any] = [first["size"]] if "size" in first else [first.get("height"), first.get("width")]
    told = {"mean": _entry(steps, "mean") or [0] * channels, "std": _entry(steps, "std") or [1] * channels}
    told |= {"input_size": size and [channels, *size], "interpolation": first.get("interpolation")}
    if size is not None and own.get("kind") == "timm":
        mode = {"resize": "squash", "resize_to_fit": "border"}.get(first["step"], "center")
        told |= {"kind": "timm", "crop_pct": size[0] / resized[0], "crop_mode": mode}
    if size is not None and own.get("kind") == "torchvision":
        told |= {"kind": "torchvision", "resize_size": resized, "crop_size": size[:1] if len(set(size)) == 1 else size}
    if "channels_last" in own:
        told["channels_last"] = own["channels_last"]
    return as_json({"kind": "steps", **told, "steps": steps})


def _contradictions(record: Record, loaded: LoadedModel) -> list[str]:
    differences = [] if loaded.image_steps is None else _other_settings(record, loaded.image_steps)
    size = None if record.size is None else _size_made(loaded)
    if record.size is not None and size is not None and size != record.size:
        differences.insert(0, "the size {} x {}, and not {} x {}".format(*record.size, *size))
    winner = "Your own preprocessing" if loaded.has_own_preprocessing else "What you gave"
    return [f"The checkpoint records {'; '.join(differences)}. {winner} is used."] if differences else []


def _size_made(loaded: LoadedModel) -> tuple[int, ...] | None:
    if loaded.image_steps is not None or loaded.prepare_image is None:
        return size_after(loaded.image_steps or [])
    shape = one_shape(trial_rows(loaded.prepare_image))
    return shape[1:] if shape is not None and len(shape) == 3 else None


def _other_settings(record: Record, steps: list[Step]) -> list[str]:
    differences = []
    for name, unset in (("mean", [0]), ("std", [1])):
        recorded = getattr(record, name)
        used = numbers_text(_entry(steps, name) or unset)
        if recorded is not None and numbers_text(recorded) != used:
            differences.append(f"the {name} {numbers_text(recorded)}, and not {used}")
    if record.resize is not None and _entry(steps, "size") not in (None, record.resize):
        differences.append(f"a resize to {record.resize}, and not {_entry(steps, 'size')}")
    return differences


def _assumptions(record: Record, options: ImageOptions, loaded: LoadedModel) -> list[str]:
    unknown = {}
    if not (record.size or options.image_size):
        unknown["size"] = _SIZE
    is_normalised = (record.mean or options.mean) and (record.std or options.std)
    if not is_normalised and not _normalises_inside(loaded.module):
        unknown["normalisation"] = _STATISTICS
    if not unknown:
        return []
    unread = f" Not used, as they disagree or cannot be read: {'; '.join(record.doubts)}." if record.doubts else ""
    return [
        f"The checkpoint does not record the {' or the '.join(unknown)} of its images, so the model's default is "
        f"assumed. If training used another, the calibration will be wrong. Give {', '.join(unknown.values())}, "
        f"or the whole preprocessing as --transform (transform=).{unread}"
    ]


def _unknown_resize(record: Record, options: ImageOptions, loaded: LoadedModel) -> list[str]:
    if not record.lacks_resize or record.size is None or options.image_size:
        return []
    is_whole = any(step["step"] == "resize" for step in loaded.image_steps or [])
    assumed = "the whole image is resized, and nothing is cut" if is_whole else "the model's default is assumed"
    return [
        f"The checkpoint tells of a crop, but gives no one size for the shorter side before it, so {assumed}. Give "
        f"{_SIZE} and, for a crop, --resize (resize=); or the whole preprocessing as --transform (transform=)."
    ]
