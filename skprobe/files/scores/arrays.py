"""Scores in an .npy or .npz file, read a few rows at a time and never unpickled."""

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
from skprobe.files.scores.base import ScoreFile, ScoreOptions, chosen_scores, chunk_rows, find_role
from skprobe.files.tables import Table
from skprobe.messages import listing

_LOGITS = ("logits", "logit")
_PROBABILITIES = ("probabilities", "probability", "probs", "prob", "proba", "probas", "p", "y_proba", "pred_probs")
_EITHER = ("scores", "score", "x", "y_score", "predictions", "outputs")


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
        width = int(np.prod(shape[1:]))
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


def open_npy(path: Path) -> ScoreFile:
    return _score_file(StoredArray(path), {})


def open_npz(path: Path, options: ScoreOptions) -> ScoreFile:
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = [StoredArray(path, member) for member in members]
    names = Table(path, [member.removesuffix(".npy") for member in members], lambda: iter(()))
    places = chosen_scores(names, options)
    roles = {role: find_role(names, role, options, places) for role in ("label", "id", "group")}
    roles["classes"] = next(iter(names.find(["class_names"]) or names.find(["classes"])), None)
    own, other = (_LOGITS, _PROBABILITIES) if options.logits else (_PROBABILITIES, _LOGITS)
    places = places or names.find(own) or names.find(_EITHER)
    if not places and names.find(other):
        raise ValueError(f"{path} holds {other[0]}, not {own[0]}, by the names of its arrays. Pass --{other[0]}.")
    places = places or [i for i, array in enumerate(arrays) if array.dtype.kind == "f" and i not in roles.values()]
    if len(places) != 1:
        raise ValueError(
            f"It is not clear which array of {path} holds the {own[0]}: it has {listing(names.header)}. "
            "Name one with --score-columns."
        )
    return _score_file(arrays[places[0]], {role: arrays[place] for role, place in roles.items() if place is not None})


def _score_file(scores: StoredArray, others: dict[str, StoredArray]) -> ScoreFile:
    shape = scores.shape
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(f"{scores} has the shape {shape}. Give scores of shape (rows, classes), with some of each.")
    if scores.dtype.kind not in "fiuO":
        raise ValueError(f"{scores} holds {scores.dtype}, not numbers. Give the logits or the probabilities.")
    width = shape[1] if len(shape) == 2 else 1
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
