"""Label a response by matching it with its reference, which is the right answer.

A response is right if it holds the words of the reference, in their order and with no others between them. Letter case
and punctuation are ignored, and so is "a", "an" or "the" at the start of a reference of several words.
"""

import json
import re
import unicodedata

_ARTICLES = ("a", "an", "the")
_NUMBER = re.compile(r"((?:(?<!\w)[-−])?\d+(?:[.,]\d+)*)")  # Its sign and its point count, so "2.5" does not hold "5".


def matches_reference(response: str, reference: str) -> bool:
    """Tell whether a response holds its reference. If that is a JSON list, any one of its answers will do."""
    return any(_holds(response, answer) for answer in _answers_in(reference))


def _answers_in(reference: str) -> list[str]:
    """Return the answers in a cell. A table shows a list as JSON, and "[0, 1]" may also be one answer."""
    try:
        listed = json.loads(reference)
    except ValueError:
        return [reference]
    if isinstance(listed, list) and listed and all(isinstance(answer, str) for answer in listed):
        return listed
    return [reference]


def _holds(response: str, answer: str) -> bool:
    wanted = _words(answer)
    if not wanted:  # The answer is all punctuation.
        return bool(answer.strip()) and answer.strip() == response.strip()
    if len(wanted) > 1 and wanted[0] in _ARTICLES:
        wanted = wanted[1:]
    return f" {' '.join(wanted)} " in f" {' '.join(_words(response))} "


def _words(text: str) -> list[str]:
    """Split a text into lower-case words and numbers. In Chinese and Japanese, each character counts as a word."""
    words = []
    for index, part in enumerate(_NUMBER.split(unicodedata.normalize("NFKC", text).casefold())):
        is_number = index % 2 == 1
        if is_number:
            words.append(part.replace("−", "-"))
        else:
            words += "".join(map(_spaced, part)).split()
    return words


def _spaced(character: str) -> str:
    if unicodedata.category(character).startswith("P"):
        return " "
    if unicodedata.east_asian_width(character) == "W":
        return f" {character} "
    return character
