"""Turn a batch's words or pixels into rows. `extract.sources.base` says what a source of those gives.

A batch has a row for each of its positions, and after those a row for each skipped input, which the end of the run
removes. Each row records the first input of its batch, in the dataset "batch_starts", so that a run can resume there.
"""

from itertools import accumulate, pairwise

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from extract.kept import KeptClasses
from extract.sources.base import Batch, Positions, Source
from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.labels.permutations import misnumbered_class
from skprobe.messages import option, warn
from skprobe.network.inputs import Inputs
from skprobe.network.maps import Points
from skprobe.rows.traits import row_traits

BATCH_STARTS = "batch_starts"

_FEW_ROWS = 10  # A class with fewer rows does not show how well the network knows it.
_NEAR_CHANCE = 0.1  # The network has come at most this share of the way from guessing to being always right.


def passes_with_points(batch: Batch) -> tuple[list[Inputs], list[Points], NDArray[np.int64]]:
    """Return the passes that hold any row, the points of each, and the row that each of all those points becomes."""
    positions = _positions_of(batch)
    order = np.argsort(positions.pass_indices, kind="stable")
    columns = (positions.pass_indices, positions.in_pass, positions.sizes)
    all_points = Points(*(np.asarray(column, np.int64)[order] for column in columns))
    bounds = pairwise(accumulate(map(len, batch.passes), initial=0))
    passes = []
    points = []
    for inputs, (start, stop) in zip(batch.passes, bounds, strict=True):
        own = all_points.within(slice(start, stop))
        if len(own):
            passes.append(inputs)
            points.append(own)
    return passes, points, order


def inputs_of_rows(batch: Batch) -> NDArray[np.int64]:
    """Return the index of each row's input in the batch."""
    return np.concatenate([_positions_of(batch).input_indices, sorted(batch.skipped)]).astype(np.int64)


def position_columns(of_inputs: dict[str, np.ndarray], first_input: int, batch: Batch) -> dict[str, np.ndarray]:
    """Return the positions of a batch's rows, and the columns `of_inputs` with each value repeated for its rows.

    An input without an id has its number, and one without a group is a group of its own.
    """
    ids = of_inputs.get("row_ids", first_input + np.arange(len(batch), dtype="<i8"))
    inputs = inputs_of_rows(batch)
    rows = {key: column[inputs] for key, column in ({"row_ids": ids, "groups": ids} | of_inputs).items()}
    rows["positions"] = np.pad(_positions_of(batch).in_input.astype("<i4"), ((0, len(batch.skipped)), (0, 0)))
    rows[BATCH_STARTS] = np.full(len(inputs), first_input, "<i8")
    return rows


def position_labels(source: Source, kept_classes: KeptClasses, first_input: int, batch: Batch) -> NDArray[np.int64]:
    """Return the stored label of each of a batch's rows. A label that is refused is named with its input."""
    positions = _positions_of(batch)
    stored = np.zeros(len(positions) + len(batch.skipped), "<i8")
    if len(positions) == 0:
        return stored
    if batch.labels is None:
        name = _input_name(source, first_input + int(positions.input_indices[0]))
        raise ValueError(f"{name} has no labels, though the first inputs have. Label all inputs, or none.")
    try:
        stored[: len(positions)] = kept_classes.stored_labels(batch.labels)
    except ValueError:
        for index in np.unique(positions.input_indices).tolist():
            try:
                kept_classes.stored_labels(batch.labels[positions.input_indices == index])
            except ValueError as error:
                raise ValueError(
                    f"{_input_name(source, first_input + index)} has a label that does not fit. {error} If it marks "
                    f"positions that have no label, give it as {option('ignore_label')}."
                ) from None
        raise
    return stored


def batch_digests(batch: Batch) -> NDArray[np.uint64]:
    """Return a digest of all the batch's passes, once for each of its inputs."""
    digest = xxhash.xxh3_64()
    for inputs in batch.passes:
        for tensor in inputs.tensors():
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return np.full(len(batch), digest.intdigest(), "<u8")


def check_has_rows(source: Source, n_rows: int) -> None:
    """Refuse an extraction of words or pixels that gave no row."""
    if source.has_positions and n_rows == 0:
        raise ValueError(
            f"The data gave no rows, because every position is ignored. Check the labels, and {option('ignore_label')}."
        )


def warn_if_labels_misfit(X: Activations, y: np.ndarray) -> None:
    """Warn if the labels seem to be in another order than the classes, or to belong to other inputs.

    Most words are outside any entity, and most pixels are background. So such faults leave the accuracy high, and each
    class is judged by itself.
    """
    n_classes = X.schema.n_classes or 1
    predicted = np.concatenate([X.stored(None, rows).argmax(axis=1) for rows in row_chunks(len(X), n_classes)])
    traits = row_traits(X.schema.task)
    misnumbered = misnumbered_class(y, predicted)
    if misnumbered is not None:
        label, column = misnumbered
        names = X.class_names or range(n_classes)
        warn(
            f"THE LABELS SEEM TO BE IN ANOTHER ORDER: the network takes {np.mean(predicted[y == label] == column):.0%} "
            f"of the {traits.rows} labelled {names[label]!r} for {names[column]!r}. A number counts as the class in "
            "that column of the logits. Number the labels as the model does, or give tags by their names."
        )
        return
    counts = np.bincount(y, minlength=n_classes)
    is_judged = counts >= _FEW_ROWS
    if np.count_nonzero(is_judged) < 2:
        return
    recall = np.mean(np.bincount(y, predicted == y, n_classes)[is_judged] / counts[is_judged])
    chance = 1 / np.count_nonzero(is_judged)
    if recall <= chance + _NEAR_CHANCE * (1 - chance):
        warn(
            f"THE NETWORK IS NEAR CHANCE: as a mean over the classes, it is right on {recall:.0%} of their "
            f"{traits.rows}, and guessing gives {chance:.0%}. Check the weights, the preprocessing, and that each "
            f"{traits.input} has its own labels."
        )


def _positions_of(batch: Batch) -> Positions:
    assert batch.positions is not None
    return batch.positions


def _input_name(source: Source, number: int) -> str:
    if source.row_ids is None:
        return f"Input {number}"
    return f"Input {number} ({source.row_ids[number]})"
