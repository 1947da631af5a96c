"""Score files of many labels a row give the same logits and labels in every layout."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from skprobe import Activations
from skprobe.files.scores import ScoreOptions, read_scores
from skprobe.messages import CalibrationWarning

NAMES = ["joy", "anger", "love"]
RANDOM = np.random.default_rng(0)
LOGITS = 2 * RANDOM.standard_normal((30, 3))
Y = (RANDOM.random((30, 3)) < expit(LOGITS)).astype(int)
LISTS = [[NAMES[column] for column in np.flatnonzero(row)] for row in Y]
SCORES = pd.DataFrame(expit(LOGITS), columns=NAMES)
LABELS = pd.DataFrame(Y, columns=NAMES)[["love", "joy", "anger"]]


def read(path, labels=None, like=None, **options):
    return read_scores(path, ScoreOptions(**{"probabilities": True, "task": "multilabel"} | options), labels, like)


TABLES = {
    "named columns": SCORES.add_prefix("p_").join(LABELS).assign(loss=RANDOM.random(30), is_test=1),
    "labels with a prefix": SCORES.join(LABELS.add_prefix("label_")).assign(checked=1),
    "decisions beside them": SCORES.add_prefix("prob_").join(1 - LABELS.add_prefix("pred_")).join(LABELS),
    "cells": SCORES.assign(id=range(30), labels=[",".join(row) for row in LISTS]),
    "lists of numbers": SCORES.assign(labels=[np.flatnonzero(row).tolist() for row in Y]),
    "vectors": SCORES.assign(y_true=Y.astype(float).tolist()),
}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("layout", TABLES)
def test_tables(tmp_path, layout, suffix):
    path = tmp_path / f"scores.{suffix}"
    getattr(TABLES[layout], f"to_{suffix}")(path, index=False)
    X, y = read(path)
    assert (X.schema.task, X.class_names) == ("multilabel", NAMES)
    assert_allclose(X.logits, LOGITS, atol=1e-9)
    assert_array_equal(y, Y)


def test_arrays_and_lists_of_scores(tmp_path):
    np.savez(tmp_path / "scores.npz", logits=LOGITS, labels=Y)
    pd.DataFrame({"logits": LOGITS.tolist(), "labels": Y.tolist()}).to_csv(tmp_path / "scores.csv", index=False)
    for name in ("scores.npz", "scores.csv"):
        X, y = read(tmp_path / name, logits=True, probabilities=False)
        assert_allclose(X.logits, LOGITS)
        assert_array_equal(y, Y)


def test_files_of_labels(tmp_path):
    SCORES.to_csv(tmp_path / "scores.csv", index=False)
    LABELS.to_csv(tmp_path / "named.csv", index=False)
    np.savetxt(tmp_path / "plain.csv", Y, fmt="%d", delimiter=",")
    np.save(tmp_path / "labels.npy", Y)
    for name in ("named.csv", "plain.csv", "labels.npy"):
        assert_array_equal(read(tmp_path / "scores.csv", tmp_path / name)[1], Y)


def test_a_later_file_is_put_in_the_order_of_the_hold_out_set(tmp_path):
    TABLES["cells"].to_csv(tmp_path / "holdout.csv", index=False)
    SCORES[NAMES[::-1]].assign(labels=Y[:, ::-1].tolist()).to_csv(tmp_path / "test.csv", index=False)
    X, y = read(tmp_path / "test.csv", like=read(tmp_path / "holdout.csv")[0].schema, task=None)
    assert_allclose(X.logits, LOGITS, atol=1e-9)
    assert_array_equal(y, Y)


def test_columns_of_labels_are_told_by_all_their_rows(tmp_path):
    labels = pd.DataFrame(Y, columns=NAMES).assign(joy=[np.nan] * 25 + [0, 1, 0, 1, 0], visit=[0, 1] * 14 + [2, 3])
    pd.DataFrame(expit(LOGITS)).add_prefix("p").join(labels).to_csv(tmp_path / "scores.csv", index=False)
    X, y = read(tmp_path / "scores.csv")
    assert X.class_names == NAMES
    assert_array_equal(y, labels[NAMES].fillna(-1))


def test_a_later_file_may_have_a_score_of_zero_in_every_row(tmp_path):
    TABLES["cells"].to_csv(tmp_path / "holdout.csv", index=False)
    TABLES["labels with a prefix"].assign(anger=0.0).to_csv(tmp_path / "test.csv", index=False)
    X, y = read(tmp_path / "test.csv", like=read(tmp_path / "holdout.csv")[0].schema)
    assert_allclose(expit(X.logits), SCORES.assign(anger=0), atol=1e-9)
    assert_array_equal(y, Y)


def test_a_later_file_takes_the_word_for_no_label_from_the_hold_out_set(tmp_path):
    path = tmp_path / "scores.csv"
    SCORES.assign(labels=["|".join(row) or "No Finding" for row in LISTS]).to_csv(path, index=False)
    X, _ = read(path, unknown="No Finding")
    assert_array_equal(read(path, like=X.schema)[1], Y)


@pytest.mark.parametrize("name", ["pred_{}", "{}_pred", "y_pred_{}", "{} (predicted)"])
def test_decisions_are_never_read_as_labels(tmp_path, name):
    SCORES.add_prefix("p_").join(LABELS.rename(columns=name.format)).to_csv(tmp_path / "scores.csv", index=False)
    with pytest.raises(ValueError, match="has no labels"):
        read(tmp_path / "scores.csv")


def test_an_empty_cell_in_a_label_s_column_is_missing(tmp_path):
    SCORES.add_prefix("p_").join(LABELS.assign(joy=LABELS["joy"][1:])).to_csv(tmp_path / "scores.csv", index=False)
    assert_array_equal(read(tmp_path / "scores.csv")[1][:, 0], [-1, *Y[1:, 0]])


def test_the_task_is_never_guessed_and_mistakes_are_named(tmp_path):
    path = tmp_path / "scores.csv"
    SCORES.assign(labels=["|".join(row) or "joy" for row in LISTS]).to_csv(path, index=False)
    with pytest.raises(ValueError, match="--task multilabel"):
        read(path, task=None)
    with pytest.warns(CalibrationWarning, match="look like probabilities"):
        read(path, logits=True, probabilities=False)
    TABLES["cells"].assign(joy=LOGITS[:, 0] + 9).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"line 2: .* is not a probability"):
        read(path)


def test_probabilities_in_python():
    X = Activations.from_probabilities(SCORES, task="multilabel")
    assert (X.schema.task, X.class_names) == ("multilabel", NAMES)
    assert_allclose(X.logits, LOGITS, atol=1e-9)
    assert_allclose(expit(Activations.from_probabilities([[0, 1]], task="multilabel").logits), [[0, 1]], atol=1e-11)
    with pytest.raises(ValueError, match="task='multilabel'"):
        Activations.from_probabilities(SCORES)
