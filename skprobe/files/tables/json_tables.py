"""Read a table from JSON: one object a line, one array of objects, or one object that holds whole columns."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from skprobe.files.tables.chunks import RowChunk
from skprobe.files.tables.survey import Survey, Surveyor
from skprobe.files.tables.table import MAX_CELL_LENGTH, Table, cell_too_long
from skprobe.files.tables.text_file import CODE_FENCE, TextFile
from skprobe.labels.matching import normalised

_Object = dict[str, object]
_Record = tuple[int, dict[int, str]]  # A row's line, and the cell of each column that the row has a key for.
_Columns = list[tuple[str, list[object]]]  # The name and the values of each column.


class _Number(str):
    """A number as it is written, so that the label 1.50 does not change."""

    __slots__ = ()


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_Number, strict=False)
_NEXT_MEMBER = re.compile(r"[^\s,]")
_FIX = 'Write one object a line, as in {"text": "good", "label": 1}.'
_CHUNK_ROWS = 2**12
_CHUNK_CHARACTERS = 2**20


class _RecordChunk(RowChunk):
    """Rows that each hold only their own keys, so that a file with many different keys stays small in memory."""

    def __init__(self, records: list[_Record]) -> None:
        self.lines = [line for line, _ in records]
        self._records = records

    def texts(self, column: int) -> list[str]:
        return [cells.get(column, "") for _, cells in self._records]

    def take(self, indices: Sequence[int]) -> "_RecordChunk":
        return _RecordChunk([self._records[index] for index in indices])

    def filled_cells(self, columns: Iterable[int]) -> Iterator[tuple[int, Sequence[int], list[str]]]:
        wanted = set(columns)
        lines = defaultdict(list)
        texts = defaultdict(list)
        for line, cells in self._records:
            for column in wanted.intersection(cells):
                lines[column].append(line)
                texts[column].append(cells[column])
        for column in texts:
            yield column, lines[column], texts[column]


class _JsonTable(Table):
    """A table whose rows come from a function that reads them again."""

    def __init__(
        self, path: Path, header: list[str], records: Callable[[], Iterator[_Record]], survey: Survey | None = None
    ) -> None:
        super().__init__(path, header, survey)
        self._records = records

    def _read_chunks(self, columns: Sequence[int]) -> Iterator[RowChunk]:
        return _in_chunks(self._records())


class _Keys:
    """Gives each key a column, in the order in which they occur. Keys that differ only in spelling share a column."""

    def __init__(self) -> None:
        self.header: list[str] = []
        self._by_key: dict[str, int] = {}
        self._by_normalised_key: dict[str, int] = {}

    def column(self, key: str) -> int:
        if key not in self._by_key:
            column = self._by_normalised_key.setdefault(normalised(key), len(self.header))
            if column == len(self.header):
                self.header.append(key.strip())
            self._by_key[key] = column
        return self._by_key[key]


def read_json(file: TextFile, numeric: bool) -> Table:
    """Check a JSON or JSON Lines file, and return its table."""
    top = list(islice(_objects(file), 2))
    if len(top) == 1:
        columns = _whole_columns(top[0][1])
        if columns:
            return _table_of_columns(file.path, columns)
    keys = _Keys()

    def records() -> Iterator[_Record]:
        for line, members in _objects(file):
            cells = {keys.column(key): _as_text(value) for key, value in members.items()}
            if len(cells) < len(members):
                raise ValueError(f"{file.path}, line {line}: two keys differ only in case or spaces. Rename one.")
            if max(map(len, cells.values())) > MAX_CELL_LENGTH:
                raise cell_too_long(file.path, line)
            yield line, cells

    surveyor = Surveyor(with_profiles=numeric)
    for chunk in _in_chunks(records()):
        surveyor.add(chunk, range(len(keys.header)))
    if not keys.header:
        raise ValueError(f"{file.path} is empty. Check the path.")
    return _JsonTable(file.path, keys.header, records, surveyor.finish(range(len(keys.header))))


def _in_chunks(records: Iterator[_Record]) -> Iterator[RowChunk]:
    batch = []
    n_characters = 0
    for record in records:
        batch.append(record)
        n_characters += sum(map(len, record[1].values()))
        if len(batch) == _CHUNK_ROWS or n_characters >= _CHUNK_CHARACTERS:
            yield _RecordChunk(batch)
            batch = []
            n_characters = 0
    if batch:
        yield _RecordChunk(batch)


def _table_of_columns(path: Path, columns: _Columns) -> Table:
    def records() -> Iterator[_Record]:
        for row, values in enumerate(zip(*(values for _, values in columns), strict=True)):
            cells = list(map(_as_text, values))
            if max(map(len, cells)) > MAX_CELL_LENGTH:
                raise cell_too_long(path, row, "row")
            yield row, dict(enumerate(cells))

    table = _JsonTable(path, [name.strip() for name, _ in columns], records)
    table.unit = "row"
    return table


def _whole_columns(members: _Object) -> _Columns | None:
    """Return the columns in an object that holds a whole table, or None if the object may be a single row."""
    if members.keys() - {"index"} == {"columns", "data"}:
        return _split_columns(members["columns"], members["data"])
    return _indexed_columns(members) or _listed_columns(members)


def _split_columns(names: object, rows: object) -> _Columns | None:
    """Read what pandas writes with orient="split": a list of names, and a list of rows."""
    if not isinstance(names, list) or not isinstance(rows, list):
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    return [(str(name), [row[column] for row in rows]) for column, name in enumerate(names)]


def _indexed_columns(members: _Object) -> _Columns | None:
    """Read what pandas writes by default: for each column, an object from row numbers to values."""
    columns = {name: value for name, value in members.items() if isinstance(value, dict) and value}
    if len(columns) < max(len(members), 2):
        return None
    if all(map(str.isdigit, columns)):  # The outer keys may then be the rows.
        return None
    row_numbers = next(iter(columns.values())).keys()
    if not all(map(str.isdigit, row_numbers)) or any(values.keys() != row_numbers for values in columns.values()):
        return None
    return [(name, [values[number] for number in row_numbers]) for name, values in columns.items()]


def _listed_columns(members: _Object) -> _Columns | None:
    """Read a list for each column. One of them must hold lists, since flat lists may be the scores of a single row."""
    columns = {name: value for name, value in members.items() if isinstance(value, list) and value}
    if len(columns) < len(members) or len(set(map(len, columns.values()))) > 1:
        return None
    if not any(isinstance(values[0], list) for values in columns.values()):
        return None
    return list(columns.items())


def _objects(file: TextFile) -> Iterator[tuple[int, _Object]]:
    """Yield each object that is not empty, with its line."""
    for line, value in _values(file):
        if not isinstance(value, dict):
            raise ValueError(f"{file.path}, line {line}: it is not a JSON object. {_FIX}")
        if value:
            yield line, value


def _values(file: TextFile) -> Iterator[tuple[int, object]]:
    lines = file.iterate_lines()
    for line, text in enumerate(lines, 1):
        text = text.strip()
        if not text or CODE_FENCE.fullmatch(text):
            continue
        if text.startswith("["):  # The rest of the file is one array.
            yield from _array_members(file.path, "\n".join([text, *lines]), line)
            return
        if text == "{":  # The rest of the file is one indented object.
            text = "\n".join([text, *lines]).rstrip()
        value, end = _decode(file.path, text, 0, line)
        if text[end:].strip(" ,"):
            raise ValueError(f"{file.path}, line {line}: more follows its first JSON value. {_FIX}")
        yield line, value


def _array_members(path: Path, text: str, line: int) -> Iterator[tuple[int, object]]:
    """Yield the members of an array that starts on `line`, each with its own line."""
    start = 0
    found = _NEXT_MEMBER.search(text, 1)
    while found is not None and found[0] != "]":
        line += text.count("\n", start, found.start())
        start = found.start()
        value, end = _decode(path, text, start, line)
        yield line, value
        found = _NEXT_MEMBER.search(text, end)
    if found is None or text[found.end() :].strip():
        raise ValueError(f"{path}, line {line}: the JSON array is cut short, or more follows it. {_FIX}")


def _decode(path: Path, text: str, start: int, line: int) -> tuple[object, int]:
    """Return the JSON value at `start`, and the position at which it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise ValueError(f"{path}, line {line}: it is not JSON ({cause}). {_FIX}") from None


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return str(value).replace("\r\n", "\n").strip()
    if value is None:
        return ""
    return _as_json(value)


def _as_json(value: object) -> str:
    """Return a value as JSON. `json.dumps` would put its numbers in quotes, and a model may read the result."""
    if isinstance(value, _Number):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        members = [f"{_as_json(key)}: {_as_json(member)}" for key, member in value.items()]
        return f"{{{', '.join(members)}}}"
    return json.dumps(value, ensure_ascii=False)
