"""Call a function in a user's file, named as FILE.py:FACTORY."""

import hashlib
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from skprobe.messages import listing


def call_factory(spec: str) -> tuple[Any, str]:
    """What the function returns, and a digest of the file that defines it."""
    factory, digest = defined_in_file(spec)
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise ValueError(f"{spec} must be callable with no arguments ({error}). Wrap it in one that is.") from error
    return factory(), digest


def defined_in_file(spec: str) -> tuple[Any, str]:
    """Run the file, and give the callable that it has under the name, and the file's digest."""
    name, colon, function = spec.rpartition(":")
    if not colon or not name.endswith(".py"):
        raise ValueError(f"{spec!r} does not name a function. Write it as FILE.py:FACTORY, as in mynet.py:build.")
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"The file {name} does not exist. Check the path in {spec!r}.")
    source = path.read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    if str(path.parent) not in sys.path:  # As when it is run as a script, it can import its neighbours.
        sys.path.append(str(path.parent))
    # Under its own name, what it defines can be pickled for worker processes. It never replaces a module.
    existing = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    is_free = existing is not None and existing.origin == str(path)
    module_name = path.stem if is_free else f"_factory_{digest[:16]}"
    module_spec = importlib.util.spec_from_file_location(module_name, path)
    assert module_spec is not None
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module_name] = module
    exec(compile(source, path, "exec"), vars(module))  # Not from bytecode, which a quick edit leaves stale.
    factory = getattr(module, function, None)
    if not callable(factory):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        raise ValueError(f"{name} has no function {function!r}. It defines: {listing(defined)}.")
    return factory, digest
