"""Scores in a table: which columns hold them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from skprobe.files.labels import label_key
from skprobe.files.numbers import parse_number
from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores import one_hot
from skprobe.files.scores.base import (
    PREDICTION,
    Predictions,
    ScoreFile,
    chosen_scores,
    chunk_rows,
    find_role,
    one_hot_columns,
    usual_scores,
)
from skprobe.files.scores.cells import (
    CHOOSE,
    batches,
    check_thousands,
    filled_column,
    list_items,
    parsed,
    spread_list,
    text_chunks,
)
from skprobe.files.scores.header import read_score_table
from skprobe.files.scores.titles import class_titles, odd_ones_out, of_other_kind
from skprobe.files.tables import Table, folded
from skprobe.files.tables.summary import without_summary
from skprobe.files.tables.typed import TypedTable
from skprobe.messages import listing, warn

INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|level \d+|#|\.\.\.1|\.row")  # What pandas and R call an index, folded.

_CONFIDENCE = ("confidence", "conf", "max_prob", "max_probability")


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


def open_table(path: Path, options: ScoreOptions, count_labels: Callable[[], int | None]) -> ScoreFile:
    table, has_header = read_score_table(path, options, count_labels)
    table = without_summary(table)
    chosen = chosen_scores(table, options)
    hot = one_hot_columns(table, options)
    roles = {role: None if hot and role == "label" else find_role(table, role, options, chosen) for role in SCORE_ROLES}
    for role, place in roles.items():
        if place in chosen:
            raise ValueError(f"{path}: {table.header[place]!r} cannot be both the {role} and one of --score-columns.")
    n_rows, contents = _survey(table)
    label = roles["label"]
    if label is not None and contents[label].fractions and not chosen and count_labels() is not None:
        raise ValueError(f"{path}: {table.header[label]!r} may be the label, or a class. {CHOOSE}.")
    roles["id"], aside = _ids_and_indexes(table, contents, roles, options)
    free = {place: content for place, content in enumerate(contents) if place not in (*aside, *hot)}
    first = next(table.rows())[1]
    if roles["label"] is None and not hot:
        hot = _one_hot_places(table, free, first, chosen)
        free = {place: content for place, content in free.items() if place not in hot}
    if options.logits:
        numeric = [p for p, content in free.items() if content.numbers and not _is_decision(table.header[p], content)]
        check_thousands(table, chosen or numeric)

    listed = _list_place(table, free, first, chosen, options)
    if listed is None:
        numbers = table
        places = chosen or _score_places(table, free, n_rows, options)
    else:
        numbers = spread_list(table, listed, len(list_items(first[listed]) or ()))
        places = list(range(len(table.header), len(numbers.header)))
    titles = [table.header[place] for place in places] if has_header and listed is None else None
    step = chunk_rows(len(places))

    def column(role: str) -> np.ndarray | None:
        place = roles[role]
        if role != "label":
            return None if place is None else filled_column(table, place, role)
        if hot:
            return one_hot.from_columns(table, hot, titles)
        return None if place is None else _named_if_declared(table, place, titles)

    return ScoreFile(
        path,
        n_rows,
        len(places),
        titles,
        lambda: map(np.array, batches(parsed(numbers, places), step)),
        None if roles["id"] is None else partial(text_chunks, table, roles["id"], step, "id"),
        column,
        lambda row: f"{table.unit} {next(islice(table.rows(), row, None))[0]}",
        predicted=_predictions(table, {p: each for p, each in free.items() if p not in (*places, listed)}, step),
    )


def label_column(table: Table, place: int) -> np.ndarray:
    numbers = one_hot.from_lists(table, place)
    return filled_column(table, place, "label") if numbers is None else numbers


def _named_if_declared(table: Table, place: int, titles: list[str] | None) -> np.ndarray:
    """The labels. A ClassLabel's numbers stand for its names, in whatever order the score columns have those."""
    labels = label_column(table, place)
    names = table.label_names.get(place, []) if isinstance(table, TypedTable) else []
    if not names or set(map(label_key, names)) != set(map(label_key, class_titles(titles or []))):
        return labels
    by_number = {str(number): name for number, name in enumerate(names)}
    return np.array([by_number.get(label, label) for label in labels.tolist()])


def _ids_and_indexes(
    table: Table, contents: list[_Content], roles: dict[str, int | None], options: ScoreOptions
) -> tuple[int | None, set[int | None]]:
    """The column of ids; and all the columns that have a role or only tell rows apart."""
    is_chosen = bool(options.score_columns)
    indexes = [place for place, name in enumerate(table.header) if INDEX.fullmatch(folded(name))]
    for place in indexes:
        if contents[place].fractions and not is_chosen:
            raise ValueError(f"{table.path}: column {place + 1} has no name, and is no index. Name it. {CHOOSE}.")
    ids = indexes[0] if roles["id"] is None and indexes else roles["id"]
    for role, own in (("id", ids), ("group", roles["group"])):
        is_named = is_chosen or (role == "id" and options.id_column is not None)
        if own is not None and contents[own].fractions and not is_named:
            raise ValueError(f"{table.path}: {table.header[own]!r} may be the {role}, or a class. {CHOOSE}.")
    id_like = [place for place in table.find(names_in(SCORE_ROLES["id"])) if not contents[place].fractions]
    return ids, {*roles.values(), *indexes, *id_like}


def _one_hot_places(table: Table, free: dict[int, _Content], first: list[str], chosen: list[int]) -> list[int]:
    """Columns of 0s and 1s, if there is one for each class that the other columns score."""
    others = [place for place in free if place not in chosen and not _is_decision(table.header[place], free[place])]
    bits = [p for p in others if not free[p].beyond_one and one_hot.as_bit(first[p]) in (0, 1)]
    n_scores = len(chosen) or sum(free[place].fractions for place in others)
    fits = n_scores > 0 and len(bits) == max(n_scores, 2)
    return bits if fits and one_hot.is_one_hot([first[place] for place in bits]) else []


def _list_place(
    table: Table, free: dict[int, _Content], first: list[str], chosen: list[int], options: ScoreOptions
) -> int | None:
    """The column that holds each row's scores as one list, if that is how the table has them."""
    lists = {place: items for place in chosen or free if (items := list_items(first[place]))}
    if chosen:
        return chosen[0] if lists and len(chosen) == 1 else None
    n_plain = sum(content.fractions for content in free.values())
    if not lists or any(len(items) == n_plain > 1 for items in lists.values()):
        return None
    named = usual_scores(table, options, list(lists))
    if n_plain and not named:
        return None
    places = named or [place for place, items in lists.items() if not all(map(str.isdigit, items))]
    if len(places) != 1:
        raise ValueError(f"{table.path} has lists in {listing(table.header[place] for place in lists)}. {CHOOSE}.")
    return places[0]


def _predictions(table: Table, free: dict[int, _Content], step: int) -> Predictions | None:
    named = [place for place in free if PREDICTION.fullmatch(folded(table.header[place]))]
    more_labels = [place for place in table.find(["label", "class"]) if place in free]
    places = [place for place in named + more_labels if not free[place].fractions]
    if not places:
        return None
    return Predictions(
        table.header[places[0]], partial(text_chunks, table, places[0], step, "prediction"), places[0] in named
    )


def _is_decision(name: str, content: _Content) -> bool:
    return not content.fractions and (folded(name) == "correct" or bool(PREDICTION.fullmatch(folded(name))))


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
    decisions = [p for p, content in free.items() if _is_decision(header[p], content)]
    places = [place for place, content in free.items() if content.numbers and place not in decisions]
    texts = [header[place] for place, content in free.items() if not content.numbers and place not in decisions]
    tops = [place for place in table.find(_CONFIDENCE) if place in places]
    if tops and len(places) - len(tops) < 2:
        raise ValueError(
            f"{path}: {header[tops[0]]!r} seems to be the confidence in the predicted class, but calibrators need "
            "one column a class. If it is the score of the second of two classes, name it with --score-columns."
        )
    places = [place for place in places if place not in tops]
    unwanted = set(of_other_kind([header[place] for place in places], options.logits))
    places = [place for place in places if header[place] not in unwanted]
    if not places:
        raise ValueError(f"{path} has no column of scores: its header is {listing(header, 20)}. {CHOOSE}.")
    whole = [place for place in places if not free[place].fractions]
    if options.probabilities:  # Rows must sum to 1, which tells whether a column of 0s and 1s is a class.
        doubtful = [place for place in whole if free[place].beyond_one]
    else:
        doubtful = whole if len(whole) < len(places) else [p for p in whole if free[p].rising and n_rows > 2]
    if doubtful and len(doubtful) < len(places):
        raise ValueError(
            f"{path}: {listing(header[place] for place in doubtful)} holds only whole numbers, so it may not be a "
            f"class. Say what it is with --label-column or --id-column, or {CHOOSE.lower()}."
        )
    odd = odd_ones_out([header[place] for place in places])
    if odd:
        raise ValueError(f"{path}: {listing(odd)} is not named like the other score columns. {CHOOSE}.")
    if texts:
        warn(f"{path}: {listing(texts)} holds no numbers, and is not read as a class.")
    return places
