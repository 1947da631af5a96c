"""Turn whatever the user gave as data into a Source."""

import os
from pathlib import Path
from typing import Any

from torch.utils import data as torch_data

from extract.options import Options
from extract.sources.arrays import ArraySource, read_npz
from extract.sources.base import Source
from extract.sources.datasets import from_torch
from skprobe.network.loading import LoadedModel


def open_source(data: Any, model: LoadedModel, options: Options) -> Source:
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(data).expanduser(), model, options)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        return ArraySource(*data)
    if hasattr(data, "__array__"):
        return ArraySource(data)
    is_dataset = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, dict)
    if is_dataset or isinstance(data, torch_data.DataLoader | torch_data.IterableDataset):
        return from_torch(data, workers=0)
    raise TypeError(
        f"data must be an (inputs, labels) pair, a Dataset, a DataLoader or a path, not {type(data).__name__}."
    )


def _open_path(path: Path, model: LoadedModel, options: Options) -> Source:
    if not path.exists():
        raise FileNotFoundError(f"The data {path} does not exist. Check the path.")
    return read_npz(path)
