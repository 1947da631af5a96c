"""Extraction on a GPU, beside a bare forward pass that is fed from the same host arrays."""

import numpy as np
import pytest
import torch

from benchmarks.timing import side_by_side
from extract import extract_activations

pytestmark = pytest.mark.gpu

N_ROWS = 16_384
BATCH_SIZE = 256


@pytest.mark.parametrize("name", ["cache.h5", None], ids=["to a cache", "in memory"])
def test_extraction_beside_a_bare_forward_pass(name, tmp_path, benchmark, report):
    model = pytest.importorskip("timm").create_model("resnet18").eval().cuda()
    X = np.random.default_rng(0).random((768, 3, 224, 224), np.float32)[np.arange(N_ROWS) % 768]

    def bare():
        with torch.inference_mode():
            return torch.cat([model(batch.cuda()) for batch in torch.from_numpy(X).split(BATCH_SIZE)]).cpu()

    def extract():
        out = name and tmp_path / name
        extract_activations(model, (X, None), out, batch_size=BATCH_SIZE, device="cuda", force=True, progress=False)

    seconds = side_by_side(benchmark, {"bare": bare, "extract": extract}, rounds=3)
    ratio = seconds["extract"] / seconds["bare"]
    report(f"{ratio:.3f}x: {N_ROWS / seconds['extract']:,.0f} images a second against {N_ROWS / seconds['bare']:,.0f}")
    assert ratio <= 1.3
