"""The advice, the notes and the verdict of `compare` are right at a high rate, over many seeds of synthetic data."""

import pytest

from skprobe import compare
from tests.evaluation.situations import MISLEADING_SETS, advice_on_a_sound_set, note_kinds, verdicts_on_blocks_of_noise

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
SEEDS = range(10)


@pytest.mark.parametrize("signal", [1.0, 0.4], ids=["strong blocks", "weak blocks"])
def test_without_a_note_the_recommended_method_is_near_the_best(signal):
    results = [advice_on_a_sound_set(signal, seed) for seed in SEEDS]
    ratios = [ratio for notes, ratio in results if not notes]
    assert len(ratios) >= 8
    assert sum(ratio > 1.03 for ratio in ratios) <= len(ratios) // 10


@pytest.mark.parametrize("kind", MISLEADING_SETS)
def test_a_misleading_set_always_gets_its_note(kind):
    for seed in SEEDS:
        assert kind in note_kinds(compare(*MISLEADING_SETS[kind](seed), methods=[])), seed


@pytest.mark.parametrize(("n_draws", "with_test"), [(20, False), (60, True)])
def test_blocks_of_noise_are_rarely_called_better_on_few_rows(n_draws, with_test):
    assert verdicts_on_blocks_of_noise(n_draws, with_test).count("better") <= 0.05 * n_draws
