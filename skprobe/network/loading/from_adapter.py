"""Load a PEFT adapter, such as LoRA, from a folder or a repository, and merge it into the weights of its base model."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from skprobe.common.extras import require
from skprobe.images.preprocessor import pixels_keyword
from skprobe.messages import listing, option
from skprobe.network.identity import has_fingerprint
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.from_transformers import (
    ModelClass,
    Precision,
    check_problem,
    classifier_class,
    described_by_transformers,
    from_transformers,
    load_config,
    load_image_processor,
    load_pretrained,
    load_tokenizer,
    n_labels_of,
    without_weights,
)
from skprobe.network.loading.hub import explaining_failure, has_file, quietly, split_revision
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import check_adapter
from skprobe.network.loading.weights import State

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig

_PEFT_PREFIX = "base_model.model."  # PEFT puts this before each key of the base model.


def is_adapter(name: str) -> bool:
    """Tell whether a folder or a repository holds an adapter, and not a whole model."""
    return has_file(name, "adapter_config.json")


def from_adapter(
    name: str, checkpoint: Checkpoint | None, language_model: Precision | None, fingerprint: str | None = None
) -> LoadedModel:
    """Load an adapter on a classifier or, if `language_model` gives a precision, on a language model.

    Merging rounds the weights to the precision of the base model. So if an earlier extraction recorded a
    `fingerprint`, the adapter is merged in the precision that gives those weights again.
    """
    if checkpoint is not None:
        raise ValueError(f"{name} is an adapter, which brings its own weights. Drop {option('weights')}.")
    if language_model is None or fingerprint is None:
        return _merged(name, language_model)
    others: list[Precision] = [each for each in ("stored", "float32") if each != language_model]
    for precision in [language_model, *others]:
        loaded = _merged(name, precision)
        if has_fingerprint(loaded.module, fingerprint):
            if language_model == "float32":
                loaded.module.float()
            return loaded
        del loaded  # The model may not fit in memory twice.
    return _merged(name, language_model)


def _merged(name: str, language_model: Precision | None) -> LoadedModel:
    """Load the base model, and merge the adapter into its weights."""
    repository, revision = split_revision(name)
    with quietly():
        peft = require("peft")
        base = _base_of(name)
        if language_model is None:
            model = _load_base_classifier(name, base)
        else:
            model = from_transformers(base, None, language_model).module
        with explaining_failure(name):
            adapted = peft.PeftModel.from_pretrained(model, repository, revision=revision, torch_device="cpu")
            merged = adapted.merge_and_unload().eval()
        loaded = described_by_transformers(merged)
        if pixels_keyword(merged) is None:
            loaded.preprocessor = load_tokenizer(_source_of("tokenizer_config.json", name, base), merged)
        else:
            loaded.preprocessor = load_image_processor(_source_of("preprocessor_config.json", name, base), merged)
    return loaded


def _base_of(name: str) -> str:
    """Return the name of the adapter's base model, with its revision if the adapter gives one."""
    repository, revision = split_revision(name)
    with explaining_failure(name):
        config = require("peft").PeftConfig.from_pretrained(repository, revision=revision)
    check_adapter(config)
    base = config.base_model_name_or_path
    if not base:
        raise ValueError(f"{name} names no base model. Set base_model_name_or_path in its adapter_config.json.")
    return f"{base}@{config.revision}" if config.revision else base


def _source_of(file_name: str, adapter: str, base: str) -> str:
    """Return the adapter's name if it has this file, and otherwise the base model's."""
    return adapter if has_file(adapter, file_name) else base


def _load_base_classifier(name: str, base: str) -> nn.Module:
    """Load the base model, with a head of the size that the adapter holds."""
    repository, revision = split_revision(name)
    with explaining_failure(name):
        stored = require("peft").load_peft_weights(repository, "cpu", revision=revision)
    state = {key.removeprefix(_PEFT_PREFIX): value for key, value in stored.items()}
    config = load_config(_source_of("config.json", name, base))  # An adapter's own config names its classes.
    takes_texts = type(config) in require("transformers").MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    model_class = classifier_class(takes_images=not takes_texts)
    with explaining_failure(base):
        config.num_labels = _n_classes(model_class, config, state)
    loaded = load_pretrained(model_class, base, config)
    check_problem(name, config)
    untrained = [key for key in loaded.untrained if key not in state]
    if untrained:
        raise ValueError(
            f"Neither {name} nor its base model has weights for {listing(untrained, 4)}, which would be random. "
            f"Save the adapter with those in modules_to_save, or for a language model give {option('prompt')} and "
            f"{option('answers')}."
        )
    return loaded.model


def _n_classes(model_class: ModelClass, config: PretrainedConfig, state: State) -> int:
    """Return the number of classes of the adapter's head, or the config's number if the adapter holds no head.

    The head's weights are those whose shape changes when the config is given one more class.
    """
    wider_config = copy.deepcopy(config)
    wider_config.num_labels = n_labels_of(config) + 1
    original = without_weights(model_class, config).state_dict()
    wider = without_weights(model_class, wider_config).state_dict()
    for key, value in original.items():
        if key in state and value.shape != wider[key].shape:
            return len(state[key])
    return n_labels_of(config)
