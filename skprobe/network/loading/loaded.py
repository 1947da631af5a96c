"""A model, with what it knows of its inputs and its classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass
class LoadedModel:
    """The callables must pickle, since decoding runs in worker processes."""

    module: nn.Module
    spec: str | None = None  # As it was named on the command line.
    class_names: list[str] | None = None  # One for each logit column, all different.
    class_aliases: list[list[str]] | None = None  # What else each column goes by: synonyms, a WordNet id.
    prepare_image: Callable[[Any], Tensor] | None = None  # From an RGB PIL image to one row of the input.
    image_keyword: str | None = None  # The argument that takes the images, if they are not passed by position.
    # From a batch of texts, and their second halves if they are pairs, to the model's keyword arguments.
    tokenize: Callable[[list[str], list[str] | None], dict[str, Tensor]] | None = None
    preprocessing: dict[str, Any] | None = None  # What those two do, as JSON. Caches must agree on it.
    source_digest: str | None = None  # Of the code that built it, if that is the user's.
    has_own_preprocessing: bool = False  # Whether the user gave it, and it is not the default of a name.
    image_steps: list[dict[str, Any]] | None = None  # What `prepare_image` does, unless it is opaque.
    image_sources: list[str] = field(default_factory=list)  # The flags and records that decided it.
    image_doubts: list[str] = field(default_factory=list)  # Warnings, which matter only if it is called.
    range_doubt: str | None = None  # Another, unless the user says how pixels are scaled.
    recorded_classes: list[str] | None = None  # The checkpoint's names for the columns.
    weights_key: str | None = None  # Which weights were taken, if the checkpoint had several.
    transform_input: bool | None = None  # False if a named GoogLeNet or Inception has this option off.
