"""What a checkpoint records of its images and classes, under the names that trainers use."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from skprobe.network.loading.steps import INTERPOLATIONS
from skprobe.network.loading.unpickling import plain

# Where settings are kept. Elsewhere a "mean" is as likely to be a metric's.
_PLACES = {
    *("args", "opt", "opts", "options", "params", "settings", "config", "cfg", "meta", "metadata", "info"),
    *("hyper_parameters", "datamodule_hyper_parameters", "hyperparameters", "hparams", "init_args", "model_args"),
    *("data", "dataset", "data_config", "data_cfg", "train_args", "train_config", "model_config", "pretrained_cfg"),
    *("model", "input", "preprocess", "preprocessing", "transform", "normalize", "normalization", "norm"),
}
_DEPTH = 4
_MOST_NUMBERS = 100_000  # A larger tensor is no setting.


@dataclass(frozen=True)
class Record:
    """A field is None where the checkpoint does not say."""

    size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: int | None = None  # Of the shorter side, before a crop.
    lacks_resize: bool = False  # Whether it tells of a crop, and not of the size that it is cut from.
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    classes: list[str] | None = None
    transform_input: bool | None = None
    timm_args: Mapping[str, Any] | None = None  # Of timm's train.py, where a None means the model's default.
    doubts: list[str] = field(default_factory=list)  # Entries that are not used, as they cannot be read or disagree.


def read_record(content: Any) -> Record:
    places = list(_places(content, _DEPTH))
    doubts: list[str] = []
    found = {name: _agreed(places, keys, read, doubts) for name, (read, keys) in _ENTRIES.items()}
    if max(found["mean"] or [0]) > 1 or min(found["std"] or [0]) > 1:  # For pixels from 0 to 255.
        found |= {name: tuple(value / 255 for value in found[name]) for name in ("mean", "std") if found[name]}
    if found["std"] is not None and min(found["std"]) <= 0:
        doubts.append(f"std={list(found['std'])}")
        found["std"] = None
    lacks_resize = _tells_of_crop(places) and not (found["resize"] or found["crop_pct"])
    return Record(**found, lacks_resize=lacks_resize, timm_args=_timm_args(places), doubts=doubts)


def without_default_crop(record: Record) -> Record:
    """For a model that was built for the recorded size, whose pretrained crop would pass for its own."""
    if record.size is None or record.resize or record.crop_pct:
        return record
    return replace(record, crop_pct=1.0, crop_mode="squash", interpolation=record.interpolation or "bilinear")


def _places(content: Any, depth: int) -> Iterator[Mapping[str, Any]]:
    """The mappings that hold settings. One of tensors alone is a state dict."""
    place = _value(content) if not isinstance(content, torch.Tensor) else None
    if not depth or not isinstance(place, Mapping) or all(map(torch.is_tensor, place.values())):
        return
    yield place
    for key, value in place.items():
        if isinstance(key, str) and key.lower() in _PLACES:
            yield from _places(value, depth - 1)


def _tells_of_crop(places: list[Mapping[str, Any]]) -> bool:
    """By the crop's size, or by a resize before it that cannot be used."""
    unread: list[str] = []
    crop = _agreed(places, _CROPS, _size, unread)
    _agreed(places, _RESIZES, _side, unread)
    return crop is not None or bool(unread)


def _timm_args(places: list[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    args = _value(places[0].get("args")) if places else None
    is_timms = isinstance(args, Mapping) and ("crop_pct" in args or {"arch", "version"} <= places[0].keys())
    return args if is_timms else None


def _agreed(
    places: list[Mapping[str, Any]], keys: tuple[str, ...], read: Callable[[Any], Any], doubts: list[str]
) -> Any:
    """Within one place the first of the keys counts. Places must agree."""
    found = {}
    for place in places:
        lowered = {key.lower(): value for key, value in place.items() if isinstance(key, str)}
        for key in filter(lowered.__contains__, keys):
            value = _value(lowered[key])
            try:
                setting = None if value is None or value == "" else read(value)
            except (TypeError, ValueError, LookupError, OverflowError):
                doubts.append(f"{key}={value!r:.60}")
                continue
            if setting is not None:
                found[f"{key}={setting!r:.60}"] = setting
                break
    settings = list(found.values())
    if any(setting != settings[0] for setting in settings):
        doubts.append(" against ".join(found))
        return None
    return settings[0] if settings else None


def _value(value: Any) -> Any:
    """safetensors' metadata holds only texts, in which lists come as JSON or as Python prints them."""
    if isinstance(value, torch.Tensor) and value.numel() > _MOST_NUMBERS:
        return None
    value = plain(value)
    if not isinstance(value, str):
        return value
    as_printed = value.replace("'", '"').replace("(", "[").replace(",)", "]").replace(")", "]")
    for text in (value, as_printed, f"[{value}]"):
        try:
            return json.loads(text) if value else None
        except (ValueError, RecursionError):
            continue
    return value


def _items(value: Any, depth: int = _DEPTH) -> list[Any]:
    value = plain(value)
    if depth and isinstance(value, list | tuple):
        return [item for part in value for item in _items(part, depth - 1)]
    return [value]


def _numbers(value: Any) -> tuple[float, ...]:
    numbers = tuple(float(f"{float(item):.7g}") for item in _items(value))
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers[:1] if len(set(numbers)) == 1 else numbers


def _size(value: Any) -> tuple[int, int] | None:
    if isinstance(value, Mapping):
        value = [value["height"], value["width"]]
    sides = [int(side) for side in (value.lower().split("x") if isinstance(value, str) else _items(value))]
    if len(sides) == 3:
        sides = sides[1:] if sides[0] <= 4 else sides[:2]
    if not 1 <= len(sides) <= 2:
        raise ValueError
    return (sides[0], sides[-1]) if min(sides) > 4 else None  # Less is a count of channels.


def _side(value: Any) -> int | None:
    if isinstance(value, bool):
        return None
    (side,) = _items(value)
    return int(side) if int(side) > 4 else None


def _fraction(value: Any) -> float:
    if not 0.1 <= float(value) <= 2:
        raise ValueError
    return float(value)


def _one_of(*choices: str) -> Callable[[Any], str]:
    return lambda value: choices[choices.index(str(value).lower())]


def _classes(value: Any) -> list[str] | None:
    """From a list, or a mapping in either direction. A count, or the columns' own numbers, name nothing."""
    if isinstance(value, Mapping):
        pairs = [(plain(key), plain(item)) for key, item in value.items()]
        if all(isinstance(item, int) and not isinstance(key, int) for key, item in pairs):
            pairs = [(item, key) for key, item in pairs]
        by_column = {int(column): name for column, name in pairs}
        value = [by_column[column] for column in range(len(pairs))]
    if isinstance(value, str) and "," in value:
        value = [name.strip() for name in value.split(",")]
    if not isinstance(value, list | tuple):
        return None
    names = [plain(name) for name in value]
    if not all(isinstance(name, str | int) for name in names):
        raise ValueError
    texts = [str(name) for name in names]
    are_numbers = [text.removeprefix("LABEL_") for text in texts] == [str(column) for column in range(len(texts))]
    return None if are_numbers or len(texts) < 2 else texts


def _switch(value: Any) -> bool:
    return {"true": True, "false": False}[str(value).lower()]


def _for_evaluation(*keys: str) -> tuple[str, ...]:
    return tuple(f"{split}_{key}" for split in ("val", "valid", "eval", "test") for key in keys)


_CROPS = (*_for_evaluation("crop_size"), "crop_size")
_RESIZES = (*_for_evaluation("resize_size", "resize"), "resize_size", "resize")
# Not val_size, which is a number of rows, nor test_input_size, which timm's configs hold and its loaders pass over.
_SIZES = (
    *_CROPS,
    *_for_evaluation("img_size", "image_size"),
    *("input_size", "img_size", "image_size", "imgsz", "im_size", "input_shape"),
)
_CLASSES = ("class_to_idx", "idx_to_class", "class_names", "classes", "label_names", "id2label", "label2id")
_ENTRIES: dict[str, tuple[Callable[[Any], Any], tuple[str, ...]]] = {
    "size": (_size, _SIZES),
    "mean": (_numbers, ("mean", "image_mean", "img_mean", "norm_mean", "normalize_mean", "pixel_mean")),
    "std": (_numbers, ("std", "image_std", "img_std", "norm_std", "normalize_std", "pixel_std")),
    "resize": (_side, _RESIZES),
    "crop_pct": (_fraction, ("crop_pct", "eval_crop_ratio")),
    "crop_mode": (_one_of("center", "squash", "border"), ("crop_mode",)),
    "interpolation": (_one_of(*INTERPOLATIONS), ("interpolation",)),
    "classes": (_classes, _CLASSES),
    "transform_input": (_switch, ("transform_input",)),
}
