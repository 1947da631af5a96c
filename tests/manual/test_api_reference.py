"""The API reference leaves out no public name, and no parameter."""

import importlib
import inspect
import re

import pytest

from tests.manual.pages import read

MODULES = ["skprobe", "skprobe.metrics", "extract"]
PUBLIC = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
DESCRIBED_ONCE = {"y_true", "y_proba", "labels", "sample_weight"}  # At the top of skprobe.metrics.


def listed_names():
    module = None
    for directive, name in re.findall(r"^\.\. (\w+):: ([\w.]+)", read("docs/api.rst"), re.MULTILINE):
        if directive.endswith("module"):
            module = name
        yield name if "." in name else f"{module}.{name}"


def test_every_public_name_is_listed():
    assert set(PUBLIC) - set(listed_names()) == set()


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in MODULES])
def test_a_list_of_parameters_is_whole(name):
    module, _, attribute = name.rpartition(".")
    member = getattr(importlib.import_module(module), attribute)
    assert member.__doc__
    _, heading, section = inspect.getdoc(member).partition("Parameters\n----------\n")
    if heading:
        entries = re.findall(r"^[\w*, ]+?(?= :|$)", section.partition("\n\n")[0], re.MULTILINE)
        described = set(re.findall(r"\w+", " ".join(entry for entry in entries if not entry.startswith(" "))))
        wanted = set(inspect.signature(member).parameters) - (DESCRIBED_ONCE if module == "skprobe.metrics" else set())
        assert wanted - described == set() or "**options" in entries
