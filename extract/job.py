"""Plan an extraction: open the data, tap the network, and decide what a cache of its rows will hold.

To tap a network is to hook the blocks whose outputs are kept. `extract.run` then turns the job's batches into rows.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from extract.forward import Forward, PendingOutputs, needs_float32
from extract.label_sets import label_columns, with_settled_task
from extract.labels import possible_class_counts
from extract.options import BATCH_SIZE, Options
from extract.own_logits import check_own_logits
from extract.positions import BATCH_STARTS, inputs_of_rows, passes_with_points, position_labels
from extract.preparation import record_images
from extract.prompting import check_prompted, describe_prompt
from extract.reading import reading_of
from extract.responses import record_responses, response_plan
from extract.row_check import RowCheck
from extract.sources import open_source
from extract.sources.base import Batch, Source
from skprobe.common.arrays import as_numpy
from skprobe.messages import option
from skprobe.network import identity
from skprobe.network.copies import Snapshot, share_unchanged_weights, working_copy
from skprobe.network.input_ranges import InputSurvey
from skprobe.network.inputs import Inputs
from skprobe.network.lengths import keep_lengths_on_cpu
from skprobe.network.loading import LoadedModel
from skprobe.network.logits import ClassCounts
from skprobe.network.map_plan import make_map_plan
from skprobe.network.placement import choose_device, move
from skprobe.network.plan import Plan, check_output, make_plan, tapped_network
from skprobe.network.scorer import ResponseScorer
from skprobe.network.tap import with_kept_columns
from skprobe.preprocessing.names import tokenizer_name
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.provenance import JSON, InputRecord, Provenance
from skprobe.schema import Schema
from skprobe.storage.cache.layout import block_key, schema_to_json
from skprobe.tasks import POSITION_TASKS

# This leaves room for the first block of VGG-16 at 512 px, which has 2**24 features when it is flattened.
MAX_BLOCK_WIDTH = 2**25

Rows = dict[str, np.ndarray]  # Some rows of a cache, by the name of the HDF5 dataset that each array goes to.
DatasetFormats = dict[str, tuple[list[int], str]]  # For each dataset of a cache, the shape of a row and its dtype.


@dataclass(frozen=True)
class PendingBatch:
    """A batch that has been started on the device. It does not hold the inputs, so that they can be freed."""

    n_rows: int
    indices: NDArray[np.int64]  # For each row that went through the network, its index in the batch.
    source_rows: NDArray[np.int64]  # The source's number for each of those rows, or for its input.
    outputs: PendingOutputs | None  # None if no row of the batch went through the network.


class Job:
    """One planned extraction: the data as a `source`, the tapped network, and the `schema` of the rows.

    An Extractor passes the `plan` that it was fitted with, and `class_counts` from labels that `data` does not hold.
    `to_match` describes rows that exist already. If their pooling is what is planned, no check may change it.
    """

    def __init__(
        self,
        model: LoadedModel,
        data: object,
        options: Options,
        plan: Plan | None = None,
        class_counts: ClassCounts | None = None,
        to_match: Provenance | None = None,
    ) -> None:
        self.options = options
        self._task = model.task
        snapshot = Snapshot(model.module)
        # `model` itself is not kept, so that its weights on the host can be freed once the copy is on the device.
        self._network = working_copy(model.module)
        self.device = choose_device(self._network, options.device)
        self.preprocessor = model.preprocessor

        # Open the data. A batch holds the rows of one forward pass, or of several if the source regroups its rows.
        self.source = open_source(data, model, options)
        inputs_per_pass = options.batch_size or self.source.batch_size or BATCH_SIZE
        self._rows_per_pass = inputs_per_pass * self.source.rows_per_input
        self.batch_size = self._rows_per_pass * self.source.passes_per_batch
        self._reader = _BatchReader(self.source, self.batch_size, self._rows_per_pass)

        # Identify the model, before a forward pass can change it.
        fingerprints = identity.weights_provenance(self._network)
        if options.earlier is not None:
            options.earlier.check_model(fingerprints)
        self._structure = identity.structure(self._network)
        self._source_digest = model.source_digest

        # Choose the blocks and find the logits, on two rows of the data.
        move(self._network, self.device)
        first_inputs = self._reader.read_first_inputs()
        self._survey = InputSurvey()
        self._survey.add(first_inputs)
        self._n_surveyed = sum(map(len, self._reader.read_ahead))
        example = first_inputs.take([0, len(first_inputs) - 1]).suited_to(self._network, self.device)
        keep_lengths_on_cpu(self._network, example)
        self.plan = plan or self._make_plan(example, class_counts or partial(self._class_counts, model), to_match)
        model = with_settled_task(model, self.plan, options)
        if options.output is not None:
            check_output(self._network, example, self.plan, options.output)
        self._row_check = RowCheck(self._network, self.device, options, model.task)
        is_fixed = plan is not None or self.plan.is_recorded_in(to_match)
        self.plan = self._row_check.start(self.plan, self.source, first_inputs, self._rows_per_pass, not is_fixed)
        self.prompt_lines: list[str] = []  # A dry run shows these.
        self._check_texts(first_inputs)
        if self._task not in POSITION_TASKS:  # A pipeline of those gives entities or masks, which are not logits.
            check_own_logits(model, self._network, self.source, self.device)
        provenance = self._provenance(model, fingerprints, example)

        # Tap the network, and measure its outputs. Augmented rows must not make a pass larger than the user asked for.
        max_rows = sys.maxsize if options.augment is None else inputs_per_pass
        tapped = tapped_network(self._network, provenance)
        self._forward = Forward(tapped, self.device, options.dtype, options.amp, max_rows)
        *features, logits = self._forward(example)
        block_sizes = self._block_sizes(features)
        if self._task in POSITION_TASKS:  # Two inputs have enough positions to show how much the features vary.
            self._forward.float32_blocks = [index for index, block in enumerate(features) if needs_float32(block)]

        # Name the logit columns, and drop those that are not kept.
        self.label_map, self.kept_classes = label_columns(
            self.source, model, options, as_numpy(logits), self._reader.read_ahead[-1], self._reader.all_labels
        )
        self.source.check_labels(self.label_map)
        unknown = self.label_map.unknown_to_record(self.source, self._reader.read_ahead[-1])
        provenance = replace(provenance, kept_classes=self.kept_classes.record(), unknown=unknown)
        self._forward.network = with_kept_columns(tapped, provenance)

        # Describe the cache.
        schema = Schema(block_sizes, self.kept_classes.n_classes, self.kept_classes.class_names, provenance)
        self.schema = reading_of(self.source, model, self.label_map).recorded_in(schema)
        if options.earlier is not None:
            options.earlier.check(self.schema)
        self.known_columns = self._known_columns()
        example_batch = self._reader.read_ahead[-1]
        self._rows_per_source_row = max(1, len(example_batch.positions or ()) / len(example_batch))
        self._digested_datasets = self._datasets(example_batch)
        self.datasets = dict(self._digested_datasets)
        if example_batch.groups is not None:  # Version 0.2 dropped the groups of items, so the digest leaves them out.
            self.datasets["groups"] = ([], example_batch.groups.dtype.str)
        snapshot.warn_if_changed()

    def share_weights_with(self, model: LoadedModel) -> None:
        """Use the model's own memory for the weights that planning left unchanged. This suits a job that is kept."""
        share_unchanged_weights(self._network, model.module)

    def batches(self, start: int, stop: int | None) -> Iterator[tuple[int, Batch]]:
        """Yield the batches of the rows from `start` up to `stop`, each with the number of its first row."""
        first_row = start
        for batch in self._reader.batches(start, stop):
            # For texts and images that skprobe prepares, the first batch has shown all that export needs.
            if self.source.preprocessing is None and first_row >= self._n_surveyed and batch.inputs is not None:
                self._survey.add(batch.inputs)
                self._n_surveyed = first_row + len(batch)
            yield first_row, batch
            first_row += len(batch)

    def launch(self, first_row: int, batch: Batch, advance: Callable[[int], None] = lambda n: None) -> PendingBatch:
        """Start a batch on the device, and return without waiting. `advance` counts the source's rows."""
        self._row_check.watch(batch.passes)
        if self._task in POSITION_TASKS:
            pending = self._launch_positions(first_row, batch)
            advance(len(batch))
            return pending
        indices = batch.indices
        outputs = self._forward.launch(batch.passes, advance) if len(indices) else None
        advance(len(batch) - len(indices))
        return PendingBatch(len(batch), indices, first_row + indices, outputs)

    def _launch_positions(self, first_input: int, batch: Batch) -> PendingBatch:
        if batch.positions is None:
            raise ValueError(
                f"With {option('task', self._task)}, each of the {self._task} is a row, and this data does not list "
                f"them. Give it with its tags or masks, as docs/guides/{self._task}.md shows."
            )
        passes, points, indices = passes_with_points(batch)
        inputs = inputs_of_rows(batch)
        outputs = self._forward.launch(passes, lambda n: None, points) if passes else None
        return PendingBatch(len(inputs), indices, first_input + inputs[indices], outputs)

    def expected_rows(self, n_source_rows: int) -> int:
        """Return how many rows of a cache so many of the source's give. For words and pixels, this is an estimate."""
        source = self.source
        if source.max_positions is not None and source.n_rows:
            return max(1, math.ceil(n_source_rows * source.max_positions / source.n_rows))
        return math.ceil(n_source_rows * self._rows_per_source_row)

    def check_widest_pass(self, is_serving: bool = False) -> None:
        """Warn if padding changed a row of the widest pass that has been launched. Call this after the last batch."""
        self._row_check.finish(self._forward.network, is_serving)

    def final_schema(self) -> Schema:
        """Return `schema` with what the batches after the first have shown of the inputs, such as other lengths."""
        return replace(self.schema, provenance=replace(self.schema.provenance, input_ranges=self._survey.record()))

    def header(self, n_rows: int) -> JSON:
        """Return the header of a cache with room for `n_rows` of this job's rows."""
        return {**schema_to_json(self.schema), "n_rows": n_rows, "datasets": self.datasets, "job": self.digest}

    @cached_property
    def digest(self) -> str:
        """A digest of everything that decides the rows.

        Caches record it, so any change in how it is computed stops the caches of earlier versions from being resumed.
        """
        provenance = replace(
            self.schema.provenance,
            model=None,  # The fingerprint identifies the model, whatever it was called.
            text_reference=None,  # The logits of both references differ by rounding between machines.
            noise_reference=None,
            images=None,  # This only spells out `preprocessing`, or what the digests of the inputs cover.
            input_header=None,  # The digests of the inputs cover the order of their columns.
            weights_key=None,  # The fingerprint covers this field and the next.
            plain_fingerprint=None,
            text_pairs=None,  # The digest of the inputs covers this.
            reading=None,
            positions=None,  # The options below cover this field and the next.
            ignored_tag=None,
            input_ranges=None,  # This field and the next only serve export.
            tokenizer=None,
        )
        parts = [
            schema_to_json(replace(self.schema, provenance=provenance)),
            self._digested_datasets,
            self._structure,
            self._source_digest,
            self.source.identity,
            self.source.n_rows,
            [xxhash.xxh3_64_hexdigest(column.tobytes()) for column in self.known_columns.values()],
            self._rows_per_pass,
            self.options.amp,
        ]
        if self.source.has_positions:
            parts += [self.options.positions, self.options.seed, str(self.options.ignore_label)]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    def _make_plan(self, example: Inputs, class_counts: ClassCounts, to_match: Provenance | None) -> Plan:
        options = self.options
        if options.earlier is not None and options.blocks == "auto":
            return options.earlier.plan()
        if isinstance(self._network, ResponseScorer):
            return response_plan(self._network, options.blocks)
        if self._task in POSITION_TASKS:
            return make_map_plan(self._network, example, self._task, options.blocks, options.output)
        arguments = (self._network, example, options.blocks, options.max_features, options.output, class_counts)
        if to_match is not None and to_match.reading is None:  # The rows are from version 0.2 or earlier.
            plan = make_plan(*arguments, as_version_0_2=True)
            if plan.is_recorded_in(to_match):
                return plan
        return make_plan(*arguments)

    def _class_counts(self, model: LoadedModel) -> set[int]:
        return possible_class_counts(self.source, model, self.options, self._reader.labels_to_count())

    def _check_texts(self, first_inputs: Inputs) -> None:
        """If the inputs are texts in a prompt, check what the language model makes of them."""
        if self.source.preprocessing is None:  # The data is tokens already.
            return
        preprocessor = self.preprocessor
        if isinstance(preprocessor, PromptPreprocessor):
            check_prompted(self._network, preprocessor, first_inputs.suited_to(self._network, self.device))
            self.prompt_lines = describe_prompt(preprocessor, first_inputs)

    def _provenance(self, model: LoadedModel, fingerprints: Provenance, example: Inputs) -> Provenance:
        """Return the record of how the features are made, in the form that it has when it is read from a cache."""
        options = self.options
        inputs = _input_records(example)
        has_ignored_tag = model.task == "tokens" and options.ignore_label is not None
        provenance = replace(
            fingerprints,
            model=model.spec,
            task=None if model.task == "classes" else model.task,
            preprocessing=json.loads(json.dumps(self.source.preprocessing)),
            max_features=options.max_features,
            mc_dropout={"passes": options.mc_dropout, "seed": options.seed} if options.mc_dropout else None,
            inputs=inputs,
            input_header=self.source.input_header,
            input_ranges=self._survey.record(),
            tokenizer=None if self.source.preprocessing is None else tokenizer_name(self.preprocessor),
            text_pairs=self.source.text_pairs,
            responses=record_responses(self.source),
            masks=self.source.masks,
            positions=options.positions,
            ignored_tag=str(options.ignore_label) if has_ignored_tag else None,
            augment=options.augment,
            transform_input=model.transform_input,
            weights_key=model.weights_key,
            images=record_images(self.source, model, options, example),
            text_reference=identity.text_reference(model, self.plan.logits_at),
            noise_reference=identity.noise_reference(self._network, inputs, self.plan.logits_at),
        )
        return self.plan.recorded_in(provenance)

    def _block_sizes(self, features: list[torch.Tensor]) -> dict[str, int]:
        sizes = {tap.name: block.shape[1] for tap, block in zip(self.plan.taps, features, strict=True)}
        for name, size in sizes.items():
            if size > MAX_BLOCK_WIDTH:
                raise ValueError(
                    f"The block {name!r} has {size:,} features, over the limit of {MAX_BLOCK_WIDTH:,}. "
                    f"Set {option('max_features')} to pool it."
                )
        return sizes

    def _known_columns(self) -> Rows:
        """Return the labels, row ids and groups that the source knows before the run, as a cache stores them."""
        columns: Rows = {}
        if self.source.has_positions:
            self._check_position_labels()
        elif self.source.labels is not None:
            columns["labels"] = self.kept_classes.stored_labels(self.source.labels)
        if self.source.row_ids is not None:
            columns["row_ids"] = _as_stored(self.source.row_ids)
        if self.source.groups is not None:
            columns["groups"] = _as_stored(self.source.groups)
        return columns

    def _check_position_labels(self) -> None:
        """Refuse a label that is known to match no class, before any work is done. Its batch shows its input."""
        if self.source.labels is None:
            return
        try:
            self.kept_classes.stored_labels(self.source.labels)
        except ValueError:
            for first_input, batch in self.batches(0, self.source.n_rows):
                position_labels(self.source, self.kept_classes, first_input, batch)

    def _datasets(self, example: Batch) -> DatasetFormats:
        """Return the datasets of the cache. Their order is part of the digest."""
        datasets: DatasetFormats = {}
        for index, (name, size) in enumerate(self.schema.block_sizes.items()):
            dtype = "float32" if index in self._forward.float32_blocks else self.options.dtype
            datasets[block_key(name)] = ([size], np.dtype(dtype).str)
        datasets["logits"] = ([self.kept_classes.n_classes], "<f4")
        for key, column in (self.known_columns | example.columns).items():
            datasets[key] = (list(column.shape[1:]), column.dtype.str)
        if example.positions is not None:
            datasets.setdefault("row_ids", ([], "<i8"))
            datasets.setdefault("groups", datasets["row_ids"])
            datasets["positions"] = ([example.positions.in_input.shape[1]], "<i4")
            datasets[BATCH_STARTS] = ([], "<i8")
        if example.labels is not None:
            datasets["labels"] = self.kept_classes.label_format
        if not self.source.has_identity:
            datasets["input_digests"] = ([], "<u8")
        if self.source.may_skip:
            datasets["skipped"] = ([], "|u1")
        return datasets


class _BatchReader:
    """Reads a source's batches. Those read for planning are kept for the run, as a stream may give them only once."""

    def __init__(self, source: Source, batch_size: int, rows_per_pass: int) -> None:
        self._source = source
        self._batch_size = batch_size
        self._rows_per_pass = rows_per_pass
        self.read_ahead: list[Batch] = []
        self._unread = _planning_batches(self._source, self._batch_size, self._rows_per_pass)

    def read_first_inputs(self) -> Inputs:
        """Return the inputs of the first batch that has any readable row."""
        for batch in self._unread:
            self.read_ahead.append(batch)
            if batch.inputs is not None and len(batch.inputs):
                return batch.inputs
        raise ValueError("The data is empty: it has no rows that can be read. Check the path or the arrays.")

    def batches(self, start: int, stop: int | None) -> Iterator[Batch]:
        """Return the batches of the rows from `start` up to `stop`, which is None for a stream of unknown length."""
        if start == 0 and stop is None and self.read_ahead:
            batches = chain(self.read_ahead, self._unread)
            self.read_ahead = []
            return batches
        return self._source.batches(start, stop, self._batch_size)

    def all_labels(self) -> Iterator[np.ndarray | None]:
        """Yield all labels, in batches. If they come only with the inputs, this reads through the whole data."""
        source = self._source
        if source.labels is not None:
            yield source.labels
        elif source.n_rows is not None:
            yield from (batch.all_labels for batch in source.batches(0, source.n_rows, self._batch_size))
        else:
            yield from (batch.labels for batch in chain(self.read_ahead, self._unread))
            self._restart_stream()

    def labels_to_count(self) -> Iterator[np.ndarray | None]:
        """Yield the labels from which to count the classes: all of them, unless that could use up a stream."""
        is_stream = self._source.n_rows is None
        if self._source.labels is None and (is_stream or self.read_ahead[-1].labels is None):
            yield from (batch.labels for batch in self.read_ahead)
        else:
            yield from self.all_labels()

    def _restart_stream(self) -> None:
        self._unread = _planning_batches(self._source, self._batch_size, self._rows_per_pass)
        self.read_ahead = list(islice(self._unread, 1))
        if not self.read_ahead:
            raise ValueError(
                f"{option('keep_classes', 'present')} reads the data twice, and this stream gives its rows only once. "
                "List the classes to keep instead."
            )


def _planning_batches(source: Source, batch_size: int, rows_per_pass: int) -> Iterator[Batch]:
    """Yield a source's batches. If its length is known, one pass is read at a time, which starts no workers."""
    if source.n_rows is None:
        yield from source.batches(0, None, batch_size)
        return
    for start in range(0, source.n_rows, rows_per_pass):
        stop = min(start + rows_per_pass, source.n_rows)
        yield from source.batches(start, stop, batch_size)


def _as_stored(column: np.ndarray) -> np.ndarray:
    """Return row ids or groups as numbers if they are numbers, and otherwise as UTF-8 bytes."""
    if column.dtype.kind in "biuf":
        return column
    return np.char.encode(column.astype(str), "utf-8", "surrogateescape")


def _input_records(example: Inputs) -> list[InputRecord]:
    """Describe the model's tensor arguments, so that export can make up an example without the data."""
    arguments: list[tuple[str | None, object]] = [(None, value) for value in example.args]
    arguments += example.kwargs.items()
    return [
        {"name": name, "shape": list(value.shape[1:]), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in arguments
        if isinstance(value, torch.Tensor)
    ]
