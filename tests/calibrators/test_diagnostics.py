"""A fit's warnings are true of the rows, and their remedies apply."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from skprobe import Activations, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.calibrators.diagnostics import Diagnostics
from skprobe.labels.targets import check_numbering
from skprobe.messages import in_shell
from tests.synthetic import margin_rows, strict_about_warnings, with_counts, with_provenance

pytestmark = strict_about_warnings()


def test_a_prompted_model_at_chance_is_pointed_at_its_answers():
    X, y = margin_rows(4)
    with pytest.warns(UserWarning, match="chance.*classes="):
        TemperatureCalibrator().fit(X, 1 - y)
    prompt = {"kind": "prompt", "prompt": "{text} It was", "answers": ["bad", "good"], "chat": False}
    X.store.schema = with_provenance(X.schema, preprocessing=prompt)
    with pytest.warns(UserWarning, match="chance.*answers=") as caught:
        TemperatureCalibrator().fit(X, 1 - y)
    assert "classes=" not in str(caught[0].message)


def test_advice_is_worded_for_a_shell_or_for_python():
    X, y = with_counts((300, 100, 30, 10))
    diagnostics = Diagnostics(X.shifted_logits(), y, np.ones(len(y)))
    in_python = diagnostics.class_mix().text
    with in_shell():
        in_a_shell = diagnostics.class_mix().text
    assert "class_prior='uniform'" in in_python
    assert "--" not in in_python
    assert "--class-prior uniform" in in_a_shell
    assert "=" not in in_a_shell


def test_the_class_mix_of_words_and_pixels_is_not_questioned():
    X, y = with_counts((300, 100, 30, 10))
    X.store.schema = with_provenance(X.schema, task="tokens")
    ProbeScalingCalibrator().fit(X, y)  # Any warning is an error here.


def test_a_network_that_ignores_its_input_does_not_show_a_sorted_numbering():
    random = np.random.default_rng(0)
    names = ["O", "B-PER", "B-LOC"]
    y = random.choice(3, 500, p=[0.8, 0.1, 0.1])
    check_numbering(y, y, random.choice(3, 500, p=[0.25, 0.15, 0.6]), names)
    with pytest.raises(ValueError, match="sorted order"):
        check_numbering(y, y, 2 - y, names)


def test_copies_do_not_make_a_chance_class_mix_look_real():
    X, y = with_counts((32, 28, 16, 14))
    groups = np.repeat(np.arange(len(y)), 6)
    copies = Activations(logits=X.logits[groups])
    with pytest.warns(UserWarning, match="class mix"):
        ProbeScalingCalibrator().fit(copies, y[groups])
    ProbeScalingCalibrator().fit(copies, y[groups], groups=groups)


def test_a_real_class_mix_is_noted_in_groups_and_may_be_the_right_one():
    X, y = with_counts((300, 100, 30, 10))
    diagnostics = Diagnostics(X.shifted_logits(), y, np.ones(len(y)))
    note = diagnostics.class_mix()
    assert "If live data has the same mix, the gain is real" in note.text
    few_and_large = np.arange(len(y)) % 3
    pairs_of_one_class = np.argsort(np.argsort(y)) // 2
    for groups in (few_and_large, pairs_of_one_class):
        assert replace(diagnostics, groups=groups).class_mix() == note


def test_a_sample_of_many_sorted_rows_gives_the_gain_from_the_class_mix(monkeypatch):
    random = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [60_000, 8000, 2000])
    logits = 2 * random.normal(size=(len(y), 3)) + 4 * np.eye(3)[y]
    diagnostics = Diagnostics(logits - logits.max(axis=1, keepdims=True), y, np.ones(len(y)))

    def gain():
        return int(re.search(r"log loss by (\d+)%", diagnostics.class_mix().text)[1])

    sampled = gain()
    monkeypatch.setattr("skprobe.calibrators.diagnostics._CLASS_MIX_ROWS", len(y))
    assert sampled == pytest.approx(gain(), abs=2)


def test_one_group_for_all_rows_warns(holdout):
    X, y = holdout
    with pytest.warns(UserWarning, match="are in one group"):
        calibrator = ProbeScalingCalibrator().fit(X, y, groups=np.zeros(len(y)))
    assert not calibrator.weights_[:-1].any()


def test_out_of_fold_probabilities_from_a_pipeline(holdout):
    X, y = holdout
    pipeline = make_pipeline(LinearProbes(), ProbeScalingCalibrator())
    probabilities = pipeline[-1].fit_predict_proba(pipeline[:-1].fit_transform(X, y), y)
    assert_allclose(probabilities, ProbeScalingCalibrator().fit_predict_proba(X, y))
