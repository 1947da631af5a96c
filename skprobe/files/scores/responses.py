"""Read a score file of the task "responses": one score for each response, and whether the response is right.

The score is a log-probability, as an API gives it, unless --logits or --probabilities says otherwise.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skprobe.activations import LOG_OF_ZERO
from skprobe.files.options import ScoreOptions
from skprobe.files.roles import RESPONSE_LABELS, find_usual
from skprobe.files.scores.arrays import holds_arrays, open_arrays
from skprobe.files.scores.base import (
    MAX_PROBABILITY,
    ScoreFile,
    ScoreRows,
    find_role,
    named_score_columns,
    without_label_files_column,
)
from skprobe.files.scores.header import read_score_table
from skprobe.files.scores.tables import Roles, index_columns, score_file
from skprobe.files.tables import Table
from skprobe.files.tables.summary import without_summary
from skprobe.messages import listing, warn
from skprobe.schema import Schema
from skprobe.tasks import ROW_OF

_LOG_PROBABILITY = re.compile(r"log[\W_]?(prob|lik|p(?![a-z]))", re.IGNORECASE)
_LOG_ODDS = re.compile(r"logit|odds", re.IGNORECASE)
_PROMPTS = [("prompt_id", "question_id"), ("prompt",), ("question",)]
_ROUNDING = 1e-7  # In float32, a probability this close to 1 is 1. An API then gives a log-probability of about 0.
_MAX_LOG_PROBABILITY = 0.001  # Rounding can lift the logarithm of 1 a little.
_PLACEHOLDER = -9999  # Some APIs give this for a token whose log-probability they do not report.
_MIN_TELLING_ROWS = 20  # Fewer logits may well all be negative.


def open_response_scores(
    path: Path, options: ScoreOptions, has_label_file: bool, like: Schema | None, keep_rows: bool
) -> ScoreFile:
    """Open a table or a file of arrays, whose chunks then hold each response's log-odds.

    `like` describes the hold-out set, if the rows must agree with one.
    """
    if like is not None and like.task != "responses":
        raise ValueError(f"Each row of the hold-out set is {ROW_OF[like.task]}. Leave out --task responses.")
    for flag, value in (("--classes", options.classes), ("--unknown", options.unknown)):
        if value is not None:
            raise ValueError(f"{flag} is not for responses, which are only right or wrong. Leave it out.")
    if options.logits and options.probabilities:
        raise ValueError("--logits and --probabilities contradict. For log-probabilities, pass neither.")
    if holds_arrays(path):
        file = open_arrays(path, options, has_label_file)
    else:
        file = _open_table(path, options, has_label_file, keep_rows)
    if file.width > 1:
        raise ValueError(
            f"{path} has {file.width:,} scores a row, but a response has one. If they are its tokens' "
            "log-probabilities, give their sum. Otherwise name one column with --score-columns."
        )
    return replace(file, chunks=partial(_log_odds_chunks, file, options), has_responses=True)


def kind_of_scores(options: ScoreOptions) -> str:
    """Return what the options say that a file's scores are. Only responses may leave both flags out."""
    if options.logits:
        return "logits"
    return "probabilities" if options.probabilities else "log-probabilities"


def warn_of_log_probabilities(file: ScoreFile) -> None:
    """Warn if a classifier's only score column looks like the log-probabilities of responses."""
    name = file.use.scores[0]
    if file.width > 1 or _LOG_ODDS.search(name):
        return
    if _LOG_PROBABILITY.search(name):
        evidence = "by its name"
    elif file.n_rows >= _MIN_TELLING_ROWS and _are_all_logarithms(file):
        evidence = "as none is above 0"
    else:
        return
    where = f" in {name!r}" if name else ""
    warn(
        f"{file.path}: the scores{where} look like log-probabilities, {evidence}. If they "
        "are those of a language model's responses, pass --task responses, without --logits or --probabilities."
    )


def _are_all_logarithms(file: ScoreFile) -> bool:
    """Tell whether no score is positive, and some are negative. It stops at the first positive chunk."""
    has_negative = False
    for rows in file.chunks([]):
        if (rows.scores > 0).any():
            return False
        has_negative |= bool(rows.scores.any())
    return has_negative


def _open_table(path: Path, options: ScoreOptions, has_label_file: bool, keep_rows: bool) -> ScoreFile:
    """Survey a table, and choose its columns. By default, the responses to one prompt form a group."""
    table = without_summary(read_score_table(path, options, lambda: None, keep_rows))
    if table.survey.first_row is None:
        raise ValueError(f"{path} is empty: it has a header but no rows. Check the path.")
    options = without_label_files_column(table, options, has_label_file)
    roles = Roles(named_score_columns(table, options))
    label = None
    if options.label_column is None:
        label = find_usual(table, "label", RESPONSE_LABELS, roles.scores, "--label-column")
    if label is None:
        label = find_role(table, "label", options, roles.scores)
    roles.labels = [] if label is None else [label]
    roles.ids = find_role(table, "id", options, roles.scores)
    if roles.ids is None:
        roles.ids = next(iter(index_columns(table)), None)
    roles.groups = find_role(table, "group", options, roles.scores)
    if roles.groups is None:
        roles.groups = find_usual(table, "prompt", _PROMPTS, roles.scores, "--group-column")
    roles.scores = roles.scores or [_score_column(table, roles, options)]
    assert table.survey.first_row is not None
    first_score = table.survey.first_row[1][roles.scores[0]]
    if first_score.startswith(("[", "{")):
        raise ValueError(
            f"{path}: the column {table.header[roles.scores[0]]!r} holds {first_score[:40]!r}, but a response has one "
            "score. If those are its tokens' log-probabilities, give their sum."
        )
    return score_file(table, roles)


def _score_column(table: Table, roles: Roles, options: ScoreOptions) -> int:
    """Return the one column that is named like log-probabilities, or else the one that holds fractions."""
    taken = {*roles.columns(), *index_columns(table)}
    free = [column for column in range(len(table.header)) if column not in taken]
    named = [column for column in free if _LOG_PROBABILITY.search(table.header[column])]
    found = [column for column in free if table.survey.profiles[column].has_fractions]
    if options.logits or options.probabilities:
        found = [column for column in found if column not in named]
    else:
        found = named or found
    if len(found) != 1:
        raise ValueError(
            f"It is not clear which column of {table.path} holds the responses' {kind_of_scores(options)}: it has "
            f"{listing(table.names(found or free), 20)}. Name one with --score-columns."
        )
    return found[0]


def _log_odds_chunks(file: ScoreFile, options: ScoreOptions, wanted: Collection[str]) -> Iterator[ScoreRows]:
    """Yield the file's chunks with log-odds as their scores, and refuse a score that is not of its kind."""
    start = 0
    for rows in file.chunks(wanted):
        is_valid = np.isfinite(rows.scores)
        fix = "Correct or remove that row."
        if options.probabilities:
            is_valid &= (rows.scores >= 0) & (rows.scores <= MAX_PROBABILITY)
            fix = "Give values from 0 to 1. For log-probabilities, leave out --probabilities."
        elif not options.logits and is_valid.all():
            is_valid = rows.scores <= _MAX_LOG_PROBABILITY
            fix = (
                "If they are losses, change their sign. If they are of another kind, pass --probabilities or --logits."
            )
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise ValueError(
                f"{file.path}, {file.locate(start + row)}: {kind_of_scores(options)} cannot be "
                f"{rows.scores[row, 0]:g}. {fix}"
            )
        if not options.logits and (rows.scores <= _PLACEHOLDER).any():
            warn(
                f"{file.path} has log-probabilities of {_PLACEHOLDER} or less, which some APIs write for a token that "
                "they did not score. A single one can flatten a calibrator. Remove those rows, or give such a token "
                "the lowest log-probability that the API did report."
            )
        yield replace(rows, scores=_as_log_odds(rows.scores, options))
        start += len(rows.scores)


def _as_log_odds(scores: NDArray[np.float64], options: ScoreOptions) -> NDArray[np.float64]:
    """Return scores of the kind that the options state as finite log-odds."""
    if options.logits:
        return scores
    if options.probabilities:
        scores = np.log(np.where(scores > 0, scores, np.exp(LOG_OF_ZERO)))
    log_probabilities = np.minimum(scores, -_ROUNDING)
    return log_probabilities - np.log(-np.expm1(log_probabilities))
