"""Numbers as programs, spreadsheets and people write them."""

import re
import unicodedata

_LONGEST = 400  # Characters. Longer cells are texts or lists, which are slow to normalise.
_SIGNS = str.maketrans({"−": "-", "–": "-", ",": "."})


def parse_number(cell: str) -> float | None:
    """The value of a cell with a decimal point or a decimal comma. None if it holds no number."""
    try:
        value = float(cell)
    except ValueError:
        if len(cell) > _LONGEST:
            return None
        text = unicodedata.normalize("NFKC", cell).translate(_SIGNS).removeprefix("'").strip()
        text = re.sub(r"^\(([\d.]+%?)\)$|^([\d.]+)-$", r"-\1\2", text)  # How accountants write a negative.
        try:
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            return None
    return None if value != value else value


def whole_number(text: str) -> int | None:
    """A label that is a whole number, also as a spreadsheet or numpy.savetxt writes one."""
    value = parse_number(text)
    if value is None or not value.is_integer() or re.search(r"[%_]|^[1-9]\d*,\d{3}$", text):
        return None
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,18}", text) else int(value)  # A float keeps only 15 digits.
