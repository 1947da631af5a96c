import io
from itertools import pairwise

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn.pipeline import make_pipeline

from skprobe import (
    LinearProbes,
    ProbeContributionDisplay,
    ProbeScalingCalibrator,
    ReliabilityDisplay,
    RiskCoverageDisplay,
    TemperatureCalibrator,
)
from skprobe.metrics import area_under_risk_coverage, expected_calibration_error


def axes():
    return Figure((5.2, 4.2), layout="constrained").subplots()


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_the_diagram_has_the_bins_of_ece(strategy, holdout, unseen):
    calibrator, options = TemperatureCalibrator().fit(*holdout), {"n_bins": 7, "strategy": strategy}
    shown = ReliabilityDisplay.from_estimator(calibrator, *unseen, ax=axes(), **options)
    gap = np.nansum(shown.counts * np.abs(shown.line_.get_ydata() - shown.line_.get_xdata())) / len(unseen[1])
    assert gap == pytest.approx(expected_calibration_error(unseen[1], calibrator.predict_proba(unseen[0]), **options))
    assert shown.ax_.get_title() == "TemperatureCalibrator"


def test_empty_bins_stay_empty_and_weights_count_as_rows():
    y, proba = [0, 1, 0], [[0.55, 0.45], [1, 0], [1, 0]]
    shown = ReliabilityDisplay.from_predictions(y, proba, sample_weight=[2, 1, 9], n_bins=5, ax=axes(), lw=3)
    assert_allclose(shown.line_.get_ydata(), [np.nan, np.nan, 1, np.nan, 0.9])
    assert [bar.get_height() for bar in shown.count_ax_.patches] == [2, 10]
    expected = [binomtest(*counts).proportion_ci(method="wilson") for counts in [(2, 2), (9, 10)]]
    assert_allclose([bar.get_bbox().intervaly for bar in shown.bands_], expected, atol=1e-6)
    assert shown.line_.get_linewidth() == 3


def test_risk_curves_share_axes(holdout, unseen):
    calibrator, (X, y) = TemperatureCalibrator().fit(*holdout), unseen
    chance = RiskCoverageDisplay.from_predictions(y, np.full((len(y), 4), 0.25), name="chance", ax=axes())
    fitted = RiskCoverageDisplay.from_estimator(calibrator, X, y, name="fitted", ax=chance.ax_)
    assert fitted.line_.get_ydata()[-1] == pytest.approx(1 - calibrator.score(X, y))
    assert fitted.ax_.get_ylim()[1] > chance.risk[-1]
    first, second = (text.get_text() for text in fitted.ax_.get_legend().get_texts())
    assert first.startswith("chance")
    assert second == f"fitted (AURC {area_under_risk_coverage(y, calibrator.predict_proba(X)):.4f})"


def test_contributions_of_a_pipeline(holdout, unseen):
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator()).fit(*holdout)
    shown = ProbeContributionDisplay.from_estimator(pipeline, *unseen, ax=axes())
    assert_allclose([bar.get_center()[0] for bar in shown.ax_.patches], [1 / 3, 2 / 3, 1])
    assert sum(bar.get_height() for bar in shown.ax_.patches) == pytest.approx(1)
    assert shown.lines_["network"].get_ydata() == [np.mean(unseen[0].logits.argmax(axis=1) == unseen[1])]


def test_many_probes_of_two_kinds_are_stacked_and_legible():
    names = [f"block{block}:{kind}" for block in range(35) for kind in ("linear", "mlp")]
    depths = np.r_[np.repeat(np.arange(1, 36) / 36, 2), 1]
    shown = ProbeContributionDisplay([*names, "logits"], depths, np.full(71, 1 / 71), depths).plot(axes())
    assert list(shown.bars_) == ["linear", "mlp", "network"]
    assert_allclose([bar.get_y() for bar in shown.bars_["mlp"]], 1 / 71)
    shown.figure_.draw_without_rendering()
    labels = shown.ax_.child_axes[0].get_xticklabels()
    assert [label.get_text() for label in labels[-2:]] == ["block33", "logits"]
    assert all(left.get_window_extent().x1 < right.get_window_extent().x0 for left, right in pairwise(labels))


@pytest.mark.slow
@pytest.mark.parametrize("name", [r"$\nonsense{$", "_private"])
def test_names_stay_text(name):
    for display in [
        ReliabilityDisplay([0, 1], [0.5], [0.5], [4], name=name),
        RiskCoverageDisplay([1], [0], name=name),
        ProbeContributionDisplay([f"{name}:a", f"{name}:{name}", "logits"], [0.5, 0.5, 1], [0, 0, 1], [1, 1, 1]),
    ]:
        figure = display.plot(axes()).figure_
        figure.savefig(io.BytesIO(), format="svg")
        assert any(name in text.get_text() for text in figure.findobj(Text))


def test_without_axes_there_is_a_new_figure():
    pyplot.switch_backend("agg")
    shown = RiskCoverageDisplay([0.5, 1], [0, 0.1]).plot()
    assert shown.figure_ is pyplot.gcf()
    pyplot.close(shown.figure_)


@pytest.mark.slow
def test_bad_input_names_the_cause(holdout):
    with pytest.raises(ValueError, match="n_bins must be"):
        ReliabilityDisplay.from_predictions([0], [[0.8, 0.2]], n_bins=0)
    with pytest.raises(ValueError, match="need 2 edges"):
        ReliabilityDisplay([0], [0.5], [0.5], [4]).plot()
    with pytest.raises(ValueError, match=r"risk has shape \(1,\)"):
        RiskCoverageDisplay([0.5, 1], [0]).plot()
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        RiskCoverageDisplay([1], [0]).plot(Figure().subplots(2))
    with pytest.raises(ValueError, match="2 names for 1 depths"):
        ProbeContributionDisplay(["a", "b"], [1], [1], [1]).plot()
    with pytest.raises(TypeError, match="Only a ProbeScalingCalibrator"):
        ProbeContributionDisplay.from_estimator(TemperatureCalibrator().fit(*holdout), *holdout)
