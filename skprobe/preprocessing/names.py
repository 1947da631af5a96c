"""The name of a model's tokenizer, for someone who serves an exported file without skprobe."""

from pathlib import Path

from skprobe.preprocessing import Preprocessor


def tokenizer_name(preprocessor: Preprocessor | None) -> str | None:
    """Return the name that the tokenizer was loaded by, or None if there is no tokenizer or it has no name.

    Of an absolute path only the last folder is given, so that the files that are shared hold no path of this computer.
    """
    name = str(getattr(getattr(preprocessor, "tokenizer", None), "name_or_path", ""))
    if Path(name).is_absolute():
        name = Path(name).name
    return name or None
