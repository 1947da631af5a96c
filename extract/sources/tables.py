"""A table of texts, pairs of texts or image paths."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from extract.options import Options
from extract.sources.columns import assign_columns, expected_names
from extract.sources.images import ImageSource
from extract.sources.pictures import PictureSource, is_picture
from extract.sources.prompts import prompt_fields, prompt_source
from extract.sources.texts import TextSource
from extract.sources.workers import IndexedSource
from skprobe.files.tables import Table, read_table
from skprobe.files.tables.summary import without_summary
from skprobe.files.tables.table import MAX_NAME_LENGTH
from skprobe.files.tables.typed import TypedTable
from skprobe.messages import listing, warn
from skprobe.network.loading import LoadedModel


def read_table_source(path: Path, model: LoadedModel, options: Options) -> IndexedSource:
    expected = [*expected_names(options), *prompt_fields(model)]
    table = read_table(
        path, expected=expected, delimiter=options.delimiter, encoding=options.encoding, sheet=options.sheet
    )
    if not isinstance(table, TypedTable):
        table = without_summary(table)
    return table_source(table, path.parent, model, options)


def table_source(table: Table, folder: Path, model: LoadedModel, options: Options) -> IndexedSource:
    """Image paths start from `folder`."""
    path = table.path
    kind = _kind(path, model, options)
    roles = assign_columns(table, kind, options, prompt_fields(model))
    pictures = _pictures(table, roles["image"]) if "image" in roles else None
    if pictures is not None:
        del roles["image"]
    lines, columns = table.columns(roles.values())
    if not lines:
        raise ValueError(f"{path} is empty: it has a header but no rows. Check the path.")
    cells = {role: columns[place] for role, place in roles.items()}
    for role, place in roles.items():
        _check_cells(table, role, table.header[place], lines, cells[role])
    source: IndexedSource
    if prompt_fields(model):
        source = prompt_source(cells, model, options)
    elif kind == "text":
        source = TextSource(cells["text"], cells.get("pair"), model, options)
    elif pictures is not None:
        source = PictureSource(pictures, model, options)
    else:
        source = ImageSource(folder, [_portable(folder, name) for name in cells["image"]], model, options)
    source.from_files = True
    source.labels = np.array(cells["label"]) if "label" in cells else None
    if "label" in roles and isinstance(table, TypedTable):
        _keep_typed_labels(source, table, roles["label"])
    source.groups = np.array(cells["group"]) if "group" in cells else None
    if "id" in cells:
        source.row_ids = np.array(cells["id"])
    return source


def _pictures(table: Table, place: int) -> Sequence[Any] | None:
    """The column, if it holds the images themselves."""
    values = table.values(place) if isinstance(table, TypedTable) else ()
    return values if any(map(is_picture, values)) else None


def _keep_typed_labels(source: IndexedSource, table: TypedTable, place: int) -> None:
    values = np.array(table.values(place))
    if values.dtype.kind in "biu" and values.ndim == 1:
        source.labels = values
        source.label_names = table.label_names.get(place)
        source.may_ignore_label_names = True


def _kind(path: Path, model: LoadedModel, options: Options) -> str:
    if options.image_column is not None:
        return "image"
    if options.text_column is not None or options.pair_column is not None or model.tokenize is not None:
        return "text"
    if model.prepare_image is None:
        raise ValueError(
            f"{path} is read as a table of texts or image paths, but the model has no tokeniser or image "
            "preprocessing of its own. Pass tokenizer=, or give its inputs as an .npz, or as a Dataset from "
            "FILE.py:FACTORY."
        )
    return "image"


def _check_cells(table: Table, role: str, name: str, lines: list[int], cells: list[str]) -> None:
    path = table.path
    empty = [line for line, cell in zip(lines, cells, strict=True) if not cell]
    is_text = role in ("text", "pair") or role.startswith("{")  # As a prompt's field does.
    if empty:
        fault = f"{path}: the {role} column {name!r} is empty on {table.unit}{'s' * (len(empty) > 1)} {listing(empty)}."
        if role == "label":
            raise ValueError(f"{fault} Fill or remove those rows, or pass --no-labels (no_labels=True).")
        if role in ("image", "group") or (is_text and len(empty) == len(cells)):
            raise ValueError(f"{fault} Fill or remove those rows, or choose another column with --{role}-column.")
        warn(f"{fault} Those rows are kept.")
    longest = max(range(len(cells)), key=lambda row: len(cells[row]))
    if not is_text and len(cells[longest]) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{path}, {table.unit} {lines[longest]}: the {role} is over the limit of {MAX_NAME_LENGTH:,} characters. "
            f"Check that {name!r} is the right column (--{role}-column)."
        )


def _portable(folder: Path, name: str) -> str:
    """A path that was written on Windows."""
    return name.replace("\\", "/") if "\\" in name and not (folder / name).exists() else name
