"""The same scores and labels, as different libraries save them."""

import io
import json
import os
import zipfile
from collections import defaultdict
from csv import QUOTE_NONNUMERIC
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from numpy.lib import format as npy

from skprobe.files import compression
from skprobe.files.scores import ScoreOptions, open_scores
from skprobe.messages import CalibrationWarning
from tests.files.rows import LOGITS, NAMES, PROBA, TOP, Y, assert_read, csv, frame
from tests.synthetic import with_provenance

Z = torch.tensor(LOGITS)
T = torch.tensor(Y)


def save(table, name):
    if ".json" in name:
        table.to_json(name, orient="records", lines=True)
    elif name.endswith(".parquet"):
        table.to_parquet(name)
    elif name.endswith(".xlsx"):
        table.to_excel(name, index=False)
    else:
        table.to_csv(name, sep="\t" if ".tsv" in name else ",", index=False)


FORMATS = ["csv", "csv.gz", "tsv.bz2", "csv.xz", "jsonl", "jsonl.gz", "parquet", "xlsx"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_table_format_holds_scores_or_labels(read, suffix):
    save(frame(label=NAMES[Y], id=range(100, 160)), f"s.{suffix}")
    X, y = read(f"s.{suffix}")
    assert_read((X, y))
    assert (X.class_names, X.row_ids[0]) == (list(NAMES), "100")
    np.save("z.npy", LOGITS)
    save(pd.DataFrame({"label": Y}), f"y.{suffix}")
    assert_read(read("z.npy", labels=f"y.{suffix}"))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("rows", [list(LOGITS), LOGITS.tolist()])
def test_a_column_of_lists(read, suffix, rows):
    table = pd.DataFrame({"input_ids": [[1, 2]] * 60, "logits": rows, "loss": PROBA[:, 0], "label": Y, "pred": TOP})
    save(table, f"s.{suffix}")
    assert_read(read(f"s.{suffix}"))
    assert_read(read(f"s.{suffix}", score_columns="logits"))
    with pytest.raises(ValueError, match="Pass --logits"):
        read(f"s.{suffix}", probabilities=True)


def test_lists_of_other_lengths_are_refused(read):
    with pytest.raises(ValueError, match="line 2: the column 'z' holds .* not a whole list of 2"):
        read("s.jsonl", '{"z": [0.5, 1], "y": 0}\n{"z": [0.5], "y": 1}')


def test_parquet_keeps_its_header_and_its_label_names(read):
    frame(columns=["0.0", "1.0", "2.0"]).to_parquet("s.parquet")
    np.save("y.npy", Y)
    assert_read(read("s.parquet", labels="y.npy"))
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_pandas(frame(label=2 - Y))
    rows.cast_column("label", datasets.ClassLabel(names=NAMES[::-1].tolist())).to_parquet("named.parquet")
    assert_read(read("named.parquet"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fmt": "%9.4f"},
        {"header": "The scores of my second run", "footer": "end of run"},
        {"header": "Run 7\ndog cat fox"},
        {"header": "dog,cat,fox"},
        {"header": "dog cat fox", "newline": "  \n"},
        {"header": "dog cat fox", "comments": ""},
        {"header": "dog,cat,fox", "delimiter": ",", "footer": "end"},
        {"header": "dog cat fox", "delimiter": "\t"},
    ],
)
@pytest.mark.parametrize("name", ["s.txt", "s.csv.gz"])
def test_savetxt(read, name, options):
    np.savetxt(name, LOGITS, **options)
    np.savetxt("y.txt", Y, header="classes of run 7" if options else "")
    X, y = read(name, labels="y.txt")
    assert_read((X, y))
    assert X.class_names == (list(NAMES) if "dog" in options.get("header", "") else None)


@pytest.mark.parametrize(("header", "column"), [("label a b c", None), ("label a b c", "# label"), ("", "1")])
def test_savetxt_with_the_labels_first(read, header, column):
    np.savetxt("s.txt", np.column_stack([Y, LOGITS]), header=header)
    assert_read(read("s.txt", label_column=column))


def test_tidymodels(read):
    more = {".pred_class": NAMES[TOP], ".row": range(1, 61), "truth": NAMES[Y]}
    X, y = read("s.csv", csv(PROBA, [f".pred_{name}" for name in NAMES], **more), probabilities=True)
    assert_read((X, y), np.log(PROBA))
    assert X.class_names == list(NAMES)


def test_a_calibrator_that_kept_the_affixes_still_matches_its_files(read):
    like = read("s.csv", csv(label=Y))[0].schema
    like = with_provenance(like, score_columns=[f".pred_{name}" for name in NAMES])
    assert_read(read("s.csv", csv(LOGITS[:, ::-1], like.provenance.score_columns[::-1], label=NAMES[Y]), like=like))


HOT = np.eye(3, dtype=int)[Y]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (frame().join(pd.get_dummies(NAMES[Y], prefix="label")), {}),
        (frame().join(pd.get_dummies(NAMES[Y], prefix="animal", dtype=float)), {}),
        (frame(columns=[f"logit_{name}" for name in NAMES]).join(pd.get_dummies(NAMES[Y], dtype=int)), {}),
        (frame(columns=["z0", "z1", "z2"]).join(frame(HOT, ["y0", "y1", "y2"])), {}),
        (frame(columns=["z0", "z1", "z2"]).join(frame(HOT, ["y1", "y2", "y3"])), {"label_column": "y?"}),
        (frame(label=HOT.tolist()), {}),
    ],
)
def test_one_hot_labels(read, table, options):
    assert_read(read("s.csv", table.to_csv(index=False), **options))


def test_one_hot_labels_in_another_file(read):
    np.savetxt("plain.txt", HOT)
    np.savetxt("whole.csv", HOT, "%d", ",")
    pd.DataFrame(HOT).to_csv("numbered.csv", index=False)
    pd.get_dummies(NAMES[Y]).to_csv("named.csv")
    torch.save(torch.tensor(HOT).float(), "y.pt")
    np.savez("y.npz", y=HOT, X=LOGITS)
    for labels in ("plain.txt", "whole.csv", "numbered.csv", "named.csv", "y.pt", "y.npz"):
        assert_read(read("s.csv", csv(), labels))


def test_a_row_with_two_classes_is_refused(read):
    with pytest.raises(ValueError, match="line 3: the one-hot labels 'y0', 'y1' must hold one 1"):
        read("s.csv", "z0,z1,y0,y1\n0.5,1.5,0,1\n0.5,0.5,1,1")


@pytest.mark.parametrize("name", ["c.txt.gz", "c.xlsx", "c.parquet"])
def test_a_file_of_classes(read, name):
    table = pd.DataFrame({"class": NAMES})
    table.to_csv(name, header=False, index=False) if "txt" in name else save(table, name)
    assert_read(read("s.csv", csv(columns=["z0", "z1", "z2"], label=NAMES[Y]), classes=name))


def test_labels_that_read_like_a_header(read):
    Path("y.txt").write_text("n\nn\ny\ny\n")
    assert read("s.csv", "p_y\n-1.5\n-0.5\n0.5\n2.5", "y.txt")[1].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "content",
    [
        {"logits": Z, "labels": T, "preds": Z.argmax(1), "epoch": 3, "args": {"lr": 0.1}},
        {"outputs": LOGITS, "target": NAMES[Y].tolist(), "classes": NAMES.tolist(), "accuracy": np.float64(0.5)},
        {"logits": list(Z.split(16)), "labels": list(T.split(20))},
        {"logits": list(Z), "labels": list(T)},
        {"logits": LOGITS.tolist(), "labels": Y.tolist()},
        defaultdict(list, logits=list(Z.split(16)), labels=list(T.split(16))),
        (Z.clone().requires_grad_(), T),
        [T.float(), Z],
        (list(Z.split(30)), list(T.split(30))),
        list(zip(Z.split(16), T.split(16), strict=True)),
        [{"logits": z, "labels": t, "loss": z.mean()} for z, t in zip(Z.split(30), T.split(30), strict=True)],
    ],
)
def test_torch_files(read, content):
    torch.save(content, "s.pt")
    assert_read(read("s.pt"))


@pytest.mark.parametrize("content", [Z, list(Z.split(30)), list(Z.split(7)), Z.split(25), Z.bfloat16(), Z.half()])
def test_a_lone_tensor_has_its_labels_beside_it(read, content):
    torch.save(content, "val_logits.pt")
    torch.save(T, "val_labels.pt")
    assert_read(read("val_logits.pt"), content.double().numpy() if torch.is_tensor(content) else LOGITS)


def test_safetensors(read):
    safetensors.torch.save_file({"logits": Z, "labels": T}, "s.safetensors")
    assert_read(read("s.safetensors"))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"logits": Z, "labels": MakesAFolder()}, "mkdir.*could run any code"),
        ((Z, Z[:, :2], T), "not clear which array"),
        (torch.nn.Linear(2, 2).state_dict(), "not clear which array"),
        ([Z, Z[:, :2], Z, Z, Z], "do not fit together"),
        (torch.zeros(1).expand(10**5, 10**5), "expands past the limit"),
        ([[[0.5] * 1000] * 1000] * 1000, "expands past the limit"),
    ],
)
def test_doubtful_torch_files_are_refused(read, content, cause):
    torch.save(content, "s.pt")
    with pytest.raises(ValueError, match=cause):
        read("s.pt")
    assert not Path("made").exists()


@pytest.mark.parametrize("shape", [(10, 10**9), (10**12, 3), (2**62, 2**62)])
def test_a_header_that_claims_too_much(read, shape):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    Path("s.npy").write_bytes(header.getvalue() + bytes(800))
    with zipfile.ZipFile("s.npz", "w") as archive:
        archive.write("s.npy", "logits.npy")
    np.save("z.npy", LOGITS)
    for name, labels in (("s.npy", None), ("s.npz", None), ("z.npy", "s.npy")):
        with pytest.raises(ValueError, match="its header claims the shape"):
            read(name, labels=labels)


@pytest.mark.parametrize("role", ["label", "id", "group"])
def test_one_huge_name_is_refused(read, role):
    cells = {"label": ["a", "b"] * 500} | {role: ["a"] * 999 + ["b" * 100_000]}
    with pytest.raises(ValueError, match=f"line 1001: the {role} is over the limit of 4,096"):
        read("s.csv", csv(np.full((1000, 2), -0.5), ["a", "b"], **cells))


@pytest.mark.parametrize("name", ["s.csv.gz", "s.csv.bz2", "s.jsonl.xz", "s.parquet", "s.xlsx", "s.npz"])
def test_a_file_that_expands_too_far_is_refused(read, name, monkeypatch):
    scores = np.tile(LOGITS[:1], (1000, 1))
    if name == "s.npz":
        np.savez_compressed(name, logits=scores, y=np.zeros(1000))
    else:
        save(frame(scores, label="dog"), name)
    monkeypatch.setattr(compression, "MAX_BYTES", 10_000)
    monkeypatch.setattr(compression, "MAX_RATIO", 3)
    with pytest.raises(ValueError, match=f"^[^ ]*{name} expands past the limit"):
        read(name)


@pytest.mark.parametrize("name", ["s.csv.gz", "s.csv.bz2", "s.csv.xz", "s.parquet", "s.xlsx", "s.pt"])
def test_a_truncated_file_is_named(read, name):
    torch.save(Z, name) if name == "s.pt" else save(frame(label=Y), name)
    Path(name).write_bytes(Path(name).read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{name} (is damaged|cannot be read)"):
        read(name)


@pytest.mark.parametrize(
    ("writer", "cause"), [("to_pickle", "a pickle"), ("to_feather", "Feather"), ("to_parquet", "in .parquet")]
)
def test_other_formats_are_named(read, writer, cause):
    getattr(frame(), writer)("s.data")
    with pytest.raises(ValueError, match=cause):
        read("s.data")


@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"orient": "split"}, {"orient": "split", "index": False}])
def test_json_as_pandas_writes_it(read, options):
    assert_read(read("s.json", frame(label=NAMES[Y]).set_axis(range(60, 0, -1)).to_json(**options)))


@pytest.mark.parametrize("columns", [NAMES, range(3)])
def test_json_by_row_is_never_read_transposed(columns):
    frame(columns=columns).to_json("s.json", orient="index")
    with pytest.raises(ValueError, match="no column of scores"):
        open_scores(Path("s.json"), ScoreOptions(logits=True))


def test_json_with_a_list_for_each_column(read):
    assert_read(read("s.json", json.dumps({"logits": LOGITS.tolist(), "labels": Y.tolist()}, indent=1)))


def test_one_json_object_of_flat_lists_is_still_one_row():
    Path("s.json").write_text('{"logits": [0.5, 1.5], "probs": [0.27, 0.73]}')
    file = open_scores(Path("s.json"), ScoreOptions(logits=True))
    assert next(file.chunks(())).scores.tolist() == [[0.5, 1.5]]


@pytest.mark.parametrize("rows", [LOGITS, LOGITS.astype(np.float32), torch.tensor(LOGITS)], ids=["64", "32", "torch"])
def test_lists_of_numpys_or_torchs_scalars(read, rows):
    assert_read(read("s.csv", pd.DataFrame({"z": [str(list(row)) for row in rows], "label": Y}).to_csv()))


@pytest.mark.parametrize("name", ["targets", "label_ids"])
def test_labels_as_evaluation_loops_name_them(read, name):
    np.savez("s.npz", predictions=LOGITS, **{name: Y})
    assert_read(read("s.npz"))


@pytest.mark.parametrize("prefix", ["prob_", "p_"])
def test_of_logits_beside_probabilities_those_asked_for_are_read(read, prefix):
    both = [frame(LOGITS + 3).add_prefix("logit_"), frame(PROBA).add_prefix(prefix).assign(label=NAMES[Y])]
    text = pd.concat(both, axis=1).to_csv(index=False)
    assert_read(read("s.csv", text), LOGITS + 3)
    assert_read(read("s.csv", probabilities=True), np.log(PROBA))


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_row_names_as_write_table_of_r_leaves_them(read, delimiter):
    table = frame(label=NAMES[Y]).set_axis([str(row + 1) for row in range(60)])
    assert_read(read("s.txt", table.to_csv(sep=delimiter, quoting=QUOTE_NONNUMERIC, index_label=False)))


@pytest.mark.parametrize("options", [{}, {"score_columns": "dog,cat,fox"}])
def test_all_of_a_description_at_the_foot_is_left_out(read, options):
    table = frame(label=Y)
    with pytest.warns(CalibrationWarning, match="left out"):
        assert_read(read("s.csv", pd.concat([table, table.describe()]).to_csv(), **options))


@pytest.mark.parametrize("index", [pd.Index(range(100, 160), name="patient"), pd.Index(np.arange(60) / 4, name="t")])
def test_the_named_index_of_a_parquet_file_gives_the_ids(read, index):
    frame(label=Y).set_axis(index.tolist()).rename_axis(index.name).to_parquet("s.parquet", index=True)
    X, y = read("s.parquet")
    assert_read((X, y))
    assert X.row_ids.tolist() == index.astype(str).tolist()


@pytest.mark.parametrize("folder", ["scores", "scores.parquet"])
def test_a_folder_of_parquet_parts_is_read_in_order(read, folder):
    Path(folder).mkdir()
    Path(folder, "_SUCCESS").touch()
    with pytest.raises(ValueError, match="is a folder with no .parquet files"):
        read(folder)
    for part in range(12):
        frame(label=Y)[5 * part : 5 * part + 5].to_parquet(f"{folder}/part.{part}.parquet")
    assert_read(read(folder))
    frame(label=Y).to_parquet(folder, partition_cols=["label"])
    with pytest.raises(ValueError, match="partitioned into subfolders"):
        read(folder)


@pytest.mark.parametrize("name", ["s.pt", "s.npz"])
def test_overwritten_bytes_are_noticed(read, name):
    torch.save({"logits": Z, "labels": T}, "s.pt")
    np.savez("s.npz", logits=LOGITS, labels=Y)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content.replace(LOGITS[10:12].tobytes(), bytes(48)))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        read(name)


def test_a_torch_file_may_have_no_checksums(read):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"logits": Z, "labels": T}, "s.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_read(read("s.pt"))


@pytest.mark.parametrize("form", ["dictionary", "delta", "list", "xlsx"])
def test_a_repeated_text_counts_towards_the_limit_only_if_its_column_is_read(read, form, monkeypatch):
    monkeypatch.setattr(compression, "MAX_BYTES", 1_000_000)
    monkeypatch.setattr(compression, "MAX_RATIO", 3)
    text = "x" * 30_000
    table = frame(label=Y, note=[[text]] * 60 if form == "list" else text)
    name = "s.xlsx" if form == "xlsx" else "s.parquet"
    if form == "xlsx":
        table.to_excel(name, index=False, engine="xlsxwriter")
    else:
        delta = {"use_dictionary": False, "column_encoding": {"note": "DELTA_BYTE_ARRAY"}}
        pq.write_table(pa.Table.from_pandas(table), name, **(delta if form == "delta" else {}))
    with pytest.warns(CalibrationWarning, match="'note' holds no numbers"):
        assert_read(read(name))
    with pytest.raises(ValueError, match="expands past the limit"):
        read(name, id_column="note")


def test_json_lines_may_have_another_key_on_each_line(read):
    records = frame(label=Y).to_dict("records") * 50
    lines = [json.dumps(record | {f"key {row}x": 0.5}) for row, record in enumerate(records)]
    with pytest.warns(CalibrationWarning, match="the scores are read from 'dog', 'cat', 'fox', and not from"):
        assert_read(read("s.jsonl", "\n".join(lines)), np.tile(LOGITS, (50, 1)), np.tile(Y, 50))


@pytest.mark.parametrize("name", ["_" * 80_000 + "x", "p_" * 40_000 + "x"], ids=["underscores", "prefixes"])
def test_a_very_long_name_is_a_name(read, name):
    X, _ = read("s.csv", csv(columns=[name + "1", name + "2", name + "3"], label=Y))
    assert X.class_names == [name + "1", name + "2", name + "3"]


def test_a_table_may_be_far_wider_than_it_is_long(read):
    scores = np.random.default_rng(0).normal(size=(2, 4000))
    assert_read(read("s.csv", csv(scores, [f"logit_{k}" for k in range(4000)], label=[0, 1])), scores, [0, 1])


@pytest.mark.parametrize(
    ("cell", "cause"), [("", "holds ''"), ("nan", "holds 'nan'"), ("n/a", "holds 'n/a'"), ('"1,250"', "thousands")]
)
def test_a_bad_cell_is_found_by_its_line_in_a_long_table(read, cell, cause):
    lines = csv(np.tile(LOGITS.round(2), (30, 1)), label=np.tile(Y, 30)).splitlines()
    lines[1500] = f"0.5,{cell},0.5,1"
    with pytest.raises(ValueError, match=f"line 1501: .*{cause}"):
        read("s.csv", "\n".join(lines))


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"quoting": QUOTE_NONNUMERIC}, {"sep": " "}])
def test_a_long_table_gives_exactly_the_numbers_that_were_saved(read, options, monkeypatch):
    monkeypatch.setattr("skprobe.files.tables._MAX_KEPT_BYTES", 50_000)
    scores = np.random.default_rng(0).normal(size=(1800, 3)) + 2 * np.tile(np.eye(3), (600, 1))
    table = frame(scores, label=np.tile(NAMES, 600), id=range(1800))
    X, y = read("s.csv", table.to_csv(index=False, **options))
    np.testing.assert_array_equal(X.logits, scores)
    assert (y.tolist(), X.row_ids[-1]) == ([0, 1, 2] * 600, "1799")
