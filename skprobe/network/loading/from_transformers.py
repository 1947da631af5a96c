"""hf:NAME or a local folder: the classifiers and language models of transformers. No code of theirs is run."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch

from skprobe.common.extras import require
from skprobe.messages import listing
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.from_timm import from_timm
from skprobe.network.loading.hub import check_revision, located
from skprobe.network.loading.images import ProcessedImage
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.names import own_names
from skprobe.network.loading.texts import Tokenize
from skprobe.network.loading.weights import check_fit, resize_heads

_FINE_TUNED = "Name a fine-tuned classifier, or give the checkpoint of one with --weights."
_LARGE = 10**9  # Weights. Fewer take under 4 GB in float32, which is exact and on most CPUs quicker.

# Of a language model. "by size" is as stored for a large one, and float32 for others.
Precision = Literal["float32", "stored", "by size"]


def from_transformers(
    name: str,
    checkpoint: Checkpoint | None,
    language_model: Precision | None = None,
    size: tuple[int, int] | None = None,
) -> LoadedModel:
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
        if "pretrained_cfg" in _folder_config(folder):
            return from_timm(f"local-dir:{name}", checkpoint, size)
    transformers = require("transformers")
    with quiet(transformers):
        with loading(name):
            config = transformers.AutoConfig.from_pretrained(**located(name), trust_remote_code=False)
        if config.model_type == "timm_wrapper":
            return from_timm(f"hf-hub:{name}", checkpoint, size)
        config = _as_trained(transformers, config, checkpoint)
        if language_model is not None:
            loaded = LoadedModel(_language_model(transformers, name, config, checkpoint, language_model).eval())
            add_tokenizer(loaded, transformers, _folder_with(checkpoint, "tokenizer_config.json") or name)
            return loaded
        takes_images = _takes_images(transformers, name, config, has_checkpoint=checkpoint is not None)
        auto = getattr(transformers, f"AutoModelFor{'Image' if takes_images else 'Sequence'}Classification")
        model = _published(auto, name, config) if checkpoint is None else _fine_tuned(auto, config, checkpoint)
        loaded = described_by_transformers(model.eval())
        if takes_images:
            trained_with = _folder_with(checkpoint, "preprocessor_config.json")
            add_processor(loaded, transformers, trained_with or name)
            loaded.has_own_preprocessing = trained_with is not None
        else:
            add_tokenizer(loaded, transformers, _folder_with(checkpoint, "tokenizer_config.json") or name)
    return loaded


def _folder_with(checkpoint: Checkpoint | None, file: str) -> str | None:
    """The checkpoint's folder, if the Trainer saved this file there too."""
    path = checkpoint and checkpoint.beside(file)
    return str(path.parent) if path else None


def _as_trained(transformers: Any, config: Any, checkpoint: Checkpoint | None) -> Any:
    """The config that was saved with the weights, if it is of this kind of model."""
    folder = _folder_with(checkpoint, "config.json")
    if folder is None or _folder_config(Path(folder)).get("model_type") != config.model_type:
        return config
    with loading(folder):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def described_by_transformers(model: Any) -> LoadedModel:
    labels = {int(column): str(label) for column, label in (model.config.id2label or {}).items()}
    complete = sorted(labels) == list(range(len(labels))) and len(labels) > 1  # One logit stands for two classes.
    names, aliases = own_names([labels[column] for column in sorted(labels)]) if complete else (None, None)
    keyword = "pixel_values" if model.main_input_name == "pixel_values" else None
    return LoadedModel(model, class_names=names, class_aliases=aliases, image_keyword=keyword)


def _folder_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        if inner := sorted(str(path.parent) for path in folder.glob("*/config.json")):
            raise ValueError(f"The folder {folder} is no model, but holds some. Name one: {listing(inner)}.") from error
        raise ValueError(
            f"The folder {folder} has no readable config.json, so it holds no model. Give a folder that "
            "save_pretrained wrote. The model comes first in a command, and the data second."
        ) from error


def check_problem(name: str, config: Any) -> None:
    if getattr(config, "problem_type", None) in ("multi_label_classification", "regression"):
        raise ValueError(f"{name} was trained for {config.problem_type}. skprobe calibrates one label a row.")


def _takes_images(transformers: Any, name: str, config: Any, has_checkpoint: bool) -> bool:
    architecture = (config.architectures or [""])[0]
    of_images = "ForImageClassification" in architecture
    of_texts = "ForSequenceClassification" in architecture
    # A token classifier's head has the right names and shapes, so loading alone would not show the mistake.
    if architecture and not (of_images or of_texts or has_checkpoint):
        hint = " Or prompt it, with --prompt and --answers." if _language_class(transformers, config) else ""
        raise ValueError(
            f"{name} is a {architecture}, with no trained head for a whole text or image. {_FINE_TUNED}{hint}"
        )
    check_problem(name, config)
    if not of_texts and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return True
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise ValueError(f"transformers has no image or text classifier of type {config.model_type!r}, as {name} is.")
    return False


def _language_class(transformers: Any, config: Any) -> Any:
    """The class that loads it as a language model, or None if it was not trained to predict the next token."""
    architecture = (config.architectures or ["ForCausalLM"])[0]
    if not architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return None
    if config.is_encoder_decoder:
        is_known = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForSeq2SeqLM if is_known else None
    return transformers.AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def _language_model(
    transformers: Any, name: str, config: Any, checkpoint: Checkpoint | None, precision: Precision
) -> Any:
    auto = _language_class(transformers, config)
    if auto is None:
        raise ValueError(
            f"{name} is a {(config.architectures or [config.model_type])[0]}, and a prompt needs a causal or "
            "encoder-decoder language model. Name one, or drop --prompt (prompt=)."
        )
    with torch.device("meta"):
        skeleton = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    as_stored = precision == "stored" or (precision == "by size" and skeleton.num_parameters() >= _LARGE)
    if checkpoint is None:
        return _published(auto, name, config, as_stored)
    return _from_state(skeleton, config, checkpoint.state_for(skeleton), checkpoint, as_stored)


def _published(auto: Any, name: str, config: Any, as_stored: bool = False) -> Any:
    with loading(name):
        model, report = auto.from_pretrained(
            **located(name), config=config, trust_remote_code=False, **load_options(as_stored)
        )
    untrained = sorted([*report["missing_keys"], *reshaped(report)])
    if untrained:
        raise ValueError(f"{name} has no weights for {listing(untrained, 4)}, which would be random. {_FINE_TUNED}")
    return model


def _fine_tuned(auto: Any, config: Any, checkpoint: Checkpoint) -> Any:
    with torch.device("meta"):
        skeleton = auto.from_config(config, trust_remote_code=False)
    state = checkpoint.state_for(skeleton)
    n_classes = resize_heads(skeleton, state, config.num_labels)
    if n_classes != config.num_labels:
        config.id2label = {column: f"LABEL_{column}" for column in range(n_classes)}
        config.label2id = {label: column for column, label in config.id2label.items()}
    return _from_state(skeleton, config, state, checkpoint, as_stored=False)


def _from_state(skeleton: Any, config: Any, state: dict[str, Any], checkpoint: Checkpoint, as_stored: bool) -> Any:
    # transformers renames the keys of checkpoints that its earlier releases wrote.
    model, report = type(skeleton).from_pretrained(None, config=config, state_dict=state, **load_options(as_stored))
    check_fit(checkpoint.path, report["missing_keys"], report["unexpected_keys"], reshaped(report))
    return model


def load_options(as_stored: bool) -> dict[str, Any]:
    is_recent = int(require("transformers").__version__.partition(".")[0]) >= 5
    precision = {"dtype" if is_recent else "torch_dtype": "auto" if as_stored else torch.float32}
    return {"output_loading_info": True, "ignore_mismatched_sizes": True, **precision}


def reshaped(report: dict[str, Any]) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]


@dataclass(frozen=True)
class _Absent:
    """Stands for preprocessing that could not be loaded. Data that is already tensors never calls it."""

    message: str

    def __call__(self, *inputs: Any) -> NoReturn:
        raise ValueError(self.message)


def add_processor(loaded: LoadedModel, transformers: Any, name: str) -> None:
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(**located(name), trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        fix = (
            "Save it beside the model, with processor.save_pretrained(FOLDER). If training had none, give "
            "--image-size, --mean and --std, or --transform."
        )
        loaded.prepare_image = _Absent(f"{name} has no usable image processor ({_gist(error)}). {fix}")
    else:
        loaded.prepare_image = ProcessedImage(processor)
        loaded.preprocessing = loaded.prepare_image.describe()


def add_tokenizer(loaded: LoadedModel, transformers: Any, name: str) -> None:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**located(name), trust_remote_code=False)
        # With its files missing it is built all the same, from the special tokens and at most a word boundary.
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
            raise ValueError("its vocabulary is empty")
    except (OSError, ValueError, TypeError, ImportError) as error:
        fix = "Save it beside the model, with tokenizer.save_pretrained(FOLDER)."
        loaded.tokenize = _Absent(f"{name} has no usable tokenizer ({_gist(error)}). {fix}")
    else:
        loaded.tokenize = Tokenize.suiting(tokenizer, loaded.module)
        loaded.preprocessing = loaded.tokenize.describe()


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client, safetensors and transformers each have their own errors.
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} needs code of its own, which skprobe never runs. If you trust it, load it in a "
                "FILE.py:FACTORY."
            ) from error
        check_revision(name, error)
        raise OSError(f"{name} could not be loaded: {_gist(error)}. Check the name, files and connection.") from error


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
