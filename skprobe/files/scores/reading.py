"""Fill in the record of what was read from a score file. `skprobe.reading` has the record and its text."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from skprobe.files.options import ScoreOptions
from skprobe.files.scores.arrays import holds_arrays
from skprobe.files.scores.base import ScoreFile
from skprobe.files.scores.columns import ScoreColumns
from skprobe.files.scores.responses import kind_of_scores
from skprobe.labels.unknown import NO_CLASS
from skprobe.provenance import Provenance
from skprobe.reading import Parts, Reading, count_groups
from skprobe.schema import Schema


def schema_of(
    file: ScoreFile,
    columns: ScoreColumns,
    options: ScoreOptions,
    labels_path: Path | None = None,
    groups: np.ndarray | None = None,
    y: np.ndarray | None = None,
    *,
    is_labelled: bool = True,
    label_form: str | None = None,
) -> Schema:
    """Return the schema of a score file's rows, with the record of what is read.

    `groups` and the classes `y` are those of the rows. A caller that only predicts reads neither labels nor groups: it
    passes `is_labelled=False`. `label_form` says how many labels a row were written.
    """
    use = file.use
    kind = "array" if holds_arrays(file.path) else "column"
    scores = use.scores
    if len(scores) == len(columns.order):  # Each class has a column, so they are listed in the order of the classes.
        scores = [scores[column] for column in columns.order]
    score_role = kind_of_scores(options)
    used = {score_role: Parts(None, ["the whole file"]) if scores == [""] else Parts(kind, scores)}
    if file.width == 1:
        scored = columns.order.index(1)
        used["score is for"] = Parts("class", [str(scored) if columns.names is None else columns.names[scored]])

    left_out = list(use.left_out)
    if labels_path is not None:
        used["labels"] = Parts("file", [labels_path.name])
    if labels_path is not None or not is_labelled:
        left_out += use.labels
    elif use.labels:
        used["labels"] = Parts(kind, use.labels)
    single_columns = {"row ids": use.ids, "class names": use.class_names, "checked with": use.predictions}
    if is_labelled:
        single_columns["groups"] = use.groups
    elif use.groups is not None:
        left_out.append(use.groups)
    used |= {role: Parts(kind, [name]) for role, name in single_columns.items() if name is not None}

    unknown = None if y is None else columns.unknown
    reading = Reading(
        used=used,
        left_out=Parts(kind, left_out) if left_out else None,
        n_groups=count_groups(groups),
        class_order=columns.classes.source.name,
        n_unknown=None if unknown is None or file.is_multilabel else int(np.count_nonzero(y == NO_CLASS)),
        label_form=label_form,
    )
    provenance = Provenance(score_columns=columns.column_names, unknown=unknown)
    if file.is_multilabel:
        provenance = replace(provenance, task="multilabel")
    elif file.has_responses:
        provenance = replace(provenance, task="responses")
    schema = Schema({}, len(columns.order), columns.names, provenance)
    return reading.recorded_in(schema)
