"""What a model makes of fixed inputs. A prompt, a stride or an activation is in no weight, but shows here."""

import numpy as np
import torch
import xxhash
from torch import nn

from skprobe.network.answering import Answering
from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs, main_tensor
from skprobe.network.loading import LoadedModel
from skprobe.network.padding import rounding_of
from skprobe.provenance import InputRecord, ReferenceOutput, references_agree

_TEXTS = ["A good film.", "Who is it that made this bad one, and where?"]
_NOISE_ROWS = 2
_NOISE_COLUMNS = 16  # Of the logits, to keep a header small.
_NOISE_ROUNDING = 0.02  # Room for TF32. In float16, which has as many digits, a ResNet-18's moved by 0.003.


def witness_of(model: LoadedModel) -> ReferenceOutput | None:
    """None unless the user's code builds the model and tokenises its texts. A prompt of ours is recorded as it is."""
    if model.source_digest is None or model.tokenize is None or isinstance(model.module, Answering):
        return None
    network = working_copy(model.module)
    try:
        inputs = Inputs((), dict(model.tokenize(_TEXTS, None)))
        logits = _logits_of(network, inputs)
    except Exception:  # It is the user's code, which may take only pairs, or only the words that it knows.
        return None
    if logits is None:
        return None
    tokens = xxhash.xxh3_64_hexdigest(repr([tensor.tolist() for tensor in inputs.tensors()]).encode())
    return {"tokens": tokens, "logits": logits.flatten().tolist(), "rounding": rounding_of(network)}


def noise_witness_of(model: nn.Module, described: list[InputRecord]) -> ReferenceOutput | None:
    """Its first logits for fixed noise in the form of the recorded inputs, unless it draws random numbers."""
    first = response_to_noise(model, described)
    if first is None:
        return None
    second = response_to_noise(model, described)
    if second is None or not references_agree(first, second, 1e-5):
        return None
    return first


def response_to_noise(model: nn.Module, described: list[InputRecord]) -> ReferenceOutput | None:
    """None unless every input is of floats, and the model takes such noise."""
    if not described or not all("float" in entry["dtype"] for entry in described):
        return None
    network = working_copy(model)
    for module in network.modules():
        module._forward_hooks.clear()  # What the user's hooks record should not include this noise.
    try:
        logits = _logits_of(network, _noise(described))
        if logits is None or not logits.isfinite().all():
            return None
        kept = logits.reshape(_NOISE_ROWS, -1)[:, :_NOISE_COLUMNS].flatten().tolist()
    except Exception:  # It is the user's code, which may check the range of its inputs.
        return None
    return {"logits": kept, "rounding": max(_NOISE_ROUNDING, rounding_of(network))}


def _logits_of(network: nn.Module, inputs: Inputs) -> torch.Tensor | None:
    device = next((parameter.device for parameter in network.parameters()), torch.device("cpu"))
    suited = inputs.suited_to(network, device)
    with torch.no_grad():
        return main_tensor(network(*suited.args, **suited.kwargs))


def _noise(described: list[InputRecord]) -> Inputs:
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every version of numpy.
    args = []
    kwargs = {}
    for entry in described:
        tensor = torch.from_numpy(random.random_sample((_NOISE_ROWS, *entry["shape"]))).float()
        if entry["name"] is None:
            args.append(tensor)
        else:
            kwargs[entry["name"]] = tensor
    return Inputs(tuple(args), kwargs)
