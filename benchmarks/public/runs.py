"""Fit each method, and keep what it says of every test row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

from benchmarks.public.caches import NETWORKS, activations
from benchmarks.public.workspace import Workspace
from benchmarks.study.storage import atomic
from skprobe.calibrators.catalogue import make_calibrator
from skprobe.calibrators.probing import with_trained_probes
from skprobe.rows.near_copies import Embedding
from skprobe.terminal.progress import say

BASELINE = "temperature"
_RANK = 96  # As in the library's search for near copies.


@dataclass(frozen=True)
class Result:
    """Every array has one entry for each test row."""

    network: str
    method: str
    probe_split: str | None  # What the probes learned from, if there are any.
    labels: np.ndarray
    log_proba: np.ndarray
    baseline: np.ndarray  # Temperature scaling's log-probabilities.
    distances: np.ndarray | None  # To the nearest row that the probes learned from.


@dataclass(frozen=True)
class Run:
    """The fits on one network. With `reuse`, a fit whose result is on disk is not repeated."""

    workspace: Workspace
    network: str
    reuse: bool

    def results(self, methods: Sequence[str], probe_splits: Sequence[str]) -> Iterator[Result]:
        labels = activations(self.workspace, self.network, "test")[1]
        baseline = self._log_proba(BASELINE, "holdout")
        yield Result(self.network, BASELINE, None, labels, baseline, baseline, None)
        for split in probe_splits:
            if split in NETWORKS[self.network].splits:
                distances = self._kept("distances", split, partial(self._distances, split), reuse=True)
                for method in methods:
                    log_proba = self._log_proba(method, split)
                    yield Result(self.network, method, split, labels, log_proba, baseline, distances)

    def _log_proba(self, method: str, probe_split: str) -> np.ndarray:
        return self._kept(method, probe_split, partial(self._fit_and_predict, method, probe_split), self.reuse)

    def _fit_and_predict(self, method: str, probe_split: str) -> np.ndarray:
        say(f"Fitting {method} on {self.network}-{probe_split}")
        calibrator = make_calibrator(method)
        if probe_split != "holdout":
            calibrator = with_trained_probes(calibrator, *activations(self.workspace, self.network, probe_split))
        calibrator.fit(*activations(self.workspace, self.network, "holdout"))
        return calibrator.predict_log_proba(activations(self.workspace, self.network, "test")[0])

    def _distances(self, probe_split: str) -> np.ndarray:
        """In an embedding that sees no labels, and is the same for every method."""
        known = activations(self.workspace, self.network, probe_split)[0]
        test = activations(self.workspace, self.network, "test")[0]
        shuffled = np.random.default_rng(0).permutation(len(known))
        embed = Embedding.of(known, shuffled, _RANK)
        return pairwise_distances_argmin_min(embed(test, np.arange(len(test))), embed(known, shuffled))[1]

    def _kept(self, name: str, probe_split: str, compute: Callable[[], np.ndarray], reuse: bool) -> np.ndarray:
        """What is on disk counts only if it is newer than the caches that it came from."""
        path = self.workspace.work / "results" / f"{self.network}-{probe_split}-{name}.npy"
        caches = [self.workspace.cache(self.network, split) for split in (probe_split, "holdout", "test")]
        is_current = path.exists() and all(
            cache.exists() and cache.stat().st_mtime <= path.stat().st_mtime for cache in caches
        )
        if not (reuse and is_current):
            values = compute()
            with atomic(path) as file:
                np.save(file, values)
        return np.load(path)
