"""Trace a calibrated model with torch.export, leaving some axes of its inputs free."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.export import ExportedProgram

from skprobe.network.inputs import Inputs
from skprobe.serving.axes import FileInput
from skprobe.serving.model import CalibratedModel

_NO_LIMIT = 2**31 - 2  # Larger bounds come from the types of torch's indices, and not from the model.


def traced(served: CalibratedModel, batch: Inputs, inputs: Sequence[FileInput]) -> ExportedProgram:
    """Return the program that torch.export traces from the batch, with the free axes of `inputs` left to vary.

    The batch must have several rows, because torch.export takes a size of 1 for a constant.
    """
    batch = batch.map(torch.clone)
    served = _declaring(served, batch.kwargs)
    shapes = torch.export.ShapesCollection()
    for tensor, described in zip(batch.tensors(), inputs, strict=True):
        shapes[tensor] = dict.fromkeys(described.free_axes, torch.export.Dim.DYNAMIC)
    try:
        return torch.export.export(served, batch.args, batch.kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        free = " and ".join(dict.fromkeys(name for described in inputs for name in described.free_axes.values()))
        cause = " ".join(str(error).split())
        if "specialized" in cause:  # The rest of torch's message is advice on its own arguments.
            cause = "its code depends on one size"
        raise ValueError(
            f"torch.export cannot trace this model with a varying {free} size ({cause:.300}). "
            "Serve it from Python with skprobe.CalibratedModel."
        ) from error


def _declaring(served: CalibratedModel, names: Iterable[str]) -> CalibratedModel:
    """Return a shallow copy whose signature lists these keyword arguments, even those that `**kwargs` takes.

    torch.export writes checks of the inputs' sizes into the program, and they fail on an input that is not listed.
    """
    declared = served._signature.parameters
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names if name not in declared]
    parameters = sorted([*declared.values(), *added], key=lambda parameter: parameter.kind)
    duplicate = copy.copy(served)
    duplicate._signature = inspect.Signature(parameters)
    return duplicate


@contextmanager
def recurrence_as_loops(is_needed: bool) -> Iterator[None]:
    """Let an LSTM or a GRU be traced for any length. By default, torch.export unrolls it for one.

    torch has no public name for this, and its earlier versions lack it. Their files fix the length, and say so.
    """
    with ExitStack() as stack:
        if is_needed:
            with suppress(ImportError, AttributeError):
                from torch.export import _patches

                stack.enter_context(_patches.register_lstm_while_loop_decomposition())
                stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def largest_sizes(program: ExportedProgram, inputs: Sequence[FileInput]) -> dict[str, int]:
    """Return the largest size for which the program holds, by the name of each free axis that has such a limit."""
    names = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    limits: dict[str, int] = {}
    for tensor, described in zip(tensors, inputs, strict=True):
        for axis, name in described.free_axes.items():
            size = tensor.shape[axis]
            bounds = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            if bounds is not None and bounds.upper < limits.get(name, _NO_LIMIT):
                limits[name] = int(bounds.upper)
    return limits
