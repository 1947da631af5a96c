"""Scores in arrays: an .npy or .npz file, read a few rows at a time and never unpickled, or a file of tensors."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from skprobe.common.arrays import decoded
from skprobe.files.options import ScoreOptions
from skprobe.files.packing import check_expansion
from skprobe.files.scores import tensors
from skprobe.files.scores.base import (
    MOST_CLASSES,
    PREDICTION,
    Predictions,
    ScoreFile,
    chosen_scores,
    chunk_rows,
    find_role,
    usual_scores,
)
from skprobe.files.tables import Table, folded
from skprobe.messages import listing


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str | None = None  # Of an .npz.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header[0]

    @property
    def dtype(self) -> np.dtype:
        return self._header[2]

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.member.removesuffix('.npy')!r} in {self.path}"

    def chunks(self, step: int) -> Iterator[np.ndarray]:
        shape, by_column, dtype = self._header
        if dtype.hasobject or dtype.names or not shape:
            raise ValueError(
                f"{self} holds Python objects, records or a lone value, not a plain array. Save it with "
                ".astype(float) for scores, or .astype(str) for names."
            )
        self.check_size()
        width = math.prod(shape[1:])
        with self._opened() as file:
            _read_header(file)
            if by_column:  # Its rows are not stored together.
                values = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                yield from (values[start : start + step] for start in range(0, shape[0], step))
                return
            for start in range(0, shape[0], step):
                count = min(step, shape[0] - start)
                yield np.frombuffer(file.read(count * width * dtype.itemsize), dtype).reshape(count, *shape[1:])

    def whole(self) -> np.ndarray:
        return decoded(np.concatenate([*self.chunks(2**16)] or [np.empty(0)]))

    def check_size(self) -> None:
        """A header may claim anything, and memory is asked for by its word."""
        claimed = math.prod(self.shape) * self.dtype.itemsize
        if self.member is None:
            stored = self.path.stat().st_size
        else:
            with zipfile.ZipFile(self.path) as archive:
                stored = archive.getinfo(self.member).file_size
        if min(self.shape, default=0) < 0 or (claimed > stored and not self.dtype.hasobject):
            raise ValueError(
                f"{self} is damaged or truncated: its header claims the shape {self.shape}, and it holds only "
                f"{stored:,} bytes. Save it again with numpy.save or numpy.savez."
            )
        check_expansion(self.path, claimed)

    @cached_property
    def _header(self) -> tuple[tuple[int, ...], bool, np.dtype]:
        with self._opened() as file:
            return _read_header(file)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _explained(self.path), ExitStack() as stack:
            if self.member is None:
                yield stack.enter_context(self.path.open("rb"))
            else:
                yield stack.enter_context(stack.enter_context(zipfile.ZipFile(self.path)).open(self.member))


@dataclass(frozen=True)
class HeldArray:
    """One that is in memory, with the same methods."""

    path: Path
    name: str
    values: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}" if self.name else str(self.path)

    def chunks(self, step: int) -> Iterator[np.ndarray]:
        return (self.values[start : start + step] for start in range(0, len(self.values), step))

    def whole(self) -> np.ndarray:
        return self.values


Array = StoredArray | HeldArray


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz", *tensors.SUFFIXES)


def open_arrays(path: Path, options: ScoreOptions) -> ScoreFile:
    names, arrays = _contents(path)
    if names.header == [""]:
        return _score_file(arrays[0], {}, None)
    places = chosen_scores(names, options)
    roles = {role: find_role(names, role, options, places) for role in ("label", "id", "group")}
    roles["classes"] = next(iter(names.find(["class_names"]) or names.find(["classes"])), None)
    predicted = [i for i, name in enumerate(names.header) if PREDICTION.fullmatch(folded(name))]
    predicted = [i for i in predicted if arrays[i].dtype.kind in "biuUS" and len(arrays[i].shape) == 1]
    free = [i for i in range(len(arrays)) if i not in (*predicted, *roles.values())]
    places = places or usual_scores(names, options, free) or [i for i in free if arrays[i].dtype.kind == "f"]
    if len(places) != 1:
        raise ValueError(
            f"It is not clear which array of {path} holds the {'logits' if options.logits else 'probabilities'}: it "
            f"has {listing(names.header)}. Name one with --score-columns."
        )
    scores = arrays[places[0]]
    others = {role: arrays[place] for role, place in roles.items() if place is not None}
    claims = [i for i in predicted if i not in (*places, *roles.values()) and arrays[i].shape == scores.shape[:1]]
    return _score_file(scores, others, (names.header[claims[0]], arrays[claims[0]]) if claims else None)


def read_label_array(path: Path, options: ScoreOptions) -> np.ndarray:
    names, arrays = _contents(path)
    place = 0 if len(arrays) == 1 else find_role(names, "label", options, [])
    if place is None:
        raise ValueError(
            f"{path} has no labels by a usual name: it has {listing(names.header)}. Name them with --label-column."
        )
    return arrays[place].whole()


def _contents(path: Path) -> tuple[Table, list[Array]]:
    """The arrays, and a table that has their names as its header. A lone array's name is empty."""
    arrays: dict[str, Array]
    if path.suffix.lower() == ".npy":
        arrays = {"": StoredArray(path)}
    elif path.suffix.lower() == ".npz":
        with _explained(path), zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = {member.removesuffix(".npy"): StoredArray(path, member) for member in members}
    else:
        arrays = {name: HeldArray(path, name, values) for name, values in tensors.read_tensors(path).items()}
    return Table(path, list(arrays), lambda: iter(())), list(arrays.values())


def _score_file(scores: Array, others: dict[str, Array], predicted: tuple[str, Array] | None) -> ScoreFile:
    shape = scores.shape
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(f"{scores} has the shape {shape}. Give scores of shape (rows, classes), with some of each.")
    if scores.dtype.kind not in "fiuO":
        raise ValueError(f"{scores} holds {scores.dtype}, not numbers. Give the logits or the probabilities.")
    width = shape[1] if len(shape) == 2 else 1
    if isinstance(scores, StoredArray):
        scores.check_size()
    if width > MOST_CLASSES:
        raise ValueError(
            f"{scores} has the shape {shape}, and the limit is {MOST_CLASSES:,} classes. Is it transposed?"
        )
    for role, array in others.items():
        wanted = max(width, 2) if role == "classes" else shape[0]
        if array.shape[:1] != (wanted,) or (role != "label" and np.prod(array.shape) != wanted):
            raise ValueError(
                f"{array} has the shape {array.shape}, but scores of shape {shape} need {wanted:,} values."
            )
    step = chunk_rows(width)
    ids = others.get("id")
    classes = others.get("classes")
    return ScoreFile(
        scores.path,
        shape[0],
        width,
        None if classes is None else [str(name) for name in classes.whole().ravel().tolist()],
        lambda: (values.reshape(-1, width).astype(np.float64) for values in scores.chunks(step)),
        None if ids is None else lambda: (decoded(values.ravel()) for values in ids.chunks(step)),
        lambda role: others[role].whole() if role in others else None,
        lambda row: f"row {row}",
        titles_are_classes=True,
        predicted=predicted and Predictions(predicted[0], lambda: map(decoded, predicted[1].chunks(step))),
    )


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is damaged or truncated, or numpy did not write it ({error}). Save it again with numpy.save "
            "or numpy.savez."
        ) from error
