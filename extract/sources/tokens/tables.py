"""Read a table with one text a row, whose cells hold lists of words and of tags."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from extract.options import Options
from extract.sources.columns import column_option
from extract.sources.groups import checked_groups
from extract.sources.tokens.words import TaggedTexts
from skprobe.files.roles import INPUT_ROLES, Tiers, find_named, find_usual
from skprobe.files.tables import Table
from skprobe.files.tables.typed import TypedTable
from skprobe.messages import listing, option, warn
from skprobe.reading import Parts

WORD_COLUMNS: Tiers = [("tokens", "words"), ("token", "word", "form"), *INPUT_ROLES["text"]]
TAG_COLUMNS: Tiers = [
    ("ner_tags", "ner", "ner_tag", "ner_labels", "tags", "tag", "labels", "label"),
    ("pos_tags", "upos", "pos"),
]

_USUAL_NAMES = {"text": WORD_COLUMNS, "label": TAG_COLUMNS, "group": INPUT_ROLES["group"], "id": INPUT_ROLES["id"]}
_ROLE_NAMES = {"text": "words", "label": "labels", "group": "groups", "id": "row ids"}
# In a CSV file, pandas writes a list as Python does, and an array as numpy does, which is without commas.
_MEMBER = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d++""")
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_MEMBER.pattern})[,\s]*)*\]")


class _RecordTable(TypedTable):
    def __init__(self, records: Sequence[Mapping[str, object]]) -> None:
        super().__init__(Path("The data"), list(records[0]))
        self._records = records

    def values(self, column: int) -> list[object]:
        return [record.get(self.header[column]) for record in self._records]


def from_records(records: Sequence[Mapping[str, object]]) -> Table:
    """Return a list of dicts as a table, with the keys of the first as its columns."""
    return _RecordTable(records)


def read_tagged_table(table: Table, options: Options) -> TaggedTexts:
    """Return the texts of a table, with their tags, groups and ids."""
    roles = _assign_columns(table, options)
    lines, cells = table.columns(roles.values())
    if not lines:
        raise ValueError(f"{table.path} is empty: it has a header but no rows. Check the path.")

    def values(role: str) -> Sequence[object]:
        stored = table.values(roles[role]) if isinstance(table, TypedTable) else cells[roles[role]]
        return _with_lists_parsed(stored)

    if "id" in roles and len(set(cells[roles["id"]])) < len(lines):
        name = table.header[roles.pop("id")]
        warn(
            f"{table.path}: the column {name!r} gives several texts one id, so the texts are numbered instead. If it "
            f"names their documents, pass {option('group_column', name)}."
        )
    left_out = [column for column in range(len(table.header)) if column not in roles.values()]
    data = TaggedTexts(
        values("text"),
        values("label") if "label" in roles else None,
        locate=lambda number: f"{table.locate(lines[number])}: the text",
        used={_ROLE_NAMES[role]: Parts("column", table.names([column])) for role, column in roles.items()},
        left_out=Parts("column", table.names(left_out)) if left_out else None,
    )
    if "label" in roles:
        data.tag_names = table.label_names.get(roles["label"])
    if "group" in roles:
        data.groups = checked_groups(cells[roles["group"]], str(table.path))
    if "id" in roles:
        data.row_ids = np.array(cells[roles["id"]])
    return data


def _assign_columns(table: Table, options: Options) -> dict[str, int]:
    """Return the column of each role that the table has: the one that an option names, or one with a usual name."""
    named = {role: getattr(options, f"{role}_column") for role in _USUAL_NAMES}
    roles = {role: find_named(table, name, column_option(role)) for role, name in named.items() if name is not None}
    for role, tiers in _USUAL_NAMES.items():
        if role not in roles and not (role == "label" and options.no_labels):
            column = find_usual(table, role, tiers, roles.values(), column_option(role))
            if column is not None:
                roles[role] = column
    unused = [name for column, name in enumerate(table.header) if column not in roles.values()]
    if "text" not in roles:
        raise ValueError(
            f"{table.path} has no column of words by a usual name, such as 'tokens': its header is "
            f"{listing(table.header, 20)}. Name it with {column_option('text')}."
        )
    if "label" not in roles and unused and not options.no_labels:
        raise ValueError(
            f"{table.path} has no column of tags by a usual name, such as 'ner_tags'; its other columns are "
            f"{listing(unused, 20)}. Name one with {column_option('label')}, or pass {option('no_labels', True)}."
        )
    return roles


def _with_lists_parsed(values: Sequence[object]) -> Sequence[object]:
    """Return a column with its printed lists as lists. Unless most cells are such, they are all texts."""
    lists = [_parsed_list(value) if isinstance(value, str) else None for value in values]
    if lists.count(None) >= len(lists) / 2:
        return values
    return lists


def _parsed_list(cell: str) -> list[object] | None:
    """Return the list that a cell spells as JSON, Python or numpy does, or None if it spells none."""
    if not cell.startswith("["):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    if not _PRINTED_LIST.fullmatch(cell):
        return None
    try:
        return [ast.literal_eval(member) for member in _MEMBER.findall(cell)]
    except SyntaxError:
        return None
