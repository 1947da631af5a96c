"""Write a .pt2 file that runs on whichever device it is moved to, and that holds no path of this computer.

Tracing records the device "cpu" wherever the model's code made a new tensor or cast one. Such a node of the graph would
keep its result on the CPU after the program is moved. So each is rewritten to take its device from an input of the
program, which this module calls the anchor.
"""

import io
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from skprobe.network.inputs import Inputs, mapped
from skprobe.serving.model import named_outputs

_aten = torch.ops.aten
# For each operation that makes a tensor on a named device, the operation that makes it on another tensor's device.
_NEW_TENSOR_OPERATIONS = {
    _aten.empty.memory_format: _aten.new_empty.default,
    _aten.zeros.default: _aten.new_zeros.default,
    _aten.ones.default: _aten.new_ones.default,
    _aten.full.default: _aten.new_full.default,
}
_RANGES_WITHOUT_STEP = (_aten.arange.default, _aten.arange.start)


def save_program(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    """Rewrite the program in place so that it holds no device, path or input, and save it with `metadata`."""
    signature = program.graph_signature
    constants = set(signature.inputs_to_lifted_tensor_constants)
    for module in program.graph_module.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        inputs = [node for node in module.graph.find_nodes(op="placeholder") if _is_tensor(node)]
        user_inputs = [node for node in inputs if node.name in signature.user_inputs]
        anchors = user_inputs or inputs  # A nested graph may have other names for its inputs.
        if anchors:
            _follow_device(module.graph, anchors[0], constants)
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
        module.recompile()
    # torch saves the inputs that it traced with, which may be the user's own rows.
    program.example_inputs = mapped(program.example_inputs, torch.zeros_like)
    # The archive is built in memory, because torch aborts the process if its own write to a file fails.
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files=metadata)
    path.write_bytes(archive.getbuffer())


def load_program(path: Path) -> Callable[[Inputs], dict[str, np.ndarray]]:
    """Return a function that runs the file on a batch, and returns its outputs by name."""
    with path.open("rb") as file:
        module = torch.export.load(file).module()

    def run(inputs: Inputs) -> dict[str, np.ndarray]:
        outputs = named_outputs(module(*inputs.args, **inputs.kwargs))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return run


def _follow_device(graph: fx.Graph, anchor: fx.Node, constants: set[str]) -> None:
    """Make every node give its result on the device of `anchor`. `constants` names the inputs that are constants."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            for source in node.all_input_nodes:
                if source.op == "placeholder" and source.name in constants:  # Module.to does not move a constant.
                    template = _empty_on_device(source, anchor, node)
                    moved = _insert_node(node, _aten.type_as.default, source, template)
                    node.replace_input_with(source, moved)
            if node.target is _aten.to.device:
                tensor, _device, *others = node.args
                _rewrite_node(node, _aten.to.dtype, tensor, *others, **node.kwargs)
            elif node.kwargs.get("device") is not None:
                node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
                follows_its_argument = bool(node.args) and _is_tensor(node.args[0])
                if not follows_its_argument:
                    _create_on_device(node, anchor)


def _create_on_device(node: fx.Node, anchor: fx.Node) -> None:
    """Rewrite a node that makes a tensor from no other tensor, so that it makes it on the device of `anchor`."""
    dtype = node.meta["val"].dtype
    if node.target in _NEW_TENSOR_OPERATIONS:
        _rewrite_node(node, _NEW_TENSOR_OPERATIONS[node.target], anchor, *node.args, dtype=dtype)
    elif node.target is _aten.scalar_tensor.default:
        _rewrite_node(node, _aten.new_full.default, anchor, [], *node.args, dtype=dtype)
    elif node.target in _RANGES_WITHOUT_STEP and dtype == torch.int64 and all(map(_is_integer, node.args)):
        _rewrite_range(node, anchor)
    else:  # Any other tensor is made on the default device, and then copied.
        made = node.graph.node_copy(node)
        _rewrite_node(node, _aten.type_as.default, made, _empty_on_device(node, anchor, node))


def _rewrite_range(node: fx.Node, anchor: fx.Node) -> None:
    """Rewrite `arange(start, stop)` as `anchor.new_ones(stop - start).cumsum(0) - 1 + start`."""
    start = node.args[0] if len(node.args) == 2 else 0
    stop = node.args[-1]
    if start == 0:
        length = stop
    elif isinstance(start, int) and isinstance(stop, int):
        length = stop - start
    else:
        length = _insert_node(node, operator.sub, stop, start)
    ones = _insert_node(node, _aten.new_ones.default, anchor, [length], dtype=torch.int64)
    from_one = _insert_node(node, _aten.cumsum.default, ones, 0)
    from_zero = _insert_node(node, _aten.sub.Tensor, from_one, 1)
    _rewrite_node(node, _aten.add.Tensor, from_zero, start)


def _empty_on_device(source: fx.Node, anchor: fx.Node, user: fx.Node) -> fx.Node:
    """Insert a node that gives an empty tensor with the type of `source`, on the device of `anchor`."""
    return _insert_node(user, _aten.new_empty.default, anchor, [0], dtype=source.meta["val"].dtype)


def _insert_node(user: fx.Node, target: Callable[..., object], *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call of `target` whose result `user` needs. The new node gets an example value, which saving needs."""
    node = user.graph.call_function(target, args, kwargs)
    example_args = fx.map_arg(args, lambda arg: arg.meta["val"])
    node.meta = {**user.meta, "val": target(*example_args, **kwargs)}
    return node


def _rewrite_node(node: fx.Node, target: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Make the node call `target` instead. It is changed in place, because the program finds its outputs by name."""
    node.target = target
    node.args = args
    node.kwargs = kwargs


def _is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("val"), torch.Tensor)


def _is_integer(value: object) -> bool:
    if isinstance(value, fx.Node):
        value = value.meta["val"]
    return isinstance(value, int | torch.SymInt)
