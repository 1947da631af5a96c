"""Hold a figure to its target. A known miss is an expected failure, so that a red run means something new."""

from typing import NamedTuple

import pytest


class KnownMiss(NamedTuple):
    """A figure that docs/results.md gives as missing its target."""

    figure: float
    limit: float  # A figure above this is clearly worse, and fails.
    # Whether every run gives the same figure. If so, meeting the target fails too, until the record is removed.
    is_strict: bool


def assert_at_most(figure: float, target: float, known: KnownMiss | None = None) -> None:
    """Fail if the figure is above its target. If the miss is `known`, end the benchmark as an expected failure."""
    if known is None:
        assert figure <= target, f"{figure:.4g} misses the target of {target:.4g}."
        return
    assert figure <= known.limit, f"{figure:.4g} is clearly worse than the known miss of {known.figure:.4g}."
    if figure > target:
        pytest.xfail(f"{figure:.4g} misses the target of {target:.4g}. The known figure is {known.figure:.4g}.")
    assert not known.is_strict, f"{figure:.4g} now meets the target of {target:.4g}. Remove its KnownMiss."
