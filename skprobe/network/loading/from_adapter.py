"""A PEFT adapter's folder or repository: its base model, with the adapter merged into the weights."""

import copy
import os
from typing import Any

import torch

from skprobe.common.extras import require
from skprobe.messages import listing
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.from_transformers import (
    Precision,
    add_processor,
    add_tokenizer,
    check_problem,
    described_by_transformers,
    from_transformers,
    load_options,
    loading,
    quiet,
    reshaped,
)
from skprobe.network.loading.hub import located, split_revision
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import check_adapter

_PREFIX = "base_model.model."


def is_adapter(name: str) -> bool:
    return _has_file(name, "adapter_config.json")


def from_adapter(name: str, checkpoint: Checkpoint | None, language_model: Precision | None) -> LoadedModel:
    if checkpoint is not None:
        raise ValueError(f"{name} is an adapter, which brings its own weights. Drop --weights (weights=).")
    transformers = require("transformers")
    peft = require("peft")
    repository, revision = split_revision(name)
    with quiet(transformers):
        with loading(name):
            adapter = peft.PeftConfig.from_pretrained(repository, revision=revision)
        check_adapter(adapter)
        if not adapter.base_model_name_or_path:
            raise ValueError(f"{name} names no base model. Set base_model_name_or_path in its adapter_config.json.")
        base = "@".join(filter(None, [adapter.base_model_name_or_path, adapter.revision]))
        if language_model is None:
            model = _classifier(transformers, name, base)
        else:
            model = from_transformers(base, None, language_model).module
        with loading(name):
            adapted = peft.PeftModel.from_pretrained(model, repository, revision=revision, torch_device="cpu")
            merged = adapted.merge_and_unload().eval()
        loaded = described_by_transformers(merged)
        if loaded.image_keyword is None:
            add_tokenizer(loaded, transformers, name if _has_file(name, "tokenizer_config.json") else base)
        else:
            add_processor(loaded, transformers, name if _has_file(name, "preprocessor_config.json") else base)
    return loaded


def _classifier(transformers: Any, name: str, base: str) -> Any:
    """The base model, with a head of the size that the adapter holds. A config.json beside it names the classes."""
    repository, revision = split_revision(name)
    with loading(name):
        stored = require("peft").load_peft_weights(repository, "cpu", revision=revision)
    state = {key.removeprefix(_PREFIX): value for key, value in stored.items()}
    with loading(base):
        described_in = name if _has_file(name, "config.json") else base
        config = transformers.AutoConfig.from_pretrained(**located(described_in), trust_remote_code=False)
        of_texts = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        auto = getattr(transformers, f"AutoModelFor{'Sequence' if of_texts else 'Image'}Classification")
        config.num_labels = _head_size(auto, config, state)
        options = load_options(as_stored=False)
        model, report = auto.from_pretrained(**located(base), config=config, trust_remote_code=False, **options)
    check_problem(name, config)
    if untrained := sorted({*report["missing_keys"], *reshaped(report)} - state.keys()):
        raise ValueError(
            f"Neither {name} nor its base model has weights for {listing(untrained, 4)}, which would be random. "
            "Save the adapter with those in modules_to_save, or for a language model give --prompt and --answers."
        )
    return model


def _head_size(auto: Any, config: Any, state: dict[str, torch.Tensor]) -> int:
    """The head's weights are those whose shape follows the number of classes."""
    wider = copy.deepcopy(config)
    wider.num_labels += 1
    with torch.device("meta"):
        usual, grown = (auto.from_config(each, trust_remote_code=False).state_dict() for each in (config, wider))
    head = [key for key in usual if usual[key].shape != grown[key].shape and key in state]
    return len(state[head[0]]) if head else int(config.num_labels)


def _has_file(name: str, file: str) -> bool:
    if os.path.isdir(name):
        return os.path.isfile(os.path.join(name, file))
    repository, revision = split_revision(name)
    try:
        require("transformers").utils.cached_file(repository, file, revision=revision)
    except (OSError, ValueError):  # If the repository itself is at fault, loading it says so.
        return False
    return True
