"""Every name that a released pickle may hold still leads to a class or a function."""

import importlib
import inspect
import json
import pickle
import sys
from functools import partial
from pathlib import Path

import pytest

import skprobe
from skprobe import moves

RECORDED = json.loads((Path(__file__).parent / "0.2.0" / "pickled_names.json").read_text())
PICKLED_NAMES = sorted({name for names in RECORDED.values() for name in names})
OLD_NAMES = [f"{module}:{name}" for module, names in moves.MOVES.items() for name in names]


def unpickled(full_name):
    """Load a pickle, of protocol 4, that holds nothing but this "module:name"."""
    module, name = full_name.split(":")
    return pickle.loads(b"\x80\x04" + f"c{module}\n{name}\n.".encode())


@pytest.mark.parametrize("name", PICKLED_NAMES)
def test_a_name_in_a_pickle_around_a_model_of_another_library_resolves(name):
    if name.startswith("skprobe.serving.hugging_face:"):
        pytest.importorskip("transformers")
    assert callable(unpickled(name))


@pytest.mark.parametrize("name", OLD_NAMES)
def test_a_name_in_the_table_of_moves_resolves(name):
    assert callable(unpickled(name))


def test_a_module_that_still_exists_gains_its_old_names_and_keeps_its_source(tmp_path, monkeypatch):
    (tmp_path / "still_here.py").write_text("class Renamed:\n    pass\n")
    (tmp_path / "gone" / "__pycache__").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    old_names = {"Old": "still_here.Renamed", "Renamed.old_method": "json.loads", "Unused": "never_imported.Unused"}
    monkeypatch.setitem(moves.MOVES, "still_here", old_names)
    monkeypatch.setitem(moves.MOVES, "gone", {"Old": "still_here.Renamed"})
    try:
        module = importlib.import_module("still_here")
        assert unpickled("still_here:Old") is module.Renamed
        assert unpickled("gone:Old") is module.Renamed
        assert unpickled("still_here:Renamed.old_method") is json.loads
        assert not hasattr(module, "Other")
        assert inspect.getsource(module.Renamed).startswith("class Renamed")
    finally:
        sys.modules.pop("still_here", None)
        sys.modules.pop("gone", None)


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")  # The labels are the predictions.
def test_a_text_pipeline_that_held_a_plain_function_still_classifies():
    """Version 0.2 pickled the tokenizing function of a sentence encoder, and not a preprocessor."""
    from tests import hugging_face

    model = hugging_face.bert()
    texts = hugging_face.texts(40)
    logits = hugging_face.own_logits(model, texts)
    calibrator = skprobe.Uncalibrated().fit(logits, logits.argmax(axis=1))
    pipeline = skprobe.calibrated_pipeline(model, calibrator, tokenizer=hugging_face.tokenizer())
    expected = pipeline(texts[:2])
    pipeline._tokenize = partial(hugging_face.tokenizer(), return_tensors="pt")
    assert pickle.loads(pickle.dumps(pipeline))(texts[:2]) == expected
