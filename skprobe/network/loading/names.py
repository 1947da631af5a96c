"""Give each logit column a name of its own, and list what else it goes by."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

# The names, and each one's aliases.
Names = tuple[list[str] | None, list[list[str]] | None]

_IMAGENET_AGREEMENT = 950  # Of 1,000 columns. Libraries spell a few classes in their own way.


def own_names(names: Sequence[str]) -> Names:
    """From the names that a model gives. ImageNet's come out the same from every library."""
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None, None
    table = _imagenet("imagenet-1k") if len(names) == 1000 else []
    agreeing = sum(
        name.split(",")[0].strip().casefold() in (lemmas[0].casefold(), wordnet_id)
        for name, (wordnet_id, lemmas) in zip(names, table, strict=False)
    )
    if agreeing >= _IMAGENET_AGREEMENT:
        distinct, aliases = imagenet_names("imagenet-1k")
        return distinct, [list(dict.fromkeys([*known, name])) for known, name in zip(aliases, names, strict=True)]
    counts = Counter(names)
    if len(counts) == len(names):
        return list(names), None
    distinct = [name if counts[name] == 1 else f"{name} ({column})" for column, name in enumerate(names)]
    return distinct, [[name] for name in names]


def imagenet_names(subset: str) -> tuple[list[str], list[list[str]]]:
    """Each class goes by its first synonym, with its WordNet id where two share that, as the cranes do."""
    table = _imagenet(subset)
    counts = Counter(lemmas[0].casefold() for _, lemmas in table)
    names = [lemmas[0] if counts[lemmas[0].casefold()] == 1 else f"{lemmas[0]} ({key})" for key, lemmas in table]
    return names, [list(dict.fromkeys([key, *lemmas, ", ".join(lemmas)])) for key, lemmas in table]


@cache
def _imagenet(subset: str) -> list[tuple[str, list[str]]]:
    """The WordNet id and synonyms of each class. Empty without timm, which holds the tables."""
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        return []
    info = ImageNetInfo(subset)
    return [(key, info.label_name_to_description(key).split(", ")) for key in info.label_names()]
