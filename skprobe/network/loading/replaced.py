"""Explain a checkpoint that fits a named model but for its head or first convolution, and draft its factory."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from skprobe.messages import ErrorWithDraft
from skprobe.network.loading.weights import State, load_state


def load_into_named(
    model: nn.Module, state: State, path: Path, builder: str, name: str, options: dict[str, Any]
) -> None:
    """`builder` is the library's function that made the model, from `name` and `options`."""
    try:
        load_state(model, state, path)
    except ValueError:
        edits = _edits(model, state)
        if not edits:
            raise
        parts = " and ".join(edits)
        error = ErrorWithDraft(
            f"The checkpoint {path} fits {name} except for its {parts}, which training replaced. Weights do not show "
            "activations, strides or pooling, so build the model as your script did, and name mynet.py:build in its "
            "place. Keep --weights, and give the script's --image-size, --mean and --std."
        )
        if (n_classes := _n_classes(model, state)) is not None:
            options = options | {"num_classes": n_classes}
        arguments = [repr(name), *(f"{key}={value!r}" for key, value in options.items() if key.isidentifier())]
        lines = [
            "A draft of mynet.py. Dropout, strides and pooling are guesses: check your script. Fill in any '...':",
            f"    import {builder.partition('.')[0]}",
            "    from torch import nn",
            "    def build():",
            f"        model = {builder}({', '.join(arguments)})",
            *(f"        {edit}" for edit in edits.values()),
            "        return model",
        ]
        for line in lines:
            error.add_note(line)
        raise error from None


def _edits(model: nn.Module, state: State) -> dict[str, str]:
    """The statement that replaces each part; none if anything else differs too."""
    own = model.state_dict()
    odd = {key for key in own.keys() ^ state.keys() if not key.endswith("num_batches_tracked")}
    differing = odd | {key for key in own.keys() & state.keys() if own[key].shape != getattr(state[key], "shape", None)}
    layers = _layers(model)
    first = layers[0]
    edits = {}
    if _under(first, differing) and getattr(state.get(f"{first}.weight"), "ndim", 0) == 4:
        convolution = _convolution(model.get_submodule(first), state, first)
        edits[f"first convolution ({first})"] = f"{_attribute(first)} = {convolution}"
        differing -= _under(first, differing)
    head = layers[-1]
    while "." in head and _under(head, differing) != differing:
        head = head.rpartition(".")[0]
    if _under(head, differing) != differing:
        return {}
    if differing:
        if not _under(head, odd) or not _under(head, set(state)):
            return {}
        edits[f"head ({head})"] = f"{_attribute(head)} = {_head(state, head)}"
    return edits


def _layers(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def _n_classes(model: nn.Module, state: State) -> int | None:
    """The outputs of the last weights in the checkpoint's head."""
    top = _layers(model)[-1].partition(".")[0]
    weights = [value for key, value in state.items() if key.startswith(f"{top}.") and getattr(value, "ndim", 0) > 1]
    return len(weights[-1]) if weights else None


def _under(layer: str, keys: set[str]) -> set[str]:
    return {key for key in keys if key.startswith(f"{layer}.")}


def _attribute(layer: str) -> str:
    return "model" + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in layer.split("."))


def _bias(state: State, layer: str) -> str:
    return "" if f"{layer}.bias" in state else ", bias=False"


def _convolution(own: Any, state: State, layer: str) -> str:
    n_out, n_in, *kernel = state[f"{layer}.weight"].shape
    is_alike = tuple(kernel) == getattr(own, "kernel_size", None)
    stride, padding = (own.stride, own.padding) if is_alike else ("...", "...")
    return f"nn.Conv2d({n_in}, {n_out}, {tuple(kernel)}, stride={stride}, padding={padding}{_bias(state, layer)})"


def _head(state: State, head: str) -> str:
    found = (re.match(rf"{re.escape(head)}\.(\d\d?)\.", key) for key in state)
    places = [int(match[1]) for match in found if match]
    if not places:
        return _layer(state, head)
    layers = [_layer(state, f"{head}.{place}") for place in range(max(places) + 1)]
    if set(places) == {1}:  # One layer before the only weights is nearly always a dropout.
        layers[0] = "nn.Dropout()"
    return f"nn.Sequential({', '.join(layers)})"


def _layer(state: State, layer: str) -> str:
    if f"{layer}.running_mean" in state:
        return f"nn.BatchNorm1d({len(state[f'{layer}.running_mean'])})"
    if getattr(state.get(f"{layer}.weight"), "ndim", 0) != 2:
        return "..."
    n_out, n_in = state[f"{layer}.weight"].shape
    return f"nn.Linear({n_in}, {n_out}{_bias(state, layer)})"
