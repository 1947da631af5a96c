"""Scores in a table: which columns hold them, and what their cells say."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from skprobe.files.numbers import parse_number
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores.base import ScoreFile, ScoreOptions, chosen_scores, chunk_rows, find_role
from skprobe.files.scores.titles import odd_ones_out
from skprobe.files.tables import Table, folded, read_table
from skprobe.messages import listing, warn

_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|level \d+|#|\.\.\.1")  # What pandas and R call an index, folded.
_DECISION = re.compile(r"(y )?pred(icted|ictions?|s)?( (label|class))?|argmax|correct")
_CONFIDENCE = ("confidence", "conf", "max_prob", "max_probability")
_MAYBE_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\deE%])")
_CHOOSE = "Name the score columns with --score-columns"


@dataclass
class _Content:
    """What a column holds."""

    numbers: bool = False
    fractions: bool = False
    beyond_one: bool = False
    rising: bool = True
    last: float = -np.inf

    def add(self, cell: str) -> None:
        value = parse_number(cell)
        if value is not None:
            self.numbers = True
            self.fractions = not value.is_integer()
            self.beyond_one |= value not in (0, 1)
            self.rising = self.rising and value > self.last
            self.last = value


def open_table(path: Path, options: ScoreOptions) -> ScoreFile:
    table, has_header = read_any_table(path, options)
    chosen = chosen_scores(table, options)
    roles = {role: find_role(table, role, options, chosen) for role in SCORE_ROLES}
    for role, place in roles.items():
        if place in chosen:
            raise ValueError(f"{path}: {table.header[place]!r} cannot be both the {role} and one of --score-columns.")
    n_rows, contents = _survey(table)
    indexes = [place for place, name in enumerate(table.header) if _INDEX.fullmatch(folded(name))]
    for place in indexes:
        if contents[place].fractions and not chosen:
            raise ValueError(f"{path}: column {place + 1} has no name, and is no index. Name it. {_CHOOSE}.")
    if roles["id"] is None and indexes:
        roles["id"] = indexes[0]
    id_like = [place for place in table.find(names_in(SCORE_ROLES["id"])) if not contents[place].fractions]
    for role in ("id", "group"):
        place = roles[role]
        is_named = bool(chosen) or (role == "id" and options.id_column is not None)
        if place is not None and contents[place].fractions and not is_named:
            raise ValueError(f"{path}: {table.header[place]!r} may be the {role}, or a class. {_CHOOSE}.")
    aside = {*roles.values(), *indexes, *id_like}
    free = {place: content for place, content in enumerate(contents) if place not in aside}
    places = chosen or _score_places(table, free, n_rows, options)
    step = chunk_rows(len(places))
    ids = roles["id"]
    return ScoreFile(
        path,
        n_rows,
        len(places),
        [table.header[place] for place in places] if has_header else None,
        lambda: map(np.array, _batches(_parsed(table, places), step)),
        None if ids is None else lambda: map(np.array, _batches((cells[ids] for _, cells in table.rows()), step)),
        lambda role: filled_column(table, roles[role]),
        lambda row: f"line {next(islice(table.rows(), row, None))[0]}",
    )


def read_any_table(path: Path, options: ScoreOptions) -> tuple[Table, bool]:
    """The table, and whether it has a header. No class is called 0.25, so such a first row is data."""
    expected = names_in(*SCORE_ROLES.values())
    expected += [name for name in (options.label_column, options.id_column) if name]
    read = partial(
        read_table, path, delimiter=options.delimiter, encoding=options.encoding, sheet=options.sheet, numeric=True
    )
    table = read(expected=expected)
    if table.find(expected) or not any(
        parse_number(name) is not None and not re.fullmatch(r"[+-]?\d+", name) for name in table.header
    ):
        return table, True
    return read(header=False), False


def filled_column(table: Table, place: int | None) -> np.ndarray | None:
    if place is None:
        return None
    lines, columns = table.columns([place])
    empty = [line for line, cell in zip(lines, columns[place], strict=True) if not cell]
    if empty:
        raise ValueError(
            f"{table.path}: the column {table.header[place]!r} is empty on line{'s' * (len(empty) > 1)} "
            f"{listing(empty)}. Fill or remove those rows."
        )
    return np.array(columns[place])


def _survey(table: Table) -> tuple[int, list[_Content]]:
    contents = [_Content() for _ in table.header]
    n_rows = 0
    open_places = list(range(len(contents)))
    for _, cells in table.rows():
        n_rows += 1
        for place in open_places:
            contents[place].add(cells[place])
        open_places = [place for place in open_places if not contents[place].fractions]
    if not n_rows:
        raise ValueError(f"{table.path} is empty: it has a header but no rows. Check the path.")
    return n_rows, contents


def _score_places(table: Table, free: dict[int, _Content], n_rows: int, options: ScoreOptions) -> list[int]:
    """Every column of numbers, unless one of them may be something else."""
    header = table.header
    path = table.path
    decisions = [p for p, content in free.items() if _DECISION.fullmatch(folded(header[p])) and not content.fractions]
    places = [place for place, content in free.items() if content.numbers and place not in decisions]
    texts = [header[place] for place, content in free.items() if not content.numbers and place not in decisions]
    tops = [place for place in table.find(_CONFIDENCE) if place in places]
    if tops and len(places) - len(tops) < 2:
        raise ValueError(
            f"{path}: {header[tops[0]]!r} seems to be the confidence in the predicted class, but calibrators need "
            "one column a class. If it is the score of the second of two classes, name it with --score-columns."
        )
    places = [place for place in places if place not in tops]
    if not places:
        raise ValueError(f"{path} has no column of scores: its header is {listing(header, 20)}. {_CHOOSE}.")
    whole = [place for place in places if not free[place].fractions]
    if options.probabilities:  # Rows must sum to 1, which tells whether a column of 0s and 1s is a class.
        doubtful = [place for place in whole if free[place].beyond_one]
    else:
        doubtful = whole if len(whole) < len(places) else [p for p in whole if free[p].rising and n_rows > 2]
    if doubtful and len(doubtful) < len(places):
        raise ValueError(
            f"{path}: {listing(header[place] for place in doubtful)} holds only whole numbers, so it may not be a "
            f"class. Say what it is with --label-column or --id-column, or {_CHOOSE.lower()}."
        )
    odd = odd_ones_out([header[place] for place in places])
    if odd:
        raise ValueError(f"{path}: {listing(odd)} is not named like the other score columns. {_CHOOSE}.")
    if texts:
        warn(f"{path}: {listing(texts)} holds no numbers, and is not read as a class.")
    return places


def _parsed(table: Table, places: list[int]) -> Iterator[list[float | None]]:
    marks: set[str] = set()
    doubt = None
    for line, row in table.rows():
        cells = [row[place] for place in places]
        text = "\t".join(cells)
        marks.update(mark for mark in ".," if mark in text)
        if doubt is None and (match := _MAYBE_THOUSANDS.search(text)):
            doubt = f"line {line}: {match[0]!r}"
        if doubt and len(marks) > 1:
            raise ValueError(
                f"{table.path}, {doubt} may be a fraction or thousands, as the scores mix points and commas. "
                "Write them all with one decimal mark, and no mark for thousands."
            )
        values = list(map(parse_number, cells))
        if None in values:
            place = places[values.index(None)]
            raise ValueError(
                f"{table.path}, line {line}: the column {table.header[place]!r} holds {row[place][:60]!r}, not a "
                f"number. Correct or remove that row. If that is no class, {_CHOOSE.lower()}."
            )
        yield values


def _batches(items: Iterator[object], size: int) -> Iterator[list[object]]:
    return iter(lambda: list(islice(items, size)), [])
