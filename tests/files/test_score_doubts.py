"""Score files that could be read in two ways, or whose columns contradict each other."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from skprobe.files.scores import ColumnUse, ScoreOptions, open_scores
from skprobe.messages import CalibrationWarning
from tests.files.rows import LOGITS, NAMES, PROBA, TOP, Y, assert_read, csv, frame

NUMBERED = ["z0", "z1", "z2"]
BINARY = (Y == 1).astype(int)
P = PROBA[:, 1]
GUESS = (P > 0.5).astype(int)


def scores_in(text, **options):
    """As skprobe predict opens a file: with no labels."""
    Path("s.csv").write_text(text)
    file = open_scores(Path("s.csv"), ScoreOptions(logits="probabilities" not in options, **options))
    return np.concatenate([rows.scores for rows in file.chunks(())]).tolist()


def test_a_first_row_that_looks_like_a_header_is_told_by_the_labels(read):
    Path("y.txt").write_text("0\n0\n0\n1\n")
    X, _ = read("s.csv", "1,0\n0.9,0.1\n1,0\n0.2,0.8", "y.txt", probabilities=True)
    assert X.logits.argmax(axis=1).tolist() == [0, 0, 0, 1]
    X, _ = read("s.csv", "0,1\n0.7,0.3\n0.9,0.1\n1,0\n0.2,0.8", "y.txt", probabilities=True)
    assert X.logits.argmax(axis=1).tolist() == [0, 0, 0, 1]
    X, _ = read("s.csv", "3,2\n0.5,0.1\n1,0\n0.2,1.8", "y.txt")
    assert X.logits[0].tolist() == [3, 2]


@pytest.mark.parametrize(
    ("text", "options", "n_rows", "flag"),
    [
        ("1,0\n0.9,0.1\n1,0\n0.2,0.8", {"probabilities": True}, 4, "--header"),
        ("0,1\n0.9,0.1\n0,1\n0.2,0.8", {"probabilities": True}, 4, "--header"),
        ("0,1\n0.9,0.1\n0.2,0.8", {"probabilities": True}, 2, "--no-header"),
        ("1\n0.25\n0.5", {"probabilities": True}, 2, "--no-header"),
        ("5,-3\n2,7\n4,1", {}, 3, "--header"),
        ("3,7\n0.5,1.5\n2.5,0.5", {}, 2, "--no-header"),
    ],
)
def test_without_labels_the_doubt_is_named(text, options, n_rows, flag):
    with pytest.warns(CalibrationWarning, match=f"may be scores or the names of classes.*pass {flag}"):
        assert len(scores_in(text, **options)) == n_rows
    assert len(scores_in(text, header=False, **options)) == len(text.split())
    assert scores_in(text, header=True, **options)[0] == [float(cell) for cell in text.split()[1].split(",")]


@pytest.mark.parametrize(
    ("text", "options", "n_rows"),
    [
        ("0,1,2\n0.5,0.25,0.25", {"probabilities": True}, 1),
        ("0,1\n0.5,2.5", {}, 1),
        (",0,1\n0,0.5,0.5", {"probabilities": True}, 1),
        ("0,0,1\n0.5,0.25,0.25", {"probabilities": True}, 2),
        ("1,0,cat\n0.5,0.5,cat", {"probabilities": True, "label_column": "3"}, 2),
        ("0.9,0.1,y\n0.5,0.5,y", {"probabilities": True, "label_column": "3"}, 2),
    ],
)
def test_some_first_rows_leave_no_doubt(text, options, n_rows):
    assert len(scores_in(text, **options)) == n_rows


@pytest.mark.parametrize(
    "columns",
    [
        {"label": BINARY, "pred": GUESS, "score": np.maximum(P, 1 - P)},
        {"label": NAMES[Y], "pred": NAMES[TOP], "score": PROBA.max(axis=1)},
        {"label": BINARY, "prediction_label": np.array(["NEG", "POS"])[GUESS], "p": np.maximum(P, 1 - P)},
        {"label": [0, 1, 1], "pred": [0, 1, 1], "score": [0.6, 0.9, 0.8]},
    ],
)
def test_a_confidence_is_no_score(read, columns):
    with pytest.raises(ValueError, match="seems to be the confidence in the class that"):
        read("s.csv", pd.DataFrame(columns).to_csv(index=False), probabilities=True)


def test_the_label_of_a_pipeline_is_its_prediction(read):
    text = csv(np.maximum(P, 1 - P), ["score"], y_true=BINARY, label=np.array(["NEG", "POS"])[GUESS])
    with pytest.warns(CalibrationWarning, match="no numbers"), pytest.raises(ValueError, match="class that 'label'"):
        read("s.csv", text, probabilities=True, label_column="y_true")


def test_a_confidence_with_no_prediction_beside_it_is_announced(read):
    with pytest.warns(CalibrationWarning, match="no score is under 0.5"):
        read("s.csv", csv(np.maximum(P, 1 - P), ["score"], label=BINARY), probabilities=True)


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.8, 1])
def test_a_prediction_may_have_any_threshold(read, threshold):
    more = {"label": BINARY, "pred": threshold < P}
    for scores, names in ((P, ["score"]), (np.column_stack([1 - P, P]), ["p0", "p1"])):
        X, _ = read("s.csv", csv(scores, names, **more), probabilities=True)
        np.testing.assert_allclose(np.exp(X.logits[:, 1]), P)


def test_the_score_of_the_other_class_is_refused_and_the_advice_is_right(read):
    text = csv(1 - P, ["score"], label=BINARY, pred=GUESS)
    with pytest.raises(ValueError, match="seems to be that of '0'.*call it 'p_0', or pass --classes 1,0"):
        read("s.csv", text, probabilities=True)
    X, y = read("s.csv", text, probabilities=True, classes="1,0")
    np.testing.assert_allclose(np.exp(X.logits[np.arange(60), y]), np.where(BINARY, P, 1 - P))
    with pytest.warns(CalibrationWarning, match="first class's"):
        X, y = read("s.csv", text.replace("score", "p_0"), probabilities=True)
    np.testing.assert_allclose(np.exp(X.logits[np.arange(60), y]), np.where(BINARY, P, 1 - P))


def test_columns_in_another_order_than_both_predictions_and_labels_are_refused(read):
    text = csv(columns=NUMBERED, label=NAMES[Y], predicted=NAMES[TOP])
    with pytest.raises(
        ValueError, match="'predicted' and the labels contradict the scores: the column read as 'cat' seems to be 'dog'"
    ):
        read("s.csv", text)
    assert_read(read("s.csv", text, classes="dog,cat,fox"))
    np.savez("s.npz", logits=LOGITS[:, [1, 2, 0]], y=Y, y_pred=TOP)
    with pytest.raises(ValueError, match="'y_pred' and the labels contradict"):
        read("s.npz")


def test_columns_in_another_order_than_the_labels_are_announced(read):
    with pytest.warns(CalibrationWarning, match="the labels contradict the scores.*--classes"):
        read("s.csv", csv(columns=NUMBERED, label=NAMES[Y]))


@pytest.mark.parametrize("pred", [NAMES[TOP], TOP, TOP + 1, np.array([1, 0, 2])[TOP], np.array(["A", "B", "C"])[TOP]])
def test_predictions_may_call_the_classes_otherwise(read, pred):
    assert_read(read("s.csv", csv(label=NAMES[Y], pred=pred)))


def test_predictions_may_count_from_0_where_the_classes_count_from_1(read):
    scores = np.tile(np.eye(12) + 0.5, (2, 1))
    y = scores.argmax(axis=1)
    assert_read(read("s.csv", csv(scores, range(1, 13), label=y + 1, y_pred=y)), scores, y)


@pytest.mark.parametrize(
    "pred",
    [
        [(TOP[0] + 1) % 3, *TOP[1:]],
        np.random.default_rng(0).permutation(TOP),
        (PROBA * [1, 20, 1]).argmax(axis=1),
        (TOP + 1) % 3,
    ],
    ids=["one row", "another model", "a cost rule", "another numbering"],
)
def test_predictions_that_differ_from_the_scores_get_a_warning(read, pred):
    with pytest.warns(CalibrationWarning, match="'pred' (is not the class with the highest score|contradicts)"):
        assert_read(read("s.csv", csv(label=Y, pred=pred)))


@pytest.mark.parametrize("abstention", ["unsure", "-1"])
def test_predictions_may_abstain(read, abstention):
    assert_read(read("s.csv", csv(label=Y, pred=np.where(PROBA.max(axis=1) < 0.8, abstention, TOP.astype(str)))))
    p = 0.4 + 0.2 * P
    pred = np.where(np.arange(60) % 4, GUESS.astype(str), abstention)
    X, _ = read("s.csv", csv(p, ["score"], label=BINARY, pred=pred), probabilities=True)
    np.testing.assert_allclose(np.exp(X.logits[:, 1]), p)


def test_thousands(read):
    with pytest.raises(ValueError, match="line 2: '1,250' may be a fraction or thousands"):
        read("s.csv", 'a,b,label\n"1,250",-980,a\n12,"2,000",b')
    with pytest.warns(CalibrationWarning, match="'1,250' may be a fraction or thousands"):
        read("s.csv", 'a,b,label\n"1,250","-1,980",a\n"1,012","2,000",b')
    with pytest.warns(CalibrationWarning, match="'1.250' may be a fraction or thousands"):
        read("s.csv", "a;b;label\n1.250;-980;a\n12;2.001;b")
    assert read("s.csv", "a;b;label\n1,250;-2;a\n0,125;2,500;b")[0].logits.tolist() == [[1.25, -2], [0.125, 2.5]]


@pytest.mark.parametrize("names", [["weight", "logit"], ["size", "model_score"], ["prob", "logit"], ["w", "logit_1"]])
def test_a_single_score_is_told_from_the_column_beside_it(read, names):
    logit = np.log(P / (1 - P))
    text = csv(np.column_stack([PROBA[:, 0] + 0.5, logit]), names, label=BINARY)
    with pytest.warns(CalibrationWarning, match=f"from '{names[1]}', and not from '{names[0]}'.*--score-columns"):
        assert_read(read("s.csv", text), np.column_stack([0 * logit, logit]), BINARY)
    assert_read(read("s.csv", score_columns=names[1]), np.column_stack([0 * logit, logit]), BINARY)


def test_a_column_like_logits_beside_a_single_score_is_a_class_with_a_warning(read):
    with pytest.warns(CalibrationWarning, match="'other' is read as a class.*--score-columns"):
        assert_read(read("s.csv", csv(LOGITS[:, :2], ["other", "score"], label=BINARY)), LOGITS[:, :2], BINARY)


_RANDOM = np.random.default_rng(1)
EXTRAS = {
    "age": _RANDOM.integers(18, 90, 60),
    "fold": np.arange(60) % 5,
    "weight": _RANDOM.uniform(0, 1, 60),
    "latency_ms": _RANDOM.uniform(5, 50, 60),
    "income": _RANDOM.uniform(1000, 9000, 60),
    "blur": _RANDOM.uniform(0, 0.03, 60),
    "is_train": np.zeros(60, int),
}


@pytest.mark.parametrize("extras", [*([name] for name in EXTRAS), list(EXTRAS)], ids="+".join)
@pytest.mark.parametrize("prefix", ["logit_", "z", "", "p_", "probabilities"])
def test_columns_beside_the_scores_are_left_out_and_named(read, prefix, extras):
    options = {"probabilities": True} if prefix.startswith("p") else {}
    names = list(NAMES) if prefix in ("", "probabilities") else [f"{prefix}{number}" for number in range(3)]
    table = frame(PROBA if options else LOGITS, names, label=Y, **{name: EXTRAS[name] for name in extras})
    warnings.filterwarnings("ignore", ".*the scores are read from")  # Some of these readings are not certain.
    assert_read(read("s.csv", table.to_csv(index=False), **options), np.log(PROBA) if options else LOGITS)
    use = open_scores(Path("s.csv"), ScoreOptions(logits=not options, **options)).use
    assert (use.scores, use.labels, use.left_out) == (names, ["label"], extras)


def test_probabilities_are_found_by_their_sum_among_other_fractions(read):
    table = frame(PROBA, label=NAMES[Y], elk=EXTRAS["weight"], blur=EXTRAS["blur"], share=1.0).sort_index(axis=1)
    X, _ = read("s.csv", table.to_csv(index=False), probabilities=True)
    assert X.class_names == sorted(NAMES)
    with pytest.raises(ValueError, match="sum to 1, so they seem to be probabilities"):
        read("s.csv", csv(PROBA, label=Y, blur=EXTRAS["weight"]))


@pytest.mark.parametrize("name", ["is_train", "flag"])
@pytest.mark.parametrize("options", [{}, {"probabilities": True}])
def test_a_column_of_zeros_is_never_a_class_in_silence(read, name, options):
    with pytest.warns(CalibrationWarning, match=f"'{name}'.*--score-columns"):
        read("s.csv", csv(PROBA if options else LOGITS, label=NAMES[Y], **{name: 0}), **options)


@pytest.mark.parametrize("names", [["grade1", "grade2", "normal"], ["logit_a", "logit_b", "other"]])
def test_a_column_that_a_label_names_is_never_left_out(read, names):
    assert_read(read("s.csv", csv(columns=names, label=np.array(names)[Y])))


def test_a_class_named_like_a_measurement_is_kept_among_positive_logits(read):
    logits = LOGITS[:, :2] + 10
    with pytest.warns(CalibrationWarning, match="'time' is read as a class"):
        assert_read(read("s.csv", csv(logits, ["time", "score"], label=BINARY)), logits, BINARY)


def test_a_statistic_of_the_logits_is_no_class(read):
    with pytest.warns(CalibrationWarning, match="not from 'logit_max'"):
        assert_read(read("s.csv", csv(columns=["logit_0", "logit_1", "logit_2"], label=Y, logit_max=LOGITS.max(1))))


def test_every_column_has_its_use_on_record():
    Path("s.csv").write_text(csv(columns=NUMBERED, id=range(60), y=Y, group=Y, pred=TOP, correct=TOP == Y))
    use = open_scores(Path("s.csv"), ScoreOptions(logits=True)).use
    assert use == ColumnUse(NUMBERED, ["y"], ids="id", groups="group", predictions="pred", left_out=["correct"])
    np.savez("s.npz", logits=LOGITS, y=Y, class_names=NAMES, features=LOGITS)
    use = open_scores(Path("s.npz"), ScoreOptions(logits=True)).use
    assert use == ColumnUse(["logits"], ["y"], class_names="class_names", left_out=["features"])


def test_a_class_that_is_hardly_ever_likely_is_kept(read):
    rare = np.where(np.arange(60) == 0, 0.01, 0)
    X, _ = read("s.csv", csv(np.column_stack([1 - P, P, rare]), label=BINARY), probabilities=True)
    assert X.class_names == NAMES.tolist()


def test_a_class_that_is_called_like_the_labels_is_not_lost(read):
    np.save("labels.npy", BINARY)
    with pytest.raises(ValueError, match="'y' may be the label, or a class"):
        read("s.csv", csv(LOGITS[:, :2], ["n", "y"]), "labels.npy")
    assert_read(read("s.csv", labels="labels.npy", score_columns="n,y"), LOGITS[:, :2], BINARY)


def test_a_class_may_have_any_name_that_the_labels_give_it(read):
    names = np.array(["weight", "score", "mean"])
    assert_read(read("s.csv", csv(columns=names, label=names[Y])))
    assert_read(read("s.csv", csv(abs(LOGITS), names, label=names[Y])), abs(LOGITS))


@pytest.mark.parametrize(
    ("word", "figures"),
    [("Total", "sum"), ("Mean", "mean"), ("Grand total:", "sum"), ("std", "std"), ("AVERAGE", "mean")],
)
@pytest.mark.parametrize("role", ["id", "label"])
def test_a_footer_is_left_out_with_a_warning(read, word, figures, role):
    table = frame(id=range(60), label=NAMES[Y]).astype({"id": object})
    table.loc[60] = table[NAMES].agg(figures).round(2).to_dict() | {role: word}
    table.to_excel("s.xlsx", index=False)
    for name, text in (("s.csv", table.to_csv(index=False)), ("s.xlsx", None)):
        with pytest.warns(CalibrationWarning, match=f"62 reads '{word}' and seems to sum up"):
            assert_read(read(name, text))


def test_a_footer_is_known_by_its_sums():
    rows = "id,a,b\nx,0.5,1.5\ny,2.5,-1.25\nz,1.5,3.5\n"
    with pytest.warns(CalibrationWarning, match="left out"):
        assert len(scores_in(rows + "Total,4.5,3.75\nMean,1.5,1.25")) == 3
    with pytest.warns(CalibrationWarning, match="line 5 reads 'total', and is kept"):
        assert len(scores_in(rows + "total,0.25,0.75")) == 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a,b\n0.5,1.5\n,\n2.5,0.5", "every cell is empty on line 3"), (",,2.5\n0.5,1.5,1\n2.5,0.5,1", "line 2 is taken")],
)
def test_no_row_is_dropped_in_silence(text, cause):
    with pytest.warns(CalibrationWarning, match=cause):
        assert len(scores_in(text, score_columns="a,b" if "a" in text else "1,2,3")) == 2
