"""What the study runs at each scale."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.study.networks import TITLES


@dataclass(frozen=True)
class Variant:
    """An architecture with a dropout rate. One with a rate above 0 predicts by MC dropout."""

    architecture: str
    dropout: float = 0.0

    @property
    def title(self) -> str:
        return TITLES[self.architecture] + (f", MC {self.dropout}" if self.dropout else "")


VARIANTS = {name: Variant(name) for name in TITLES} | {f"wrn-mc{rate}": Variant("wrn", rate) for rate in (0.1, 0.2)}


@dataclass(frozen=True)
class Scale:
    datasets: tuple[str, ...]
    repeats: int
    widths: Mapping[str, float]  # By architecture.
    mc_passes: int
    networks: tuple[str, ...] = tuple(VARIANTS)
    patch: int = 1
    epochs: int | None = None  # None takes the paper's number for each data set.
    train_rows: int | None = None  # None takes all 90%.
    mc_repeats: int | None = None  # Fewer repeats for MC dropout, which costs the most.

    def includes(self, variant: str, repeat: int) -> bool:
        return not (VARIANTS[variant].dropout and self.mc_repeats and repeat >= self.mc_repeats)


SCALES = {
    "full": Scale(("cifar10", "cifar100", "svhn", "fashion-mnist"), 5, dict.fromkeys(TITLES, 1.0), mc_passes=20),
    "small": Scale(
        ("fashion-mnist",),
        3,
        {"vgg16": 1 / 8, "vgg19": 1 / 8, "resnet18": 1 / 8, "resnet50": 1 / 16, "wrn": 1 / 20},
        mc_passes=4,
        patch=2,
        epochs=12,
        train_rows=10_000,
        mc_repeats=2,
    ),
    "smoke": Scale(
        ("synthetic",),
        1,
        dict.fromkeys(TITLES, 1 / 20),
        mc_passes=2,
        networks=("vgg16", "resnet18", "wrn-mc0.1"),
        patch=2,
        epochs=8,
        train_rows=640,
    ),
}
