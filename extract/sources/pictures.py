# FORWARDER
from extract.sources.images import is_raw_image_array as holds_pixels
from skprobe.images.decoding import to_rgb_image as as_image

__all__ = ["as_image", "holds_pixels"]
