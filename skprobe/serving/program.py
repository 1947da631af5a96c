"""Write a .pt2 file that runs on whichever device it is moved to, and says nothing of this computer.

Tracing records "cpu" wherever code made a tensor beside another, or cast one. Each such node is rewritten to follow
the program's input instead.
"""

import io
import operator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

_aten = torch.ops.aten
_BESIDE = {
    _aten.empty.memory_format: _aten.new_empty.default,
    _aten.zeros.default: _aten.new_zeros.default,
    _aten.ones.default: _aten.new_ones.default,
    _aten.full.default: _aten.new_full.default,
}
_RANGES = (_aten.arange.default, _aten.arange.start)


def save_program(program: ExportedProgram, metadata: dict[str, str], path: Path) -> None:
    """It changes the program."""
    signature = program.graph_signature
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            inputs = [node for node in module.graph.find_nodes(op="placeholder") if _is_tensor(node)]
            anchors = [node for node in inputs if node.name in signature.user_inputs] or inputs
            if anchors:
                _unpin(module.graph, anchors[0], set(signature.inputs_to_lifted_tensor_constants))
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
            module.recompile()
    archive = io.BytesIO()  # torch aborts the process if a write to a file fails.
    torch.export.save(program, archive, extra_files=metadata)
    path.write_bytes(archive.getbuffer())


def _unpin(graph: fx.Graph, anchor: fx.Node, constants: set[str]) -> None:
    """Make every node give its result on the device of `anchor`."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            for source in node.all_input_nodes:
                if source.op == "placeholder" and source.name in constants:  # Module.to does not move these.
                    moved = _added(node, _aten.type_as.default, source, _like(source, anchor, node))
                    node.replace_input_with(source, moved)
            if node.target is _aten.to.device:
                _become(node, _aten.to.dtype, node.args[0], *node.args[2:], **node.kwargs)
            elif node.kwargs.get("device") is not None:
                node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
                if not (node.args and _is_tensor(node.args[0])):
                    _make_beside(node, anchor)


def _make_beside(node: fx.Node, anchor: fx.Node) -> None:
    """For a node that makes a tensor from no other."""
    dtype = node.meta["val"].dtype
    if node.target in _BESIDE:
        _become(node, _BESIDE[node.target], anchor, *node.args, dtype=dtype)
    elif node.target is _aten.scalar_tensor.default:
        _become(node, _aten.new_full.default, anchor, [], *node.args, dtype=dtype)
    elif node.target in _RANGES and dtype == torch.int64 and all(map(_is_integer, node.args)):
        start, stop = (0, *node.args)[-2:]
        length = stop if start == 0 else _difference(node, stop, start)
        ones = _added(node, _aten.new_ones.default, anchor, [length], dtype=dtype)
        from_zero = _added(node, _aten.sub.Tensor, _added(node, _aten.cumsum.default, ones, 0), 1)
        _become(node, _aten.add.Tensor, from_zero, start)
    else:  # Made on the default device, and then copied.
        made = node.graph.node_copy(node)
        _become(node, _aten.type_as.default, made, _like(node, anchor, node))


def _like(source: fx.Node, anchor: fx.Node, user: fx.Node) -> fx.Node:
    """An empty tensor of the type of `source`, on the device of `anchor`."""
    return _added(user, _aten.new_empty.default, anchor, [0], dtype=source.meta["val"].dtype)


def _difference(user: fx.Node, stop: Any, start: Any) -> Any:
    is_fixed = isinstance(stop, int) and isinstance(start, int)
    return stop - start if is_fixed else _added(user, operator.sub, stop, start)


def _added(user: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node for `user`, with the example value that saving needs."""
    node = user.graph.call_function(target, args, kwargs)
    examples = fx.map_arg(args, lambda arg: arg.meta["val"])
    node.meta = {**user.meta, "val": target(*examples, **kwargs)}
    return node


def _become(node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> None:
    """In place, as the program knows its outputs by their nodes' names."""
    node.target = target
    node.args = args
    node.kwargs = kwargs


def _is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("val"), torch.Tensor)


def _is_integer(value: Any) -> bool:
    return isinstance(value.meta["val"] if isinstance(value, fx.Node) else value, int | torch.SymInt)
