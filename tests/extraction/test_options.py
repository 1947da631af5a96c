"""Extraction's options are declared in `Options`. These tests hold everything that repeats them in step with it."""

import inspect
import pickle
import re
from pathlib import Path

import pytest
from typer.main import get_command

from extract import Extractor, extract_activations
from extract.cli import app
from extract.options import DEFAULTS, SPECS, Options

FLAGS = {parameter.name: parameter for parameter in get_command(app).params}


def test_the_function_has_every_option_with_its_default_and_no_other():
    parameters = inspect.signature(extract_activations).parameters
    found = {name: parameter.default for name, parameter in parameters.items() if name not in ("model", "data", "out")}
    assert found == DEFAULTS


def test_the_docstring_describes_every_option():
    entries = re.findall(r"^([\w, ]+) : .+\n    \S", inspect.getdoc(extract_activations), re.MULTILINE)
    assert set(SPECS) - set(", ".join(entries).split(", ")) == set()


def test_every_option_but_progress_has_a_flag_with_help():
    assert set(SPECS) - set(FLAGS) == {"progress"}
    assert [name for name, flag in FLAGS.items() if not (flag.help or "").endswith(".")] == []


def test_the_manual_mentions_every_flag():
    pages = " ".join(page.read_text("utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    flags = [FLAGS[name].opts[0] for name in SPECS if name in FLAGS]
    assert [flag for flag in flags if flag not in pages] == []


def test_an_extractor_that_was_pickled_before_an_option_existed_gets_its_default():
    extractor = Extractor("timm:resnet18", max_features=8)
    del extractor.seed
    assert pickle.loads(pickle.dumps(extractor)).get_params() == Extractor("timm:resnet18", max_features=8).get_params()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": None}, "dtype must be one of"),
        ({"augment": "crop"}, "augment must be one of"),
        ({"workers": -1}, "workers= must be a whole number of at least 0"),
        ({"batch_size": 2.0}, "batch_size= must be a whole number"),
        ({"chat": True}, "needs both prompt= and answers="),
        ({"no_labels": True, "label_column": "y"}, "contradict"),
        ({"image_column": "a", "pair_column": "b"}, "images or texts"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Options(**options)
