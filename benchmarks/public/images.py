"""Folders of images, as the arrays that both kinds of ResNet take."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# ImageNet's statistics. The CIFAR-10 ResNets were trained with them too.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)

# Every other file of a published test set is for calibration, and the rest for scoring.
HALVES = {"holdout": slice(0, None, 2), "test": slice(1, None, 2)}


def list_images(folder: Path, suffix: str) -> list[Path]:
    files = sorted(folder.glob(f"*/*{suffix}"))
    if not files:
        raise FileNotFoundError(f"{folder} has no CLASS/*{suffix} files. Clone its repository again.")
    return files


def class_names(files: list[Path]) -> list[str]:
    return sorted({file.parent.name for file in files})


def read_images(files: list[Path], classes: list[str], side: int) -> tuple[np.ndarray, np.ndarray]:
    """Standardised central squares, of shape (n_files, 3, side, side), and the number of each one's class."""
    inputs = np.empty((len(files), 3, side, side), np.float32)
    for row, file in enumerate(files):
        with Image.open(file) as image:
            square = ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)
        pixels = np.asarray(square, np.float32) / 255
        inputs[row] = ((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1)
    return inputs, np.array([classes.index(file.parent.name) for file in files])
