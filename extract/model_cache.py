"""Keep an Extractor's model loaded between calls, together with the rows that it has already computed."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from extract.api import load_for_extraction
from extract.job import Job
from extract.labels import possible_class_counts
from extract.like import fitted_schemas
from extract.options import Options
from extract.run import network_rows
from extract.sources import open_pair
from extract.sources.base import Source
from extract.sources.responses import generation_limit
from extract.sources.workers import IndexedSource
from skprobe.common.devices import resolve_device
from skprobe.common.torch_settings import usual_torch
from skprobe.network.identity import cache_key, fingerprints_in
from skprobe.network.plan import Plan
from skprobe.terminal.progress import progress_bar, say

MEMORY_BYTES = 2**30  # The rows that were used longest ago are dropped when all of them take more than this.
_ARRAY_OVERHEAD_BYTES = 128  # numpy needs about this much for an array, beside its values.

Row = list[np.ndarray]  # The features of each block, and then the logits.


class ModelCache:
    """A loaded model and its computed rows, for one state of an Extractor's arguments.

    It is replaced when the arguments change. The clones of an Extractor share it, and may call it from several threads.
    """

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._arguments = arguments  # The key holds objects by their ids, so the objects must stay alive.
        self._key = _key(arguments)
        self._fingerprints = fingerprints_in(arguments["model"])
        self.options = Options.among(arguments).following_like()
        if generation_limit(self.options) is not None:
            raise ValueError(
                "An Extractor keeps no texts, so it cannot generate responses. Give them, with response_column=, or "
                "generate them with extract_activations."
            )
        self._device = resolve_device(self.options.device)
        with usual_torch(self._device):
            self.model = load_for_extraction(arguments["model"], self.options)
        self._job: Job | None = None
        self._rows: OrderedDict[bytes, Row] = OrderedDict()  # By a digest of the input. The last used comes last.
        self._n_bytes = 0
        self._lock = threading.Lock()
        self._told: list[str] = []

    def is_current(self, arguments: Mapping[str, object], read_weights: bool) -> bool:
        """Tell whether the arguments still describe this model. `read_weights` is slower, and notices every change."""
        if _key(arguments) != self._key:
            return False
        return not read_weights or fingerprints_in(arguments["model"]) == self._fingerprints

    def open(self, inputs: object, labels: object = None) -> IndexedSource:
        """Return the X and y of an Extractor as a source of rows."""
        source = open_pair(inputs, labels, self.model, self.options, is_repeated=self._job is not None)
        if source.n_rows == 0:
            raise ValueError("X is empty: it has 0 rows. Pass at least one.")
        return source

    def tell_once(self, lines: list[str]) -> None:
        """Print lines on standard error, unless they were the last to be printed, as in the folds of a search."""
        with self._lock:
            if lines != self._told:
                self._told = lines
                for line in lines:
                    say(line)

    def job(self, inputs: object, source: IndexedSource, plan: Plan | None = None) -> Job:
        """Return the job that runs the model on inputs of this kind. `plan` is that of a fitted Extractor."""
        with self._lock, usual_torch(self._device):
            if self._job is None or _input_kind(self._job.source) != _input_kind(source):
                self._job = self._new_job(inputs, source, plan)
                self._rows.clear()
                self._n_bytes = 0
            return self._job

    def compute_rows(self, job: Job, source: IndexedSource, indices: Sequence[int]) -> list[Row]:
        """Run the network on these rows of the source, without using or filling the memory."""
        row_ids = np.array(indices) if source.row_ids is None else source.row_ids[indices]
        rows: list[Row] = []
        with usual_torch(job.device), progress_bar("Extracting", len(indices), 0, self.options.progress) as advance:
            for batch in source.batches_of(indices, job.batch_size):
                pending = job.launch(len(rows), batch, advance)
                outputs = network_rows(job, pending, row_ids).values()
                for index in range(len(batch)):
                    rows.append([output[index].copy() for output in outputs])
            job.check_widest_pass(is_serving=True)
        return rows

    def cached_rows(self, job: Job, source: IndexedSource) -> list[Row]:
        """Return every row of the source. The network runs only on inputs that are not in the memory."""
        keys = [source.row_key(index) for index in range(source.n_rows)]
        with self._lock:
            rows = {key: self._rows[key] for key in keys if key in self._rows}
            missing = {key: index for index, key in enumerate(keys) if key not in rows}
            computed = self.compute_rows(job, source, list(missing.values()))
            rows.update(zip(missing, computed, strict=True))
            for key, row in rows.items():
                self._remember(key, row)
        return [rows[key] for key in keys]

    def _new_job(self, inputs: object, source: IndexedSource, plan: Plan | None) -> Job:
        """Plan a job that gives all the network's logit columns, so that its rows serve whichever classes are kept."""
        earlier = self.options.earlier
        if earlier is not None and self.options.blocks == "auto":
            plan = earlier.plan()
        options = replace(self.options, like=None, earlier=None, classes=None, keep_classes=None, unknown=None)
        class_counts = partial(possible_class_counts, source, self.model, self.options, [source.labels])
        to_match = None if earlier is None else earlier.schema.provenance
        job = Job(self.model, self.open(inputs), options, plan, class_counts, to_match)
        job.share_weights_with(self.model)  # A single row then follows a write to the weights that no key shows.
        if earlier is not None:
            earlier.check_model(job.schema.provenance)
        return job

    def _remember(self, key: bytes, row: Row) -> None:
        if key not in self._rows:
            self._rows[key] = row
            self._n_bytes += _size(row)
        self._rows.move_to_end(key)
        while self._n_bytes > MEMORY_BYTES:
            _, oldest = self._rows.popitem(last=False)
            self._n_bytes -= _size(oldest)


@dataclass
class ModelCacheSlot:
    """Holds a model cache in this process only. A pickle or a deep copy of the slot is empty."""

    cache: ModelCache | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModelCacheSlot, ()


def _key(arguments: Mapping[str, object]) -> list[object]:
    """Return the arguments' cache key, with the schemas of `like`, which change if that estimator is fitted again."""
    return [*cache_key(arguments), fitted_schemas(arguments["like"])]


def _input_kind(source: Source) -> tuple[object, ...]:
    """Return what a job's schema records about the form of its inputs."""
    return source.preprocessing, source.text_pairs


def _size(row: Row) -> int:
    return sum(values.nbytes + _ARRAY_OVERHEAD_BYTES for values in row)
