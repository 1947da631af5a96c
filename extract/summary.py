"""What the user is told before, during and after an extraction."""

import math

import numpy as np

from extract.job import Job
from extract.label_sets import describe_label_sets, warn_of_label_sets
from extract.positions import warn_if_labels_misfit
from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.common.ranks import current_ranks
from skprobe.common.text_table import text_table
from skprobe.labels.unknown import NO_CLASS, warn_of_no_unknown_rows
from skprobe.messages import advice, counted, option, size_text, warn
from skprobe.reading import reading_lines
from skprobe.rows.traits import row_traits
from skprobe.storage.cache.writer import cache_bytes
from skprobe.terminal.progress import say


def tell(job: Job, *lines: str) -> None:
    """Print notes on standard error, if the job shows its progress. Under torchrun only the first rank prints."""
    if job.options.progress and current_ranks().rank == 0:
        for line in lines:
            say(line)


def tell_reading(job: Job) -> None:
    """Print the block that says what the job reads."""
    tell(job, *reading_lines(job.schema))


def describe_plan(job: Job) -> str:
    """Return what a dry run prints on standard output: any first prompt, the blocks, and the size of the cache."""
    lines = list(job.prompt_lines)
    lines += _table_of_blocks(job)
    if job.options.augment is not None:
        lines.append("Each image is followed by its mirror, which doubles the rows.")
    return "\n".join([*lines, _size_of_cache(job)])


def _size_of_cache(job: Job) -> str:
    """Return the sentence that gives the number of rows, and the size of their cache."""
    traits = row_traits(job.schema.task)
    row_size = size_text(cache_bytes(1, job.datasets))
    if job.source.n_rows is None:
        return f"The cache takes {row_size} a {traits.row}."
    n_rows = job.expected_rows(job.source.n_rows)
    rows = counted(n_rows, traits.row)
    if traits.input is not None:
        bound = "About" if job.source.max_positions is None else "At most"
        rows = f"{bound} {rows} from {counted(job.source.n_rows, traits.input)}, each"
    return f"{rows} of {row_size}: the cache takes {size_text(cache_bytes(n_rows, job.datasets))}."


def describe_outcome(X: Activations, y: np.ndarray | None) -> str:
    """Return the line that the command prints at its end."""
    if X.schema.task == "multilabel":
        return describe_label_sets(X, y)
    traits = row_traits(X.schema.task)
    sizes = counted(len(X), traits.row)
    if traits.input is not None:
        sizes += f" of {counted(len(np.unique(X.row_ids)), traits.input)}"
    sizes += f", {counted(len(X.block_names), 'block')}"
    if traits.predicts_class:
        sizes += f", {X.schema.n_classes} classes"
    if y is None:
        return f"{sizes}; no labels"
    if not traits.predicts_class:
        return f"{sizes}; {np.mean(y == 1):.1%} are right"
    is_known = y != NO_CLASS
    if not is_known.any():
        return f"{sizes}; all rows are of no class"
    accuracy = f"the network's accuracy is {_accuracy(X[is_known], y[is_known]):.4f}"
    if is_known.all():
        return f"{sizes}; {accuracy}"
    return f"{sizes}; without {counted(int(np.sum(~is_known)))} of no class, {accuracy}"


def warn_of_outcome(job: Job, X: Activations, y: np.ndarray | None, unreadable: list[str]) -> None:
    """Warn of anything in a finished extraction that suggests a mistake. `unreadable` lists the skipped inputs' ids."""
    if current_ranks().rank != 0:
        return
    if unreadable:
        paths = ", ".join(job.source.paths_of(unreadable))
        warn(f"Unreadable files were left out ({len(unreadable):,} in all): {paths}")
    if not X.block_names and job.options.blocks == "auto":
        warn(f"No hidden layers were found, so only the logits are kept. Name modules with {option('blocks')}.")
    if y is not None and X.schema.task == "multilabel":
        warn_of_label_sets(X, y)
        return
    if y is None or not row_traits(X.schema.task).predicts_class:
        return
    is_known = y != NO_CLASS
    if job.options.unknown is not None and is_known.all():
        warn_of_no_unknown_rows(job.options.unknown)
    if not is_known.any():
        return
    X = X[is_known]
    y = y[is_known]
    n_classes = job.kept_classes.n_classes
    if job.options.keep_classes is None:
        _warn_of_few_classes(y[:: job.source.rows_per_input], n_classes)
    is_near_chance = _warn_if_near_chance(_accuracy(X, y), len(y), n_classes, job.options.prompt is not None)
    if job.source.has_positions and not is_near_chance:
        warn_if_labels_misfit(X, y)


def _table_of_blocks(job: Job) -> list[str]:
    rows = [("block", "output", "features")]
    for tap, shape in zip(job.plan.taps, job.plan.shapes, strict=True):
        sides = [str(side) for side in shape]
        if sides and (tap.pooling.masked or job.schema.task == "tokens"):
            token_axis = 0 if tap.pooling.channels_last else 1
            if tap.pooling.frames is not None:
                token_axis = tap.pooling.frames.axis
            sides[token_axis] = "tokens"
        rows.append((tap.name, " x ".join(sides), f"{job.schema.block_sizes[tap.name]:,}"))
    rows.append(("(logits)", "", f"{job.schema.n_logits:,}"))
    return text_table(rows, align="<>>", least=[0, 0, 10])


def _accuracy(X: Activations, y: np.ndarray) -> float:
    """Return the network's accuracy. The logits are read in chunks, as a cache may be larger than memory."""
    n_right = 0
    for rows in row_chunks(len(X), X.schema.n_logits or 1):
        predicted = X.stored(None, rows).argmax(axis=1)
        n_right += int(np.count_nonzero(predicted == y[rows]))
    return n_right / len(X)


def _warn_if_near_chance(accuracy: float, n_rows: int, n_classes: int, is_prompted: bool) -> bool:
    """Warn, and return True, if the network beats guessing by no more than luck could or by very little."""
    chance = 1 / n_classes
    by_luck = min(2 * math.sqrt(chance * (1 - chance) / n_rows), 0.2)  # Two standard errors, capped for tiny data.
    too_little = min(0.03 + chance / 2, 0.1)
    if accuracy > chance + max(by_luck, too_little):
        return False
    suspects = f"the weights, the preprocessing, and that the labels match its classes ({option('classes')})"
    if is_prompted:
        prompt = advice(shell="the prompt with --dry-run", python="the prompt")
        suspects = f"{prompt}, and that each class has the right word ({option('answers')})"
    warn(
        f"THE NETWORK IS NEAR CHANCE: its accuracy is {accuracy:.3f}, and guessing gives {chance:.3f}. "
        f"Check {suspects}."
    )
    return True


def _warn_of_few_classes(y: np.ndarray, n_classes: int) -> None:
    """Suggest `keep_classes` if the data has at most a third of the classes, and more rows would add few others."""
    _, counts = np.unique(y, return_counts=True)
    # A small sample of all the classes also misses many, but then many of its rows are alone in their class.
    has_enough_rows = np.count_nonzero(counts == 1) <= len(y) / 10
    if has_enough_rows and 2 <= len(counts) <= n_classes / 3:
        warn(
            f"The data has only {len(counts):,} of the network's {n_classes:,} classes. If the others never occur "
            f"where the model will run, extract with {option('keep_classes', 'present')}."
        )
