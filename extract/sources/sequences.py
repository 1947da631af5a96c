"""Inputs that are given apart from their labels: texts, image paths, images, a table or arrays."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from extract.options import Options, refuse_table_options
from extract.sources.arrays import ArraySource, as_column
from extract.sources.frames import as_table, label_names_of
from extract.sources.images import ImageSource, are_image_paths
from extract.sources.pictures import PictureSource, holds_pixels, is_picture
from extract.sources.tables import table_source
from extract.sources.texts import TextSource
from extract.sources.workers import IndexedSource
from skprobe.network.loading import LoadedModel


def holds_raw_inputs(values: Any) -> bool:
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not (is_sequence or getattr(values, "ndim", 0) == 1):
        return False
    first = next(iter(values), None)
    return isinstance(first, str | os.PathLike) or is_picture(first)


def is_pixel_array(inputs: Any, model: LoadedModel) -> bool:
    """One array of images as bytes, or a list of such images."""
    has_rows = isinstance(inputs, list) or (isinstance(inputs, np.ndarray | torch.Tensor) and inputs.ndim > 2)
    if not has_rows or not len(inputs) or not holds_pixels(inputs[0], model):
        return False
    if inputs[0].ndim == 2 and inputs[0].shape[-1] in (3, 4):
        raise ValueError("The inputs must hold an image for each row, and are a single one. Put it in a list: [x].")
    return True


def open_pair(inputs: Any, labels: Any, model: LoadedModel, options: Options) -> IndexedSource:
    source = _open_inputs(inputs, model, options)
    set_labels(source, labels)
    return source


def set_labels(source: IndexedSource, labels: Any) -> None:
    source.labels = as_column(labels, "labels")
    source.from_files = False
    source.label_names = label_names_of(labels)
    source.may_ignore_label_names = True
    if source.labels is not None and len(source.labels) != source.n_rows:
        raise ValueError(
            f"The data's lengths differ: inputs has {source.n_rows:,}, labels has {len(source.labels):,} rows. "
            "Give one label for every row."
        )


def _open_inputs(inputs: Any, model: LoadedModel, options: Options) -> IndexedSource:
    table = as_table(inputs, options)
    if table is not None:
        return table_source(table, Path(), model, dataclasses.replace(options, no_labels=True, label_column=None))
    refuse_table_options(options)
    if is_pixel_array(inputs, model):
        return PictureSource(inputs, model, options)
    if isinstance(inputs, Mapping) or not holds_raw_inputs(inputs):
        return ArraySource(inputs)
    if any(map(is_picture, inputs)):
        return PictureSource(inputs if isinstance(inputs, Sequence) else list(inputs), model, options)
    strings = _strings(inputs)
    if are_image_paths(strings, model):
        return ImageSource(Path(), strings, model, options)
    return TextSource(strings, None, model, options)


def _strings(values: Any) -> list[str]:
    strings = []
    for row, value in enumerate(values):
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"Row {row} holds {value!r:.40}, not a text or a path. Fill it in, or drop the row.")
        strings.append(str(value))
    return strings
