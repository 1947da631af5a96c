"""Which column of a table holds what: the one that the user names, or else the one with a usual name."""

from collections.abc import Collection

from skprobe.files.tables import Table
from skprobe.messages import listing

# A later tier of names counts only where the table has no name of an earlier one.
Tiers = list[tuple[str, ...]]

_LABELS = [("label", "labels", "class", "target", "gold_label"), ("y", "category", "sentiment", "class_name")]
_TRUTHS = [("true_label", "true_labels", "y_true"), ("true_class", "truth", "ground_truth", "actual", "y_test")]
_OF_LOOPS = ("targets", "label_ids", "all_labels", "all_targets", "gt_label", "gt_labels")
_IDS = [("id", "row_id"), ("idx", "uid", "guid")]
_PATHS = ("path", "image", "file", "filename", "file_name", "filepath", "file_path", "image_path")

INPUT_ROLES: dict[str, Tiers] = {
    "text": [("text", "texts", "sentence", "review"), ("content", "comment", "tweet", "message", "document", "body")],
    "image": [(*_PATHS, "img", "img_path")],
    "label": [*_LABELS, *_TRUTHS],
    "group": [("group", "groups", "group_id")],
    "id": [*_IDS],
}
SCORE_ROLES: dict[str, Tiers] = {
    # Beside scores, "label" may be the predicted one, so it does not outrank "y_true".
    "label": [*(labels + truths for labels, truths in zip(_LABELS, _TRUTHS, strict=True)), _OF_LOOPS],
    # Whatever may tell rows apart is an id, lest it be read as a class.
    "id": [(*_IDS[0], "ids", "row_ids"), (*_IDS[1], "sample_id", "image_id"), _PATHS, ("index", "row")],
    "group": INPUT_ROLES["group"],
}


def names_in(*roles: Tiers) -> list[str]:
    return [name for tiers in roles for tier in tiers for name in tier]


def find_named(table: Table, name: str, flag: str) -> int:
    places = [place for place, title in enumerate(table.header) if title == name] or table.find([name])
    if len(places) != 1:
        raise ValueError(
            f"{table.path} has {len(places) or 'no'} columns called {name!r}: it has "
            f"{listing(table.header, 20)}. Correct the file, or {flag}."
        )
    return places[0]


def find_usual(table: Table, role: str, tiers: Tiers, taken: Collection[int], flag: str | None) -> int | None:
    """`flag` is how the user can choose among several, if there is a way."""
    for tier in tiers:
        places = [place for place in table.find(tier) if place not in taken]
        if len(places) > 1:
            remedy = f"Choose one with {flag}" if flag else "Rename all but one"
            raise ValueError(
                f"{table.path} has several columns that may hold the {role}: "
                f"{listing(table.header[place] for place in places)}. {remedy}."
            )
        if places:
            return places[0]
    return None
