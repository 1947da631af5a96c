# FORWARDER
from skprobe.images.steps import ImageStep as Step
from skprobe.images.steps import describe_steps as steps_text

__all__ = ["Step", "steps_text"]
