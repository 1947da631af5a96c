"""Every form of many labels a row gives the same matrix, and a form that could mean two things follows its rule."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from skprobe.labels.label_sets import read_label_sets
from skprobe.messages import CalibrationWarning

NAMES = ["joy", "anger", "love"]
Y = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])
FRAME = pd.DataFrame(Y, columns=NAMES)

FORMS = {
    "array": Y,
    "floats": Y.astype(np.float32),
    "booleans": Y.astype(bool),
    "nested lists": Y.tolist(),
    "list of arrays": list(Y.astype(float)),
    "sparse": sparse.csr_matrix(Y),
    "frame in another order": FRAME[["love", "joy", "anger"]],
    "frame with a prefix": FRAME[["love", "joy", "anger"]].add_prefix("has_"),
    "frame without names": pd.DataFrame(Y),
    "frame of words": FRAME.map(["no", "Yes"].__getitem__),
    "dict of columns": {"Love": [1, 0, 0], "anger": [0, 0, 1], "joy": [True, False, False]},
    "dict for each row": FRAME.to_dict("records"),
    "lists of names": [["love", "joy"], [], ["ANGER"]],
    "sets of numbers": [{0, 2}, set(), {1}],
    "series of arrays": pd.Series([np.array([0, 2]), np.array([], int), np.array([1])], name="labels"),
    "commas": np.array(["joy,love", "", "anger"]),
    "other separators": ["joy | love", " ", "anger;"],
    "spaces": ["love joy", "", "anger"],
    "cells of numbers": ["2,0", "", "1"],
    "as pandas writes lists": ["['joy', 'love']", "[]", '["anger"]'],
    "as pandas writes arrays": ["['joy' 'love']", "[]", "['anger']"],
    "as pandas writes sets": ["{'joy', 'love'}", "set()", "{'anger'}"],
    "cells of vectors": ["[1. 0. 1.]", "[0, 0, 0]", "0,1,0"],
}


def label_matrix(labels, n_labels, names=None):
    return read_label_sets(labels, n_labels, names).matrix


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_matrix(form):
    matrix = label_matrix(FORMS[form], 3, NAMES)
    assert matrix.dtype == np.int8
    assert matrix.tolist() == Y.tolist()


@pytest.mark.parametrize(
    "labels",
    [
        np.array([[1, -1, 0]]),
        [[1, np.nan, 0]],
        [[1, None, 0]],
        np.ma.array([[1, 1, 0]], mask=[[0, 1, 0]]),
        pd.DataFrame({"joy": [1], "anger": [None], "love": [0]}, dtype="Int8"),
        {"joy": ["1"], "anger": [""], "love": ["0,0"]},
    ],
)
def test_missing_labels(labels):
    assert label_matrix(labels, 3, NAMES).tolist() == [[1, -1, 0]]


def test_a_label_without_a_column_is_missing():
    with pytest.warns(CalibrationWarning, match="no column for the labels 'anger'"):
        sets = read_label_sets(FRAME[["love", "joy"]], 3, NAMES)
    assert sets.matrix.tolist() == [[1, -1, 1], [0, -1, 0], [0, -1, 0]]
    assert "3 of 9 are missing" in sets.summary()


def test_names_may_hold_separators():
    names = ["hot", "dog", "hot dog", "R&B", "cough, dry", "C++", "C"]
    cells = ["hot dog", "hot,dog", "cough, dry, r&b", "C++,C", "hot_dog dog"]
    found = [[names[column] for column in np.flatnonzero(row)] for row in label_matrix(cells, 7, names)]
    assert found == [["hot dog"], ["hot", "dog"], ["R&B", "cough, dry"], ["C++", "C"], ["dog", "hot dog"]]


def test_lists_of_one_length():
    assert label_matrix([[0, 1], [1, 0]], 2).tolist() == [[0, 1], [1, 0]]
    assert label_matrix([[0, 1], [1]], 2).tolist() == [[1, 1], [0, 1]]
    assert label_matrix([[0, 1], [2, 0]], 3).tolist() == [[1, 1, 0], [1, 0, 1]]


def test_unnamed_columns_take_the_names_of_the_labels():
    assert read_label_sets(["b,a", "c"], 3).names == ["a", "b", "c"]
    assert read_label_sets(FRAME, 3).names == NAMES
    with pytest.raises(ValueError, match="'love', 'sex', but there are 3 logit columns, which have no names"):
        read_label_sets(FRAME.assign(sex=1), 3)


def test_spellings_of_one_name_are_one_label():
    cells = ["caf\u00e9,Tea", "cafe\u0301", "tea"]
    assert label_matrix(cells, 2).tolist() == label_matrix(cells, 2, ["caf\u00e9", "tea"]).tolist()
    assert label_matrix(cells, 2).tolist() == [[1, 1], [1, 0], [0, 1]]


def test_a_label_may_mean_that_none_applies():
    sets = read_label_sets(["joy|love", "No Finding", "anger"], 3, NAMES, unknown="no finding")
    assert sets.matrix.tolist() == Y.tolist()
    with pytest.raises(ValueError, match="'Joy' is one of the classes"):
        read_label_sets(["joy|love", "anger"], 3, NAMES, unknown="Joy")


@pytest.mark.parametrize(
    ("labels", "expected", "message"),
    [
        (pd.Series(["joy", np.nan]), [[1, 0, 0], [-1, -1, -1]], "fillna"),
        ([[1, -1, 0], [np.nan, 0, 0]], [[1, -1, 0], [-1, 0, 0]], "CheXpert"),
        (FRAME.assign(id=7), Y.tolist(), "'id' name none"),
        (pd.DataFrame(Y, columns=list("abc")), Y.tolist(), "same order"),
    ],
)
def test_doubtful_forms_are_read_with_a_warning(labels, expected, message):
    with pytest.warns(CalibrationWarning, match=message):
        assert label_matrix(labels, 3, NAMES).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (2 * Y - 1, r"-1 and \+1"),
        (np.where(Y, 1, np.nan), "No label is 0"),
        (0.9 * Y, "Soft labels"),
        (2 * Y, "'joy' is 2 in row 0"),
        ([[0, 0, 2]], "once"),
        (Y[:, :2], "2 columns, but there are 3"),
        ([[0, 1, 0, 1]], "4 columns, but there are 3"),
        (np.array([0, 1, 1]), "one label of"),
        (["joy", "joy,fear"], "'fear', as in row 1"),
        (["not joy"], "'not joy'"),
        (["1,3"], "'3'"),
        (["002", "1"], "'002'"),
        (pd.DataFrame(Y, columns=["joy", "Joy", "love"]), "both name"),
    ],
)
def test_refusals(labels, message):
    with pytest.raises(ValueError, match=message):
        label_matrix(labels, 3, NAMES)
