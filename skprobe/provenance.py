"""Provenance: how some rows were extracted, and whether two sets of rows were extracted alike.

Caches and saved calibrators store it as the JSON object `origin`, which docs/formats.md describes.
"""

from dataclasses import dataclass, field, fields
from typing import Any, NotRequired, Self, TypedDict

import numpy as np

from skprobe.images.steps import ImageStep, describe_steps
from skprobe.messages import option, warn
from skprobe.preprocessing import describe_record
from skprobe.tasks import ROW_OF, Task

JSON = dict[str, Any]

# These fields have another name in files.
_STORED_NAMES = {"text_reference": "witness", "noise_reference": "noise_witness", "kept_classes": "keep_classes"}
# An extraction stores these fields even where they are None. Any other field is stored only where it has a value.
_ALWAYS_STORED = {"model", "preprocessing", "max_features", "mc_dropout", "logits_block"}

_INCEPTION_MODELS = ("torchvision:googlenet", "torchvision:inception_v3")


class InputRecord(TypedDict):
    """One tensor argument of the model. `name` is None if it is passed by position, and `shape` is one row's."""

    name: str | None
    shape: list[int]
    dtype: str


class DropoutRecord(TypedDict):
    """The settings of MC dropout."""

    passes: int
    seed: int


class KeptClassesRecord(TypedDict):
    """The logit `columns` that were kept, `of` how many the network has, and the `labels` that select them again."""

    columns: list[int]
    of: int
    labels: list[Any]


class ResponsesRecord(TypedDict):
    """Where the responses came from: the table's `column`, or the model, in at most `generate` tokens.

    It has both for a table that was extracted like generated responses, as when people have judged those.
    """

    column: str | None
    generate: int | None


class ImagesRecord(TypedDict):
    """How images became the model's inputs.

    `steps` is None where they are not known. `one_size` is true if all images are known to have had one size.
    `same_as` is the model's own preprocessing, if a Dataset's transform gave the same pixels as that.
    """

    steps: list[ImageStep] | None
    one_size: NotRequired[bool]
    same_as: NotRequired[JSON]


class MasksRecord(TypedDict):
    """How the numbers in masks became labels. `are_raw` says that the images went through the model's preprocessor."""

    ignore_label: int | None
    is_reduced: bool  # Whether 0 was ignored, and 1 was taken from every other number.
    are_raw: bool
    class_numbers: NotRequired[list[int]]  # The number that masks have for each logit, if `classes` listed those.


class ReferenceOutput(TypedDict):
    """The logits that a model gave for fixed inputs, which show changes to its code that its weights do not.

    `rounding` is how far they may move by rounding alone, as a share of the largest. For texts, `tokens` is a digest
    of the tokenizer's output. If the logits are not the model's first output, `logits` holds that first output, as in
    version 0.2, and `chosen` holds the logits. `inputs` describes the noise, if it was given a length of its own.
    """

    tokens: NotRequired[str]
    logits: list[float]
    chosen: NotRequired[list[float]]
    inputs: NotRequired[list[InputRecord]]
    rounding: float


@dataclass(frozen=True)
class Provenance:
    """How some rows were extracted. For rows that were made by hand or read from a score file, most fields are None.

    The order of the fields is the order in files. A cache's job digest depends on it.
    """

    model: str | None = None  # The model's name as on the command line, or None for a model object.
    fingerprint: str | None = None  # A digest of the model's weights.
    plain_fingerprint: str | None = None  # A digest of its plain tensors alone, if it has other state too.
    preprocessing: JSON | None = None  # How raw inputs were prepared, or None if they came as tensors.
    max_features: int | None = None
    mc_dropout: DropoutRecord | None = None
    inputs: list[InputRecord] | None = None
    pooling: list[JSON] | None = None  # For each block, where the network was tapped and how it was pooled.
    output: str | None = None  # What the model returns: logits, or the result of a softmax or a sigmoid.
    logits_block: str | None = None  # The module that gives the logits, if the model goes on to change them.
    logits_at: list[str] | None = None  # The keys that lead to the logits among the model's outputs.
    augment: str | None = None
    transform_input: bool | None = None  # False if a named GoogLeNet or Inception had this option off.
    weights_key: str | None = None  # Which weights were taken, if the checkpoint had several.
    images: ImagesRecord | None = None
    text_reference: ReferenceOutput | None = None  # For two fixed texts, if the user's code tokenises.
    noise_reference: ReferenceOutput | None = None  # For fixed noise, if the model takes it.
    kept_classes: KeptClassesRecord | None = None
    unknown: str | int | None = None  # The label that rows of no class had. They are stored with the label -1.
    score_columns: list[str] | None = None  # The headers of a score file's class columns.
    logit_header: list[str] | None = None  # The column names of a DataFrame of logits or probabilities.
    input_header: list[str] | None = None  # The column names of a DataFrame of numbers that the model was given.
    # The next two are for export alone, and are never compared. `InputSurvey` makes an entry for each of `inputs`.
    input_ranges: list[JSON] | None = field(default=None, compare=False)
    tokenizer: str | None = field(default=None, compare=False)  # The name that the tokenizer was loaded by.
    text_pairs: bool | None = None  # Whether each row was two texts. None if the rows were not raw texts, or in 0.2.
    reading: JSON | None = field(default=None, compare=False)  # A stored `skprobe.reading.Reading`. It is only shown.
    task: Task | None = (
        None  # None stands for "classes" in an extraction. For other rows, it means that none was given.
    )
    responses: ResponsesRecord | None = field(default=None, compare=False)  # It is repeated, and never compared.
    masks: MasksRecord | None = field(default=None, compare=False)  # `like` repeats this. It is never compared.
    # The next two fields hold the option `positions` and a tagger's `ignore_label`, if those were given. `like` repeats
    # them, and they are never compared.
    positions: int | None = field(default=None, compare=False)
    ignored_tag: str | None = field(default=None, compare=False)
    transformed_by: str | None = None  # What replaced the network's features, as in "Blockwise(PCA)".
    later_entries: JSON = field(default_factory=dict)  # Entries that a later version wrote. They are kept unread.

    @classmethod
    def from_json(cls, stored: JSON) -> Self:
        """Read the object `origin` of a file."""
        entries = dict(stored)
        values = {name: entries.pop(key, None) for name, key in _stored_keys().items()}
        if isinstance(values["pooling"], str):
            values["transformed_by"] = values.pop("pooling")
        return cls(**values, later_entries=entries)

    def to_json(self) -> JSON:
        """Return the object `origin` that a file stores."""
        stored = {}
        for name, key in _stored_keys().items():
            value = getattr(self, name)
            if value is not None or (self.is_extracted and name in _ALWAYS_STORED):
                stored[key] = value
        if self.transformed_by is not None:
            stored["pooling"] = self.transformed_by
        return stored | self.later_entries

    @property
    def is_extracted(self) -> bool:
        """Whether the logits came from a network that skprobe ran."""
        return self.fingerprint is not None

    @property
    def known_task(self) -> Task | None:
        """The task, or None for rows that were made by hand or read from a score file and do not say it."""
        if self.task is None and self.is_extracted:
            return "classes"
        return self.task

    @property
    def prompt(self) -> JSON | None:
        """The record of the prompt and its answers, or None if the model was not prompted."""
        if self.preprocessing is not None and self.preprocessing.get("kind") == "prompt":
            return self.preprocessing
        return None

    @property
    def noise_inputs(self) -> list[InputRecord]:
        """The names, shapes and types of the noise that `noise_reference` was recorded for."""
        if self.noise_reference is not None and "inputs" in self.noise_reference:
            return self.noise_reference["inputs"]
        return self.inputs or []

    @property
    def image_steps(self) -> list[ImageStep] | None:
        """The steps that prepared the images, or None if they are not known or the inputs were not images."""
        return None if self.images is None else self.images.get("steps")

    @property
    def transforms_input(self) -> bool | None:
        """Whether a named GoogLeNet or Inception rescaled its input, which no weight shows. None for other models."""
        architecture = (self.model or "").lower().partition(".")[0]
        if architecture not in _INCEPTION_MODELS:
            return None
        return self.transform_input is not False

    def describe_preprocessing(self) -> str:
        """Say how the inputs were prepared, in one line with no full stop."""
        if self.image_steps is not None:
            return f"images are {describe_steps(self.image_steps)}"
        return describe_record(self.preprocessing)

    def has_same_weights(self, other: "Provenance") -> bool:
        """Tell whether both came from the same weights.

        Version 0.1 digested the plain tensors alone. So unless both records have both digests, the plain ones decide.
        """
        if self.plain_fingerprint is not None and other.plain_fingerprint is not None:
            return self.fingerprint == other.fingerprint
        return (self.plain_fingerprint or self.fingerprint) == (other.plain_fingerprint or other.fingerprint)

    def check_same_task(self, other: "Provenance") -> None:
        """Refuse `other` if its rows are of another task."""
        expected = self.known_task
        found = other.known_task
        if expected is not None and found is not None and expected != found:
            raise ValueError(
                f"Each row of X is {ROW_OF[found]}, but each row fitted on was {ROW_OF[expected]}. Give both the same "
                f"{option('task')}."
            )

    def check_same_logits_source(self, other: "Provenance") -> None:
        """Refuse `other` if its logits answer another prompt, or are another of the model's outputs."""
        if self.prompt is not None and other.prompt is not None:
            for key in ("prompt", "answers", "chat"):
                if self.prompt[key] != other.prompt[key]:
                    raise ValueError(
                        f"X was extracted with {key}={other.prompt[key]!r}, but the rows fitted on with "
                        f"{key}={self.prompt[key]!r}. Extract both with the same prompt, answers and chat, or "
                        "calibrate again."
                    )
        if self.is_extracted and other.is_extracted and self.logits_at != other.logits_at:
            expected = ".".join(self.logits_at or ["the first"])
            found = ".".join(other.logits_at or ["the first"])
            raise ValueError(
                f"X has its logits from another of the model's outputs than the rows fitted on ({found}, not "
                f"{expected}). Extract both with the same {option('output')}."
            )

    def check_same_extraction(self, other: "Provenance", *, blocks: bool = True) -> None:
        """Refuse `other` if it came from another model or other settings. `blocks=False` ignores the pooling.

        What only one of the two records holds is not compared.
        """
        are_extracted = self.is_extracted and other.is_extracted
        if are_extracted and not self.has_same_weights(other):
            raise _mismatch("network weights", self.fingerprint, other.fingerprint)
        expected = self.transformed_by or self.pooling
        found = other.transformed_by or other.pooling
        if blocks and expected is not None and found is not None and _settings(expected) != _settings(found):
            raise _mismatch("pooling", expected, found)
        if not are_extracted:
            return
        if _settings(self.mc_dropout) != _settings(other.mc_dropout):
            raise _mismatch("MC dropout settings", self.mc_dropout, other.mc_dropout)
        self._check_preprocessing(other)
        self.check_text_pairs(other.text_pairs)
        self.check_text_reference(other.text_reference)
        if self.noise_inputs == other.noise_inputs:  # Inputs of other shapes were given other noise.
            self.warn_if_built_otherwise(other.noise_reference)

    def check_text_pairs(self, are_pairs: bool | None) -> None:
        """Refuse single texts where pairs of texts were recorded, and the reverse. None means that it is not known."""
        if self.text_pairs is None or are_pairs is None or self.text_pairs == are_pairs:
            return
        if self.text_pairs:
            raise ValueError(
                "The rows fitted on were pairs of texts, but these are single texts. Give both texts of each row: in "
                f"a table, name them with {option('text_column')} and {option('pair_column')}."
            )
        raise ValueError(
            "The rows fitted on were single texts, but these are pairs of texts. Give one text for each row (in a "
            f"table, name it with {option('text_column')}), or calibrate again on pairs."
        )

    def check_text_reference(self, found: ReferenceOutput | None) -> None:
        """Refuse a model whose factory treats the two fixed texts otherwise than was recorded."""
        if self.text_reference is None or found is None:
            return
        if self.text_reference["tokens"] != found["tokens"]:
            change = "turns texts into other tokens than when it was calibrated, as after a change of prompt"
        elif not references_agree(self.text_reference, found):
            change = "gives other logits than when it was calibrated, as after a change of answer words"
        else:
            return
        raise ValueError(f"The model's factory {change}. Restore its code, or extract and calibrate again.")

    def is_built_otherwise(self, found: ReferenceOutput | None) -> bool:
        """Tell whether a model with the recorded weights gave other logits, `found`, for the fixed noise."""
        if self.noise_reference is None or found is None:
            return False
        return not references_agree(self.noise_reference, found)

    def warn_if_built_otherwise(self, found: ReferenceOutput | None) -> None:
        """Warn if a model with the recorded weights gave other logits, `found`, for the fixed noise."""
        if self.is_built_otherwise(found):
            warn(
                "The model has the weights that were calibrated, but gives other logits for the same input, so the "
                "calibration does not hold for it. Weights do not show pooling, strides, activations or which adapter "
                "is active: build and set the model as it was for the extraction, or extract and calibrate again."
            )

    def _check_preprocessing(self, other: "Provenance") -> None:
        if not self._is_prepared_like(other):
            raise ValueError(
                f"X was extracted with other preprocessing than the rows fitted on ({other._preprocessing_in_full()}, "
                f"not {self._preprocessing_in_full()}). {self._preprocessing_remedy(other)}."
            )
        if {self.transforms_input, other.transforms_input} == {True, False}:
            raise ValueError(
                f"X was extracted with transform_input={other.transforms_input}, unlike the rows fitted on. "
                f"Extract it with {option('like')}."
            )

    def _is_prepared_like(self, other: "Provenance") -> bool:
        """Tell whether the inputs were prepared alike. Two records may describe the same pixels in different ways."""
        if _settings(self.preprocessing) == _settings(other.preprocessing):
            return True
        if self.image_steps is not None and self.image_steps == other.image_steps:
            return True
        equivalent = self._equivalent_preprocessing()
        return equivalent is not None and equivalent == other._equivalent_preprocessing()

    def _equivalent_preprocessing(self) -> JSON | None:
        """Return the model's preprocessing, if it made the inputs or would have made the same ones."""
        if self.preprocessing is None and self.images is not None:
            return self.images.get("same_as")
        return self.preprocessing

    def _preprocessing_in_full(self) -> str:
        if self.image_steps is None:
            return f"{self.preprocessing!s:.200}"
        return f"[{describe_steps(self.image_steps)}]"

    def _preprocessing_remedy(self, other: "Provenance") -> str:
        if other.preprocessing is None:
            return (
                f"X came as tensors. Give the raw inputs instead, with {option('like')}, or a Dataset that keeps the "
                "same evaluation transform in its .transform"
            )
        if not self.image_steps:
            if self.preprocessing is None:
                return "The fit's rows came as tensors. Prepare X in the same way, or extract both from the raw inputs"
            if self.preprocessing.get("kind") == "transform":
                return f"That transform is opaque, so give it again: from its factory, or as {option('transform')}"
        return f"Extract both from the same model with the same options, which {option('like')} repeats"


def references_agree(first: ReferenceOutput, second: ReferenceOutput, rounding: float | None = None) -> bool:
    """Tell whether two reference outputs have the same logits, within `rounding` or else the larger of their own."""
    expected, found = first["logits"], second["logits"]
    if "chosen" in first and "chosen" in second:
        expected, found = first["chosen"], second["chosen"]
    if len(expected) != len(found):
        return False
    if rounding is None:
        rounding = max(first["rounding"], second["rounding"])
    largest = np.abs(np.nan_to_num(expected, neginf=0)).max()
    return np.allclose(expected, found, rtol=0, atol=rounding * largest)


def _stored_keys() -> dict[str, str]:
    """Map the name of each field that has an entry of its own in files to that entry's key."""
    names = [entry.name for entry in fields(Provenance) if entry.name not in ("transformed_by", "later_entries")]
    return {name: _STORED_NAMES.get(name, name) for name in names}


def _mismatch(what: str, expected: object, found: object) -> ValueError:
    return ValueError(
        f"X was extracted with other {what} than the rows fitted on ({found!s:.200}, not {expected!s:.200}). "
        "Extract both from the same model with the same options."
    )


def _settings(value: object) -> object:
    """Drop the fields of a record that are off. A field that a later version adds is off for the old behaviour."""
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items() if item is not None and item is not False}
    if isinstance(value, list):
        return [_settings(item) for item in value]
    return value
