"""Read scores from arrays: an .npy or .npz file, which is read in chunks and never unpickled, or a file of tensors."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from skprobe.common.arrays import decoded
from skprobe.files.compression import check_expansion
from skprobe.files.options import ScoreOptions
from skprobe.files.scores import tensors
from skprobe.files.scores.base import (
    MAX_ID_LENGTH,
    N_SAMPLED_ROWS,
    ColumnUse,
    ScoreFile,
    ScoreRows,
    find_role,
    named_score_columns,
    usual_scores,
    without_label_files_column,
)
from skprobe.files.scores.column_names import PREDICTION
from skprobe.files.tables.chunks import rows_per_chunk
from skprobe.files.tables.table import NamedColumns
from skprobe.messages import listing

_MAX_CLASSES = 1_000_000


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_by_column: bool
    dtype: np.dtype


@dataclass(frozen=True)
class _StoredArray:
    """An array on the disk: an .npy file, or a member of an .npz file."""

    path: Path
    member: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header.shape

    @property
    def dtype(self) -> np.dtype:
        return self._header.dtype

    def __str__(self) -> str:
        if self.member is None:
            return str(self.path)
        return f"{self.member.removesuffix('.npy')!r} in {self.path}"

    def chunks(self, step: int) -> Iterator[np.ndarray]:
        """Yield the array in chunks of `step` rows."""
        shape, is_by_column, dtype = self._header
        if dtype.hasobject or dtype.names or not shape:
            raise ValueError(
                f"{self} holds Python objects, records or a single value, not a plain array. Save it with "
                ".astype(float) for scores, or .astype(str) for names."
            )
        self.check_size()
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        with self._opened() as file:
            _read_header(file)
            if is_by_column:  # A row's values are not stored together, so the whole array must be read.
                values = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                yield from (values[start : start + step] for start in range(0, shape[0], step))
                return
            for start in range(0, shape[0], step):
                n_rows = min(step, shape[0] - start)
                yield np.frombuffer(file.read(n_rows * row_bytes), dtype).reshape(n_rows, *shape[1:])

    def whole(self) -> np.ndarray:
        """Return the whole array, with bytes decoded to texts."""
        chunks = list(self.chunks(2**16))
        return decoded(np.concatenate(chunks)) if chunks else np.empty(0)

    def check_size(self) -> None:
        """Refuse a header that claims more values than the file holds, before any memory is allocated for them."""
        n_claimed_bytes = math.prod(self.shape) * self.dtype.itemsize
        if self.member is None:
            n_stored_bytes = self.path.stat().st_size
        else:
            with zipfile.ZipFile(self.path) as archive:
                n_stored_bytes = archive.getinfo(self.member).file_size
        if min(self.shape, default=0) < 0 or (n_claimed_bytes > n_stored_bytes and not self.dtype.hasobject):
            raise ValueError(
                f"{self} is damaged or truncated: its header claims the shape {self.shape}, and it holds only "
                f"{n_stored_bytes:,} bytes. Save it again with numpy.save or numpy.savez."
            )
        check_expansion(self.path, n_claimed_bytes)

    @cached_property
    def _header(self) -> _NpyHeader:
        with self._opened() as file:
            return _read_header(file)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _explained(self.path), ExitStack() as stack:
            if self.member is None:
                yield stack.enter_context(self.path.open("rb"))
            else:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                yield stack.enter_context(archive.open(self.member))


@dataclass(frozen=True)
class _LoadedArray:
    """An array that is already in memory. It has the same methods as `_StoredArray`."""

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


_Array = _StoredArray | _LoadedArray


def holds_arrays(path: Path) -> bool:
    """Tell whether a file's name is that of arrays or tensors, and not of a table."""
    return path.suffix.lower() in (".npy", ".npz", *tensors.SUFFIXES)


def open_arrays(path: Path, options: ScoreOptions, has_label_file: bool) -> ScoreFile:
    """Open a file of arrays as a score file, and give each array its role."""
    names, arrays = _list_arrays(path)
    if names.header == [""]:
        if options.group_column is not None:
            raise ValueError(
                f"{path} is a single array, so it has nothing for --group-column. Save the scores and the groups "
                "together with numpy.savez."
            )
        return _score_file(arrays[0], {}, ColumnUse(scores=[""]))
    options = without_label_files_column(names, options, has_label_file)
    named = named_score_columns(names, options)
    found = {f"{role}s": find_role(names, role, options, named) for role in ("label", "id", "group")}
    found["class_names"] = next(iter(names.find(["class_names"]) or names.find(["classes"])), None)
    roles = {role: index for role, index in found.items() if index is not None}

    unused = [index for index in range(len(arrays)) if index not in roles.values()]
    predictions = [index for index in unused if _holds_predictions(names.normalised_header[index], arrays[index])]
    free = [index for index in unused if index not in predictions]
    candidates = named or usual_scores(names, options, free)
    if not candidates:
        candidates = [index for index in free if arrays[index].dtype.kind == "f"]
    if len(candidates) != 1:
        raise ValueError(
            f"It is not clear which array of {path} holds the {'logits' if options.logits else 'probabilities'}: it "
            f"has {listing(names.header)}. Name one with --score-columns."
        )
    [scores] = candidates
    for index in predictions:
        if index != scores and arrays[index].shape == arrays[scores].shape[:1]:
            roles.setdefault("predictions", index)

    role_names = {role: names.header[index] for role, index in roles.items()}
    use = ColumnUse(
        scores=[names.header[scores]],
        labels=[role_names["labels"]] if "labels" in roles else [],
        ids=role_names.get("ids"),
        groups=role_names.get("groups"),
        class_names=role_names.get("class_names"),
        predictions=role_names.get("predictions"),
        left_out=names.names(index for index in unused if index not in (scores, roles.get("predictions"))),
    )
    file = _score_file(arrays[scores], {role: arrays[index] for role, index in roles.items()}, use)
    left_out = {name: array for name, array in zip(names.header, arrays, strict=True) if name in use.left_out}
    return replace(file, sample_left_out=partial(_sample_left_out, left_out, file.n_rows))


def read_label_array(path: Path, options: ScoreOptions) -> np.ndarray:
    """Return the labels in a file of arrays: its only array, or the one that is named as the labels."""
    names, arrays = _list_arrays(path)
    index = 0 if len(arrays) == 1 else find_role(names, "label", options)
    if index is None:
        raise ValueError(
            f"{path} has no labels by a usual name: it has {listing(names.header)}. Name them with --label-column."
        )
    return arrays[index].whole()


def _list_arrays(path: Path) -> tuple[NamedColumns, list[_Array]]:
    """Return the names of a file's arrays, and the arrays. The name is empty if the file is a single array."""
    arrays: dict[str, _Array]
    if path.suffix.lower() == ".npy":
        arrays = {"": _StoredArray(path)}
    elif path.suffix.lower() == ".npz":
        with _explained(path), zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = {member.removesuffix(".npy"): _StoredArray(path, member) for member in members}
    else:
        arrays = {name: _LoadedArray(path, name, values) for name, values in tensors.read_tensors(path).items()}
    return NamedColumns(path, list(arrays)), list(arrays.values())


def _sample_left_out(arrays: dict[str, _Array], n_rows: int) -> dict[str, list[str]]:
    """Return the first values of those arrays that have a whole number or a short text for each row."""
    widest = np.dtype((np.str_, MAX_ID_LENGTH)).itemsize
    samples = {}
    for name, array in arrays.items():
        with suppress(ValueError):  # An array that is left out may be damaged, and that must not stop the run.
            if array.shape == (n_rows,) and array.dtype.kind in "iuUS" and array.dtype.itemsize <= widest:
                samples[name] = decoded(next(array.chunks(N_SAMPLED_ROWS))).astype(str).tolist()
    return samples


def _holds_predictions(normalised_name: str, array: _Array) -> bool:
    """Tell whether an array holds predicted classes. An array of floats with such a name holds scores."""
    return bool(PREDICTION.fullmatch(normalised_name)) and array.dtype.kind in "biuUS" and len(array.shape) == 1


def _score_file(scores: _Array, others: dict[str, _Array], use: ColumnUse) -> ScoreFile:
    """Check the shapes of the arrays. The keys of `others` are the fields of `ColumnUse`."""
    shape = scores.shape
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(f"{scores} has the shape {shape}. Give scores of shape (rows, classes), with some of each.")
    if scores.dtype.kind not in "fiuO":
        raise ValueError(f"{scores} holds {scores.dtype}, not numbers. Give the logits or the probabilities.")
    width = shape[1] if len(shape) == 2 else 1
    if isinstance(scores, _StoredArray):
        scores.check_size()
    if width > _MAX_CLASSES:
        raise ValueError(
            f"{scores} has the shape {shape}, and the limit is {_MAX_CLASSES:,} classes. Transpose it if each of its "
            "rows is a class."
        )
    for role, array in others.items():
        n_values = max(width, 2) if role == "class_names" else shape[0]
        may_be_one_hot = role == "labels"
        if array.shape[:1] != (n_values,) or (math.prod(array.shape) != n_values and not may_be_one_hot):
            raise ValueError(
                f"{array} has the shape {array.shape}, but scores of shape {shape} need {n_values:,} values."
            )
    class_names = None
    if "class_names" in others:
        class_names = [str(name) for name in others["class_names"].whole().ravel().tolist()]
    return ScoreFile(
        scores.path,
        n_rows=shape[0],
        width=width,
        column_names=class_names,
        use=use,
        chunks=partial(_read_chunks, scores, width, others),
        locate=lambda row: f"row {row}",
        names_are_classes=True,
        has_certain_predictions="predictions" in others,
    )


def _read_chunks(scores: _Array, width: int, others: dict[str, _Array], wanted: Collection[str]) -> Iterator[ScoreRows]:
    step = rows_per_chunk(width)
    roles = [role for role in others if role in wanted]
    for values, *parts in zip(scores.chunks(step), *(others[role].chunks(step) for role in roles), strict=True):
        fields = {}
        for role, part in zip(roles, parts, strict=True):
            fields[role] = decoded(part if role == "labels" else part.ravel())
        yield ScoreRows(values.reshape(-1, width).astype(np.float64), **fields)


def _read_header(file: IO[bytes]) -> _NpyHeader:
    if npy.read_magic(file) == (1, 0):
        return _NpyHeader(*npy.read_array_header_1_0(file))
    return _NpyHeader(*npy.read_array_header_2_0(file))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn the errors of reading a damaged array into one that names the file."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is damaged or truncated, or numpy did not write it ({error}). Save it again with numpy.save "
            "or numpy.savez."
        ) from error
