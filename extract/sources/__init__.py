"""Turn whatever the user gave as data into a `Source`, which yields the model's inputs in batches.

This module only decides what kind of data it is. Each kind is read by a module of its own: `images`, `texts`,
`tables`, `arrays` and `datasets`.
"""

import dataclasses
import mimetypes
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from extract.options import TABLE_OPTIONS, Options, refuse_table_options
from extract.sources.arrays import ArraySource, as_labels, read_npz
from extract.sources.base import Source
from extract.sources.datasets import from_torch
from extract.sources.features import feature_source
from extract.sources.groups import read_groups
from extract.sources.images import (
    ImageFileSource,
    ImageObjectSource,
    are_image_paths,
    is_raw_image_array,
    list_files,
    open_image_folder,
)
from extract.sources.mirrored import MirroredSource
from extract.sources.pixels import open_pixels
from extract.sources.responses import open_prompts
from extract.sources.tables import as_table, label_names_of, read_parquet_folder, read_table_source, table_source
from extract.sources.texts import TextSource, are_text_pairs, open_text_pairs
from extract.sources.tokens import open_tokens
from extract.sources.workers import IndexedSource
from skprobe.files.tables import is_parquet
from skprobe.images.decoding import check_some_are_images, has_image_suffix, is_image_in_memory
from skprobe.messages import option, warn
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.factories import call_factory
from skprobe.preprocessing.features import FeaturePreprocessor
from skprobe.reading import Parts

_UNSUPPORTED_SUFFIXES = (".npy", ".h5", ".pt", ".pkl")  # Any other unknown file is tried as a table.


def open_source(data: object, model: LoadedModel, options: Options) -> Source:
    """Return the source for `data`, in any form that `extract_activations` takes."""
    options.check_task(model.task)
    source = _open_data(data, model, options)
    if options.groups is not None:
        source.use_groups(*read_groups(options.groups))
    is_limit_from_like = options.earlier is not None and "max_length" in options.earlier.recorded_options()
    if options.max_length is not None and not is_limit_from_like and source.preprocessing is None:
        warn(f"{option('max_length')} has no effect, because the data is tokens already. Cut them yourself.")
    if options.generate is not None and source.preprocessing is None:
        raise ValueError(f"{option('generate')} needs the prompts as a table or a list of texts. Give them so.")
    if options.augment is None:
        return source
    if isinstance(source, TextSource):
        raise ValueError(f"{option('augment', 'mirror')} is for images, and the data is texts. Drop it.")
    return MirroredSource(source, model)


def open_pair(
    inputs: object, labels: object, model: LoadedModel, options: Options, *, is_repeated: bool = False
) -> IndexedSource:
    """Return the source for inputs that are given apart from their labels. `labels` may be None.

    `is_repeated` says that inputs of this form have been opened before, so columns that are left out need no new look.
    """
    source = _open_inputs(inputs, model, options, is_repeated)
    source.labels = as_labels(labels, model.task == "multilabel")
    source.labels_from_files = False
    source.label_names = label_names_of(labels)
    source.may_ignore_label_names = True
    if source.labels is not None and len(source.labels) != source.n_rows:
        raise ValueError(
            f"The data's lengths differ: inputs has {source.n_rows:,}, labels has {len(source.labels):,} rows. "
            "Give one label for every row."
        )
    return source


def _open_data(data: object, model: LoadedModel, options: Options) -> Source:
    if isinstance(data, Source):
        return data
    if model.task == "tokens":
        return open_tokens(data, model, options)
    if model.task == "pixels":
        return open_pixels(data, model, options)
    if isinstance(model.preprocessor, FeaturePreprocessor) and not _holds_inputs(data):
        return feature_source(data, model.preprocessor, options)
    if isinstance(data, str | os.PathLike):
        return _open_path(os.fspath(data), model, options)
    return _open_object(data, model, options)


def _holds_inputs(data: object) -> bool:
    """Tell whether the data is a Source, or only holds the inputs: as (inputs, labels), an .npz file or a factory."""
    if isinstance(data, str | os.PathLike):
        name = Path(data).name
        return name.lower().endswith(".npz") or ".py:" in name
    return isinstance(data, Source) or (isinstance(data, tuple) and _is_inputs_and_labels(data))


def _open_path(name: str, model: LoadedModel, options: Options) -> Source:
    """Open a folder, one image, an .npz file, a table, or what FILE.py:FACTORY returns."""
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _open_folder(path, model, options)
    if suffix == ".py" or (".py:" in path.name and not path.is_file()):
        _refuse_options_of_tables_only(options)
        made, _ = call_factory(name)
        return _open_data(made, model, options)
    if not path.is_file():
        raise FileNotFoundError(f"The data {path} does not exist, or is not a regular file. Check the path.")
    if has_image_suffix(path):
        refuse_table_options(options)
        return ImageFileSource(path.parent, [path.name], model, options)
    if suffix == ".npz":
        refuse_table_options(options)
        return _open_npz(path, model, options)
    if (mimetypes.guess_type(path.name)[0] or "").startswith("audio/"):
        check_some_are_images([name])
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{path} cannot be the data. Give a folder of images, a table, an .npz or FILE.py:FACTORY.")
    return read_table_source(path, model, options)


def _open_folder(folder: Path, model: LoadedModel, options: Options) -> Source:
    """Open a folder of images or of Parquet parts. One that holds both is a table only if an option names a column."""
    is_table_asked_for = any(getattr(options, name) is not None for name in TABLE_OPTIONS)
    if is_table_asked_for or not any(map(has_image_suffix, list_files(folder))):
        parts = [name for name in list_files(folder) if is_parquet(Path(name))]
        if parts:
            return read_parquet_folder(folder, parts, model, options)
    refuse_table_options(options)
    source = open_image_folder(folder, model, options)
    if source.labels is not None:
        source.used = {"labels": Parts("subfolder", np.unique(source.labels).tolist())}
    return source


def _refuse_options_of_tables_only(options: Options) -> None:
    """Refuse the options of tables, except `group_column`, which may also name a key of a Dataset's items."""
    refuse_table_options(dataclasses.replace(options, group_column=None))


def _open_npz(path: Path, model: LoadedModel, options: Options) -> Source:
    inputs, labels, groups = read_npz(path)
    arrays = ArraySource(inputs, labels, groups)
    source = _open_inputs(inputs, model, options, is_repeated=False)
    source.labels = None if options.no_labels else arrays.labels
    source.groups = arrays.groups
    source.used = {"inputs": Parts("array", ["X"])}
    if source.labels is not None:
        source.used = {**source.used, "labels": Parts("array", ["y"])}
    if source.groups is not None:
        source.used = {**source.used, "groups": Parts("array", ["groups"])}
    with np.load(path, allow_pickle=False) as file:
        read = [parts.names[0] for parts in source.used.values()]
        unread = [name for name in file if name not in read]
    source.left_out = Parts("array", unread) if unread else None
    return source


def _open_object(data: Any, model: LoadedModel, options: Options) -> Source:
    """Open a table in memory, inputs with or without labels, a Dataset or a DataLoader."""
    if isinstance(data, Source):
        return data
    table = as_table(data, options)
    if table is not None:
        return table_source(table, Path(), model, options)
    if is_image_in_memory(data):
        data = [data]
    # For other models than a cross-encoder or a scorer of responses, two texts in a row may be a text and its label.
    takes_pairs = model.task == "responses" or (model.original is not None and model.original.needs_pairs)
    if takes_pairs and are_text_pairs(data):
        return open_pair(data, None, model, options)
    if _are_raw_inputs(data) or _is_list_of_image_arrays(data, model):
        return open_pair(data, None, model, options)
    if _is_inputs_and_labels(data):
        source = open_pair(data[0], data[1], model, options)
        if options.no_labels:
            source.labels = None
        return source
    _refuse_options_of_tables_only(options)
    if isinstance(data, tuple):
        _refuse_tuple_of_arguments(data)
    if hasattr(data, "__array__"):
        return open_pair(data, None, model, options)
    is_dataset = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, dict)
    if is_dataset or isinstance(data, torch_data.DataLoader | torch_data.IterableDataset):
        return from_torch(data, model, options)
    raise TypeError(
        "data must be an (inputs, labels) pair, a Dataset, a DataLoader, a DataFrame or a path, "
        f"not {type(data).__name__}."
    )


def _open_inputs(inputs: Any, model: LoadedModel, options: Options, is_repeated: bool) -> IndexedSource:
    """Open inputs that have no labels among them: a table, images, image paths, texts or arrays."""
    if isinstance(model.preprocessor, FeaturePreprocessor):
        return feature_source(inputs, model.preprocessor, dataclasses.replace(options, no_labels=True))
    table = as_table(inputs, options)
    if table is not None:
        unlabelled = dataclasses.replace(options, no_labels=True, label_column=None)
        return table_source(table, Path(), model, unlabelled, is_repeated=is_repeated)
    refuse_table_options(options)
    if model.task == "responses" and not isinstance(inputs, Mapping):
        return open_prompts(inputs, model, options)
    if _are_raw_image_arrays(inputs, model):
        return ImageObjectSource(inputs, model, options)
    if are_text_pairs(inputs):
        return open_text_pairs(inputs, model, options)
    if isinstance(inputs, Mapping) or not _are_raw_inputs(inputs):
        return ArraySource(inputs)
    if any(map(is_image_in_memory, inputs)):
        # A Series is indexed by its labels, and the source needs positions.
        return ImageObjectSource(inputs if isinstance(inputs, Sequence) else list(inputs), model, options)
    strings = _as_strings(inputs)
    if are_image_paths(strings, model):
        return ImageFileSource(Path(), strings, model, options)
    return TextSource(strings, None, model, options)


def _are_raw_inputs(values: Any) -> bool:
    """Tell whether this is a sequence of texts, paths or image objects. Only its first element is looked at."""
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_sequence and getattr(values, "ndim", 0) != 1:
        return False
    first = next(iter(values), None)
    return isinstance(first, str | os.PathLike) or is_image_in_memory(first)


def _are_raw_image_arrays(inputs: Any, model: LoadedModel) -> bool:
    """Tell whether each row of this array or list is an image of uint8 that needs the model's preprocessor."""
    has_rows = isinstance(inputs, list) or (isinstance(inputs, np.ndarray | torch.Tensor) and inputs.ndim > 2)
    if not has_rows or len(inputs) == 0 or not is_raw_image_array(inputs[0], model):
        return False
    if inputs[0].ndim == 2 and inputs[0].shape[-1] in (3, 4):  # This "row" is one line of pixels of a colour image.
        raise ValueError("The inputs must hold an image for each row, and are a single one. Put it in a list: [x].")
    return True


def _is_list_of_image_arrays(data: Any, model: LoadedModel) -> bool:
    """Tell whether this is a list of images. In [grey images, labels], the last element has only one axis."""
    return isinstance(data, list) and _are_raw_image_arrays(data, model) and np.ndim(data[-1]) > 1


def _is_inputs_and_labels(data: object) -> bool:
    """Tell whether this is (inputs, labels), and not a sequence of two items."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return not isinstance(data[0], tuple | str) and not isinstance(data[1], Mapping)


def _refuse_tuple_of_arguments(data: tuple[Any, ...]) -> None:
    """Refuse a tuple that holds several arguments of the model, which would be misread as a sequence of items."""
    if len(data) == 2 and isinstance(data[0], tuple) and not isinstance(data[1], tuple):
        raise TypeError(
            "The inputs are a tuple. Give one array. For a model of several arguments, give a dict of their names to "
            "arrays, or a TensorDataset with the labels last."
        )
    if len({np.ndim(part) for part in data if hasattr(part, "ndim")}) > 1:
        raise TypeError(
            f"The data is a tuple of {len(data)} arrays. Give (inputs, labels). For a model of several arguments, "
            "make the inputs a dict of their names to arrays."
        )


def _as_strings(values: Iterable[object]) -> list[str]:
    strings = []
    for row, value in enumerate(values):
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"Row {row} holds {value!r:.40}, not a text or a path. Fill it in, or drop the row.")
        strings.append(str(value))
    return strings
