"""Open a table whose rows have many labels: in a column for each label, or in one column of lists or cells."""

from collections.abc import Callable
from dataclasses import replace

from extract.options import Options
from extract.sources.columns import column_option
from extract.sources.workers import IndexedSource
from skprobe.files.label_sets import find_label_columns, read_label_columns
from skprobe.files.labels import listed_labels
from skprobe.files.tables import Table
from skprobe.labels.order import Label
from skprobe.messages import listing, option
from skprobe.network.loading import LoadedModel
from skprobe.reading import Parts


def label_set_source(
    table: Table, model: LoadedModel, options: Options, open_inputs: Callable[[Options], IndexedSource]
) -> IndexedSource:
    """Return the source of a table with its labels. `open_inputs` opens the table's other columns."""
    source = open_inputs(replace(options, no_labels=True, label_column=None))
    used = {name for parts in source.used.values() for name in parts.names}
    taken = [column for column, name in enumerate(table.header) if name in used]
    columns = find_label_columns(table, options.label_column, _label_names(model, options), taken)
    others = table.names(column for column in range(len(table.header)) if column not in (*taken, *columns))
    if not columns and others:
        raise ValueError(
            f"{table.path} has no columns that are named after the model's labels, and no column such as 'labels'; "
            f"its other columns are {listing(others, 20)}. Name one or several with {column_option('label')}, or pass "
            f"{option('no_labels', True)}."
        )
    if not columns:
        return source
    source.labels = read_label_columns(table, columns)
    source.label_names = table.label_names.get(columns[0]) if len(columns) == 1 else None
    source.used = {**source.used, "labels": Parts("column", table.names(columns))}
    source.left_out = Parts("column", others) if others else None
    return source


def _label_names(model: LoadedModel, options: Options) -> list[Label] | None:
    """Return what the options or the model call the labels, as far as that is known before the model has run."""
    if options.classes is not None:
        return listed_labels(options.classes)
    of_like = None if options.earlier is None else options.earlier.classes(model.class_names)
    return of_like or model.recorded_classes or model.class_names
