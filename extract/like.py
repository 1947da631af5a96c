"""The option `like`: extract new rows as the rows of a calibrator or a cache were extracted."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, steps_of, unknown_of
from skprobe.labels.order import Label, placeholder_name
from skprobe.messages import option
from skprobe.network.plan import Plan
from skprobe.provenance import Provenance
from skprobe.schema import Schema
from skprobe.storage import hdf5, saving
from skprobe.storage.cache.reader import load_cache


@dataclass(frozen=True)
class EarlierExtraction:
    """The columns of an earlier extraction, which the new one must give again."""

    schema: Schema
    class_names: list[Label] | None  # The cache's names for the kept columns, or else the calibrator's labels.
    unknown: Label | None = None  # The label that rows of no class had.

    def plan(self) -> Plan:
        """Return the blocks and the pooling that were used."""
        return Plan.from_provenance(self.schema.provenance)

    def recorded_options(self) -> dict[str, Any]:
        """Return the values of the options that would give these columns again."""
        provenance = self.schema.provenance
        recorded: dict[str, Any] = {"max_features": provenance.max_features, "keep_classes": self.schema.keep_classes}
        if provenance.logits_at is not None:
            recorded["output"] = ".".join(provenance.logits_at)
        if provenance.preprocessing is not None and "max_length" in provenance.preprocessing:
            recorded["max_length"] = provenance.preprocessing["max_length"]
        if provenance.prompt is not None:
            recorded["prompt"] = provenance.prompt["prompt"]
            recorded["answers"] = dict(provenance.prompt["answers"])
            recorded["chat"] = provenance.prompt["chat"]
        recorded["mc_dropout"] = None
        if provenance.mc_dropout is not None:
            recorded["mc_dropout"] = provenance.mc_dropout["passes"]
            recorded["seed"] = provenance.mc_dropout["seed"]
        return recorded

    def default_options(self) -> dict[str, Any]:
        """Return the recorded options that are only defaults, and that a new extraction may override.

        These options choose the rows and read their labels. They change no feature and no logit.
        """
        provenance = self.schema.provenance
        defaults: dict[str, Any] = {"positions": provenance.positions, "ignore_label": provenance.ignored_tag}
        if provenance.masks is not None:
            defaults["classes"] = provenance.masks.get("class_numbers")
        return defaults

    def classes(self, model_names: Sequence[str] | None) -> list[Label] | None:
        """Return a name for each of the network's columns, including those that were not kept.

        The result is None if the columns had no names, or had the model's own. The model's names are then used, which
        is better because they come with their aliases.
        """
        kept = self.schema.provenance.kept_classes
        if self.class_names is None:
            return None
        if kept is None:
            return None if self.class_names == model_names else self.class_names
        if self.class_names == kept["columns"]:
            return None
        names = dict(zip(kept["columns"], self.class_names, strict=True))
        of_model = dict(enumerate(model_names or ()))
        if all(of_model.get(column) == name for column, name in names.items()):
            return None
        return [names.get(column, placeholder_name(column)) for column in range(kept["of"])]

    def check_model(self, found: Provenance) -> None:
        """Refuse a model with other weights. `found` holds its fingerprints."""
        provenance = self.schema.provenance
        if not provenance.has_same_weights(found):
            raise ValueError(
                f"{option('like')} was extracted with {provenance.model or 'a model object'}, and this model has other "
                f"weights. Give that model, with the same {option('weights')} if it had them."
            )

    def check(self, found: Schema) -> None:
        """Refuse the schema of the new rows unless its columns mean the same as the earlier ones."""
        try:
            self.schema.check(found)
        except ValueError as error:
            raise ValueError(
                f"The model, data or options contradict {option('like')}. Drop the options that it records. {error}"
            ) from None


def read_like(like: Any) -> EarlierExtraction:
    """Read the option `like`: a fitted calibrator, Activations, the result of `load_cache`, or the path of a file."""
    if isinstance(like, str | os.PathLike):
        path = Path(like).expanduser()
        like = saving.load(path) if hdf5.kind_of(path) == saving.KIND else load_cache(path)
    if isinstance(like, tuple) and like:
        like = like[0]
    if isinstance(like, Activations):
        return EarlierExtraction(_extracted_schema([like.schema]), like.class_names, like.schema.provenance.unknown)
    schemas = fitted_schemas(like)
    if not schemas:
        raise TypeError(
            f"{option('like')} must be a fitted calibrator, Activations, or the path of a saved calibrator or a cache; "
            f"got {type(like).__name__}. Fit it first, if it is a calibrator."
        )
    schema = _extracted_schema(schemas)
    if schema.class_names is not None or not hasattr(last_step(like), "column_labels_"):
        return EarlierExtraction(schema, schema.class_names, unknown_of(like))
    labels = class_names(like)
    are_column_numbers = labels == list(range(len(labels)))
    return EarlierExtraction(schema, None if are_column_numbers else labels, unknown_of(like))


def fitted_schemas(estimator: Any) -> list[Schema]:
    """Return the schema of each fitted step of an estimator or a Pipeline. Any other object has none."""
    return [step.schema_ for step in steps_of(estimator) if hasattr(step, "schema_")]


def _extracted_schema(schemas: list[Schema]) -> Schema:
    """Return the first schema that records an extraction."""
    for schema in schemas:
        if schema.provenance.pooling is not None:
            return schema
    raise ValueError(
        f"{option('like')} has no record of an extraction: its rows were logits from elsewhere, or were made by hand "
        "or by Blockwise. Give the cache, or a calibrator that was fitted on one."
    )
