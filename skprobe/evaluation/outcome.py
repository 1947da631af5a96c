# FORWARDER: joblib files of 0.2 name Outcome here.
from skprobe.evaluation.comparison import Outcome

__all__ = ["Outcome"]
