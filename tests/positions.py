"""Tiny networks that label tokens or pixels, and a source that lists given positions of theirs."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from extract import extract_activations
from extract.sources.base import Batch, Positions
from extract.sources.workers import IndexedSource
from skprobe.network.inputs import Inputs

IGNORED = -100


class Labelled(IndexedSource):
    """Inputs with a label at each position. A batch has two passes, and its inputs are in reverse order in them."""

    has_positions = True
    fails_from = None

    def __init__(self, inputs, labels, identity=None, skipped=()):
        self.inputs = inputs
        self.targets = np.asarray(labels)
        self.n_rows = len(labels)
        self.identity = identity
        self.skipped = skipped
        self.may_skip = bool(skipped)
        self.row_ids = np.array([f"input{number}" for number in range(self.n_rows)])
        self.first_inputs = []

    def _read(self, rows):
        rows = list(rows)
        if self.fails_from is not None and rows[0] >= self.fails_from:
            raise KeyboardInterrupt
        self.first_inputs.append(rows[0])
        masks = self.targets[rows]
        skipped = {index: "unreadable" for index, row in enumerate(rows) if row in self.skipped}
        masks[list(skipped)] = IGNORED
        inputs, *axes = np.nonzero(masks != IGNORED)
        places = np.column_stack(axes)
        sizes = np.tile(masks.shape[1:], (len(inputs), 1))
        positions = Positions(len(rows), inputs, places, len(rows) - 1 - inputs, places, sizes)
        first, *later = [self.inputs.take(part) for part in (rows[::-1][:3], rows[::-1][3:]) if part]
        return Batch(first, masks[masks != IGNORED], skipped, later=later, positions=positions)


class UNet(nn.Module):
    def __init__(self, n_logits=3):
        super().__init__()
        self.down = _double(3, 6)
        self.middle = _double(6, 10)
        self.squeeze = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(10, 10, 1), nn.Sigmoid())
        self.up = _double(16, 5)
        self.classify = nn.Conv2d(5, n_logits, 1)

    def forward(self, x):
        skip = self.down(x)
        middle = self.middle(functional.max_pool2d(skip, 2))
        middle = functional.interpolate(middle * self.squeeze(middle), size=skip.shape[2:])
        return 30 * self.classify(self.up(torch.cat([skip, middle], dim=1)))


class Patches(nn.Module):
    """It has a class token before a row of patches, and logits of half the image's size beside an auxiliary output."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 8, 4, stride=4)
        self.mix = nn.Sequential(nn.Linear(8, 8), nn.GELU())
        self.refine = nn.Conv2d(8, 6, 3, padding=1)
        self.aux = nn.Conv2d(8, 3, 1)
        self.classify = nn.Conv2d(6, 3, 1)

    def forward(self, x):
        grid = self.embed(x)
        patches = grid.flatten(2).mT
        mixed = self.mix(torch.cat([patches.mean(1, keepdim=True), patches], dim=1))
        larger = functional.interpolate(mixed[:, 1:].mT.reshape(grid.shape), scale_factor=2)
        return {"aux": self.aux(grid), "out": 30 * self.classify(self.refine(larger).relu())}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.classify = nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return 3 * self.classify(self.encoder(self.embed(input_ids), src_key_padding_mask=attention_mask == 0))


def _double(n_in, n_out):
    return nn.Sequential(nn.Conv2d(n_in, n_out, 3, padding=1), nn.ReLU(), nn.Conv2d(n_out, n_out, 1), nn.ReLU())


def built(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments).eval()


def resized(maps, size):
    return functional.interpolate(maps, size=size, mode="bilinear", align_corners=False)


def images_and_masks(model, n_images=12, size=(16, 24), share=0.15):
    """Random images, and masks that mostly follow the model, in which only a share of the pixels have a label."""
    generator = torch.Generator().manual_seed(1)
    images = resized(3 * torch.randn(n_images, 3, 5, 6, generator=generator), size)
    with torch.no_grad():
        logits = model(images)
    logits = resized(logits["out"] if isinstance(logits, dict) else logits, size)
    if logits.shape[1] == 1:
        logits = torch.cat([-logits, logits], dim=1)
    evidence = (logits - logits.mean((0, 2, 3), keepdim=True)) / logits.std((0, 2, 3), keepdim=True)
    masks = (evidence + images[:, : logits.shape[1]] / 2).argmax(1)
    masks[torch.rand(masks.shape, generator=generator) > share] = IGNORED
    return Inputs((images,)), masks


def texts_and_tags(model, n_texts=60, length=9):
    """Random texts that are padded on the right, and tags that follow both the model and the tokens."""
    generator = torch.Generator().manual_seed(1)
    mask = (torch.arange(length) < torch.randint(3, length + 1, (n_texts, 1), generator=generator)).long()
    ids = torch.randint(1, 20, (n_texts, length), generator=generator) * mask
    with torch.no_grad():
        tags = (model(ids, mask) + 2 * functional.one_hot(ids % 3, 3)).argmax(2)
    return Inputs((), {"input_ids": ids, "attention_mask": mask}), tags.masked_fill(mask == 0, IGNORED)


def extracted(model, source, **options):
    task = "tokens" if source.targets.ndim == 2 else "pixels"
    return extract_activations(model, source, **{"task": task, "dtype": "float32", "progress": False, **options})


def at_rows(values, X):
    """The entries of an array of shape (inputs, *positions, ...) at the rows of X."""
    inputs = [int(row_id.removeprefix("input")) for row_id in X.row_ids]
    return np.asarray(values)[(inputs, *X.positions.T)]
