"""Open the data of the task "tokens", in which each word of a text has a tag and becomes a row.

This module only decides what form the data has. `conll` and `tables` read texts and their tags, and `words` makes a
source of them. `tensors` is the source of data that is tokenized already. `tags` has what both do with tags.
"""

import dataclasses
import inspect
import os
import zipfile
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from extract.options import Options, refuse_table_options
from extract.sources.arrays import read_npz
from extract.sources.base import Source
from extract.sources.item_layout import LABEL_KEYS
from extract.sources.tokens.conll import read_conll
from extract.sources.tokens.tables import TAG_COLUMNS, WORD_COLUMNS, from_records, read_tagged_table
from extract.sources.tokens.tags import model_classes
from extract.sources.tokens.tensors import open_arrays, open_items
from extract.sources.tokens.words import TaggedTexts, WordSource, as_list
from skprobe.common.extras import is_instance
from skprobe.files.compression import inner_suffix
from skprobe.files.roles import INPUT_ROLES, names_in
from skprobe.files.tables import always_has_header, is_workbook, read_table
from skprobe.files.tables.text_file import TextFile
from skprobe.files.tables.typed import from_dataset, from_frame, names_of
from skprobe.messages import listing, option
from skprobe.network.copies import unwrapped
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.factories import call_factory
from skprobe.reading import Parts

_REFUSED_OPTIONS = ("augment", "pair_column", "image_column", "prompt", "skip_bad")
_FORMS = "(lists_of_words, lists_of_tags), a CoNLL file, a table with such lists, or a Dataset"


def open_tokens(data: object, model: LoadedModel, options: Options) -> Source:
    """Return the source for a tagger's data, in any form that `extract_activations` takes."""
    for name in _REFUSED_OPTIONS:
        if getattr(options, name):
            raise ValueError(f"{option(name)} is not for {option('task', 'tokens')}. Drop it.")
    if isinstance(data, str | os.PathLike):
        opened = _open_path(os.fspath(data), model, options)
    else:
        opened = _open_object(data, model, options)
    return WordSource(opened, model, options) if isinstance(opened, TaggedTexts) else opened


def _open_path(name: str, model: LoadedModel, options: Options) -> TaggedTexts | Source:
    path = Path(name).expanduser()
    if path.suffix == ".py" or (".py:" in path.name and not path.is_file()):
        made, _ = call_factory(name)
        return open_tokens(made, model, options)
    if not path.exists():
        raise FileNotFoundError(f"The data {path} does not exist. Check the path. Give texts in a list.")
    if path.suffix.lower() == ".npz":
        refuse_table_options(options)
        inputs, tags, groups = _read_arguments(path) or read_npz(path)
        source = open_arrays(inputs, tags, model, options)
        if groups is not None:
            source.use_groups(groups, Parts("array", ["groups"]))
        return source
    if not _is_table(path, options):
        return read_conll(path, model_classes(model, options), options)
    expected = names_in(WORD_COLUMNS, TAG_COLUMNS)
    table = read_table(
        path, expected=expected, delimiter=options.delimiter, encoding=options.encoding, sheet=options.sheet
    )
    return read_tagged_table(table, options)


def _read_arguments(path: Path) -> tuple[dict[str, np.ndarray], np.ndarray | None, np.ndarray | None] | None:
    """Return the inputs, tags and groups of an .npz file that holds a tokenizer's arrays, or None for any other."""
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path, allow_pickle=False) as file:
        if "input_ids" not in file:
            return None
        arrays = dict(file)
    tags = next((arrays.pop(name) for name in LABEL_KEYS if name in arrays), None)
    groups = arrays.pop("groups", None)
    return arrays, tags, groups


def _is_table(path: Path, options: Options) -> bool:
    """Tell whether a file has one text a row. A .tsv file may have that or one word a row, which its cells show."""
    if path.is_dir() or always_has_header(path) or is_workbook(path) or inner_suffix(path) == ".csv":
        return True
    if inner_suffix(path) != ".tsv":
        return False
    file = TextFile(path, options.encoding)
    lines = file.decode_with(lambda: list(islice(file.iterate_lines(), 1, 4)))
    return any(" " in line.strip() and "\t" in line and not line.startswith("#") for line in lines) and all(lines)


def _open_object(data: Any, model: LoadedModel, options: Options) -> TaggedTexts | Source:
    if isinstance(data, Source):
        return data
    if is_instance(data, "datasets", "DatasetDict"):
        raise TypeError(f"The data has the splits {listing(data)}. Give one that the model was not trained on.")
    if is_instance(data, "pandas", "DataFrame"):
        return read_tagged_table(from_frame(data), options)
    if is_instance(data, "datasets", "IterableDataset"):
        raise TypeError("The data is a stream. Give a Dataset, as datasets.Dataset.from_list(list(stream)) makes one.")
    if is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
        if "input_ids" in data.column_names and options.text_column is None:
            return _open_tokenized(data, model, options)
        return read_tagged_table(from_dataset(data), options)
    if isinstance(data, Mapping) and any(map(_holds_words, data.values())):
        records = [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
        return read_tagged_table(from_records(records), options)
    if isinstance(data, tuple) and len(data) > 2 and hasattr(data[0], "ndim"):
        raise TypeError(
            f"The data is a tuple of {len(data)} arrays. Give (inputs, tags). For a model of several arguments, make "
            "the inputs a dict of their names to arrays."
        )
    if _is_pair(data):
        refuse_table_options(options)
        return _open_pair(data[0], data[1], model, options)
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        refuse_table_options(options)
        return _open_pair(data, None, model, options)
    if isinstance(data, torch_data.IterableDataset):
        data = list(data)
    if not isinstance(data, torch_data.DataLoader) and not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"The data of a tagger must be {_FORMS}, not {type(data).__name__}.")
    return _open_items(data, model, options)


def _is_pair(data: object) -> bool:
    """Tell whether this is (inputs, tags), and not two texts. A list is, if its first member holds many sequences."""
    if not isinstance(data, tuple | list) or len(data) != 2 or isinstance(data[0], str):
        return False
    if isinstance(data, tuple) or getattr(data[0], "ndim", 0) > 1:
        return True
    return isinstance(data[0], list) and len(data[0]) > 2 and isinstance(data[0][0], list)


def _open_pair(inputs: Any, tags: Any, model: LoadedModel, options: Options) -> TaggedTexts | Source:
    """Open inputs that are given apart from their tags, which may be None."""
    tag_names = names_of(getattr(tags, "features", None))
    if _holds_words(inputs):
        return TaggedTexts(list(inputs), None if tags is None else list(tags), tag_names)
    source = open_arrays(inputs, None if options.no_labels else tags, model, options)
    source.label_names = tag_names
    return source


def _open_items(items: Any, model: LoadedModel, options: Options) -> TaggedTexts | Source:
    """Open a DataLoader, or a sequence of items that are each one text, with or without its tags."""
    first = None if isinstance(items, torch_data.DataLoader) or len(items) == 0 else items[0]
    if isinstance(first, Mapping) and "input_ids" not in first and _has_words_column(first):
        return read_tagged_table(from_records([items[index] for index in range(len(items))]), options)
    refuse_table_options(dataclasses.replace(options, group_column=None))
    if isinstance(first, tuple | list) and len(first) == 2 and as_list(first[1]) and _holds_words([first[0]]):
        refuse_table_options(options)
        if isinstance(items, list) and len(items) == 2 and not isinstance(first, tuple):
            raise TypeError(f"The data is a list of two lists, which could be two texts. Give {_FORMS}.")
        pairs = [items[index] for index in range(len(items))]
        return TaggedTexts([words for words, _ in pairs], [tags for _, tags in pairs])
    if isinstance(items, Sequence) and _holds_words(items):
        refuse_table_options(options)
        return TaggedTexts(items, None)
    if isinstance(first, list) and all(isinstance(value, int) for value in first):
        return open_arrays(items, None, model, options)
    return open_items(items, model, options)


def _open_tokenized(dataset: Any, model: LoadedModel, options: Options) -> Source:
    """Open a Dataset of Hugging Face that has the model's arguments, perhaps beside the words that they came from."""
    refuse_table_options(dataclasses.replace(options, group_column=None))
    arguments = inspect.signature(unwrapped(model.module).forward).parameters
    label = next((name for name in LABEL_KEYS if name in dataset.column_names), None)
    if label is None and not options.no_labels and set(names_in(TAG_COLUMNS)) & set(dataset.column_names):
        raise ValueError(
            "The Dataset is tokenized, but has no column 'labels' with a tag for each token. Give it as it was before "
            f"it was tokenized, or pass {option('no_labels', True)}."
        )
    wanted = {"input_ids", "attention_mask", *arguments, label, options.group_column, *names_in(INPUT_ROLES["group"])}
    read = [name for name in dataset.column_names if name in wanted]
    source = open_items(dataset.select_columns(read), model, options)
    left_out = [name for name in dataset.column_names if name not in read]
    source.left_out = Parts("column", left_out) if left_out else source.left_out
    source.label_names = names_of(dataset.features.get(label))
    return source


def _has_words_column(record: Mapping[Any, object]) -> bool:
    return any(isinstance(value, list | tuple | np.ndarray) and _holds_words([value]) for value in record.values())


def _holds_words(texts: Any) -> bool:
    """Tell whether the first of these texts that is not empty is a string, or a list that starts with one."""
    if isinstance(texts, Mapping | str):
        return False
    first = next((text for text in texts if not hasattr(text, "__len__") or len(text)), None)
    return isinstance(first, str) or isinstance(next(iter(as_list(first) or ()), None), str)
