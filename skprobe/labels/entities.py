"""Read entities from tags such as "B-PER", "I-PER" and "O", and write the tags of one scheme in another.

A tag is a mark and a type. The mark says where the word stands in its entity:

| scheme | the only word | the first | one in the middle | the last |
|---|---|---|---|---|
| BIO, also called IOB2 | B | B | I | I |
| IOB1 | I | I | I | I |
| IO | I, or no mark | I | I | I |
| BIOES, also called BMES | S | B | I or M | E |
| BILOU | U | B | I | L |

IOB1 differs from IO in that B marks the first word of an entity which directly follows another of its type.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

Scheme = Literal["IO", "IOB1", "BIO", "BIOES", "BILOU"]

_OUTSIDE = ("O", "o", "0")  # Some models spell the tag of the words outside any entity with a zero.
_MARK_FIRST = re.compile(r"(?P<mark>[BIMESLU])(?:[-_](?P<type>.+))?", re.IGNORECASE)
_MARK_LAST = re.compile(r"(?P<type>.+)[-_](?P<mark>[BIMESLU])")
_OPENING_MARKS = ("B", "S", "U")
_CLOSING_MARKS = ("E", "L", "S", "U")
_MIN_IOB1_SHARE = 0.95  # Tags are IOB1 if this share of their entities begin by its rule. Real files have a few slips.


class Tag(NamedTuple):
    """The parts of a tag. `mark` is "O" outside any entity, and is empty for a tag that has none, such as "PER"."""

    mark: str
    type: str


class Entity(NamedTuple):
    """The words from `start` up to `stop`, which is not included."""

    type: str
    start: int
    stop: int


@lru_cache(maxsize=4096)
def split_tag(name: str) -> Tag:
    """Return the mark and the type of a tag.

    >>> split_tag("B-PER"), split_tag("PER_I")
    (Tag(mark='B', type='PER'), Tag(mark='I', type='PER'))
    """
    if name in _OUTSIDE:
        return Tag("O", "")
    match = _MARK_FIRST.fullmatch(name) or _MARK_LAST.fullmatch(name)
    if match is None:
        return Tag("", name)
    return Tag(match["mark"].upper(), match["type"] or "")


def are_entity_tags(class_names: Iterable[object] | None) -> bool:
    """Tell whether these classes mark entities. Parts of speech, for example, do not.

    They do if most of them have a mark. Without marks, they do if they are "O" and names of several letters.
    """
    names = [] if class_names is None else [str(name) for name in class_names]
    inside = [name for name in names if name not in _OUTSIDE]
    marks = [split_tag(name).mark for name in inside if split_tag(name).mark]
    if len(marks) > len(inside) / 2 and not {"B", "I"}.isdisjoint(marks):
        return True
    return "O" in names and bool(inside) and all(len(name) > 1 for name in inside)


def find_entities(tags: Iterable[object], texts: Iterable[object] | None = None) -> list[Entity]:
    """Return the entities in a sequence of tags, in any of the schemes.

    The tags may be those of many texts, one text after another. `texts` then names the text of each tag, and no entity
    runs from one text into the next. As in CoNLL's own evaluation, an entity needs no B to begin, and no E to end.

    >>> find_entities(["B-PER", "I-PER", "O", "I-LOC"])
    [Entity(type='PER', start=0, stop=2), Entity(type='LOC', start=3, stop=4)]
    """
    parts = [split_tag(str(tag)) for tag in tags]
    text_of = [None] * len(parts) if texts is None else list(texts)
    entities: list[Entity] = []
    open_entity = None  # The text and the type of the entity that the next word may continue.
    for index, (tag, text) in enumerate(zip(parts, text_of, strict=True)):
        if tag.mark == "O":
            open_entity = None
            continue
        if open_entity == (text, tag.type) and tag.mark not in _OPENING_MARKS:
            entities[-1] = entities[-1]._replace(stop=index + 1)
        else:
            entities.append(Entity(tag.type, index, index + 1))
        open_entity = None if tag.mark in _CLOSING_MARKS else (text, tag.type)
    return entities


def scheme_of_names(names: Iterable[str]) -> Scheme:
    """Return the scheme whose marks these tags have. IOB1 has the marks of BIO, so names alone never show it."""
    marks = {split_tag(name).mark for name in names}
    if marks & {"E", "S"}:
        return "BIOES"
    if marks & {"L", "U"}:
        return "BILOU"
    return "BIO" if "B" in marks else "IO"


def scheme_of_texts(tags_by_text: Sequence[Sequence[str]]) -> Scheme:
    """Return the scheme that the tags of these texts follow."""
    scheme = scheme_of_names({tag for tags in tags_by_text for tag in tags})
    if scheme != "BIO":
        return scheme
    begins_as_iob1 = []
    for tags in tags_by_text:
        for entity, follows_same_type in _with_neighbours(find_entities(tags)):
            has_b = split_tag(tags[entity.start]).mark == "B"
            begins_as_iob1.append(has_b == follows_same_type)
    return "IOB1" if sum(begins_as_iob1) >= _MIN_IOB1_SHARE * len(begins_as_iob1) else "BIO"


def rewritten(tags: Sequence[str], class_names: Sequence[str], scheme: Scheme) -> list[str]:
    """Return the tags that give the same entities in the `scheme` of a model with these classes.

    A tag stays as it is if the model has no class for it.

    >>> rewritten(["I-PER", "I-PER", "O"], ["O", "B-PER", "I-PER"], "BIO")
    ['B-PER', 'I-PER', 'O']
    """
    name_of = {(split_tag(name).mark, split_tag(name).type.casefold()): name for name in class_names}
    result = list(tags)
    for entity, follows_same_type in _with_neighbours(find_entities(tags)):
        for index in range(entity.start, entity.stop):
            is_first = index == entity.start and (scheme != "IOB1" or follows_same_type)
            keys = [(mark, entity.type.casefold()) for mark in _marks_to_try(is_first, index == entity.stop - 1)]
            result[index] = next((name_of[key] for key in keys if key in name_of), tags[index])
    return result


def _with_neighbours(entities: list[Entity]) -> list[tuple[Entity, bool]]:
    """Return each entity of one text, and whether it directly follows another of its type."""
    ends = {(entity.type, entity.stop) for entity in entities}
    return [(entity, (entity.type, entity.start) in ends) for entity in entities]


def _marks_to_try(is_first: bool, is_last: bool) -> tuple[str, ...]:
    """Return the marks that a word may have at this place in its entity, from the most exact."""
    if is_first and is_last:
        return ("S", "U", "B", "I", "")
    if is_first:
        return ("B", "I", "")
    if is_last:
        return ("E", "L", "I", "")
    return ("M", "I", "")
