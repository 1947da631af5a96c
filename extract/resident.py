"""A model that stays loaded between calls, with the rows that it has already computed."""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from extract.api import open_model
from extract.job import Job
from extract.labels import possible_class_counts
from extract.like import following_like
from extract.options import Options
from extract.sources.sequences import open_pair
from extract.sources.workers import IndexedSource
from extract.stamps import stamp, weights_digests
from skprobe.common.devices import resolve_device
from skprobe.common.torch_settings import usual_torch
from skprobe.network.plan import Plan
from skprobe.terminal.progress import progress_bar

MEMORY_BYTES = 2**30
_ARRAY_BYTES = 128  # What numpy needs for an array, beside its values.

Row = list[np.ndarray]  # Each block's features, and then the logits.


class Resident:
    """It is made for one state of an Extractor's arguments, and is replaced when they change."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments  # Its stamp holds their ids.
        self._stamp = stamp(arguments)
        self._digests = weights_digests(arguments["model"])
        self.options = following_like(Options.among(arguments))
        self._device = resolve_device(self.options.device)
        with usual_torch(self._device):
            self.model = open_model(arguments["model"], arguments["weights"], self.options)
        self._job: Job | None = None
        self._rows: OrderedDict[bytes, Row] = OrderedDict()  # The last used comes last.
        self._bytes = 0
        self._lock = threading.Lock()

    def suits(self, arguments: Mapping[str, Any], read_weights: bool) -> bool:
        if stamp(arguments) != self._stamp:
            return False
        return not read_weights or weights_digests(arguments["model"]) == self._digests

    def open(self, inputs: Any, labels: Any = None) -> IndexedSource:
        source = open_pair(inputs, labels, self.model, self.options)
        if source.n_rows == 0:
            raise ValueError("X is empty: it has 0 rows. Pass at least one.")
        return source

    def job(self, inputs: Any, source: IndexedSource, plan: Plan | None = None) -> Job:
        """It gives all of the network's logit columns, so that its rows serve whichever classes are kept."""
        with self._lock, usual_torch(self._device):
            if self._job is None or self._job.source.preprocessing != source.preprocessing:
                like = self.options.like
                if like is not None and self.options.blocks == "auto":
                    plan = like.plan()
                options = dataclasses.replace(self.options, like=None, classes=None, keep_classes=None)
                class_counts = partial(possible_class_counts, source, self.model, self.options, [source.labels])
                job = Job(self.model, self.open(inputs), options, plan, class_counts)
                if like is not None:
                    like.check_model(job.schema.provenance)
                self._job = job
                self._rows.clear()
                self._bytes = 0
            return self._job

    def computed(self, job: Job, source: IndexedSource, rows: Sequence[int]) -> list[Row]:
        names = np.array(rows) if source.row_ids is None else source.row_ids[rows]
        found: list[Row] = []
        with usual_torch(job.device), progress_bar("Extracting", len(rows), 0, self.options.progress) as advance:
            for batch in source.batches_of(rows, job.batch_size):
                outputs = job.results(job.launch(len(found), batch, advance), names).values()
                found += [[output[place].copy() for output in outputs] for place in range(len(batch))]
        return found

    def remembered(self, job: Job, source: IndexedSource) -> list[Row]:
        """Every row of the source. The network runs only on those whose content it has not seen."""
        keys = [source.row_key(row) for row in range(source.n_rows)]
        with self._lock:
            found = {key: self._rows[key] for key in keys if key in self._rows}
            missing = {key: row for row, key in enumerate(keys) if key not in found}
            found.update(zip(missing, self.computed(job, source, list(missing.values())), strict=True))
            for key, row in found.items():
                self._remember(key, row)
        return [found[key] for key in keys]

    def _remember(self, key: bytes, row: Row) -> None:
        if key not in self._rows:
            self._rows[key] = row
            self._bytes += _size(row)
        self._rows.move_to_end(key)
        while self._bytes > MEMORY_BYTES:
            self._bytes -= _size(self._rows.popitem(last=False)[1])


@dataclasses.dataclass
class Slot:
    """Holds a Resident in this process only: a pickle or a deep copy of it is empty."""

    resident: Resident | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, ()


def _size(row: Row) -> int:
    return sum(values.nbytes + _ARRAY_BYTES for values in row)
