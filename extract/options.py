"""The options of an extraction, with their defaults."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Self

from skprobe.images.options import ImageOptions
from skprobe.messages import check_choice

MAX_FEATURES = 2048
BATCH_SIZE = 64


@dataclass(frozen=True)
class Options:
    """See `extract_activations`."""

    blocks: str | Sequence[str] = "auto"
    max_features: int | None = MAX_FEATURES
    batch_size: int | None = None
    device: Any = "auto"
    dtype: str = "float16"
    classes: Sequence[Any] | str | os.PathLike[str] | None = None
    keep_classes: Sequence[Any] | str | os.PathLike[str] | None = None
    augment: str | None = None
    prompt: str | os.PathLike[str] | None = None
    answers: Sequence[str] | Mapping[Any, str] | str | None = None
    chat: bool = False
    like: Any = None
    tokenizer: Any = None
    weights_key: str | None = None
    transform: Any = None
    image_size: int | Sequence[int] | str | None = None
    resize: int | None = None
    mean: float | Sequence[float] | str | None = None
    std: float | Sequence[float] | str | None = None
    output: str | None = None
    mc_dropout: int | None = None
    seed: int = 0
    amp: bool = False
    skip_bad: bool = False
    workers: int | None = None
    no_labels: bool = False
    text_column: str | None = None
    pair_column: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    id_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    force: bool = False
    progress: bool = True

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options that a function or a command was called with."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    @property
    def images(self) -> ImageOptions:
        return ImageOptions.parsed(self.transform, self.image_size, self.resize, self.mean, self.std)

    def __post_init__(self) -> None:
        if self.blocks is None:
            object.__setattr__(self, "blocks", "auto")
        if self.output is not None:  # A place is a number in Python, and a text on the command line.
            object.__setattr__(self, "output", str(self.output))
        check_choice("dtype", self.dtype, ["float16", "float32"])
        if self.augment is not None:
            check_choice("augment", self.augment, ["mirror"])
        if (self.prompt is None) != (self.answers is None) or (self.chat and self.prompt is None):
            raise ValueError("A prompted model needs both --prompt (prompt=) and --answers (answers=). Give both.")
        if self.no_labels and self.label_column is not None:
            raise ValueError("--no-labels and --label-column contradict each other. Drop one.")
        if self.image_column is not None and (self.text_column is not None or self.pair_column is not None):
            raise ValueError("A table gives images or texts, not both. Drop --image-column, or the text columns.")
        for name, least in {"max_features": 1, "batch_size": 1, "mc_dropout": 1, "seed": 0, "workers": 0}.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, Integral) or int(value) < least):
                raise ValueError(f"{name} must be a whole number of at least {least}, or None; got {value!r}.")
            object.__setattr__(self, name, None if value is None else int(value))


TABLE_OPTIONS = [
    *(field.name for field in fields(Options) if field.name.endswith("_column")),
    "delimiter",
    "encoding",
    "sheet",
]


def refuse_table_options(options: Options) -> None:
    for name in TABLE_OPTIONS:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} ({name}=) is for tables, and the data is not one. Drop it.")
