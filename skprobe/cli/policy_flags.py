"""Build a DecisionPolicy from the flags of skprobe fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import skprobe
from skprobe.messages import listing, option

if TYPE_CHECKING:
    from skprobe.decisions.policy import DecisionPolicy
    from skprobe.labels.order import Label
    from skprobe.schema import Schema

_GUARANTEES = ("coverage", "max_error", "min_recall")
# Each of these options matters only with one of the guarantees beside it. The other options matter with any.
_NEEDS = {
    "confidence": ("max_error", "min_recall"),
    "set_score": ("coverage",),
    "positive": ("min_recall",),
    "accept_classes": ("max_error",),
}


def policy_from_flags(**flags: Any) -> "DecisionPolicy | None":
    """Return an unfitted policy with the options that were given, or None if there are none."""
    given = {name: value for name, value in flags.items() if value is not None}
    if not given:
        return None
    for name in given:
        needed = _NEEDS.get(name, _GUARANTEES)
        if not given.keys() & needed:
            raise ValueError(f"{option(name)} does nothing without {' or '.join(map(option, needed))}. Add that.")
    policy = skprobe.DecisionPolicy(**given)
    policy.check_options()
    return policy


def parse_threshold_share(text: str | None) -> float | str | None:
    """Turn the text of --threshold-share into a value of `threshold_share`."""
    if text is None:
        return None
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--threshold-share takes auto, or a share such as 0.5; got {text!r:.200}.") from None


def resolve_class_flags(policy: "DecisionPolicy", schema: "Schema") -> None:
    """Replace the texts of --positive and --accept-classes by the classes of `schema` that they name.

    Refuse the flags that the policy would refuse only later.
    """
    policy.rules_for(schema)
    names = schema.class_names or range(schema.n_classes or 0)
    has_default = schema.task == "multilabel" or _has_entities(schema) or _are_zero_and_one(names)
    if policy.min_recall is not None and policy.positive is None and not has_default:
        raise ValueError(f"--min-recall needs the class to find. Name one or more of {listing(names)} with --positive.")
    for name in ("positive", "accept_classes"):
        text = getattr(policy, name)
        if text is not None:
            policy.set_params(**{name: _parse_classes(name, text, schema)})


def _has_entities(schema: "Schema") -> bool:
    """Tell whether the classes are the tags of entities, so that a type such as PER stands for its tags."""
    from skprobe.labels.entities import are_entity_tags

    return schema.task == "tokens" and are_entity_tags(schema.class_names)


def _are_zero_and_one(names: "Sequence[Label]") -> bool:
    """Tell whether the classes are 0 and 1, or false and true, of which the second is positive by convention."""
    return {str(name).strip().lower() for name in names} in ({"0", "1"}, {"0.0", "1.0"}, {"false", "true"})


def _parse_classes(name: str, text: str, schema: "Schema") -> "list[Label]":
    """Return the classes that the text of the option `name` lists. Each may be written as a label of the data may."""
    from skprobe.decisions.fitting import entity_tags
    from skprobe.files.labels import listed_labels
    from skprobe.labels.matching import label_text, whole_number

    names: list[Label] = list(schema.class_names or range(schema.n_classes or 0))
    # The whole text is tried first, because a name may hold commas, as ImageNet's do. But "2,0" is not the number 2.
    has_decimal_comma = "," in text and whole_number(text) is not None
    is_one_class = not has_decimal_comma and _column_of(text.strip(), schema) >= 0
    labels = [text] if is_one_class else listed_labels(text) or [text]
    if _has_entities(schema):
        labels = entity_tags(names, labels)
    columns = {label: _column_of(label_text(label), schema) for label in labels}
    unmatched = [label for label, column in columns.items() if column < 0]
    if unmatched:
        raise ValueError(
            f"{option(name)} has {listing(unmatched)}, but the classes are {listing(names)}. Give one or more of "
            "those, with commas between them."
        )
    # A policy takes a name or a column number. Only the number tells apart two classes that share a name.
    return [names[column] if names.count(names[column]) == 1 else column for column in sorted(set(columns.values()))]


def _column_of(label: str, schema: "Schema") -> int:
    """Return the logit column of a label, or -1. If only some classes were kept, a number counts the network's."""
    from skprobe.labels.matching import ClassIndex, label_text

    names = [label_text(name) for name in schema.class_names or ()]
    if names.count(label) > 1:
        raise ValueError(f"The name {label!r} is ambiguous, because several classes have it. Give a column number.")
    kept = schema.provenance.kept_classes
    index = ClassIndex(names, schema.n_classes or 0)
    if kept is None or index.is_name(label):
        return index.column(*index.truths_as_numbers([label]))
    return ClassIndex([label_text(each) for each in kept["labels"]], n_classes=0).column(label)
