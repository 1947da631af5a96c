# FORWARDER
from skprobe.calibrators.diagnostics import Diagnostics as Review
from skprobe.calibrators.diagnostics import new_classifier, weighted_variances

__all__ = ["Review", "new_classifier", "weighted_variances"]
