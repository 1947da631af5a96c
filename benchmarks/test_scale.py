"""Memory and time on large synthetic caches, each job in a process of its own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from skprobe.common.arrays import row_chunks
from skprobe.messages import size_text
from skprobe.schema import Schema
from skprobe.storage.cache.layout import block_key, schema_to_json
from skprobe.storage.cache.writer import CacheWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

MEASURED = """
import json, re, resource, time
if {cap}:
    resource.setrlimit(resource.RLIMIT_DATA, ({cap}, {cap}))
from sklearn.frozen import FrozenEstimator
from skprobe import LinearProbes, ProbeScalingCalibrator, compare, load_cache
started = time.perf_counter()
{code}
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([time.perf_counter() - started, peak, result]))
"""


def measure(code, folder, cap=0):
    """The seconds, the peak resident bytes and the `result` of some code, on the CPU."""
    command = [sys.executable, "-c", MEASURED.format(code=code, cap=cap)]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def make_cache(tmp_path):
    def make(name, n_rows, n_blocks, width, n_classes, seed, signal=1.0):
        schema = Schema({f"block{depth}": width for depth in range(n_blocks)}, n_classes)
        datasets = {block_key(block): [[width], "<f2"] for block in schema.block_sizes}
        datasets |= {"logits": [[n_classes], "<f4"], "labels": [[], "<i8"]}
        writer = CacheWriter.create(tmp_path / name, {**schema_to_json(schema), "n_rows": n_rows, "datasets": datasets})
        torch.manual_seed(0)
        centres = torch.randn(n_blocks, n_classes, width) * signal / width**0.5
        torch.manual_seed(seed)
        for rows in row_chunks(n_rows, n_blocks * width + n_classes):
            y = torch.randint(n_classes, (rows.stop - rows.start,))
            logits = 4 * (torch.randn(len(y), n_classes) + np.log(n_classes) ** 0.7 * torch.eye(n_classes)[y])
            blocks = (centres[:, y] + torch.randn(n_blocks, len(y), width)).half().numpy()
            writer.append(dict(zip(datasets, [*blocks, logits.numpy(), y.numpy()], strict=True)))
        writer.finish()
        return (tmp_path / name).stat().st_size

    yield make
    for file in tmp_path.glob("*.h5"):
        file.unlink()


FIT = """
probes = FrozenEstimator(LinearProbes().fit(*load_cache("{}")))
result = float(ProbeScalingCalibrator(probes=probes).fit(*load_cache("holdout.h5")).weights_[:-1].sum())
"""


def test_a_cache_four_times_the_memory_cap(make_cache, tmp_path, report):
    cap, n_rows = 1_550_000_000, 38_000  # Importing a CUDA build of torch claims nearly 1 GB of it.
    make_cache("holdout.h5", 5000, 8, 1024, 10, seed=1)
    make_cache("small.h5", n_rows, 8, 1024, 10, seed=2)
    size = make_cache("large.h5", 10 * n_rows, 8, 1024, 10, seed=3)
    small = sorted(measure(FIT.format("small.h5"), tmp_path, cap) for _ in range(3))[1]  # A short run is noisy.
    large = measure(FIT.format("large.h5"), tmp_path, cap)
    report(
        f"a cache of {size_text(size)} under a cap of {size_text(cap)}: {large[0]:.1f} s, peak {size_text(large[1])}; "
        f"a tenth of the rows: {small[0]:.1f} s, peak {size_text(small[1])}; time grows {large[0] / small[0]:.1f}x"
    )
    assert size >= 4 * cap > 4 * large[1]
    assert large[2] > 0.5
    assert large[0] <= 11 * small[0]
    assert large[1] - small[1] <= 9 * n_rows * 200  # A row of the cache is 16 kB.


def test_a_block_of_100_000_features(make_cache, tmp_path, report):
    make_cache("holdout.h5", 1000, 1, 100_000, 10, seed=1, signal=6)
    make_cache("wide.h5", 5000, 1, 100_000, 10, seed=2, signal=6)
    seconds, peak, weight = measure(FIT.format("wide.h5"), tmp_path)
    report(f"{seconds:.1f} s, peak {size_text(peak)}; a square float32 matrix would take 40 GB")
    assert peak < 3e9
    assert weight > 0.1


def test_imagenets_shape(make_cache, tmp_path, report):
    for seed, (name, n_rows) in enumerate({"train.h5": 20_000, "holdout.h5": 50_000, "test.h5": 50_000}.items(), 1):
        make_cache(name, n_rows, 16, 32, 1000, seed)
    code = """
found = compare(*load_cache("holdout.h5"), train=load_cache("train.h5"), test=load_cache("test.h5"))
result = [found.verdict, found.scores["test"]["probe"]["fit_seconds"]]
"""
    seconds, peak, (verdict, fit_seconds) = measure(code, tmp_path)
    report(f"compare of all methods: {seconds:.0f} s ({fit_seconds:.0f} s for probes and beta), peak {size_text(peak)}")
    assert verdict == "better"
    assert peak < 4e9
