"""Parse one number, as programs, spreadsheets and people write it."""

import math
import re
import unicodedata

# A text of more characters than this is a sentence or a list, and would be slow to normalise.
_LONGEST = 400
_PLAIN_SIGNS = str.maketrans({"−": "-", "–": "-", ",": "."})
_ACCOUNTANTS_NEGATIVE = re.compile(r"^\(([\d.]+%?)\)$|^([\d.]+)-$")  # It matches "(1.5)" and "1.5-".


def parse_number(text: str) -> float | None:
    """Return the value of a text with a decimal point or a decimal comma, or None if it is NaN or not a number."""
    try:
        value = float(text)
    except ValueError:
        return _parse_formatted(text)
    return None if math.isnan(value) else value


def _parse_formatted(text: str) -> float | None:
    """Return the value of a number that a spreadsheet has formatted, as in "1,5", "'2" and "50%"."""
    if len(text) > _LONGEST:
        return None
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS).removeprefix("'").strip()
    text = _ACCOUNTANTS_NEGATIVE.sub(r"-\1\2", text)
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        return None
    if math.isnan(value):
        return None
    return value / 100 if text.endswith("%") else value
