"""Turn the class names that a model brings into a distinct name for each logit column, with its aliases."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

# The name of each column, and the aliases of each column. Either is None if there are none.
Names = tuple[list[str] | None, list[list[str]] | None]

# A model has ImageNet's classes if this many of its 1,000 names agree. Each library spells a few in its own way.
_IMAGENET_AGREEMENT = 950


@dataclass(frozen=True)
class ModelNames:
    """A distinct name for each logit column, and for each column its aliases, such as synonyms or a WordNet id."""

    names: Sequence[str]
    aliases: Sequence[Sequence[str]] = ()


class _ImageNetClass(NamedTuple):
    wordnet_id: str
    synonyms: list[str]


def own_names(names: Sequence[str]) -> Names:
    """Return distinct names and their aliases, from the names that a model gives its columns.

    The placeholders of transformers ("LABEL_0", ...) count as no names. ImageNet's classes get the same names from
    every library. A name that several columns share gets the column's number added.
    """
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None, None
    if _are_imagenet_names(names):
        distinct, aliases = imagenet_names("imagenet-1k")
        return distinct, [_without_repeats([*known, name]) for known, name in zip(aliases, names, strict=True)]
    counts = Counter(names)
    if len(counts) == len(names):
        return list(names), None
    distinct = [name if counts[name] == 1 else f"{name} ({column})" for column, name in enumerate(names)]
    return distinct, [[name] for name in names]


def imagenet_names(subset: str) -> tuple[list[str], list[list[str]]]:
    """Return the names and aliases of the classes in one of timm's subsets of ImageNet.

    A class is named by its first synonym. Where two share that, as the two kinds of crane do, the WordNet id is added.
    """
    classes = _imagenet_classes(subset)
    counts = Counter(synonyms[0].casefold() for _, synonyms in classes)
    names = []
    aliases = []
    for wordnet_id, synonyms in classes:
        is_shared = counts[synonyms[0].casefold()] > 1
        names.append(f"{synonyms[0]} ({wordnet_id})" if is_shared else synonyms[0])
        aliases.append(_without_repeats([wordnet_id, *synonyms, ", ".join(synonyms)]))
    return names, aliases


def _are_imagenet_names(names: Sequence[str]) -> bool:
    if len(names) != 1000:
        return False
    n_agreeing = 0
    for name, known in zip(names, _imagenet_classes("imagenet-1k"), strict=False):
        first_synonym = name.split(",")[0].strip().casefold()
        if first_synonym in (known.synonyms[0].casefold(), known.wordnet_id):
            n_agreeing += 1
    return n_agreeing >= _IMAGENET_AGREEMENT


@cache
def _imagenet_classes(subset: str) -> list[_ImageNetClass]:
    """Return the classes of a subset of ImageNet. The list is empty without timm, which holds the tables."""
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        return []
    info = ImageNetInfo(subset)
    return [_ImageNetClass(key, info.label_name_to_description(key).split(", ")) for key in info.label_names()]


def _without_repeats(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))
