"""Turn whatever the user gave as data into a Source."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from extract.options import Options, refuse_table_options
from extract.sources.arrays import ArraySource, read_npz
from extract.sources.base import Source
from extract.sources.datasets import from_torch
from extract.sources.decoding import SUFFIXES
from extract.sources.folders import read_folder
from extract.sources.frames import as_table
from extract.sources.images import ImageSource
from extract.sources.mirrored import MirroredSource
from extract.sources.pictures import PictureSource, is_picture
from extract.sources.sequences import holds_raw_inputs, is_pixel_array, open_pair
from extract.sources.tables import read_table_source, table_source
from extract.sources.texts import TextSource
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.factories import call_factory


def open_source(data: Any, model: LoadedModel, options: Options) -> Source:
    source = _open_data(data, model, options)
    if options.augment is None:
        return source
    if isinstance(source, TextSource):
        raise ValueError("--augment mirror (augment='mirror') is for images, and the data is texts. Drop it.")
    return MirroredSource(source, model)


def _open_data(data: Any, model: LoadedModel, options: Options) -> Source:
    if not isinstance(data, str | os.PathLike):
        return _open_object(data, model, options)
    path = Path(data).expanduser()
    if not path.exists():
        if not (path.suffix == ".py" or ".py:" in path.name):
            raise FileNotFoundError(f"The data {path} does not exist. Check the path.")
    elif path.is_file() and path.suffix.lower() not in (".npz", ".py"):
        if path.suffix.lower() in SUFFIXES:
            refuse_table_options(options)
            return ImageSource(path.parent, [path.name], model, options)
        if path.suffix.lower() in {".npy", ".h5", ".pt", ".pkl"}:
            raise ValueError(
                f"{path} cannot be the data. Give a folder of images, a table, an .npz or FILE.py:FACTORY."
            )
        return read_table_source(path, model, options)
    refuse_table_options(options)
    if path.is_dir():
        return read_folder(path, model, options)
    if path.suffix.lower() == ".npz":
        return _as_asked(_from_arrays(*read_npz(path), model=model, options=options), options)
    made = call_factory(os.fspath(data))[0]
    return _open_data(made, model, options)


def _open_object(data: Any, model: LoadedModel, options: Options) -> Source:
    if isinstance(data, Source):
        return data
    table = as_table(data, options)
    if table is not None:
        return table_source(table, Path(), model, options)
    if is_picture(data):
        data = [data]
    if holds_raw_inputs(data) or (isinstance(data, list) and is_pixel_array(data, model) and np.ndim(data[-1]) > 1):
        return open_pair(data, None, model, options)
    if _is_pair(data):
        return _as_asked(open_pair(data[0], data[1], model, options), options)
    refuse_table_options(options)
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], tuple) and not isinstance(data[1], tuple):
        raise TypeError(
            "The inputs are a tuple. Give one array, or for a model of several arguments a dict of their names to "
            "arrays, or a TensorDataset with the labels last."
        )
    if isinstance(data, tuple) and len({np.ndim(part) for part in data if hasattr(part, "ndim")}) > 1:
        raise TypeError(
            f"The data is a tuple of {len(data)} arrays. Give (inputs, labels); for a model of several arguments, "
            "make the inputs a dict of their names to arrays."
        )
    if hasattr(data, "__array__"):
        return open_pair(data, None, model, options)
    is_dataset = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, dict)
    if is_dataset or isinstance(data, torch_data.DataLoader | torch_data.IterableDataset):
        return from_torch(data, model, options)
    raise TypeError(
        f"data must be an (inputs, labels) pair, a Dataset, a DataLoader, a DataFrame or a path, "
        f"not {type(data).__name__}."
    )


def _is_pair(data: Any) -> bool:
    """Whether it is (inputs, labels), and not two items."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return not isinstance(data[0], tuple | str) and not isinstance(data[1], Mapping)


def _from_arrays(inputs: Any, labels: Any, groups: Any, *, model: LoadedModel, options: Options) -> Source:
    arrays = ArraySource(inputs, labels, groups)
    if not is_pixel_array(inputs, model):
        return arrays
    pictures = PictureSource(inputs, model, options)
    pictures.labels = arrays.labels
    pictures.groups = arrays.groups
    return pictures


def _as_asked(source: Source, options: Options) -> Source:
    if options.no_labels:
        source.labels = None
    return source
