"""One extraction, planned: the tapped network, the data, and what the cache will hold."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash

from extract.forward import Forward, Launched, Output
from extract.kept import KeptClasses
from extract.labels import LabelMap, possible_class_counts
from extract.options import BATCH_SIZE, Options
from extract.preparation import record_images
from extract.prompting import describe_prompt, warn_of_unlikely_answers
from extract.sources import open_source
from extract.sources.base import Batch
from skprobe.common.arrays import decoded
from skprobe.common.devices import resolve_device
from skprobe.network.answering import Answering
from skprobe.network.copies import working_copy
from skprobe.network.dropout import tapped_network
from skprobe.network.fingerprints import weights_provenance
from skprobe.network.inputs import Inputs
from skprobe.network.kept import with_kept_columns
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import Prompter
from skprobe.network.loading.texts import Tokenize
from skprobe.network.logits import ClassCounts
from skprobe.network.padding import check_padding
from skprobe.network.plan import Plan, check_output, make_plan
from skprobe.network.witness import noise_witness_of, witness_of
from skprobe.provenance import InputRecord, Provenance, ReferenceOutput
from skprobe.schema import Schema
from skprobe.storage.cache.layout import block_key, schema_to_json

# Flattened, the first block of VGG-16 at 512 px has 2**24 features.
MAX_BLOCK_WIDTH = 2**25

Rows = dict[str, np.ndarray]  # Some rows of each dataset of a cache.


@dataclass(frozen=True)
class Pending:
    """A batch whose results may still be on their way from the device. It does not hold the inputs."""

    start: int
    n_rows: int
    places: np.ndarray  # Of the rows that went through the network, in the batch.
    launched: Launched | None


class Job:
    def __init__(
        self,
        model: LoadedModel,
        data: Any,
        options: Options,
        plan: Plan | None = None,
        class_counts: ClassCounts | None = None,
    ) -> None:
        self.options = options
        self.device = resolve_device(options.device)
        self._model = working_copy(model.module)
        self.source = open_source(data, model, options)
        pass_size = options.batch_size or self.source.batch_size or BATCH_SIZE
        self._pass_rows = pass_size * self.source.rows_per_input
        self.batch_size = self._pass_rows * self.source.passes_per_batch
        self.left_out: list[str] = []  # The ids of skipped rows, in a run that keeps no file to record them in.
        # A stream may give its rows only once, so the batches that planning reads are kept for the run.
        self._stream = self._open_stream()
        self._read_ahead: list[Batch] = []

        fingerprints = weights_provenance(self._model)
        if options.like is not None:
            options.like.check_model(fingerprints)
        self._structure = _structure(self._model)  # Before a forward pass can change it.
        self._code_digest = model.source_digest
        witness = witness_of(model)
        self._model.to(self.device)
        example = self._read_example()
        self.plan = plan or self._make_plan(example, class_counts or partial(self._class_counts, model))
        if options.output is not None:
            check_output(self._model, example, self.plan, options.output)
        self._check_texts(model)
        provenance = self._provenance(model, fingerprints, example, witness)
        self.image_sources = model.image_sources
        most_rows = sys.maxsize if options.augment is None else pass_size
        self._forward = Forward(
            tapped_network(self._model, provenance), self.device, options.dtype, options.amp, most_rows
        )

        *features, logits = self._forward(example)
        block_sizes = self._block_sizes(features)
        labels = LabelMap(self.source, model, options, logits.shape[1])
        self.class_lines = labels.describe_assumed_order()
        self._kept = KeptClasses(labels, options.keep_classes, self._all_labels())
        provenance = dataclasses.replace(provenance, kept_classes=self._kept.record())
        self._forward.network = with_kept_columns(self._forward.network, provenance)
        self.schema = Schema(block_sizes, self._kept.n_classes, self._kept.class_names, provenance)
        if options.like is not None:
            options.like.check(self.schema)
        self._columns = self._known_columns()
        self.datasets = self._datasets(self._read_ahead[-1])

    def header(self, n_rows: int) -> dict[str, Any]:
        return {**schema_to_json(self.schema), "n_rows": n_rows, "datasets": self.datasets, "job": self.identity}

    def batches(self, start: int, stop: int | None) -> Iterator[tuple[int, Batch]]:
        """Each batch from `start` on, with the number of its first row."""
        if stop is None and start == 0 and self._read_ahead:
            stream: Iterator[Batch] = chain(self._read_ahead, self._stream)
            self._read_ahead = []
        else:
            stream = self.source.batches(start, stop, self.batch_size)
        for batch in stream:
            yield start, batch
            start += len(batch)

    def launch(self, start: int, batch: Batch, advance: Callable[[int], None] = lambda n_rows: None) -> Pending:
        """Start a batch on the device, and its results on the way back, without waiting for either."""
        places = batch.places
        return Pending(start, len(batch), places, self._forward.launch(batch.passes, advance) if len(places) else None)

    def results(self, pending: Pending, row_ids: np.ndarray | None) -> Rows:
        """The features and logits of a launched batch, in its rows' order. `row_ids` are for messages.

        Skipped rows are zeros, until the end removes them.
        """
        blocks = [*self.schema.block_sizes, None]
        formats = {block_key(block): self.datasets[block_key(block)] for block in blocks}
        if pending.launched is None:
            return {key: np.zeros((pending.n_rows, *shape), dtype) for key, (shape, dtype) in formats.items()}
        is_in_order = np.array_equal(pending.places, np.arange(pending.n_rows))
        rows = {}
        for block, output in zip(blocks, pending.launched.outputs(), strict=True):
            key = block_key(block)
            (width,), _ = formats[key]
            _check_output(output, block, pending.start + pending.places, width, row_ids)
            if is_in_order:
                rows[key] = output.values
            else:
                rows[key] = np.zeros((pending.n_rows, width), output.values.dtype)
                rows[key][pending.places] = output.values
        return rows

    def bookkeeping(self, start: int, batch: Batch) -> Rows:
        """What is stored of a batch that needs no forward pass. Call it before the next batch is read."""
        rows = {key: column[start : start + len(batch)] for key, column in self._columns.items()}
        rows |= batch.columns
        if "labels" in self.datasets and "labels" not in rows:
            if batch.labels is None:
                raise ValueError(f"Row {start} has no label, though the first rows have. Label all rows, or none.")
            rows["labels"] = self._kept.indices(batch.labels)
        if "input_digests" in self.datasets:
            rows["input_digests"] = _digests(batch)
        if "skipped" in self.datasets:
            rows["skipped"] = np.array([place in batch.skipped for place in range(len(batch))], np.uint8)
        return rows

    def unreadable(self, skipped_ids: np.ndarray) -> list[str]:
        """The ids of the inputs that these rows were skipped for."""
        return decoded(skipped_ids[:: self.source.rows_per_input]).tolist()

    def _open_stream(self) -> Iterator[Batch]:
        if self.source.n_rows is None:
            return self.source.batches(0, None, self.batch_size)
        starts = range(0, self.source.n_rows, self._pass_rows)  # One pass at a time, which needs no workers.
        stops = (min(start + self._pass_rows, starts.stop) for start in starts)
        return (b for a, z in zip(starts, stops, strict=True) for b in self.source.batches(a, z, self.batch_size))

    def _read_example(self) -> Inputs:
        """Two rows of the first batch that can be read."""
        for batch in self._stream:
            self._read_ahead.append(batch)
            if batch.inputs is not None and len(batch.inputs):
                return batch.inputs.take([0, len(batch.inputs) - 1]).suited_to(self._model, self.device)
        raise ValueError("The data is empty: it has no rows that can be read. Check the path or the arrays.")

    def _make_plan(self, example: Inputs, class_counts: ClassCounts) -> Plan:
        options = self.options
        if options.like is not None and options.blocks == "auto":
            return options.like.plan()
        return make_plan(self._model, example, options.blocks, options.max_features, options.output, class_counts)

    def _class_counts(self, model: LoadedModel) -> set[int]:
        first = [batch.labels for batch in self._read_ahead]
        is_enough = self.source.n_rows is None or first[-1] is None  # A stream may not give its rows again.
        labels = first if is_enough and self.source.labels is None else self._all_labels()
        return possible_class_counts(self.source, model, self.options, labels)

    def _check_texts(self, model: LoadedModel) -> None:
        self.prompt_lines: list[str] = []  # What a dry run shows of a prompt.
        if self.source.preprocessing is None:  # The data is tokens already.
            return
        if isinstance(model.tokenize, Tokenize) and self._pass_rows > 1:
            check_padding(self._model, self.plan, model.tokenize, self.device)
        first = self._read_ahead[-1].inputs
        if isinstance(model.tokenize, Prompter) and isinstance(self._model, Answering) and first is not None:
            warn_of_unlikely_answers(self._model, model.tokenize, first.suited_to(self._model, self.device))
            self.prompt_lines = describe_prompt(model.tokenize, self.source.preprocessing, first)

    def _all_labels(self) -> Iterator[np.ndarray | None]:
        """Labels that come only with the inputs cost a pass over the data, without the network."""
        if self.source.labels is not None:
            yield self.source.labels
        elif self.source.n_rows is not None:
            yield from (batch.labels for batch in self.source.batches(0, self.source.n_rows, self.batch_size))
        else:
            yield from (batch.labels for batch in chain(self._read_ahead, self._stream))
            self._restart_stream()

    def _restart_stream(self) -> None:
        self._stream = self._open_stream()
        self._read_ahead = list(islice(self._stream, 1))
        if not self._read_ahead:
            raise ValueError(
                "keep_classes='present' (--keep-classes) reads the data twice, and this stream gives its rows only "
                "once. List the classes to keep instead."
            )

    def _provenance(
        self, model: LoadedModel, fingerprints: Provenance, example: Inputs, text_reference: ReferenceOutput | None
    ) -> Provenance:
        """Record how the features are made, in the form that it has when it is read back from a cache."""
        options = self.options
        inputs = _describe(example)
        provenance = dataclasses.replace(
            fingerprints,
            model=model.spec,
            preprocessing=json.loads(json.dumps(self.source.preprocessing)),
            max_features=options.max_features,
            mc_dropout={"passes": options.mc_dropout, "seed": options.seed} if options.mc_dropout else None,
            inputs=inputs,
            augment=options.augment,
            transform_input=model.transform_input,
            weights_key=model.weights_key,
            images=record_images(self.source, model, options, example),
            text_reference=text_reference,
            noise_reference=noise_witness_of(self._model, inputs),
        )
        return self.plan.recorded_in(provenance)

    def _block_sizes(self, features: list[torch.Tensor]) -> dict[str, int]:
        sizes = {tap.name: block.shape[1] for tap, block in zip(self.plan.taps, features, strict=True)}
        for name, size in sizes.items():
            if size > MAX_BLOCK_WIDTH:
                raise ValueError(
                    f"The block {name!r} has {size:,} features, over the limit of {MAX_BLOCK_WIDTH:,}. "
                    "Set max_features (--max-features) to pool it."
                )
        return sizes

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides the rows. Caches record it, so a change here stops them from resuming."""
        provenance = dataclasses.replace(
            self.schema.provenance,
            model=None,
            text_reference=None,  # The logits of both references differ by rounding between machines.
            noise_reference=None,
            images=None,  # This spells out `preprocessing`, or what the inputs' digests cover.
            weights_key=None,  # The fingerprint covers this and the next.
            plain_fingerprint=None,
        )
        unnamed = dataclasses.replace(self.schema, provenance=provenance)
        columns = [xxhash.xxh3_64_hexdigest(column.tobytes()) for column in self._columns.values()]
        network = [schema_to_json(unnamed), self.datasets, self._structure, self._code_digest]
        data = [self.source.identity, self.source.n_rows, columns]
        return xxhash.xxh3_128_hexdigest(json.dumps([*network, *data, self._pass_rows, self.options.amp]).encode())

    def _known_columns(self) -> Rows:
        source = self.source
        columns = {} if source.labels is None else {"labels": self._kept.indices(source.labels)}
        for key, column in (("row_ids", source.row_ids), ("groups", source.groups)):
            if column is not None:
                numeric = column.dtype.kind in "biuf"
                columns[key] = column if numeric else np.char.encode(column.astype(str), "utf-8", "surrogateescape")
        return columns

    def _datasets(self, example: Batch) -> dict[str, Any]:
        dtype = np.dtype(self.options.dtype).str
        datasets = {block_key(name): [[size], dtype] for name, size in self.schema.block_sizes.items()}
        datasets["logits"] = [[self.schema.n_logits], "<f4"]
        datasets |= {key: [[], column.dtype.str] for key, column in (self._columns | example.columns).items()}
        if example.labels is not None:
            datasets["labels"] = [[], "<i8"]
        if not self.source.has_identity:
            datasets["input_digests"] = [[], "<u8"]
        if self.source.may_skip:
            datasets["skipped"] = [[], "|u1"]
        return datasets


def _check_output(output: Output, block: str | None, rows: np.ndarray, width: int, row_ids: np.ndarray | None) -> None:
    title = "the logits" if block is None else f"the block {block!r}"
    values = output.values
    if values.shape != (len(rows), width):
        raise ValueError(
            f"From row {rows[0]} on, {title} has the shape {values.shape}, not {(len(rows), width)}. Give "
            "all inputs one size, or set max_features (--max-features) so that blocks are pooled."
        )
    if not (output.high < np.inf and (block is None or output.low > -np.inf)):  # A logit may be -inf.
        is_fine = values < np.inf if block is None else np.isfinite(values)
        row = rows[np.flatnonzero(~is_fine.all(axis=1))[0]]
        name = f"row {row}" if row_ids is None else f"row {row} ({row_ids[row]})"
        raise ValueError(f"The network gave NaN or inf in {title} for {name}. Check that input, and the weights.")


def _structure(model: torch.nn.Module) -> list[str]:
    return [f"{name} {type(module).__name__} {module.extra_repr()}" for name, module in model.named_modules()]


def _describe(example: Inputs) -> list[InputRecord]:
    """The model's tensor arguments, so that export can make an example without the data."""
    named = [*((None, value) for value in example.args), *example.kwargs.items()]
    return [
        {"name": name, "shape": list(value.shape[1:]), "dtype": str(value.dtype).removeprefix("torch.")}
        for name, value in named
        if isinstance(value, torch.Tensor)
    ]


def _digests(batch: Batch) -> np.ndarray:
    digests = [xxhash.xxh3_64() for _ in range(len(batch))]
    for tensor in batch.inputs.tensors() if batch.inputs else ():
        values = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        by_row = tensor.dim() > 0 and len(tensor) == len(batch)
        for place, digest in enumerate(digests):
            digest.update((values.reshape(len(batch), -1)[place] if by_row else values).data)
    return np.array([digest.intdigest() for digest in digests], "<u8")
