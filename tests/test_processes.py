"""A rank that dies during a fit, and cross-validation that is shared among workers. See also test_torchrun.py."""

import os
import signal
import subprocess
import sys

import joblib
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score

from extract import extract_activations
from skprobe import ProbeScalingCalibrator, load_cache
from skprobe.metrics import scorer
from tests.commands import free_port
from tests.synthetic import images, trained_cnn

# The command, but it reports how many rows this rank multiplies, and rank 1 dies at the step that DIE_AT names.
WATCHED = """
import os, signal, atexit
from skprobe.cli import app
from skprobe.probes.training.objective import CrossEntropy
sizes, slopes = [], CrossEntropy.slopes
def watched(self, log_p, positions):
    sizes.append(len(positions))
    if os.environ["RANK"] == "1" and len(sizes) == int(os.environ["DIE_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return slopes(self, log_p, positions)
CrossEntropy.slopes = watched
atexit.register(lambda: print("rows in a batch:", round(sum(sizes) / len(sizes))))
app()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    extract_activations(trained_cnn(), images(401, seed=2), folder / "holdout.h5")
    return folder


@pytest.mark.slow
def test_ranks_share_the_rows_and_a_killed_one_leaves_no_output(folder, tmp_path):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    command = [
        sys.executable,
        "-c",
        WATCHED,
        "fit",
        folder / "holdout.h5",
        "--device",
        "cpu",
        "-o",
        tmp_path / "out.h5",
    ]
    ranks = [
        subprocess.Popen(
            command, env={**os.environ, **group, "RANK": rank, "DIE_AT": "20"}, stdout=-1, stderr=-1, text=True
        )
        for rank in "01"
    ]
    try:
        (output, errors), _ = (rank.communicate(timeout=200) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, -signal.SIGKILL]
    assert "rows in a batch: 200" in output
    assert "error: Another rank stopped" in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_cross_validation_on_a_dask_cluster(folder):
    distributed = pytest.importorskip("distributed")
    X, y = load_cache(folder / "holdout.h5")
    expected = cross_val_score(ProbeScalingCalibrator(), X, y, cv=3, scoring=scorer("nll"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options)
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config(backend="dask"):
        with distributed.get_task_stream(client) as tasks:
            scores = cross_val_score(ProbeScalingCalibrator(), X, y, cv=3, scoring=scorer("nll"), n_jobs=2)
        assert tasks.data
        assert set(client.run(torch.get_num_threads).values()) == {1}
    assert_allclose(scores, expected, rtol=1e-4)


@pytest.mark.slow
def test_joblib_workers_share_the_cores(folder, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    X, y = load_cache(folder / "holdout.h5")
    threads = cross_val_score(
        ProbeScalingCalibrator(), X, y, cv=2, n_jobs=2, scoring=lambda *_: torch.get_num_threads()
    )
    assert threads.max() <= max(1, joblib.cpu_count() // 2)
