"""Find out whether someone who has only a record and a tokenizer's name can give texts the same tokens."""

from typing import Any

from skprobe.preprocessing import JSON, Preprocessor
from skprobe.preprocessing.names import tokenizer_name
from skprobe.preprocessing.object_tokenizer import samples_of
from skprobe.preprocessing.texts import TextPreprocessor


def why_not_repeatable(record: JSON | None, preprocessor: Preprocessor | None) -> str | None:
    """Return a clause that says which step on texts the record does not hold, or None if no such step is known."""
    if record is None:
        return None
    if record["kind"] == "tokenizer function":
        return "your own function makes the tokens"
    if record.get("own_tokens"):
        return "the model object does more than call its tokenizer, such as lower-casing or applying a chat template"
    if isinstance(preprocessor, TextPreprocessor) and _differs_from_saved(preprocessor):
        return (
            f"the tokenizer gives other tokens than the one saved as {tokenizer_name(preprocessor)!r}, as when it was "
            "set to lower-case or was given new tokens"
        )
    return None


def _differs_from_saved(preprocessor: TextPreprocessor) -> bool:
    """Tell whether loading the tokenizer by its name gives another one. Nothing is downloaded to find that out."""
    own = preprocessor.tokenizer
    if tokenizer_name(preprocessor) is None:
        return False
    try:
        from transformers import AutoTokenizer

        saved = AutoTokenizer.from_pretrained(own.name_or_path, local_files_only=True, trust_remote_code=False)
        if saved.get_vocab() != own.get_vocab():
            return True
        return any(_tokens(saved, row) != _tokens(own, row) for row in samples_of(preprocessor))
    except Exception:  # The files may be gone, or need code of their own. The export does not depend on them.
        return False


def _tokens(tokenizer: Any, row: str | tuple[str, str]) -> list[int]:
    texts = (row,) if isinstance(row, str) else row
    return list(tokenizer(*texts, verbose=False)["input_ids"])
