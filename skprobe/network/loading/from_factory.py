"""Load FILE.py:FACTORY: the user's function, which returns a model, or a model and its transform or tokenizer."""

from torch import nn

from skprobe.network.copies import unwrapped
from skprobe.network.keras_network import is_keras
from skprobe.network.loading.checkpoint import Checkpoint
from skprobe.network.loading.factories import call_factory
from skprobe.network.loading.from_keras import load_keras_weights
from skprobe.network.loading.from_object import from_object, is_composite
from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.preprocessors import from_factory_result
from skprobe.network.loading.weights import load_state


def from_factory(spec: str, checkpoint: Checkpoint | None) -> LoadedModel:
    """Call the factory, and load the checkpoint into the model that it returns."""
    result, digest = call_factory(spec)
    if is_composite(result) and checkpoint is None:
        loaded = from_object(result)
        loaded.source_digest = digest
        return loaded

    model = result
    function = None
    if isinstance(result, tuple | list) and len(result) == 2:
        model, function = result
    is_model = isinstance(model, nn.Module) or is_keras(model)
    if not is_model or not (function is None or callable(function)):
        parts = result if isinstance(result, tuple | list) else [result]
        raise TypeError(
            f"{spec} returned {', '.join(type(part).__name__ for part in parts)}; it must return a "
            "torch.nn.Module, or that and its transform or tokenizer."
        )

    if checkpoint is not None and is_keras(model):
        load_keras_weights(model, checkpoint.path)
    elif checkpoint is not None:
        load_state(unwrapped(model), checkpoint.state_for(unwrapped(model)), checkpoint.path)
    loaded = from_object(model)
    loaded.source_digest = digest
    if function is not None:
        loaded.preprocessor = from_factory_result(function, loaded.module, spec)
    return loaded
