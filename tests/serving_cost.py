"""The calibrator that costs the most to serve, and a count of the operations that a model runs."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from extract import extract_activations
from skprobe import CalibratedModel, ProbeScalingCalibrator


def dearest_calibrator(model, inputs, n_classes, probes=None):
    """Return a calibrator for the model that has seen every class, gives every probe weight, and can fade rows."""
    X, _ = extract_activations(model, (inputs, None), progress=False)
    random = np.random.default_rng(0)
    n_rows = max(2 * n_classes, 1000)
    store = X.store
    store.arrays = {key: random.standard_normal((n_rows, a.shape[1]), np.float32) for key, a in store.arrays.items()}
    store.n_rows = n_rows
    calibrator = ProbeScalingCalibrator(probes=probes, alpha=0).fit(X, np.arange(n_rows) % n_classes)
    calibrator.weights_[:] = 0.1
    assert calibrator.fade_ is not None
    return calibrator


def with_every_probe(model, inputs, n_classes, probes=None):
    return CalibratedModel(model, dearest_calibrator(model, inputs, n_classes, probes))


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and operation is not torch.ops.aten.empty.memory_format
        return operation(*args, **(kwargs or {}))


def count_operations(model, *inputs):
    """Count the operations that compute something. Views and allocations launch nothing on a GPU."""
    with torch.no_grad():
        model(*inputs)
        with _Counter() as counter:
            model(*inputs)
    return counter.count
