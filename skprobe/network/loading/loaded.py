"""A model, with what is known of its inputs and its classes."""

from dataclasses import dataclass

from torch import nn

from skprobe.network.loading.original import Original
from skprobe.preprocessing import JSON, Preprocessor
from skprobe.tasks import Task


@dataclass
class LoadedModel:
    """What `load_model` returns."""

    module: nn.Module
    spec: str | None = None  # The model's name as on the command line, or None for a model object.
    class_names: list[str] | None = None  # One name for each logit column. They are all different.
    class_aliases: list[list[str]] | None = None  # Other names of each column, such as synonyms or a WordNet id.
    preprocessor: Preprocessor | None = None  # It turns raw inputs into arguments. None if only tensors can be given.
    source_digest: str | None = None  # A digest of the user's file, if a factory in it built the model.
    recorded_classes: list[str] | None = None  # The checkpoint's names for the logit columns.
    weights_key: str | None = None  # Which weights were taken, if the checkpoint had several.
    transform_input: bool | None = None  # False if a named GoogLeNet or Inception has this option off.
    original: Original | None = None  # The user's own object, if it can be called on raw inputs.
    task: Task = "classes"  # The task that was given, or else the one that the model names for itself.
    earlier_prompt: JSON | None = None  # The record of a prompt that was calibrated, whose tokens are to be repeated.
