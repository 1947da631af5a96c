# FORWARDER
from skprobe.labels.model_names import Names, imagenet_names, own_names

__all__ = ["Names", "imagenet_names", "own_names"]
