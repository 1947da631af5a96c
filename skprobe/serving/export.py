"""Export a calibrated model as one file, and keep it only if running that file matches `predict_proba`."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax
from torch import nn
from torch.export import ExportedProgram

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step, network_order, policy_of
from skprobe.common.atomic import written_whole
from skprobe.common.extras import require
from skprobe.common.torch_settings import usual_torch
from skprobe.network.answering import as_recorded
from skprobe.network.copies import working_copy
from skprobe.network.dropout import tapped_network
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.network.witness import witness_of
from skprobe.provenance import InputRecord, Provenance
from skprobe.serving.decisions import check_decisions
from skprobe.serving.metadata import export_metadata
from skprobe.serving.model import CalibratedModel, named_outputs, noise_output
from skprobe.serving.program import save_program

TOLERANCE = 1e-3
_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")

Axes = dict[str, dict[int, str]]  # For each input, the names of the axes whose size varies.
Runner = Callable[[Inputs], dict[str, np.ndarray]]  # Gives the outputs by name.


@usual_torch()
def export_verified(
    calibrator: Any, model: LoadedModel, path: str | os.PathLike[str], allow_other_weights: bool = False
) -> float:
    """Write a .onnx or .pt2 file, and give the largest difference of its probabilities from `predict_proba`."""
    path = Path(path)
    writers = {".onnx": _write_onnx, ".pt2": _write_program}
    if path.suffix.lower() not in writers:
        raise ValueError(f"The format of {path.name} is not known. End the name in .onnx, or in .pt2 for torch.export.")
    for library in ("onnx", "onnxscript", "onnxruntime") if path.suffix.lower() == ".onnx" else ():
        require(library)
    served = CalibratedModel(model.module, calibrator, allow_other_weights=allow_other_weights).cpu()
    provenance = last_step(calibrator).schema_.provenance
    if provenance.inputs is None:
        raise ValueError(
            "The calibrator was not fitted on a cache, so the model's inputs are not known. Fit it on one, or "
            "give CalibratedModel and an example to torch.export yourself."
        )
    if provenance.text_reference is not None and not allow_other_weights:
        provenance.check_text_reference(witness_of(model))
    network = as_recorded(working_copy(model.module), provenance).cpu()
    if not allow_other_weights and provenance.is_built_otherwise(noise_output(network, provenance)):
        raise ValueError(
            "The model is not built as the one that was calibrated, so no file was written. Mend it, or pass "
            "--allow-other-weights."
        )
    axes = _dynamic_axes(provenance)
    if any(1 in dynamic for dynamic in axes.values()) and not _takes_any_length(provenance, axes, network):
        axes = {name: {0: "batch"} for name in axes}
    trials = [_made_up(provenance, axes, network, n_rows, seed) for seed, n_rows in enumerate((3, 1, 5, 8))]
    metadata = export_metadata(served.class_names, provenance, model)
    reference = tapped_network(network, provenance)
    with written_whole(path) as temporary, torch.no_grad():
        with _quietly():
            run = writers[path.suffix.lower()](_program(served, trials[0], axes), axes, metadata, temporary)
        return max(_checked(run(inputs), calibrator, _activations(calibrator, reference, inputs)) for inputs in trials)


def _has_tokens(provenance: Provenance, entry: InputRecord) -> bool:
    """Whether this argument's second axis is a length that varies."""
    if entry["name"] in _TOKEN_ARGUMENTS:
        return all(tap["grid"] is not None or not tap["masked"] for tap in provenance.pooling or [])
    masked = [tap for tap in provenance.pooling or [] if tap["masked"] and tap["grid"] is not None]
    lengths = {
        other["shape"][0]
        for other in provenance.inputs or []
        if len(other["shape"]) == 1 and "float" not in other["dtype"]
    }
    return bool(masked) and bool(entry["shape"]) and entry["shape"][0] in lengths


def _dynamic_axes(provenance: Provenance) -> Axes:
    """By the name of each input, in order."""
    unnamed = sum(entry["name"] is None for entry in provenance.inputs or [])
    return {
        entry["name"] or ("input" if unnamed == 1 else f"input{place}"): {0: "batch"}
        | ({1: "length"} if _has_tokens(provenance, entry) else {})
        for place, entry in enumerate(provenance.inputs or [])
    }


def _takes_any_length(provenance: Provenance, axes: Axes, model: nn.Module) -> bool:
    """A model that adds a whole table of positions to its tokens does not."""
    try:
        with torch.no_grad(), _quietly():
            for inputs in (_made_up(provenance, axes, model, 2, seed) for seed in range(2)):
                model(*inputs.args, **inputs.kwargs)
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


def _made_up(provenance: Provenance, axes: Axes, model: nn.Module, n_rows: int, seed: int) -> Inputs:
    """Seeded inputs of the recorded shapes. Texts get another length for each seed, and some padding."""
    random, args, kwargs = torch.Generator().manual_seed(seed), [], {}
    vocabulary = next((m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)), 2)
    for entry, dynamic in zip(provenance.inputs or [], axes.values(), strict=True):
        name, shape, dtype = entry["name"] or "", [n_rows, *entry["shape"]], getattr(torch, entry["dtype"])
        if 1 in dynamic:
            shape[1] = min(max(shape[1], 7), 16) - seed
        if len(shape) == 2 and (name.endswith("mask") or dtype == torch.bool):
            # Every row has both values, so it has real tokens whichever of them marks the padding.
            real = torch.arange(shape[1]) < (shape[1] - 1 - torch.arange(n_rows)[:, None]).clamp(min=1)
            tensor = ~real if "pad" in name else real
        elif dtype.is_floating_point:
            tensor = torch.rand(shape, generator=random) if seed % 2 else torch.randn(shape, generator=random)
        elif name == "token_type_ids":
            tensor = torch.zeros(shape)
        else:
            tensor = torch.randint(vocabulary // 2, vocabulary, shape, generator=random)
        if name:
            kwargs[name] = tensor.to(dtype)
        else:
            args.append(tensor.to(dtype))
    if {"input_ids", "attention_mask"} <= kwargs.keys():
        _end_texts(kwargs["input_ids"], kwargs["attention_mask"], getattr(model, "config", None))
    return Inputs(tuple(args), kwargs)


def _end_texts(ids: torch.Tensor, mask: torch.Tensor, config: Any) -> None:
    """An encoder-decoder classifier reads the end-of-text token, so each row needs exactly one."""
    if getattr(config, "is_encoder_decoder", False):
        ids[ids == config.eos_token_id] -= 1
        ids[torch.arange(len(ids)), mask.sum(1).long() - 1] = config.eos_token_id


def _program(served: CalibratedModel, example: Inputs, axes: Axes) -> ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for tensor, dynamic in zip(example.tensors(), axes.values(), strict=True):
        shapes[tensor] = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
    try:
        return torch.export.export(served, example.args, example.kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace this model with a varying batch size ({str(error).strip():.300}). "
            "Serve it from Python with skprobe.CalibratedModel."
        ) from error


def _write_program(program: ExportedProgram, axes: Axes, metadata: dict[str, str], path: Path) -> Runner:
    save_program(program, metadata, path)
    with path.open("rb") as saved:
        module = torch.export.load(saved).module()

    def run(inputs: Inputs) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in named_outputs(module(*inputs.args, **inputs.kwargs)).items()}

    return run


def _write_onnx(program: ExportedProgram, axes: Axes, metadata: dict[str, str], path: Path) -> Runner:
    names = program.call_spec.out_spec.context or ["logits"]  # The keys, where the model returns a dict.
    converted = torch.onnx.export(program, input_names=list(axes), output_names=names, dynamo=True, verbose=False)
    assert converted is not None
    proto = converted.model_proto
    for value in (*proto.graph.input, *proto.graph.output):
        for axis, name in axes.get(value.name, {0: "batch"}).items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    for node in proto.graph.node:  # Stack traces, with this computer's paths in them.
        del node.metadata_props[:]
    require("onnx").helper.set_model_props(proto, metadata)
    path.write_bytes(proto.SerializeToString())
    session = require("onnxruntime").InferenceSession(str(path), providers=["CPUExecutionProvider"])
    taken = {entry.name for entry in session.get_inputs()}

    def run(inputs: Inputs) -> dict[str, np.ndarray]:
        feed = {name: tensor.numpy() for name, tensor in zip(axes, inputs.tensors(), strict=True) if name in taken}
        return dict(zip(names, session.run(names, feed), strict=True))

    return run


def _activations(calibrator: Any, reference: nn.Module, inputs: Inputs) -> Activations:
    features, logits = reference(*inputs.args, **inputs.kwargs)
    return Activations(dict(zip(last_step(calibrator).schema_.block_sizes, features, strict=True)), logits)


def _checked(outputs: dict[str, np.ndarray], calibrator: Any, X: Activations) -> float:
    """Hold the file's outputs to the estimator's own, and give the largest difference in probability."""
    expected = np.asarray(calibrator.predict_log_proba(X))
    gap = _difference(outputs["logits"], expected[:, network_order(calibrator)])
    if (policy := policy_of(calibrator)) is not None:
        check_decisions(outputs, policy, X)
    return gap


def _difference(logits: np.ndarray, expected: np.ndarray) -> float:
    found = log_softmax(logits.astype(np.float64), axis=1)
    gap = float(np.abs(np.exp(found) - np.exp(expected)).max())
    # Made-up inputs can saturate the probabilities, which would hide a fault. Their logarithms cannot.
    if not (gap <= TOLERANCE and np.allclose(found, expected, rtol=TOLERANCE, atol=20 * TOLERANCE)):
        raise ValueError(
            f"The exported model differs from predict_proba: by {gap:.2g} in probability, and "
            f"{np.abs(found - expected).max():.2g} in its logarithm. No file was kept. Try the other format, or "
            "serve it from Python with skprobe.CalibratedModel."
        )
    return gap


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn and log at length about their own internals. The check afterwards is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
