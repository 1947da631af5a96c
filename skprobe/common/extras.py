"""Import a library that only some kinds of model or data need."""

import importlib
import sys
from typing import Any

_INSTALL = {"timm": "timm torchvision", "torchvision": "timm torchvision"}
_INSTALL |= dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "onnx onnxscript onnxruntime")


def require(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise ModuleNotFoundError(
            f"This needs {library}, which is not installed. Run: pip install {_INSTALL.get(library, library)}",
            name=library,
        ) from error


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: no value has one of its classes before it is imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
