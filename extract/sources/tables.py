"""A table of texts, pairs of texts or image paths."""

from pathlib import Path

import numpy as np

from extract.options import Options
from extract.sources.base import Source
from extract.sources.columns import assign_columns, expected_names
from extract.sources.images import ImageSource
from extract.sources.texts import TextSource
from skprobe.files.tables import read_table
from skprobe.messages import listing, warn
from skprobe.network.loading import LoadedModel

_MAX_NAME_LENGTH = 4096  # Every row's label, id, group or path is stored at the width of the longest.


def read_table_source(path: Path, model: LoadedModel, options: Options) -> Source:
    kind = _kind(path, model, options)
    table = read_table(path, expected=expected_names(options), delimiter=options.delimiter, encoding=options.encoding)
    roles = assign_columns(table, kind, options)
    lines, columns = table.columns(roles.values())
    if not lines:
        raise ValueError(f"{path} is empty: it has a header but no rows. Check the path.")
    cells = {role: columns[place] for role, place in roles.items()}
    for role, place in roles.items():
        _check_cells(path, role, table.header[place], lines, cells[role])
    source: Source
    if kind == "text":
        source = TextSource(cells["text"], cells.get("pair"), model, options)
    else:
        source = ImageSource(path.parent, [_portable(path.parent, name) for name in cells["image"]], model, options)
    source.from_files = True
    source.labels = np.array(cells["label"]) if "label" in cells else None
    source.groups = np.array(cells["group"]) if "group" in cells else None
    if "id" in cells:
        source.row_ids = np.array(cells["id"])
    return source


def _kind(path: Path, model: LoadedModel, options: Options) -> str:
    if options.image_column is not None:
        return "image"
    if options.text_column is not None or options.pair_column is not None or model.tokenize is not None:
        return "text"
    if model.prepare_image is None:
        raise ValueError(
            f"{path} is read as a table of texts or image paths, but the model has no tokeniser or image "
            "preprocessing of its own. Give its inputs as an .npz, or as a Dataset from FILE.py:FACTORY."
        )
    return "image"


def _check_cells(path: Path, role: str, name: str, lines: list[int], cells: list[str]) -> None:
    empty = [line for line, cell in zip(lines, cells, strict=True) if not cell]
    is_text = role in ("text", "pair")
    if empty:
        fault = f"{path}: the {role} column {name!r} is empty on line{'s' * (len(empty) > 1)} {listing(empty)}."
        if role == "label":
            raise ValueError(f"{fault} Fill or remove those rows, or pass --no-labels (no_labels=True).")
        if role in ("image", "group") or (is_text and len(empty) == len(cells)):
            raise ValueError(f"{fault} Fill or remove those rows, or choose another column with --{role}-column.")
        warn(f"{fault} Those rows are kept.")
    longest = max(range(len(cells)), key=lambda row: len(cells[row]))
    if not is_text and len(cells[longest]) > _MAX_NAME_LENGTH:
        raise ValueError(
            f"{path}, line {lines[longest]}: the {role} is over the limit of {_MAX_NAME_LENGTH:,} characters. "
            f"Check that {name!r} is the right column (--{role}-column)."
        )


def _portable(folder: Path, name: str) -> str:
    """A path that was written on Windows."""
    return name.replace("\\", "/") if "\\" in name and not (folder / name).exists() else name
