"""Plots, as scikit-learn Display objects. pyplot is used only when `plot` is given no axes."""

from skprobe.reporting.plots.contribution import ProbeContributionDisplay
from skprobe.reporting.plots.reliability import ReliabilityDisplay
from skprobe.reporting.plots.risk_coverage import RiskCoverageDisplay

__all__ = ["ProbeContributionDisplay", "ReliabilityDisplay", "RiskCoverageDisplay"]
