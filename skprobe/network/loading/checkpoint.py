"""A checkpoint as its trainer saved it: one file, or a folder of shards. No code from it is run."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from skprobe.messages import listing
from skprobe.network.loading.candidates import choose
from skprobe.network.loading.record import Record, read_record
from skprobe.network.loading.unpickling import SAVE, is_pickled_model, unpickled
from skprobe.network.loading.weights import State

_SINGLE = ("model.safetensors", "pytorch_model.bin")
_SAVED_PRETRAINED = (*_SINGLE, *(f"{name}.index.json" for name in _SINGLE))
# Not the image_size of transformers, which stays at the architecture's default whatever the training used.
_OF_CONFIG = ("id2label", "label_names", "pretrained_cfg")
_DEPTH = 4


@dataclass
class Checkpoint:
    path: Path  # A file.
    key: str | None = None  # Which of its weights to take. After `state_for`, those taken, if there was a choice.
    earlier_key: str | None = None  # The choice of an earlier extraction.

    @classmethod
    def at(cls, weights: Path, key: str | None = None, earlier_key: str | None = None) -> "Checkpoint":
        if not weights.exists():
            raise FileNotFoundError(f"The weights {weights} do not exist. Give the path of the checkpoint.")
        return cls(_file_in(weights) if weights.is_dir() else weights, key, earlier_key)

    def beside(self, name: str) -> Path | None:
        """A file that `save_pretrained` wrote with these weights."""
        path = self.path.with_name(name)
        return path if self.path.name in _SAVED_PRETRAINED and path.is_file() else None

    @cached_property
    def record(self) -> Record:
        settings = self._content[1]
        if config := self.beside("config.json"):
            kept = {key: value for key, value in _read_json(config).items() if key in _OF_CONFIG}
            settings = {"metadata": settings, "config": kept}
        return read_record(settings)

    @cached_property
    def tables(self) -> dict[str, State]:
        """Each mapping that holds tensors, by the dotted path to it."""
        content = self._content[0]
        tables = dict(_tables(content, (), _DEPTH))
        parts = content.values() if isinstance(content, Mapping) else [content]
        has_weights = any(torch.is_tensor(v) and v.dim() for table in tables.values() for v in table.values())
        if not has_weights and any(map(is_pickled_model, parts)):
            raise ValueError(f"{self.path} holds a pickled model, and loading that could run any code. {SAVE}")
        if not tables:
            found = f"the keys {listing(content)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
            raise ValueError(f"{self.path} holds {found}, and no state dict. {SAVE}")
        return tables

    def state_for(self, model: nn.Module) -> State:
        """The model's weights under its own keys, from whichever nest and prefix they have in the file."""
        state, self.key = choose(self.tables, model, self.path, self.key, self.earlier_key)
        return state

    @cached_property
    def _content(self) -> tuple[Any, Any]:
        """What holds the weights, and what holds the settings."""
        if not self.path.name.endswith(".index.json"):
            return _read(self.path)
        shards = sorted(set(_read_json(self.path).get("weight_map", {}).values()))
        paths = [self.path.with_name(Path(shard).name) for shard in shards]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise FileNotFoundError(f"{self.path.parent} lacks the shards {listing(missing)}. Copy the whole folder.")
        return {key: value for path in paths for key, value in _read(path)[0].items()}, {}


def _file_in(folder: Path) -> Path:
    for name in _SAVED_PRETRAINED:
        if (folder / name).is_file():
            return folder / name
    if (folder / "adapter_config.json").is_file():
        raise ValueError(f"{folder} is an adapter. Name it as the model, and drop --weights (weights=).")
    names = sorted(path.name for path in folder.iterdir())
    raise FileNotFoundError(
        f"The folder {folder} has no {' or '.join(_SINGLE)}. Give the checkpoint itself. It holds {listing(names)}."
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: it is not a JSON object. Save the checkpoint again.") from error


def _read(path: Path) -> tuple[Any, Any]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # A length, then a JSON header.
    if not is_safetensors:
        content = unpickled(path)
        return content, content
    try:
        with safetensors.safe_open(path, "pt") as stored:
            return {key: stored.get_tensor(key) for key in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is neither safetensors nor a torch checkpoint. {SAVE}") from error


def _tables(content: Any, place: tuple[str, ...], depth: int) -> Iterator[tuple[str, State]]:
    if isinstance(content, Mapping):
        entries = {str(key): value for key, value in content.items()}
        if any(map(torch.is_tensor, entries.values())):
            yield ".".join(place), entries
    elif isinstance(content, list | tuple):
        entries = {str(index): value for index, value in enumerate(content) if isinstance(value, Mapping)}
    else:
        return
    for key, value in entries.items() if depth else ():
        yield from _tables(value, (*place, key), depth - 1)
