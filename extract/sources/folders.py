"""A folder of images: one subfolder a class, or flat and unlabelled."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from extract.options import Options
from extract.sources.decoding import SUFFIXES
from extract.sources.images import ImageSource
from skprobe.messages import listing, warn
from skprobe.network.loading import LoadedModel

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "holdout"}


def read_folder(folder: Path, model: LoadedModel, options: Options) -> ImageSource:
    names: list[str] = []
    others: list[str] = []
    for name in sorted(_files(folder, "", frozenset())):
        (names if os.path.splitext(name)[1].lower() in SUFFIXES else others).append(name)
    if not names:
        raise ValueError(
            f"{folder} holds no images (other files: {listing(others)}). Give a folder with one subfolder of "
            "images for each class, or the path of a table."
        )
    labels = None if options.no_labels else _labels(folder, names, options)
    source = ImageSource(folder, names, model, options)
    source.labels = labels
    if others:
        warn(f"Files in {folder} that are not named as images are passed over: {listing(others)}.")
    return source


def _files(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:
        raise ValueError(f"{folder} is a link to a folder that holds it. Remove the link.")
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER]
    for entry in entries:
        if entry.is_dir():
            yield from _files(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _labels(folder: Path, names: list[str], options: Options) -> np.ndarray | None:
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return None
    if loose:
        raise ValueError(
            f"{folder} has class folders, but also images in no class: {listing(loose)}. Move those, or read "
            "everything as unlabelled with --no-labels (no_labels=True)."
        )
    labels = [name.partition("/")[0] for name in names]
    tops = sorted(set(labels))
    # "train" alone may be the vehicle.
    if options.classes is None and len(tops) > 1 and {top.lower() for top in tops} <= _SPLITS:
        unseen = max(tops, key=lambda top: (not top.lower().startswith("train"), top))
        raise ValueError(
            f"The folders in {folder} look like splits, not classes: {listing(tops)}. Give one of them, such as "
            f"{folder / unseen}, or name the classes with --classes (classes=)."
        )
    return np.array(labels)
