"""What a factory's model makes of fixed texts. A prompt or answer words in its code are in no weight, but show here."""

from typing import Any

import torch
import xxhash

from skprobe.network.answering import Answering
from skprobe.network.copies import working_copy
from skprobe.network.inputs import Inputs, main_tensor
from skprobe.network.loading import LoadedModel
from skprobe.network.padding import rounding_of

_TEXTS = ["A good film.", "Who is it that made this bad one, and where?"]


def witness_of(model: LoadedModel) -> dict[str, Any] | None:
    """None unless the user's code builds the model and tokenises its texts. A prompt of ours is recorded as it is."""
    if model.source_digest is None or model.tokenize is None or isinstance(model.module, Answering):
        return None
    network = working_copy(model.module)
    device = next((parameter.device for parameter in network.parameters()), torch.device("cpu"))
    try:
        inputs = Inputs((), dict(model.tokenize(_TEXTS, None)))
        with torch.no_grad():
            logits = main_tensor(network(**inputs.suited_to(network, device).kwargs))
    except Exception:  # It is the user's code, which may take only pairs, or only the words that it knows.
        return None
    if logits is None:
        return None
    tokens = xxhash.xxh3_64_hexdigest(repr([tensor.tolist() for tensor in inputs.tensors()]).encode())
    return {"tokens": tokens, "logits": logits.flatten().tolist(), "rounding": rounding_of(network)}
