import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from skprobe.files.scores import ScoreOptions, read_scores
from skprobe.messages import CalibrationWarning

LOGITS = np.array([[2.5, -1.25, 0.5], [0.25, 1.5, -0.5], [-0.75, 0.5, 3.5]])
ROWS = ["2.5,-1.25,0.5", "0.25,1.5,-0.5", "-0.75,0.5,3.5"]
NAMES = ["dog", "cat", "fox"]


def table(header, *extras):
    """The logits, then more columns."""
    return "\n".join([header, *(",".join(map(str, cells)) for cells in zip(ROWS, *extras, strict=True))])


@pytest.fixture
def read(tmp_path):
    def read(text, like=None, encoding="utf-8", **options):
        (tmp_path / "s.csv").write_text(text, encoding)
        return read_scores(tmp_path / "s.csv", ScoreOptions("probabilities" not in options, **options), like=like)

    return read


PLAIN = table("dog,cat,fox,label", NAMES)


@pytest.mark.parametrize(
    ("text", "options", "names"),
    [
        (PLAIN, {}, NAMES),
        (PLAIN, {"encoding": "utf-16"}, NAMES),
        (PLAIN.replace(",", ";").replace(".", ","), {}, NAMES),
        (PLAIN.replace(",", "\t").replace("-", "−"), {}, NAMES),
        ("Scores of run 7\n\n" + PLAIN.replace("\n", "\r\n\r\n"), {}, NAMES),
        (table("logit_dog,logit_cat,logit_fox,True Label", ["Dog ", "CAT", "fox"]), {}, NAMES),
        (table("dog,cat,fox,y", ["0.0", "1.0", "2.0"]), {}, NAMES),
        (table("0,1,2,label", [0, 1, 2]), {}, None),
        (table("0E+00,1,2,label", ["0E+00", 1, 2]), {}, None),
        (table("z1,z2,z3,label", [1, 2, 3]), {}, ["1", "2", "3"]),
        (table("z1,z2,z3,label", [0, 1, 2]), {"classes": "0,1,2"}, ["0", "1", "2"]),
        (table("z0,z1,z2,label", ["a", "b", "c"]), {}, ["a", "b", "c"]),
        (table("z0,z1,z2,label", NAMES), {"classes": "dog,cat,fox"}, NAMES),
        (table("dog,cat,fox,label,Unnamed: 0,id,pred", NAMES, *[[0, 1, 2]] * 3), {}, NAMES),
        (",dog,cat,fox,label\n" + "\n".join(f"{9 - i},{ROWS[i]},{NAMES[i]}" for i in range(3)), {}, NAMES),
        (table("z0,z1,z2,loss,gt", [0.5] * 3, [0, 1, 2]), {"score_columns": "z*", "label_column": "gt"}, None),
        (table("", [0, 1, 2]), {"label_column": "4"}, None),
    ],
)
def test_tables_read_alike(read, text, options, names):
    X, y = read(text, **options)
    np.testing.assert_array_equal(X.logits, LOGITS)
    assert (y.tolist(), X.class_names) == ([0, 1, 2], names)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("dog,cat,fox,label\n0.5,-9999,1.5,0\n2.5,-9999,0.5,0", "'cat' holds only whole numbers"),
        (table("z0,z1,a,b,label", [0.5] * 3, [0, 1, 0]), "'a', 'b' is not named like"),
        (table("dog,cat,fox,label,target", NAMES, NAMES), "--label-column"),
        (table("dog,cat,fox"), "--labels"),
        (table("dog,cat,dog,label", NAMES), "alike"),
        (table("z1,z2,z3,label", [0, 1, 2]), "line 2: the label '0' .* --classes"),
        (table("dog,cat,fox,label", ["dog", "", "fox"]), "empty on line 3"),
        (PLAIN.replace("1.5,", "NaN,"), "line 3: the column 'cat' holds 'NaN'"),
        (PLAIN.replace("1.5,", "inf,"), "line 3: it holds the logit inf"),
        (PLAIN.replace("1.5,", '"1,500",'), "line 3: '1,500' may be"),
        ("true_label,pred_label,confidence\n1,1,0.9\n0,1,0.6", "predicted class"),
        ("dog,cat,label", "no rows"),
    ],
)
def test_doubtful_tables_are_refused(read, text, error):
    with pytest.raises(ValueError, match=error):
        read(text)


def test_probabilities_are_checked_by_line(read):
    X, _ = read("a;b;label\n25 %;75 %;b\n1;0;a", probabilities=True)
    np.testing.assert_allclose(np.exp(X.logits), [[0.25, 0.75], [1, 0]], atol=1e-9)
    with pytest.raises(ValueError, match="line 3: its probabilities sum to 0.7"):
        read("a,b,label\n0.5,0.5,a\n0.5,0.2,b", probabilities=True)
    with pytest.warns(CalibrationWarning, match="look like probabilities"):
        read("a,b,label\n0.5,0.5,a\n0.8,0.2,b")


@pytest.mark.parametrize(
    ("title", "labels", "second"),
    [
        ("score", "01", 0.2),
        ("0", "01", 0.2),
        ("p_0", "01", 0.8),
        ("p_b", "ab", 0.2),
        ("P(a)", "ab", 0.8),
        ("p", ["FALSE", "TRUE"], 0.2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as the first class")
def test_one_column_is_binary_and_its_header_is_heeded(read, title, labels, second):
    X, y = read(f"{title},label\n0.2,{labels[0]}\n0.6,{labels[1]}", probabilities=True)
    np.testing.assert_allclose(np.exp(X.logits[0]), [1 - second, second])
    assert y.tolist() == [0, 1]


@pytest.mark.parametrize("classes", [None, "a,b,c"])
def test_a_test_file_may_order_its_columns_otherwise(read, classes):
    like = read(table("dog,cat,fox,label", [0, 1, 2]), classes=classes)[0].schema
    text = "Fox,label,dog,cat\n0.5,{},2.5,-1.25\n-0.5,{},0.25,1.5\n3.5,{},-0.75,0.5"
    for labels in (NAMES, [0, 1, 2]):
        X, y = read(text.format(*labels), like, classes=classes)
        np.testing.assert_array_equal(X.logits, LOGITS)
        assert y.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="number them in its own"):
        read(text.format(1, 2, 0), like, classes=classes)
    with pytest.raises(ValueError, match="Name the columns alike"):
        read(PLAIN.replace("fox", "owl"), like, classes=classes)


def test_numbered_columns_are_read_by_number(read):
    X, _ = read(table("z0,z2,z1,label", [0, 2, 1]))
    np.testing.assert_array_equal(X.logits, LOGITS[:, [0, 2, 1]])


def test_labels_may_be_the_numbered_headers(read):
    names = [f"LABEL_{number}" for number in range(12)]
    X, y = read("\n".join([",".join([*names, "label"]), *("0.5," * 12 + name for name in names)]))
    assert (y.tolist(), X.class_names) == (list(range(12)), names)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": LOGITS, "y": [0, 1, 2]},
        {"logits": np.asfortranarray(LOGITS, ">f4"), "labels": np.eye(3), "probabilities": np.eye(3)},
        {"out": LOGITS, "target": np.array(NAMES, "S"), "class_names": NAMES},
    ],
)
def test_archives_read_alike(tmp_path, arrays):
    np.savez_compressed(tmp_path / "s.npz", **arrays)
    X, y = read_scores(tmp_path / "s.npz", ScoreOptions(logits=True))
    np.testing.assert_array_equal(X.logits, LOGITS)
    assert y.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arrays", "error"),
    [
        ({"probabilities": LOGITS, "y": [0, 1, 2]}, "Pass --probabilities"),
        ({"a": LOGITS, "b": LOGITS, "y": [0, 1, 2]}, "--score-columns"),
        ({"logits": LOGITS, "y": [0, 1]}, "need 3 values"),
        ({"logits": LOGITS, "y": np.array(NAMES, object)}, "Python objects"),
    ],
)
def test_doubtful_archives_are_refused(tmp_path, arrays, error):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(ValueError, match=error):
        read_scores(tmp_path / "s.npz", ScoreOptions(logits=True))


def test_a_labels_file_in_another_order_is_refused(tmp_path):
    (tmp_path / "s.csv").write_text(table("dog,cat,fox,id", [7, 8, 9]))
    (tmp_path / "y.csv").write_text("id,label\n9,fox\n7,dog\n8,cat")
    with pytest.raises(ValueError, match="another order"):
        read_scores(tmp_path / "s.csv", ScoreOptions(logits=True), tmp_path / "y.csv")


@pytest.mark.parametrize("text", ["2\n0\n1\n", "id,label\n7,2\n8,0\n9,1\n"])
def test_labels_in_another_file(tmp_path, text):
    np.save(tmp_path / "s.npy", LOGITS)
    (tmp_path / "y.txt").write_text(text)
    assert read_scores(tmp_path / "s.npy", ScoreOptions(logits=True), tmp_path / "y.txt")[1].tolist() == [2, 0, 1]
    (tmp_path / "s.npy").write_bytes((tmp_path / "s.npy").read_bytes()[:-8])
    with pytest.raises(ValueError, match="truncated"):
        read_scores(tmp_path / "s.npy", ScoreOptions(logits=True), tmp_path / "y.txt")


@pytest.mark.parametrize("labels", [[0, 1, -1], [-100, 1, 2], ["dog", "cat", "-1"]])
def test_unlabelled_rows_are_to_be_dropped(read, labels):
    with pytest.raises(ValueError, match="Drop those rows") as caught:
        read(table("0,1,2,label", labels))
    assert "--classes" not in str(caught.value)


def test_the_commands_take_the_flags_and_predict_checks_the_columns(run, scores):
    margins = scores[0][:, 1] - scores[0][:, 0]
    table = pd.DataFrame({"weight": 0.5, "logit": margins, "label": (scores[1] == 1) * 1})
    with pd.ExcelWriter("s.xlsx") as book:
        table[:150].to_excel(book, sheet_name="val", index=False)
        table[150:].to_excel(book, sheet_name="new", index=False)
    run("fit s.xlsx --sheet val --logits --score-columns logit --method temperature -o c.h5")
    assert "left out       the columns 'weight'" in run("predict c.h5 s.xlsx --sheet new --logits -o p.npz").stderr
    assert "50 rows" in run("predict c.h5 s.xlsx --sheet new --logits --score-columns logit -o p.npz").stdout
    np.savetxt("p.csv", [[0, 1], [0.5, 0.5]], "%g", ",")
    assert "2 rows" in run("predict c.h5 p.csv --probabilities --no-header -o p.npz").stdout


@pytest.mark.parametrize("header", [["neg_score", "pos_logit"], ["score", "time", "team"], ["weight", "age", "loss"]])
@pytest.mark.parametrize("pred", ["unsure", -1, "other model"])
def test_fit_and_predict_read_odd_classes_and_odd_predictions(run, scores, header, pred):
    logits = scores[0][:, : len(header)]
    y = scores[1] % len(header)
    predictions = logits.argmax(axis=1).astype(object)
    predictions[::3] = np.roll(predictions, 1)[::3] if pred == "other model" else pred
    pd.DataFrame(logits, columns=header).assign(label=y, pred=predictions).to_csv("s.csv", index=False)
    np.savez("s.npz", logits=logits, y=y)
    for suffix in ("csv", "npz"):
        run(f"fit s.{suffix} --logits --method temperature -o {suffix}.h5")
        run(f"predict {suffix}.h5 s.{suffix} --logits -o {suffix}.npz")
    np.testing.assert_allclose(np.load("csv.npz")["probabilities"], np.load("npz.npz")["probabilities"], atol=1e-5)


def test_predict_leaves_out_the_same_columns_as_fit_even_in_one_row(run, scores):
    rows = pd.DataFrame(scores[0], columns=NAMES).assign(label=scores[1], age=40, income=1000.5)
    rows.to_csv("s.csv", index=False)
    rows[:1].drop(columns="label").to_csv("new.csv", index=False)
    assert "left out       the columns 'age', 'income'" in run("fit s.csv --logits --method temperature -o c.h5").stderr
    assert "left out       the columns 'age', 'income'" in run("predict c.h5 new.csv --logits -o p.npz").stderr
    assert np.load("p.npz")["predicted"].tolist() == [NAMES[scores[0][0].argmax()]]


def test_ids_may_grow_and_leave_ascii_late_in_the_file(run, scores):
    run("fit scores.npz --logits --method temperature -o c.h5")
    ids = [*(f"r{row}" for row in range(199)), "très long"]
    pd.DataFrame(scores[0]).assign(id=ids).to_csv("new.csv", index=False)
    run("predict c.h5 new.csv --logits -o p.npz")
    run("predict c.h5 new.csv --logits -o p.csv")
    assert Path("p.csv").read_text("utf-8").startswith("\ufeffid,")
    assert np.load("p.npz")["id"].tolist() == pd.read_csv("p.csv")["id"].tolist() == ids


@pytest.mark.slow
def test_predict_streams_a_csv_in_bounded_memory(run, scores):
    run("fit scores.npz --logits --method temperature -o c.h5")
    body = pd.DataFrame(scores[0]).assign(note="a long note " * 20).to_csv(index=False, header=False)
    peaks = []
    for repeats in (100, 300):
        Path("new.csv").write_text("z0,z1,z2,note\n" + body * repeats)
        tracemalloc.start()
        run("predict c.h5 new.csv --logits -o p.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**21
