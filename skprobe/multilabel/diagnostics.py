"""Diagnostics that tell when a hold-out set with many labels a row would mislead a calibrator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skprobe.common.arrays import spread_over
from skprobe.labels.order import Label
from skprobe.messages import advice, counted, listing, option
from skprobe.rows.identity import counted_rows
from skprobe.rows.notes import Note

_FEW_ROWS = 20  # With fewer rows, even one slope and one intercept are mostly noise.
_MIN_TELLING_VALUES = 20  # Fewer logits may well lie between 0 and 1 by chance.
_MAX_COMPARED_ROWS = 4096  # Labels are compared with every logit column on at most this many rows.
_MAX_COMPARED_LABELS = 128  # The commonest labels are compared, so that the time stays linear in the labels.
_MIN_POSITIVES = 10  # With fewer, a label says too little about which column is its own.
_STANDARD_ERRORS = 6  # Another column must follow a label this much more closely than its own does.
_MIN_ROWS_WITH_SEVERAL = 10  # If the network gives several labels to fewer rows, it may be wrong about all of them.


def are_probabilities(logits: np.ndarray) -> bool:
    """Return whether many values all lie between 0 and 1, and are not all equal."""
    return bool(logits.size >= _MIN_TELLING_VALUES and 0 <= logits.min() < logits.max() <= 1)


def probabilities_note() -> Note:
    """Return the note for logits that look like probabilities."""
    remedy = advice(shell="use --probabilities", python="use Activations.from_probabilities(X, task='multilabel')")
    return Note(
        "probabilities",
        f"All values of X lie between 0 and 1, but are read as logits. If they are probabilities, {remedy}.",
    )


@dataclass(frozen=True)
class LabelDiagnostics:
    """The checks of one labelled set. Each check returns a note, or None if it finds nothing."""

    logits: np.ndarray  # (n_rows, n_labels)
    labels: np.ndarray  # 0, 1, and -1 for a missing label.
    weights: np.ndarray  # Every weight is above zero.
    names: Sequence[Label]

    def notes(self) -> list[Note]:
        """Return the notes of all checks."""
        found = [
            self._too_few_rows(),
            self._wrong_columns(),
            self._one_label_a_row(),
            self._no_errors(),
            self._one_sided_labels(),
            self._gaps_for_zeros(),
        ]
        return [note for note in found if note is not None]

    def _too_few_rows(self) -> Note | None:
        """Return a note if there are too few rows for any calibration."""
        if counted_rows(self.weights) >= _FEW_ROWS:
            return None
        rows = counted(len(self.labels), "hold-out row")
        return Note("too few rows", f"Only {rows} went into the fit, too few to calibrate reliably. Use a few hundred.")

    def _no_errors(self) -> Note | None:
        """Return a note if the network predicts every known label rightly."""
        is_wrong = (self.logits > 0) != self.labels
        if is_wrong[self.labels >= 0].any():
            return None
        return Note(
            "no errors",
            "The network makes no errors on the hold-out set, so the fit cannot measure how confident it should be. "
            "Use more rows, and none that the network was trained on.",
        )

    def _one_label_a_row(self) -> Note | None:
        """Return a note if the network gives several labels to many rows, and no row has several."""
        is_predicted = (self.logits > 0) & (self.labels >= 0)
        n_several = int(np.count_nonzero(is_predicted.sum(axis=1) > 1))
        n_present = (self.labels == 1).sum(axis=1)
        if n_several < _MIN_ROWS_WITH_SEVERAL or n_present.max() != 1:
            return None
        return Note(
            "one label a row",
            f"No row has more than one label, though the network predicts several for {counted(n_several)}. Every "
            "label that a row does not list counts as absent. If your table has a line for each label of an input, "
            "or only its main label, give each input one row with all its labels.",
        )

    def _gaps_for_zeros(self) -> Note | None:
        """Return a note if some labels are present in some rows, and missing in all the others."""
        has_zero, has_one, has_gap = ((self.labels == value).any(axis=0) for value in (0, 1, -1))
        names = self._names_where(has_one & has_gap & ~has_zero)
        if not names:
            return None
        return Note(
            "gaps for zeros",
            f"These labels are either present or missing in every row: {listing(names)}. Missing ones are left out, so "
            "the fit may learn that they always apply. If a gap means that the label does not apply, replace it by 0.",
        )

    def _names_where(self, is_chosen: np.ndarray) -> list[Label]:
        """Return the names of the labels that these booleans select."""
        return [self.names[column] for column in np.flatnonzero(is_chosen).tolist()]

    def _one_sided_labels(self) -> Note | None:
        """Return a note if some labels are never present, never absent, or never known."""
        has_zero, has_one = ((self.labels == value).any(axis=0) for value in (0, 1))
        never = {"present": has_zero & ~has_one, "absent": has_one & ~has_zero, "known": ~has_zero & ~has_one}
        findings = []
        for word, is_chosen in never.items():
            names = self._names_where(is_chosen)
            if names:
                findings.append(f"These labels are never {word} in the hold-out set: {listing(names)}.")
        if not findings:
            return None
        return Note(
            "absent labels",
            " ".join(findings) + " Their probabilities cannot be checked until you add such rows.",
        )

    def _wrong_columns(self) -> Note | None:
        """Return a note if some label follows another logit column far more closely than it follows its own."""
        rows = spread_over(len(self.labels), _MAX_COMPARED_ROWS)
        n_present = (self.labels[rows] == 1).sum(axis=0)
        columns = np.argsort(-n_present, kind="stable")[:_MAX_COMPARED_LABELS]
        columns = columns[n_present[columns] >= _MIN_POSITIVES]
        evidence = _association(self.labels[rows][:, columns], self.logits[rows])
        of_own = evidence[np.arange(len(columns)), columns]
        of_best = evidence.max(axis=1)
        is_clearly_closer = of_best - of_own > _STANDARD_ERRORS
        is_strong = of_best > np.maximum(2 * of_own, _STANDARD_ERRORS)
        is_wrong = is_clearly_closer & is_strong
        if is_wrong.any():
            first = is_wrong.argmax()
            label = self.names[columns[first]]
            followed = self.names[evidence[first].argmax()]
            return Note(
                "label order",
                f"The label {listing([label])} follows the logit of "
                f"{listing([followed])} far more closely than its own, and "
                f"{counted(is_wrong.sum(), 'label')} in all are like that. Check that the labels are in the order of "
                f"the logit columns, which you can name with {option('classes')}.",
            )
        if len(columns) and of_own.sum() <= 0:
            return Note(
                "at chance",
                "The network's logits are no higher where a label is present than where it is absent. Check that the "
                "labels belong to these rows and columns, and that 1 means present.",
            )
        return None


def _association(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the correlation of each label with each logit column, in standard errors: (n_labels, n_columns)."""
    is_known = labels >= 0
    is_present = labels == 1
    frequencies = is_present.sum(axis=0) / is_known.sum(axis=0)
    centred = (is_present - frequencies) * is_known
    scale = np.outer(np.linalg.norm(centred, axis=0), logits.std(axis=0))
    return centred.T @ (logits - logits.mean(axis=0)) / np.maximum(scale, 1e-9)
