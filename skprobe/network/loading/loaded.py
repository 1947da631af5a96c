"""A model, with what it knows of its inputs and its classes."""

from collections.abc import Callable
from dataclasses import dataclass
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
