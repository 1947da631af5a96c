"""Present a Keras model as plain torch modules, one for each layer and under that layer's name.

Keras keeps its weights in variables that `.to()` and `deepcopy` do not follow, and it hides its layers from
`named_modules`. Here torch modules own the weights, and lend them to the Keras layers for the length of a call. So the
Keras model is only read.

Keras has no public way to run a model's graph with other functions in place of its layers. `_graph_of` and `_run_graph`
use four private attributes for that, which tests/network/test_private_apis.py watches.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from skprobe.common.extras import is_instance
from skprobe.network.inputs import tensors_in

if TYPE_CHECKING:
    import keras

_FINAL_ACTIVATIONS = ("softmax", "sigmoid")


def is_keras(model: object) -> bool:
    """Tell whether this is a Keras model, without importing Keras."""
    return is_instance(model, "keras", "Model")


def check_backend(backend: str) -> None:
    """Refuse any backend of Keras but torch."""
    if backend != "torch":
        raise ValueError(
            f"Keras is set to run on {backend}, and skprobe needs it on torch. Set the environment variable "
            "KERAS_BACKEND=torch before Keras is imported. A .keras file loads on any backend."
        )


@dataclass(frozen=True)
class _Shared:
    """A holder that keeps the Keras model out of the tree of modules, and lets all copies share it."""

    model: keras.Model

    def __deepcopy__(self, memo: object) -> Self:
        return self


class KerasNetwork(nn.Module):
    """A torch module that returns what a Sequential or functional Keras model returns in inference mode."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        check_backend(sys.modules["keras"].backend.backend())
        graph = _graph_of(model)
        if graph is None:
            raise ValueError(
                "The Keras model has no graph of layers: it is a subclass, or not yet built. Give a Sequential an "
                "Input, or wrap a subclass: x = keras.Input(shape); keras.Model(x, model.call(x))."
            )
        if isinstance(graph.input, dict):
            self.input_names = list(graph.input)
        else:
            self.input_names = [tensor.name for tensor in model.inputs]
        self._keras = _Shared(model)
        _add_layers(self, model)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> object:
        """Run the model. Several outputs are returned under the names of their layers, if those are all different."""
        import keras

        inputs: object
        if kwargs:
            inputs = kwargs
        elif len(args) == 1:
            inputs = args[0]
        else:
            inputs = list(args)
        with keras.device(str(next(tensors_in(inputs)).device)):
            outputs = _run_graph(self, self._keras.model, inputs)
        if isinstance(outputs, list | tuple):
            names = _graph_of(self._keras.model).output_names
            if len(set(names)) == len(outputs):
                return dict(zip(names, outputs, strict=True))
        return outputs


class _InnerModel(nn.Module):
    """The torch module for a Keras model that is a layer of another."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        _add_layers(self, model)

    def forward(self, model: keras.Model, inputs: object, **options: object) -> object:
        return _run_graph(self, model, inputs)


class _Layer(nn.Module):
    """The torch module for one Keras layer. It owns the weights, and is given the layer in each call."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__()
        weights = [nn.Parameter(variable.value.detach(), requires_grad=False) for variable in layer.weights]
        self.weights = nn.ParameterList(weights)
        class_name = type(layer).__name__
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        self.logits = nn.Identity() if activation in _FINAL_ACTIVATIONS else None
        is_plain_dropout = class_name == "Dropout" and layer.noise_shape is None
        self.rate = layer.rate if is_plain_dropout else None
        self.kind = f"{class_name} {activation}" if activation else class_name

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, layer: keras.Layer, *args: Tensor, **kwargs: object) -> object:
        import keras

        if self.rate is not None and args:
            # This call does nothing in itself, but MC dropout replaces it.
            dropped = functional.dropout(args[0], self.rate, training=False)
            if dropped is not args[0]:
                vars(dropped).update(vars(args[0]))  # Keras keeps a padding mask in an attribute of the tensor.
            args = (dropped, *args[1:])
        lent_weights = list(zip(layer.weights, self.weights, strict=True))
        showing_logits = nullcontext() if self.logits is None else _ShowLogits(self.logits)
        with keras.StatelessScope(lent_weights, initialize_variables=False), showing_logits:
            return layer(*args, **{**kwargs, "training": False})


class _ShowLogits(TorchFunctionMode):
    """A context that passes the input of a layer's own softmax or sigmoid through a module, where it can be tapped."""

    def __init__(self, logits: nn.Module) -> None:
        super().__init__()
        self.logits = logits

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: dict | None = None
    ) -> object:
        if getattr(func, "__name__", None) in _FINAL_ACTIVATIONS:
            self.logits(args[0])
        return func(*args, **(kwargs or {}))


def _graph_of(layer: keras.Layer) -> keras.Model:
    """Return a functional model itself, the functional model inside a Sequential, or None for any other layer."""
    if hasattr(layer, "_run_through_graph"):
        return layer
    return getattr(layer, "_functional", None)


def _layers_of(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in _graph_of(model).layers if type(layer).__name__ != "InputLayer"]


def _add_layers(parent: nn.Module, model: keras.Model) -> None:
    """Give `parent` a child for each layer of the model, in order."""
    for layer in _layers_of(model):
        name = layer.name.replace(".", "_").replace("#", "_")  # Both characters have a meaning in a block's name.
        while hasattr(parent, name):
            name += "_"
        child = _Layer(layer) if _graph_of(layer) is None else _InnerModel(layer)
        parent.add_module(name, child)


def _run_graph(parent: nn.Module, model: keras.Model, inputs: object) -> object:
    """Run the model's graph, and call each layer through its child of `parent`."""
    graph = _graph_of(model)
    children = zip(_layers_of(model), parent.children(), strict=True)
    replacements = {id(layer): partial(child, layer) for layer, child in children}
    graph._assert_input_compatibility(inputs)
    standardised = graph._standardize_inputs(inputs)
    outputs = graph._run_through_graph(standardised, lambda operation: replacements.get(id(operation), operation))
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        return outputs[0]
    return outputs
