"""Check that a row's result is its own: that it does not depend on chance, on its batch, or on padding.

A few of the user's rows are run together, and then again: as they were, in other company, alone, and with more and
less padding. If a block changes and the logits do not, its pooling is mended or it is left out. If the logits change,
the fault is in the model, and the user is warned. docs/checks.md describes this for users.
"""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import torch
from torch import Tensor, nn

from extract.options import SPECS, Options
from extract.sources.base import Source
from extract.sources.workers import IndexedSource
from skprobe.common.modules import modules_of
from skprobe.common.ranks import current_ranks
from skprobe.messages import advice, listing, option, warn
from skprobe.network.dropout import WithoutDropout
from skprobe.network.inputs import Inputs
from skprobe.network.lengths import PaddedBatch, declared_padding, padding_by_value, parameter_names
from skprobe.network.padding import rounding_of
from skprobe.network.plan import Plan
from skprobe.network.strides import without_padding
from skprobe.network.tap import TappedNetwork
from skprobe.tasks import POSITION_TASKS, Task

_N_ROWS = 4
_N_ROWS_ALONE = 2
_PIXELS_PER_SIDE = 16
# A change counts if it is more than rounding, and more than this share of the distance between different rows.
_SHARE_OF_SPREAD = 0.02
# A block is at fault only if it changes this many times as much as the logits. Otherwise it just shows a small change
# in the model itself, such as that of a convolution whose last window reaches into the padding.
_TIMES_THE_LOGITS = 10
_LEAST_LOGIT_CHANGE = 0.01  # Logits that moved by less than this share of their tolerance did not move at all.


class Cause(Enum):
    """What a result may depend on apart from its row, in the words of a message."""

    CHANCE = "change from run to run"
    BATCH = "depend on the other rows of the batch"
    PADDING = "depend on padding"


@dataclass(frozen=True)
class _Change:
    """How far the results of some rows moved, in units of the largest change that is tolerated."""

    blocks: dict[str, float]
    logits: float
    logit_units: float  # The largest change in one logit, as it is.
    last_masked: str | None  # The last block, if its padding is left out when it is pooled.

    @property
    def is_in_logits(self) -> bool:
        """Whether the model's own result changed.

        Half precision can hide that in the logits. It then shows in the last block, if pooling cannot be the cause.
        """
        return self.logits > 1 or (self.last_masked in self._changed_blocks() and self.logits > _LEAST_LOGIT_CHANGE)

    @property
    def is_fault(self) -> bool:
        """Whether the logits or any block changed."""
        return self.is_in_logits or bool(self.faulty_blocks)

    @property
    def faulty_blocks(self) -> list[str]:
        """The blocks that changed although the logits did not."""
        return [] if self.is_in_logits else self._changed_blocks()

    def _changed_blocks(self) -> list[str]:
        return [name for name, size in self.blocks.items() if size > max(1, _TIMES_THE_LOGITS * self.logits)]


_Changes = dict[Cause, _Change]


class RowCheck:
    """The check of one extraction. `start` runs before the rows are extracted, and `finish` after them.

    The check never raises an error: a trial that the model cannot run is skipped.
    """

    def __init__(self, model: nn.Module, device: torch.device, options: Options, task: Task = "classes") -> None:
        self._model = model
        self._task = task
        self._device = device
        self._options = options
        self._parameters = parameter_names(model)
        self._sample = Inputs()  # A few rows as one batch.
        self._alone: list[Inputs] = []  # Some of them as the source gives them alone, if that is different.
        self._padded: PaddedBatch | None = None  # The sample, if its padding is known.
        self._is_declared = False  # Whether a mask or lengths show the padding.
        self._once_padded: _Change | None = None  # A fault that matters only if a later pass is padded.
        self._last_trials: _Trials | None = None
        self._is_watching = False
        self._checked_width = 0
        self._widest: PaddedBatch | None = None  # The widest padded pass that is still to be checked.

    def start(self, plan: Plan, source: Source, first_pass: Inputs, rows_per_pass: int, may_change: bool) -> Plan:
        """Check a few rows of the source, and return the plan to follow. It is `plan` itself unless `may_change`."""
        changes: _Changes = {}
        with _random_state_kept(self._device), suppress(Exception):
            self._read_sample(source, first_pass, min(_N_ROWS, rows_per_pass))
            changes = self._changes(plan)
            if self._is_padding_real_input(changes):
                self._padded = None
                del changes[Cause.PADDING]
            if may_change and self._task not in POSITION_TASKS:  # Those tasks have no pooling to mend.
                plan, changes = self._mended(plan, changes, is_tokenized=source.preprocessing is not None)
        if not self._is_sample_padded():
            on_padding = changes.pop(Cause.PADDING, None)
            if on_padding is not None and on_padding.is_fault:
                self._once_padded = on_padding

        may_leave_out = may_change and self._options.blocks == "auto"
        faulty = [name for change in changes.values() for name in change.faulty_blocks]
        # Devices round differently, so the first rank decides for all.
        left_out = current_ranks().gather(faulty if may_leave_out else [])[0]
        if current_ranks().rank == 0:
            _warn_of(changes, self._task, are_left_out=may_leave_out)
        # A fault that remains would be found again in the widest pass, and blamed on its padding.
        fault_remains = any(change.is_in_logits for change in changes.values()) or (faulty and not may_leave_out)
        self._is_watching = bool(changes) and not fault_remains
        return plan.without(left_out)

    def watch(self, passes: Sequence[Inputs]) -> None:
        """Keep a copy of the most padded row of the widest pass so far, because long rows may come late in the data."""
        if not self._is_watching:
            return
        with suppress(Exception):
            for inputs in passes:
                padding = self._padded.padding if self._padded else None
                if self._task not in POSITION_TASKS:  # There, passes differ in width so that none needs padding.
                    padding = padding or padding_by_value(inputs, self._parameters, self._sample)
                if padding is None:
                    continue
                batch = PaddedBatch(inputs, self._parameters, padding)
                widest_so_far = self._widest.width if self._widest else self._checked_width
                if batch.has_padding and batch.width > widest_so_far:
                    self._widest = PaddedBatch(inputs.take([batch.shortest]), self._parameters, padding)

    def finish(self, network: nn.Module, is_serving: bool) -> None:
        """Compare the row that `watch` kept with the same row unpadded. `network` is the job's tapped network.

        While `is_serving`, as an Extractor is, the network runs again only if it says that it treats wide batches
        otherwise.
        """
        if not self._is_watching:
            return
        row, self._widest = self._widest, None
        change = self._once_padded
        if change is None and is_serving and not _rescales_positions(self._model):
            self._is_watching = False
            return
        if row is None:
            return
        self._checked_width = row.width
        if change is None and self._last_trials is not None:
            with _random_state_kept(self._device), suppress(Exception):
                tapped = next(module for module in modules_of(network) if isinstance(module, TappedNetwork))
                unpadded = row.resized(0, row.lengths[0], row.lengths[0])
                change = self._last_trials.using(tapped).between(unpadded, row.inputs)
        if change is not None and change.is_fault:
            self._is_watching = False
            _warn_of({Cause.PADDING: change}, self._task, are_left_out=False)

    def _read_sample(self, source: Source, first_pass: Inputs, n_rows: int) -> None:
        """Take rows from all over the source, or else from its first pass, and find out how they are padded."""
        self._sample = first_pass.take(_evenly_spaced(len(first_pass), n_rows))
        if isinstance(source, IndexedSource):
            with suppress(Exception):  # A row that cannot be read is reported when its turn comes.
                self._sample, self._alone = _together_and_alone(source, _evenly_spaced(source.n_rows, n_rows))
        padding = declared_padding(self._sample, self._parameters)
        self._is_declared = padding is not None
        if padding is None and self._alone:
            padding = padding_by_value(self._sample, self._parameters, self._alone[0])
        if padding is not None:
            self._padded = PaddedBatch(self._sample, self._parameters, padding)
            self._checked_width = self._padded.width if self._padded.has_padding else 0

    def _changes(self, plan: Plan) -> _Changes:
        """Run the trials, and return the largest change for each cause. A plan that cannot run has none."""
        network = plan.network(self._model, self._task)
        changes: _Changes = {}
        try:
            with suppress(Exception):
                self._last_trials = _Trials(network, self._sample, self._device, bool(self._options.mc_dropout))
                for cause, change in self._run_trials(self._last_trials):
                    if change is None:
                        continue
                    changes[cause] = _larger(changes.get(cause, change), change)
                    if change.is_in_logits:  # Every later trial would show this cause too.
                        break
        finally:
            network.release()
        return changes

    def _run_trials(self, trials: "_Trials") -> Iterator[tuple[Cause, _Change | None]]:
        rows = list(range(len(self._sample)))
        # The rows keep their order, because a model that packs sequences may need them sorted by length.
        other_batches = [rows[:1], rows[1::2] if len(rows) > 2 else rows[-1:] * 2]
        in_other_batches = [trials.of_rows(batch_rows) for batch_rows in other_batches if len(rows) > 1]
        # Those were second runs too. The very same batch is repeated only to tell chance from the batch as the cause.
        if not in_other_batches or any(change is None or change.is_fault for change in in_other_batches):
            yield Cause.CHANCE, trials.of_rows(rows)
        for change in in_other_batches:
            yield Cause.BATCH, change
        for inputs in self._alone:
            yield (
                (Cause.BATCH if _shapes(inputs) == _shapes(self._sample) else Cause.PADDING),
                trials.of_any_row(inputs),
            )
        batch = self._padded
        if batch is None or not self._is_declared:
            return
        if batch.has_padding and not self._alone:
            length = batch.lengths[batch.shortest]
            yield Cause.PADDING, trials.of_rows([batch.shortest], batch.resized(batch.shortest, length, length))
        # A row is shortened to make room for more padding, because the model may take no wider batch.
        half = (batch.lengths[batch.longest] + 1) // 2
        unpadded = batch.resized(batch.longest, half, half)
        yield Cause.PADDING, trials.between(unpadded, batch.resized(batch.longest, half, batch.width))

    def _mended(self, plan: Plan, changes: _Changes, is_tokenized: bool) -> tuple[Plan, _Changes]:
        """Return a plan that leaves the padding out of every block where it can, and the changes that remain.

        A mask or lengths that the user gave are always obeyed. The padding of tokens is left out only where that makes
        a block independent of it, and the logits are so already.
        """
        if self._padded is None:
            return plan, changes
        is_users_own = self._is_declared and not is_tokenized
        is_tokens = not next(self._sample.tensors()).is_floating_point()
        has_own_logits = not any(change.is_in_logits for change in changes.values())
        if not (is_users_own or (is_tokens and has_own_logits)):
            return plan, changes
        mended = without_padding(self._model, plan, self._padded, self._options.max_features, self._device)
        if mended == plan:
            return plan, changes
        remaining = self._changes(mended)
        faulty = {name for change in remaining.values() for name in change.faulty_blocks}
        is_cured = not any(tap.pooling.frames and tap.name in faulty for tap in mended.taps)
        if remaining and (is_users_own or is_cured):
            return mended, remaining
        return plan, changes

    def _is_padding_real_input(self, changes: _Changes) -> bool:
        """Tell whether the supposed padding varies and the model reads it, as when `trip_length` is just a feature."""
        if self._padded is None or self._alone or Cause.PADDING not in changes:
            return False
        return changes[Cause.PADDING].is_in_logits and self._padded.has_varying_padding()

    def _is_sample_padded(self) -> bool:
        """Tell whether the sample shows that the user's own rows are padded."""
        if self._padded is not None and self._padded.has_padding:
            return True
        return any(_shapes(inputs) != _shapes(self._sample) for inputs in self._alone)


class _Trials:
    """Runs a sample once, and compares other runs with that. A trial returns None if the model cannot run it.

    It does not use mixed precision, whose rounding would hide small faults.
    """

    def __init__(self, network: TappedNetwork, sample: Inputs, device: torch.device, has_mc_dropout: bool) -> None:
        self._network = network
        self._sample = sample
        self._device = device
        self._has_mc_dropout = has_mc_dropout
        self._expected = self._run(sample)
        rounding = rounding_of(network)
        *features, logits = self._expected
        blocks = zip(network.taps, features, strict=True)
        self._tolerances = {tap.name: _tolerance(block, rounding) for tap, block in blocks}
        # Logits near zero are sums of larger terms, so their rounding does not shrink with them.
        self._logit_tolerance = max(_tolerance(logits, rounding), 10 * rounding**2)

    def using(self, network: TappedNetwork) -> "_Trials":
        """Return trials with the same tolerances for `between`, on a network that may read fewer blocks."""
        trials = copy.copy(self)
        trials._network = network
        return trials

    def of_rows(self, rows: list[int], inputs: Inputs | None = None) -> _Change | None:
        """Run these rows of the sample as a batch, or run `inputs` that stand for them."""
        with suppress(Exception):
            found = self._run(self._sample.take(rows) if inputs is None else inputs)
            return self._change([output[rows] for output in self._expected], found)
        return None

    def of_any_row(self, inputs: Inputs) -> _Change | None:
        """Run one row, and compare it with the nearest row of the sample, because a collate function may sort them."""
        with suppress(Exception):
            found = self._run(inputs)
            rows = range(len(self._sample))
            changes = [self._change([output[[row]] for output in self._expected], found) for row in rows]
            return min(changes, key=lambda change: (max(change.logits, 1), sum(change.blocks.values())))
        return None

    def between(self, first: Inputs, second: Inputs) -> _Change | None:
        """Run two forms of the same row."""
        with suppress(Exception):
            return self._change(self._run(first), self._run(second))
        return None

    def _run(self, inputs: Inputs) -> list[Tensor]:
        """Return the features of each block and then the logits, on the CPU. A value that is not finite becomes 0."""
        own = inputs.map(torch.clone).suited_to(self._network, self._device)  # A model may write to its inputs.
        # MC dropout replaces the model's own dropout by one that gives each row the same result every time.
        with torch.no_grad(), WithoutDropout() if self._has_mc_dropout else nullcontext():
            features, logits = self._network(*own.args, **own.kwargs)
        return [_thinned(output).cpu().double().nan_to_num(0, 0, 0) for output in (*features, logits)]

    def _change(self, expected: list[Tensor], found: list[Tensor]) -> _Change:
        """Return how far the results moved. Tokens are compared one by one, and the padding may be on either side."""
        if expected[-1].dim() != 3:
            return self._change_of_aligned(expected, found)
        length = min(expected[-1].shape[2], found[-1].shape[2])
        changes = []
        for tokens in (slice(length), slice(-length, None)):
            before, after = ([output[:, :, tokens] for output in outputs] for outputs in (expected, found))
            changes.append(self._change_of_aligned(before, after))
        return min(changes, key=lambda change: change.logits)

    def _change_of_aligned(self, expected: list[Tensor], found: list[Tensor]) -> _Change:
        taps = self._network.taps
        tolerances = [*(self._tolerances[tap.name] for tap in taps), self._logit_tolerance]
        sizes = []
        for before, after, tolerance in zip(expected, found, tolerances, strict=True):
            # A flattened block has another width at another length. Extraction itself refuses that, with advice.
            is_comparable = before.shape == after.shape and tolerance > 0
            sizes.append(float((after - before).norm(dim=1).max()) / tolerance if is_comparable else 0.0)
        blocks = {tap.name: size for tap, size in zip(taps, sizes, strict=False)}
        last_masked = taps[-1].name if taps and taps[-1].pooling.masked else None
        return _Change(blocks, sizes[-1], float((found[-1] - expected[-1]).abs().max()), last_masked)


def _thinned(output: Tensor) -> Tensor:
    """Return an output as it is or, if it has a value for every pixel, only a coarse grid of those."""
    if output.dim() != 4:
        return output
    row_step, column_step = (max(1, side // _PIXELS_PER_SIDE) for side in output.shape[2:])
    return output[:, :, ::row_step, ::column_step]


def _tolerance(output: Tensor, rounding: float) -> float:
    """Return how far a row of this output may move before that counts as a change."""
    size = output.norm(dim=1).max()
    spread = (output - output.mean(dim=0)).norm(dim=1).mean()
    return float(max(rounding * size, _SHARE_OF_SPREAD * spread))


def _larger(first: _Change, second: _Change) -> _Change:
    """Return the larger change of each block, and of the logits."""
    blocks = {name: max(size, second.blocks[name]) for name, size in first.blocks.items()}
    return replace(max(first, second, key=lambda change: change.logits), blocks=blocks)


def _together_and_alone(source: IndexedSource, rows: list[int]) -> tuple[Inputs, list[Inputs]]:
    """Read rows as one pass. Also return the smallest of those that are given otherwise when they are read alone."""
    batch = next(source.batches_of(rows, len(rows)))
    if batch.inputs is None:
        raise ValueError("None of these rows can be read.")
    together = batch.inputs.map(torch.clone)  # The source may use its memory again.
    if batch.positions is not None and (batch.later or len(together) != len(rows)):
        return together, []  # The sequences of this pass are not the inputs one by one, as when a text has windows.
    in_batch = [together.take([index]) for index in range(len(together))]
    different = []
    for index in batch.indices[: len(together)]:
        alone = _read_alone(source, rows[index])
        is_different = not any(alone.has_same_tensors(row) for row in in_batch)
        # A row that is different on every reading comes from a random transform, which is no fault of the model.
        if is_different and alone.has_same_tensors(_read_alone(source, rows[index])):
            different.append(alone)
    if different and not together.has_same_tensors(next(source.batches_of(rows, len(rows))).passes[0]):
        return together, []
    different.sort(key=lambda inputs: next(inputs.tensors()).numel())
    return together, different[:_N_ROWS_ALONE]


def _read_alone(source: IndexedSource, row: int) -> Inputs:
    return next(source.batches_of([row], 1)).passes[0].map(torch.clone)


def _shapes(inputs: Inputs) -> list[torch.Size]:
    """Return the shape of one row of each tensor."""
    return [tensor.shape[1:] for tensor in inputs.tensors()]


def _evenly_spaced(n_rows: int, n_chosen: int) -> list[int]:
    """Return at most `n_chosen` different rows, from the first to the last."""
    return np.linspace(0, n_rows - 1, min(n_rows, n_chosen)).round().astype(int).tolist()


def _rescales_positions(model: nn.Module) -> bool:
    """Tell whether the model scales its rotary positions by the width of the batch, as LongRoPE does."""
    kinds = (str(getattr(module, "rope_type", "")) for module in modules_of(model))
    return any("longrope" in kind or "dynamic" in kind for kind in kinds)


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Undo whatever a model or a Dataset draws from the global random generators, so that seeded runs do not change."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    is_cuda = device.type == "cuda"
    try:
        with torch.random.fork_rng(devices=[device] if is_cuda else [], device_type="cuda" if is_cuda else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _warn_of(changes: _Changes, task: Task, are_left_out: bool) -> None:
    """Warn once of each block that changed, under the first cause that changed it, and of logits that changed."""
    named: set[str] = set()
    for cause, change in changes.items():
        if change.is_in_logits:
            warn(_logits_message(cause, change.logit_units, task))
        blocks = [name for name in change.faulty_blocks if name not in named]
        named.update(blocks)
        if not blocks:
            continue
        fault = f"The features of {listing(blocks)} {cause.value}, although the logits do not"
        hint = ""
        if cause is Cause.PADDING:
            hint = " Pooling leaves padding out only if the model has an argument such as `mask` or `lengths`."
        if are_left_out:
            warn(f"{fault}, so they are left out. You can choose other blocks with {option('blocks')}.{hint}")
        else:
            warn(
                f"{fault}, so a calibrator that uses them may not hold in serving. Extract again with other "
                f"{option('blocks')}, or without {option('like')} if you gave it, and fit again.{hint}"
            )


def _logits_message(cause: Cause, size: float, task: Task) -> str:
    """Return the warning for logits that changed by up to `size`: the cause, what it means for serving, and the fix."""
    if cause is Cause.CHANCE:
        return (
            f"The model is random: the same rows gave logits up to {size:.2g} apart on a second run, in eval mode. "
            "So a served input may get another answer each time. The usual cause is F.dropout without "
            "training=self.training, or sampling, or state that is kept between calls. Switch that off in eval mode, "
            f"or average over the dropout with {option('mc_dropout')}."
        )
    if cause is Cause.BATCH:
        return (
            f"A row's result depends on its batch: its logits moved by up to {size:.2g} among other rows. So a "
            "calibration or an error bound will not hold for batches of another size or mix. The usual cause is batch "
            "normalisation without running statistics, or a mean or a maximum over the batch, in the model or in "
            "the collate function. Use statistics that are fixed, such as those of the training set."
        )
    one_at_a_time = advice(shell="--batch-size 1 --max-features 1", python="batch_size=1, max_features=1")
    if task not in SPECS["max_features"].tasks:
        one_at_a_time = option("batch_size", 1)
    return (
        f"A row's result depends on its padding: its logits moved by up to {size:.2g} when only the padding changed. "
        "So a calibration or an error bound will not hold for inputs that are padded otherwise, such as those that are "
        "served one at a time. Make the model ignore the padding with a mask, or pad every input to one fixed length "
        f"both here and in serving, or extract each row unpadded ({one_at_a_time}) and serve them so."
    )
