"""Diagnostics that tell, from the network's logits and the labels, when a hold-out set would mislead a calibrator."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, expit

from skprobe.activations import LOG_OF_ZERO, Activations
from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.class_prior import InterceptModels
from skprobe.calibrators.temperature_solver import inverse_temperature
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.common.statistics import is_near_chance
from skprobe.messages import advice, counted, option
from skprobe.provenance import Provenance
from skprobe.rows.identity import counted_rows
from skprobe.rows.notes import Note

_FEW_ROWS = 20
_FEW_ERRORS = 5
_LOW_ERROR_RATE = 1 / 200

# These are ratios of the rows of the commonest class to those of the rarest.
_UNBALANCED_RATIO = 1.5
_SKEWED_RATIO = 5.0
_UNBALANCED_P_VALUE = 1e-3
_CLASS_MIX_ROWS = 2**15  # This many rows give the gain from learning the class mix to about one percentage point.

_UNDERCONFIDENT = 1.15  # An inverse temperature above this means that the network is right more often than it expects.
# A network that was trained with label smoothing or mixup is underconfident on any rows, but is seldom this confident.
_HIGH_CONFIDENCE = 0.99
_CHANCE_GAIN = 1.5  # In nats over all rows. Fitting a temperature can gain this much by chance.
_USE_UNSEEN_ROWS = "Calibrate on rows that the network never saw. Until you have some, leave it uncalibrated."

_FEW_OF_A_KIND = 10  # With fewer right responses than this, or fewer wrong ones, even their base rate is rough.
_LARGE_BASE_RATE_GAP = 0.05

# The result counts as a new classifier if the network contributes this little, and this many predictions change.
_LOW_CONTRIBUTION = 0.15
_MANY_CHANGED = 0.1


@dataclass(frozen=True)
class Diagnostics:
    """The checks of one labelled set. Each check returns a note, or None if it finds nothing."""

    logits: np.ndarray  # The largest logit of each row is zero, as from `Activations.shifted_logits`.
    targets: np.ndarray
    weights: np.ndarray  # Every weight is above zero.
    groups: np.ndarray | None = None  # Groups are numbered from zero.
    errors_come_in_groups: bool = False  # This is so for the words of a text, and for the pixels of an image.

    @cached_property
    def n_rows(self) -> float:
        return counted_rows(self.weights)

    @cached_property
    def inverse_temperature(self) -> float:
        return inverse_temperature(self.logits, self.targets, self.weights)

    @cached_property
    def error_rate(self) -> float:
        return float(np.average(~self._is_correct, weights=self.weights))

    @cached_property
    def n_absent(self) -> int:
        """The number of the network's classes that no row has as its label."""
        return self.logits.shape[1] - int(np.count_nonzero(np.bincount(self.targets)))

    def too_few_rows(self) -> Note | None:
        """Return a note if there are too few rows for any calibrator."""
        if self.n_rows >= _FEW_ROWS:
            return None
        rows = counted(len(self.targets), "hold-out row")
        return Note("too few rows", f"Only {rows} went into the fit, too few to calibrate reliably. Use a few hundred.")

    def at_chance(self, provenance: Provenance) -> Note | None:
        """Return a note if the network is no better than guessing."""
        n_classes = self.logits.shape[1]
        accuracy = float(np.average(self._is_correct, weights=self.weights))
        if not is_near_chance(accuracy, n_classes, len(self.targets)):
            return None
        if provenance.prompt is None:
            remedy = f"Check that the labels match the logit columns, which you can name with {option('classes')}."
        else:
            remedy = f"Check the prompt, and that {option('answers')} gave each class the right word in extraction."
        return Note(
            "at chance",
            f"The network's accuracy on the hold-out set is {accuracy:.3f}, no better than chance "
            f"({1 / n_classes:.3f}). {remedy}",
        )

    def class_subset(self) -> Note | None:
        """Return a note if more classes are absent than a random sample of this size would miss."""
        n_classes = self.logits.shape[1]
        expected_absent = n_classes * (1 - 1 / n_classes) ** self.n_rows
        deviation = np.sqrt(min(expected_absent, n_classes - expected_absent))
        if self.n_absent <= expected_absent + 3 * deviation + 0.5:
            return None
        return Note(
            "class subset",
            f"The hold-out set has only {n_classes - self.n_absent:,} of the network's {n_classes:,} classes. If the "
            f"others never occur in live data, extract again with {option('keep_classes', 'present')}. That alone "
            f"takes the log loss of temperature scaling from {self._nll(self.inverse_temperature):.3f} to "
            f"{self._models.temperature.loss:.3f}. If they do occur, add rows of them.",
        )

    def class_mix(self, best_gain: float = 0.0, *, takes_prior: bool | None = None) -> Note | None:
        """Return a note if the classes are unbalanced in a way that the network does not expect.

        `best_gain` is the share of temperature scaling's loss that the best method of a comparison removes.
        `takes_prior` says whether the method at hand has the option `class_prior`. A comparison leaves it None.
        Words and pixels get no note. Their mix is set by what texts and images are like, and nobody balances it.
        """
        if self.errors_come_in_groups:
            return None
        counts = np.bincount(self.targets, self.weights) * self.n_rows / self.weights.sum()
        counts = counts[counts > 0]
        ratio = counts.max() / counts.min()
        if ratio < _UNBALANCED_RATIO:
            return None
        chi_square = counts.var() / counts.mean() * len(counts) / self._design_effect()
        if chdtrc(len(counts) - 1, chi_square) > _UNBALANCED_P_VALUE:
            return None
        models = self._sample(_CLASS_MIX_ROWS)._models
        plain = models.temperature
        adjusted = models.with_frequencies(fit_multiple=True)
        is_unexpected_skew = ratio >= _SKEWED_RATIO and adjusted.frequency_multiple > 0.5
        if not (models.is_better(adjusted, plain) or is_unexpected_skew):
            return None

        gain = max(1 - adjusted.loss / plain.loss, 0) if plain.loss else 0.0
        if best_gain > 0:
            effect = f"{min(gain / best_gain, 1):.0%} of the best method's gain comes from learning this class mix"
        else:
            effect = f"learning this class mix lowers the log loss by {gain:.0%}"
        example = f"as in {option('class_prior', 'uniform')} for equally common classes"
        if takes_prior is None:
            remedy = f"give probe scaling the live frequencies, {example}"
        elif takes_prior:
            remedy = f"give the live frequencies, {example}"
        else:
            remedy = "fit on rows that have the live mix, or use temperature scaling, which does not learn the mix"
        return Note(
            "class mix",
            f"The hold-out set's commonest class has {ratio:,.3g} times as many rows as its rarest, and {effect}. If "
            f"live data has the same mix, the gain is real. If not, it can turn into a loss, so {remedy}.",
        )

    def seen_by_network(self) -> Note | None:
        """Return a note if the network makes so few errors that it was probably trained on these rows."""
        n_errors = self.error_rate * self.n_rows
        if self.n_rows >= _FEW_ROWS and n_errors < min(_FEW_ERRORS, _LOW_ERROR_RATE * self.n_rows):
            evidence = (
                f"The network makes {counted(round(n_errors), 'error')} in {self.n_rows:,.0f} hold-out rows, which is "
                "too few to measure its confidence."
            )
        elif self._is_confident_yet_underconfident():
            evidence = "The network is sure of most hold-out rows, and still makes fewer errors than it expects."
        else:
            return None
        return Note("seen by network", f"{evidence} It may have been trained on these rows. {_USE_UNSEEN_ROWS}")

    def of_responses(self) -> list[Note | None]:
        """Return the notes on responses, to which no check of the network's predicted class applies."""
        return [self._few_of_a_kind(), self._reversed_labels()]

    def unmoved_base_rate(self) -> Note | None:
        """Return a note, for a method with no intercept, if even the best temperature misses the base rate."""
        base_rate = np.average(self.targets, weights=self.weights)
        mean = np.average(expit(self.inverse_temperature * self._log_odds), weights=self.weights)
        if abs(mean - base_rate) < _LARGE_BASE_RATE_GAP:
            return None
        platt = advice(shell="--method platt", python="PlattCalibrator")
        return Note(
            "base rate",
            f"{base_rate:.0%} of the hold-out responses are right, but even with the best temperature their mean "
            f"probability is {mean:.0%}. This method cannot move the base rate. Use {platt}, or probe scaling.",
        )

    def _few_of_a_kind(self) -> Note | None:
        """Return a note if hardly any responses are right, or hardly any are wrong."""
        counts = np.bincount(self.targets, minlength=2)
        if counts.min() >= _FEW_OF_A_KIND or self.n_rows < _FEW_ROWS:
            return None
        kind = "right" if counts[1] < counts[0] else "wrong"
        return Note(
            "few of a kind",
            f"The label {kind} is on {counts.min():,} of the {counts.sum():,} hold-out responses, too few to learn "
            f"what a {kind} response looks like. Check the labels, and add responses until some dozens are {kind}.",
        )

    def _reversed_labels(self) -> Note | None:
        """Return a note if the wrong responses are clearly the more probable ones, by the Mann-Whitney test."""
        right = self._log_odds[self.targets == 1]
        wrong = np.sort(self._log_odds[self.targets == 0])
        n_pairs = len(right) * len(wrong)
        if not n_pairs:
            return None
        auroc = (wrong.searchsorted(right, "left").sum() + wrong.searchsorted(right, "right").sum()) / (2 * n_pairs)
        standard_error = np.sqrt((len(self.targets) + 1) / (12 * n_pairs))
        if auroc > 0.5 - 3 * standard_error:
            return None
        return Note(
            "reversed labels",
            f"The responses that are labelled wrong are more probable than those labelled right (AUROC {auroc:.3f}). "
            "Check that the label 1 means right, and that the scores are log-probabilities and not losses.",
        )

    def easier_than(self, test: Diagnostics) -> Note | None:
        """Return the note `seen_by_network` if, on the test rows, the network errs more and deserves less trust."""
        standard_error = np.sqrt(self._error_rate_variance() + test._error_rate_variance())
        if test.error_rate - self.error_rate <= 2.5 * standard_error:
            return None
        # A network is overconfident on new rows, shifted or not. Only on its training rows is its confidence justified.
        if self.inverse_temperature <= max(0.9, _UNDERCONFIDENT * test.inverse_temperature):
            return None
        return Note(
            "seen by network",
            f"The network is wrong on {self.error_rate:.1%} of the hold-out rows but on {test.error_rate:.1%} of the "
            "test rows, so calibration leaves it overconfident. It was probably trained on the hold-out rows, unless "
            f"the test rows are of another kind. {_USE_UNSEEN_ROWS}",
        )

    @cached_property
    def _is_correct(self) -> np.ndarray:
        return self.logits.argmax(axis=1) == self.targets

    @cached_property
    def _log_odds(self) -> np.ndarray:
        """The log-odds of the second of two classes."""
        return self.logits[:, 1] - self.logits[:, 0]

    def _error_rate_variance(self) -> float:
        if self.groups is None or not self.errors_come_in_groups:
            return self.error_rate * (1 - self.error_rate) / self.n_rows
        residuals = self.weights / self.weights.sum() * (~self._is_correct - self.error_rate)
        return float(np.square(np.bincount(self.groups, residuals)).sum())

    @cached_property
    def _models(self) -> InterceptModels:
        return InterceptModels(self.logits, self.targets, self.weights, self.n_rows)

    def _sample(self, n_rows: int) -> Diagnostics:
        """Return the checks of at most this many random rows, without their groups if any rows are left out."""
        if len(self.targets) <= n_rows:
            return self
        rows = np.random.default_rng(0).choice(len(self.targets), n_rows, replace=False)
        return Diagnostics(self.logits[rows], self.targets[rows], self.weights[rows])

    def _design_effect(self) -> float:
        """Return the factor by which the class counts vary more because the rows of a group tend to share a label."""
        if self.groups is None:
            return 1.0
        row_counts = self.weights * self.n_rows / self.weights.sum()
        counts = sparse.csr_array((row_counts, (self.groups, self.targets)))
        sizes = counts.sum(axis=1)
        frequencies = counts.sum(axis=0) / self.n_rows
        # This is the sum of (counts - sizes * frequencies) ** 2, multiplied out so that `counts` can stay sparse.
        squared_norm = frequencies @ frequencies
        observed = counts.power(2).sum() - 2 * sizes @ (counts @ frequencies) + (sizes @ sizes) * squared_norm
        if_independent = self.n_rows * (1 - squared_norm)
        return max(float(observed / if_independent), 1.0)

    def _is_confident_yet_underconfident(self) -> bool:
        """Return whether the network is very confident of most rows, and should be even more so."""
        stride = 1 + self.logits.size // 2**16
        confidence = 1 / np.exp(self.logits[::stride]).sum(axis=1)
        if np.median(confidence) < _HIGH_CONFIDENCE or self.inverse_temperature < _UNDERCONFIDENT:
            return False
        gain = self._nll(1.0) - self._nll(self.inverse_temperature)
        return gain * self.n_rows > _CHANCE_GAIN

    def _nll(self, inverse: float) -> float:
        """Return the mean negative log-likelihood at this inverse temperature."""
        losses = np.empty(len(self.targets))
        for rows in row_chunks(*self.logits.shape):
            log_p = log_softmax(inverse * self.logits[rows])
            losses[rows] = -log_p[np.arange(len(log_p)), self.targets[rows]]
        return float(np.average(losses, weights=self.weights))


def zero_probabilities(X: Activations, targets: np.ndarray) -> Note | None:
    """Return a note if the scores were probabilities, and some row's label had a probability of exactly zero."""
    if X.block_names or X.schema.n_logits == 1:  # Probabilities come without blocks, and give two or more logits.
        return None
    label_logits = X.stored(None)[np.arange(len(X)), targets]
    n_rows = np.count_nonzero(label_logits == LOG_OF_ZERO)
    if not n_rows:
        return None
    return Note(
        "zero probabilities",
        f"The label has a probability of exactly 0 in {n_rows:,} of the {len(X):,} hold-out rows, as happens when "
        "probabilities are rounded. A zero is read as 1e-12, so methods that scale the logits, such as temperature "
        "scaling, soften all other rows too much. Isotonic regression suffers less. If you can, give the logits, or "
        "probabilities that are not rounded.",
    )


def weighted_variances(stack: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Return, for each part of R(x), the variance of its weighted logits over the classes, summed over the rows.

    The classes count with their probabilities under softmax(R(x) beta).
    """
    p = np.exp(log_softmax(combined_logits(stack, beta)))
    weighted = stack * beta[:, None, None]
    weighted -= np.einsum("dnk,nk->dn", weighted, p)[..., None]
    return np.einsum("dnk,dnk,nk->d", weighted, weighted, p)


def new_classifier(network_contribution: float, changed: float) -> Note | None:
    """Return a note if the probes have all but replaced the network.

    `network_contribution` is the network's share of the spread of the calibrated logits. `changed` is the share of the
    rows whose predicted class is not the network's.
    """
    if network_contribution > _LOW_CONTRIBUTION or changed < _MANY_CHANGED:
        return None
    keep_top = advice(shell="add --keep-top", python="set keep_top=True")
    return Note(
        "new classifier",
        f"The network's own logits contribute only {network_contribution:.0%} of the result, and {changed:.0%} of its "
        "predictions change. The result is mostly a new classifier, trained on your rows, so test it as one, and "
        f"consider fine-tuning the network. To keep the network's predictions, {keep_top}.",
    )
