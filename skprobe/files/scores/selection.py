"""Choose the score columns of a table from among its columns of numbers, where --score-columns does not name them.

The evidence is tried from the strongest to the weakest:

1. The names share an affix, as in "logit_0, logit_1", or the probabilities sum to 1.
2. One column is named like the only score of a binary classifier, and the others are unlike scores.
3. A column is unlike the others: it has only whole numbers, say, or it is called "weight" and is never negative.

A column that a label names is never left out. A choice that rests on less than certain evidence gets a warning.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from skprobe.files.options import ScoreOptions
from skprobe.files.scores import column_names
from skprobe.files.scores.base import MAX_PROBABILITY, NAME_THE_SCORES
from skprobe.files.scores.cells import parse_numbers
from skprobe.files.scores.column_names import of_other_kind
from skprobe.files.tables import Table
from skprobe.labels.headers import Family, class_names_in, find_families
from skprobe.labels.matching import label_key, normalised, whole_number
from skprobe.messages import listing, warn

SUM_TOLERANCE = 0.05  # Probabilities that were rounded to two digits may sum this far from 1.
MIN_ROWS_FOR_EVIDENCE = 20  # In fewer rows, a pattern in the values may be chance.

_EXACT_SUM_TOLERANCE = 2e-3
_SAMPLE_ROWS = 1000
_SAMPLE_CELLS = 2**18
# Beside "logit_0" and "logit_1", a column such as "logit_max" or "p_value" is not another class.
_NOT_CLASSES = {"max", "min", "mean", "sum", "std", "value", "id", "weight"}


@dataclass(frozen=True)
class KnownClasses:
    """What the labels, --classes and the hold-out set say about the classes, before the columns are chosen."""

    names: frozenset[str] = frozenset()  # They are normalised, and numbers are not among them.
    min_count: int = 0
    is_complete: bool = False  # There are exactly `min_count` classes.


def choose_score_columns(
    table: Table, candidates: list[int], options: ScoreOptions, known: Callable[[], KnownClasses]
) -> list[int]:
    """Return the score columns among the `candidates`, which are the columns that have no other role.

    `known` is called only if there is a doubt, since it may have to read a file of labels.
    """
    profiles = table.survey.profiles
    columns = [column for column in candidates if profiles[column].has_numbers]
    columns = _without_confidence(table, columns)
    other_kind = set(of_other_kind(table.names(columns), options.logits))
    columns = [column for column in columns if table.header[column] not in other_kind]
    if not columns:
        raise ValueError(
            f"{table.path} has no column of scores: its header is {listing(table.header, 20)}. {NAME_THE_SCORES}."
        )

    chooser = _Chooser(table, columns, options, known)
    choice = chooser.choose()
    if not choice.is_certain:
        left_out = sorted(set(columns) - set(choice.columns))
        if left_out:
            warn(
                f"{table.path}: the scores are read from {listing(table.names(choice.columns))}, and not from "
                f"{listing(table.names(left_out))}. If that is wrong, name the score columns with --score-columns."
            )
        texts = [column for column in candidates if not profiles[column].has_numbers]
        if texts:
            warn(f"{table.path}: {listing(table.names(texts))} holds no numbers, and is not read as a class.")
    return choice.columns


def _without_confidence(table: Table, columns: list[int]) -> list[int]:
    """Leave out the confidence in the predicted class, and refuse a table that has little else."""
    confidences = [column for column in columns if column_names.CONFIDENCE.fullmatch(table.normalised_header[column])]
    if confidences and len(columns) - len(confidences) < 2:
        raise ValueError(
            f"{table.path}: {table.header[confidences[0]]!r} seems to be the confidence in the predicted class, but "
            "calibrators need one column for each class. If it is the score of the second of two classes, name it "
            "with --score-columns."
        )
    return _without(columns, confidences)


@dataclass(frozen=True)
class _ColumnChoice:
    columns: list[int]
    is_certain: bool = False


class _Chooser:
    """Weighs the evidence about some columns of numbers. The values of the first rows are read if they are needed."""

    def __init__(
        self, table: Table, columns: list[int], options: ScoreOptions, known: Callable[[], KnownClasses]
    ) -> None:
        self._table = table
        self._all_columns = columns
        self._options = options
        self._known = known
        self._names = table.normalised_header
        self._profiles = table.survey.profiles

    def choose(self) -> _ColumnChoice:
        columns = self._all_columns
        if not self._table.has_header:
            self._refuse_whole_numbers(columns)
            return _ColumnChoice(columns)
        if len(columns) == 1:
            return _ColumnChoice(columns)
        if None not in map(whole_number, self._table.names(columns)):  # Such names say nothing about the columns.
            self._refuse_whole_numbers(columns)
            return _ColumnChoice(columns)
        family = self._by_family(columns)
        if self._options.probabilities:
            by_sum = self._by_sum(columns, family)
            if by_sum is not None:
                return by_sum
        if family is not None:
            return family
        if self._options.logits:
            self._refuse_probabilities_beside_others(self._without_metadata(columns))
        lone = self._lone_score(columns)
        if lone is not None:
            return _ColumnChoice([lone])
        columns = self._without_metadata(columns)
        self._refuse_broken_pattern(columns)
        return _ColumnChoice(columns)

    def _by_family(self, columns: list[int]) -> _ColumnChoice | None:
        """Choose the columns whose names share an affix, if there is no doubt about which affix marks the scores."""
        families = find_families(self._table.names(columns))
        certain = [family for family in families if family.is_certainly_scores]
        if len(certain) == 1:
            [family] = certain
        elif families and not certain:
            family = families[0]
        else:
            return None
        members = [columns[index] for index in family.classes]
        others = _without(columns, members)
        classes = self._without_statistics(columns, family)
        if not family.is_certainly_scores:
            rivals = [column for column in others if self._profiles[column].has_fractions]
            rivals = [column for column in rivals if not self._is_named_like_metadata(column)]
            if len(rivals) >= len(members) or not self._may_keep_only(classes, columns):
                return None
            self._refuse_whole_numbers(classes)
        elif any(map(self._is_known_class, others)) or self._repeats_other_columns(family, others):
            return None
        return _ColumnChoice(classes, is_certain=classes == members and (family.is_certainly_scores or not others))

    def _without_statistics(self, columns: list[int], family: Family) -> list[int]:
        """Return the members of a family, without any such as "logit_max"."""
        members = [columns[index] for index in family.classes]
        statistics = {index: normalised(name) for index, name in family.classes.items()}
        statistics = {index: name for index, name in statistics.items() if name in _NOT_CLASSES}
        if not statistics or self._known().names.intersection(statistics.values()):
            return members
        classes = _without(members, [columns[index] for index in statistics])
        return classes if len(classes) >= max(2, self._known().min_count) else members

    def _repeats_other_columns(self, family: Family, others: list[int]) -> bool:
        """Tell whether a family such as "prob_cat, prob_dog" repeats other columns that are called "cat, dog"."""
        return set(map(normalised, family.classes.values())) <= {self._names[column] for column in others}

    def _by_sum(self, columns: list[int], family: _ColumnChoice | None) -> _ColumnChoice | None:
        """Choose the probabilities that sum to 1 in each row."""
        if family is not None:
            tolerance = SUM_TOLERANCE if family.is_certain else _EXACT_SUM_TOLERANCE
            if _sums_to_one(self._values(family.columns), tolerance):
                return _ColumnChoice(family.columns, is_certain=True)
        found = self._summing_to_one(columns)
        if found is None or any(map(self._is_known_class, _without(columns, found))):
            return None
        # A column of zeros does not change the sum, so only its name can tell whether it is a class.
        zeros = [column for column in found if not self._values([column]).any()]
        metadata = [column for column in zeros if self._is_metadata(column)]
        if metadata and self._may_keep_only(_without(found, metadata), found):
            return _ColumnChoice(_without(found, metadata))
        is_exact = _sums_to_one(self._values(found), _EXACT_SUM_TOLERANCE)
        return _ColumnChoice(found, is_certain=is_exact and found != columns)

    def _summing_to_one(self, columns: list[int]) -> list[int] | None:
        """Return two or more of these columns that sum to 1 in the first rows, and all of them if possible."""
        in_range = [column for column in columns if _are_probabilities(self._sample[column])]
        fractions = [column for column in in_range if self._profiles[column].has_fractions]
        has_enough_rows = self._n_sample_rows >= MIN_ROWS_FOR_EVIDENCE
        for tolerance in (_EXACT_SUM_TOLERANCE, SUM_TOLERANCE):
            for pool in (in_range, fractions):
                if len(pool) > 1 and _sums_to_one(self._values(pool), tolerance):
                    return pool
            if len(fractions) > 2 and (has_enough_rows or tolerance == SUM_TOLERANCE):
                is_class = _subset_summing_to_one(self._values(fractions), tolerance)
                if is_class is not None:
                    return [column for column, is_kept in zip(fractions, is_class, strict=True) if is_kept]
        return None

    def _lone_score(self, columns: list[int]) -> int | None:
        """Return the only score of a binary classifier, if one column is named like it and no other could be one."""
        pattern = column_names.LONE_LOGIT if self._options.logits else column_names.LONE_PROBABILITY
        plainly_named = [column for column in columns if pattern.fullmatch(self._names[column])]
        named = plainly_named or [column for column in columns if column_names.SCORE.fullmatch(self._names[column])]
        if len(named) != 1 or not self._may_keep_only(named, columns):
            return None
        [score] = named
        if plainly_named:
            return score
        for column in _without(columns, named):
            differs_in_sign = self._is_never_negative(column) and not self._is_never_negative(score)
            has_enough_rows = self._n_sample_rows >= MIN_ROWS_FOR_EVIDENCE
            is_whole = self._profiles[score].has_fractions and not self._profiles[column].has_fractions
            if not (self._is_metadata(column) or is_whole or (differs_in_sign and has_enough_rows)):
                return None
        return score

    def _without_metadata(self, columns: list[int]) -> list[int]:
        """Leave out the columns that are unlike scores, so long as enough are left for the known classes."""
        kept = _without(columns, [column for column in columns if self._is_metadata(column)])
        fractions = [column for column in kept if self._profiles[column].has_fractions]
        if fractions:
            # A column of whole numbers amid the scores may be a masked class, and dropping it would shift the others.
            whole = [column for column in _without(kept, fractions) if not self._is_known_class(column)]
            self._refuse_whole_numbers([*fractions, *(each for each in whole if fractions[0] < each < fractions[-1])])
            kept = _without(kept, whole)
        else:
            self._refuse_whole_numbers(kept)
        kept = self._without_unsigned_extras(kept)
        return kept if kept and self._may_keep_only(kept, columns) else columns

    def _without_unsigned_extras(self, columns: list[int]) -> list[int]:
        """Leave out columns that are never negative, if they are beyond the known classes and those have signs."""
        unsigned = [column for column in columns if self._is_never_negative(column)]
        if not unsigned:
            return columns
        known = self._known()
        named = [column for column in columns if self._is_known_class(column)]
        classes = named or columns[: known.min_count]
        extras = _without(columns, classes)
        if len(classes) < max(2, known.min_count) or not set(extras) <= set(unsigned):
            return columns
        is_clear = self._n_sample_rows >= MIN_ROWS_FOR_EVIDENCE and set(classes).isdisjoint(unsigned)
        return classes if is_clear or (known.is_complete and named) else columns

    def _is_metadata(self, column: int) -> bool:
        """Tell whether a column is mostly empty, or is like metadata in name and values. No label may name it."""
        is_mostly_empty = np.isnan(self._sample[column]).mean() > 0.5
        is_whole = not self._profiles[column].has_fractions
        if self._is_named_like_metadata(column):
            is_unlike_scores = is_whole or is_mostly_empty or (self._is_never_negative(column) and self._signs_matter)
        else:
            is_unlike_scores = is_mostly_empty
        return bool(is_unlike_scores) and not self._is_known_class(column)

    def _refuse_whole_numbers(self, columns: list[int]) -> None:
        """Refuse a column of whole numbers that is unlike the others, since it may be the labels or the ids."""
        whole = [column for column in columns if not self._profiles[column].has_fractions]
        if self._options.probabilities:  # The sum of each row will show whether a column of 0s and 1s is a class.
            doubtful = [column for column in whole if not self._profiles[column].has_only_bits]
        elif len(whole) < len(columns):
            doubtful = whole
        elif self._table.survey.n_rows > 2:
            doubtful = [column for column in whole if self._profiles[column].is_increasing]
        else:
            doubtful = []
        if 0 < len(doubtful) < len(columns):
            raise ValueError(
                f"{self._table.path}: {listing(self._table.names(doubtful))} holds only whole numbers, so it may not "
                "be a class. Say what it is with --label-column or --id-column, or name the score columns with "
                "--score-columns."
            )

    def _refuse_broken_pattern(self, columns: list[int]) -> None:
        """Refuse names that mostly share an affix, if the others can be neither left out nor confirmed as classes."""
        names = self._table.names(columns)
        if class_names_in(names) != names:
            return
        for family in find_families(names):
            if not family.is_certainly_scores and 2 * len(family.classes) < len(columns):
                continue
            others = [column for index, column in enumerate(columns) if index not in family.classes]
            unexplained = [column for column in others if not self._is_known_class(column)]
            if unexplained:
                raise ValueError(
                    f"{self._table.path}: {listing(self._table.names(unexplained))} is not named like the other score "
                    f"columns. {NAME_THE_SCORES}."
                )

    def _refuse_probabilities_beside_others(self, columns: list[int]) -> None:
        """Refuse supposed logits of which some, but not all, sum to 1. Those are probabilities."""
        if len(columns) < 3 or self._n_sample_rows < MIN_ROWS_FOR_EVIDENCE:
            return
        found = self._summing_to_one(columns)
        if found is not None and len(found) < len(columns):
            raise ValueError(
                f"{self._table.path}: {listing(self._table.names(found))} sum to 1, so they seem to be probabilities, "
                f"and {listing(self._table.names(_without(columns, found)))} seems to be no class. Pass "
                "--probabilities, or name the logits with --score-columns."
            )

    def _may_keep_only(self, kept: list[int], columns: list[int]) -> bool:
        """Tell whether every known class still has a column, if only some are kept. One column serves two classes."""
        left_out = _without(columns, kept)
        if not left_out:
            return True
        return max(len(kept), 2) >= self._known().min_count and not any(map(self._is_known_class, left_out))

    def _is_known_class(self, column: int) -> bool:
        return label_key(self._table.header[column]) in self._known().names

    def _is_named_like_metadata(self, column: int) -> bool:
        name = self._names[column]
        return bool(column_names.METADATA.fullmatch(name) or column_names.SUBSET_FLAG.fullmatch(name))

    def _is_never_negative(self, column: int) -> bool:
        return not (self._sample[column] < 0).any()

    def _values(self, columns: list[int]) -> NDArray[np.float64]:
        """Return those of the first rows that have a number in each of these columns."""
        values = np.column_stack([self._sample[column] for column in columns])
        return values[~np.isnan(values).any(axis=1)]

    @cached_property
    def _signs_matter(self) -> bool:
        """Whether a column that is never negative stands out. It does not among logits that are all positive."""
        if self._options.probabilities or not all(map(self._is_never_negative, self._all_columns)):
            return True
        return self._known().is_complete

    @property
    def _n_sample_rows(self) -> int:
        return len(self._sample[self._all_columns[0]])

    @cached_property
    def _sample(self) -> dict[int, NDArray[np.float64]]:
        """The values of each column in the first rows, with NaN where a cell is not a number."""
        columns = self._all_columns
        n_wanted = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(columns), MIN_ROWS_FOR_EVIDENCE))
        cells: dict[int, list[str]] = {column: [] for column in columns}
        for chunk in self._table.chunks(columns):
            chunk = chunk.take(range(min(len(chunk), n_wanted)))
            for column in columns:
                cells[column] += chunk.texts(column)
            n_wanted -= len(chunk)
            if not n_wanted:
                break
        return {column: parse_numbers(texts) for column, texts in cells.items()}


def _without(columns: list[int], left_out: Iterable[int]) -> list[int]:
    left_out = set(left_out)
    return [column for column in columns if column not in left_out]


def _are_probabilities(values: NDArray[np.float64]) -> bool:
    """Tell whether most of a column is filled, and only with numbers from 0 to 1."""
    numbers = values[~np.isnan(values)]
    return 2 * len(numbers) > len(values) and bool(((numbers >= 0) & (numbers <= MAX_PROBABILITY)).all())


def _sums_to_one(values: NDArray[np.float64], tolerance: float) -> bool:
    return len(values) > 0 and bool((np.abs(values.sum(axis=1) - 1) <= tolerance).all())


def _subset_summing_to_one(values: NDArray[np.float64], tolerance: float) -> NDArray[np.bool_] | None:
    """Return a mask of two or more columns that sum to 1 in every row, or None if there seem to be none."""
    n_rows, n_columns = values.shape
    if n_rows < 2:
        return None
    excess = values.sum(axis=1, keepdims=True) - 1
    is_excess = (np.abs(values - excess) <= tolerance).all(axis=0)
    if is_excess.any():
        is_class = np.arange(n_columns) != np.flatnonzero(is_excess)[-1]
    elif n_rows > n_columns:
        # Solve for the weights that make each row's sum 1. They are 1 for a class, and 0 for any other column.
        varies = np.ptp(values, axis=0) > 0
        weights = np.linalg.lstsq(values * varies, np.ones(n_rows), rcond=None)[0]
        is_class = weights > 0.5
    else:
        return None
    if is_class.sum() < 2 or not _sums_to_one(values[:, is_class], tolerance):
        return None
    # A class that is hardly ever likely adds too little to the sum to show in it.
    is_rare_class = (np.median(values, axis=0) <= _EXACT_SUM_TOLERANCE) & (values.max(axis=0) <= SUM_TOLERANCE)
    return is_class | is_rare_class
