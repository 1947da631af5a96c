"""Write a traced program as an ONNX file, and run that file."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.export import ExportedProgram

from skprobe.common.extras import require
from skprobe.network.inputs import Inputs
from skprobe.serving.axes import FileInput, named_tensors

# An ONNX file is one message of protobuf, which holds at most 2 GiB. This leaves 64 MiB of that for the graph.
MAX_WEIGHT_BYTES = 2**31 - 2**26


def save_onnx(program: ExportedProgram, inputs: Sequence[FileInput], metadata: dict[str, str], path: Path) -> None:
    """Write the program to `path`. Weights that are too large for it go to a second file, which adds ".data"."""
    # A model with a policy returns a dict, and torch keeps the keys of that dict as the context.
    output_names = program.call_spec.out_spec.context or ["logits"]
    by_name = {described.name: described for described in inputs}
    try:
        converted = torch.onnx.export(
            program, input_names=list(by_name), output_names=output_names, dynamo=True, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())  # torch's own message is advice on reporting a bug.
        raise ValueError(
            f"torch cannot convert this model to ONNX ({cause:.300}). End the file's name in .pt2, which needs no "
            "conversion, or serve the model from Python with skprobe.CalibratedModel."
        ) from error
    assert converted is not None
    ir = require("onnxscript").ir
    model = converted.model
    for value in model.graph.inputs:
        value.shape = ir.Shape(by_name[value.name or ""].shape)
    for value in model.graph.outputs:
        value.shape = ir.Shape(["batch", *(value.shape or [])[1:]])
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # These are stack traces, which hold paths of this computer.
    model.metadata_props.clear()
    model.metadata_props.update(metadata)

    weights = [value.const_value for value in model.graph.initializers.values()]
    is_too_large = sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_WEIGHT_BYTES
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_too_large else None)


def load_onnx(path: Path) -> Callable[[Inputs], dict[str, np.ndarray]]:
    """Return a function that runs the file on a batch, and returns its outputs by name."""
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # A failure is raised, and need not also be logged.
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    input_names = [entry.name for entry in session.get_inputs()]
    output_names = [entry.name for entry in session.get_outputs()]

    def run(inputs: Inputs) -> dict[str, np.ndarray]:
        tensors = named_tensors(inputs)
        arrays = {name: tensors[name].numpy() for name in input_names}
        return dict(zip(output_names, session.run(output_names, arrays), strict=True))

    return run
