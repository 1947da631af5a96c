"""Seven corruptions of images (n, channels, height, width) in [0, 1], each at three strengths."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage


def noise(images, deviation):
    return np.clip(images + deviation * np.random.default_rng(0).standard_normal(images.shape, np.float32), 0, 1)


def blur(images, pixels):
    return ndimage.gaussian_filter(images, pixels, axes=(2, 3))


def contrast(images, factor):
    mean = images.mean(axis=(1, 2, 3), keepdims=True)
    return mean + factor * (images - mean)


def brightness(images, amount):
    return np.clip(images + amount, 0, 1)


def translation(images, pixels):
    """Down and to the right, repeating the edge."""
    return np.pad(images, ((0, 0), (0, 0), (pixels, 0), (pixels, 0)), "edge")[:, :, :-pixels, :-pixels]


def rotation(images, degrees):
    return ndimage.rotate(images, degrees, axes=(2, 3), reshape=False, order=1, mode="nearest")


def jpeg(images, quality):
    def compressed(image):
        file = io.BytesIO()
        Image.fromarray((image * 255).round().astype(np.uint8).squeeze()).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file)).reshape(image.shape)

    return np.stack([compressed(image) for image in images.transpose(0, 2, 3, 1)]).transpose(0, 3, 1, 2) / np.float32(
        255
    )


CORRUPTIONS = {
    function.__name__: (function, strengths)
    for function, strengths in [
        (noise, (0.03, 0.08, 0.15)),
        (blur, (0.5, 1.0, 1.5)),
        (contrast, (0.75, 0.5, 0.3)),
        (brightness, (0.1, 0.2, 0.4)),
        (translation, (1, 2, 3)),
        (rotation, (5, 15, 30)),
        (jpeg, (50, 25, 10)),
    ]
}

# Changes that move or remake what a probe on a spatial grid sees. They are reported, and have no target.
HARSHER = {
    "mirrored": lambda images: images[..., ::-1],
    "upside down": lambda images: images[..., ::-1, :],
    "inverted": lambda images: 1 - images,
    "3 pixels right": lambda images: np.roll(images, 3, axis=3),
    "transposed": lambda images: images.transpose(0, 1, 3, 2),
}
