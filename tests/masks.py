"""Images whose masks can be read from their pixels, and a network that reads them so."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from extract import extract_activations

PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0]


class Brightest(nn.Module):
    """Its logits are the image's channels. So it is right at a pixel only if the mask was moved as the image was."""

    def __init__(self, n_classes=3):
        super().__init__()
        self.hidden = nn.Conv2d(3, 3, 1, bias=False)
        self.classify = nn.Conv2d(3, n_classes, 1, bias=False)
        self.hidden.weight.data = torch.eye(3)[..., None, None]
        self.classify.weight.data = torch.eye(3)[:n_classes, :, None, None]

    def forward(self, x):
        return self.classify(self.hidden(x))


def scene(seed, size=(24, 32), cell=4, n_classes=3):
    """Return a PIL image of red, green and blue squares, and the mask of those colours."""
    cells = np.random.default_rng(seed).integers(0, n_classes, [side // cell + 1 for side in size], np.uint8)
    mask = cells.repeat(cell, 0).repeat(cell, 1)[: size[0], : size[1]].copy()
    return Image.fromarray((40 + 180 * np.eye(3)[mask]).astype(np.uint8)), mask


def scenes(n_images, **options):
    images, masks = zip(*(scene(seed, **options) for seed in range(n_images)), strict=True)
    return list(images), list(masks)


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(PALETTE + [255] * (768 - len(PALETTE)))
    return image


def write_scenes(folder, images, masks, mask_name="masks/{}.png"):
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        for name, picture in (("images/{}.bmp", image), (mask_name, with_palette(mask))):
            path = folder / name.format(f"{number:04}")
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)


def extracted(data, model=None, **options):
    defaults = {"task": "pixels", "positions": 50, "dtype": "float32", "progress": False}
    return extract_activations(Brightest() if model is None else model, data, **defaults | options)


def segformer(n_classes=3):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    config = SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 12],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
        initializer_range=0.5,
        id2label=dict(enumerate(["road", "car", "sky"][:n_classes])),
    )
    return SegformerForSemanticSegmentation(config).eval()
