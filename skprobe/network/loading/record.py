"""Read what a checkpoint records of its images and classes, under the names that trainers commonly use.

A *section* is a mapping in the checkpoint that holds settings, such as its top level or its "args". A *parser* turns
the value of an entry into a setting. It returns None if the entry is about something else, and raises an error if the
entry cannot be read.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from skprobe.images.steps import INTERPOLATIONS

_Setting = TypeVar("_Setting")
_Section = Mapping[str, object]

# Sections are looked for only under these keys. Anywhere else, a "mean" is as likely to be that of a metric.
_SECTION_KEYS = {
    *("args", "opt", "opts", "options", "params", "settings", "config", "cfg", "meta", "metadata", "info"),
    *("hyper_parameters", "datamodule_hyper_parameters", "hyperparameters", "hparams", "init_args", "model_args"),
    *("data", "dataset", "data_config", "data_cfg", "train_args", "train_config", "model_config", "pretrained_cfg"),
    *("model", "input", "preprocess", "preprocessing", "transform", "normalize", "normalization", "norm"),
}
_MAX_DEPTH = 4  # This limits the nesting of sections and of lists.
_MOST_NUMBERS = 100_000  # A larger tensor is not a setting.
_MOST_CHANNELS = 4  # A number up to this is a count of channels, and not a size in pixels.


def _for_evaluation(*keys: str) -> tuple[str, ...]:
    return tuple(f"{split}_{key}" for split in ("val", "valid", "eval", "test") for key in keys)


# The keys of each setting, in order of preference.
_CROP_KEYS = (*_for_evaluation("crop_size"), "crop_size")
_RESIZE_KEYS = (*_for_evaluation("resize_size", "resize"), "resize_size", "resize")
# These omit val_size, which is a number of rows, and test_input_size, which timm records but does not use by default.
_SIZE_KEYS = (
    *_CROP_KEYS,
    *_for_evaluation("img_size", "image_size"),
    *("input_size", "img_size", "image_size", "imgsz", "im_size", "input_shape"),
)
_MEAN_KEYS = ("mean", "image_mean", "img_mean", "norm_mean", "normalize_mean", "pixel_mean")
_STD_KEYS = ("std", "image_std", "img_std", "norm_std", "normalize_std", "pixel_std")
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "class_names", "classes", "label_names", "id2label", "label2id")


@dataclass(frozen=True)
class Record:
    """The settings that a checkpoint records. A field is None if the checkpoint does not give it."""

    size: tuple[int, int] | None = None  # The height and width of the model's input.
    mean: tuple[float, ...] | None = None  # This and `std` are for pixels from 0 to 1.
    std: tuple[float, ...] | None = None
    resize: int | None = None  # The length of the shorter side before a crop.
    lacks_resize: bool = False  # A crop is recorded, but not the size that it is cut from.
    crop_pct: float | None = None  # This and `crop_mode` are as in timm.
    crop_mode: str | None = None
    interpolation: str | None = None
    classes: list[str] | None = None
    transform_input: bool | None = None
    timm_args: Mapping[str, Any] | None = None  # The arguments of timm's train.py. A None in them means the default.
    ignored: list[str] = field(default_factory=list)  # Entries that cannot be read, or that disagree with each other.


def read_record(content: object) -> Record:
    """Return the settings in what a checkpoint holds."""
    sections = list(_sections_in(content, _MAX_DEPTH))
    reader = _SettingsReader(sections)
    record = Record(
        size=reader.read(_SIZE_KEYS, _parse_size),
        mean=reader.read(_MEAN_KEYS, _parse_statistic),
        std=reader.read(_STD_KEYS, _parse_statistic),
        resize=reader.read(_RESIZE_KEYS, _parse_side),
        crop_pct=reader.read(("crop_pct", "eval_crop_ratio"), _parse_crop_fraction),
        crop_mode=reader.read(("crop_mode",), _parser_of_choice("center", "squash", "border")),
        interpolation=reader.read(("interpolation",), _parser_of_choice(*INTERPOLATIONS)),
        classes=reader.read(_CLASS_KEYS, _parse_classes),
        transform_input=reader.read(("transform_input",), _parse_boolean),
        timm_args=_timm_args(sections),
        ignored=reader.ignored,
    )
    if _is_for_bytes(record):
        record = replace(record, mean=_divided_by_255(record.mean), std=_divided_by_255(record.std))
    if record.std is not None and min(record.std) <= 0:
        record = replace(record, std=None, ignored=[*record.ignored, f"std={list(record.std)}"])
    if record.resize is None and record.crop_pct is None:
        record = replace(record, lacks_resize=_mentions_crop(sections))
    return record


def without_default_crop(record: Record) -> Record:
    """Return a record that resizes the whole image, if `record` gives a size but no crop.

    This is for a model that was built for the recorded size, which would otherwise keep the pretrained model's crop.
    """
    if record.size is None or record.resize or record.crop_pct:
        return record
    return replace(record, crop_pct=1.0, crop_mode="squash", interpolation=record.interpolation or "bilinear")


class _SettingsReader:
    """Reads settings from all the sections of a checkpoint, and lists the entries that it had to ignore."""

    def __init__(self, sections: list[_Section]) -> None:
        self.sections = sections
        self.ignored: list[str] = []

    def read(self, keys: tuple[str, ...], parse: Callable[[Any], _Setting | None]) -> _Setting | None:
        """Return a setting, or None if no section gives it or two sections disagree on it."""
        found = {}
        for section in self.sections:
            entry = self._first_entry(section, keys, parse)
            if entry is not None:
                key, setting = entry
                found[f"{key}={setting!r:.60}"] = setting
        settings = list(found.values())
        if any(setting != settings[0] for setting in settings):
            self.ignored.append(" against ".join(found))
            return None
        return settings[0] if settings else None

    def _first_entry(
        self, section: _Section, keys: tuple[str, ...], parse: Callable[[Any], _Setting | None]
    ) -> tuple[str, _Setting] | None:
        """Return the first of the keys that gives a setting in this section, with that setting."""
        entries = {key.lower(): value for key, value in section.items() if isinstance(key, str)}
        for key in keys:
            value = _decoded(entries.get(key))
            if value is None or value == "":
                continue
            try:
                setting = parse(value)
            except (TypeError, ValueError, LookupError, OverflowError):
                self.ignored.append(f"{key}={value!r:.60}")
                continue
            if setting is not None:
                return key, setting
        return None


def _sections_in(content: object, depth: int) -> Iterator[_Section]:
    """Yield the sections in `content`, the outermost first. A mapping of tensors alone is a state dict, and not one."""
    if depth == 0 or isinstance(content, torch.Tensor):
        return
    section = _decoded(content)
    if not isinstance(section, Mapping) or all(map(torch.is_tensor, section.values())):
        return
    yield section
    for key, value in section.items():
        if isinstance(key, str) and key.lower() in _SECTION_KEYS:
            yield from _sections_in(value, depth - 1)


def _is_for_bytes(record: Record) -> bool:
    """Tell whether the recorded mean and std are for pixels from 0 to 255."""
    has_large_mean = record.mean is not None and max(record.mean) > 1
    has_large_std = record.std is not None and min(record.std) > 1
    return has_large_mean or has_large_std


def _divided_by_255(values: tuple[float, ...] | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(value / 255 for value in values)


def _mentions_crop(sections: list[_Section]) -> bool:
    """Tell whether the sections give a crop's size, or have an entry for a crop or a resize that cannot be used."""
    reader = _SettingsReader(sections)
    crop = reader.read(_CROP_KEYS, _parse_size)
    reader.read(_RESIZE_KEYS, _parse_side)
    return crop is not None or bool(reader.ignored)


def _timm_args(sections: list[_Section]) -> _Section | None:
    """Return the checkpoint's "args" if timm's train.py wrote it."""
    if not sections:
        return None
    top_level = sections[0]
    args = _decoded(top_level.get("args"))
    if isinstance(args, Mapping) and ("crop_pct" in args or {"arch", "version"} <= top_level.keys()):
        return args
    return None


def _plain(value: object) -> Any:
    """Return a tensor, an array, or the stand-in for a pickled object, as a plain Python value."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    to_plain = getattr(type(value), "to_plain", None)  # The stand-ins of checkpoint.py have this method.
    return value if to_plain is None else to_plain(value)


def _decoded(value: object) -> object:
    """Return the plain value of an entry, and parse a text that spells a number or a list.

    The metadata of safetensors holds only texts. A list there is JSON, or as Python prints it, or separated by commas.
    """
    if isinstance(value, torch.Tensor) and value.numel() > _MOST_NUMBERS:
        return None
    value = _plain(value)
    if not isinstance(value, str):
        return value
    if not value:
        return None
    python_as_json = value.replace("'", '"').replace("(", "[").replace(",)", "]").replace(")", "]")
    for text in (value, python_as_json, f"[{value}]"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            continue
    return value


def _flattened(value: object, depth: int = _MAX_DEPTH) -> list[Any]:
    """Return the items of nested lists. Any other value is its own only item."""
    value = _plain(value)
    if depth > 0 and isinstance(value, list | tuple):
        return [item for member in value for item in _flattened(member, depth - 1)]
    return [value]


def _parse_statistic(value: object) -> tuple[float, ...]:
    """Return a mean or a std, as one number for each channel or, if they are all equal, as one for all."""
    numbers = tuple(float(f"{float(item):.7g}") for item in _flattened(value))  # float32 has only 7 true digits.
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers[:1] if len(set(numbers)) == 1 else numbers


def _parse_size(value: object) -> tuple[int, int] | None:
    """Return the height and width from one number, two, three with the channels, "64x96" or a mapping."""
    if isinstance(value, Mapping):
        value = [value["height"], value["width"]]
    items = value.lower().split("x") if isinstance(value, str) else _flattened(value)
    sides = [int(item) for item in items]
    if len(sides) == 3:
        has_channels_first = sides[0] <= _MOST_CHANNELS
        sides = sides[1:] if has_channels_first else sides[:2]
    if len(sides) not in (1, 2):
        raise ValueError
    if min(sides) <= _MOST_CHANNELS:
        return None
    return sides[0], sides[-1]


def _parse_side(value: object) -> int | None:
    if isinstance(value, bool):  # This only says whether to resize.
        return None
    (item,) = _flattened(value)
    side = int(item)
    return side if side > _MOST_CHANNELS else None


def _parse_crop_fraction(value: float | str) -> float:
    fraction = float(value)
    if not 0.1 <= fraction <= 2:
        raise ValueError
    return fraction


def _parser_of_choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        choice = str(value).lower()
        if choice not in choices:
            raise ValueError
        return choice

    return parse


def _parse_boolean(value: object) -> bool:
    return {"true": True, "false": False}[str(value).lower()]


def _parse_classes(value: object) -> list[str] | None:
    """Return the class names in the order of the columns. A count, or the columns' own numbers, give None."""
    if isinstance(value, Mapping):
        value = _names_by_column(value)
    if isinstance(value, str) and "," in value:
        value = [name.strip() for name in value.split(",")]
    if not isinstance(value, list | tuple):
        return None
    items = [_plain(item) for item in value]
    if not all(isinstance(item, str | int) for item in items):
        raise ValueError
    names = [str(item) for item in items]
    are_numbers = all(name.removeprefix("LABEL_") == str(column) for column, name in enumerate(names))
    return None if are_numbers or len(names) < 2 else names


def _names_by_column(mapping: Mapping[object, object]) -> list[object]:
    """Return the names in a mapping from columns to names, or from names to columns."""
    pairs = [(_plain(key), _plain(value)) for key, value in mapping.items()]
    if all(isinstance(value, int) and not isinstance(key, int) for key, value in pairs):
        pairs = [(column, name) for name, column in pairs]
    names = {int(column): name for column, name in pairs}
    return [names[column] for column in range(len(pairs))]
