"""Make small folders of images for tests."""

import numpy as np
import torch
from PIL import Image

SIZES = [(61, 40), (37, 58), (50, 50), (96, 45)]


def photo(seed, size, tint=(0, 0, 0)):
    """Return an image of coarse noise, in which a crop that is off by one pixel shows."""
    coarse = np.random.default_rng(seed).integers(0, 200, (size[1] // 3, size[0] // 3, 3)) + tint
    return Image.fromarray(coarse.astype(np.uint8)).resize(size)


def write_folder(folder, n_each=2, classes=("Cat", "Dog", "Owl")):
    for column, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for row in range(n_each):
            image = photo(1000 * column + row, SIZES[row % len(SIZES)], 20 * np.eye(3, dtype=int)[column])
            image.save(folder / name / f"{row:03}.jpg")
    return folder


def logits_of(model, transform, folder):
    """Return the logits for a folder's images, as a training script would compute them."""
    rows = [transform(Image.open(path).convert("RGB")) for path in sorted(folder.glob("*/*.jpg"))]
    with torch.no_grad():
        return model.eval()(torch.stack(rows)).numpy()
