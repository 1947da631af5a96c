import csv
import io
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from skprobe.files.tables import read_table
from skprobe.files.tables.table import MAX_CELL_LENGTH
from skprobe.labels.matching import normalised
from skprobe.messages import CalibrationWarning

ROWS = [["Café, très bon", "None"], ["NA", "01"], ['she said "no"; twice', "1"], ["two\nlines", "null"]]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def written(delimiter=",", header=("text", "label"), rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def read(tmp_path, content, name="table.csv", expected=("text", "label"), **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(tmp_path / name, expected=expected, **options)
    return [normalised(name) for name in table.header], [cells for _, cells in table.rows()]


SAVED = {
    "clean": written(),
    "semicolons": written(";"),
    "tabs": written("\t"),
    "all quoted": written(";", quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\n" + written(";"),
    "bom": written().encode("utf-8-sig"),
    "utf-16": written("\t").encode("utf-16"),
    "utf-16 without a mark": written().encode("utf-16-be"),
    "utf-32": written().encode("utf-32"),
    "crlf": written().replace("\n", "\r\n"),
    "cr": written().replace("\n", "\r"),
    "title": "Reviews of May\n\n" + written(),
    "padded title": "Review;\n;\n" + written(";"),
    "empty rows": written(rows=[[], ROWS[0], ["", " "], *ROWS[1:], []]),
    "empty columns": written(header=["", "text", "", "label", ""], rows=[["", a, "", b, ""] for a, b in ROWS]),
    "case and spaces": written(header=[" Text", "LABEL "], rows=[[a, f" {b}\xa0"] for a, b in ROWS]),
    "spaces round quotes": written(quoting=csv.QUOTE_ALL, rows=ROWS[:3]).replace('","', '" , "') + '"two\nlines",null',
    "joined": written(rows=ROWS[:2]) + "\ufeff" + written(rows=ROWS[2:]),
    "fenced": f"```csv\n{written()}```\n",
}


@pytest.mark.parametrize("expected", [("text", "label"), ()])
@pytest.mark.parametrize("form", SAVED)
@pytest.mark.filterwarnings("ignore:.*every cell is empty on line 4")
def test_a_table_reads_the_same_however_it_was_saved(form, expected, tmp_path):
    assert read(tmp_path, SAVED[form], expected=expected) == (["text", "label"], ROWS)


CELLS = st.lists(st.sampled_from([*'x,;|\t "\né', ', " ', '" ,'])).map("".join).map(str.strip)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    rows=st.lists(st.lists(CELLS, min_size=2, max_size=2).filter(any), max_size=4),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example(rows=[['x, " \nx', "x"]], delimiter=",", quoting=csv.QUOTE_MINIMAL)
def test_what_csv_writer_writes_is_what_is_read(rows, delimiter, quoting, tmp_path_factory):
    if delimiter == "\t":  # A cell with both tabs and line breaks cannot be told from stray quotes in two rows.
        rows = [[cell.replace("\t", " ") if "\n" in "".join(row) else cell for cell in row] for row in rows]
    content = written(delimiter, rows=rows, quoting=quoting)
    assert read(tmp_path_factory.getbasetemp(), content) == (["text", "label"], rows)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_odd_rows_are_noticed_anywhere_in_a_long_plain_table(delimiter, quoting, tmp_path):
    rows = [[f"row {row}", str(row % 3)] for row in range(3000)]
    rows[700] = ["two\nlines " * 500 + "end", "1"]
    rows[1500] = ['a "quote", a comma; a semicolon', ""]
    saved = [*rows[:2000], ["text", "label"], *rows[2000:2900], ["", ""], *rows[2900:]]
    with pytest.warns(CalibrationWarning, match="every cell is empty on line 3403,"):
        assert read(tmp_path, written(delimiter, rows=saved, quoting=quoting))[1] == rows
    with pytest.raises(ValueError, match="line 702: it has 3 cells"):
        read(tmp_path, written(delimiter, rows=[*rows[:700], *[["a", "b", "c"]] * 2000], quoting=quoting))


def test_another_encoding_is_found_however_late_it_shows(tmp_path):
    rows = [*[["plain words", "0"]] * 3000, *ROWS * 100]
    with pytest.warns(CalibrationWarning, match="Windows-1252"):
        assert read(tmp_path, written(rows=rows).encode("cp1252"))[1] == rows


def test_a_wide_header_above_many_short_rows_is_refused(tmp_path):
    content = ",".join(["text", "label", *(f"c{column}" for column in range(4000))]) + "\na,1" * 4000
    with pytest.raises(ValueError, match="nearly all empty cells"):
        read(tmp_path, content)


@pytest.mark.parametrize("content", ["\n\n".join(map(json.dumps, RECORDS)), json.dumps(RECORDS, indent=2)])
def test_json(content, tmp_path):
    assert read(tmp_path, content, "table.jsonl") == (["text", "label"], ROWS)


def test_json_values_stay_as_written(tmp_path):
    content = '{"a": 1.50, "b": true}\n{"B": null, "c": 7}'
    assert read(tmp_path, content, "table.jsonl") == (["a", "b", "c"], [["1.50", "true", ""], ["", "", "7"]])
    nested = '{"n": 1.50, "é": ["1", 2, null]}'
    assert read(tmp_path, f'{{"a": {nested}}}', "table.jsonl") == (["a"], [[nested]])


def test_guesses_are_told(tmp_path):
    with pytest.warns(CalibrationWarning, match="Windows-1252"):
        assert read(tmp_path, written().encode("cp1252"))[1] == ROWS
    with pytest.warns(CalibrationWarning, match="line 2 is taken as the header"):
        assert read(tmp_path, "Exported, in May\n" + written())[1] == ROWS
    with pytest.warns(CalibrationWarning, match="quotes join lines into one cell, from line 2"):
        assert read(tmp_path, 'text\n"a\nb"\nc', "table.tsv")[1] == [["a\nb"], ["c"]]


def test_utf8_is_never_taken_for_another_encoding(tmp_path):
    rows = [[f"−{row}.25", "−1.5"] for row in range(30)]
    assert read(tmp_path, written(rows=rows))[1] == rows


def test_another_alphabet_needs_its_encoding(tmp_path):
    content = "text,label\nхороший фильм,1\n".encode("cp1251")
    with pytest.raises(ValueError, match="not UTF-8.*encoding="):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding="cp1251")[1] == [["хороший фильм", "1"]]


@pytest.mark.parametrize("texts", [['"opens', "plain", 'closes"'], ['"never closed', "b"], ['"So" he said', "b"]])
def test_stray_quotes_in_a_tsv_swallow_no_rows(texts, tmp_path):
    for header, rows in (("text\tlabel", [[t, "1"] for t in texts]), ("label\ttext", [["1", t] for t in texts])):
        assert read(tmp_path, "\n".join([header, *map("\t".join, rows)]), "table.tsv")[1] == rows


def test_numbers_with_decimal_commas_and_no_header(tmp_path):
    rows = [[f"{row},{column}" for column in range(1000)] for row in range(3)]
    header, found = read(tmp_path, "\n".join(map(";".join, rows)), expected=(), header=False)
    assert (header[-1], found) == ("1000", rows)


def test_a_text_that_reads_like_a_header_is_data(tmp_path):
    assert read(tmp_path, "body,kind\nfine,a\ntext,b\n") == (["body", "kind"], [["fine", "a"], ["text", "b"]])


def test_rows_know_their_lines(tmp_path):
    (tmp_path / "table.csv").write_text('Title\n\ntext,label\n"a\nb",1\n\nc,0\n')
    assert read_table(tmp_path / "table.csv").columns([1]) == ([4, 7], {1: ["1", "0"]})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "text,label\nfine,1\ngood, really,1\n", "line 3: it has 3 cells.*delimiter="),
        ("a.csv", "text,label,\nfine,1,\ngood, really,1\n", "line 3: it has 3 cells"),
        ("a.csv", "text\nfine\ngood, really\n", "line 3: it has 2 cells"),
        ("a.csv", 'text,label\nfine,1\n"open,1\nnext,0\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "text,label\nnaïve café,1\n".encode() + b"\x81,0\n", "not UTF-8.*encoding="),
        ("a.xlsx", b"PK\x03\x04....", "workbook"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: it is not JSON"),
        ("a.json", '[{"text": "a"},\n', "cut short"),
    ],
)
def test_bad_tables_name_the_cause(name, content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content, name)


def test_the_limit_on_a_cell(tmp_path):
    assert len(read(tmp_path, f"text,label\n{'a' * 10**6},1")[1][0][0]) == 10**6
    with pytest.raises(ValueError, match="line 2: a cell is over the limit"):
        read(tmp_path, f"text,label\n{'a' * (MAX_CELL_LENGTH + 1)},1")
