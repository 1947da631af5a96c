"""Load hf:NAME or a local folder: a classifier or a language model of transformers. Its own code is never run."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import torch
from torch import nn

from skprobe.common.extras import require
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.labels.model_names import own_names
from skprobe.messages import listing, option, warn
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.from_timm import from_timm
from skprobe.network.loading.hub import explaining_failure, first_sentence, located, quietly
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.weights import State, check_fit, resize_heads
from skprobe.preprocessing.texts import MissingTokenizer, TextPreprocessor, TransformersTokenizer
from skprobe.provenance import JSON
from skprobe.tasks import POSITION_TASKS, Task

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# A language model with this many weights is large. Fewer take under 4 GB in float32, which is exact and is quicker on
# most CPUs.
_LARGE = 10**9

# The precision in which to load a language model. "by size" means as stored for a large model, and otherwise float32.
Precision = Literal["float32", "stored", "by size"]
# A model class of transformers, or an auto class such as AutoModelForCausalLM. They have no common base.
ModelClass = Any


def from_transformers(
    name: str,
    checkpoint: Checkpoint | None,
    language_model: Precision | None = None,
    size: tuple[int, int] | None = None,
    task: Task | None = None,
) -> LoadedModel:
    """Load a classifier or, if `language_model` gives a precision, a model that predicts the next token.

    A timm model on the hub or in a folder is passed on to timm, which needs the `size` of the images.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
        if "pretrained_cfg" in _read_config(folder):
            return from_timm(f"local-dir:{name}", checkpoint, size)
    with quietly():
        config = load_config(name)
        if config.model_type == "timm_wrapper":
            return from_timm(f"hf-hub:{name}", checkpoint, size)
        config = _config_of_checkpoint(checkpoint, config.model_type) or config
        tokenizer_source = _folder_holding(checkpoint, "tokenizer_config.json") or name
        if language_model is not None:
            model = _load_language_model(name, config, checkpoint, language_model).eval()
            return LoadedModel(model, preprocessor=load_tokenizer(tokenizer_source, model))

        check_problem(name, config)
        model_class, takes_images = _class_for(name, config, checkpoint, task)
        model = _load_classifier(model_class, name, config, checkpoint).eval()
        loaded = described_by_transformers(model)
        if takes_images:
            trained_with = _folder_holding(checkpoint, "preprocessor_config.json")
            is_from_user = trained_with is not None
            loaded.preprocessor = load_image_processor(trained_with or name, model, is_from_user=is_from_user)
        else:
            loaded.preprocessor = load_tokenizer(tokenizer_source, model)
    return loaded


def _class_for(
    name: str, config: PretrainedConfig, checkpoint: Checkpoint | None, task: Task | None
) -> tuple[ModelClass, bool]:
    """Return the auto class that loads the model for its task, and whether the model takes images."""
    saved_for = _task_of(_architecture(config), config)
    task = task or saved_for
    is_other_head = task in POSITION_TASKS and task != saved_for and _architecture(config) != ""
    if checkpoint is None and is_other_head:
        raise ValueError(
            f"{name} is a {_architecture(config)}, with no trained head for {task}. {_fine_tuning_advice()}"
        )
    if task == "tokens":
        return require("transformers").AutoModelForTokenClassification, False
    if task == "pixels":
        return require("transformers").AutoModelForSemanticSegmentation, True
    if checkpoint is None:
        _check_has_head(name, config)
    takes_images = _takes_images(name, config)
    return classifier_class(takes_images), takes_images


def _task_of(architecture: str, config: PretrainedConfig) -> Task:
    """Return the task that a model names for itself, by the name of its class or in its config."""
    if "ForTokenClassification" in architecture:
        return "tokens"
    if "ForSemanticSegmentation" in architecture:
        return "pixels"
    if getattr(config, "problem_type", None) == "multi_label_classification" and n_labels_of(config) > 1:
        return "multilabel"
    return "classes"


def described_by_transformers(model: PreTrainedModel) -> LoadedModel:
    """Return a model with its task and the class names of its config, and no preprocessor."""
    task = _task_of(type(model).__name__, model.config)
    labels = _labels_of(model.config)
    columns = list(range(len(labels)))
    if len(labels) < 2 or sorted(labels) != columns:  # A single logit stands for two classes, so one name is too few.
        return LoadedModel(model, task=task)
    names, aliases = own_names([labels[column] for column in columns])
    return LoadedModel(model, class_names=names, class_aliases=aliases, task=task)


def _labels_of(config: PretrainedConfig) -> dict[int, str]:
    """Map each column to its name in `id2label`, or in `label2id` if only that has real names for those columns."""
    labels = {int(column): str(label) for column, label in (config.id2label or {}).items()}
    entries = (config.label2id or {}).items()
    inverse = {int(column): str(label) for label, column in entries if str(column).isdecimal()}
    if inverse.keys() != labels.keys() or inverse == labels:
        return labels
    if all(label == f"LABEL_{column}" for column, label in labels.items()):
        return inverse
    if sorted(inverse.values()) == sorted(labels.values()):
        warn(
            "The model's config gives its classes one order in id2label and another in label2id. That of id2label is "
            f"used: {listing(label for _, label in sorted(labels.items()))}. If training used the other, correct the "
            f"config or give {option('classes')}."
        )
    return labels


def check_problem(name: str, config: PretrainedConfig) -> None:
    """Refuse a model that was trained for regression."""
    if getattr(config, "problem_type", None) == "regression":
        raise ValueError(f"{name} was trained for regression. skprobe calibrates the probabilities of classes.")


def n_labels_of(config: PretrainedConfig) -> int:
    """Return the number of outputs of a classifier with this config."""
    return cast(int, config.num_labels)


def classifier_class(takes_images: bool) -> ModelClass:
    """Return the auto class that loads a classifier of images, or of texts."""
    transformers = require("transformers")
    if takes_images:
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForSequenceClassification


def load_config(name: str) -> PretrainedConfig:
    """Load the config of a folder or a repository."""
    with explaining_failure(name):
        return require("transformers").AutoConfig.from_pretrained(**located(name), trust_remote_code=False)


class Pretrained(NamedTuple):
    """A model that `from_pretrained` loaded, and the keys that did not fit."""

    model: PreTrainedModel
    missing: list[str]
    unexpected: list[str]
    reshaped: list[str]

    @property
    def untrained(self) -> list[str]:
        """The keys whose weights are random."""
        return sorted({*self.missing, *self.reshaped})


def load_pretrained(
    model_class: ModelClass, name: str, config: PretrainedConfig, as_stored: bool = False
) -> Pretrained:
    """Load the weights of a folder or a repository, in float32 or in the precision that they are stored in."""
    with explaining_failure(name):
        return _from_pretrained(model_class, as_stored, **located(name), config=config, trust_remote_code=False)


def load_image_processor(name: str, model: nn.Module, *, is_from_user: bool = False) -> ImagePreprocessor:
    """Load an image processor. If there is none, the result raises an error only when it is given images."""
    transformers = require("transformers")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(**located(name), trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        missing = ImagePreprocessor.missing(
            f"{name} has no usable image processor ({first_sentence(error)}). Save it beside the model, with "
            f"processor.save_pretrained(FOLDER). If training had none, give {option('image_size')}, {option('mean')} "
            f"and {option('std')}, or give {option('transform')}.",
            model,
        )
        missing.is_from_user = is_from_user
        return missing
    preprocessor = ImagePreprocessor.from_processor(processor, model, is_from_user=is_from_user)
    if getattr(processor, "reduce_labels", False) is True:
        # transformers no longer reads this older name. It counts unless the file also has the newer one.
        stored, _ = processor.get_image_processor_dict(**located(name))
        preprocessor.reduces_labels = bool(stored.get("do_reduce_labels", True))
    return preprocessor


def load_tokenizer(name: str, model: nn.Module) -> TextPreprocessor:
    """Load a tokenizer. If there is none, the result raises an error only when it is given texts."""
    transformers = require("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**located(name), trust_remote_code=False)
        # A tokenizer is built even if its files are missing. It then has only special tokens and a word boundary.
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
            raise ValueError("its vocabulary is empty")
    except (OSError, ValueError, TypeError, ImportError) as error:
        return MissingTokenizer(
            f"{name} has no usable tokenizer ({first_sentence(error)}). Save it beside the model, with "
            "tokenizer.save_pretrained(FOLDER)."
        )
    return TransformersTokenizer.for_model(tokenizer, model)


def _read_config(folder: Path) -> JSON:
    """Return a folder's config.json as it is written, which may be that of timm."""
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        inner = sorted(str(path.parent) for path in folder.glob("*/config.json"))
        if inner:
            raise ValueError(f"The folder {folder} is no model, but holds some. Name one: {listing(inner)}.") from error
        raise ValueError(
            f"The folder {folder} has no readable config.json, so it holds no model. Give a folder that "
            "save_pretrained wrote. The model comes first, and the data second."
        ) from error


def _folder_holding(checkpoint: Checkpoint | None, file_name: str) -> str | None:
    """Return the checkpoint's folder if this file was saved there with the weights, as the Trainer does."""
    if checkpoint is None or checkpoint.beside(file_name) is None:
        return None
    return str(checkpoint.path.parent)


def _config_of_checkpoint(checkpoint: Checkpoint | None, model_type: str) -> PretrainedConfig | None:
    """Return the config that was saved with the weights, if there is one for this type of model."""
    folder = _folder_holding(checkpoint, "config.json")
    if folder is None or _read_config(Path(folder)).get("model_type") != model_type:
        return None
    return load_config(folder)


def _architecture(config: PretrainedConfig) -> str:
    """Return the name of the class that saved the config, or "" if the config does not say."""
    return config.architectures[0] if config.architectures else ""


def _fine_tuning_advice() -> str:
    return f"Name a fine-tuned classifier, or give the checkpoint of one with {option('weights')}."


def _check_has_head(name: str, config: PretrainedConfig) -> None:
    """Refuse a model that was not saved as a classifier of whole texts or images.

    Loading alone would not show every such mistake, as a token classifier's head has the right names and shapes.
    """
    architecture = _architecture(config)
    if not architecture or "ForImageClassification" in architecture or "ForSequenceClassification" in architecture:
        return
    message = f"{name} is a {architecture}, with no trained head for a whole text or image. {_fine_tuning_advice()}"
    if _language_model_class(config) is not None:
        message += f" Or prompt it, with {option('prompt')} and {option('answers')}."
    else:
        message += " To put a head of your own on it, see docs/recipes.md."
    raise ValueError(message)


def _takes_images(name: str, config: PretrainedConfig) -> bool:
    """Tell whether the model classifies images or texts, and refuse a model that can do neither."""
    transformers = require("transformers")
    is_saved_for_texts = "ForSequenceClassification" in _architecture(config)
    if not is_saved_for_texts and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return True
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise ValueError(
            f"{name} has the type {config.model_type!r}, for which transformers has no image or text classifier. "
            "Build the model in a FILE.py:FACTORY, as docs/recipes.md shows."
        )
    return False


def _language_model_class(config: PretrainedConfig) -> ModelClass | None:
    """Return the auto class that loads a language model, or None if the model does not predict the next token."""
    transformers = require("transformers")
    architecture = _architecture(config)
    if architecture and not architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return None
    if config.is_encoder_decoder:
        is_known = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForSeq2SeqLM if is_known else None
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    # A language model that can also read images is given texts alone. Early versions of transformers lack this class.
    if type(config) in getattr(transformers, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", ()):
        return transformers.AutoModelForImageTextToText
    return None


def _load_language_model(
    name: str, config: PretrainedConfig, checkpoint: Checkpoint | None, precision: Precision
) -> PreTrainedModel:
    model_class = _language_model_class(config)
    if model_class is None:
        raise ValueError(
            f"{name} is a {_architecture(config) or config.model_type}, and a prompt needs a causal or "
            f"encoder-decoder language model. Name one, or drop {option('prompt')}."
        )
    skeleton = without_weights(model_class, copy.deepcopy(config))
    as_stored = precision == "stored" or (precision == "by size" and skeleton.num_parameters() >= _LARGE)
    if checkpoint is None:
        return _load_published(model_class, name, config, as_stored)
    return _load_state(type(skeleton), config, checkpoint.state_for(skeleton), checkpoint.path, as_stored)


def _load_classifier(
    model_class: ModelClass, name: str, config: PretrainedConfig, checkpoint: Checkpoint | None
) -> PreTrainedModel:
    """Load a classifier in float32. A checkpoint with another number of classes replaces the config's classes."""
    if checkpoint is None:
        return _load_published(model_class, name, config, as_stored=False)
    skeleton = without_weights(model_class, config)
    state = checkpoint.state_for(skeleton)
    n_labels = n_labels_of(config)
    n_classes = resize_heads(skeleton, state, n_labels)
    if n_classes != n_labels:
        config.id2label = {column: f"LABEL_{column}" for column in range(n_classes)}
        config.label2id = {label: column for column, label in config.id2label.items()}
    return _load_state(type(skeleton), config, state, checkpoint.path, as_stored=False)


def without_weights(model_class: ModelClass, config: PretrainedConfig) -> PreTrainedModel:
    """Build a model on the meta device, where its weights have names and shapes but take no memory."""
    with torch.device("meta"):
        return model_class.from_config(config, trust_remote_code=False)


def _load_published(model_class: ModelClass, name: str, config: PretrainedConfig, as_stored: bool) -> PreTrainedModel:
    loaded = load_pretrained(model_class, name, config, as_stored)
    if loaded.untrained:
        raise ValueError(
            f"{name} has no weights for {listing(loaded.untrained, 4)}, which would be random. {_fine_tuning_advice()}"
        )
    return loaded.model


def _load_state(
    model_class: ModelClass, config: PretrainedConfig, state: State, path: Path, as_stored: bool
) -> PreTrainedModel:
    """Build a model from a checkpoint's weights. `from_pretrained` does it, since it renames keys of old releases."""
    loaded = _from_pretrained(
        model_class, as_stored, pretrained_model_name_or_path=None, config=config, state_dict=state
    )
    check_fit(path, loaded.missing, loaded.unexpected, loaded.reshaped)
    return loaded.model


def _from_pretrained(model_class: ModelClass, as_stored: bool, **arguments: object) -> Pretrained:
    """Call `from_pretrained` in a way that reports the keys that do not fit, in version 4 or 5 of transformers."""
    major_version = int(require("transformers").__version__.partition(".")[0])
    dtype_keyword = "dtype" if major_version >= 5 else "torch_dtype"
    arguments[dtype_keyword] = "auto" if as_stored else torch.float32
    model, report = model_class.from_pretrained(**arguments, output_loading_info=True, ignore_mismatched_sizes=True)
    # An entry is a key, or a tuple of a key and its two shapes.
    reshaped = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    return Pretrained(model, list(report["missing_keys"]), list(report["unexpected_keys"]), reshaped)
