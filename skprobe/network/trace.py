"""Follow one forward pass, and record which modules ran and how the signal flowed between them.

The *signal* is every floating-point tensor that is computed from the model's first input. For a model of token ids, it
starts at the first embedding. Masks, positions and weights are not part of it.

The signal is lost where it passes through complex numbers, integers, numpy or TorchScript. If it then never reaches the
model's result, the pass is followed again, and the signal is taken up at the next layer after each such gap.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.pooling import raw_block

# These sets hold the names of torch functions, without leading or trailing underscores.
ACTIVATIONS = {
    "celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "prelu", "relu", "relu6", "selu",
    "sigmoid", "silu", "softplus", "tanh",
}  # fmt: skip
_CONVOLUTIONS = {f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)}
_LINEAR = {"linear", "addmm", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_PRODUCTS = {"matmul", "mm", "einsum"}  # These are linear layers when just one factor carries the signal.
_EMBEDDINGS = {"embedding", "embedding_bag"}
_INDEXING = {"getitem", "setitem", "index_select"}
_AXIS_REORDERINGS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims"}
# The plain function that each quantized function stands for.
_QUANTIZED = {
    **dict.fromkeys(["linear_relu", "linear_dynamic", "linear_relu_dynamic", "linear_dynamic_fp16"], "linear"),
    **{f"conv{n}d_{kind}": f"conv{n}d" for n in (1, 2, 3) for kind in ("relu", "dynamic")},
    **{f"quantized_{name}": name for name in ("lstm", "gru")},
    **{f"{name}_byte": name for name in _EMBEDDINGS},
}


@dataclass
class Operation:
    """One call of a torch function on the signal. Operations are referred to by their index in the trace."""

    name: str
    sources: list[int]  # The operations that produced its arguments.
    is_layer: bool = False  # It applies weights, as a convolution or a linear layer does.


@dataclass
class Call:
    """One call of a module. It ran the operations from `start` up to, but not including, `stop`."""

    name: str
    number: int  # This is 1 for the module's first call.
    module: nn.Module
    start: int
    stop: int = 0
    children: list["Call"] = field(default_factory=list)
    shape: tuple[int, ...] | None = None  # The shape of its output, if that can be pooled.
    producer: int | None = None  # The operation that produced its output.
    channel_axis: int | None = None
    is_packed: bool = False  # It returned a PackedSequence.
    needs_sorted_rows: bool = False  # It returned sequences that were packed with no record of their order.

    @property
    def label(self) -> str:
        """The name of the call as a block: "relu" for the module's first call, and "relu#2" for its second."""
        return self.name if self.number == 1 else f"{self.name}#{self.number}"

    def walk(self) -> Iterator["Call"]:
        """Yield all the calls inside this one, in the order in which they ended."""
        for child in self.children:
            yield from child.walk()
            yield child


class _Source(NamedTuple):
    """What is known of a tensor of the signal."""

    producer: int
    channel_axis: int | None


@dataclass
class Trace:
    """The record of one forward pass."""

    root: Call  # The call of the model itself.
    operations: list[Operation]
    n_rows: int
    result: object  # What the model returned.
    row_permutations: list[int]  # How many operations had run, at each time that the model reordered the rows.
    signal: WeakIdKeyDictionary  # The `_Source` of each tensor of the signal that still exists.

    def producer_of(self, tensor: Tensor) -> int | None:
        """Return the operation that produced a tensor of the result, or None if the tensor is not of the signal."""
        return self.signal[tensor].producer if tensor in self.signal else None

    def channel_axis_of(self, tensor: Tensor) -> int | None:
        """Return the axis that holds the channels of a tensor of the result, or None if that is not known."""
        return self.signal[tensor].channel_axis if tensor in self.signal else None

    def ending_in(self, tensor: Tensor) -> "Trace":
        """Return the trace as it would be if the model had returned this tensor of its result alone."""
        return replace(self, root=replace(self.root, producer=self.producer_of(tensor)), result=tensor)


def trace(model: nn.Module, inputs: Inputs, may_bridge_gaps: bool = True) -> Trace:
    """Run the model on `inputs`, and return the record of that pass."""
    traced = _follow(model, inputs, bridges_gaps=False)
    results = [tensor for tensor in tensors_in(traced.result) if tensor.is_floating_point()]
    if may_bridge_gaps and results and not any(tensor in traced.signal for tensor in results):
        return _follow(model, inputs, bridges_gaps=True)
    return traced


def _follow(model: nn.Module, inputs: Inputs, bridges_gaps: bool) -> Trace:
    """Trace one pass. If `bridges_gaps`, a layer that gets no signal is taken to read the latest operation."""
    flow = _SignalFlow(next(inputs.tensors()), len(inputs), bridges_gaps)
    names = {module: name for name, module in model.named_modules()}
    n_calls: Counter[str] = Counter()
    outside = Call("", 1, model, 0)  # This is the parent of the model's own call.
    running = [outside]

    def enter(module: nn.Module, args: object) -> None:
        name = names[module]
        n_calls[name] += 1
        running.append(Call(name, n_calls[name], module, len(flow.operations)))

    def leave(module: nn.Module, args: object, output: object) -> None:
        call = running.pop()
        if isinstance(module, nn.Linear) and not any(step.is_layer for step in flow.operations[call.start :]):
            flow.record("linear", list(tensors_in(args)), output)  # A quantizer's own kernel did the work.
        call.stop = len(flow.operations)
        _record_output(call, output, flow.signal)
        running[-1].children.append(call)

    hookable = [module for module in names if not isinstance(module, torch.jit.ScriptModule)]
    handles = [module.register_forward_pre_hook(enter) for module in hookable]
    handles += [module.register_forward_hook(leave) for module in hookable]
    try:
        with torch.no_grad(), flow:
            result = model(*inputs.args, **inputs.kwargs)
    finally:
        for handle in handles:
            handle.remove()
    own_parameters = {id(parameter) for parameter in model.parameters()}
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())  # Such weights are new in each call.
    if flow.used_parameters - own_parameters and not is_offloaded:
        raise ValueError(
            "The model uses weights that it does not own, perhaps through a lambda or a global. Make every "
            "layer an attribute, a Sequential or a ModuleList of the model, and call it from forward."
        )
    return Trace(outside.children[0], flow.operations, len(inputs), result, flow.row_permutations, flow.signal)


def _record_output(call: Call, output: object, signal: WeakIdKeyDictionary) -> None:
    """Fill in the fields of a call that describe its output."""
    block = raw_block(output)
    if isinstance(block, PackedSequence):
        call.shape = (int(block.batch_sizes[0]), block.data.shape[1:].numel())
        call.is_packed = True
        call.needs_sorted_rows = block.unsorted_indices is None
        if block.data in signal:
            call.producer = signal[block.data].producer
    elif block is not None and not block.is_nested:
        call.shape = tuple(block.shape)
        if block in signal:
            call.producer, call.channel_axis = signal[block]


class _SignalFlow(TorchFunctionMode):
    """A context that follows the signal through every torch function, and the axis that its channels lie on."""

    def __init__(self, first_input: Tensor, n_rows: int, bridges_gaps: bool) -> None:
        super().__init__()
        self._bridges_gaps = bridges_gaps
        self.n_rows = n_rows
        self.operations = [Operation("input", [])]
        self.row_permutations: list[int] = []
        self.used_parameters: set[int] = set()  # The ids of the parameters that layers have applied.
        self.signal = WeakIdKeyDictionary()
        self._has_started = first_input.is_floating_point()
        if self._has_started:
            self.signal[first_input] = _Source(0, None)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        name = _QUANTIZED.get(name, name)
        if name in _INDEXING and self._permutes_rows(args[1:]):
            self.row_permutations.append(len(self.operations))
        is_idle_cast = name in ("to", "float") and result is args[0]
        if not is_idle_cast:
            written = args[0] if name == "setitem" else result
            self.record(name, _tensors_read(name, (args, kwargs)), written)
        return result

    def record(self, name: str, arguments: list[Tensor], written: object) -> None:
        """Add an operation if the function passed the signal on, or started it."""
        in_signal = [tensor for tensor in arguments if tensor in self.signal]
        outputs = [tensor for tensor in tensors_in(written) if tensor.is_floating_point() or tensor.is_quantized]
        is_layer = name in _CONVOLUTIONS or name in _LINEAR or (name in _PRODUCTS and len(in_signal) == 1)
        may_start = not self._has_started or (self._bridges_gaps and not in_signal)
        starts_signal = may_start and (is_layer or name in _EMBEDDINGS)
        if not outputs or not (in_signal or starts_signal):
            return
        sources = [self.signal[tensor].producer for tensor in in_signal]
        if starts_signal and self._has_started:
            sources = [len(self.operations) - 1]
        self._has_started = True
        if is_layer:
            self.used_parameters.update(id(tensor) for tensor in arguments if isinstance(tensor, nn.Parameter))
        index = len(self.operations)
        self.operations.append(Operation(name, sources, is_layer))
        for output in outputs:
            axis: int | None
            if name in _CONVOLUTIONS:
                axis = 1
            elif is_layer or starts_signal or name == "layer_norm":
                axis = output.dim() - 1
            else:
                axis = self._inherited_channel_axis(name, output, in_signal)
            self.signal[output] = _Source(index, axis)

    def _permutes_rows(self, arguments: tuple[object, ...]) -> bool:
        """Tell whether the arguments of an indexing function hold just one index, which lists every row once."""
        parts: list[object] = []
        for argument in arguments:
            parts.extend(argument if isinstance(argument, tuple) else [argument])
        indices = [part for part in parts if isinstance(part, list | np.ndarray | Tensor) and _is_index(part)]
        if len(indices) != 1:
            return False
        (index,) = indices
        if getattr(index, "ndim", 1) != 1 or len(index) != self.n_rows:
            return False
        rows = index if isinstance(index, list) else index.tolist()
        return all(isinstance(row, int) for row in rows) and sorted(rows) == list(range(self.n_rows))

    def _inherited_channel_axis(self, name: str, output: Tensor, arguments: list[Tensor]) -> int | None:
        """Return the axis of `output` that holds the channels of one of the `arguments`, if that can be told."""
        for argument in arguments:
            axis = self.signal[argument].channel_axis
            if axis is None:
                continue
            if argument.dim() == output.dim() and name not in _AXIS_REORDERINGS:
                return axis
            # The axes have changed. The channels keep their number, and in a view they also keep their stride.
            same_length = [other for other in range(1, output.dim()) if output.shape[other] == argument.shape[axis]]
            same_stride = [other for other in same_length if output.stride(other) == argument.stride(axis)]
            matches = same_stride or same_length
            if matches:
                was_last = axis == argument.dim() - 1
                return matches[-1] if was_last else matches[0]
        return None


def _tensors_read(name: str, arguments: object) -> list[Tensor]:
    """Return the arguments whose values the function reads. Others lend it only their shape or type."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    tensors = list(tensors_in(arguments))
    if name.endswith("_as") or name == "to":
        return tensors[:1]
    return tensors


def _is_index(value: object) -> bool:
    """Tell whether a list, an array or a tensor may list rows. A tensor of other than integers is a mask or values."""
    return not isinstance(value, Tensor) or value.dtype in (torch.int32, torch.int64)
