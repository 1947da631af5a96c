"""What the header of a table says: which class each column of scores stands for, and whether two headers agree.

The header of a score file and the column names of a DataFrame are read by the same rules.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from skprobe.labels.matching import label_key, label_text, normalised, truth_value, whole_number
from skprobe.messages import listing, warn

_SCORE_WORD = r"(?:log[ _]?)?(?:logits?|probabilit(?:y|ies)|prob[as]?|scores?|\.?pred|class|p)"
# Each pattern splits a column's name into the name of a class and an affix: "P(cat)", "p_cat", "cat_logit" and "z3".
_AFFIX_PATTERNS = (
    re.compile(rf"(?P<affix>{_SCORE_WORD}) ?[(\[](?:y ?= ?)?(?P<name>.+)[)\]]", re.IGNORECASE),
    re.compile(rf"(?P<affix>{_SCORE_WORD})[ _.:]+(?P<name>.+)", re.IGNORECASE),
    re.compile(rf"(?P<name>.+?)(?<![ _.:])[ _.:]++(?P<affix>{_SCORE_WORD})", re.IGNORECASE),
    re.compile(r"(?P<affix>\D*?)(?P<name>(?:(?<![^\W_])-)?\d{1,9})"),
)
_MAX_AFFIXED_LENGTH = 256  # A longer name is taken whole, which bounds the time that the patterns can take.
# "p_0" and "class_0" name the class 0, but "0", "pred_0" and "logit_0" may be the first column of any table.
NAMES_A_CLASS = re.compile(r"p(?!red)|class|\.pred", re.IGNORECASE)
_LABEL_WORD = r"(?:y[ _]true|true[ _]label|is|y|labels?|targets?|true|truth|class|actual|one[ _]?hot)"
_LABEL_AFFIX = re.compile(rf"^{_LABEL_WORD}(?:[ _.:=]+|(?=\d))|[ _.]{_LABEL_WORD}$", re.IGNORECASE)


@dataclass(frozen=True)
class Family:
    """Columns whose names share an affix, as "logit_cat" and "logit_dog" do."""

    affix: str  # In lower case.
    classes: dict[int, str]  # The index of each member among the names, and the rest of its name.

    @property
    def is_certainly_scores(self) -> bool:
        """Whether the affix says that these are logits or probabilities. "z0, z1" and "f1_score" may be anything."""
        return "logit" in self.affix or re.search(r"prob(?!e|l)", self.affix) is not None


def class_names_in(names: list[str]) -> list[str]:
    """Return the names of score columns without the affixes that they all share.

    >>> class_names_in(["p_cat", "p_dog"]), class_names_in(["logit3", "logit4"]), class_names_in(["p_cat", "dog"])
    (['cat', 'dog'], ['3', '4'], ['p_cat', 'dog'])
    """
    for pattern in _AFFIX_PATTERNS:
        families = _families_by(pattern, names)
        if len(families) == 1 and len(families[0].classes) == len(names):
            classes = list(families[0].classes.values())
            return classes if classes == names else class_names_in(classes)
    return names


def find_families(names: list[str]) -> list[Family]:
    """Return the families of two or more among some names, the largest first. No name is in two of them."""
    families = [family for pattern in _AFFIX_PATTERNS for family in _families_by(pattern, names)]
    families.sort(key=lambda family: -len(family.classes))
    found = []
    taken: set[int] = set()
    for family in families:
        if len(family.classes) > 1 and taken.isdisjoint(family.classes):
            found.append(family)
            taken.update(family.classes)
    return found


def header_of(table: object) -> list[str] | None:
    """Return the column names of a pandas or polars DataFrame, or the name of a Series. Other values have none."""
    shape = getattr(table, "shape", ())
    if len(shape) == 2 and hasattr(table, "columns"):
        # The columns of a pivot table are tuples, whose last part tells them apart.
        return [label_text(name[-1] if isinstance(name, tuple) else name) for name in table.columns]
    if len(shape) == 1 and hasattr(table, "to_frame") and getattr(table, "name", None) is not None:
        return header_of(table.to_frame())
    return None


def header_classes(header: Sequence[str] | None) -> list[str] | None:
    """Return the class that each column names, or None if there is no header, or it only counts the columns from 0.

    >>> header_classes(["p_owl", "p_cat"]), header_classes(["z1", "z0"]), header_classes(["col0", "col1"])
    (['owl', 'cat'], ['1', '0'], None)
    """
    if header is None:
        return None
    names = class_names_in(list(header))
    if len(set(names)) < len(names):
        return None
    is_one_named_class = len(header) == 1 and NAMES_A_CLASS.match(header[0]) is not None
    if counts_from(names, 0) and not is_one_named_class:
        return None
    return names


def without_label_affix(name: str) -> str:
    """Return the name of a column of labels without a word such as "label" or "is" before or after it.

    >>> without_label_affix("is_cat"), without_label_affix("cat_true"), without_label_affix("p_cat")
    ('cat', 'cat', 'p_cat')
    """
    return _LABEL_AFFIX.sub("", name, count=1)


def without_shared_words(names: Sequence[str]) -> list[str]:
    """Return the names without the words that they all start or end with. The rest may be a class's name.

    >>> without_shared_words(["bert_cat_v2", "bert_sea_lion_v2"])
    ['cat', 'sea lion']
    """
    words = [re.split(r"[ _.:]+", name) for name in names]
    for end in (0, -1):
        while all(len(each) > 1 and each[end] == words[0][end] for each in words):
            for each in words:
                del each[end]
    return [" ".join(each) for each in words]


def counts_from(names: Sequence[str], start: int) -> bool:
    """Tell whether the names are consecutive whole numbers from `start`."""
    return all(whole_number(name) == number for number, name in enumerate(names, start))


def are_numbers(names: Sequence[str]) -> bool:
    """Tell whether every name is a whole number."""
    return all(whole_number(name) is not None for name in names)


def indices_of(wanted: Sequence[object], names: Sequence[str]) -> list[int] | None:
    """Return the index in `names` of each wanted class, or None unless both lists name the same classes."""
    texts = [label_text(name) for name in wanted]
    for key, spellings in ((str, texts), (_class_key, texts), (_class_key, class_names_in(texts))):
        indices = {key(name): index for index, name in enumerate(names)}
        keys = [key(name) for name in spellings]
        if len(indices) == len(names) == len(keys) and set(indices) == set(keys):
            return [indices[each] for each in keys]
    return None


def header_order(classes: Sequence[object], header: Sequence[str] | None) -> list[int]:
    """Return, for each column, the index of its class in `classes`.

    If the header does not name these classes, or only counts the columns, the classes are taken as they stand. A single
    score stands for two columns, of which it is the second.

    >>> header_order(["cat", "owl"], ["p_owl", "p_cat"]), header_order(["cat", "owl"], ["left", "right"])
    ([1, 0], [0, 1])
    """
    unchanged = list(range(len(classes)))
    names = header_classes(header)
    if names is None or counts_from(names, 1):
        return unchanged
    texts = [label_text(name) for name in classes]
    if len(names) == 1:
        scores_first_class = len(texts) == 2 and _class_key(names[0]) == _class_key(texts[0])
        return [1, 0] if scores_first_class else unchanged
    columns = indices_of(texts, names)
    if columns is None:
        return unchanged
    return sorted(unchanged, key=columns.__getitem__)


def check_header(header: Sequence[str] | None, classes: Sequence[object] | None) -> None:
    """Refuse a header that puts one of the `classes` of a fit in another column than the fit had it in."""
    if header is None or classes is None:
        return
    texts = [label_text(name) for name in classes]
    names = class_names_in(list(header))
    is_reordered = header_order(texts, header) != list(range(len(texts)))
    if is_reordered or (len(names) > 1 and _has_moved_class(texts, names)):
        raise ValueError(
            f"The columns {listing(header)} and the classes {listing(classes)} are in different orders. Give X the "
            "same order of columns as in the fit."
        )


def check_same_scores(expected: Sequence[str], found: Sequence[str]) -> None:
    """Refuse two headers of scores that put a class in different columns, and warn if they name other classes."""
    before = class_names_in(list(expected))
    after = class_names_in(list(found))
    indices = indices_of(before, after)
    if indices == list(range(len(before))):
        return
    if indices is not None or _has_moved_class(before, after):
        raise _reordered(expected, found)
    if not are_numbers(before) and not are_numbers(after):
        _warn_of_other_names(expected, found)


def check_same_inputs(expected: Sequence[str] | None, found: Sequence[str] | None) -> None:
    """Refuse two headers of a model's inputs that have a name in different columns, and warn if they differ at all."""
    if expected is None or found is None or list(expected) == list(found):
        return
    if _has_moved_name(expected, found):
        raise _reordered(expected, found)
    _warn_of_other_names(expected, found)


def _reordered(expected: Sequence[str], found: Sequence[str]) -> ValueError:
    # The last sentence is scikit-learn's for the same mistake.
    return ValueError(
        f"X has the columns {listing(found)}, but the fit had {listing(expected)}. Feature names must be in the same "
        "order as they were in fit."
    )


def _warn_of_other_names(expected: Sequence[str], found: Sequence[str]) -> None:
    warn(
        f"X has the columns {listing(found)}, but the fit had {listing(expected)}. They are matched by position. "
        "If that is right, name them alike to end this warning."
    )


def _class_key(name: str) -> str | int:
    """Return what all spellings of a class have in common. True counts as 1, and false as 0."""
    truth = truth_value(name)
    return label_key(name) if truth is None else truth


def _has_moved_class(expected: Sequence[str], found: Sequence[str]) -> bool:
    """Tell whether a class has different columns. Numbers do not count, as one list may start at 0 and one at 1."""
    if are_numbers(expected) or are_numbers(found):
        return False
    return _has_moved_name([normalised(name) for name in expected], [normalised(name) for name in found])


def _has_moved_name(expected: Sequence[str], found: Sequence[str]) -> bool:
    present = set(found)
    return any(name != other and name in present for name, other in zip(expected, found, strict=False))


def _families_by(pattern: re.Pattern[str], names: list[str]) -> list[Family]:
    members: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(names):
        match = pattern.fullmatch(name) if len(name) <= _MAX_AFFIXED_LENGTH else None
        if match:
            members[match["affix"].casefold()][index] = match["name"]
    return [Family(affix, classes) for affix, classes in members.items()]
