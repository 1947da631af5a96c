"""What the headers of score columns say about their classes."""

import re
from collections import Counter

from skprobe.files.numbers import whole_number

_WORD = r"(?:log[ _]?)?(?:logits?|probabilit(?:y|ies)|prob[as]?|scores?|\.?pred|class|p)"
_PROBABILITY = re.compile(r"^(?!log).*prob|^p[\W_\d]", re.IGNORECASE)
_AFFIXED = (
    re.compile(rf"(?P<affix>{_WORD}) ?[(\[](?:y ?= ?)?(?P<name>.+)[)\]]", re.IGNORECASE),
    re.compile(rf"(?P<affix>{_WORD})[ _.:]+(?P<name>.+)", re.IGNORECASE),
    re.compile(rf"(?P<name>.+?)[ _.:]+(?P<affix>{_WORD})", re.IGNORECASE),
    re.compile(r"(?P<affix>\D*?)(?P<name>(?:(?<![^\W_])-)?\d{1,9})"),
)


def class_titles(titles: list[str]) -> list[str]:
    """The headers less what they all share: "p_cat" and "P(cat)" name cat, and "logit3" names 3."""
    for pattern in _AFFIXED:
        matches = [match for title in titles if (match := pattern.fullmatch(title))]
        if len(matches) == len(titles) and len({match["affix"].casefold() for match in matches}) == 1:
            names = [match["name"] for match in matches]
            return names if names == titles else class_titles(names)
    return titles


def odd_ones_out(titles: list[str]) -> list[str]:
    """The headers that break a pattern of the others, as "loss" does beside "logit_0" and "logit_1"."""
    if class_titles(titles) != titles or None not in map(whole_number, titles):
        return []
    for pattern in _AFFIXED:
        affixes = [match["affix"].casefold() if (match := pattern.fullmatch(title)) else None for title in titles]
        for affix, count in Counter(affix for affix in affixes if affix is not None).most_common(1):
            is_plain = "logit" in affix or "prob" in affix  # Then any number of other columns are odd.
            if count >= (2 if is_plain else max(2, len(titles) / 2)):
                return [title for title, own in zip(titles, affixes, strict=True) if own != affix]
    return []


def of_other_kind(titles: list[str], logits: bool) -> list[str]:
    """Where each class has a column of logits and one of probabilities, those that were not asked for."""
    of_logits = [title for title in titles if "logit" in title.casefold()]
    of_probabilities = [title for title in titles if _PROBABILITY.search(title)]
    if len(of_logits) < 2 or class_titles(of_logits) != class_titles(of_probabilities):
        return []
    return of_probabilities if logits else of_logits
