"""Schema: what the columns of some activations are, and whether those of other activations mean the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skprobe.labels.headers import check_header, check_same_inputs, check_same_scores
from skprobe.labels.targets import resolve_classes
from skprobe.messages import listing, option
from skprobe.provenance import JSON, Provenance
from skprobe.tasks import Task


@dataclass(frozen=True)
class Schema:
    """What the columns of some activations are. An estimator keeps the schema that it was fitted on."""

    block_sizes: dict[str, int]
    n_logits: int | None
    class_names: list[Any] | None = None
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def n_classes(self) -> int | None:
        """The number of classes, or None without logits. One logit stands for two classes."""
        return None if self.n_logits is None else max(self.n_logits, 2)

    @property
    def task(self) -> Task:
        """What one row is. Rows that do not say are inputs with one class each."""
        return self.provenance.task or "classes"

    @property
    def keep_classes(self) -> list[Any] | None:
        """The `keep_classes` that extracts these logit columns, or None if they are all that the network has."""
        kept = self.provenance.kept_classes
        return None if kept is None else list(kept["labels"])

    @property
    def origin(self) -> JSON:
        """The provenance in the form that files store."""
        return self.provenance.to_json()

    def __getstate__(self) -> JSON:
        """Pickle the provenance in its stored form, which is what the joblib files of every release hold."""
        state = vars(self) | {"origin": self.origin}
        del state["provenance"]
        return state

    def __setstate__(self, state: JSON) -> None:
        state = dict(state)
        state["provenance"] = Provenance.from_json(state.pop("origin"))
        vars(self).update(state)

    def resolve_classes(self, y: np.ndarray, classes: ArrayLike | None = None) -> tuple[np.ndarray, NDArray[np.intp]]:
        """Return the label of each logit column, and the column of each label in y. `classes` is the user's option."""
        return resolve_classes(y, self.n_classes, self.class_names, classes, self.provenance.logit_header)

    def check(self, other: "Schema", *, blocks: bool = True, labels: Sequence[Any] | np.ndarray | None = None) -> None:
        """Refuse `other` unless its columns mean the same as these. `blocks=False` looks at the logits only.

        `labels` are what a fit on this schema calls the logit columns.
        """
        self.provenance.check_same_task(other.provenance)
        self.provenance.check_same_logits_source(other.provenance)
        self._check_kept_columns(other)
        if blocks:
            self._check_blocks(other)
        self._check_classes(other)
        if other.provenance.logit_header != self.provenance.logit_header:
            self._check_headers(other, labels)
        check_same_inputs(self.provenance.input_header, other.provenance.input_header)
        self.provenance.check_same_extraction(other.provenance, blocks=blocks)

    def _check_blocks(self, other: "Schema") -> None:
        if self.block_sizes != other.block_sizes:
            raise ValueError(
                f"X has other blocks than those fitted on. Missing from X: {self._blocks_not_in(other)}. "
                f"Only in X: {other._blocks_not_in(self)}. Extract both with the same blocks and max_features."
            )

    def _blocks_not_in(self, other: "Schema") -> str:
        sizes = self.block_sizes.items()
        return listing(f"{name} ({size})" for name, size in sizes if other.block_sizes.get(name) != size)

    def _check_classes(self, other: "Schema") -> None:
        if self.n_classes != other.n_classes:
            raise ValueError(
                f"X has {other.n_logits or 'no'} logit columns, but the fit had {self.n_logits or 'no'}. "
                "Use activations of the same network, in the same form."
            )
        expected = self._comparable_names()
        found = other._comparable_names()
        if expected and found and not _are_same_names(expected, found):
            raise ValueError(
                f"X has the class names {listing(found)}, but the fit had {listing(expected)}. Extract both with the "
                "same classes, in the same order."
            )

    def _check_headers(self, other: "Schema", labels: Sequence[Any] | np.ndarray | None) -> None:
        """Refuse `other` if the header of a DataFrame, on either side, shows that a class has changed its column."""
        expected = self.provenance.logit_header
        found = other.provenance.logit_header
        if labels is not None:
            check_header(found, list(labels))
        if expected is not None and found is not None:
            check_same_scores(expected, found)
        else:
            check_header(found, self.class_names)
            check_header(expected, other.class_names)

    def _comparable_names(self) -> list[Any] | None:
        """Return the class names, unless they are only a header, or the numbers of the network's kept columns."""
        if self.provenance.logit_header is not None or self.class_names == self._kept_columns():
            return None
        return self.class_names

    def _kept_columns(self) -> list[int] | None:
        kept = self.provenance.kept_classes
        return None if kept is None else list(kept["columns"])

    def _check_kept_columns(self, other: "Schema") -> None:
        expected = self._kept_columns()
        found = other._kept_columns()
        if expected == found:
            return
        if not (self.provenance.is_extracted and other.provenance.is_extracted):
            # Logits from elsewhere record nothing, so only the network's full width shows that none were dropped.
            kept = self.provenance.kept_classes
            if kept is not None and other.n_logits == kept["of"]:
                raise ValueError(
                    f"X has all {other.n_logits:,} logit columns, but the fit kept only some. "
                    f"Pass logits[:, {expected}]."
                )
            return
        if self.keep_classes is None:
            remedy = f"without {option('keep_classes')}"
        else:
            remedy = f"with {option('keep_classes', self.keep_classes)}"
        raise ValueError(
            f"X has {_columns_text(found)}, but the fit had {_columns_text(expected)}. Extract X again {remedy}."
        )


def _columns_text(kept: list[int] | None) -> str:
    if kept is None:
        return "all of the network's classes"
    return f"only the network's columns {listing(kept)}"


def _are_same_names(first: list[Any], second: list[Any]) -> bool:
    """Compare class names, ignoring case and underscores where that leaves them all different.

    Names that came from folders are in lower case and have no underscores, unlike a checkpoint's.
    """
    if first == second:
        return True
    normalised = _normalised(first)
    return normalised == _normalised(second) and len(set(normalised)) == len(normalised)


def _normalised(names: list[Any]) -> list[str]:
    return [str(name).casefold().replace("_", " ") for name in names]
