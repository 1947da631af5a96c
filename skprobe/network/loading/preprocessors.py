"""Make a preprocessor of what the user gave beside a model: a tokenizer, an image processor, or their own function."""

import inspect
import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import nn

from skprobe.common.extras import is_instance, require
from skprobe.common.modules import modules_of
from skprobe.images.preprocessor import ImagePreprocessor, pixels_keyword
from skprobe.images.transforms import UserTransform
from skprobe.messages import option
from skprobe.network.loading.factories import call_factory, defined_in_file
from skprobe.network.loading.hub import check_revision, located
from skprobe.preprocessing import JSON, Preprocessor
from skprobe.preprocessing.object_tokenizer import ObjectTokenizer
from skprobe.preprocessing.texts import FunctionTokenizer, TextPreprocessor, TransformersTokenizer

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedTokenizerBase

# These parts of a repr differ between processes or machines: addresses, the module of a class, and paths.
_UNSTABLE = re.compile(r" at 0x[0-9a-fA-F]+|(?<=<)(?:\w+\.)+|(?<=['\"])(?:[A-Za-z]:)?[/\\][^'\"]*")


def from_tokenizer_option(given: Any, model: nn.Module) -> Preprocessor:
    """Return the preprocessor for a tokenizer or an image processor of transformers, or for a tokenizer's name."""
    if isinstance(given, str | os.PathLike):
        given = _load_tokenizer(os.path.expanduser(given))
    if _is_tokenizer(given):
        return TransformersTokenizer.for_model(given, _without_adapter(model))
    if _is_processor(given):
        return _from_processor(given, model)
    raise TypeError(
        "tokenizer must be a tokenizer or an image processor of transformers, or a tokenizer's name or folder, "
        f"not {type(given).__name__}. To use a function of your own, return it beside the model from a FILE.py:FACTORY."
    )


def from_transform_option(given: Any, model: nn.Module, own: ImagePreprocessor | None = None) -> ImagePreprocessor:
    """Return the preprocessor for the option `transform`: a function, FILE.py:NAME, or an image processor.

    A function says nothing about masks, so those are still read as the model's `own` preprocessor says.
    """
    if _is_processor(given):
        return _from_processor(given, model)
    preprocessor = _from_user_transform(user_transform(given), model, "The transform")
    preprocessor.reduces_labels = own is not None and own.reduces_labels
    return preprocessor


def from_factory_result(function: Callable[..., Any], model: nn.Module, spec: str) -> Preprocessor:
    """Return the preprocessor for what the factory `spec` returned beside its model.

    A plain function is taken to be a tokenizer if the model has an embedding table and no 2D convolution.
    """
    if _is_tokenizer(function) or _is_processor(function):
        return from_tokenizer_option(function, model)
    from_file = FunctionFromFile(function, _with_absolute_path(spec), _second_result)
    layer_types = {type(module) for module in modules_of(model)}
    if layer_types & {nn.Embedding, nn.EmbeddingBag} and nn.Conv2d not in layer_types:
        record = {"kind": "tokenizer function", "function": _stable_name(function)}
        first_argument = next(iter(inspect.signature(model.forward).parameters))
        return FunctionTokenizer(from_file, record, first_argument)
    return _from_user_transform(UserTransform(from_file), model, f"The transform of {spec}")


def user_transform(given: Any) -> UserTransform:
    """Return the transform that the option `transform` is, or names as FILE.py:NAME."""
    if isinstance(given, str | os.PathLike):
        spec = os.fspath(given)
        return UserTransform(FunctionFromFile(_named_transform(spec), _with_absolute_path(spec), _named_transform))
    if not callable(given):
        raise TypeError(f"transform must be a function of a PIL image, or FILE.py:NAME; got {type(given).__name__}.")
    return UserTransform(given)


def with_text_settings(own: Preprocessor | None, max_length: int | None, recorded: JSON | None) -> Preprocessor | None:
    """Return the model's preprocessor with the option `max_length`, or as an earlier extraction `recorded` it."""
    if recorded is not None and "max_length" in recorded:
        if isinstance(own, ObjectTokenizer) and "own_tokens" not in recorded:
            own = own.plain
        if isinstance(own, TextPreprocessor) and own.tokenizer is not None:
            return own.limited_to(recorded["max_length"])
        return own  # The caller refuses this when it compares the records.
    if max_length is None:
        return own
    if not isinstance(own, TextPreprocessor):
        raise ValueError(f"{option('max_length')} is for texts, and the model has no tokenizer. Drop it.")
    if own.max_positions is not None and max_length > own.max_positions:
        raise ValueError(
            f"{option('max_length', max_length)} is more than the {own.max_positions:,} tokens that the model takes. "
            "Lower it, or drop it."
        )
    if own.tokenizer is not None and max_length <= own.tokenizer.num_special_tokens_to_add():
        raise ValueError(f"{option('max_length', max_length)} leaves no room beside the special tokens. Raise it.")
    return own.limited_to(max_length)


def check_adapter(config: "PeftConfig") -> None:
    """Refuse a PEFT adapter that learns a prompt."""
    if config.is_prompt_learning:
        raise ValueError(
            "The adapter adds virtual tokens, which the padding mask does not cover, so a text's features would "
            "depend on its batch. Only adapters that change weights, such as LoRA, are supported."
        )


@dataclass
class FunctionFromFile:
    """A function from the user's file, which can always be sent to a worker process.

    If the function itself does not pickle, the worker runs the file again, and gets the function as `find(spec)`.
    """

    function: Callable[..., Any]
    spec: str
    find: Callable[[str], Callable[..., Any]]

    def __call__(self, *inputs: object) -> Any:
        return self.function(*inputs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            # A file that cannot be imported by its own name is run as the module `_factory_DIGEST`.
            is_importable = b"_factory_" not in pickle.dumps(self.function)
        except (pickle.PicklingError, AttributeError, TypeError):
            is_importable = False
        if is_importable:
            return FunctionFromFile, (self.function, self.spec, self.find)
        return _found_again, (self.spec, self.find)


def _found_again(spec: str, find: Callable[[str], Callable[..., Any]]) -> FunctionFromFile:
    return FunctionFromFile(find(spec), spec, find)


def _second_result(spec: str) -> Callable[..., Any]:
    """Call a factory, and return the transform or the tokenizer that it gives beside its model."""
    result, _ = call_factory(spec)
    return result[1]


def _named_transform(spec: str) -> Callable[..., Any]:
    """Return the transform that FILE.py:NAME is, or that it returns if it can be called with no arguments."""
    found, _ = defined_in_file(spec)
    if not (inspect.isfunction(found) or inspect.isclass(found)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError:
        return found
    transform: Any = found()
    return transform


def _with_absolute_path(spec: str) -> str:
    path, _, name = spec.rpartition(":")
    return f"{Path(path).expanduser().resolve()}:{name}"


def _is_tokenizer(value: object) -> bool:
    return hasattr(value, "pad_token")


def _is_processor(value: object) -> bool:
    return hasattr(value, "to_json_string")


def _from_processor(processor: Any, model: nn.Module) -> ImagePreprocessor:
    """Return the preprocessor for an image processor, or for a processor that holds one beside a tokenizer."""
    image_processor = getattr(processor, "image_processor", processor)
    return ImagePreprocessor.from_processor(image_processor, model, is_from_user=True)


def _load_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    repository = name.removeprefix("hf:")
    try:
        return require("transformers").AutoTokenizer.from_pretrained(**located(repository), trust_remote_code=False)
    except (OSError, ValueError) as error:
        check_revision(repository, error)
        raise OSError(f"The tokenizer {name} could not be loaded. Check the name, files and connection.") from error


def _without_adapter(model: Any) -> nn.Module:
    """Return the model inside PEFT's wrapper, whose signature hides some arguments, such as `token_type_ids`."""
    if not is_instance(model, "peft", "PeftModel"):
        return model
    check_adapter(model.active_peft_config)
    return model.get_base_model()


def _from_user_transform(transform: UserTransform, model: nn.Module, name: str) -> ImagePreprocessor:
    """Return the preprocessor that calls the user's transform. `name` is what errors call the transform."""
    function = transform.own.function if isinstance(transform.own, FunctionFromFile) else transform.own
    record = {"kind": "transform", "transform": _stable_name(function), **_effect_on_fixed_image(transform, name)}
    return ImagePreprocessor(transform, record, pixels_keyword(model), is_from_user=True)


def _stable_name(function: object) -> str:
    """Return a function's name, or else its repr on one line, in a form that is the same in every process."""
    name = getattr(function, "__name__", None) or repr(function)
    return " ".join(_UNSTABLE.sub("", name).split())


def _effect_on_fixed_image(transform: UserTransform, name: str) -> JSON:
    """Return the shape and the range that a transform gives to a fixed image. Refuse a transform that is random.

    These tell apart two functions that have the same name.
    """
    ramp = Image.linear_gradient("L")
    image = Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")])
    random_state = torch.get_rng_state()
    try:
        row = transform(image).double()
    except Exception as error:  # It is the user's code.
        raise ValueError(
            f"{name} failed on a 256 x 256 image: {error}. It must take an RGB PIL image and return a tensor."
        ) from error
    if not torch.equal(random_state, torch.get_rng_state()):
        raise ValueError(f"{name} is random. Give the one for evaluation, without augmentation.")
    # Adding 0.0 turns -0.0 into 0.0.
    value_range = [round(float(value), 2) + 0.0 for value in (row.min(), row.max())]
    return {"shape": list(row.shape), "range": value_range}
