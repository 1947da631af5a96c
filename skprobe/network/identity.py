"""Tell whether two models are the same. Each part of this module answers one question.

Are these the same weights?
    `fingerprint` is a digest of their values, whatever their names or device. Caches and calibrators record it.
    Version 0.1 digested only the plain tensors, so a model with other state, such as packed quantized weights, has a
    second, *plain* fingerprint. `weights_provenance` gives both, and `has_fingerprint` accepts either.

Do the same weights compute the same function?
    A stride, a prompt or the choice of an adapter is in no weight, but changes the logits. So caches and calibrators
    record a *reference output*, which is the logits for fixed inputs: `text_reference` for two texts, and
    `noise_reference` for random numbers. Version 0.2 took a model's first output for its logits, so that output is
    still recorded as "logits". If the logits are another output, they are recorded beside it as "chosen".

May an interrupted extraction go on with this model?
    Only if nothing has changed. Besides the fingerprint, the digest of a job covers `structure`, which lists the
    modules, and `source_digest`, which is a digest of the user's file that built the model.

Is the model that an Extractor keeps loaded still the one that its arguments describe?
    `cache_key` tells without reading the weights, so it is cheap enough for every call. `fingerprints_in` reads them.
    Neither is stored.

Files hold the answers to the first three questions, so the way in which they are computed must never change.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import GeneratorType
from typing import Protocol

import numpy as np
import torch
import xxhash
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from skprobe.common.arrays import raw_bytes
from skprobe.common.estimator_digest import estimator_digest
from skprobe.common.extras import is_instance
from skprobe.common.modules import modules_of
from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs, main_tensor
from skprobe.network.logits import logits_in
from skprobe.network.noise import are_floats, noise_for, with_fixed_length
from skprobe.network.padding import rounding_of
from skprobe.network.placement import device_of, offloaded_weight, places_itself
from skprobe.network.scorer import ResponseScorer
from skprobe.network.verbalizer import Verbalizer
from skprobe.preprocessing import Preprocessor
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.provenance import InputRecord, Provenance, ReferenceOutput, references_agree

_CHUNK_SIZE = 2**22  # Weights are converted to float32 this many at a time, as one tensor may take gigabytes.

_TEXTS = ["A good film.", "Who is it that made this bad one, and where?"]
_NOISE_COLUMNS = 16  # Only this many logits of a row are recorded, to keep a file's header small.
# This leaves room for TF32. In float16, which has as many digits, the logits of a ResNet-18 moved by 0.003.
_NOISE_ROUNDING = 0.02
_REPEAT_ROUNDING = 1e-5  # Two runs of a model that draws no random numbers agree this closely.

_SCALARS = (str, int, float, bool, type(None))
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))  # These hold a module's mode, hooks, tensors and submodules.
_MAX_SETTINGS = 256  # A longer list or dict is data, such as a vocabulary, and too slow to read on every call.
_MAX_DEPTH = 3
_FILE_ARGUMENTS = {"model", "weights", "tokenizer", "transform", "like", "prompt", "answers", "classes", "keep_classes"}


# Are these the same weights?


def fingerprint(model: nn.Module) -> str:
    """Return a digest of a model's weights and running statistics, whatever their names or device."""
    return _digest(_contents(_state_values(model)))


def weights_provenance(model: nn.Module) -> Provenance:
    """Return a provenance that holds only the model's fingerprint, and its plain fingerprint if that differs."""
    if all(map(_is_plain_tensor, model.state_dict().values())):
        return Provenance(fingerprint=fingerprint(model))
    plain_tensors = (value for value in _state_values(model) if isinstance(value, Tensor) and _is_plain_tensor(value))
    return Provenance(fingerprint=fingerprint(model), plain_fingerprint=_digest(plain_tensors))


def has_fingerprint(model: nn.Module, recorded: str) -> bool:
    """Tell whether `recorded` is either of the model's fingerprints."""
    found = weights_provenance(model)
    return recorded in (found.fingerprint, found.plain_fingerprint)


def _state_values(model: nn.Module) -> Iterator[object]:
    """Yield the entries of a model's state dict. Offloaded weights are read one at a time, from where they are kept.

    Entries that only describe another entry are left out. bitsandbytes stores the scales of "weight" as "weight.absmax"
    and the like, and rounds them when the model first runs on some CPUs. Version 0.2 did not digest them either.
    """
    state = model.state_dict()
    for name, value in state.items():
        if _describes_another(name, state):
            continue
        if isinstance(value, Tensor) and value.is_meta:
            yield offloaded_weight(model, name)
        else:
            yield value


def _describes_another(name: str, state: Mapping[str, object]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:depth]) in state for depth in range(1, len(parts)))


def _digest(contents: Iterable[Tensor | bytes]) -> str:
    digest = xxhash.xxh3_128()
    for item in contents:
        if isinstance(item, bytes):
            digest.update(item)
            continue
        digest.update(repr(tuple(item.shape)).encode())
        for chunk in item.detach().reshape(-1).split(_CHUNK_SIZE):
            values = chunk.float() if chunk.is_floating_point() else chunk
            digest.update(raw_bytes(values.cpu().numpy()))
    return digest.hexdigest()


def _is_plain_tensor(value: object) -> bool:
    """Tell whether a value is a dense tensor that is not quantized and wraps no others."""
    if not isinstance(value, Tensor) or hasattr(value, "__tensor_flatten__"):
        return False
    return value.layout == torch.strided and not value.is_quantized


def _contents(value: object) -> Iterator[Tensor | bytes]:
    """Yield the plain tensors and the bytes in an entry of a state dict, which may be packed weights or extra state.

    Objects of any other kind are left out, because they have no form that is sure to be the same in every run.
    """
    if isinstance(value, Tensor):
        yield from _tensor_contents(value)
    elif isinstance(value, torch.ScriptObject):
        yield from _contents(value.__getstate__())
    elif isinstance(value, Mapping):
        yield from _contents(list(value.values()))
    elif isinstance(value, tuple | list | GeneratorType):
        for member in value:
            yield from _contents(member)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _contents(value.tolist())
    elif isinstance(value, io.BytesIO):
        yield value.getvalue()
    elif isinstance(value, int | float | str | bytes):
        yield repr(value).encode()


def _tensor_contents(tensor: Tensor) -> Iterator[Tensor | bytes]:
    if _is_plain_tensor(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):  # It wraps other tensors, as torchao's weights do.
        names, _ = tensor.__tensor_flatten__()
        yield from _contents([getattr(tensor, name) for name in names])
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor.to_dense()


# Do the same weights compute the same function?


class _Loaded(Protocol):
    """The fields of a `LoadedModel` that are read here. The loaders import this module, so it cannot import theirs."""

    module: nn.Module
    source_digest: str | None
    preprocessor: Preprocessor | None


def text_reference(model: _Loaded, logits_at: Sequence[str] | None = None) -> ReferenceOutput | None:
    """Return the tokens and logits for two fixed texts, if the user's code builds the model and tokenises its texts.

    Other models give None, because their tokenizer and prompt are recorded as they are.
    """
    if model.source_digest is None or isinstance(model.module, Verbalizer | ResponseScorer):
        return None
    if not isinstance(model.preprocessor, TextPreprocessor):
        return None
    network = working_copy(model.module)
    try:
        inputs = Inputs(*model.preprocessor.prepare(_TEXTS))
        outputs = _outputs_of(network, inputs, logits_at)
    except Exception:  # The user's code may take only pairs of texts, or only the words that it knows.
        return None
    token_lists = [tensor.tolist() for tensor in inputs.tensors()]
    tokens = xxhash.xxh3_64_hexdigest(repr(token_lists).encode())
    return {"tokens": tokens, **_reference(outputs, rounding_of(network))}


def noise_reference(
    model: nn.Module, inputs: list[InputRecord], logits_at: Sequence[str] | None = None
) -> ReferenceOutput | None:
    """Return `response_to_noise` if it is fit to be recorded, or None if the model gives other logits on each run.

    Sequences of integers get a fixed length if the model allows it, so that the record is the same for any data.
    """
    if not are_floats(inputs):
        shortened = with_fixed_length(inputs)
        reference = _repeatable_response(model, shortened, logits_at)
        if reference is not None:
            return {**reference, "inputs": shortened}
    return _repeatable_response(model, inputs, logits_at)


def _repeatable_response(
    model: nn.Module, inputs: list[InputRecord], logits_at: Sequence[str] | None
) -> ReferenceOutput | None:
    if not inputs:
        return None
    network = _copy_without_hooks(model)  # Copying the weights takes longer than the two runs, so both use one copy.
    first = _response(network, inputs, logits_at)
    if first is None:
        return None
    second = _response(network, inputs, logits_at)
    if second is None or not references_agree(first, second, _REPEAT_ROUNDING):
        return None
    return first


def response_to_noise(
    model: nn.Module, inputs: list[InputRecord], logits_at: Sequence[str] | None = None
) -> ReferenceOutput | None:
    """Return the model's first few logits for fixed noise that has the shapes of the recorded `inputs`.

    The result is None unless the model gives finite logits for the noise.
    """
    if not inputs:
        return None
    return _response(_copy_without_hooks(model), inputs, logits_at)


def _copy_without_hooks(model: nn.Module) -> nn.Module:
    network = working_copy(model)
    for module in modules_of(network):
        # The user's hooks may record what they see, and should not see this noise. torch has no public way to clear
        # them, so tests/network/test_private_apis.py watches this attribute.
        module._forward_hooks.clear()
    return network


def _response(network: nn.Module, inputs: list[InputRecord], logits_at: Sequence[str] | None) -> ReferenceOutput | None:
    try:
        noise = noise_for(network, inputs)
        outputs = _outputs_of(network, noise, logits_at)
        if not all(output.isfinite().all() for output in outputs):
            return None
        first_columns = [output.reshape(len(noise), -1)[:, :_NOISE_COLUMNS] for output in outputs]
    except Exception:  # The user's code may check the range of its inputs.
        return None
    return _reference(first_columns, max(_NOISE_ROUNDING, rounding_of(network)))


def _outputs_of(network: nn.Module, inputs: Inputs, logits_at: Sequence[str] | None) -> list[Tensor]:
    """Return the network's first output, and after it the logits if they are another one."""
    suited = inputs.suited_to(network, device_of(network))
    with torch.no_grad():
        result = network(*suited.args, **suited.kwargs)
    logits = logits_in(result, None if logits_at is None else tuple(logits_at))
    first = main_tensor(result)
    if first is None or first is logits:
        return [logits]
    return [first, logits]


def _reference(outputs: list[Tensor], rounding: float) -> ReferenceOutput:
    """Return the record of what `_outputs_of` gave."""
    reference: ReferenceOutput = {"logits": outputs[0].flatten().tolist(), "rounding": rounding}
    if len(outputs) > 1:
        reference["chosen"] = outputs[1].flatten().tolist()
    return reference


# May an interrupted extraction go on with this model?


def structure(model: nn.Module) -> list[str]:
    """Return a line for each module with its name, class and settings. Call this before a forward pass changes them.

    These lines name skprobe's own module classes too, so a class that is renamed must keep its old name here.
    """
    lines = []
    for name, module in model.named_modules():
        class_name = type(module).__name__
        if isinstance(module, Verbalizer):
            class_name = "Answering"
        elif isinstance(module, torch.fx.GraphModule):  # Earlier versions saw only a deep copy, which has this name.
            class_name = "GraphModule"
        lines.append(f"{name} {class_name} {module.extra_repr()}")
    return lines


def source_digest(source: bytes) -> str:
    """Return a digest of the contents of a user's Python file."""
    return hashlib.sha256(source).hexdigest()


# Is the model that an Extractor keeps loaded still the one that its arguments describe?


def cache_key(arguments: Mapping[str, object]) -> list[object]:
    """Return a value that changes when an Extractor's arguments do, or the weights or the files that they refer to.

    The key holds objects by their ids, so keep the arguments alive for as long as it is compared.
    """
    key = []
    for name, value in arguments.items():
        key.append(_value_key(value))
        if name in _FILE_ARGUMENTS:
            key.append(_files_key(value))
    # An estimator of scikit-learn does not count the writes to its arrays, so they are read.
    model = arguments.get("model")
    parts = model if isinstance(model, list | tuple) else [model]
    key.append(estimator_digest([part for part in parts if isinstance(part, BaseEstimator)]))
    return key


def fingerprints_in(model: object) -> list[str]:
    """Return the fingerprint of each torch module in an Extractor's argument `model`.

    This reads every weight, so it sees even a write through `.data`, which `cache_key` cannot.
    """
    fingerprints = []
    for module in _modules_in(model):
        # A quantizer may repack its weights when it is asked for a state dict, so only a copy is asked.
        readable = working_copy(module, "shared") if places_itself(module) else module
        fingerprints.append(fingerprint(readable))
    return fingerprints


def _value_key(value: object) -> object:
    if isinstance(value, (*_SCALARS, os.PathLike)):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return [_value_key(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_value_key(item) for item in value]
    modules = _modules_in(value)
    if modules:
        return [_module_key(module) for module in modules]
    return id(value)


def _module_key(model: nn.Module) -> list[object]:
    """Return the id and the plain settings of each submodule, and the address and version of each tensor."""
    key: list[object] = []
    held: dict[int, object] = {}  # Many modules may hold one object, such as a config, which is read only once.
    for module in modules_of(model):
        values = [value for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES]
        key.append((id(module), [_plain_settings(value) for value in values]))
        held.update((id(value), value) for value in values if hasattr(value, "__dict__"))
    for holder in held.values():
        key.append([value for name, value in vars(holder).items() if type(value) in _SCALARS and name[:1] != "_"])
    for _, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]:
        address = tensor.data_ptr() if _is_plain_tensor(tensor) else id(tensor)
        # torch counts the writes to a tensor, unless it was made in inference mode. The count has no public name, so
        # tests/network/test_private_apis.py watches it.
        n_writes = 0 if tensor.is_inference() else tensor._version
        key.append((address, n_writes))
    return key


def _plain_settings(value: object, depth: int = 0) -> object:
    """Return a scalar as it is, and a copy of the scalars in short lists, sets and dicts. Anything else gives None."""
    if type(value) in _SCALARS:
        return value
    if not isinstance(value, dict | list | tuple | set) or len(value) > _MAX_SETTINGS or depth > _MAX_DEPTH:
        return None
    members = value.items() if isinstance(value, dict) else value
    settings = [_plain_settings(member, depth + 1) for member in members]
    return [setting for setting in settings if setting is not None]


def _modules_in(model: object) -> list[nn.Module]:
    """Return the torch modules in a model, a transformers pipeline, or a pair such as (encoder, head)."""
    if isinstance(model, nn.Module):
        return [model]
    if is_instance(model, "transformers.pipelines", "Pipeline"):
        return [vars(model)["model"]]
    if isinstance(model, list | tuple):
        return [module for part in model for module in _modules_in(part)]
    return []


def _files_key(value: object) -> list[tuple[str, int, int, int]]:
    """Return the path, size, time and inode of the file that an argument names, or of each file in its folder.

    The path may stand alone, or be a part of the argument, as in hf:FOLDER and FILE.py:FACTORY.
    """
    if not isinstance(value, str | os.PathLike):
        return []
    text = os.fspath(value)
    paths: set[str] = set()
    for part in (text, text.partition(":")[2], text.rpartition(":")[0]):
        path = os.path.expanduser(part)
        if os.path.isdir(path):
            paths.update(entry.path for entry in os.scandir(path))
        else:
            paths.add(path)
    key = []
    for path in sorted(filter(os.path.isfile, paths)):
        status = os.stat(path)
        key.append((path, status.st_size, status.st_mtime_ns, status.st_ino))
    return key
