"""Export a calibrated model as one file, and keep the file only if running it gives what `predict_proba` does."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import nn
from torch.export import ExportedProgram

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step
from skprobe.common.atomic import written_whole
from skprobe.common.extras import require
from skprobe.common.torch_settings import usual_torch
from skprobe.messages import option
from skprobe.network.copies import working_copy
from skprobe.network.identity import text_reference
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.network.plan import tapped_network
from skprobe.network.verbalizer import as_recorded
from skprobe.provenance import Provenance
from skprobe.serving.agreement import check_exported
from skprobe.serving.example_inputs import DynamicAxes, dynamic_axes, example_inputs
from skprobe.serving.metadata import export_metadata
from skprobe.serving.model import CalibratedModel, named_outputs, noise_output
from skprobe.serving.program import save_program

# The file is checked on batches of these sizes. The first batch is also the one that is traced, so its size must not
# be 1, which torch.export would take for a constant.
_BATCH_SIZES = (3, 1, 5, 8)

Runner = Callable[[Inputs], dict[str, np.ndarray]]  # Runs an exported file, and returns its outputs by name.


@usual_torch()
def export_verified(
    calibrator: BaseEstimator, model: LoadedModel, path: str | os.PathLike[str], allow_other_weights: bool = False
) -> float:
    """Write a .onnx or .pt2 file, and return the largest difference of its probabilities from `predict_proba`."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"The format of {path.name} is not known. End the name in .onnx, or in .pt2 for torch.export.")
    if suffix == ".onnx":
        for library in ("onnx", "onnxscript", "onnxruntime"):
            require(library)

    served = CalibratedModel(model.module, calibrator, allow_other_weights=allow_other_weights).cpu()
    schema = last_step(calibrator).schema_
    provenance = schema.provenance
    if provenance.inputs is None:
        raise ValueError(
            "The calibrator was not fitted on a cache, so the model's inputs are not known. Fit it on a cache, or call "
            "torch.export yourself, with a skprobe.CalibratedModel and an example input."
        )
    # The expected outputs come from a second copy of the network, so that they share no state with the served one.
    network = as_recorded(working_copy(model.module), provenance).cpu()
    if not allow_other_weights:
        _check_same_code(model, network, provenance)

    with _without_warnings():
        axes = dynamic_axes(provenance, network)
    batches = [example_inputs(network, provenance, axes, n_rows, seed) for seed, n_rows in enumerate(_BATCH_SIZES)]
    metadata = export_metadata(served.class_names, provenance, model)
    tapped = tapped_network(network, provenance)

    with written_whole(path) as temporary, torch.no_grad():
        with _without_warnings():
            program = _traced(served, batches[0], axes)
            if suffix == ".onnx":
                run = _write_onnx(program, axes, metadata, temporary)
            else:
                run = _write_pt2(program, metadata, temporary)
        differences = []
        for inputs in batches:
            features, logits = tapped(*inputs.args, **inputs.kwargs)
            X = Activations(dict(zip(schema.block_sizes, features, strict=True)), logits)
            differences.append(check_exported(run(inputs), calibrator, X))
    return max(differences)


def _check_same_code(model: LoadedModel, network: nn.Module, provenance: Provenance) -> None:
    """Refuse a model that gives other outputs for the fixed texts or the fixed noise than it gave at extraction."""
    if provenance.text_reference is not None:
        provenance.check_text_reference(text_reference(model))
    if provenance.is_built_otherwise(noise_output(network, provenance)):
        raise ValueError(
            "The model is not built as the one that was calibrated, so no file was written. Build it as it was for the "
            f"extraction, or pass {option('allow_other_weights', True)}."
        )


def _traced(served: CalibratedModel, example: Inputs, axes: DynamicAxes) -> ExportedProgram:
    """Return the program that torch.export traces from the example, with `axes` left free to vary."""
    shapes = torch.export.ShapesCollection()
    for tensor, varying in zip(example.tensors(), axes.values(), strict=True):
        shapes[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    try:
        return torch.export.export(served, example.args, example.kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace this model with a varying batch size ({str(error).strip():.300}). "
            "Serve it from Python with skprobe.CalibratedModel."
        ) from error


def _write_pt2(program: ExportedProgram, metadata: dict[str, str], path: Path) -> Runner:
    """Write the program as a .pt2 file, and return a function that runs what was written."""
    save_program(program, metadata, path)
    with path.open("rb") as file:
        module = torch.export.load(file).module()

    def run(inputs: Inputs) -> dict[str, np.ndarray]:
        outputs = named_outputs(module(*inputs.args, **inputs.kwargs))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return run


def _write_onnx(program: ExportedProgram, axes: DynamicAxes, metadata: dict[str, str], path: Path) -> Runner:
    """Write the program as an ONNX file, and return a function that runs what was written."""
    # A model with a policy returns a dict, and torch keeps the keys of that dict as the context.
    output_names = program.call_spec.out_spec.context or ["logits"]
    converted = torch.onnx.export(
        program, input_names=list(axes), output_names=output_names, dynamo=True, verbose=False
    )
    assert converted is not None
    proto = converted.model_proto
    for value in (*proto.graph.input, *proto.graph.output):
        for axis, name in axes.get(value.name, {0: "batch"}).items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    for node in proto.graph.node:
        del node.metadata_props[:]  # These are stack traces, which hold paths of this computer.
    require("onnx").helper.set_model_props(proto, metadata)
    path.write_bytes(proto.SerializeToString())

    session = require("onnxruntime").InferenceSession(str(path), providers=["CPUExecutionProvider"])
    used_inputs = {entry.name for entry in session.get_inputs()}

    def run(inputs: Inputs) -> dict[str, np.ndarray]:
        named_inputs = zip(axes, inputs.tensors(), strict=True)
        arrays = {name: tensor.numpy() for name, tensor in named_inputs if name in used_inputs}
        return dict(zip(output_names, session.run(output_names, arrays), strict=True))

    return run


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide what the exporters warn and log about their own internals. The check of the file is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
