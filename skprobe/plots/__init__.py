"""Plots, as scikit-learn Display objects. pyplot is used only when `plot` is given no axes."""

from skprobe.plots.contribution import ProbeContributionDisplay
from skprobe.plots.reliability import ReliabilityDisplay
from skprobe.plots.risk_coverage import RiskCoverageDisplay

__all__ = ["ProbeContributionDisplay", "ReliabilityDisplay", "RiskCoverageDisplay"]
