"""The paper's two figures, drawn from stored measurements."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.study.methods import METHODS
from benchmarks.study.results import DATASET_TITLES, Pair
from benchmarks.study.storage import atomic
from skprobe import ProbeContributionDisplay, ReliabilityDisplay

_DPI = 90


def draw(pairs: Sequence[Pair], folder: Path) -> None:
    """For each data set, reliability diagrams of its first network, and the contributions in all of them."""
    clean = [pair for pair in pairs if pair.dataset != "imagenet-c"]
    for pair in {pair.dataset: pair for pair in reversed(clean)}.values():
        _save(reliability(pair), folder / f"study-{pair.dataset}-reliability.png")
    probed = [pair for pair in clean if not pair.mc_dropout and _probing([pair])]
    for dataset in dict.fromkeys(pair.dataset for pair in probed):
        own = [pair for pair in probed if pair.dataset == dataset]
        _save(contributions(own), folder / f"study-{dataset}-contributions.png")


def reliability(pair: Pair) -> Figure:
    """A diagram for each method, in the first repeat."""
    figure, axes = _grid(math.ceil(len(pair.methods) / 4), 4)
    for ax, method in zip(axes, pair.methods, strict=False):
        measured = pair.repeats[0][method]
        ReliabilityDisplay(**measured["reliability"]).plot(ax)
        ax.set_title(f"{METHODS[method]}, ECE {measured['ece']:.3f}")
    for ax in axes[len(pair.methods) :]:
        ax.remove()
    figure.suptitle(f"{pair.title} on {DATASET_TITLES[pair.dataset]}")
    return figure


def contributions(pairs: Sequence[Pair]) -> Figure:
    """A row for each kind of probe scaling and a column for each network, averaged over repeats."""
    probing = _probing(pairs)
    figure, axes = _grid(len(probing), len(pairs))
    for ax, (method, pair) in zip(axes, ((method, pair) for method in probing for pair in pairs), strict=True):
        if method not in pair.methods:
            ax.remove()
            continue
        found = [repeat[method]["contribution"] for repeat in pair.repeats]
        shares, accuracies = (np.mean([one[key] for one in found], axis=0) for key in ("contributions", "accuracies"))
        names = [name.removeprefix("blocks.") for name in found[0]["names"]]
        ProbeContributionDisplay(names, found[0]["depths"], shares, accuracies).plot(ax)
        ax.set_title(f"{pair.title}, {METHODS[method]}")
    return figure


def _probing(pairs: Sequence[Pair]) -> list[str]:
    return [method for method in ("paper", "probe") if any(method in pair.methods for pair in pairs)]


def _grid(rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(3.3 * columns, 3.3 * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _save(figure: Figure, path: Path) -> None:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=_DPI)
    with Image.open(drawn) as image, atomic(path) as file:
        image.convert("RGB").quantize(128).save(file, "png")  # A palette makes the file far smaller.
