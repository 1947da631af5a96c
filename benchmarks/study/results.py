"""The finished runs of an output folder, gathered by data set and network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.study.data import DATASETS
from benchmarks.study.methods import METHODS, METRICS, Result, read_results
from benchmarks.study.scales import VARIANTS

DATASET_TITLES = {name: dataset.title for name, dataset in DATASETS.items()}
DATASET_TITLES |= {"imagenet": "ImageNet", "imagenet-c": "ImageNet-C"}
NETWORK_TITLES = {name: variant.title for name, variant in VARIANTS.items()} | {"pretrained": "pretrained"}


@dataclass(frozen=True)
class Pair:
    """The repeats of one network on one data set, each as {method: measurements}, all with the same methods."""

    dataset: str
    variant: str
    repeats: list[Result]

    @property
    def title(self) -> str:
        return NETWORK_TITLES[self.variant]

    @property
    def methods(self) -> list[str]:
        return [method for method in METHODS if method in self.repeats[0]]

    @property
    def mc_dropout(self) -> bool:
        return self.variant in VARIANTS and VARIANTS[self.variant].dropout > 0

    def scores(self, method: str, metric: str) -> np.ndarray:
        return np.array([repeat[method][metric] for repeat in self.repeats])


def gather(out: Path) -> list[Pair]:
    """A repeat that lacks a method which others have is left out, so that all means are over the same networks."""
    pairs = []
    for dataset in DATASET_TITLES:
        for variant in NETWORK_TITLES:
            runs = [read_results(folder) for folder in sorted((out / "runs" / dataset / variant).glob("[0-9]*"))]
            fullest = max(runs, key=len, default={})
            if "temperature" not in fullest:
                continue
            runs = [run for run in runs if run.keys() == fullest.keys()]
            pairs.append(Pair(dataset, variant, [{method: run[method]["test"] for method in run} for run in runs]))
            if len(fullest["temperature"]) > 1:
                shifted = [{method: _mean_when_shifted(run[method]) for method in run} for run in runs]
                pairs.append(Pair(f"{dataset}-c", variant, shifted))
    return pairs


def _mean_when_shifted(tests: Result) -> Result:
    return {metric: np.mean([tests[test][metric] for test in tests if test != "test"]) for metric in METRICS}
