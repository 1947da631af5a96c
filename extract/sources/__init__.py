"""Turn whatever the user gave as data into a Source."""

import os
from pathlib import Path
from typing import Any

from torch.utils import data as torch_data

from extract.options import Options, refuse_table_options
from extract.sources.arrays import read_npz
from extract.sources.base import Source
from extract.sources.datasets import from_torch
from extract.sources.decoding import SUFFIXES
from extract.sources.folders import read_folder
from extract.sources.frames import as_table
from extract.sources.mirrored import MirroredSource
from extract.sources.sequences import holds_raw_inputs, open_pair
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
        if path.suffix.lower() in {*SUFFIXES, ".npy", ".h5", ".pt", ".pkl"}:
            raise ValueError(
                f"{path} cannot be the data. Give a folder of images, a table, an .npz or FILE.py:FACTORY."
            )
        return read_table_source(path, model, options)
    refuse_table_options(options)
    if path.is_dir():
        return read_folder(path, model, options)
    if path.suffix.lower() == ".npz":
        return _as_asked(read_npz(path), options)
    made = call_factory(os.fspath(data))[0]
    return _open_data(made, model, options)


def _open_object(data: Any, model: LoadedModel, options: Options) -> Source:
    if isinstance(data, Source):
        return data
    table = as_table(data, options)
    if table is not None:
        return table_source(table, Path(), model, options)
    if holds_raw_inputs(data):
        return open_pair(data, None, model, options)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple | str):
        return _as_asked(open_pair(data[0], data[1], model, options), options)
    refuse_table_options(options)
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], tuple) and not isinstance(data[1], tuple):
        raise TypeError(
            "The inputs are a tuple. Give one array, or for a model of several arguments a dict of their names to "
            "arrays, or a TensorDataset with the labels last."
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


def _as_asked(source: Source, options: Options) -> Source:
    if options.no_labels:
        source.labels = None
    return source
