"""Decide which parts of a Dataset's items are the model's inputs, which is the label, and which is the group.

An *item* is what a Dataset returns for one row: a tuple, a list, a dict or a single value. Its *parts* are its members.
The decision is made once, from the parts of the first few rows and from the arguments of the model's `forward`. Start
reading at `choose_layout`. The section "Items" of docs/data.md shows the results.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import torch

from extract.options import Options
from skprobe.common.arrays import as_numpy
from skprobe.files.roles import INPUT_ROLES, names_in
from skprobe.images.decoding import SUFFIXES
from skprobe.labels.matching import normalised
from skprobe.messages import counted, listing, option, warn
from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import KerasNetwork
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.reading import EXTRA_KEYWORDS

LABEL_KEYS = ("labels", "label", "y", "target", "targets")
_GROUP_KEYS = {normalised(name) for name in names_in(INPUT_ROLES["group"])}
_ID_WORDS = {"id", "idx", "index", "uid", "guid", "path", "file", "filename", "filepath"}
_MIN_ROWS_TO_WARN = 8  # Fewer labels than this may count up from 0 by chance.
_USUAL_FORM = "Make each item (input, label), or a dict of the model's arguments and 'label'."

# The indices of the first rows in the Dataset, and in each Dataset that it is a subset of.
RowIndices = Sequence[Sequence[int]]
# The keys that lead to a value in an item: that of a part, and then a key inside the part if it is a dict.
KeyPath = tuple[Hashable, ...]


@dataclass(frozen=True)
class FirstRows:
    """The first items of a Dataset, or its first batches if `is_collated`."""

    elements: Sequence[object]
    row_indices: RowIndices
    is_collated: bool
    read_more: Callable[[], Sequence[object]]  # It returns some later elements, for when the first leave a doubt.


class PartKind(Enum):
    """What a part holds. Each value is the word for it in messages."""

    ARRAY = "array"  # This includes an image, a dict of arrays, and anything else that is not a single value.
    INTEGER = "integer"  # This includes floats that are all whole numbers.
    FLOAT = "float"
    TEXT = "text"
    PATH = "path"
    NONE = "None"


@dataclass(frozen=True, eq=False)
class ItemPart:
    """One part of the items, as it is in the first few rows."""

    key: Hashable  # Its key in a dict, or its index in a tuple.
    index: int  # Its index among the parts.
    kind: PartKind
    example: object  # Its value in the first row.
    is_unique: bool = False  # Whether each row has a different value.
    is_row_index: bool = False  # Whether the values are the rows' own indices.
    is_all_ones: bool = False

    @property
    def may_be_label(self) -> bool:
        return self.kind in (PartKind.INTEGER, PartKind.TEXT)

    @property
    def is_metadata(self) -> bool:
        """Whether the part's values suggest that it only identifies the row, or holds nothing."""
        return self.is_row_index or self.kind in (PartKind.PATH, PartKind.NONE)

    @property
    def is_id(self) -> bool:
        """Whether this part of a dict only identifies the row, or holds nothing. In a dict, the key helps to tell."""
        if self.kind in (PartKind.PATH, PartKind.NONE):
            return True
        last_word = str(self.key).lower().rpartition("_")[2]
        return last_word in _ID_WORDS and self.is_unique

    def __str__(self) -> str:
        if self.is_row_index:
            return "index"
        if self.kind is not PartKind.ARRAY:
            return self.kind.value
        shape = getattr(self.example, "shape", None)
        return type(self.example).__name__ if shape is None else f"array {tuple(shape)}"


@dataclass(frozen=True)
class ItemLayout:
    """Where the inputs and the label lie in an item, or in a batch that was collated from such items."""

    input_keys: tuple[Hashable, ...]
    label_key: Hashable | None
    argument_names: tuple[Hashable, ...] | None = None  # The keyword of each input, unless they go by position.
    inner_label_key: str | None = None  # If the label's part is a dict, the label's key inside that dict.
    group_path: KeyPath | None = None
    extra_keys: tuple[Hashable, ...] = ()  # The inputs that go to `**kwargs`, beside those that `forward` names.

    def split(self, item: object) -> tuple[list[object], object]:
        """Return the model's arguments and the label. Keyword arguments come as a single dict in the list."""
        arguments = [_member(item, key) for key in self.input_keys]
        if self.argument_names is not None:
            arguments = [dict(zip(self.argument_names, arguments, strict=True))]
        if self.label_key is None:
            return arguments, None
        label = _member(item, self.label_key)
        if self.inner_label_key is not None:
            label = _member(label, self.inner_label_key)
        return arguments, label

    def group(self, item: object) -> object:
        """Return the group of an item or the groups of a batch. A lone group comes as a plain value."""
        assert self.group_path is not None
        return _as_scalar(_value_at(item, self.group_path))

    def describe(self, item: object) -> tuple[dict[str, list[str]], list[str]]:
        """Return the parts of an item for each role, and the parts that have none, in Python's notation."""
        if not isinstance(item, Mapping | tuple | list):
            return {"inputs": ["item"]}, []
        paths: dict[str, list[KeyPath]] = {"inputs": [(key,) for key in self.input_keys if key not in self.extra_keys]}
        if self.extra_keys:
            paths[EXTRA_KEYWORDS] = [(key,) for key in self.extra_keys]
        if self.label_key is not None:
            inner = () if self.inner_label_key is None else (self.inner_label_key,)
            paths["labels"] = [(self.label_key, *inner)]
        if self.group_path is not None:
            paths["groups"] = [self.group_path]
        used = [path for of_role in paths.values() for path in of_role]
        left_out = [path for path in _key_paths(item) if path not in used and path[:1] not in used]
        names = {role: [_notation(path) for path in of_role] for role, of_role in paths.items()}
        return names, [_notation(path) for path in left_out]


def choose_layout(first: FirstRows, model: LoadedModel, options: Options) -> ItemLayout:
    """Return the layout of a Dataset.

    Warn if the layout may be wrong, and raise an error if the items cannot be read in one clear way.
    """
    example = first.elements[0]
    parts = _describe_parts(first.elements, first.is_collated, first.row_indices)
    if not parts:
        raise ValueError(f"The Dataset's items are empty. {_USUAL_FORM}")
    forward = _ForwardSignature.from_model(model)
    takes_texts = isinstance(model.preprocessor, TextPreprocessor)
    group_path = _find_group(first, forward, options)
    if isinstance(example, Mapping):
        layout = _dict_layout(parts, forward, takes_texts, options.no_labels, group_path)
    else:
        n_rows = len(first.row_indices[0]) if first.is_collated else len(first.elements)
        parts = _with_weights_found(parts, first)
        if model.task == "multilabel" or _has_spare_vector(parts, forward):
            parts = _with_label_set_found(parts, forward)
        layout = _tuple_layout(example, parts, forward, takes_texts, options.no_labels, n_rows)
    return replace(layout, group_path=group_path)


def _find_group(first: FirstRows, forward: _ForwardSignature, options: Options) -> KeyPath | None:
    """Return where an item has its group: under the key that `group_column` gives, or else under a usual name.

    A usual name does not count if the model has an argument of that name, or unless each row has a single value there.
    """
    given = options.group_column
    paths = [path for path in _key_paths(first.elements[0]) if isinstance(path[-1], str)]
    if given is None:
        named = [path for path in paths if normalised(str(path[-1])) in _GROUP_KEYS and path[-1] not in forward.names]
        found = [path for path in named if _holds_single_values(first, path)]
    else:
        found = [path for path in paths if path[-1] == given]
    if len(found) == 1:
        return found[0]
    if given is not None:
        raise ValueError(
            f"{option('group_column', given)} must name one key of the Dataset's items, whose keys are "
            f"{listing((path[-1] for path in paths), 20)}. Correct it, or give the groups with {option('groups')}."
        )
    if found and options.groups is None:
        warn(
            f"No groups are recorded, because {' and '.join(map(_notation, found))} may each hold them. Choose one "
            f"with {option('group_column')}."
        )
    return None


def _holds_single_values(first: FirstRows, path: KeyPath) -> bool:
    """Tell whether the first row has a number or a text at this path."""
    value = _value_at(first.elements[0], path)
    if first.is_collated:
        value = _rows_of(value)[0]
    return isinstance(_as_scalar(value), int | float | str | bytes | os.PathLike)


def _value_at(item: object, path: KeyPath) -> object:
    for key in path:
        item = _member(item, key)
    return item


def _key_paths(item: object) -> list[KeyPath]:
    """Return the path of each part of an item. For a part that is a dict, return the path of each of its entries."""
    paths: list[KeyPath] = []
    for key, value in _members(item).items():
        if isinstance(value, Mapping):
            paths += [(key, inner_key) for inner_key in value]
        else:
            paths.append((key,))
    return paths


def _notation(path: KeyPath) -> str:
    """Write a path as Python would index an item, as in "item[1]['label']"."""
    return "item" + "".join(f"[{key!r}]" for key in path)


# What each part holds.


def _members(item: object) -> dict[Hashable, object]:
    """Return the parts of an item or of a batch, by key or by index."""
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple | list):
        return dict(enumerate(item))
    return {0: item}


def _member(item: object, key: Hashable) -> object:
    members = _members(item)
    if key not in members:
        raise ValueError(f"An item of the Dataset lacks the part {key!r}. Give all items the same parts.")
    return members[key]


def _describe_parts(first: Sequence[object], is_collated: bool, row_indices: RowIndices) -> list[ItemPart]:
    """Return a description of each part, from its values in the first items or batches."""
    all_members = [_members(item) for item in first]
    parts = []
    for index, key in enumerate(all_members[0]):
        values = [members.get(key) for members in all_members]
        if is_collated:
            values = [value for column in values for value in _rows_of(column)]
        scalars = [_as_scalar(value) for value in values]
        kind = _kind_of(scalars)
        is_unique = False
        is_row_index = False
        if kind in (PartKind.INTEGER, PartKind.TEXT, PartKind.PATH):
            distinct = set(scalars)
            is_unique = len(distinct) == len(scalars)
            is_row_index = is_unique and any(distinct == set(indices[: len(scalars)]) for indices in row_indices)
        is_all_ones = kind is PartKind.INTEGER and set(scalars) == {1}
        parts.append(ItemPart(key, index, kind, values[0], is_unique, is_row_index, is_all_ones))
    return parts


def _with_weights_found(parts: list[ItemPart], first: FirstRows) -> list[ItemPart]:
    """Return the parts, having looked at later rows if floats that are whole so far are one of several possible labels.

    Floats that have a fraction in any row are weights or inputs, and not labels.
    """
    candidates = [part for part in parts if part.may_be_label and not part.is_row_index]
    whole_floats = [part for part in candidates if isinstance(_as_scalar(part.example), float)]
    if len(candidates) < 2 or not whole_floats:
        return parts
    later = first.read_more()
    if not later:
        return parts
    fractional = {part.key for part in _describe_parts(later, first.is_collated, []) if part.kind is PartKind.FLOAT}
    return [
        replace(part, kind=PartKind.FLOAT) if part in whole_floats and part.key in fractional else part
        for part in parts
    ]


def _with_label_set_found(parts: list[ItemPart], forward: _ForwardSignature) -> list[ItemPart]:
    """Return the parts, with the last list or vector as the only possible label, unless the model takes that part."""
    has_raw_input = parts[0].kind in (PartKind.TEXT, PartKind.PATH)
    for part in reversed(parts[1:]):
        name = forward.name_at(part.index)
        is_argument = not has_raw_input and (name in forward.required or "mask" in name)
        if _is_label_set(part.example) and not is_argument:
            label = replace(part, kind=PartKind.INTEGER, is_unique=False, is_row_index=False, is_all_ones=False)
            # Single numbers and texts after the labels are ids or weights.
            later = [replace(each, kind=PartKind.NONE) for each in parts[part.index + 1 :]]
            return [*parts[: part.index], label, *later]
    return parts


def _has_spare_vector(parts: list[ItemPart], forward: _ForwardSignature) -> bool:
    """Return whether items are (input, vector, index) for a model of one argument, which may yet end in sigmoids."""
    if len(parts) != 3 or forward.accepts(2):
        return False
    return parts[0].kind is parts[1].kind is PartKind.ARRAY and parts[2].is_row_index


def _is_label_set(value: object) -> bool:
    """Return whether a value may be one row's labels: a list, a set, or a vector of whole numbers and NaN."""
    if isinstance(value, list | tuple | set | frozenset):
        return True
    if getattr(value, "ndim", 0) != 1:
        return False
    vector = as_numpy(value)
    return vector.dtype.kind != "f" or not (np.nan_to_num(vector) % 1).any()


def _rows_of(column: object) -> list[object]:
    """Return each row's value from one part of a collated batch."""
    if column is None:
        return [None]
    if isinstance(column, tuple | list) and len(column):
        return list(column)
    if isinstance(column, torch.Tensor | np.ndarray) and column.ndim > 0 and len(column):
        return list(column)
    return [[column]]  # It cannot be split into rows. Inside a list it counts as an array, and so never as a label.


def _as_scalar(value: object) -> object:
    """Return an array of one value as that Python value, and anything else as it is."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and tuple(value.shape) in ((), (1,)):
        return value.item()
    return value


def _kind_of(values: list[object]) -> PartKind:
    if all(value is None for value in values):
        return PartKind.NONE
    numbers = [float(value) for value in values if isinstance(value, int | float)]
    if len(numbers) == len(values):
        return PartKind.INTEGER if all(number.is_integer() for number in numbers) else PartKind.FLOAT
    if all(isinstance(value, str | bytes | os.PathLike) for value in values):
        return PartKind.PATH if all(map(_is_path, values)) else PartKind.TEXT
    return PartKind.ARRAY


def _is_path(value: object) -> bool:
    """Return whether a value looks like the path of a file.

    A class may be called "sci.med" or "and/or", so a string needs an image's suffix, or both a suffix and a slash.
    """
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    suffix = os.path.splitext(value)[1].lower()
    has_slash = "/" in value or "\\" in value
    return suffix in SUFFIXES or (suffix[1:].isalnum() and has_slash)


# What the model takes.


@dataclass(frozen=True)
class _ForwardSignature:
    """The arguments of a model's `forward`."""

    positional: list[str]  # The names of the arguments that can be passed by position.
    required: list[str]
    names: set[str]
    has_var_args: bool = False
    has_var_keywords: bool = False

    @classmethod
    def from_model(cls, model: LoadedModel) -> _ForwardSignature:
        module = unwrapped(model.module)
        if isinstance(module, KerasNetwork):
            return cls(module.input_names, module.input_names, set(module.input_names))
        parameters = inspect.signature(module.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            positional=[p.name for p in named if p.kind is not p.KEYWORD_ONLY],
            required=[p.name for p in named if p.default is p.empty],
            names={p.name for p in named},
            has_var_args=any(p.kind is p.VAR_POSITIONAL for p in parameters),
            has_var_keywords=any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    @property
    def min_inputs(self) -> int:
        return max(len(self.required), 1)

    def accepts(self, n_inputs: int) -> bool:
        """Return whether this many inputs can be passed by position. An optional argument for labels takes no input."""
        if n_inputs < self.min_inputs:
            return False
        if n_inputs > len(self.positional) and not self.has_var_args:
            return False
        return not any(name in LABEL_KEYS and name not in self.required for name in self.positional[1:n_inputs])

    def name_at(self, index: int) -> str:
        return self.positional[index] if index < len(self.positional) else f"args[{index}]"

    def __str__(self) -> str:
        return f"forward({', '.join(self.positional[:8])})"


# Items that are dicts.


def _dict_layout(
    parts: list[ItemPart], forward: _ForwardSignature, takes_texts: bool, no_labels: bool, group_path: KeyPath | None
) -> ItemLayout:
    """Return the layout of dicts, whose keys name the label and the model's arguments. Other keys are left out."""
    keys = [part.key for part in parts]
    label_key = next((key for key in LABEL_KEYS if key in keys), None)
    candidates = [part for part in parts if part.key != label_key]
    matched = [part for part in candidates if part.key in forward.names]
    unmatched = [part for part in candidates if part not in matched and not part.is_id]
    matched_keys = tuple(part.key for part in matched)
    missing = [name for name in forward.required if name not in matched_keys]

    takes_only_keywords = forward.has_var_keywords and not forward.positional
    if (matched and not missing) or takes_only_keywords:
        inputs = list(matched)
        if forward.has_var_keywords:
            inputs += [part for part in unmatched if part.key not in LABEL_KEYS]
        input_keys = tuple(part.key for part in candidates if part in inputs)
        extra_keys = tuple(key for key in input_keys if key not in matched_keys) if matched else ()
        layout = ItemLayout(input_keys, label_key, argument_names=input_keys, extra_keys=extra_keys)
    else:
        # The main input may lie under a key of another name, as in {"image": x, "label": y}.
        free = [part for part in candidates if part not in matched and (part.key,) != group_path]
        found = _main_input_candidates(free, takes_texts)
        if len(found) != 1 or (len(missing) > 1 and found[0].kind is PartKind.ARRAY):
            raise _keys_do_not_match(candidates, forward)
        argument_names = (missing[0], *matched_keys) if matched else None
        layout = ItemLayout((found[0].key, *matched_keys), label_key, argument_names)

    # Leaving out a mask or a second label would give wrong results in silence.
    left_out = [part for part in unmatched if part.key not in layout.input_keys and (part.key,) != group_path]
    model_lacks_mask = any("mask" in name and name not in keys for name in forward.names)
    if model_lacks_mask and any("mask" in str(part.key) for part in left_out):
        raise _keys_do_not_match(parts, forward)
    other_labels = [part for part in left_out if part.may_be_label and (label_key is None or part.key in LABEL_KEYS)]
    if other_labels and not no_labels:
        raise _label_is_unclear(keys)
    return layout


def _main_input_candidates(parts: list[ItemPart], takes_texts: bool) -> list[ItemPart]:
    """Return the arrays among the parts, or else the texts if the model takes texts, or else the paths."""
    arrays = [part for part in parts if part.kind is PartKind.ARRAY]
    texts = [part for part in parts if takes_texts and part.kind is PartKind.TEXT and not part.is_id]
    paths = [part for part in parts if part.kind is PartKind.PATH]
    return arrays or texts or paths


def _keys_do_not_match(parts: list[ItemPart], forward: _ForwardSignature) -> ValueError:
    keys = listing((part.key for part in parts), 20)
    return ValueError(
        f"The Dataset's items have the keys {keys}, which do not match the model's {forward}. Name each input after "
        "the argument that takes it, or make each item a tuple of the inputs and then the label."
    )


def _label_is_unclear(keys: Sequence[Hashable]) -> ValueError:
    return ValueError(
        f"The Dataset's items have a dict with the keys {listing(keys, 20)}, and it is not clear which is the label. "
        f"Call just that one 'label', or pass {option('no_labels', True)} if there is none."
    )


# Items that are tuples, lists or single values.


def _tuple_layout(
    example: object, parts: list[ItemPart], forward: _ForwardSignature, takes_texts: bool, no_labels: bool, n_rows: int
) -> ItemLayout:
    """Return the layout of tuples. `example` is the first item or batch, and `parts` describe `n_rows` rows."""
    members = _members(example)
    label_dict = _find_label_dict(members, parts, forward)
    if label_dict is not None:  # Treat that dict as if it were the label that it holds.
        parts = list(parts)
        parts[label_dict.index] = ItemPart(label_dict.key, label_dict.index, PartKind.INTEGER, example=0)
    raw = _find_raw_inputs(parts, takes_texts)
    if raw:  # These go to the model's preprocessing, so the arguments of `forward` say nothing about them.
        forward = _ForwardSignature(positional=["input"] * len(raw), required=[], names=set())

    inputs, label = _find_inputs_and_label(parts, forward, raw, no_labels)
    input_keys = tuple(part.key for part in inputs)
    if label is None:
        return ItemLayout(input_keys, None)
    if n_rows >= _MIN_ROWS_TO_WARN:
        _warn_of_unlikely_label(label, parts, raw, no_labels)

    label_value = members[label.key]
    if no_labels or not isinstance(label_value, Mapping):
        return ItemLayout(input_keys, label.key)
    inner_keys = [key for key in LABEL_KEYS if key in label_value]
    if len(inner_keys) != 1:
        raise _label_is_unclear(list(label_value))
    return ItemLayout(input_keys, label.key, inner_label_key=inner_keys[0])


def _find_label_dict(
    members: dict[Hashable, object], parts: list[ItemPart], forward: _ForwardSignature
) -> ItemPart | None:
    """Return the dict in (x, {"label": y, "id": ...}), unless the model needs it or another part may be the label."""
    if len(parts) <= len(forward.required):
        return None
    for part in parts[1:]:
        value = members[part.key]
        if isinstance(value, Mapping) and any(key in LABEL_KEYS for key in value):
            others = [other for other in parts if other is not part and not other.is_metadata]
            others_are_texts = all(other.kind is PartKind.TEXT for other in others)  # Then they are the inputs.
            has_other_label = not others_are_texts and any(other.may_be_label for other in others)
            return None if has_other_label else part
    return None


def _find_raw_inputs(parts: list[ItemPart], takes_texts: bool) -> list[ItemPart]:
    """Return the text, the pair of texts or the image's path that is the input of items that hold no array."""
    strings = [part for part in parts if part.kind in (PartKind.TEXT, PartKind.PATH)]
    if not strings or any(part.kind is PartKind.ARRAY for part in parts):
        return []
    if not takes_texts or len(strings) == 1 or strings[1].index != strings[0].index + 1:
        return strings[:1]
    # Two texts are a pair only if a label follows them. In (text, "good", index), the second text repeats and what
    # follows is only the row's index, so the second text is the label.
    second = strings[1]
    later_labels = [part for part in parts[second.index + 1 :] if part.may_be_label]
    is_pair = any(second.is_unique or not part.is_row_index for part in later_labels)
    return strings[:2] if is_pair else strings[:1]


def _find_inputs_and_label(
    parts: list[ItemPart], forward: _ForwardSignature, raw: list[ItemPart], no_labels: bool
) -> tuple[list[ItemPart], ItemPart | None]:
    """Return the inputs and the label of a tuple, by the first of five rules that applies."""
    # 1. A single value is the input.
    if len(parts) == 1:
        return parts, None

    # 2. The model needs every part but the last, which is the label.
    if not raw and _is_arguments_then_label(parts, forward):
        return parts[:-1], parts[-1]

    kept = _without_metadata(parts, raw)
    inputs = raw or [part for part in kept if not part.may_be_label]
    labels = [part for part in kept if part.may_be_label and part not in raw]
    if not inputs:  # Every part is a single integer or text, so the first of them is the input.
        inputs = labels[:1]
        labels = labels[1:]

    # 3. No part looks like a label. The last part is an input if the model needs it, or takes a mask there. Otherwise
    # it is taken as the label all the same, so that extraction refuses it with the reason, or ignores it if asked to.
    if not labels:
        last_name = forward.name_at(len(kept) - 1)
        last_is_input = forward.accepts(len(kept)) and (last_name in forward.required or "mask" in last_name)
        if len(kept) == 1 or last_is_input:
            return kept, None
        return _accepted_inputs(kept[:-1], parts, forward), kept[-1]

    # 4. Without its metadata, the item starts with an input and ends with a label, and the model takes all before that.
    if inputs[0] is kept[0] and labels[-1] is kept[-1] and forward.accepts(len(kept) - 1):
        if not no_labels:
            _warn_of_label_as_argument(kept, labels, forward)
        return kept[:-1], kept[-1]

    # 5. The label lies elsewhere. The inputs are those before it, or those after it if it comes first.
    label = labels[0] if no_labels else _choose_label(labels, parts)
    inputs_before = [part for part in inputs if part.index < label.index]
    return _accepted_inputs(inputs_before or inputs, parts, forward), label


def _is_arguments_then_label(parts: list[ItemPart], forward: _ForwardSignature) -> bool:
    """Return whether the last part may be a label, and the model needs all others, even one like an index."""
    *arguments, last = parts
    needs_all = len(arguments) == forward.min_inputs
    takes_row_index = arguments[-1].is_row_index and forward.name_at(len(arguments) - 1) in _ID_WORDS
    is_class_name = isinstance(last.example, str) and not last.is_unique  # A name that repeats is no file's path.
    return (needs_all or takes_row_index) and (last.may_be_label or is_class_name)


def _without_metadata(parts: list[ItemPart], raw: list[ItemPart]) -> list[ItemPart]:
    """Return the parts without paths, Nones and row indices.

    A real label can look like the row's index, as when each row has a class of its own. So can an input. An index
    therefore stays if no other part can take that role.
    """
    kept = [part for part in parts if part in raw or not part.is_metadata]
    row_indices = [part for part in parts if part.is_row_index]
    if not kept:
        return row_indices[:2]  # They are the input and the label.

    restored = []
    has_only_inputs_and_weights = all(part in raw or part.kind is PartKind.FLOAT for part in kept[1:])
    has_label = any(part.may_be_label and part not in raw for part in kept)
    if has_only_inputs_and_weights:
        restored = [part for part in row_indices if part.index > kept[0].index][:1]
    elif not has_label and parts[-1].is_row_index and not _is_probability_vector(kept[-1].example):
        restored = [parts[-1]]
    return [part for part in parts if part in kept or part in restored]


def _is_probability_vector(value: object) -> bool:
    """Return whether a value looks like a one-hot or a soft label."""
    if getattr(value, "ndim", 0) != 1:
        return False
    vector = torch.as_tensor(value).float()
    return bool(vector.min() >= 0 and abs(vector.sum() - 1) < 1e-3)


def _choose_label(labels: list[ItemPart], parts: list[ItemPart]) -> ItemPart:
    """Return the label among the parts that may be one.

    Of several, it is the first that does not begin the item, provided that it repeats and all others look like ids,
    or like weights that are all 1.
    """
    if len(labels) == 1:
        return labels[0]
    label = next(part for part in labels if part.index > 0)
    weights = [part for part in labels if part.is_all_ones and part.index > label.index]
    repeating = [part for part in labels if not part.is_unique and part not in weights]
    if repeating != [label]:
        indices = listing(part.index for part in labels)
        raise ValueError(
            f"The Dataset's items are {_format(parts)}, and any of the parts {indices} may be the label. {_USUAL_FORM}"
        )
    reason = f"part {weights[0].index} is 1 in all the first rows, like a weight" if weights else "its values repeat"
    warn(
        f"The Dataset's items are {_format(parts)}. Part {label.index}, counting from 0, is taken as the label, "
        f"because {reason}. If that is wrong, make each item (input, label)."
    )
    return label


def _accepted_inputs(inputs: list[ItemPart], parts: list[ItemPart], forward: _ForwardSignature) -> list[ItemPart]:
    """Return the inputs if the model takes that many, or else the inputs without single floats, which are weights."""
    without_weights = [part for part in inputs if part.kind is not PartKind.FLOAT]
    for chosen in (inputs, without_weights):
        # One dict or list may hold all of the model's arguments.
        is_one_container = len(chosen) == 1 and isinstance(chosen[0].example, Mapping | list)
        if forward.accepts(len(chosen)) or is_one_container:
            return chosen
    raise ValueError(
        f"The Dataset's items are {_format(parts)}. That is {counted(len(inputs), 'input')}, for a model with "
        f"{forward}. Give each item just the model's arguments, and then the label."
    )


def _warn_of_label_as_argument(kept: list[ItemPart], labels: list[ItemPart], forward: _ForwardSignature) -> None:
    """Warn if a part that may be the label goes to an optional argument, other than one for a sequence's length."""
    for index, part in enumerate(kept[:-1]):
        name = forward.name_at(index)
        if part in labels and name not in forward.required and "len" not in name:
            warn(
                f"The Dataset's items are {_format(kept)}. The last part is taken as the label, and part {part.index} "
                f"goes to the model as {name!r}. If part {part.index} is the label, leave out the parts after it."
            )


def _warn_of_unlikely_label(label: ItemPart, parts: list[ItemPart], raw: list[ItemPart], no_labels: bool) -> None:
    """Warn if the part that was taken as the label looks like the row's index, or like the second text of a pair."""
    if label.is_row_index and not no_labels:
        warn(
            f"The Dataset's items are {_format(parts)}, and the part taken as the label counts the rows. If it is an "
            f"index, give each item its label, or pass {option('no_labels', True)}."
        )
    input_is_text = bool(raw) and raw[0].kind is PartKind.TEXT
    if no_labels and input_is_text and label.kind is PartKind.TEXT and label.is_unique:
        warn("Each item's last text is taken as its label, and is not read. Give pairs of texts as a table.")


def _format(parts: list[ItemPart]) -> str:
    """Describe an item for a message, as in "(array (3, 8, 8), integer, path)"."""
    return f"({', '.join(map(str, parts))})"
