"""One run: a network trained on one split of one data set, then calibrated by each group of methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.study import data, methods, networks
from benchmarks.study.scales import VARIANTS, Scale
from benchmarks.study.training import train
from extract import extract_activations


@dataclass(frozen=True)
class Run:
    dataset: str
    variant: str
    repeat: int

    def folder(self, out: Path) -> Path:
        return out / "runs" / self.dataset / self.variant / str(self.repeat)


def complete(
    run: Run, scale: Scale, rows: tuple[data.Rows, data.Rows], out: Path, groups: Sequence[str], device: str
) -> None:
    """Do the stages that the run still lacks. `rows` are the data set's standard training and test splits."""
    variant, folder = VARIANTS[run.variant], run.folder(out)
    splits = dict(zip(("train", "holdout"), data.split(rows[0], run.repeat, scale.train_rows), strict=True))
    splits["test"] = rows[1]
    torch.manual_seed(run.repeat)
    network = networks.build(
        variant.architecture,
        channels=rows[0].images.shape[1],
        n_classes=int(rows[0].labels.max()) + 1,
        width=scale.widths[variant.architecture],
        dropout=variant.dropout,
        patch=scale.patch,
    )
    epochs = scale.epochs or data.DATASETS[run.dataset].epochs
    train(network, splits["train"], epochs, run.repeat, folder / "network.pt", torch.device(device))

    def extract(split: str, out: Path, **options: Any) -> methods.Labelled:
        X, y = extract_activations(
            network,
            splits[split].in_unit_range(),
            out,
            blocks="blocks.*",
            batch_size=256,
            device=device,
            mc_dropout=scale.mc_passes if variant.dropout else None,
            seed=run.repeat,
            progress=False,
            **options,
        )
        assert y is not None
        return X, y

    methods.evaluate(folder, groups, extract, ["test"], device)
