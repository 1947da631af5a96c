"""Hold-out sets that mislead, as the network's logits and the labels show them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.intercepts import InterceptModels
from skprobe.calibrators.tempering import inverse_temperature
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.messages import counted
from skprobe.provenance import Provenance
from skprobe.rows.identity import counted_rows
from skprobe.rows.notes import Note

_UNEVEN_RATIO = 1.5  # Of the commonest class's rows to the rarest's.
_SKEWED_RATIO = 5.0
_SHARPENING = 1.15  # An inverse temperature above this says that the network was more right than it thought.
_SURE = 0.99  # A network trained with label smoothing or mixup is underconfident on any rows, and seldom this sure.
_FEW_ERRORS = 5
_FEW_ROWS = 20
_UNSEEN_REMEDY = "Calibrate on rows that it never saw; until then, leave it uncalibrated."


@dataclass(frozen=True)
class Review:
    """Each method gives a note, or None. The logits are as `Activations.shifted_logits` gives them."""

    logits: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # All above zero.
    groups: np.ndarray | None = None  # Numbered from zero.

    @cached_property
    def n_rows(self) -> float:
        return counted_rows(self.weights)

    @cached_property
    def inverse_temperature(self) -> float:
        return inverse_temperature(self.logits, self.targets, self.weights)

    @cached_property
    def error_rate(self) -> float:
        return float(np.average(self.logits[np.arange(len(self.targets)), self.targets] < 0, weights=self.weights))

    @cached_property
    def n_absent(self) -> int:
        return self.logits.shape[1] - len(np.unique(self.targets))

    def too_few_rows(self) -> Note | None:
        if self.n_rows >= _FEW_ROWS:
            return None
        rows = counted(len(self.targets), "hold-out row")
        return Note("too few rows", f"Only {rows}: too few to calibrate reliably. Use a few hundred.")

    def at_chance(self, provenance: Provenance) -> Note | None:
        """Return a note if the network is no better than guessing."""
        accuracy = np.average(self.logits[np.arange(len(self.targets)), self.targets] == 0, weights=self.weights)
        chance = 1 / self.logits.shape[1]
        if accuracy > chance:
            return None
        suspects = "that the labels match the logit columns; classes= names them"
        if provenance.prompt is not None:
            suspects = "the prompt, and that each class has the right word in extraction's --answers (answers=)"
        return Note(
            "at chance",
            f"The network's accuracy on the hold-out set is {accuracy:.3f}, no better than chance ({chance:.3f}). "
            f"Check {suspects}.",
        )

    def class_subset(self) -> Note | None:
        """More classes are absent than chance would leave out of this many rows."""
        n_classes = self.logits.shape[1]
        by_chance = n_classes * (1 - 1 / n_classes) ** self.n_rows
        if self.n_absent <= by_chance + 3 * np.sqrt(min(by_chance, n_classes - by_chance)) + 0.5:
            return None
        return Note(
            "class subset",
            f"The hold-out set has only {n_classes - self.n_absent:,} of the network's {n_classes:,} classes. If the "
            "others never occur, drop them: extract again with --keep-classes present (keep_classes=), which takes "
            f"temperature scaling's NLL here from {self._nll(self.inverse_temperature):.3f} to "
            f"{self._models.temperature.loss:.3f}. If they do occur, add rows of them.",
        )

    def class_mix(self, best_gain: float = 0.0) -> Note | None:
        """The classes are uneven, and the network does not expect that. `best_gain` is over temperature scaling."""
        counts = np.bincount(self.targets, self.weights) * self.n_rows / self.weights.sum()
        counts = counts[counts > 0]
        ratio = counts.max() / counts.min()
        if ratio < _UNEVEN_RATIO:
            return None
        chi_square = counts.var() / counts.mean() * len(counts) / self._design_effect()
        if chdtrc(len(counts) - 1, chi_square) > 1e-3:
            return None
        plain = self._models.temperature
        adjusted = self._models.with_frequencies(fit_multiple=True)
        if not (self._models.is_better(adjusted, plain) or (ratio >= _SKEWED_RATIO and adjusted.lacking > 0.5)):
            return None
        gain = max(1 - adjusted.loss / plain.loss, 0) if plain.loss else 0.0
        share = f", which is {min(gain / best_gain, 1):.0%} of the best method's gain" if best_gain > 0 else ""
        return Note(
            "class mix",
            f"The hold-out set's commonest class has {ratio:,.3g} times the rows of its rarest, and a temperature "
            f"cannot learn that class mix. Knowing it alone lowers temperature scaling's NLL by {gain:.0%}{share}, and "
            "turns into a loss where the mix differs. If the model will meet this same mix, the gain is real. If not, "
            "give probe scaling the frequencies that it will meet with --class-prior (class_prior=), which takes "
            "'uniform' for equally common classes.",
        )

    def seen_by_network(self) -> Note | None:
        """A sure network that hardly errs, or errs less than it expects to, has probably learnt these rows."""
        n_errors = self.error_rate * self.n_rows
        if n_errors < min(_FEW_ERRORS, self.n_rows / 200) and self.n_rows >= 20:
            errors = "1 error" if round(n_errors) == 1 else f"{n_errors:.0f} errors"
            sign = f"makes {errors} in {self.n_rows:,.0f} hold-out rows, too few to measure its confidence"
        elif self._is_sure_and_underconfident():
            sign = "is sure of most hold-out rows, and still makes fewer errors than it expects"
        else:
            return None
        return Note("seen by network", f"The network {sign}, as on rows that it was trained on. {_UNSEEN_REMEDY}")

    def easier_than(self, test: Review) -> Note | None:
        """The same, told from test rows on which the network errs more and deserves less confidence."""
        rates = np.array([self.error_rate, test.error_rate])
        noise = np.sqrt(np.sum(rates * (1 - rates) / [self.n_rows, test.n_rows]))
        is_easier = test.error_rate - self.error_rate > 2.5 * noise
        # A network is overconfident on new rows, shifted or not. Only on learnt ones is it rightly so sure.
        if not (is_easier and self.inverse_temperature > max(0.9, _SHARPENING * test.inverse_temperature)):
            return None
        return Note(
            "seen by network",
            f"The network errs on {self.error_rate:.1%} of the hold-out rows and on {test.error_rate:.1%} of the test "
            "rows, so calibration leaves it too sure. It was probably trained on the hold-out rows, unless the test "
            f"rows are of another kind. {_UNSEEN_REMEDY}",
        )

    @cached_property
    def _models(self) -> InterceptModels:
        return InterceptModels(self.logits, self.targets, self.weights, self.n_rows)

    def _design_effect(self) -> float:
        """How many times more the class counts vary by chance because rows of a group tend to share a label."""
        if self.groups is None:
            return 1.0
        rows = self.weights * self.n_rows / self.weights.sum()
        counts = sparse.csr_array((rows, (self.groups, self.targets)))
        sizes = counts.sum(axis=1)
        shares = counts.sum(axis=0) / self.n_rows
        # The squared distance of each group's counts from its size times the shares, without a dense table.
        observed = counts.power(2).sum() - 2 * sizes @ (counts @ shares) + (sizes @ sizes) * (shares @ shares)
        if_independent = self.n_rows * (1 - shares @ shares)
        return max(float(observed / if_independent), 1.0)

    def _is_sure_and_underconfident(self) -> bool:
        sample = self.logits[:: 1 + self.logits.size // 2**16]
        if np.median(1 / np.exp(sample).sum(axis=1)) < _SURE or self.inverse_temperature < _SHARPENING:
            return False
        return (self._nll(1.0) - self._nll(self.inverse_temperature)) * self.n_rows > 1.5  # Beyond chance.

    def _nll(self, inverse: float) -> float:
        losses = np.empty(len(self.targets))
        for rows in row_chunks(*self.logits.shape):
            log_p = log_softmax(inverse * self.logits[rows])
            losses[rows] = -log_p[np.arange(len(log_p)), self.targets[rows]]
        return float(np.average(losses, weights=self.weights))


def weighted_variances(stack: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """How much each weighted part of R(x) varies over the classes, under softmax(R(x) beta), summed over the rows."""
    p = np.exp(log_softmax(combined_logits(stack, beta)))
    weighted = stack * beta[:, None, None]
    weighted -= np.einsum("dnk,nk->dn", weighted, p)[..., None]
    return np.einsum("dnk,dnk,nk->d", weighted, weighted, p)


def new_classifier(own_share: float, changed: float) -> Note | None:
    """`own_share` is the network's share of the spread in the calibrated logits; `changed`, of new predictions."""
    if own_share > 0.15 or changed < 0.1:
        return None
    return Note(
        "new classifier",
        f"The network's own logits make up only {own_share:.0%} of the result's spread, and {changed:.0%} of its "
        "predictions change, so the result is mostly a new classifier, trained on your rows. Check it as you would "
        "one, and consider fine-tuning; --keep-top (keep_top=True) keeps the network's predictions.",
    )
