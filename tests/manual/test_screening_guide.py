"""The guide to screening, run as it is written."""

import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import skprobe
from skprobe.decisions.recall import rows_for_recall
from skprobe.messages import CalibrationWarning
from tests.manual.pages import ROOT, blocks, read, run_page

PAGE = read("docs/guides/screening.md")


@pytest.mark.slow
def test_the_guide(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
    monkeypatch.chdir(tmp_path)
    script = blocks(PAGE, "sh")[0].splitlines(keepends=True)[0]
    runpy.run_path(script.removeprefix("python ").strip(), run_name="__main__")
    with pytest.warns(CalibrationWarning) as warned:
        names = run_page(PAGE.replace(script, ""))
    [message] = [str(each.message) for each in warned if "commonest class" not in str(each.message)]
    assert "above the prevalence of 'malignant'" in message

    is_malignant, is_flagged = names["is_malignant"], names["is_flagged"]
    assert is_malignant.mean() == pytest.approx(0.04, abs=0.01)
    assert is_flagged[is_malignant].mean() > 0.92  # This allows for the sampling error of about 200 patients.
    assert is_flagged.mean() < 0.5
    assert is_malignant[is_flagged].mean() < 0.5
    assert names["is_cleared"][is_malignant].mean() > 0.25
    assert blocks(PAGE, "text")[0].strip() in skprobe.load("screen.h5").guarantees_

    assert_array_equal(pd.read_csv("flags.csv")["flag"], is_flagged)
    assert np.mean(names["outputs"]["flag"].numpy() != is_flagged) < 1e-3  # A row at the threshold may go either way.
    both, later = names["both"], names["X_later"]
    assert both.accept(later).mean() > 0.5
    assert not (both.accept(later) & both.flag(later)).any()


@pytest.mark.parametrize("confidence", [0.9, 0.95])
def test_the_positives_that_a_recall_needs(confidence):
    needed = " | ".join(str(rows_for_recall(recall, confidence)) for recall in (0.8, 0.9, 0.95, 0.98, 0.99))
    assert f"at {confidence:.0%} confidence | {needed} |" in PAGE
