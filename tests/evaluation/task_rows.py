"""Made-up rows of responses, words and pixels, in the form that extraction gives them."""

import numpy as np
from scipy.special import expit

from skprobe import Activations
from skprobe.activations import ArrayStore
from skprobe.provenance import Provenance
from skprobe.schema import Schema

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def of_task(task, blocks, logits, class_names, **columns):
    sizes = {name: values.shape[1] for name, values in blocks.items()}
    schema = Schema(sizes, logits.shape[1], class_names, Provenance(task=task))
    return Activations.from_store(ArrayStore(schema, len(logits), {**blocks, None: logits}, columns))


def responses(n_rows, seed=0, shift=0.0, signal=1.0, widths=(16, 16)):
    """Responses whose own probability is nearly always below one half. `shift` moves the share that is right."""
    random = np.random.default_rng(seed)
    seen, hidden = random.normal(size=(2, n_rows))
    y = (random.random(n_rows) < expit(1.3 * seen + 1.5 * hidden + shift)).astype(int)
    log_p = -np.exp(1.3 - 0.5 * seen)
    logits = np.column_stack([np.zeros(n_rows), log_p - np.log(-np.expm1(log_p))])
    blocks = {}
    for depth, width in enumerate(widths):
        direction = np.random.default_rng(depth).normal(size=width) * 1.5 / np.sqrt(width)
        blocks[f"layer{depth}"] = signal * np.outer(hidden, direction) + random.normal(size=(n_rows, width))
    return of_task("responses", blocks, logits, ["wrong", "right"], groups=np.arange(n_rows)), y


def positions(task, n_inputs, seed=0, length=12, class_names=TAGS):
    """Words or pixels. An input's rows share a fault, and one row of each input is the same in all of them."""
    random = np.random.default_rng(seed)
    n_classes = len(class_names)
    inputs = np.repeat(np.arange(n_inputs), length)
    index = np.tile(np.arange(length, dtype=np.int32), n_inputs)
    y = random.integers(n_classes, size=len(inputs))
    faults = random.normal(size=(n_inputs, n_classes))[inputs]
    logits = 2 * (2.5 * np.eye(n_classes)[y] + faults + random.normal(size=faults.shape))
    block = 0.4 * np.random.default_rng(9).normal(size=(n_classes, 32))[y] + random.normal(size=(len(y), 32))
    is_common = index == 0
    y[is_common] = 0
    logits[is_common] = 5 * np.eye(n_classes)[0]
    block[is_common] = np.random.default_rng(8).normal(size=32)
    places = index[:, None] if task == "tokens" else np.column_stack(np.divmod(index, 4))
    ids = np.array([f"input{seed}-{number}" for number in inputs])
    return of_task(task, {"block": block}, logits, list(class_names), row_ids=ids, groups=ids, positions=places), y
