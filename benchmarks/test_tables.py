"""How long `skprobe fit` takes on a large CSV file, and how the time to read a table grows with odd shapes."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from benchmarks.targets import KnownMiss, assert_at_most
from benchmarks.timing import relative_time, side_by_side
from skprobe.cli import app
from skprobe.files.scores import ScoreOptions, read_scores

N_ROWS = 200_000
N_CLASSES = 10
MAX_RATIO = 8


@pytest.fixture(scope="module", params=["float32", "float64", "float32 unbalanced"])
def scores_csv(request, tmp_path_factory):
    """A clean table of logits and labels, as pandas writes it. Single precision has shorter cells.

    Unbalanced classes range over a factor of 30, so the fit also works out its warning about the class mix.
    """
    dtype, *is_unbalanced = request.param.split()
    random = np.random.default_rng(0)
    if is_unbalanced:
        frequencies = np.geomspace(30, 1, N_CLASSES)
        y = random.choice(N_CLASSES, N_ROWS, p=frequencies / frequencies.sum())
    else:
        y = random.integers(N_CLASSES, size=N_ROWS)
    logits = 2 * random.normal(size=(N_ROWS, N_CLASSES)) + 5 * np.eye(N_CLASSES)[y]
    path = tmp_path_factory.mktemp("tables") / "scores.csv"
    pd.DataFrame(logits.astype(dtype)).add_prefix("logit_").assign(label=y).to_csv(path, index=False)
    return path


def fit_arguments(path):
    return ["fit", str(path), "--logits", "--force", "-o", str(path.with_suffix(".h5"))]


def test_fit_in_a_warm_process(benchmark, scores_csv, report, request):
    def fit():
        result = CliRunner().invoke(app, fit_arguments(scores_csv))
        assert result.exit_code == 0, result.output

    ratio, _ = relative_time(benchmark, fit, lambda: pd.read_csv(scores_csv), rounds=5)
    report(f"fit takes {ratio:.1f} times as long as pandas.read_csv")
    known = {"float32 unbalanced": KnownMiss(11.3, limit=13.5, is_strict=False)}
    assert_at_most(ratio, MAX_RATIO, known.get(request.node.callspec.params["scores_csv"]))


def test_fit_in_a_fresh_process(benchmark, scores_csv, report):
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    fit = python("-m", "skprobe", *fit_arguments(scores_csv))
    read = python("-c", f"import pandas; pandas.read_csv({str(scores_csv)!r})")
    ratio, _ = relative_time(benchmark, fit, read, rounds=3)
    report(f"fit takes {ratio:.1f} times as long as pandas.read_csv")
    assert ratio <= MAX_RATIO


def many_columns(size):
    header = ",".join(f"class {column}x" for column in range(size))
    return f"{header},label\n" + ("-0.5," * size + "0\n") * 2


def many_keys(size):
    return "\n".join(json.dumps({"a": -0.5, "b": 1.5, "label": row % 2, f"key {row}": "x"}) for row in range(size))


def long_name(size):
    return f"a,b{'_' * 100 * size}c,label\n-0.5,1.5,0\n2.5,0.5,1\n"


@pytest.mark.parametrize(("make", "suffix"), [(many_columns, "csv"), (many_keys, "jsonl"), (long_name, "csv")])
@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_time_is_linear_in_the_size_of_the_file(benchmark, make, suffix, tmp_path):
    def job(size):
        path = tmp_path / f"{size}.{suffix}"
        path.write_text(make(size))
        return lambda: read_scores(path, ScoreOptions(logits=True))

    seconds = side_by_side(benchmark, {"small": job(10_000), "large": job(40_000)}, rounds=1, clock=time.process_time)
    assert seconds["large"] <= 8 * seconds["small"]  # Linear growth gives 4, and quadratic growth 16.
