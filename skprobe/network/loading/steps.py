# FORWARDER: joblib files name Steps here.
from skprobe.images.steps import INTERPOLATIONS
from skprobe.images.transforms import StepsTransform as Steps

__all__ = ["INTERPOLATIONS", "Steps"]
