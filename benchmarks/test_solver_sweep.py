"""The default solver for large training sets, on every pair of a class balance and a penalty."""

import pytest

from tests.probes.test_many_rows import assert_ends_near_the_optimum


@pytest.mark.parametrize("alpha", [1e-4, 1e-2, 100.0])
@pytest.mark.parametrize("frequencies", [[0.5, 0.5], [0.99, 0.01], [0.6, 0.2, 0.1, 0.05, 0.05]])
def test_the_solver_ends_near_the_optimum(frequencies, alpha):
    assert_ends_near_the_optimum(frequencies, alpha)
