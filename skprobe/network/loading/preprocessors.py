"""Give a model a tokenizer or an image processor of transformers that came apart from it."""

import os
from typing import Any

from skprobe.common.extras import is_instance, require
from skprobe.network.loading.hub import check_revision, located
from skprobe.network.loading.images import ProcessedImage
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.texts import Tokenize


def add_preprocessor(loaded: LoadedModel, given: Any) -> None:
    if isinstance(given, str | os.PathLike):
        given = _named_tokenizer(os.path.expanduser(given))
    if hasattr(given, "pad_token"):
        loaded.prepare_image = None
        loaded.tokenize = Tokenize.suiting(given, _takes_tokens(loaded.module))
        loaded.preprocessing = loaded.tokenize.describe()
    elif hasattr(given, "to_json_string"):
        loaded.prepare_image = ProcessedImage(getattr(given, "image_processor", given))
        loaded.preprocessing = loaded.prepare_image.describe()
        loaded.has_own_preprocessing = True
    else:
        raise TypeError(
            "tokenizer must be a tokenizer or an image processor of transformers, or a tokenizer's name or folder, "
            f"not {type(given).__name__}. Return a function of your own from a FILE.py:FACTORY."
        )


def _named_tokenizer(name: str) -> Any:
    auto = require("transformers").AutoTokenizer
    try:
        return auto.from_pretrained(**located(name.removeprefix("hf:")), trust_remote_code=False)
    except (OSError, ValueError) as error:
        check_revision(name.removeprefix("hf:"), error)
        raise OSError(f"The tokenizer {name} could not be loaded. Check the name, files and connection.") from error


def _takes_tokens(model: Any) -> Any:
    """The module whose signature names the arguments. PEFT's wrapper hides some, such as token_type_ids."""
    if not is_instance(model, "peft", "PeftModel"):
        return model
    check_adapter(model.active_peft_config)
    return model.get_base_model()


def check_adapter(config: Any) -> None:
    if config.is_prompt_learning:
        raise ValueError(
            "The adapter adds virtual tokens, which the padding mask does not cover, so a text's features would "
            "depend on its batch. Only adapters that change weights, such as LoRA, are supported."
        )
