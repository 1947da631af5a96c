"""Label a response by matching it with its reference, which is the right answer.

A response is right if it holds the words of the reference, in their order and with no others between them. Letter case
and punctuation are ignored, and so is "a", "an" or "the" at the start of a reference of several words. Numbers are
compared by their value, and JSON objects field by field.
"""

import ast
import json
import re
import unicodedata
from decimal import Decimal

_ARTICLES = ("a", "an", "the")
# A number's sign and the marks inside it count, so "5" is not in "-5", "2.5", ".5", "5/8" or "5:30".
_NUMBER = re.compile(r"((?:(?<!\w)[-−][$€£¥]?)?(?:(?<![\w.])\.)?\d+(?:[.,/:]\d+)*)")
_DECIMAL = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)?(?:\.\d+)?")  # A code such as "007" is none.
_CURRENCY = re.compile(r"[$€£¥]")
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)+\]")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def matches_reference(response: str, reference: str) -> bool:
    """Tell whether a response holds its reference. If that is a list of texts, any one of them will do."""
    reference = reference.strip()
    if _LIST_OF_TEXTS.fullmatch(reference):
        return any(_holds(response, answer) for answer in _texts_in(reference))
    return _holds(response, reference)


def _texts_in(listed: str) -> list[str]:
    """Return the texts of a list, as JSON, Python or numpy writes it. pandas puts the last two in a CSV file."""
    try:
        return list(json.loads(listed))
    except ValueError:
        pass
    try:
        return [ast.literal_eval(quoted) for quoted in _QUOTED.findall(listed)]
    except (ValueError, SyntaxError):
        return [listed]


def _holds(response: str, answer: str) -> bool:
    if answer.startswith(("{", "[")):
        structure = _first_json(answer, answer[0])
        if structure is not None and answer.endswith(("}", "]")):
            return _first_json(response, answer[0]) == structure
    wanted = _words(answer)
    if not wanted:  # The answer is all punctuation.
        return bool(answer.strip()) and answer.strip() == response.strip()
    if len(wanted) > 1 and wanted[0] in _ARTICLES:
        wanted = wanted[1:]
    return f" {' '.join(wanted)} " in f" {' '.join(_words(response))} "


def _first_json(text: str, bracket: str) -> object:
    """Return the JSON value that starts at a text's first such bracket, in a form to compare. None if there is none."""
    _, _, rest = text.partition(bracket)
    try:
        return _comparable(_DECODER.raw_decode(bracket + rest)[0])
    except (ValueError, RecursionError):
        return None


def _comparable(value: object) -> object:
    """Return a JSON value with each text and number replaced by its words."""
    if isinstance(value, dict):
        return {key: _comparable(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_comparable(member) for member in value]
    if isinstance(value, str):
        return " ".join(_words(value))
    return value


def _words(text: str) -> list[str]:
    """Split a text into lower-case words and numbers. In Chinese and Japanese, each character counts as a word."""
    words = []
    for index, part in enumerate(_NUMBER.split(unicodedata.normalize("NFKC", text).casefold())):
        is_number = index % 2 == 1
        if is_number:
            words += [*_CURRENCY.findall(part), _plain_number(_CURRENCY.sub("", part))]
        else:
            words += "".join(map(_spaced, part)).split()
    return words


def _plain_number(number: str) -> str:
    """Return one spelling for all those of a decimal number, such as "1200.5" for "1,200.50"."""
    number = number.replace("−", "-")
    if not _DECIMAL.fullmatch(number):
        return number
    digits = f"{Decimal(number.replace(',', '')):f}"
    if "." in digits:
        return digits.rstrip("0").removesuffix(".")
    return digits


def _spaced(character: str) -> str:
    if unicodedata.category(character).startswith("P"):
        return " "
    if unicodedata.east_asian_width(character) == "W":
        return f" {character} "
    return character
