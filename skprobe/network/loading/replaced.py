"""Load a checkpoint into a named model, and explain the failure if training replaced the head or the first convolution.

Weights do not show activations or strides, so such a model cannot be rebuilt safely. The error drafts a factory
instead, for the user to check against their training script.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import nn

from skprobe.messages import ErrorWithDraft, option
from skprobe.network.loading.weights import State, load_state

_UNKNOWN = "..."  # This stands in a draft for what the user must fill in.


def load_into_named(
    model: nn.Module, state: State, path: Path, builder: str, name: str, options: Mapping[str, object]
) -> None:
    """Load `state` into a model that the library's function `builder` made from `name` and `options`."""
    try:
        load_state(model, state, path)
    except ValueError:
        replacements = _replacements(model, state)
        if not replacements:
            raise
        error = ErrorWithDraft(
            f"The checkpoint {path} fits {name} except for its {' and '.join(replacements)}, which training replaced. "
            "Weights do not show activations, strides or pooling, so build the model as your script did, and give "
            f"mynet.py:build as the model. Keep {option('weights')}, and give the script's {option('image_size')}, "
            f"{option('mean')} and {option('std')}."
        )
        n_classes = _n_classes(model, state)
        if n_classes is not None:
            options = {**options, "num_classes": n_classes}
        for line in _draft(builder, name, options, replacements.values()):
            error.add_note(line)
        raise error from None


def _draft(builder: str, name: str, options: Mapping[str, object], statements: Iterable[str]) -> list[str]:
    """Return the lines of a factory that builds the named model and then runs `statements`."""
    library = builder.partition(".")[0]
    keywords = [f"{key}={value!r}" for key, value in options.items() if key.isidentifier()]
    return [
        "This is a draft of mynet.py. Dropout, strides and pooling are guesses: check your script. Fill in any '...':",
        f"    import {library}",
        "    from torch import nn",
        "    def build():",
        f"        model = {builder}({', '.join([repr(name), *keywords])})",
        *(f"        {statement}" for statement in statements),
        "        return model",
    ]


def _replacements(model: nn.Module, state: State) -> dict[str, str]:
    """Map the description of each replaced part to a statement that replaces it. It is empty if more has changed."""
    own = model.state_dict()
    unmatched = {key for key in own.keys() ^ state.keys() if not key.endswith("num_batches_tracked")}
    reshaped = {key for key in own.keys() & state.keys() if own[key].shape != getattr(state[key], "shape", None)}
    differing = unmatched | reshaped
    layers = _layer_names(model)
    replacements = {}

    first = layers[0]
    if _keys_of(first, differing) and _n_axes(state, f"{first}.weight") == 4:
        code = _convolution_code(model.get_submodule(first), state, first)
        replacements[f"first convolution ({first})"] = f"{_attribute_code(first)} = {code}"
        differing -= _keys_of(first, differing)
    if not differing:
        return replacements

    # The head is the smallest module around the last layer that holds all the remaining differences.
    head = layers[-1]
    while _keys_of(head, differing) != differing:
        if "." not in head:
            return {}
        head = head.rpartition(".")[0]
    if not _keys_of(head, unmatched) or not _keys_of(head, state):
        return {}  # The head only has other shapes, or the checkpoint has no head.
    replacements[f"head ({head})"] = f"{_attribute_code(head)} = {_head_code(state, head)}"
    return replacements


def _layer_names(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def _keys_of(module_name: str, keys: Iterable[str]) -> set[str]:
    return {key for key in keys if key.startswith(f"{module_name}.")}


def _n_axes(state: State, key: str) -> int:
    """Return the number of axes of an entry, which is 0 if the entry is missing or is not a tensor."""
    return getattr(state.get(key), "ndim", 0)


def _n_classes(model: nn.Module, state: State) -> int | None:
    """Return the number of outputs of the last layer in the checkpoint's head, or None if that has no layers."""
    head = _layer_names(model)[-1].partition(".")[0]
    weights = [value for key, value in state.items() if key.startswith(f"{head}.") and _n_axes(state, key) > 1]
    return len(weights[-1]) if weights else None


def _attribute_code(module_name: str) -> str:
    """Return the expression for a submodule, such as `model.classifier[1]`."""
    return "model" + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in module_name.split("."))


def _bias_code(state: State, layer: str) -> str:
    return "" if f"{layer}.bias" in state else ", bias=False"


def _convolution_code(original: nn.Module, state: State, layer: str) -> str:
    """Return the expression for a stored convolution. If its kernel size is unchanged, so is its stride."""
    n_out, n_in, *kernel = state[f"{layer}.weight"].shape
    geometry = f"stride={_UNKNOWN}, padding={_UNKNOWN}"
    if isinstance(original, nn.Conv2d) and tuple(kernel) == original.kernel_size:
        geometry = f"stride={original.stride}, padding={original.padding}"
    return f"nn.Conv2d({n_in}, {n_out}, {tuple(kernel)}, {geometry}{_bias_code(state, layer)})"


def _head_code(state: State, head: str) -> str:
    """Return the expression for a stored head, which is one layer or a Sequential."""
    matches = [re.match(rf"{re.escape(head)}\.(\d\d?)\.", key) for key in state]
    indices = {int(match[1]) for match in matches if match}  # These members of a Sequential have weights.
    if not indices:
        return _layer_code(state, head)
    layers = [_layer_code(state, f"{head}.{index}") for index in range(max(indices) + 1)]
    if indices == {1}:  # A single module before the only layer is nearly always a dropout.
        layers[0] = "nn.Dropout()"
    return f"nn.Sequential({', '.join(layers)})"


def _layer_code(state: State, layer: str) -> str:
    if f"{layer}.running_mean" in state:
        return f"nn.BatchNorm1d({len(state[f'{layer}.running_mean'])})"
    if _n_axes(state, f"{layer}.weight") != 2:
        return _UNKNOWN
    n_out, n_in = state[f"{layer}.weight"].shape
    return f"nn.Linear({n_in}, {n_out}{_bias_code(state, layer)})"
