"""NAME@REVISION: a branch, a tag or a commit of a model on the hub."""

import os
from http import HTTPStatus
from typing import Any


def split_revision(name: str) -> tuple[str, str | None]:
    """A repository's name cannot hold an @, but a folder's can."""
    repository, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
    return repository, revision or None


def located(name: str) -> dict[str, Any]:
    """The arguments that tell `from_pretrained` where to look."""
    repository, revision = split_revision(name)
    return {"pretrained_model_name_or_path": repository, "revision": revision}


def check_revision(name: str, error: BaseException) -> None:
    """transformers words some of a server's "not found" answers as a failure to connect."""
    repository, revision = split_revision(name)
    cause: BaseException | None = error
    while revision is not None and cause is not None:
        is_missing = getattr(getattr(cause, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND
        if is_missing and type(cause).__name__ in ("RevisionNotFoundError", "HfHubHTTPError"):
            raise OSError(
                f"The revision {revision!r} of {repository} is not found. Check the name, and that a branch, a tag or "
                "a commit follows the @."
            ) from error
        cause = cause.__cause__
