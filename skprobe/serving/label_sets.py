"""What serving does differently for the task "multilabel", whose calibrated logits each take a sigmoid."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import log_expit, log_softmax
from torch import Tensor

from skprobe.tasks import Task

SIGMOID_ADVICE = (
    "The output 'logits' holds each label's own log-odds. Apply a sigmoid to get the probabilities, and not a softmax."
)


def log_probabilities(logits: np.ndarray, task: Task) -> np.ndarray:
    """Return the log-probabilities that served logits stand for. The classes or labels are on the last axis."""
    logits = logits.astype(np.float64)
    return log_expit(logits) if task == "multilabel" else log_softmax(logits, axis=-1)


def add_label_decisions(entries: list[dict[str, object]], outputs: Mapping[str, Tensor], names: Sequence[str]) -> None:
    """Give each label's entry in a pipeline's result that label's decisions, and those about the whole row."""
    columns = {name: column for column, name in enumerate(names)}
    for entry in entries:
        for name, values in outputs.items():
            if name == "logits":
                continue
            if values.ndim == 1:
                entry[name] = values[0].item()
            else:
                column = columns[str(entry["label"])]
                entry[name] = values[0, column].item()
