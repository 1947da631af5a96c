"""Which parts of a Dataset's items are the model's inputs, and which is the label."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from extract.sources.parts import Kind, Part, members
from skprobe.messages import listing, warn
from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import KerasNetwork
from skprobe.network.loading import LoadedModel

LABEL_KEYS = ("labels", "label", "y", "target", "targets")
_ID_WORDS = {"id", "idx", "index", "uid", "guid", "path", "file", "filename", "filepath"}
_FEWEST_TO_DOUBT = 8  # Fewer labels than these may count up from 0 by chance.
_REMEDY = "Make each item (input, label), or a dict of the model's arguments and 'label'."


@dataclass(frozen=True)
class Layout:
    inputs: tuple[Any, ...]  # Keys of an item, as is the label.
    label: Any | None
    names: tuple[str, ...] | None = None  # The argument that takes each input, unless they go by position.
    inner_label: str | None = None  # Its key, where the label's part is a dict.

    def split(self, item: Any) -> tuple[list[Any], Any]:
        """The model's arguments and the label, of one item or of a batch."""
        given = members(item)
        if missing := [key for key in (*self.inputs, self.label) if key is not None and key not in given]:
            raise ValueError(f"An item of the Dataset lacks the part {missing[0]!r}. Give all items the same parts.")
        values = [given[key] for key in self.inputs]
        arguments = values if self.names is None else [dict(zip(self.names, values, strict=True))]
        label = None if self.label is None else given[self.label]
        if self.inner_label is None:
            return arguments, label
        if self.inner_label not in members(label):
            raise ValueError(f"An item of the Dataset lacks {self.inner_label!r}. Give all items the same parts.")
        return arguments, members(label)[self.inner_label]


@dataclass(frozen=True)
class _Takes:
    """The arguments of a model's forward."""

    positional: list[str]
    required: list[str]
    names: set[str]
    any_number: bool = False
    any_name: bool = False

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        module = unwrapped(model.module)
        if isinstance(module, KerasNetwork):
            return cls(module.input_names, module.input_names, set(module.input_names))
        parameters = inspect.signature(module.forward).parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p.name for p in named if p.default is p.empty]
        positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
        any_number = inspect.Parameter.VAR_POSITIONAL in kinds
        return cls(positional, required, {p.name for p in named}, any_number, inspect.Parameter.VAR_KEYWORD in kinds)

    def allows(self, n_inputs: int) -> bool:
        """An optional argument for the labels is no input."""
        for_labels = [name for name in self.positional[1:n_inputs] if name in LABEL_KEYS and name not in self.required]
        most = math.inf if self.any_number else len(self.positional)
        return max(len(self.required), 1) <= n_inputs <= most and not for_labels

    def name_at(self, place: int) -> str:
        return self.positional[place] if place < len(self.positional) else f"args[{place}]"

    def __str__(self) -> str:
        return f"forward({', '.join(self.positional[:8])})"


def choose_layout(example: Any, parts: list[Part], model: LoadedModel, no_labels: bool, n_seen: int) -> Layout:
    """`example` is an item or a batch, and `parts` describe the first `n_seen` rows."""
    if not parts:
        raise ValueError(f"The Dataset's items are empty. {_REMEDY}")
    takes = _Takes.of(model)
    if isinstance(example, Mapping):
        return _by_name(parts, takes, model, no_labels)
    given = members(example)
    if (holder := _label_holder(given, parts, takes)) is not None:
        parts = [Part(part.key, Kind.WHOLE, 0) if part is holder else part for part in parts]
    raw = _raw_inputs(parts, model)
    inputs, label = _by_place(parts, _Takes(["input"] * len(raw), [], set()) if raw else takes, raw, no_labels)
    if label is not None and n_seen >= _FEWEST_TO_DOUBT:
        _doubt_label(label, parts, raw, no_labels)
    keys = tuple(part.key for part in inputs)
    if label is None:
        return Layout(keys, None)
    is_in_dict = isinstance(given[label.key], Mapping) and not no_labels
    return Layout(keys, label.key, inner_label=_label_key(given[label.key]) if is_in_dict else None)


def _label_holder(given: dict[Any, Any], parts: list[Part], takes: _Takes) -> Part | None:
    """The dict of (x, {"label": y, "id": ...}), unless the model needs it or another part may be the label."""
    dicts = [part for part in parts[1:] if isinstance(given[part.key], Mapping)]
    holder = next((part for part in dicts if given[part.key].keys() & LABEL_KEYS), None)
    others = [part for part in parts if part is not holder and not part.is_bookkeeping]
    are_texts = all(part.kind is Kind.TEXT for part in others)
    has_label = not are_texts and any(part.may_be_label for part in others)
    return None if has_label or len(parts) <= len(takes.required) else holder


def _label_key(holder: Mapping[str, Any]) -> str:
    keys = [key for key in LABEL_KEYS if key in holder]
    if len(keys) != 1:
        raise ValueError(
            f"The Dataset's items have a dict with the keys {listing(holder, 20)}, and it is not clear which is the "
            "label. Call just that one 'label', or pass --no-labels (no_labels=True)."
        )
    return keys[0]


def _doubt_label(label: Part, parts: list[Part], raw: list[Part], no_labels: bool) -> None:
    if label.is_row_number and not no_labels:
        warn(
            f"The Dataset's items are {_shown(parts)}, and the part taken as the label counts the rows. If it is an "
            "index, give each item its label, or pass --no-labels (no_labels=True)."
        )
    if no_labels and label.is_distinct and raw and raw[0].kind is label.kind is Kind.TEXT:
        warn("Each item's last text is taken as its label, and is not read. Give pairs of texts as a table.")


def _raw_inputs(parts: list[Part], model: LoadedModel) -> list[Part]:
    """The text, the pair of texts or the image's path, in items that hold no array."""
    strings = [part for part in parts if part.kind in (Kind.TEXT, Kind.PATH)]
    if not strings or any(part.kind is Kind.ARRAY for part in parts):
        return []
    if model.tokenize is None or len(strings) == 1 or strings[1].key != strings[0].key + 1:
        return strings[:1]
    # In (text, "good", index) the second text is the label, and repeats.
    later = [part for part in parts[strings[1].key + 1 :] if part.may_be_label]
    is_pair = any(strings[1].is_distinct or not part.is_row_number for part in later)
    return strings[: 2 if is_pair else 1]


def _by_place(parts: list[Part], takes: _Takes, raw: list[Part], no_labels: bool) -> tuple[list[Part], Part | None]:
    if len(parts) == 1:
        return parts, None
    if not raw and _is_arguments_and_label(parts, takes):
        return parts[:-1], parts[-1]
    kept = _without_bookkeeping(parts, raw)
    inputs = raw or [part for part in kept if not part.may_be_label]
    labels = [part for part in kept if part.may_be_label and part not in raw]
    if not inputs:  # A single number is the input.
        inputs, labels = labels[:1], labels[1:]
    if not labels:
        return _without_whole_label(kept, parts, takes)
    if labels[-1] is kept[-1] and inputs[0] is kept[0] and takes.allows(len(kept) - 1):
        if not no_labels:
            _announce_optional(kept, labels, takes)
        return kept[:-1], kept[-1]
    label = labels[0] if no_labels else _only_label(labels, parts)
    before = [part for part in inputs if part.key < label.key]
    return _checked(before or inputs, parts, takes), label


def _is_arguments_and_label(parts: list[Part], takes: _Takes) -> bool:
    """Whether the model needs every part before the last, even one that looks like an index."""
    needs_all = len(parts) - 1 == max(len(takes.required), 1)
    takes_index = parts[-2].is_row_number and takes.name_at(len(parts) - 2) in _ID_WORDS
    names_a_class = isinstance(parts[-1].example, str) and not parts[-1].is_distinct  # Even if it is like a path.
    return (needs_all or takes_index) and (parts[-1].may_be_label or names_a_class)


def _without_bookkeeping(parts: list[Part], raw: list[Part]) -> list[Part]:
    """Labels may count the rows too, as when each row has a class of its own, so they stay where no others are."""
    kept = [part for part in parts if part in raw or not part.is_bookkeeping]
    if not any(part not in raw and part.kind is not Kind.REAL for part in kept[1:]):
        first = kept[0].key if kept else -1
        kept += [part for part in parts if part.is_row_number and part.key > first][: 1 if kept else 2]
    elif not any(part.may_be_label and part not in raw for part in kept) and parts[-1].is_row_number:
        kept += [] if _holds_shares(kept[-1]) else [parts[-1]]
    return sorted(kept, key=lambda part: part.key)


def _holds_shares(part: Part) -> bool:
    """As one-hot or soft labels do."""
    if getattr(part.example, "ndim", 0) != 1:
        return False
    values = torch.as_tensor(part.example).float()
    return bool(values.min() >= 0 and abs(values.sum() - 1) < 1e-3)


def _without_whole_label(kept: list[Part], parts: list[Part], takes: _Takes) -> tuple[list[Part], Part | None]:
    """The last part is still the label, for extraction to refuse or to ignore, unless the model needs it."""
    last = takes.name_at(len(kept) - 1)
    if len(kept) == 1 or (takes.allows(len(kept)) and (last in takes.required or "mask" in last)):
        return kept, None
    return _checked(kept[:-1], parts, takes), kept[-1]


def _announce_optional(kept: list[Part], labels: list[Part], takes: _Takes) -> None:
    for place, part in enumerate(kept[:-1]):
        name = takes.name_at(place)
        if part in labels and name not in takes.required and "len" not in name:
            warn(
                f"The Dataset's items are {_shown(kept)}. The last part is taken as the label, and part {part.key} "
                f"goes to the model as {name!r}. If that one is the label, leave out the parts after it."
            )


def _only_label(labels: list[Part], parts: list[Part]) -> Part:
    """Of several, the first after the input, provided that all others are like ids."""
    if len(labels) == 1:
        return labels[0]
    first = next(part for part in labels if part.key > 0)
    if [part for part in labels if not part.is_distinct] == [first]:
        warn(f"The Dataset's items are {_shown(parts)}. Part {first.key}, from 0, is taken as the label.")
        return first
    raise ValueError(
        f"The Dataset's items are {_shown(parts)}, and any of the parts {listing(part.key for part in labels)} "
        f"may be the label. {_REMEDY}"
    )


def _checked(inputs: list[Part], parts: list[Part], takes: _Takes) -> list[Part]:
    arrays = [part for part in inputs if part.kind is not Kind.REAL]  # Such a number is a row's weight.
    for chosen in (inputs, arrays):
        if takes.allows(len(chosen)) or (len(chosen) == 1 and isinstance(chosen[0].example, Mapping | list)):
            return chosen
    raise ValueError(
        f"The Dataset's items are {_shown(parts)}: that is {len(inputs)} input{'s' * (len(inputs) != 1)}, for a "
        f"model with {takes}. Give each item just the model's arguments, and then the label."
    )


def _by_name(parts: list[Part], takes: _Takes, model: LoadedModel, no_labels: bool) -> Layout:
    by_key = {part.key: part for part in parts}
    label = next((key for key in LABEL_KEYS if key in by_key), None)
    others = [part for part in parts if part.key != label]
    taken = [part for part in others if part.key in takes.names]
    spare = [part for part in others if part.key not in takes.names and not _is_id(part)]
    is_complete = set(takes.required) <= {part.key for part in taken}
    if (taken and is_complete) or (takes.any_name and not takes.positional):
        passed = [part for part in spare if takes.any_name and part.key not in LABEL_KEYS]
        layout = _named([part for part in others if part in taken + passed], label)
    else:
        layout = _renamed(others, taken, label, takes, model)
    unused = [part for part in spare if part.key not in layout.inputs]
    if any("mask" in str(part.key) for part in unused) and any("mask" in name for name in takes.names - set(by_key)):
        raise _unmatched(parts, takes)
    rivals = [part.key for part in unused if part.may_be_label and (label is None or part.key in LABEL_KEYS)]
    if rivals and not no_labels:
        raise ValueError(
            f"The Dataset's items have the keys {listing(by_key, 20)}, and it is not clear which is the label. Call "
            "just that one 'label', or pass --no-labels (no_labels=True)."
        )
    return layout


def _named(inputs: list[Part], label: str | None) -> Layout:
    keys = tuple(part.key for part in inputs)
    return Layout(keys, label, keys)


def _renamed(others: list[Part], taken: list[Part], label: str | None, takes: _Takes, model: LoadedModel) -> Layout:
    """The model's main input, under a key of another name."""
    spare = [part for part in others if part not in taken]
    found = [part for part in spare if part.kind is Kind.ARRAY]
    if not found and model.tokenize is not None:
        found = [part for part in spare if part.kind is Kind.TEXT and not _is_id(part)]
    found = found or [part for part in spare if part.kind is Kind.PATH]
    missing = [name for name in takes.required if name not in {part.key for part in taken}]
    if len(found) != 1 or (len(missing) > 1 and found[0].kind is Kind.ARRAY):
        raise _unmatched(others, takes)
    if not taken:
        return Layout((found[0].key,), label)
    keys = tuple(part.key for part in taken)
    return Layout((found[0].key, *keys), label, (missing[0], *keys))


def _is_id(part: Part) -> bool:
    is_called_so = str(part.key).lower().rpartition("_")[2] in _ID_WORDS and part.is_distinct
    return part.kind is not Kind.ARRAY and (part.kind in (Kind.PATH, Kind.NOTHING) or is_called_so)


def _unmatched(parts: list[Part], takes: _Takes) -> ValueError:
    return ValueError(
        f"The Dataset's items have the keys {listing((part.key for part in parts), 20)}, which do not match the "
        f"model's {takes}. Name each input as the argument that takes it, or make each item (inputs..., label)."
    )


def _shown(parts: list[Part]) -> str:
    return f"({', '.join(map(str, parts))})"
