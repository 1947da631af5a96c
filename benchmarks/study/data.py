"""The paper's data sets as bytes in memory, and their split into training, hold-out and test rows."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.study.storage import StudyError

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp"}


@dataclass(frozen=True)
class Dataset:
    title: str
    epochs: int
    mode: str  # Pillow's.


DATASETS = {
    "cifar10": Dataset("CIFAR-10", 200, "RGB"),
    "cifar100": Dataset("CIFAR-100", 200, "RGB"),
    "svhn": Dataset("SVHN", 100, "RGB"),
    "fashion-mnist": Dataset("Fashion-MNIST", 50, "L"),
    "synthetic": Dataset("Synthetic", 8, "L"),
}


@dataclass(frozen=True)
class Rows:
    images: np.ndarray  # (n_rows, channels, height, width), uint8
    labels: np.ndarray  # (n_rows,), int64

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.images[rows], self.labels[rows])

    def in_unit_range(self) -> tuple[np.ndarray, np.ndarray]:
        return self.images.astype(np.float32) / 255, self.labels


def load(name: str, folder: Path | None, downloads: Path) -> tuple[Rows, Rows]:
    """The standard training and test splits, from `folder` if there is one, else through torchvision."""
    if name == "synthetic":
        return _synthetic(3000, seed=0), _synthetic(200, seed=1)
    if folder is None and name == "fashion-mnist" and DEBIAN_FASHION_MNIST.is_dir():
        folder = DEBIAN_FASHION_MNIST
    if folder is None:
        return _from_torchvision(name, downloads, train=True), _from_torchvision(name, downloads, train=False)
    if any(folder.glob("train-images-idx3-ubyte*")):
        return _from_idx(folder, "train"), _from_idx(folder, "t10k")
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        classes = sorted(path.name for path in (folder / "train").iterdir() if path.is_dir())
        mode = DATASETS[name].mode
        return _from_classes(folder / "train", classes, mode), _from_classes(folder / "test", classes, mode)
    raise StudyError(f"{folder} has neither idx files, nor train/ and test/ with a folder for each class.")


def split(rows: Rows, repeat: int, train_rows: int | None) -> tuple[Rows, Rows]:
    """Training rows from a random 90%, and the other 10% as the hold-out set."""
    order = np.random.default_rng(repeat).permutation(len(rows.labels))
    holdout, train = np.split(order, [len(order) // 10])
    return rows.take(train[:train_rows]), rows.take(holdout)


def class_images(folder: Path) -> list[Path]:
    """The images of a folder that has a subfolder for each class."""
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        raise StudyError(f"{folder} has no images in class folders, such as {folder / 'CLASS' / 'image.png'}.")
    return paths


def _rows(images: np.ndarray, labels: np.ndarray | list[int]) -> Rows:
    """From images that are grey, or have their channels last."""
    images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    return Rows(np.ascontiguousarray(images), np.asarray(labels, np.int64))


def _from_torchvision(name: str, root: Path, train: bool) -> Rows:
    from torchvision import datasets

    try:
        if name == "svhn":
            svhn = datasets.SVHN(root, "train" if train else "test", download=True)
            return _rows(svhn.data.transpose(0, 2, 3, 1), svhn.labels)
        kind = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100, "fashion-mnist": datasets.FashionMNIST}
        found = kind[name](root, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise StudyError(f"torchvision could not get {name} ({error}). Give --data {name}=FOLDER.") from error
    return _rows(np.asarray(found.data), np.asarray(found.targets))


def _from_idx(folder: Path, prefix: str) -> Rows:
    def read(name: str) -> np.ndarray:
        plain, packed = folder / name, folder / f"{name}.gz"
        if not plain.exists() and not packed.exists():
            raise StudyError(f"{folder} lacks {name}.")
        content = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)

    return _rows(read(f"{prefix}-images-idx3-ubyte"), read(f"{prefix}-labels-idx1-ubyte"))


def _from_classes(folder: Path, classes: list[str], mode: str) -> Rows:
    paths = class_images(folder)
    if unknown := sorted({path.parent.name for path in paths} - set(classes)):
        raise StudyError(f"{folder} has classes that train/ lacks: {', '.join(unknown)}.")
    images = []
    for path in paths:
        with Image.open(path) as image:
            images.append(np.asarray(image.convert(mode)))
        if images[-1].shape != images[0].shape:
            raise StudyError(f"{path} differs in size from {paths[0]}. Give images of one size.")
    return _rows(np.stack(images), [classes.index(path.parent.name) for path in paths])


def _synthetic(n_rows: int, seed: int) -> Rows:
    """Noisy 8 x 8 images of three classes, each with its own pattern of rows, which a flip leaves alone."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=n_rows)
    stripes = np.cos(np.pi * np.arange(8) * labels[:, None] / 2)[:, :, None]
    return _rows((128 + 28 * stripes + random.normal(0, 60, (n_rows, 8, 8))).clip(0, 255).astype(np.uint8), labels)
