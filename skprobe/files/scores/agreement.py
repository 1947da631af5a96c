"""Check a reading of the scores against what else the file says: its predictions, labels and headers."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from skprobe.files.labels import label_key
from skprobe.files.numbers import whole_number
from skprobe.files.options import ScoreOptions
from skprobe.files.scores.base import ScoreFile
from skprobe.files.scores.cells import CHOOSE
from skprobe.files.scores.columns import Columns, class_index, spelled
from skprobe.files.tables import folded
from skprobe.messages import listing, warn

_SAMPLE_ROWS = 20_000
_SAMPLE_VALUES = 2**22
_MOST_DISAGREEMENT = 0.2  # Rounding, or a rule such as a class prior, changes fewer predictions than this.
_FEW_ROWS = 20
_ROUNDING = 2e-3  # Of a sum of probabilities.

_SCORE = re.compile(
    r".*\b(logits?|log odds|prob[as]?)\b.*|(\w+ )?(scores?|margin)|(y )?pred(iction)?|output|decision.*"
)
_NO_CLASS = re.compile(
    r"((sample|class|row|instance) )?(weights?|wt?|loss(es)?|nll|entropy|uncertainty|variance|std|temperature|threshold"
    r"|latency|duration|time(stamp)?|age|epoch|fold|seed)"
    r"|(.+ )?(latency|elapsed|runtime)( s| time)?|.+ \(?(ms|secs?|seconds)\)?"
)


def check_not_confidence(file: ScoreFile, options: ScoreOptions) -> None:
    """One column must score the same class in every row, and not whichever was predicted."""
    if file.width > 1:
        return
    if file.predicted is not None:
        scores, predicted = _sample(file)
        n_predicted = len(set(predicted))
        least = 1 / max(n_predicted, 2) if options.probabilities else 0
        if n_predicted > 1 and scores.min() >= least and not _has_thresholds(scores[:, 0], predicted, options):
            raise ValueError(
                f"{file.path}: the score seems to be the confidence in the class that {file.predicted.name!r} gives, "
                "but calibrators need one column a class. Save them all. With two classes, the second's probability "
                "will do: the confidence where that class is predicted, and 1 less it elsewhere."
            )
    elif options.probabilities and file.n_rows >= _FEW_ROWS and all((part >= 0.5).all() for part in file.scores()):
        warn(
            f"{file.path}: no score is under 0.5. They are read as one class's probability. If they are the "
            "confidence in whichever class was predicted, give one column a class instead."
        )


def check_not_beside_probabilities(file: ScoreFile, options: ScoreOptions) -> None:
    """Where some columns sum to 1 in every row, the others are no classes."""
    if file.titles is None or file.titles_are_classes or options.score_columns:
        return
    if file.width < 3 or file.n_rows < _FEW_ROWS:
        return
    scores = next(file.scores())
    is_extra = (scores.min(axis=0) < 0) | (scores.max(axis=0) > 1)
    excess = scores[:, ~is_extra].sum(axis=1, keepdims=True) - 1
    if (np.abs(excess) > _ROUNDING).any():
        is_excess = (np.abs(scores - excess) <= _ROUNDING).all(axis=0)
        if not is_excess.any():
            return
        is_extra[is_excess.argmax()] = True
    is_rare_class = (np.abs(scores[:, is_extra]) <= _ROUNDING).mean(axis=0) > 0.5
    if not is_rare_class.all() and (~is_extra).sum() > 1:
        titles = np.array(file.titles)
        raise ValueError(
            f"{file.path}: {listing(titles[~is_extra])} sum to 1, so {listing(titles[is_extra])} is no class. "
            f"{CHOOSE}{', and pass --probabilities' if options.logits else ''}."
        )


def check_predictions(file: ScoreFile, columns: Columns, labels: Sequence[str], options: ScoreOptions) -> None:
    """`labels` are the distinct ones, if there are any."""
    if file.predicted is None or not file.predicted.is_certain:
        return
    scores, predicted = _sample(file)
    if file.width == 1:
        scores = np.hstack([1 - scores if options.probabilities else np.zeros_like(scores), scores])
    scores = scores[:, columns.order]
    is_clear = (scores == scores.max(axis=1, keepdims=True)).sum(axis=1) == 1
    claimed = _claimed_classes(file, columns, predicted, labels)
    kept = is_clear if claimed is None else is_clear & (claimed >= 0)
    if not kept.any():
        return
    compare = _compare_two if len(columns.order) == 2 else _compare_many
    share, moves = compare(scores[kept], predicted[kept], None if claimed is None else claimed[kept])
    name = file.predicted.name
    aside = f"If {name!r} comes from elsewhere, remove it"
    if moves:
        raise ValueError(f"{file.path}: {name!r} contradicts the scores: {_other_order(file, columns, moves)} {aside}.")
    fault = f"{file.path}: {name!r} is not the class that the scores favour in {share:.1%} of the rows."
    if share > _MOST_DISAGREEMENT and not options.score_columns:
        raise ValueError(f"{fault} Check that there is one score column a class, and no other. {aside}.")
    if share:
        warn(f"{fault} It is not used. Check that the scores are those of the classes.")


def check_labels(file: ScoreFile, columns: Columns, y: np.ndarray, top: np.ndarray) -> None:
    """No network is wrong so regularly as one whose columns are taken for the wrong classes."""
    moves = _exchanges(y, top)
    gain = np.mean([moves.get(label, label) for label in y.tolist()] == top) - np.mean(y == top) if moves else 0
    if moves and len(y) >= 10 * len(moves) and gain > 0.1 + 3 / np.sqrt(len(y)):
        warn(f"{file.path}: the labels contradict the scores: {_other_order(file, columns, moves)}")


def check_titles(file: ScoreFile, columns: Columns, options: ScoreOptions, names: Sequence[Any]) -> None:
    """Any column of fractions may be logits, so it must be called like a class, or by one of the classes' `names`."""
    doubtful = _unconfirmed(file, columns, options, names).values()
    scores = [title for title in doubtful if _SCORE.fullmatch(folded(title))]
    has_other = any(_NO_CLASS.fullmatch(folded(title)) for title in doubtful)
    if scores and (has_other or len(doubtful) == file.width == 2) and not _are_paired(scores):
        raise _no_class(file, scores[0])


def check_unlabelled_columns(
    file: ScoreFile, columns: Columns, options: ScoreOptions, labels: Sequence[str], y: np.ndarray
) -> None:
    doubtful = _unconfirmed(file, columns, options, labels)
    absent = [title for column, title in doubtful.items() if column not in y]
    odd = [title for title in doubtful.values() if _NO_CLASS.fullmatch(folded(title))]
    if both := [title for title in odd if title in absent]:
        raise _no_class(file, both[0])
    if absent:
        warn(f"{file.path}: no row is labelled {listing(absent)}. If that is no class, choose with --score-columns.")
    elif odd:
        warn(f"{file.path}: {listing(odd)} is read as a class. If it is none, choose with --score-columns.")


def _unconfirmed(file: ScoreFile, columns: Columns, options: ScoreOptions, names: Sequence[Any]) -> dict[int, str]:
    """The headers that only their numbers make a class. Probabilities prove themselves by their sum."""
    if options.probabilities or options.score_columns or file.titles_are_classes:
        return {}
    known = {label_key(str(name)) for name in (*names, *((options.classes and columns.names) or ()))}
    return {column: title for column, title in enumerate(columns.titles or ()) if label_key(title) not in known}


def _no_class(file: ScoreFile, title: str) -> ValueError:
    return ValueError(
        f"{file.path}: {listing(file.titles or ())} would each be read as a class, but {title!r} is not called like "
        f"one, and no label names it. {CHOOSE}."
    )


def _are_paired(titles: list[str]) -> bool:
    """As "cat margin" and "dog margin" are, and "logit" and "prob" are not."""
    words = [set(folded(title).split()) for title in titles]
    return len(words) > 1 and all(len(each) > 1 for each in words) and bool(set.intersection(*words))


def _sample(file: ScoreFile) -> tuple[np.ndarray, np.ndarray]:
    """The scores and predictions of evenly spaced rows that have both."""
    assert file.predicted is not None
    stride = math.ceil(file.n_rows / max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // file.width)))
    scores = np.concatenate([part[::stride].copy() for part in file.scores()])
    predicted = np.concatenate([part[::stride].astype(str) for part in file.predicted.chunks()])
    kept = (predicted != "") & ~np.isnan(scores).any(axis=1)
    return scores[kept], predicted[kept]


def _has_thresholds(scores: np.ndarray, predicted: np.ndarray, options: ScoreOptions) -> bool:
    """Whether each prediction has a range of scores to itself, in more rows than chance would give it."""
    groups = [scores[predicted == text] for text in set(predicted)]
    ranges = sorted((group.min(), group.max()) for group in groups)
    if any(low < high for (_, high), (low, _) in pairwise(ranges)):
        return False
    return bool(options.score_columns) or math.comb(len(scores), min(3, *map(len, groups))) > 100


def _claimed_classes(
    file: ScoreFile, columns: Columns, predicted: np.ndarray, labels: Sequence[str]
) -> np.ndarray | None:
    """Each prediction's class, or -1. None if the predictions call the classes otherwise than the labels do."""
    index = class_index(file, columns)
    distinct, inverse = np.unique(predicted, return_inverse=True)
    texts = spelled(distinct.tolist(), index, len(columns.order))
    found = np.array([each[0] if len(each := index.candidates(text)) == 1 else -1 for text in texts], np.intp)
    if not index.is_numbered and all(whole_number(text) in range(len(columns.order)) for text in texts):
        return None  # They may be the columns' numbers, where the classes are called by other ones.
    if not any(map(index.is_name, texts)):
        labels_are_names = any(whole_number(label) is None for label in spelled(labels, index, len(columns.order)))
        counts_from_one = len(columns.order) in map(whole_number, texts)
        if labels_are_names or counts_from_one or (columns.names and not labels):
            return None
    return found[inverse] if (found[inverse] >= 0).sum() > 0.8 * len(inverse) else None


def _compare_many(
    scores: np.ndarray, predicted: np.ndarray, claimed: np.ndarray | None
) -> tuple[float, dict[int, int]]:
    """The share of rows that disagree, and any exchange of classes that would explain them."""
    top = scores.argmax(axis=1)
    if claimed is None:
        numbers = np.unique(predicted, return_inverse=True)[1]
        usual = _usual_tops(numbers, top)
        return float(np.mean([usual[number] for number in numbers.tolist()] != top)), {}
    share = float(np.mean(claimed != top))
    moves = _exchanges(claimed, top, closed=False)
    left = np.mean([moves.get(each, each) for each in claimed.tolist()] != top)
    return share, moves if len(moves) > 1 and 10 * left < share else {}


def _compare_two(scores: np.ndarray, predicted: np.ndarray, claimed: np.ndarray | None) -> tuple[float, dict[int, int]]:
    """The same for two classes, whose predictions may have any threshold."""
    if claimed is None and len(set(predicted)) > 2:  # One may mean "unsure".
        return 0, {}
    margins = scores[:, 1] - scores[:, 0]
    is_second = predicted == predicted[0] if claimed is None else claimed == 1
    errors = _fewest_errors(margins, is_second)
    errors_if_swapped = _fewest_errors(-margins, is_second)
    if claimed is None:
        return min(errors, errors_if_swapped) / len(margins), {}
    is_swapped = 10 * errors_if_swapped < errors or (is_second != (margins > 0)).all()
    return errors / len(margins), {0: 1, 1: 0} if is_swapped else {}


def _fewest_errors(margins: np.ndarray, is_second: np.ndarray) -> int:
    """Of any threshold above which the second class is predicted. Rounded scores may tie across it."""
    ranked = is_second[np.lexsort((is_second, margins))]
    return int((~ranked).sum() + min(0, np.cumsum(np.where(ranked, 1, -1)).min()))


def _usual_tops(classes: np.ndarray, top: np.ndarray) -> dict[int, int]:
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for each, column in zip(classes.tolist(), top.tolist(), strict=True):
        counts[each][column] += 1
    return {each: counter.most_common(1)[0][0] for each, counter in counts.items()}


def _exchanges(classes: np.ndarray, top: np.ndarray, closed: bool = True) -> dict[int, int]:
    """The classes whose rows mostly favour another column, if no two favour the same. `closed`: among themselves."""
    usual = _usual_tops(classes, top)
    moves = {each: column for each, column in usual.items() if each != column}
    is_exchange = set(moves) == set(moves.values()) if closed else len(set(usual.values())) == len(usual)
    return moves if is_exchange and len(set(moves.values())) == len(moves) else {}


def _other_order(file: ScoreFile, columns: Columns, moves: dict[int, int]) -> str:
    names = columns.names or [str(number) for number in range(len(columns.order))]
    if file.width == 1:
        scored = columns.order.index(1)
        other = names[1 - scored]
        return (
            f"the column is read as the score of {names[scored]!r}, and seems to be that of {other!r}. If so, call "
            f"it {f'p_{other}'!r}, or pass --classes {names[scored]},{other}."
        )
    examples = [f"the column read as {names[column]!r} seems to be {names[each]!r}" for each, column in moves.items()]
    return f"{', '.join(examples[:3])}. If so, name the columns by their classes, in the file or with --classes."
