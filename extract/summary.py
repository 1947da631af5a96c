"""What the user is told before and after a run."""

import math

import numpy as np

from extract.job import Job
from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.common.ranks import current_ranks
from skprobe.common.text_table import text_table
from skprobe.messages import counted, size_text, warn
from skprobe.storage.cache.reader import left_out
from skprobe.storage.cache.writer import cache_bytes


def describe_preprocessing(job: Job) -> str:
    is_ours = job.source.preprocessing is not None
    sources = f" Set by {', '.join(job.image_sources)}." if is_ours and job.image_sources else ""
    return f"Preprocessing: {job.schema.provenance.describe_preprocessing()}.{sources}"


def describe_plan(job: Job) -> str:
    rows = [("block", "output", "features")]
    for tap, shape in zip(job.plan.taps, job.plan.shapes, strict=True):
        sides = [str(side) for side in shape]
        if tap.pooling.masked and sides:
            sides[0 if tap.pooling.channels_last else 1] = "tokens"
        rows.append((tap.name, " x ".join(sides), f"{job.schema.block_sizes[tap.name]:,}"))
    rows.append(("(logits)", "", f"{job.schema.n_logits:,}"))
    prepared = [] if job.source.preprocessing is None else [describe_preprocessing(job)]
    lines = [*prepared, *job.class_lines, *job.prompt_lines, *text_table(rows, align="<>>", least=[0, 0, 10])]
    if job.options.augment is not None:
        lines.append("Each image is followed by its mirror, which doubles the rows.")
    n_rows = job.source.n_rows
    each = size_text(cache_bytes(1, job.datasets))
    if n_rows is None:
        return "\n".join([*lines, f"The cache takes {each} a row."])
    total = size_text(cache_bytes(n_rows, job.datasets))
    return "\n".join([*lines, f"{counted(n_rows)} of {each}: the cache takes {total}."])


def describe_outcome(X: Activations, y: np.ndarray | None) -> str:
    score = "no labels" if y is None else f"the network's accuracy is {accuracy(X, y):.4f}"
    return f"{counted(len(X))}, {counted(len(X.block_names), 'block')}, {X.schema.n_classes} classes; {score}"


def accuracy(X: Activations, y: np.ndarray) -> float:
    chunks = row_chunks(len(X), X.schema.n_logits or 1)
    return sum(int((X.stored(None, rows).argmax(axis=1) == y[rows]).sum()) for rows in chunks) / len(X)


def warn_of_outcome(job: Job, X: Activations, y: np.ndarray | None) -> None:
    if current_ranks().rank:
        return
    skipped = job.left_out or left_out(X)
    if skipped:
        warn(f"Unreadable files were left out ({len(skipped):,} in all): {', '.join(job.source.paths_of(skipped))}")
    if not X.block_names and job.options.blocks == "auto":
        warn("No hidden layers were found, so only the logits are kept. Name modules with blocks= (--blocks).")
    if y is not None and job.options.keep_classes is None:
        _warn_of_few_classes(y[:: job.source.rows_per_input], X.schema.n_classes or 0)
    if y is not None:
        score = accuracy(X, y)
        chance = 1 / (X.schema.n_classes or 1)
        luck = min(2 * math.sqrt(chance * (1 - chance) / len(y)), 0.2)
        if score <= chance + max(luck, min(0.03 + chance / 2, 0.1)):
            suspects = "the weights, the preprocessing, and that the labels match its classes (--classes)"
            if job.options.prompt is not None:
                suspects = "the prompt with --dry-run, and that each class has the right word (--answers)"
            warn(
                f"THE NETWORK IS NEAR CHANCE: its accuracy is {score:.3f}, and guessing gives {chance:.3f}. Check "
                f"{suspects}."
            )


def _warn_of_few_classes(y: np.ndarray, n_classes: int) -> None:
    counts = np.unique(y, return_counts=True)[1]
    # A small sample of all classes misses many too, but then many of its rows are alone in their class.
    is_settled = (counts == 1).sum() <= len(y) / 10
    if is_settled and 2 <= len(counts) <= n_classes / 3:
        warn(
            f"The data has only {len(counts):,} of the network's {n_classes:,} classes. If the others never occur "
            "where the model will run, extract with --keep-classes present (keep_classes='present')."
        )
