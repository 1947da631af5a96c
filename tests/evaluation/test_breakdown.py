import numpy as np
import pytest
from matplotlib.figure import Figure

from skprobe import compare
from skprobe.reporting.plots.contribution import ProbeContributionDisplay
from tests.decisions.draws import random_logits
from tests.synthetic import network_activations

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


@pytest.mark.parametrize("has_test", [False, True])
def test_wrong_labels_are_listed_by_id(has_test):
    X, y = network_activations(500, signal=5)
    names = np.array(["d", "a", "c", "b"])
    labels = names[y]
    labels[100:110] = names[(y[100:110] + 1) % 4]
    test, of_test = network_activations(200, signal=5, seed=1)
    given = (test, names[of_test]) if has_test else None
    result = compare(X[50:], labels[50:], test=given, methods=["probe"], classes=names)
    rows = result.to_dict()["doubtful_labels"]["rows"]
    found = [row for row in rows if 100 <= row["id"] < 110]
    assert len(found) >= 9
    assert all((row["label"], row["predicted"]) == (labels[row["id"]], names[y[row["id"]]]) for row in found)


def test_a_miscalibrated_group_comes_first_and_stays_text(tmp_path):
    X, y = random_logits(3000, 0)
    groups = np.array([f"site {row // 100}" for row in range(3000)], object)
    groups[:100] = "<b>odd</b>"
    y[:100] = np.roll(y[:100], 1)
    result = compare(X, y, groups=groups, methods=["temperature"])
    by_group = result.to_dict()["by_group"]
    assert (by_group["n_in_all"], len(by_group["worst"]), by_group["worst"][0]["name"]) == (30, 10, "<b>odd</b>")
    result.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;odd" in page
    assert "<b>odd" not in page


def test_lists_stay_short_and_decisions_follow_the_guarantee():
    X, y = random_logits(3000, 0, n_classes=100, margin=4)
    found = compare(X, y, groups=np.arange(3000), methods=["temperature"]).to_dict()
    assert (len(found["by_class"]["worst"]), found["by_group"]["worst"]) == (10, [])
    assert len(found["doubtful_labels"]["rows"]) == 10
    decisions = found["decisions"]["methods"]["temperature"]
    assert 0 < decisions["accepted"][0] < decisions["accepted"][1] < decisions["accepted"][2]
    assert 1 < decisions["set_size"] < 3


def test_the_plot_names_a_block_that_shares_its_depth_with_a_memory():
    names = ["early:linear", "late:linear", "sharpness 8:memory", "logits"]
    ax = Figure().subplots()
    ProbeContributionDisplay(names, [0.3, 0.6, 0.6, 1], [0.25] * 4, [0.5] * 4).plot(ax)
    assert [label.get_text() for label in ax.child_axes[0].get_xticklabels()] == ["early", "late", "logits"]
