"""One extraction, planned: the tapped network, the data, and what the cache will hold."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash

from extract.kept import KeptClasses, columns_to_keep
from extract.labels import LabelMap, count_classes, named_classes
from extract.options import BATCH_SIZE, Options
from extract.prompting import describe_prompt, warn_of_unlikely_answers
from extract.sources import open_source
from extract.sources.base import Batch
from skprobe.activations import Schema
from skprobe.common.arrays import decoded, row_chunks
from skprobe.common.devices import resolve_device
from skprobe.network.answering import Answering
from skprobe.network.copies import fingerprint, working_copy
from skprobe.network.dropout import tapped_network
from skprobe.network.inputs import Inputs
from skprobe.network.kept import with_kept_columns
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import Prompter
from skprobe.network.loading.texts import Tokenize
from skprobe.network.logits import ClassCounts
from skprobe.network.padding import check_padding
from skprobe.network.plan import Plan, check_output, make_plan
from skprobe.network.witness import witness_of
from skprobe.storage.cache.layout import block_key, schema_to_json

# Flattened, the first block of VGG-16 at 512 px has 2**24 features.
MAX_BLOCK_WIDTH = 2**25

Rows = dict[str, np.ndarray]  # Some rows of each dataset of a cache.


@dataclass
class Pending:
    """A batch whose results may still be on their way from the device."""

    start: int
    batch: Batch
    outputs: list[torch.Tensor]
    arrived: torch.cuda.Event | None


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
        self._is_bfloat16 = any(weight.dtype == torch.bfloat16 for weight in self._model.parameters())
        self.source = open_source(data, model, options)
        pass_size = options.batch_size or self.source.batch_size or BATCH_SIZE
        self._pass_rows = pass_size * self.source.rows_per_input
        self.batch_size = self._pass_rows * self.source.passes_per_batch
        self.left_out: list[str] = []  # The ids of skipped rows, in a run that keeps no file to record them in.
        self._most_rows = sys.maxsize if options.augment is None else pass_size
        # A stream may give its rows only once, so the batches that planning reads are kept for the run.
        self._stream = self._open_stream()
        self._read_ahead: list[Batch] = []

        model_fingerprint = fingerprint(self._model)
        if options.like is not None:
            options.like.check_model(model_fingerprint)
        structure = _structure(self._model)  # Before a forward pass can change it.
        witness = witness_of(model)
        self._model.to(self.device)
        example = self._read_example()
        self.plan = plan or self._make_plan(example, class_counts or partial(self._class_counts, model))
        if options.output is not None:
            check_output(self._model, example, self.plan, options.output)
        self._check_texts(model)
        origin = self._origin(model.spec, model_fingerprint, example)
        if witness is not None:
            origin["witness"] = witness
        self._network = tapped_network(self._model, origin)

        *features, logits = self._forward(example)
        block_sizes = self._block_sizes(features)
        labels = LabelMap(self.source, model, named_classes(model, options), logits.shape[1])
        self._kept = KeptClasses(columns_to_keep(options.keep_classes, self._all_labels(), labels), labels)
        origin |= self._kept.record()
        self._network = with_kept_columns(self._network, origin)
        self.schema = Schema(block_sizes, self._kept.n_classes, self._kept.class_names, origin)
        if options.like is not None:
            options.like.check(self.schema)
        self._columns = self._known_columns()
        self.datasets = self._datasets(self._read_ahead[-1])
        self.identity = self._identity(structure, model.source_digest)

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
        if batch.inputs is None:
            return Pending(start, batch, [], None)
        passes = []
        for inputs in batch.passes:
            passes.append(self._forward_in_pieces(self._staged(inputs)))
            advance(len(inputs))
        outputs = _joined(passes)
        if self.device.type != "cuda":
            return Pending(start, batch, [output.cpu() for output in outputs], None)
        outputs = [output.to("cpu", non_blocking=True) for output in outputs]  # Lands in pinned memory.
        return Pending(start, batch, outputs, torch.cuda.current_stream(self.device).record_event())

    def collect(self, pending: Pending) -> Rows:
        """The rows to store for a launched batch. Skipped ones are zeros, until the end removes them."""
        return self.bookkeeping(pending.start, pending.batch) | self.results(pending, self.source.row_ids)

    def results(self, pending: Pending, row_ids: np.ndarray | None) -> Rows:
        """The features and logits of a launched batch, in its rows' order. `row_ids` are for messages."""
        if pending.arrived is not None:
            pending.arrived.synchronize()
        batch = pending.batch
        read = batch.places
        rows = {}
        for index, block in enumerate([*self.schema.block_sizes, None]):
            key = block_key(block)
            (width,), dtype = self.datasets[key]
            values = pending.outputs[index].numpy() if len(read) else np.zeros((0, width), np.float32)
            values = _storable(values, block, pending.start + read, width, np.dtype(dtype), row_ids)
            if batch.skipped or batch.order is not None:
                rows[key] = np.zeros((len(batch), width), values.dtype)
                rows[key][read] = values
            else:
                rows[key] = values
        return rows

    def bookkeeping(self, start: int, batch: Batch) -> Rows:
        """What is stored of a batch that needs no forward pass."""
        rows = {key: column[start : start + len(batch)] for key, column in self._columns.items()}
        rows |= batch.columns
        if "labels" in self.datasets and "labels" not in rows:
            if batch.labels is None:
                raise ValueError(f"Row {start} has no label, though the first rows have. Label all rows, or none.")
            rows["labels"] = self._kept.places(batch.labels)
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
        return count_classes(self.source, model, self.options, labels)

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

    def _origin(self, spec: str | None, model_fingerprint: str, example: Inputs) -> dict[str, Any]:
        """How the features are made, as it reads back from a cache."""
        options = self.options
        origin = {
            "model": spec,
            "fingerprint": model_fingerprint,
            "preprocessing": self.source.preprocessing,
            "max_features": options.max_features,
            "mc_dropout": options.mc_dropout and {"passes": options.mc_dropout, "seed": options.seed},
            "inputs": _describe(example),
            **self.plan.to_json(),
        }
        if options.augment is not None:
            origin["augment"] = options.augment
        return json.loads(json.dumps(origin))

    def _block_sizes(self, features: list[torch.Tensor]) -> dict[str, int]:
        sizes = {tap.name: block.shape[1] for tap, block in zip(self.plan.taps, features, strict=True)}
        for name, size in sizes.items():
            if size > MAX_BLOCK_WIDTH:
                raise ValueError(
                    f"The block {name!r} has {size:,} features, over the limit of {MAX_BLOCK_WIDTH:,}. "
                    "Set max_features (--max-features) to pool it."
                )
        return sizes

    def _identity(self, structure: list[str], code_digest: str | None) -> str:
        """A digest of all that decides the rows. Caches record it, so a change here stops them from resuming."""
        origin = {**self.schema.origin, "model": None}
        origin.pop("witness", None)  # Its logits differ by rounding between machines.
        unnamed = dataclasses.replace(self.schema, origin=origin)
        columns = [xxhash.xxh3_64_hexdigest(column.tobytes()) for column in self._columns.values()]
        network = [schema_to_json(unnamed), self.datasets, structure, code_digest]
        data = [self.source.identity, self.source.n_rows, columns]
        return xxhash.xxh3_128_hexdigest(json.dumps([*network, *data, self._pass_rows, self.options.amp]).encode())

    def _staged(self, inputs: Inputs) -> Inputs:
        if self.device.type == "cuda":
            return inputs.map(lambda t: t.pin_memory() if t.device.type == "cpu" else t)
        return inputs.map(torch.clone)  # A model may write to its input, which may be the user's own array.

    def _forward_in_pieces(self, inputs: Inputs) -> list[torch.Tensor]:
        """Halve the rows in a pass for as long as the device runs out of memory, and keep to that size."""
        while True:
            size = min(self._most_rows, len(inputs))
            try:
                pieces = [inputs] if size == len(inputs) else map(inputs.take, row_chunks(len(inputs), 1, size))
                return _joined([self._forward(piece.suited_to(self._model, self.device)) for piece in pieces])
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            self._most_rows = size // 2
            torch.cuda.empty_cache()

    def _forward(self, inputs: Inputs) -> list[torch.Tensor]:
        # float16 keeps three more bits than bfloat16, and the logits need them. A CPU is only quick in bfloat16.
        precision = torch.float16 if self.device.type == "cuda" and not self._is_bfloat16 else torch.bfloat16
        with torch.no_grad(), torch.autocast(self.device.type, precision) if self.options.amp else nullcontext():
            features, logits = self._network(*inputs.args, **inputs.kwargs)
        return [*features, logits]

    def _known_columns(self) -> Rows:
        source = self.source
        columns = {} if source.labels is None else {"labels": self._kept.places(source.labels)}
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
        if self.source.identity is None:
            datasets["input_digests"] = [[], "<u8"]
        if self.source.may_skip:
            datasets["skipped"] = [[], "|u1"]
        return datasets


def _storable(
    values: np.ndarray, block: str | None, rows: np.ndarray, width: int, dtype: np.dtype, row_ids: np.ndarray | None
) -> np.ndarray:
    title = "the logits" if block is None else f"the block {block!r}"
    if values.shape != (len(rows), width):
        raise ValueError(
            f"From row {rows[0]} on, {title} has the shape {values.shape}, not {(len(rows), width)}. Give "
            "all inputs one size, or set max_features (--max-features) so that blocks are pooled."
        )
    high = values.max(initial=0)
    low = values.min(initial=0)
    largest = max(high, -low)
    if not np.isfinite(high) or (block is not None and not np.isfinite(low)):  # A logit may be -inf.
        row = rows[np.flatnonzero(~np.isfinite(values).all(axis=1))[0]]
        name = f"row {row}" if row_ids is None else f"row {row} ({row_ids[row]})"
        raise ValueError(f"The network gave NaN or inf in {title} for {name}. Check that input, and the weights.")
    # What float16 would turn to inf, or flush towards zero, stays float32, and its dataset widens.
    fits = largest == 0 or 1e-3 <= largest <= np.finfo(np.float16).max
    return values.astype(dtype, copy=False) if fits else values


def _joined(passes: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Each output, over the rows of several passes."""
    if len({tuple(output.shape[1:] for output in outputs) for outputs in passes}) > 1:
        raise ValueError(
            "The blocks' widths change from one batch to the next. Give all inputs one size, or set max_features "
            "(--max-features) so that blocks are pooled."
        )
    return passes[0] if len(passes) == 1 else [torch.cat(parts) for parts in zip(*passes, strict=True)]


def _structure(model: torch.nn.Module) -> list[str]:
    return [f"{name} {type(module).__name__} {module.extra_repr()}" for name, module in model.named_modules()]


def _describe(example: Inputs) -> list[dict[str, Any]]:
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
