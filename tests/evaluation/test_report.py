import errno
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape

import matplotlib
import pytest
from matplotlib import pyplot

from skprobe import compare
from skprobe.common import atomic
from skprobe.common.text_table import text_table
from tests.synthetic import network_activations, rebuilt

CLASSES = ["<script>document.title='ran'</script>", "<img src=x onerror=\"document.title='ran'\">", "a&amp;b", "猫"]
FILE = '"><i>$\\bad$ 猫.h5'
MODEL = "</dd><script>document.title='ran'</script>.py:build"

# A page of the test's own, which shows the report at a phone's width and says what the browser made of it.
VIEWER = """<meta charset="utf-8"><iframe src="report.html" width="360"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const folded = all("table").every(table => table.closest("details:not([open])") || table.closest(".wraps"));
  all("details").forEach(each => each.open = true);
  document.querySelector("pre").textContent = JSON.stringify({
    folded, title: page.title, text: page.body.textContent, foreign: all("script, i, [onerror], [href]").length,
    drawn: all("img").map(image => image.src.startsWith("data:") && image.naturalWidth > 0),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture(scope="module")
def hostile():
    X, y = network_activations(600)
    X = rebuilt(X, blocks={"<i>$\\bad$\x00": X.block("block0"), "b" * 200: X.block("block1")}, class_names=CLASSES)
    tests = {FILE: (X[200:400], y[200:400]), "second": (X[400:], y[400:])}
    result = compare(X[:200], y[:200], test=tests, methods={"<i>$\\own$": "uncalibrated"})
    return replace(result, _setup=result._setup | {"model": MODEL})


@pytest.fixture(scope="module")
def no_blocks():
    X, y = network_activations(100, n_classes=1000, widths=(), class_names=[f"class {k}" for k in range(1000)])
    return compare(rebuilt(X, X.logits + 8 * (y[:, None] == range(1000)), None, X.class_names), y, methods=[])


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_the_page_holds_every_test_set_and_leaves_matplotlib_alone(hostile, tmp_path):
    figures, path = pyplot.get_fignums(), tmp_path / "new" / "report.html"
    with matplotlib.rc_context({"text.usetex": True}):
        hostile.save_report(path, title="caf\udce9.h5")
        assert matplotlib.rcParams["text.usetex"]
    assert pyplot.get_fignums() == figures
    assert list(path.parent.iterdir()) == [path]
    page = path.read_text("utf-8")
    assert f"Verdict: {hostile.verdict}" in page
    for scores in hostile.scores.values():
        for metric in ("nll", "brier", "auc", "smooth_ece", "ks", "aurc"):
            assert f"<td>{scores['probe'][metric]:.4f}</td>" in page
    assert page.count("<img") == page.count('src="data:') == 2 * (3 + 1) + 1
    assert not re.search("<script|<i>|https?://", page)


def test_no_blocks_and_a_thousand_classes(no_blocks, tmp_path):
    no_blocks.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "probe contributes" not in page
    assert re.search("<details><summary>1,000 names.*class 999</code></details>", page)


def test_a_failed_write_keeps_the_old_page(no_blocks, tmp_path, monkeypatch):
    def full_disk(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "report.html"
    path.write_text("old")
    monkeypatch.setattr(atomic, "publish", full_disk)
    with pytest.raises(OSError, match="report.html: No space left"):
        no_blocks.save_report(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with pytest.raises(IsADirectoryError, match="Give the report a file name"):
        no_blocks.save_report(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_names_stay_text_and_plots_load(hostile, tmp_path):
    hostile.save_report(tmp_path / "report.html", title=f"</title>{FILE}")
    (tmp_path / "viewer.html").write_text(VIEWER)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags, "--allow-file-access-from-files", "--dump-dom", (tmp_path / "viewer.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(unescape(re.search("<pre>(.*)</pre>", dom)[1]))
    assert seen["title"] == f"</title>{FILE}"
    assert [name for name in [*CLASSES, f"scores: {FILE}", MODEL] if name not in seen["text"]] == []
    assert seen["foreign"] == seen["overflow"] == 0
    assert seen["folded"]
    assert seen["drawn"] == [True] * 9


def test_the_longest_file_name_can_be_written(no_blocks, tmp_path):
    path = tmp_path / f"{'r' * 250}.html"
    no_blocks.save_report(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_figure_that_is_not_finite_is_shown_but_is_none_in_json(no_blocks):
    scores = no_blocks.scores["cross-validation"]["temperature"] | {"nll": float("inf")}
    result = replace(no_blocks, scores={"cross-validation": {"temperature": scores}})
    assert "<td>inf</td>" in result._repr_html_()
    assert result.to_dict()["tests"]["cross-validation"]["methods"]["temperature"]["nll"] is None


def test_text_tables_line_up():
    rows = [("block", "features"), ("a long name", "7"), ("b", "")]
    assert text_table(rows, "<>") == ["block        features", "a long name         7", "b"]
    assert text_table(rows[:1], "<>", least=[7, 9], gap=" ") == ["block    features"]


@pytest.mark.slow
def test_comparing_logits_and_showing_the_result_loads_neither_torch_nor_matplotlib():
    code = (
        "import sys, skprobe\n"
        "result = skprobe.compare([[1., 0.]] * 40, [0, 0, 0, 1] * 10, methods=[])\n"
        "str(result), result._repr_html_()\n"
        "print(*{'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
