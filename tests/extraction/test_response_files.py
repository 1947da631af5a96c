"""Responses and their log-probabilities in files, as other programs write them."""

import json

import pytest
from typer.testing import CliRunner

from skprobe.cli import app


def fit(tmp_path, scores):
    path = tmp_path / "scores.jsonl"
    rows = [{"logprob": score, "correct": row % 2} for row, score in enumerate(scores)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return CliRunner().invoke(app, ["fit", str(path), "--task", "responses", "-o", str(tmp_path / "out.h5")])


def test_the_log_probabilities_of_tokens_are_refused_with_the_fix(tmp_path):
    assert "give their sum" in fit(tmp_path, [[-0.5], [-0.25, -1.5]] * 20).output


@pytest.mark.parametrize(("last", "is_warned_of"), [(-9999.5, True), (-300.5, False)])
def test_an_apis_placeholder_gets_a_warning(tmp_path, last, is_warned_of):
    result = fit(tmp_path, [-1.5 - row / 10 for row in range(39)] + [last])
    assert result.exit_code == 0
    assert ("did not score" in result.output) == is_warned_of
