"""Run an exported file as its user would."""

import pytest
import torch


def run_exported(path, inputs):
    """Return the logits of an exported file, for an array or a dict of arrays."""
    named = isinstance(inputs, dict)
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        logits = module(**{k: torch.tensor(v) for k, v in inputs.items()}) if named else module(torch.tensor(inputs))
        return logits.detach().numpy()
    session = pytest.importorskip("onnxruntime").InferenceSession(str(path))
    return session.run(["logits"], inputs if named else {"input": inputs})[0]
