"""Read a file in the style of CoNLL: one word a line with its tags in columns, and an empty line after each text."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from extract.options import TABLE_OPTIONS, Options
from extract.sources.tokens.tables import TAG_COLUMNS, WORD_COLUMNS
from extract.sources.tokens.words import TaggedTexts
from skprobe.files.roles import find_named, names_in
from skprobe.files.tables.table import NamedColumns
from skprobe.files.tables.text_file import TextFile
from skprobe.labels.entities import split_tag
from skprobe.labels.matching import normalised, whole_number
from skprobe.messages import counted, listing, option
from skprobe.reading import Parts

_OPTIONS = ("text_column", "label_column", "delimiter", "encoding")
_CONLL_U = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_SPACES = re.compile(r"[ \t]+")  # A word may hold other white space, such as the no-break space in "10 000".
_SETTING = re.compile(r"#\s*[\w.]+( \w+)?\s*=")  # As in "# sent_id = 1".
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U gives 1-2 to a contraction of two words, and 1.1 to an ellipsis.
_EMPTY_CELLS = {"_", "-", "O"}
_FORM = "A CoNLL file has one word a line, with its tag in another column, and an empty line after each text."


@dataclass(frozen=True)
class _Line:
    number: int
    cells: list[str]


def read_conll(path: Path, class_names: Sequence[str], options: Options) -> TaggedTexts:
    """Return the texts of a CoNLL file. Of several columns, the tags are in the one that has the model's classes."""
    for name in TABLE_OPTIONS:
        if name not in _OPTIONS and getattr(options, name) is not None:
            raise ValueError(f"{option(name)} is not for a CoNLL file. Drop it. Give groups with {option('groups')}.")
    texts = _texts_in(path, options)
    header = _take_header(texts)
    texts = [text for text in texts if text]
    if not texts:
        raise ValueError(f"{path} is empty: it has no words. Check the path.")
    n_columns = len(texts[0][0].cells)
    is_numbered = n_columns > 2 and _has_word_numbers(texts)
    if is_numbered:
        texts = [[line for line in text if line.cells[0].isdigit()] for text in texts]
        if header is None and n_columns == len(_CONLL_U):
            header = _CONLL_U
    columns = NamedColumns(path, header or [str(column + 1) for column in range(n_columns)])

    free = list(range(is_numbered, n_columns))
    word_column = None
    if options.text_column is not None:
        word_column = _named(columns, options.text_column, "text_column")
    elif header is not None:
        word_column = next(iter(columns.find(names_in(WORD_COLUMNS))), None)
    tag_column = None
    if options.label_column is not None:
        tag_column = _named(columns, options.label_column, "label_column")
    elif len(free) > 1:
        candidates = [column for column in free if column != word_column]
        tag_column = _tag_column(columns, candidates, texts, class_names, options)
    if word_column is None:
        word_column = next((column for column in free if column != tag_column), free[0])

    used = {"words": word_column}
    tags = None
    if tag_column is not None and not options.no_labels:
        used["labels"] = tag_column
        tags = [[line.cells[tag_column] for line in text] for text in texts]
    left_out = [column for column in range(n_columns) if column not in used.values()]
    return TaggedTexts(
        [[line.cells[word_column] for line in text] for text in texts],
        tags,
        locate=lambda number: f"{path}, line {texts[number][0].number}: the text",
        used={role: Parts("column", columns.names([column])) for role, column in used.items()},
        left_out=Parts("column", columns.names(left_out)) if left_out else None,
    )


def _texts_in(path: Path, options: Options) -> list[list[_Line]]:
    """Return the lines of each text, without comments and -DOCSTART-. They all have the same number of cells."""
    lines = ["" if line.startswith("-DOCSTART-") else line for line in TextFile(path, options.encoding).lines()]
    plain = [line for line in lines if line.strip() and not line.startswith("#")]
    delimiter = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter)
    if delimiter is None and all("\t" in line.rstrip() for line in plain):
        delimiter = "\t"
    plain_cells = [_cells(line, delimiter) for line in plain]
    n_columns = max(Counter(map(len, plain_cells)).most_common(1), default=(0, 0))[0]
    last_cells = {cells[-1] for cells in plain_cells}

    def is_comment(line: _Line) -> bool:
        """Tell a comment from the word "#" or a hashtag, whose line has as many cells as any, and ends like them."""
        if not line.cells[0].startswith("#"):
            return False
        if len(line.cells) != n_columns or _SETTING.match(lines[line.number - 1]):
            return True
        return n_columns > 1 and line.cells[-1] not in last_cells and not split_tag(line.cells[-1]).mark

    texts = []
    for is_filled, numbered in groupby(enumerate(lines, start=1), key=lambda pair: bool(pair[1].strip())):
        if not is_filled:
            continue
        text = [_Line(number, _cells(line, delimiter)) for number, line in numbered]
        while text and is_comment(text[0]):
            del text[0]
        for line in text:
            if len(line.cells) != n_columns:
                raise ValueError(
                    f"{path}, line {line.number} has {counted(len(line.cells), 'column')}, and most lines have "
                    f"{n_columns}: {lines[line.number - 1]!r:.60}. {_FORM} Correct that line. Give whole texts in a "
                    "CSV or JSON Lines file."
                )
        if text:
            texts.append(text)
    return texts


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None or delimiter == " ":
        return _SPACES.split(line.strip(" \t"))
    return [cell.strip(" ") for cell in line.rstrip(" \t").split(delimiter)]


def _take_header(texts: list[list[_Line]]) -> list[str] | None:
    """Remove the first line and return its cells, if it has usual names for the columns of both words and tags."""
    if not texts:
        return None
    names = set(map(normalised, texts[0][0].cells))
    if any(names.isdisjoint(map(normalised, names_in(tiers))) for tiers in (WORD_COLUMNS, TAG_COLUMNS)):
        return None
    return texts[0].pop(0).cells


def _has_word_numbers(texts: list[list[_Line]]) -> bool:
    """Tell whether the first column only numbers the words."""
    return all(_WORD_NUMBER.fullmatch(line.cells[0]) for text in texts for line in text)


def _named(columns: NamedColumns, name: str, option_name: str) -> int:
    """Return the column that an option gives by its name, or by its number from 1."""
    number = whole_number(str(name))
    if number is not None and 1 <= number <= len(columns.header):
        return number - 1
    return find_named(columns, str(name), option(option_name))


def _tag_column(
    columns: NamedColumns, free: list[int], texts: list[list[_Line]], class_names: Sequence[str], options: Options
) -> int:
    """Return the column in which most cells are of the model's classes. If there is none, it is the last."""
    types = {normalised(split_tag(name).type) for name in class_names}
    matching = []
    for column in free:
        cells = [line.cells[column] for text in texts for line in text if line.cells[column] not in _EMPTY_CELLS]
        counts = Counter(cells)
        if sum(count for cell, count in counts.items() if normalised(split_tag(cell).type) in types) > len(cells) / 2:
            matching.append(column)
    if len(matching) > 1 and not options.no_labels:
        raise ValueError(
            f"{columns.path} has several columns that hold the model's tags: {listing(columns.names(matching))}. "
            f"Choose the true ones, as in {option('label_column', columns.header[matching[0]])}."
        )
    if matching:
        return matching[0]
    return _CONLL_U.index("UPOS") if columns.header is _CONLL_U else free[-1]
