"""Open a table of texts, of pairs of texts, of a prompt's fields, or of images or their paths.

The table may be a file, a DataFrame, or a Dataset of Hugging Face. Only the columns that have a role are read.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from extract.options import TABLE_OPTIONS, Options
from extract.sources.arrays import as_labels
from extract.sources.columns import (
    Roles,
    assign_columns,
    assign_response_columns,
    column_option,
    expected_names,
    field_role,
    is_text_role,
    warn_of_second_text,
)
from extract.sources.images import ImageFileSource, ImageObjectSource
from extract.sources.item_layout import LABEL_KEYS
from extract.sources.label_tables import label_set_source
from extract.sources.responses import generation_limit, response_source, warn_of_parsed_responses
from extract.sources.texts import PromptFieldSource, TextSource
from extract.sources.workers import IndexedSource
from skprobe.common.extras import is_instance
from skprobe.files.tables import Table, read_table
from skprobe.files.tables.summary import without_summary
from skprobe.files.tables.table import MAX_NAME_LENGTH
from skprobe.files.tables.typed import TypedTable, from_dataset, from_frame, names_of
from skprobe.images.decoding import is_image_in_memory
from skprobe.labels.label_sets import is_list
from skprobe.messages import advice, listing, option, warn
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.reading import Parts

if TYPE_CHECKING:
    from datasets import Dataset

_PREPARED_COLUMNS = {"input_ids", "pixel_values"}  # A Dataset that has one of these holds the model's own arguments.
_ROLE_NAMES = {"pair": "second text", "id": "row ids"} | {
    role: f"{role}s" for role in ("image", "label", "group", "response", "reference")
}
_SPLIT_NAME = re.compile(r"(train|test|val|dev)[a-z]*(?![a-z])")  # As in "validation-00000-of-00001.parquet".


def read_table_source(path: Path, model: LoadedModel, options: Options) -> IndexedSource:
    """Return the source for a table in a file. Paths of images start from the file's folder."""
    expected = [*expected_names(options), *_prompt_fields(model)]
    table = read_table(
        path, expected=expected, delimiter=options.delimiter, encoding=options.encoding, sheet=options.sheet
    )
    if not isinstance(table, TypedTable):
        table = without_summary(table)
    return table_source(table, path.parent, model, options)


def read_parquet_folder(folder: Path, parts: list[str], model: LoadedModel, options: Options) -> IndexedSource:
    """Return the source for a table that is stored in several Parquet files. `parts` are their paths from `folder`."""
    nested = sorted(name for name in parts if "/" in name)
    if nested:
        raise ValueError(
            f"{folder} has Parquet files in subfolders, such as {nested[0]!r}. Give one file, or a folder that holds "
            "the parts of one table directly. If the subfolders are named after the values of a column, save the "
            "table as one file, as in pandas.read_parquet(FOLDER).to_parquet(FILE)."
        )
    splits = {match[0] for match in map(_SPLIT_NAME.match, parts) if match}
    if len(splits) > 1:
        raise ValueError(
            f"The Parquet files in {folder} belong to the splits {listing(sorted(splits))}. Give a file or a folder "
            "of one split that the model was not trained on."
        )
    return read_table_source(folder, model, options)


def as_table(data: Any, options: Options) -> TypedTable | None:
    """Return a DataFrame or a Dataset of Hugging Face as a table, if it holds raw inputs.

    The result is None for other data, and for a DataFrame or a Dataset that already holds what the model takes.
    """
    if is_instance(data, "datasets", "DatasetDict"):
        raise TypeError(f"The data has the splits {listing(data)}. Give one that the model was not trained on.")
    is_asked_for = options.prompt is not None or any(getattr(options, name) is not None for name in TABLE_OPTIONS)
    if is_instance(data, "pandas", "DataFrame"):
        is_numeric = all(dtype.kind in "biuf" for dtype in data.dtypes)
        return from_frame(data) if is_asked_for or not is_numeric else None
    if is_instance(data, "datasets", "Dataset") and (is_asked_for or _holds_raw_inputs(data)):
        return from_dataset(data)
    return None


def label_names_of(data: Any) -> list[str] | None:
    """Return the names of a ClassLabel, for a column of a Hugging Face Dataset or for a Dataset's label column."""
    if is_instance(data, "datasets", "Dataset") or is_instance(data, "datasets", "IterableDataset"):
        features = data.features or {}
        feature = next((features[key] for key in LABEL_KEYS if key in features), None)
    else:
        feature = getattr(data, "features", None)
    return names_of(feature)


def table_source(
    table: Table, folder: Path, model: LoadedModel, options: Options, *, is_repeated: bool = False
) -> IndexedSource:
    """Return the source for a table's inputs, with its labels, groups and ids. Paths of images start from `folder`.

    `is_repeated` is as for `open_pair`.
    """
    if model.task == "multilabel" and not options.no_labels:
        return label_set_source(table, model, options, partial(table_source, table, folder, model))
    kind = _input_kind(table, model, options)
    fields = _prompt_fields(model)
    has_responses = model.task == "responses"
    if has_responses:
        roles = assign_response_columns(table, options, fields, generation_limit(options) is not None)
    else:
        roles = assign_columns(table, kind, options, fields)
    stored_images = _stored_images(table, roles)
    read_as_text = dict(roles)
    if stored_images is not None:
        del read_as_text["image"]
    cells = read_cells(table, read_as_text)

    source: IndexedSource
    prompts = {field: cells[field_role(field)] for field in fields}
    if "response" in roles:
        warn_of_parsed_responses(table, roles["response"])
    if has_responses:
        source = response_source(prompts, cells.get("response"), cells.get("reference"), model, options)
    elif fields:
        source = PromptFieldSource(prompts, model, options)
    elif kind == "text":
        source = TextSource(cells["text"], cells.get("pair"), model, options)
    elif stored_images is not None:
        source = ImageObjectSource(stored_images, model, options)
    else:
        source = ImageFileSource(folder, [portable_path(folder, name) for name in cells["image"]], model, options)

    source.labels_from_files = True
    used = {_ROLE_NAMES.get(role, role): Parts("column", [table.header[index]]) for role, index in roles.items()}
    source.used = {**source.used, **used}
    left_out = [index for index in range(len(table.header)) if index not in roles.values()]
    if left_out:
        source.left_out = Parts("column", table.names(left_out))
    is_text_a_guess = kind == "text" and not fields and options.text_column is None and "pair" not in roles
    if left_out and is_text_a_guess and not is_repeated:
        warn_of_second_text(table, roles, left_out, cells.get("label"))
    if "label" in roles:
        source.labels = np.array(cells["label"])
        if isinstance(table, TypedTable):
            _keep_integer_labels(source, table, roles["label"])
    if "group" in roles:
        source.groups = np.array(cells["group"])
    if "id" in roles:
        source.row_ids = np.array(cells["id"])
    return source


def _prompt_fields(model: LoadedModel) -> list[str]:
    if isinstance(model.preprocessor, PromptPreprocessor):
        return model.preprocessor.template.fields
    return []


def _holds_raw_inputs(dataset: "Dataset") -> bool:
    """Tell whether a Dataset gives texts or PIL images. A transform or a tensor format is the user's preprocessing."""
    if dataset.format["type"] == "custom" or _PREPARED_COLUMNS & set(dataset.column_names):
        return False
    features = [dataset.features[name] for name in dataset.format["columns"]]
    has_texts = any(getattr(feature, "dtype", None) in ("string", "large_string") for feature in features)
    has_images = any(is_instance(feature, "datasets", "Image") for feature in features)
    return has_texts or (has_images and dataset.format["type"] is None)


def _input_kind(table: Table, model: LoadedModel, options: Options) -> str:
    """Return "image" or "text", as the options say, or else as the model's preprocessor takes."""
    if options.image_column is not None:
        return "image"
    if options.text_column is not None or options.pair_column is not None:
        return "text"
    if model.preprocessor is None:
        remedy = advice(shell="return its tokenizer beside it from a FILE.py:FACTORY", python="pass tokenizer=")
        raise ValueError(
            f"{table.path} is read as a table of texts or image paths, but the model has no tokenizer or image "
            f"preprocessing of its own. If the model takes texts, {remedy}. If it takes features or sound, give them "
            "as an array, an .npz file or a Dataset, as docs/recipes.md shows."
        )
    return "text" if isinstance(model.preprocessor, TextPreprocessor) else "image"


def _stored_images(table: Table, roles: Roles) -> Sequence[Any] | None:
    """Return the image column if it holds the images themselves, and None if it holds paths or there is none."""
    if "image" not in roles or not isinstance(table, TypedTable):
        return None
    values = table.values(roles["image"])
    return values if any(map(is_image_in_memory, values)) else None


def read_cells(table: Table, roles: Roles) -> dict[str, list[str]]:
    """Read and check the column of each role, as text."""
    lines, columns = table.columns(roles.values())
    if not lines:
        raise ValueError(f"{table.path} is empty: it has a header but no rows. Check the path.")
    for role, index in roles.items():
        _check_empty_cells(table, role, table.header[index], lines, columns[index])
        if not is_text_role(role):
            _check_cell_length(table, role, table.header[index], lines, columns[index])
    return {role: columns[index] for role, index in roles.items()}


def _check_empty_cells(table: Table, role: str, name: str, lines: list[int], cells: list[str]) -> None:
    """Refuse an empty label, path, group or reference, and a column with no text at all. Warn of other empty cells."""
    empty_lines = [line for line, cell in zip(lines, cells, strict=True) if not cell]
    if not empty_lines:
        return
    problem = f"{table.path}: the {role} column {name!r} is empty on {table.list_lines(empty_lines)}."
    if role == "label":
        raise ValueError(f"{problem} Fill or remove those rows, or pass {option('no_labels', True)}.")
    if role == "response" and len(empty_lines) < len(cells):  # A model may well say nothing now and then.
        return
    lacks_input = is_text_role(role) and role != "response" and len(empty_lines) == len(cells)
    if role in ("image", "group", "reference") or lacks_input:
        chooser = "in the prompt" if role.startswith("{") else f"with {column_option(role)}"
        raise ValueError(f"{problem} Fill or remove those rows, or choose another column {chooser}.")
    warn(f"{problem} Those rows are kept.")


def _check_cell_length(table: Table, role: str, name: str, lines: list[int], cells: list[str]) -> None:
    """Refuse a very long label, id, group or path, since every row's would be stored at that width."""
    longest = max(range(len(cells)), key=lambda row: len(cells[row]))
    if len(cells[longest]) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{table.locate(lines[longest])}: the {role} is over the limit of {MAX_NAME_LENGTH:,} "
            f"characters. If {name!r} is the wrong column, name the right one with {column_option(role)}."
        )


def _keep_integer_labels(source: IndexedSource, table: TypedTable, index: int) -> None:
    """Give the source its labels in their stored type, with any names they have, if they are integers or lists."""
    values = as_labels(table.values(index))
    if values is not None and (values.dtype.kind in "biu" or any(map(is_list, values))):
        source.labels = values
        source.label_names = table.label_names.get(index)
        source.may_ignore_label_names = True


def portable_path(folder: Path, name: str) -> str:
    """Turn the backslashes of a path that was written on Windows into slashes, unless the file exists as written."""
    if "\\" in name and not (folder / name).exists():
        return name.replace("\\", "/")
    return name
