"""NAME@REVISION: a branch, a tag or a commit of a model on the hub."""

import os
from typing import Any


def split_revision(name: str) -> tuple[str, str | None]:
    """A repository's name cannot hold an @, but a folder's can."""
    repository, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
    return repository, revision or None


def located(name: str) -> dict[str, Any]:
    """The arguments that tell `from_pretrained` where to look."""
    repository, revision = split_revision(name)
    return {"pretrained_model_name_or_path": repository, "revision": revision}
