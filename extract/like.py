"""like=: extract as a calibrator's or a cache's rows were extracted, from what their provenance records."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from extract.options import Options
from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, steps_of
from skprobe.network.plan import Plan
from skprobe.provenance import Provenance
from skprobe.schema import Schema
from skprobe.storage import hdf5, saving
from skprobe.storage.cache.reader import load_cache

_OPTION = "--like (like=)"


@dataclasses.dataclass(frozen=True)
class Template:
    """The columns to make again."""

    schema: Schema
    labels: list[Any] | None  # What the columns were called, by the cache or else by the calibrator's labels.

    def plan(self) -> Plan:
        return Plan.from_provenance(self.schema.provenance)

    def classes(self, own: Sequence[str] | None) -> list[Any] | None:
        """A name for each of the network's columns. None where the model's `own` serve, with their synonyms."""
        kept = self.schema.provenance.kept_classes
        if self.labels is None or (kept is not None and self.labels == kept["columns"]):
            return None
        if kept is None:
            return None if self.labels == own else self.labels
        names = dict(zip(kept["columns"], self.labels, strict=True))
        if own is not None and names.items() <= dict(enumerate(own)).items():
            return None
        return [names.get(column, f"(column {column})") for column in range(kept["of"])]

    def check_model(self, found: Provenance) -> None:
        """`found` has the fingerprints of the model."""
        provenance = self.schema.provenance
        if not provenance.has_same_weights(found):
            raise ValueError(
                f"{_OPTION} was extracted with {provenance.model or 'a model object'}, and this model has other "
                "weights. Give that model, with the same --weights (weights=) if it had them."
            )

    def check(self, made: Schema) -> None:
        try:
            self.schema.check(made)
        except ValueError as error:
            raise ValueError(
                f"The model, data or options contradict {_OPTION}. Drop the options that it records. {error}"
            ) from None


def following_like(options: Options) -> Options:
    """The options, with those that `like` records filled in, and with `like` as a Template."""
    if options.like is None:
        return options
    template = _read_template(options.like)
    defaults = Options()
    changes: dict[str, Any] = {"like": template}
    for name, recorded in recorded_options(template.schema).items():
        given = getattr(options, name)
        if isinstance(given, str | int | None) and given == getattr(defaults, name):
            changes[name] = recorded
        elif isinstance(given, int | float | None) and given != recorded:  # Others have many forms; see `check`.
            raise ValueError(
                f"--{name.replace('_', '-')} ({name}=) is {given!r}, but {_OPTION} was extracted with {recorded!r}. "
                "Drop the option."
            )
    return dataclasses.replace(options, **changes)


def recorded_options(schema: Schema) -> dict[str, Any]:
    """Return the options of extraction that would give these columns again."""
    provenance = schema.provenance
    recorded: dict[str, Any] = {"max_features": provenance.max_features, "keep_classes": schema.keep_classes}
    if provenance.logits_at is not None:
        recorded["output"] = ".".join(provenance.logits_at)
    if (prompt := provenance.prompt) is not None:
        recorded["prompt"] = prompt["prompt"]
        recorded["answers"] = dict(prompt["answers"])
        recorded["chat"] = prompt["chat"]
    recorded["mc_dropout"] = None
    if provenance.mc_dropout is not None:
        recorded["mc_dropout"] = provenance.mc_dropout["passes"]
        recorded["seed"] = provenance.mc_dropout["seed"]
    return recorded


def _read_template(like: Any) -> Template:
    if isinstance(like, Template):
        return like
    if isinstance(like, str | os.PathLike):
        path = Path(like).expanduser()
        like = saving.load(path) if hdf5.kind_of(path) == saving.KIND else load_cache(path)
    if isinstance(like, tuple) and like:  # As load_cache gives it.
        like = like[0]
    if isinstance(like, Activations):
        return Template(_extracted([like.schema]), like.class_names)
    schemas = [step.schema_ for step in steps_of(like) if hasattr(step, "schema_")]
    if not schemas:
        raise TypeError(
            f"{_OPTION} must be a fitted calibrator, Activations, or the path of a saved calibrator or a cache; "
            f"got {type(like).__name__}. Fit it first, if it is a calibrator."
        )
    schema = _extracted(schemas)
    if schema.class_names is not None or not hasattr(last_step(like), "column_labels_"):
        return Template(schema, schema.class_names)
    labels = class_names(like)
    return Template(schema, None if labels == list(range(len(labels))) else labels)


def _extracted(schemas: list[Schema]) -> Schema:
    for schema in schemas:
        if schema.provenance.pooling is not None:
            return schema
    raise ValueError(
        f"{_OPTION} has no record of an extraction: its rows were logits from elsewhere, or were made by hand or by "
        "Blockwise. Give the cache, or a calibrator that was fitted on one."
    )
