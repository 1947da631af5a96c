"""Sources of images: a folder, a list of paths, or images in memory. The model's `ImagePreprocessor` reads them."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from extract.options import Options
from extract.sources.base import Batch
from extract.sources.workers import IndexedSource, count_workers
from skprobe.images.decoding import check_some_are_images, has_image_suffix, to_rgb_image, unwrap_image, why_unreadable
from skprobe.images.preprocessor import ImagePreprocessor, require_image_preprocessor
from skprobe.messages import listing, option, warn
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import TextPreprocessor

# Operating systems and tools leave files and folders of these names behind.
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "holdout"}


class ImageSource(IndexedSource):
    """The base of both sources of images."""

    def __init__(self, images: Sequence[Any] | NDArray[np.uint8], model: LoadedModel, options: Options) -> None:
        self._preprocessor = require_image_preprocessor(model.preprocessor)
        self._images = images
        self._skip_bad = options.skip_bad
        self.n_rows = len(images)
        self.preprocessing = self._preprocessor.record

    def raw_inputs(self) -> Any:
        return self._images

    def _read(self, rows: Sequence[int]) -> Batch:
        arguments, unreadable = self._preprocessor.prepare_readable(self._images, rows)
        if unreadable and not self._skip_bad:
            first = min(unreadable)
            raise self._unreadable_error(rows[first], unreadable[first])
        return Batch(None if arguments is None else Inputs(*arguments), skipped=unreadable)

    def _unreadable_error(self, row: int, cause: str) -> ValueError:
        return ValueError(
            f"The image {self._name_of(row)} cannot be read: {cause}. Replace it, or leave such images out with "
            f"{option('skip_bad', True)}."
        )

    @abstractmethod
    def _name_of(self, row: int) -> str:
        """Return the words that follow "The image" in a message about this row."""


class ImageFileSource(ImageSource):
    """Image files. `names` are their paths from `folder`, and are also the rows' ids."""

    labels_from_files = True
    may_skip = True  # This holds without `skip_bad` too, so that adding the option resumes a run that a file stopped.

    def __init__(self, folder: Path, names: Sequence[str], model: LoadedModel, options: Options) -> None:
        paths = [os.path.join(folder, name) for name in names]
        check_some_are_images(paths)
        super().__init__(paths, model, options)
        self._workers = count_workers(options)
        self._names = names
        self.row_ids = np.array(names, str)

        digest = xxhash.xxh3_128()
        missing = []
        for name, path in zip(names, paths, strict=True):
            try:
                status = os.stat(path)
                digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
            except OSError:
                missing.append(name)
                digest.update(ascii(name).encode())
        self.identity = digest.hexdigest()
        if missing:
            self._check_missing(missing, folder)

    def _check_missing(self, missing: list[str], folder: Path) -> None:
        """Refuse missing files, unless they may be skipped and some files are there."""
        problem = (
            f"{len(missing):,} of {self.n_rows:,} images are not found from {folder.absolute()}: {listing(missing)}."
        )
        if len(missing) == self.n_rows:
            raise FileNotFoundError(f"{problem} Correct the paths, which start from there unless they are absolute.")
        if not self._skip_bad:
            raise FileNotFoundError(
                f"{problem} Correct the paths, or leave such files out with {option('skip_bad', True)}."
            )

    def paths_of(self, row_ids: list[str]) -> list[str]:
        """Return the rows' paths. Each has its id beside it, if a table gave the rows other ids than their paths."""
        assert self.row_ids is not None
        rows = np.flatnonzero(np.isin(self.row_ids, row_ids)).tolist()
        if len(rows) != len(row_ids):  # An id that repeats does not tell which file it was.
            return row_ids
        paths = []
        for row in rows:
            name = self._names[row]
            row_id = self.row_ids[row]
            paths.append(name if name == row_id else f"{name} (id {row_id})")
        return paths

    def row_key(self, row: int) -> bytes:
        return xxhash.xxh3_128_digest(Path(self._images[row]).read_bytes())

    def _name_of(self, row: int) -> str:
        return self._images[row]


class ImageObjectSource(ImageSource):
    """Images in memory: PIL images, arrays of uint8, or the encoded images of a Dataset or a Parquet file.

    It uses no worker processes, because a PIL image may hold an open file, which they would share.
    """

    def __init__(self, images: Sequence[Any] | NDArray[np.uint8], model: LoadedModel, options: Options) -> None:
        super().__init__(images, model, options)
        self.may_skip = options.skip_bad
        if self.may_skip:  # Row numbers as ids let the user match the remaining rows to the data.
            n_digits = len(str(self.n_rows))
            self.row_ids = np.arange(self.n_rows).astype(f"U{n_digits}")

    def paths_of(self, row_ids: list[str]) -> list[str]:
        return [f"row {row_id}" for row_id in row_ids]

    def row_key(self, row: int) -> bytes:
        try:
            image = unwrap_image(self._images[row])
            if isinstance(image, str):
                image = Path(image).read_bytes()
            if isinstance(image, bytes):
                return xxhash.xxh3_128_digest(image)
            rgb = to_rgb_image(image)
        except (OSError, ValueError, SyntaxError) as error:
            raise self._unreadable_error(row, why_unreadable(error)) from error
        return xxhash.xxh3_128_digest(repr(rgb.size).encode() + rgb.tobytes())

    def _name_of(self, row: int) -> str:
        return f"in row {row}"


def are_image_paths(strings: Sequence[str], model: LoadedModel) -> bool:
    """Tell whether strings are to be read as paths. For a model that has a tokenizer, every string is a text."""
    if isinstance(model.preprocessor, TextPreprocessor):
        return False
    return any(map(has_image_suffix, strings)) or os.path.isfile(strings[0])


def is_raw_image_array(row: object, model: LoadedModel) -> bool:
    """Tell whether a row is an image as an array of uint8, which needs the model's preprocessor."""
    return isinstance(model.preprocessor, ImagePreprocessor) and model.preprocessor.is_raw_array(row)


def open_image_folder(folder: Path, model: LoadedModel, options: Options) -> ImageFileSource:
    """Open a folder that has one subfolder of images for each class, or that holds unlabelled images itself."""
    names = sorted(list_files(folder))
    images = [name for name in names if has_image_suffix(name)]
    others = [name for name in names if not has_image_suffix(name)]
    if not images:
        raise ValueError(
            f"{folder} holds no images (other files: {listing(others)}). Give a folder with one subfolder of images "
            "for each class, or the path of a table. For files of another kind, see docs/recipes.md."
        )
    labels = None if options.no_labels else _labels_from_subfolders(folder, images, options)
    source = ImageFileSource(folder, images, model, options)
    source.labels = labels
    if others:
        warn(f"Files in {folder} that are not named as images are passed over: {listing(others)}.")
    return source


def list_files(folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the path from `folder` of every file below it, apart from hidden files and clutter. Links are followed."""
    real_path = folder.resolve()
    if real_path in ancestors:
        raise ValueError(f"{folder} is a link to a folder that holds it. Remove the link.")
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER]
    for entry in entries:
        if entry.is_dir():
            yield from list_files(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real_path})
        else:
            yield prefix + entry.name


def _labels_from_subfolders(folder: Path, names: list[str], options: Options) -> NDArray[np.str_] | None:
    """Return the name of the subfolder that each image is in, or None if no image is in a subfolder."""
    outside = [name for name in names if "/" not in name]
    if len(outside) == len(names):
        return None
    if outside:
        raise ValueError(
            f"{folder} has class folders, but also images in no class: {listing(outside)}. Move those, or read "
            f"everything as unlabelled with {option('no_labels', True)}."
        )
    labels = [name.partition("/")[0] for name in names]
    subfolders = sorted(set(labels))
    # A single folder called "train" may be the class of vehicles.
    are_splits = len(subfolders) > 1 and all(name.lower() in _SPLIT_NAMES for name in subfolders)
    if are_splits and options.classes is None:
        held_out = [name for name in subfolders if not name.lower().startswith("train")]
        example = (held_out or subfolders)[-1]
        raise ValueError(
            f"The folders in {folder} look like splits, not classes: {listing(subfolders)}. Give one of them, such as "
            f"{folder / example}, or name the classes with {option('classes')}."
        )
    return np.array(labels)
