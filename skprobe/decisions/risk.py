"""Risk control: thresholds that bound the mean, over inputs, of the share that is missed in each.

One input has many items to find: its words, its pixels or its labels. They depend on each other, so they cannot be
counted as rows. But the share of an input's items that a threshold misses is a loss between 0 and 1, and the losses of
different inputs are independent. The mean loss of new inputs is called the risk.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr

_ROUNDING = 1e-9  # A sum of shares may be off by this much.


class Items(NamedTuple):
    """What a threshold should find. An item is found if its score reaches the threshold."""

    scores: np.ndarray
    classes: np.ndarray
    inputs: np.ndarray
    groups: np.ndarray  # Groups are independent, and each holds one or more whole inputs.

    def take(self, rows: np.ndarray) -> Items:
        """Return the items that these indices or booleans select."""
        return Items(*(values[rows] for values in self))

    def of_class(self, column: int) -> Items:
        """Return the items of one class."""
        return self.take(self.classes == column)

    @property
    def n_groups(self) -> int:
        """The number of groups that have an item."""
        return len(np.unique(self.groups))

    def losses(self, is_missed: np.ndarray) -> np.ndarray:
        """Return the loss of each group that has an item: the mean, over its inputs, of the share that is missed.

        >>> items = Items(np.zeros(4), np.zeros(4), inputs=np.array([0, 0, 1, 2]), groups=np.array([0, 0, 0, 1]))
        >>> items.losses(np.array([True, False, False, True])).tolist()
        [0.25, 1.0]
        """
        groups, weights = self.weights()
        return np.bincount(groups, weights * is_missed)

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each item's group as a number from zero, and the item's part in the loss of that group."""
        _, groups = np.unique(self.groups, return_inverse=True)
        _, first_items, inputs, n_items = np.unique(
            self.inputs, return_index=True, return_inverse=True, return_counts=True
        )
        n_inputs = np.bincount(groups[first_items])
        return groups, 1 / (n_items[inputs] * n_inputs[groups])


def conformal_threshold(items: Items, max_risk: float) -> float:
    """Return the highest threshold whose risk is at most `max_risk` on average over hold-out sets, or else -inf.

    This is conformal risk control, which counts one more group that misses everything. With one item a group, it is
    split conformal prediction.
    """
    return _highest_threshold(items, lambda losses: losses.sum() + 1 <= max_risk * (len(losses) + 1) + _ROUNDING)


def confident_threshold(items: Items, max_risk: float, level: float) -> float:
    """Return the highest threshold whose risk is at most `max_risk` except with the chance `level`, or else -inf.

    The test bets that the losses are below `max_risk`: each multiplies a stake of one by 1 + bet * (max_risk - loss).
    If the risk is higher, the expected stake never grows. By Markov's inequality it then reaches 1 / level with a
    chance of at most `level`. A lower threshold has no higher loss, so testing many thresholds needs no correction.
    """
    n_groups = items.n_groups
    needed = -math.log(level)  # The logarithm of the stake must reach this.
    largest_possible = -n_groups * math.log1p(-max_risk)
    if largest_possible <= needed:
        return -math.inf  # So few groups could not pass even if nothing were missed.
    bet = _bet(max_risk, needed / n_groups)
    return _highest_threshold(items, lambda losses: np.log1p(bet * (max_risk - losses)).sum() >= needed)


def _bet(max_risk: float, growth: float) -> float:
    """Return the bet that is best for losses of 0 or 1, if the log of the stake must rise by `growth` for each loss.

    For such losses, the test is then Hoeffding's bound in its relative entropy form. Losses that lie between 0 and 1
    pass more easily, because the logarithm is concave. The bet depends on the number of losses, not on their values.
    """

    def surplus(rate: float) -> float:
        return rel_entr(rate, max_risk) + rel_entr(1 - rate, 1 - max_risk) - growth

    highest_rate = max(brentq(surplus, 0, max_risk), _ROUNDING * max_risk)  # Zero would put the whole stake at risk.
    return (max_risk - highest_rate) / (max_risk * (1 - max_risk))


def _highest_threshold(items: Items, passes: Callable[[np.ndarray], bool]) -> float:
    """Return the highest score whose losses pass, or -inf. If some losses pass, any lower ones must pass too."""
    groups, weights = items.weights()

    def fails(threshold: float) -> bool:
        losses = np.bincount(groups, weights * (items.scores < threshold))
        return not passes(losses.clip(max=1))

    candidates = np.unique(items.scores).tolist()
    n_passing = bisect.bisect_left(candidates, True, key=fails)
    return candidates[n_passing - 1] if n_passing else -math.inf
