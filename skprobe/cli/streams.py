"""The rows to predict, a chunk at a time, so that memory does not grow with their number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import class_names, last_step, network_order, policy_of
from skprobe.cli.inputs import check_options_apply, is_cache
from skprobe.files.predictions import Chunk
from skprobe.files.scores import ScoreOptions, arrange, logit_chunks, open_scores
from skprobe.files.scores.agreement import check_titles
from skprobe.files.scores.base import ScoreFile, chunk_rows
from skprobe.files.scores.columns import Columns
from skprobe.messages import listing
from skprobe.storage.cache.reader import CacheStore


@dataclass(frozen=True)
class Stream:
    path: Path
    n_rows: int
    ids: Callable[[], Iterator[np.ndarray]]
    chunks: Iterator[Activations]

    def predicted(self, calibrator: Any, advance: Callable[[int], None]) -> Iterator[Chunk]:
        """With the classes in the network's order."""
        order = network_order(calibrator)
        policy = policy_of(calibrator)
        start = 0
        for X, ids in zip(self.chunks, self.ids(), strict=True):
            try:
                proba = calibrator.predict_proba(X)
                decisions = {} if policy is None else policy.decisions(X, proba)
            except ValueError as error:
                where = f", counting from row {start:,}" if start else ""
                raise ValueError(f"In {self.path}{where}: {error}") from None
            ordered = {name: values[:, order] if values.ndim == 2 else values for name, values in decisions.items()}
            yield Chunk(ids, proba[:, order], ordered)
            start += len(X)
            advance(len(X))


def open_stream(path: Path, options: ScoreOptions, calibrator: Any) -> Stream:
    check_options_apply([path], options)
    return _of_cache(path) if is_cache(path) else _of_scores(path, options, calibrator)


def _of_cache(path: Path) -> Stream:
    store = CacheStore(path)
    chunk_size = chunk_rows(store.schema.n_logits or 1)

    def ids() -> Iterator[np.ndarray]:
        for rows in _row_numbers(store.n_rows, chunk_size):
            recorded = store.column("row_ids", rows)
            yield rows if recorded is None else recorded

    chunks = (Activations.from_store(store, rows) for rows in _row_numbers(store.n_rows, chunk_size))
    return Stream(path, store.n_rows, ids, chunks)


def open_for(
    path: Path, options: ScoreOptions, calibrator: Any, labels: Path | None = None
) -> tuple[ScoreFile, Columns]:
    """A score file, and its columns in the calibrator's order."""
    step = last_step(calibrator)
    names = class_names(calibrator)
    if getattr(step, "probe_names_", None):
        raise ValueError(
            f"This calibrator needs the network's hidden layers, and {path} is not a cache. Make one with "
            "python -m extract."
        )
    file = open_scores(path, options, labels)
    like = replace(step.schema_, class_names=None if names == list(range(len(names))) else names)
    columns = arrange(file, options.classes, None, like)
    check_titles(file, columns, options, names)
    if like.class_names and columns.names != [str(name) for name in names]:
        raise ValueError(f"--classes names other classes than the calibrator's, which are {listing(names)}.")
    return file, columns


def _of_scores(path: Path, options: ScoreOptions, calibrator: Any) -> Stream:
    file, columns = open_for(path, options, calibrator)
    chunks = (Activations(logits=logits) for logits in logit_chunks(file, columns, options))
    return Stream(path, file.n_rows, file.ids or (lambda: _row_numbers(file.n_rows, chunk_rows(file.width))), chunks)


def _row_numbers(n_rows: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, n_rows)) for start in range(0, n_rows, size))
