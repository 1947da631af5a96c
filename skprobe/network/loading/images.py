# FORWARDER: joblib files name PlainImage and ProcessedImage here.
from skprobe.images.transforms import PlainTransform as PlainImage
from skprobe.images.transforms import ProcessorTransform as ProcessedImage

__all__ = ["PlainImage", "ProcessedImage"]
