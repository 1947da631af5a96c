"""Watch one forward pass: which modules ran, and how the signal flowed between them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.layouts import stored_block
from skprobe.network.outputs import Route, routes_in

_CONVOLUTIONS = {f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)}
_LINEAR = {"linear", "addmm", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_PRODUCTS = {"matmul", "mm", "einsum"}  # Linear layers when just one factor carries the signal.
_QUANTIZED = {  # The plain operation that each stands for.
    **dict.fromkeys(["linear_relu", "linear_dynamic", "linear_relu_dynamic", "linear_dynamic_fp16"], "linear"),
    **{f"conv{n}d_{kind}": f"conv{n}d" for n in (1, 2, 3) for kind in ("relu", "dynamic")},
    **{f"quantized_{name}": name for name in ("lstm", "gru")},
    **{f"{name}_byte": name for name in ("embedding", "embedding_bag")},
}
_REORDERINGS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims"}


@dataclass
class Step:
    """One tensor operation on the signal, which is all that descends from the model's main input."""

    name: str
    sources: list[int]
    weighted: bool = False  # A convolution or a linear layer.


@dataclass
class Call:
    """One call of a module. It ran the steps from `start` up to `stop`."""

    name: str
    number: int
    module: nn.Module
    start: int
    stop: int = 0
    children: list["Call"] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    producer: int | None = None  # The step that made its output.
    channel_axis: int | None = None
    needs_sorted_rows: bool = False  # It gave sequences that were packed with no record of their order.

    @property
    def label(self) -> str:
        return self.name if self.number == 1 else f"{self.name}#{self.number}"

    def walk(self) -> Iterator["Call"]:
        """All the calls inside this one, in the order that they ended."""
        for child in self.children:
            yield from child.walk()
            yield child


@dataclass(frozen=True, eq=False)
class Output:
    """One of the tensors that the model returned."""

    route: Route
    tensor: torch.Tensor
    producer: int | None

    @property
    def name(self) -> str:
        return ".".join(self.route)


@dataclass
class Trace:
    root: Call
    steps: list[Step]
    n_rows: int
    result: Any  # As the model returned it.
    outputs: list[Output]
    shuffles: list[int]  # How many steps had run, each time that the model put the rows in another order.

    def ending_in(self, output: Output) -> "Trace":
        """As if the model returned nothing else."""
        return replace(self, root=replace(self.root, producer=output.producer), outputs=[output])


def trace(model: nn.Module, inputs: Inputs) -> Trace:
    flow = _Flow(next(inputs.tensors()), len(inputs))
    counts: Counter[str] = Counter()
    stack = [Call("", 1, model, 0)]
    names = {module: name for name, module in model.named_modules()}

    def enter(module: nn.Module, args: Any) -> None:
        counts[names[module]] += 1
        stack.append(Call(names[module], counts[names[module]], module, len(flow.steps)))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        call = stack.pop()
        call.stop = len(flow.steps)
        block = stored_block(output)
        if isinstance(block, PackedSequence):
            call.shape = (int(block.batch_sizes[0]), block.data.shape[1:].numel())
            call.producer = flow.signal.get(block.data, (None, None))[0]
            call.needs_sorted_rows = block.unsorted_indices is None
        elif block is not None and not block.is_nested:
            call.shape = tuple(block.shape)
            call.producer, call.channel_axis = flow.signal.get(block, (None, None))
        stack[-1].children.append(call)

    tappable = [module for module in names if not isinstance(module, torch.jit.ScriptModule)]
    handles = [module.register_forward_pre_hook(enter) for module in tappable]
    handles += [module.register_forward_hook(leave) for module in tappable]
    try:
        with torch.no_grad(), flow:
            result = model(*inputs.args, **inputs.kwargs)
    finally:
        for handle in handles:
            handle.remove()
    outputs = [Output(route, t, flow.signal.get(t, (None, None))[0]) for route, t in routes_in(result)]
    if not outputs:
        raise ValueError(
            f"The model returned {type(result).__name__} with no logits in it. Make it return them, "
            "alone or in a tuple, a dict or a dataclass."
        )
    own = {id(tensor) for tensor in model.parameters()}
    if flow.parameters - own:
        raise ValueError(
            "The model uses weights that it does not own, perhaps through a lambda or a global. Make every "
            "layer an attribute, a Sequential or a ModuleList of the model, and call it from forward."
        )
    return Trace(stack[0].children[0], flow.steps, len(inputs), result, outputs, flow.shuffles)


def _holds_reals(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_quantized


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


class _Flow(TorchFunctionMode):
    """Follow the signal through every torch function, and the axis that its channels lie on."""

    def __init__(self, first_input: torch.Tensor, n_rows: int) -> None:
        super().__init__()
        self.n_rows = n_rows
        self.shuffles: list[int] = []
        self.steps = [Step("input", [])]
        self.signal = WeakIdKeyDictionary()
        self.parameters: set[int] = set()
        self._awaits_embedding = not first_input.is_floating_point()
        if first_input.is_floating_point():
            self.signal[first_input] = (0, None)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        name = _QUANTIZED.get(name, name)
        if name in ("getitem", "setitem", "index_select") and self._permutes_rows(args[1:]):
            self.shuffles.append(len(self.steps))
        if name in ("to", "float") and result is args[0]:  # A cast that changes nothing is no step.
            return result
        given = list(tensors_in((args, kwargs)))
        if name.endswith("_like") or name.startswith("new_"):
            given = []
        elif name.endswith("_as") or name == "to":  # The other tensor lends only its shape or type.
            given = given[:1]
        carriers = [tensor for tensor in given if tensor in self.signal]
        made = [t for t in tensors_in(args[0] if name == "setitem" else result) if _holds_reals(t)]
        weighted = name in _CONVOLUTIONS or name in _LINEAR or (name in _PRODUCTS and len(carriers) == 1)
        starts = self._awaits_embedding and (weighted or name in ("embedding", "embedding_bag"))
        if made and (carriers or starts):
            self._awaits_embedding = False
            self.parameters.update(id(t) for t in given if weighted and isinstance(t, nn.Parameter))
            self.steps.append(Step(name, [self.signal[tensor][0] for tensor in carriers], weighted))
            for tensor in made:
                if name in _CONVOLUTIONS:
                    axis: int | None = 1
                elif weighted or starts or name == "layer_norm":
                    axis = tensor.dim() - 1
                else:
                    axis = self._inherited_axis(name, tensor, carriers)
                self.signal[tensor] = (len(self.steps) - 1, axis)
        return result

    def _permutes_rows(self, arguments: tuple[Any, ...]) -> bool:
        """Whether they hold one index, which lists every row once."""
        parts = [part for given in arguments for part in (given if isinstance(given, tuple) else [given])]
        indices = [part for part in parts if isinstance(part, list | np.ndarray) or _is_index(part)]
        if len(indices) != 1 or getattr(indices[0], "ndim", 1) != 1 or len(indices[0]) != self.n_rows:
            return False
        places = indices[0] if isinstance(indices[0], list) else indices[0].tolist()
        return all(isinstance(place, int) for place in places) and sorted(places) == list(range(self.n_rows))

    def _inherited_axis(self, name: str, made: torch.Tensor, carriers: list[torch.Tensor]) -> int | None:
        for source in carriers:
            axis = self.signal[source][1]
            if axis is None:
                continue
            if source.dim() == made.dim() and name not in _REORDERINGS:
                return int(axis)
            alike = [a for a in range(1, made.dim()) if made.shape[a] == source.shape[axis]]
            alike = [a for a in alike if made.stride(a) == source.stride(axis)] or alike
            if alike:
                return alike[-1] if axis == source.dim() - 1 else alike[0]
        return None
