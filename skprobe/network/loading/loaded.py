"""A model, with what it knows of its inputs and its classes."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class LoadedModel:
    module: nn.Module
    spec: str | None = None  # As it was named on the command line.
    class_names: list[str] | None = None
    preprocessing: dict[str, Any] | None = None  # As JSON. Caches must agree on it.
    source_digest: str | None = None  # Of the code that built it, if that is the user's.
