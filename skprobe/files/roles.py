"""Find the column that has a role, such as the label: the one that the user names, or else one with a usual name."""

from collections.abc import Collection

from skprobe.files.tables.table import NamedColumns
from skprobe.messages import listing

# The usual names for a role, in tiers. A later tier counts only if the table has no name of an earlier one.
Tiers = list[tuple[str, ...]]

_LABELS = ("label", "labels", "class", "target", "gold_label")
_RARER_LABELS = ("y", "category", "sentiment", "class_name")
_TRUE_LABELS = ("true_label", "true_labels", "y_true")
_RARER_TRUE_LABELS = ("true_class", "truth", "ground_truth", "actual", "y_test")
_EVALUATION_LOOP_LABELS = ("label_ids", "all_labels", "all_targets", "gt_label", "gt_labels")
_IDS = ("id", "row_id")
_RARER_IDS = ("idx", "uid", "guid")
_PATHS = ("path", "image", "file", "filename", "file_name", "filepath", "file_path", "image_path")
_GROUPS = ("group", "groups", "group_id")

# These are for the tables of texts and images that extraction reads.
INPUT_ROLES: dict[str, Tiers] = {
    "text": [
        ("text", "texts", "sentence", "review"),
        ("content", "comment", "tweet", "message", "document", "body"),
        ("comment_text",),
    ],
    "image": [(*_PATHS, "img", "img_path")],
    "label": [_LABELS, _RARER_LABELS, _TRUE_LABELS, _RARER_TRUE_LABELS],
    "group": [_GROUPS],
    "id": [_IDS, _RARER_IDS],
}
RESPONSE_LABELS: Tiers = [("correct", "is_correct", "right")]  # For responses, these outrank other labels.
SCORE_ROLES: dict[str, Tiers] = {
    # Beside scores, "label" may be the predicted label, so it does not outrank "y_true".
    "label": [_LABELS + _TRUE_LABELS, ("targets",), _RARER_LABELS + _RARER_TRUE_LABELS, _EVALUATION_LOOP_LABELS],
    # Any column that may tell rows apart counts as an id, so that it is never read as a class.
    "id": [(*_IDS, "ids", "row_ids"), (*_RARER_IDS, "sample_id", "image_id"), _PATHS, ("index", "row")],
    "group": [_GROUPS],
}


def names_in(*roles: Tiers) -> list[str]:
    """Return all the usual names of some roles."""
    return [name for tiers in roles for tier in tiers for name in tier]


def find_named(table: NamedColumns, name: str, flag: str) -> int:
    """Return the one column that has the name that the user gave with `flag`. The exact spelling is preferred."""
    columns = table.find([name])
    exact = [column for column in columns if table.header[column] == name]
    columns = exact or columns
    if len(columns) != 1:
        raise ValueError(
            f"{table.path} has {len(columns) or 'no'} columns called {name!r}: it has "
            f"{listing(table.header, 20)}. Correct the file, or {flag}."
        )
    return columns[0]


def find_usual(table: NamedColumns, role: str, tiers: Tiers, taken: Collection[int], flag: str | None) -> int | None:
    """Return the column that has a usual name for a role and is not `taken`, or None if there is none.

    Several such columns are refused. `flag` is the option that chooses among them, if there is one.
    """
    for tier in tiers:
        columns = [column for column in table.find(tier) if column not in taken]
        if len(columns) > 1:
            fix = f"Choose one with {flag}" if flag else "Rename all but one"
            raise ValueError(
                f"{table.path} has several columns that may hold the {role}: {listing(table.names(columns))}. {fix}."
            )
        if columns:
            return columns[0]
    return None
