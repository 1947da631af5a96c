"""Run a network over labelled data, and keep its blocks' activations for skprobe."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from extract.api import extract_activations

__all__ = ["extract_activations"]


def __getattr__(name: str) -> Any:
    if name != "extract_activations":
        raise AttributeError(f"module 'extract' has no attribute {name!r}")
    from extract.api import extract_activations  # On first use, so that --help does not wait for torch.

    return extract_activations
