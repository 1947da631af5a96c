"""Hold labels that have a named column each, and match those names to the logit columns."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from skprobe.common.arrays import as_numpy
from skprobe.labels.headers import header_of, without_label_affix, without_shared_words
from skprobe.labels.matching import ClassIndex, label_text
from skprobe.labels.order import Label
from skprobe.messages import listing


def as_records(header: Sequence[str], columns: Iterable[Iterable[object]]) -> np.ndarray:
    """Return named columns as an array with a record for each row, which keeps the names when rows are selected."""
    repeated = [name for name, count in Counter(header).items() if count > 1]
    if repeated:
        raise ValueError(f"The labels have several columns called {listing(repeated)}. Keep one of each.")
    arrays = [column if isinstance(column, np.ndarray) else np.fromiter(column, object) for column in columns]
    if len({len(array) for array in arrays}) != 1:
        raise ValueError("The labels must have a column for each label, and all of those must have the same length.")
    records = np.empty(len(arrays[0]), [(name, array.dtype) for name, array in zip(header, arrays, strict=True)])
    for name, array in zip(records.dtype.names or (), arrays, strict=True):
        records[name] = array
    return records


def header_and_values(labels: object) -> tuple[list[str], np.ndarray] | None:
    """Return the header and the values of a DataFrame, a Series, records or a dict of columns. Else return None."""
    if isinstance(labels, Mapping):
        labels = as_records([label_text(name) for name in labels], labels.values())
    if isinstance(labels, np.ndarray) and labels.dtype.names:
        return list(labels.dtype.names), np.column_stack([labels[name] for name in labels.dtype.names])
    header = header_of(labels)
    if header is None:
        return None
    values = as_numpy(labels)
    return header, values.reshape(len(values), len(header))


def columns_by_name(
    header: Sequence[str], names: Sequence[Label], aliases: Sequence[Sequence[str]] = ()
) -> dict[int, int]:
    """Return the logit column of each column in `header` that is named after a label, by its index in `header`.

    >>> columns_by_name(["text", "Love", "joy"], ["joy", "love"]), columns_by_name(["is_b", "is_a"], ["a", "b"])
    ({1: 1, 2: 0}, {0: 1, 1: 0})
    """
    index = ClassIndex([label_text(name) for name in names], len(names), aliases)

    def matched(spellings: Sequence[str]) -> dict[int, int]:
        return {position: index.column(name) for position, name in enumerate(spellings) if index.is_name(name)}

    # The header is tried as it is and without affixes. The first of the versions that match most names counts.
    versions = [header, [without_label_affix(name) for name in header]]
    if len(header) > 1:
        versions.append(without_shared_words(header))
    found = max(map(matched, versions), key=len)
    first_positions: dict[int, int] = {}
    for position, column in found.items():
        first = first_positions.setdefault(column, position)
        if first != position:
            raise ValueError(
                f"The columns {header[first]!r} and {header[position]!r} both name the label {names[column]!r}. "
                "Keep one of them."
            )
    return found
