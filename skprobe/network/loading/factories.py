"""Run a user's Python file, and find or call a function in it that is named as FILE.py:FACTORY."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from skprobe.messages import listing
from skprobe.network.identity import source_digest


def call_factory(spec: str) -> tuple[Any, str]:
    """Call the function that `spec` names. Return its result, which may be anything, and a digest of its file."""
    factory, digest = defined_in_file(spec)
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise ValueError(
            f"{spec} must be callable with no arguments ({error}). Wrap it in a function that takes none."
        ) from error
    return factory(), digest


def defined_in_file(spec: str) -> tuple[Any, str]:
    """Run the file that `spec` names. Return the function or class that it names there, and a digest of the file."""
    file_name, colon, function_name = spec.rpartition(":")
    if not colon or not file_name.endswith(".py"):
        raise ValueError(f"{spec!r} does not name a function. Write it as FILE.py:FACTORY, as in mynet.py:build.")
    path = Path(file_name).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"The file {file_name} does not exist. Check the path in {spec!r}.")
    source = path.read_bytes()
    digest = source_digest(source)
    module = _run_file(path, source, digest)
    function = getattr(module, function_name, None)
    if not callable(function):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise ValueError(f"{file_name} has no function {function_name!r}. It defines: {listing(defined)}.")
    return function, digest


def _run_file(path: Path, source: bytes, digest: str) -> ModuleType:
    """Run the `source` of a file as a module, which can import the files beside it as a script can."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = _module_name(path, digest)
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module
    # An import might use cached bytecode, which is out of date if the file was edited within the same second.
    exec(compile(source, path, "exec"), vars(module))
    return module


def _module_name(path: Path, digest: str) -> str:
    """Return the file's own name if an import of that name finds this file, and otherwise a name that no module has.

    Under its own name, what the file defines can be pickled for worker processes.
    """
    if path.stem.isidentifier():
        found = importlib.util.find_spec(path.stem)
        if found is not None and found.origin == str(path):
            return path.stem
    return f"_factory_{digest[:16]}"
