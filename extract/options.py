"""The options of an extraction, with their defaults."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from skprobe.messages import check_choice

MAX_FEATURES = 1024
BATCH_SIZE = 64


@dataclass(frozen=True)
class Options:
    """See `extract_activations`."""

    blocks: str | Sequence[str] = "auto"
    max_features: int | None = MAX_FEATURES
    batch_size: int | None = None
    device: Any = "auto"
    dtype: str = "float16"
    classes: Sequence[Any] | None = None
    weights: str | os.PathLike[str] | None = None
    mc_dropout: int | None = None
    seed: int = 0
    amp: bool = False
    skip_bad: bool = False
    force: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ["float16", "float32"])
        for name, least in {"max_features": 1, "batch_size": 1, "mc_dropout": 1, "seed": 0}.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, Integral) or int(value) < least):
                raise ValueError(f"{name} must be a whole number of at least {least}, or None; got {value!r}.")
            object.__setattr__(self, name, None if value is None else int(value))
