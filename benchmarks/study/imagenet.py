"""A pretrained network on ImageNet and ImageNet-C, from the user's folders."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.study import methods
from benchmarks.study.data import class_images
from benchmarks.study.storage import StudyError, write_text
from extract import extract_activations

MODEL = "torchvision:resnet50.IMAGENET1K_V1"


def corrupted_sets(root: Path | None) -> dict[str, Path]:
    """ImageNet-C's folders, laid out as CORRUPTION/SEVERITY/CLASS/image, by a name for each."""
    if root is None:
        return {}
    folders = sorted(path for path in root.glob("*/[1-5]") if path.is_dir())
    if not folders:
        raise StudyError(f"{root} has no folders such as gaussian_noise/1, with a folder for each class inside.")
    return {f"{path.parent.name}-{path.name}": path for path in folders}


def split(root: Path, repeat: int, train_rows: int | None) -> dict[str, list[Path]]:
    """The network has seen all of train/, so the hold-out set is 10% of val/, and the test set is the rest."""
    random = np.random.default_rng(repeat)
    train, val = class_images(root / "train"), class_images(root / "val")
    holdout, test = np.split(random.permutation(len(val)), [len(val) // 10])
    return {
        "train": [train[row] for row in np.sort(random.permutation(len(train))[:train_rows])],
        "holdout": [val[row] for row in np.sort(holdout)],
        "test": [val[row] for row in np.sort(test)],
    }


def complete(
    folder: Path,
    model: str,
    images: dict[str, list[Path]],
    corrupted: dict[str, Path],
    groups: Sequence[str],
    device: str,
) -> None:
    """Fit the groups that `folder` lacks on clean images, and score them on the test set and each corrupted set."""
    # ImageNet-C is made from val/ and keeps its file names, so the hold-out images' copies can be left out.
    held_out = {(path.parent.name, path.stem) for path in images["holdout"]}

    def extract(split: str, out: Path, **options: Any) -> methods.Labelled:
        if split in images:
            paths = images[split]
        else:
            paths = [path for path in class_images(corrupted[split]) if (path.parent.name, path.stem) not in held_out]
        text = io.StringIO()
        csv.writer(text).writerows([("path", "label"), *((path.absolute(), path.parent.name) for path in paths)])
        write_text(out.with_suffix(".csv"), text.getvalue())
        X, y = extract_activations(model, out.with_suffix(".csv"), out, device=device, **options)
        assert y is not None
        return X, y

    methods.evaluate(folder, groups, extract, ["test", *corrupted], device)
