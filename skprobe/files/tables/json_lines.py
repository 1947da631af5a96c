"""JSON Lines: one object a line, or an array of objects, whose keys are the columns. Or one object of columns."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from skprobe.files.tables.json_columns import Columns, columns_in
from skprobe.files.tables.table import MAX_CELL_LENGTH, Row, Table, cell_too_long, folded
from skprobe.files.tables.text_file import FENCE, TextFile

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)  # Numbers as written.
_NEXT_MEMBER = re.compile(r"[^\s,]")
_REMEDY = 'Write one object a line, as in {"text": "good", "label": 1}.'


def read_json_lines(file: TextFile) -> Table:
    top = list(islice(_records(file), 2))
    if len(top) == 1:
        line, record = top[0]
        if columns := columns_in(record):
            return _of_columns(file, line, columns)
    names: dict[str, str] = {}
    for _, record in _records(file):
        for key in record:
            names.setdefault(folded(key), key.strip())
    if not names:
        raise ValueError(f"{file.path} is empty. Check the path.")

    def rows() -> Iterator[Row]:
        for line, record in _records(file):
            cells = {folded(key): _as_text(value) for key, value in record.items()}
            if len(cells) < len(record):
                raise ValueError(f"{file.path}, line {line}: two keys differ only in case or spaces. Rename one.")
            if max(map(len, cells.values())) > MAX_CELL_LENGTH:
                raise cell_too_long(file.path, line)
            yield line, [cells.get(name, "") for name in names]

    return Table(file.path, list(names.values()), rows)


def _of_columns(file: TextFile, line: int, columns: Columns) -> Table:
    def rows() -> Iterator[Row]:
        for row, values in enumerate(zip(*(values for _, values in columns), strict=True)):
            cells = list(map(_as_text, values))
            if max(map(len, cells)) > MAX_CELL_LENGTH:
                raise cell_too_long(file.path, line)
            yield row, cells

    return Table(file.path, [name.strip() for name, _ in columns], rows, unit="row")


def _records(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, record in _values(file):
        if not isinstance(record, dict):
            raise ValueError(f"{file.path}, line {line}: it is not a JSON object. {_REMEDY}")
        if record:
            yield line, record


def _values(file: TextFile) -> Iterator[tuple[int, Any]]:
    lines = file.lines()
    for line, text in enumerate(lines, 1):
        text = text.strip()
        if text.startswith("["):  # The rest of the file is one array.
            yield from _members(file, "\n".join([text, "".join(lines)]), line)
        elif text and not FENCE.fullmatch(text):
            if text == "{":  # The rest of the file is one indented object.
                text += "".join(lines).rstrip()
            value, end = _decode(file, text, 0, line)
            if text[end:].strip(" ,"):
                raise ValueError(f"{file.path}, line {line}: more follows its first JSON value. {_REMEDY}")
            yield line, value


def _members(file: TextFile, text: str, line: int) -> Iterator[tuple[int, Any]]:
    start = 0
    end = 1
    while (found := _NEXT_MEMBER.search(text, end)) and found[0] != "]":
        line += text.count("\n", start, found.start())
        start = found.start()
        value, end = _decode(file, text, start, line)
        yield line, value
    if found is None or text[found.end() :].strip():
        raise ValueError(f"{file.path}, line {line}: the JSON array is cut short, or more follows it. {_REMEDY}")


def _decode(file: TextFile, text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise ValueError(f"{file.path}, line {line}: it is not JSON ({cause}). {_REMEDY}") from None


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
