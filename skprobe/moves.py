"""Where classes have moved since a release, so that the joblib files of that release still open.

A joblib file names the module and the name that each class had when the file was written. Importing a module that
is listed in `MOVES` gives a stand-in, which holds today's classes under their old names.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that is gone: the old name of each class, and its full name today.
MOVES: dict[str, dict[str, str]] = {
    "skprobe.cache": {},
    "skprobe.cache.reader": {"CacheStore": "skprobe.storage.cache.reader.CacheStore"},
}


class _MovedModules(MetaPathFinder, Loader):
    """The import hook that makes a stand-in for each module in `MOVES`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVES:
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        for old_name, full_name in MOVES[module.__name__].items():
            home, _, name = full_name.rpartition(".")
            setattr(module, old_name, getattr(importlib.import_module(home), name))


def install() -> None:
    """Make the old modules importable. The hook goes first, so that a folder left by an old version cannot hide it."""
    if not any(isinstance(finder, _MovedModules) for finder in sys.meta_path):
        sys.meta_path.insert(0, _MovedModules())
