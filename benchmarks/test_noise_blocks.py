"""What blocks of pure noise cost probe scaling, against temperature scaling, on made-up activations."""

import numpy as np
import pytest

from skprobe import ProbeScalingCalibrator, TemperatureCalibrator
from tests.synthetic import network_activations, nll

WIDTHS = (20,) * 8


@pytest.mark.parametrize("n_rows", [100, 300, 1000])
def test_noise_blocks_cost_under_one_percent(n_rows, report):
    test = network_activations(3000, signal=0, seed=100, widths=WIDTHS)
    draws = [network_activations(n_rows, signal=0, seed=seed, widths=WIDTHS) for seed in range(8)]
    ours = np.mean([nll(ProbeScalingCalibrator().fit(*draw), *test) for draw in draws])
    baseline = np.mean([nll(TemperatureCalibrator().fit(*draw), *test) for draw in draws])
    report(f"mean NLL {ours:.4f} against {baseline:.4f} ({ours / baseline - 1:+.1%})")
    assert ours <= 1.01 * baseline
