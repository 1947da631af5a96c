"""Fetch files through transformers, from a folder or from the Hugging Face Hub, and explain a failure.

A name on the hub may be written NAME@REVISION, where the revision is a branch, a tag or a commit.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from skprobe.common.extras import require


def split_revision(name: str) -> tuple[str, str | None]:
    """Split a name into its repository and its revision, if it has one. A folder's name is never split."""
    if os.path.isdir(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def located(name: str) -> dict[str, str | None]:
    """Return the arguments that tell `from_pretrained` where to look."""
    repository, revision = split_revision(name)
    return {"pretrained_model_name_or_path": repository, "revision": revision}


def has_file(name: str, file_name: str) -> bool:
    """Tell whether a folder or a repository holds a file. A repository's file is downloaded to find out."""
    if os.path.isdir(name):
        return os.path.isfile(os.path.join(name, file_name))
    repository, revision = split_revision(name)
    try:
        require("transformers").utils.cached_file(repository, file_name, revision=revision)
    except (OSError, ValueError):  # If the whole repository cannot be reached, loading the model reports that.
        return False
    return True


@contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    """Turn any error while loading `name` into a short one that names the cause."""
    try:
        yield
    except Exception as error:  # The hub's client, safetensors and transformers each have their own errors.
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} needs code of its own, which skprobe never runs. If you trust it, load it in a "
                "FILE.py:FACTORY."
            ) from error
        check_revision(name, error)
        raise OSError(
            f"{name} could not be loaded: {first_sentence(error)}. Check the name, files and connection."
        ) from error


def check_revision(name: str, error: BaseException) -> None:
    """Raise a clearer error if `error` came from a missing revision, which transformers may blame on the network."""
    repository, revision = split_revision(name)
    if revision is None:
        return
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == HTTPStatus.NOT_FOUND and type(cause).__name__ in ("RevisionNotFoundError", "HfHubHTTPError"):
            raise OSError(
                f"The revision {revision!r} of {repository} is not found. Check the name, and that a branch, a tag or "
                "a commit follows the @."
            ) from error
        cause = cause.__cause__


def first_sentence(error: Exception) -> str:
    """Return the first sentence of an error's message, without its full stop."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(".")


@contextmanager
def quietly() -> Iterator[None]:
    """Turn off the progress bars and the warnings of transformers for a while."""
    logging = require("transformers").utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
