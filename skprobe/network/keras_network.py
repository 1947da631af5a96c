"""A Keras model as plain torch modules, one for each layer and under its name.

Keras keeps its weights in variables that `.to()` and `deepcopy` do not follow, and hides its layers from
`named_modules`. Here torch modules own the weights and lend them to the layers for the length of a call, so
the Keras model is only read.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from skprobe.network.inputs import tensors_in

_ENDINGS = ("softmax", "sigmoid")


def is_keras(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("keras"), "Model", ()))


def check_backend(backend: str) -> None:
    if backend != "torch":
        raise ValueError(
            f"Keras is set to run on {backend}, and skprobe needs it on torch. Set the environment variable "
            "KERAS_BACKEND=torch before Keras is imported. A .keras file loads on any backend."
        )


@dataclass(frozen=True)
class _Shared:
    """Keeps the Keras model out of the module tree, and out of copies."""

    model: Any

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


class KerasNetwork(nn.Module):
    """Gives what the model gives in inference mode."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        check_backend(sys.modules["keras"].backend.backend())
        if _graph_of(model) is None:
            raise ValueError(
                "The Keras model has no graph of layers: it is a subclass, or not yet built. Give a Sequential an "
                "Input, or wrap a subclass: x = keras.Input(shape); keras.Model(x, model.call(x))."
            )
        inputs = _graph_of(model).input
        self.input_names = list(inputs) if isinstance(inputs, dict) else [tensor.name for tensor in model.inputs]
        self._keras = _Shared(model)
        _add_layers(self, model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        import keras

        inputs = kwargs or (args[0] if len(args) == 1 else list(args))
        with keras.device(str(next(tensors_in(inputs)).device)):
            outputs = _run_graph(self, self._keras.model, inputs)
        if isinstance(outputs, list | tuple):
            names = _graph_of(self._keras.model).output_names
            return dict(zip(names, outputs, strict=True)) if len(set(names)) == len(outputs) else outputs
        return outputs


class _InnerModel(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        _add_layers(self, model)

    def forward(self, model: Any, inputs: Any, **options: Any) -> Any:
        return _run_graph(self, model, inputs)


class _Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(v.value.detach(), requires_grad=False) for v in layer.weights)
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        self.logits = nn.Identity() if activation in _ENDINGS else None
        self.rate = layer.rate if type(layer).__name__ == "Dropout" and layer.noise_shape is None else None
        self.kind = " ".join(filter(None, [type(layer).__name__, activation]))

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        import keras

        if self.rate is not None and args:  # It does nothing here, but MC dropout looks for this call.
            dropped = functional.dropout(args[0], self.rate, training=False)
            if dropped is not args[0]:
                vars(dropped).update(vars(args[0]))  # Keras hangs its mask on the tensor.
            args = (dropped, *args[1:])
        lent = keras.StatelessScope(list(zip(layer.weights, self.weights, strict=True)), initialize_variables=False)
        with lent, nullcontext() if self.logits is None else _ShowLogits(self.logits):
            return layer(*args, **{**kwargs, "training": False})


class _ShowLogits(TorchFunctionMode):
    """Pass what enters a layer's own softmax or sigmoid through a module, where it can be tapped."""

    def __init__(self, logits: nn.Module) -> None:
        super().__init__()
        self.logits = logits

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _ENDINGS:
            self.logits(args[0])
        return func(*args, **(kwargs or {}))


def _graph_of(model: Any) -> Any:
    """The functional model that it is or, as a Sequential, holds."""
    return model if hasattr(model, "_run_through_graph") else getattr(model, "_functional", None)


def _layers(model: Any) -> list[Any]:
    return [layer for layer in _graph_of(model).layers if type(layer).__name__ != "InputLayer"]


def _add_layers(parent: nn.Module, model: Any) -> None:
    for layer in _layers(model):
        name = layer.name.replace(".", "_").replace("#", "_")
        while hasattr(parent, name):
            name += "_"
        parent.add_module(name, _Layer(layer) if _graph_of(layer) is None else _InnerModel(layer))


def _run_graph(parent: nn.Module, model: Any, inputs: Any) -> Any:
    graph = _graph_of(model)
    calls = {id(layer): partial(twin, layer) for layer, twin in zip(_layers(model), parent.children(), strict=True)}
    graph._assert_input_compatibility(inputs)
    outputs = graph._run_through_graph(graph._standardize_inputs(inputs), lambda op: calls.get(id(op), op))
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs
