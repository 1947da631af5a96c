"""Workbooks, compressed tables and footers, in what extraction reads."""

import datetime
import sys
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from PIL import Image
from torch import nn

from extract.options import Options
from extract.sources import open_source
from skprobe.files.tables import read_table
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.messages import CalibrationWarning
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.texts import FunctionTokenizer
from tests.files.test_score_formats import FORMATS, save

REVIEWS = [["text", "label"], ["très bon", 1], ["007", 0]]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return book


def cells(**options):
    return [row for _, row in read_table("t.xlsx", expected=["text", "label"], **options).rows()]


def texts(name, **options):
    source = open_source(name, LoadedModel(nn.Identity(), preprocessor=FunctionTokenizer(dict)), Options(**options))
    return list(zip(source._texts, map(str, source.labels), strict=True))


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_table_format_holds_texts_or_image_paths(suffix):
    save(pd.DataFrame(REVIEWS[1:], columns=REVIEWS[0]), f"t.{suffix}")
    assert texts(f"t.{suffix}") == [("très bon", "1"), ("007", "0")]
    Image.new("RGB", (4, 4)).save("a.png")
    save(pd.DataFrame({"path": ["a.png"], "label": ["cat"]}), f"i.{suffix}")
    source = open_source(
        f"i.{suffix}", LoadedModel(nn.Identity(), preprocessor=ImagePreprocessor(id, {"kind": "none"})), Options()
    )
    assert (source.row_ids.tolist(), source.labels.tolist()) == (["a.png"], ["cat"])


def test_the_sheet_is_announced_or_asked_for():
    workbook(Empty=[], Data=REVIEWS)
    assert len(cells()) == 2
    workbook(Notes=[["Made in May"]], Data=REVIEWS)
    with pytest.warns(CalibrationWarning, match="the sheet 'Data' is read, and not 'Notes'"):
        assert len(cells()) == 2
    workbook(Train=REVIEWS, Test=REVIEWS[:2])
    with pytest.raises(ValueError, match="has the sheets 'Train', 'Test'. Choose one with sheet="):
        cells()
    assert texts("t.xlsx", sheet="test") == [("très bon", "1")]
    with pytest.raises(ValueError, match="no sheet called 'Val'"):
        cells(sheet="Val")


def test_a_merged_title_dates_and_truth_values():
    day = datetime.datetime(2024, 1, 2)
    rows = [[None, "Reviews of May"], [], [None, "text", "label"], [None, day, True], [None, day.replace(hour=9), 2.0]]
    book = workbook(Data=rows)
    book["Data"].merge_cells("B1:C1")
    book.save("t.xlsx")
    assert cells() == [["2024-01-02", "True"], ["2024-01-02 09:00:00", "2"]]


def test_a_wrong_size_in_the_workbook_cuts_no_rows_off():
    workbook(Data=REVIEWS)
    with zipfile.ZipFile("t.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(b"A1:B3" in content for content in members.values())
    with zipfile.ZipFile("t.xlsx", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"A1:B3", b"A1:B2"))
    assert len(cells()) == 2


def test_formulas_give_their_stored_results_or_are_refused():
    def write(*result):
        with xlsxwriter.Workbook("t.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["text", "label"])
            sheet.write(1, 0, "two\r\nlines")
            sheet.write_formula(1, 1, "=1+1", None, *result)

    write(2)
    assert cells() == [["two\nlines", "2"]]
    for make in (write, lambda: workbook(Data=[["text", "label"], ["fine", "=1+1"]])):
        make()
        with pytest.raises(ValueError, match="the formula in B2 has no stored result"):
            cells()


@pytest.mark.parametrize("name", ["slide_x1024_y2048.png", "tile_x0010_y0020.png", "a_x0041_b"])
def test_a_text_that_looks_like_an_escape_is_unchanged(name):
    workbook(Data=[["text", "label"], [name, 1]])
    assert cells() == [[name, "1"]]
    for options in ({}, {"constant_memory": True}):
        with xlsxwriter.Workbook("t.xlsx", options) as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["text", "label"])
            sheet.write_row(1, 0, [name, 1])
        assert cells() == [[name, "1"]]


def test_a_distant_cell_is_ignored_if_it_is_empty_and_otherwise_refused():
    book = workbook(Data=REVIEWS)
    book["Data"]["XFD50000"].number_format = "0.00"
    book.save("t.xlsx")
    assert cells() == [["très bon", "1"], ["007", "0"]]
    book["Data"]["XFD50000"] = "note"
    book.save("t.xlsx")
    with pytest.raises(ValueError, match="row 50000: it has 16,384 cells"):
        cells()


def test_a_missing_extra_is_named(monkeypatch):
    workbook(Data=REVIEWS)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ModuleNotFoundError, match="pip install openpyxl"):
        cells()


@pytest.mark.parametrize("footer", ["Total,", "Total,3", "Total,4", "Mean,0.75", "Total: 4 rows,", "4,Total"])
def test_a_footer_is_no_text(footer):
    Path("t.csv").write_text(f"text,label\na,1\nb,0\nc,1\nd,1\n{footer}\n")
    with pytest.warns(CalibrationWarning, match="line 6 reads .* so it is left out"):
        assert texts("t.csv") == [("a", "1"), ("b", "0"), ("c", "1"), ("d", "1")]


def test_a_text_or_a_label_may_read_like_a_footer():
    Path("t.csv").write_text("id,text,label\n0,a,1\n1,b,3\n2,c,5\n3,Average,3\n")
    with pytest.warns(CalibrationWarning, match="is kept as a row"):
        assert texts("t.csv")[-1] == ("Average", "3")
    for labels in (["average", "good", "average"], ["good"] * 3 + ["average"] + ["good"] * 9 + ["average"]):
        Path("t.csv").write_text("text,label\n" + "".join(f"row {i},{label}\n" for i, label in enumerate(labels)))
        assert [label for _, label in texts("t.csv")] == labels
