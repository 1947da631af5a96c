"""Read the tags of texts: drop the ignored ones, give numbers their names, and write them in the model's scheme."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from extract.options import Options
from skprobe.files.labels import listed_labels
from skprobe.labels.entities import (
    Scheme,
    are_entity_tags,
    find_entities,
    rewritten,
    scheme_of_names,
    scheme_of_texts,
    split_tag,
)
from skprobe.labels.matching import label_text
from skprobe.labels.unknown import has_label
from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs, main_tensor
from skprobe.network.loading import LoadedModel
from skprobe.network.placement import device_of
from skprobe.preprocessing.words import Window, WordTokenizer

IGNORED = -100  # torch's losses skip this label, so transformers gives it to padding and to a word's later pieces.

_TRIAL_TEXTS = 16  # The model's own scheme is read from its tags for this many texts.
_MIN_TRIAL_ENTITIES = 3


def is_tagged(tags: np.ndarray, options: Options) -> NDArray[np.bool_]:
    """Return which of these tags count: all but -100 and `ignore_label`."""
    return ~(has_label(tags, IGNORED) | has_label(tags, options.ignore_label))


def model_classes(model: LoadedModel, options: Options) -> list[str]:
    """Return the names that the options or the model give the logit columns. The list is empty if there are none."""
    given = options.classes
    if given is None and options.earlier is not None:
        given = options.earlier.classes(model.class_names)
    names = (model.recorded_classes or model.class_names) if given is None else listed_labels(given)
    return [label_text(name) for name in names or ()]


def in_model_scheme(
    tags_by_text: list[list[str]], class_names: list[str], is_model_iob1: Callable[[], bool]
) -> tuple[list[list[str]], str | None]:
    """Return the tags as the model writes the same entities, and a phrase that says what changed, if anything did."""
    distinct = {tag for tags in tags_by_text for tag in tags}
    if not are_entity_tags(class_names) or not are_entity_tags({"O", *distinct}):
        return tags_by_text, None
    of_data = scheme_of_texts(tags_by_text)
    of_model: Scheme = scheme_of_names(class_names)
    if of_model == "BIO" and is_model_iob1():
        of_model = "IOB1"
    if of_data == of_model:
        return tags_by_text, None
    result = [rewritten(tags, class_names, of_model) for tags in tags_by_text]
    if result == tags_by_text:
        return tags_by_text, None
    return result, f"rewritten from {of_data} to the model's {of_model}"


def tags_as_iob1(
    model: LoadedModel,
    class_names: list[str],
    tokenizer: WordTokenizer,
    examples: Sequence[tuple[Window, Sequence[str]]],
) -> bool:
    """Tell whether a model begins entities with I, as one that was trained on IOB1 does. Its classes do not show that.

    Each example is a window with the true tag of each of its words. The model must find most of their entities, and
    leave most other words outside, so a model that only guesses is not taken for IOB1.
    """
    network = working_copy(model.module, "shared").eval()
    marks_at_starts: Counter[str] = Counter()
    is_outside = []
    for window, tags in islice((example for example in examples if find_entities(example[1])), _TRIAL_TEXTS):
        arguments, (token_indices,) = tokenizer.arguments([window])
        inputs = Inputs((), arguments).suited_to(network, device_of(network))
        with torch.no_grad():
            logits = main_tensor(network(**inputs.kwargs))
        if logits is None or logits.shape != (*arguments["input_ids"].shape, len(class_names)):
            return False
        predicted = [split_tag(class_names[column]) for column in logits[0, token_indices].argmax(dim=1).tolist()]
        for entity in find_entities(tags):
            first = predicted[entity.start]
            marks_at_starts[first.mark if first.type.casefold() == entity.type.casefold() else "O"] += 1
        is_outside += [own.mark == "O" for own, tag in zip(predicted, tags, strict=True) if split_tag(tag).mark == "O"]
    finds_entities = marks_at_starts["I"] > marks_at_starts.total() / 2 and sum(is_outside) > len(is_outside) / 2
    return finds_entities and marks_at_starts["I"] >= max(_MIN_TRIAL_ENTITIES, 4 * marks_at_starts["B"])
