"""JSON Lines: one object a line, whose keys are the columns."""

import json
from collections.abc import Iterator
from typing import Any

from skprobe.tables.table import MAX_CELL_LENGTH, Row, Table, cell_too_long, folded
from skprobe.tables.text_file import TextFile


def read_json_lines(file: TextFile) -> Table:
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


def _records(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    remedy = 'Write one object a line, as in {"text": "good", "label": 1}.'
    for line, text in enumerate(file.lines(), 1):
        text = text.strip().removesuffix(",")
        if text in ("", "[", "]"):  # An array with one object a line is as good.
            continue
        try:
            record = json.loads(text, parse_int=str, parse_float=str, parse_constant=str, strict=False)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise ValueError(f"{file.path}, line {line}: it is not JSON ({cause}). {remedy}") from None
        if not isinstance(record, dict):
            raise ValueError(f"{file.path}, line {line}: it is not a JSON object. {remedy}")
        if record:
            yield line, record


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
