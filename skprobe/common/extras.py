"""Import a library that only some kinds of model or data need."""

import importlib
import sys
from types import ModuleType

# The packages to install together, for each library that does not work alone.
_INSTALL = {"timm": "timm torchvision", "torchvision": "timm torchvision"}
_INSTALL |= dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "onnx onnxscript onnxruntime")


def require(library: str) -> ModuleType:
    """Import an optional library, or raise an error that says how to install it."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise ModuleNotFoundError(
            f"This needs {library}, which is not installed. Run: pip install {_INSTALL.get(library, library)}",
            name=library,
        ) from error


def is_instance(value: object, module: str, name: str) -> bool:
    """Tell whether `value` is an instance of the class `name` of `module`.

    The module is not imported for this, since no instance can exist before something else has imported it.
    """
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
