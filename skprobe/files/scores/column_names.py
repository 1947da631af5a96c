"""What the name of a column says: which class it scores, or that it holds no scores at all.

The patterns in capitals match normalised names, which are in lower case and have spaces in place of underscores.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

# The predicted class.
PREDICTION = re.compile(
    r"(y ?|\.)?pred(ict(ed|ions?)?|s)?( (labels?|class(es)?|y|id|idx|index|name|category))?|y ?hat|argmax|top ?1( \w+)?"
    r"|(label|class) pred(icted)?"
)
# The index that pandas or R writes. It may have no name at all.
INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|level \d+|#|\.\.\.1|\.row")
# The highest probability of a row.
CONFIDENCE = re.compile(r"conf(idence)?|max prob(ability)?")
# A model's output. Some of these, such as "score", may also be classes.
SCORE = re.compile(
    r".*\b(logits?|log odds|prob[as]?|probability)\b.*|(\w+ )?(scores?|margin)|(y )?pred(iction)?|output|decision.*"
)
# The only logit or probability of a binary classifier.
LONE_LOGIT = re.compile(r"logits?|log odds")
LONE_PROBABILITY = re.compile(r"prob[as]?|probabilit(y|ies)")
# Something that is often recorded beside scores. Most of these may also be classes.
METADATA = re.compile(
    r"((sample|class|row|instance) )?(weights?|wt?|loss(es)?|nll|entropy|uncertainty|variance|std|temperature|threshold"
    r"|latency|duration|time(stamp)?|age|epoch|fold|seed|split|step|batch)"
    r"|(.+ )?(latency|elapsed|runtime)( s| time)?|.+ \(?(ms|secs?|seconds)\)?"
)
# Whether a row belongs to a part of the data.
SUBSET_FLAG = re.compile(r"(is|in) (train(ing)?|test|val(id(ation)?)?|holdout|ood)")

_SCORE_WORD = r"(?:log[ _]?)?(?:logits?|probabilit(?:y|ies)|prob[as]?|scores?|\.?pred|class|p)"
# Each pattern splits a column's name into the name of a class and an affix: "P(cat)", "p_cat", "cat_logit" and "z3".
_AFFIX_PATTERNS = (
    re.compile(rf"(?P<affix>{_SCORE_WORD}) ?[(\[](?:y ?= ?)?(?P<name>.+)[)\]]", re.IGNORECASE),
    re.compile(rf"(?P<affix>{_SCORE_WORD})[ _.:]+(?P<name>.+)", re.IGNORECASE),
    re.compile(rf"(?P<name>.+?)(?<![ _.:])[ _.:]++(?P<affix>{_SCORE_WORD})", re.IGNORECASE),
    re.compile(r"(?P<affix>\D*?)(?P<name>(?:(?<![^\W_])-)?\d{1,9})"),
)
_MAX_AFFIXED_LENGTH = 256  # A longer name is taken whole, which bounds the time that the patterns can take.
_PROBABILITY_AFFIX = re.compile(r"^(?!log).*prob|^p[\W_\d]", re.IGNORECASE)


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


def of_other_kind(names: list[str], logits: bool) -> list[str]:
    """Where each class has a column of logits and a column of probabilities, return those that were not asked for."""
    of_logits = [name for name in names if "logit" in name.casefold()]
    of_probabilities = [name for name in names if _PROBABILITY_AFFIX.search(name)]
    if len(of_logits) < 2 or class_names_in(of_logits) != class_names_in(of_probabilities):
        return []
    return of_probabilities if logits else of_logits


def _families_by(pattern: re.Pattern[str], names: list[str]) -> list[Family]:
    members: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(names):
        match = pattern.fullmatch(name) if len(name) <= _MAX_AFFIXED_LENGTH else None
        if match:
            members[match["affix"].casefold()][index] = match["name"]
    return [Family(affix, classes) for affix, classes in members.items()]
