"""Fit and time each method, and keep what it says of every test row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import pairwise_distances_argmin_min

from benchmarks.public.caches import BOTH, NETWORKS, Labelled, activations
from benchmarks.public.clock import one_thread, time_ratio, timed
from benchmarks.public.features import Features, arguments_of, kept_features, read_features
from benchmarks.public.rivals import RIVALS, Problem, Rival
from benchmarks.public.workspace import Workspace
from benchmarks.study.storage import atomic
from skprobe import CalibratedModel
from skprobe.calibrators.catalogue import make_calibrator
from skprobe.calibrators.probing import with_trained_probes
from skprobe.network.loading import LoadedModel, load_model
from skprobe.preprocessing import Arguments
from skprobe.rows.near_copies import Embedding
from skprobe.terminal.progress import say

BASELINE = "temperature"
_RANK = 96  # As in the library's search for near copies.
_SERVED_ROWS = 16


class Outcome(NamedTuple):
    """What is kept of one fit."""

    log_proba: np.ndarray  # The shape is (n_test_rows, n_classes).
    fit_seconds: float
    serving_ratio: float  # The time for a batch, over the bare network's.


@dataclass(frozen=True)
class Result:
    """Every array has one entry for each test row."""

    network: str
    method: str
    split: str  # What the method learned from.
    labels: np.ndarray
    outcome: Outcome
    baseline: np.ndarray  # Temperature scaling's log-probabilities.
    distances: np.ndarray | None = None  # To the nearest row that the probes learned from.


@dataclass(frozen=True)
class Run:
    """The fits on one network. With `reuse`, a fit whose result is on disk is not repeated."""

    workspace: Workspace
    network: str
    reuse: bool

    def results(self, rivals: Sequence[str], methods: Sequence[str], probe_splits: Sequence[str]) -> Iterator[Result]:
        """Yield the results of temperature scaling, of the rivals that can run here, and of skprobe's methods."""
        labels = self._rows("test")[1]
        baseline = self._outcome(BASELINE, "holdout", partial(self._fit_ours, BASELINE))
        result = partial(Result, self.network, labels=labels, baseline=baseline.log_proba)
        yield result(BASELINE, "holdout", outcome=baseline)
        for name in rivals:
            rival = RIVALS[name]
            for split in self._splits_for(rival):
                reason = None if self._is_reused(name, split) else rival.missing(self.workspace)
                if reason is None:
                    outcome = self._outcome(name, split, partial(self._fit_rival, rival))
                    yield result(rival.title, split, outcome=outcome)
                else:
                    say(f"Skipping {rival.title} on {self.network}: {reason}")
        for split in filter(self._has, probe_splits):
            for method in methods:
                outcome = self._outcome(method, split, partial(self._fit_ours, method))
                yield result(method, split, outcome=outcome, distances=self._distances(split))

    def _has(self, split: str) -> bool:
        return _cache_of(split) in NETWORKS[self.network].splits

    def _splits_for(self, rival: Rival) -> list[str]:
        if rival.needs_partner and NETWORKS[self.network].partner is None:
            return []
        return list(filter(self._has, rival.splits)) or ["holdout"]

    def _fit_ours(self, method: str, split: str) -> Outcome:
        unfitted = make_calibrator(method)
        holdout = self._rows("holdout")
        known = self._rows(_cache_of(split))
        model = self._loaded.module

        def fit() -> BaseEstimator:
            if split == "holdout":
                return unfitted.fit(*holdout)
            if split == BOTH:
                return unfitted.fit(*holdout, train=known)
            return with_trained_probes(unfitted, *known).fit(*holdout)

        with one_thread():
            calibrator, seconds = timed(fit)
            served = CalibratedModel(model, calibrator)
            ratio = self._serving_ratio(partial(served, *self._batch.args, **self._batch.kwargs))
        return Outcome(calibrator.predict_log_proba(self._rows("test")[0]), seconds, ratio)

    def _fit_rival(self, rival: Rival, split: str) -> Outcome:
        network = NETWORKS[self.network]
        stages = {"logits": (), "head": network.stages[-1:], "stages": network.stages}[rival.reads]
        models = {self.network: self._loaded.module}
        if rival.needs_partner and network.partner is not None:
            models[network.partner] = load_model(NETWORKS[network.partner].load(self.workspace)).module

        def rows(of_split: str) -> tuple[Features, np.ndarray]:
            features = []
            for name in models:
                features += kept_features(self.workspace, name, of_split)[-len(stages) - 1 :]
            return features, self._rows(of_split)[1]

        train = None if split == "holdout" else rows("train")
        problem = Problem(
            *rows("holdout"), train, self._loaded.module.get_submodule(network.stages[-1]), self.workspace
        )
        for package in rival.packages:
            import_module(package)

        def serve() -> np.ndarray:
            features = []
            for model in models.values():
                features += read_features(model, stages, self._batch)
            return predict(features)

        with one_thread():
            predict, seconds = timed(partial(rival.fit, problem))
            ratio = self._serving_ratio(serve)
        return Outcome(predict(rows("test")[0]), seconds, ratio)

    def _serving_ratio(self, serve: Callable[[], object]) -> float:
        return time_ratio(serve, partial(self._loaded.module, *self._batch.args, **self._batch.kwargs))

    @cached_property
    def _loaded(self) -> LoadedModel:
        return load_model(NETWORKS[self.network].load(self.workspace))

    @cached_property
    def _batch(self) -> Arguments:
        """The batch that serving is timed on, whose rows are spread over the test set."""
        inputs, _ = NETWORKS[self.network].data(self.workspace, "test")
        return arguments_of(self._loaded, inputs, np.linspace(0, len(inputs) - 1, _SERVED_ROWS, dtype=int))

    def _rows(self, split: str) -> Labelled:
        return activations(self.workspace, self.network, split)

    def _distances(self, split: str) -> np.ndarray:
        """Return each test row's distance to the nearest known row, in an embedding that sees no labels."""
        if not self._is_current("distances", split):
            known = self._rows(_cache_of(split))[0]
            embed = Embedding.of(known, np.random.default_rng(0).permutation(len(known)), _RANK)
            sets = [known, self._rows("holdout")[0]] if split == BOTH else [known]
            points = np.concatenate([embed(X, np.arange(len(X))) for X in sets])
            test = self._rows("test")[0]
            distances = pairwise_distances_argmin_min(embed(test, np.arange(len(test))), points)[1]
            with atomic(self._path("distances", split)) as file:
                np.savez(file, distances=distances)
        with np.load(self._path("distances", split)) as kept:
            return kept["distances"]

    def _outcome(self, name: str, split: str, fit: Callable[[str], Outcome]) -> Outcome:
        if not self._is_reused(name, split):
            say(f"Fitting {name} on {self.network}-{split}")
            outcome = fit(split)
            with atomic(self._path(name, split)) as file:
                np.savez(file, **outcome._asdict())
        with np.load(self._path(name, split)) as kept:
            return Outcome(kept["log_proba"], float(kept["fit_seconds"]), float(kept["serving_ratio"]))

    def _is_reused(self, name: str, split: str) -> bool:
        return self.reuse and self._is_current(name, split)

    def _is_current(self, name: str, split: str) -> bool:
        """Tell whether a result is on disk, and is newer than the caches that it came from."""
        path = self._path(name, split)
        caches = [self.workspace.cache(self.network, used) for used in (_cache_of(split), "holdout", "test")]
        return path.exists() and all(
            cache.exists() and cache.stat().st_mtime <= path.stat().st_mtime for cache in caches
        )

    def _path(self, name: str, split: str) -> Path:
        return self.workspace.work / "results" / f"{self.network}-{split}-{name}.npz"


def _cache_of(split: str) -> str:
    """Return the cache that a method learns from, apart from the hold-out set, which every method is given."""
    return "train" if split == BOTH else split
