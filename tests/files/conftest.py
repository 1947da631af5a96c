import warnings

import pytest

from skprobe.files.scores import ScoreOptions, read_scores
from skprobe.messages import CalibrationWarning


@pytest.fixture(autouse=True)
def _only_expected_warnings(tmp_path, monkeypatch):
    """In an empty folder, where a warning that a test does not ask for fails it."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error", category=CalibrationWarning):
        yield


@pytest.fixture
def read(tmp_path):
    """Read a score file, which is first written if its text is given."""

    def read(name, text=None, labels=None, like=None, **options):
        if text is not None:
            (tmp_path / name).write_text(text, "utf-8")
        options = ScoreOptions(logits="probabilities" not in options, **options)
        return read_scores(tmp_path / name, options, labels and tmp_path / labels, like)

    return read
