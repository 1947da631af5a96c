"""A whole table in one JSON object: as pandas writes it by default or with orient="split", or as lists by column."""

from typing import Any

Columns = list[tuple[str, list[Any]]]


def columns_in(record: dict[str, Any]) -> Columns | None:
    """Each column's name and values. None if the object may be one row."""
    if record.keys() - {"index"} == {"columns", "data"}:
        return _of_split(record["columns"], record["data"])
    values = list(record.values())
    if _are_by_row_number(values) and not all(map(str.isdigit, record)):  # Else the keys may be the rows.
        return [(name, [by_index[key] for key in values[0]]) for name, by_index in record.items()]
    if not all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values):
        return None
    return list(record.items()) if any(isinstance(value[0], list) for value in values) else None


def _are_by_row_number(values: list[Any]) -> bool:
    if len(values) < 2 or not all(isinstance(value, dict) and value for value in values):
        return False
    return all(value.keys() == values[0].keys() for value in values) and all(map(str.isdigit, values[0]))


def _of_split(names: Any, rows: Any) -> Columns | None:
    if not isinstance(names, list) or not isinstance(rows, list):
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    return [(str(name), [row[place] for row in rows]) for place, name in enumerate(names)]
