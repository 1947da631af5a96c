"""The inputs of a scikit-learn model, in any form that its `predict_proba` takes. They all go through its steps."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from scipy import sparse
from torch.utils import data as torch_data

from extract.options import Options, refuse_table_options
from extract.sources.base import Batch
from extract.sources.columns import Roles, column_option
from extract.sources.workers import IndexedSource
from skprobe.common.arrays import raw_bytes
from skprobe.common.extras import is_instance
from skprobe.files.roles import INPUT_ROLES, find_named, find_usual
from skprobe.files.tables.typed import from_frame
from skprobe.labels.label_sets import is_list
from skprobe.messages import listing
from skprobe.network.inputs import Inputs
from skprobe.preprocessing.features import FeaturePreprocessor, Features, RowOf, as_arguments, count_rows
from skprobe.reading import Parts

_MAX_RAW_INPUTS = 1000
_OTHER_ROLES = ("label", "group", "id")
_ROLE_NAMES = {"text": "text", "label": "labels", "group": "groups", "id": "row ids"}  # As a run prints them.


class FeatureSource(IndexedSource):
    """Rows that go through the steps all at once, as in `predict_proba`. Sparse ones become dense batch by batch."""

    def __init__(self, inputs: Any, preprocessor: FeaturePreprocessor) -> None:
        self._inputs = inputs
        self._preprocessor = preprocessor
        self.n_rows = count_rows(inputs)
        self.preprocessing = preprocessor.record

    @property
    def has_identity(self) -> bool:
        return True

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        """A hash of the features of all rows."""
        return xxhash.xxh3_128_hexdigest(b"".join(map(self.row_key, range(self.n_rows))))

    def row_key(self, row: int) -> bytes:
        """Return a hash of one row's features."""
        features = self._features
        digest = xxhash.xxh3_128()
        if isinstance(features, np.ndarray):
            digest.update(raw_bytes(features[row]))
        else:
            entries = slice(features.indptr[row], features.indptr[row + 1])
            digest.update(raw_bytes(features.indices[entries].astype(np.int64)))
            digest.update(raw_bytes(features.data[entries]))
        return digest.digest()

    def raw_inputs(self) -> list[RowOf]:
        return [RowOf(self._inputs, row) for row in range(min(self.n_rows, _MAX_RAW_INPUTS))]

    @cached_property
    def _features(self) -> Features:
        return self._preprocessor.features(self._inputs)

    def _read(self, rows: Sequence[int]) -> Batch:
        # A row that is read alone also goes through the steps alone, which shows any step that depends on its batch.
        if len(rows) == 1 and self.n_rows > 1:
            return Batch(Inputs(*self._preprocessor.prepare([RowOf(self._inputs, rows[0])])))
        return Batch(Inputs(*as_arguments(self._features[np.asarray(rows)])))


def feature_source(data: Any, preprocessor: FeaturePreprocessor, options: Options) -> FeatureSource:
    """Return the source for a scikit-learn model's inputs. A DataFrame may also hold labels, groups and ids."""
    if is_instance(data, "pandas", "DataFrame"):
        return _frame_source(data, preprocessor, options)
    has_rows = sparse.issparse(data) or hasattr(data, "__len__")
    is_other_data = isinstance(data, str | os.PathLike | Mapping | torch_data.Dataset | torch_data.DataLoader)
    if not has_rows or (is_other_data and not sparse.issparse(data)) or is_instance(data, "datasets", "Dataset"):
        given = f"the path {data}" if isinstance(data, str | os.PathLike) else f"a {type(data).__name__}"
        raise TypeError(
            f"A scikit-learn model takes what its predict_proba does, and the data is {given}. Load it as for "
            "training, into an array, a DataFrame or a list of texts, as docs/recipes.md shows. For a command, return "
            "(inputs, labels) from a FILE.py:FACTORY."
        )
    refuse_table_options(options)
    if isinstance(data, torch.Tensor):
        data = data.numpy(force=True)
    return FeatureSource(data, preprocessor)


def _frame_source(frame: Any, preprocessor: FeaturePreprocessor, options: Options) -> FeatureSource:
    roles = _roles(frame, preprocessor, options)
    used = {_ROLE_NAMES[role]: Parts("column", [str(frame.columns[index])]) for role, index in roles.items()}
    if "text" in roles:
        source = FeatureSource(frame.iloc[:, roles["text"]], preprocessor)
    else:
        if preprocessor.columns is None:
            inputs = frame.iloc[:, [index for index in range(frame.shape[1]) if index not in roles.values()]]
        else:
            inputs = preprocessor.own_columns(frame)
        names = [str(name) for name in inputs.columns]
        used = {"inputs": Parts("column", names), **used}
        source = FeatureSource(inputs, preprocessor)
        # A model without names cannot tell if later rows have these columns in another order.
        if preprocessor.columns is None and all(isinstance(name, str) for name in inputs.columns):
            source.input_header = names

    source.used = used
    read = {name for parts in used.values() for name in parts.names}
    left_out = [str(name) for name in frame.columns if str(name) not in read]
    source.left_out = Parts("column", left_out) if left_out else None
    values = {role: _values(frame.iloc[:, roles[role]], role) for role in _OTHER_ROLES if role in roles}
    source.labels = None if options.no_labels else values.get("label")
    source.groups = values.get("group")
    source.row_ids = values.get("id")
    return source


def _roles(frame: Any, preprocessor: FeaturePreprocessor, options: Options) -> Roles:
    """Return the column of each role but the features. A feature of the model never gets a role by its usual name."""
    table = from_frame(frame)
    roles: Roles = {}
    for role in ("text", *_OTHER_ROLES):
        name = getattr(options, f"{role}_column")
        if name is not None:
            roles[role] = find_named(table, name, column_option(role))

    features = [index for index, name in enumerate(table.header) if name in (preprocessor.columns or ())]
    if preprocessor.columns is None and len(table.header) == preprocessor.n_columns:
        features = list(range(len(table.header)))
    wanted: tuple[str, ...] = _OTHER_ROLES
    if preprocessor.takes_texts:
        wanted = ("text", *_OTHER_ROLES)
    elif preprocessor.n_columns is None:  # A step of the user's own does not say which columns it reads.
        wanted = () if options.no_labels else ("label",)
    for role in wanted:
        if role not in roles:
            index = find_usual(table, role, INPUT_ROLES[role], [*features, *roles.values()], column_option(role))
            if index is not None:
                roles[role] = index

    if preprocessor.takes_texts and "text" not in roles:
        unused = [index for index in range(len(table.header)) if index not in roles.values()]
        if len(unused) != 1:
            raise ValueError(
                f"The model takes one text a row, and the DataFrame has the columns {listing(table.header, 20)}. "
                f"Name the texts with {column_option('text')}."
            )
        roles["text"] = unused[0]
    return roles


def _values(column: Any, role: str) -> np.ndarray:
    """Return a DataFrame's labels, groups or ids, and refuse any that are missing."""
    if role == "label" and any(map(is_list, column)):
        return column.to_numpy(object)
    if column.isna().any():
        rows = listing(np.flatnonzero(column.isna()))
        raise ValueError(f"The {role} column {column.name!r} is empty in the rows {rows}. Fill or remove those rows.")
    return np.array(column.tolist())
