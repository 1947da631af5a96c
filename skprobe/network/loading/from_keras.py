"""Load keras:FILE.keras, a Keras 3 model that runs on torch, and find out what images a Keras model takes."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from skprobe.common.extras import require
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.transforms import PlainTransform
from skprobe.messages import option
from skprobe.network.keras_network import KerasNetwork, check_backend
from skprobe.network.loading.loaded import LoadedModel

if TYPE_CHECKING:
    from keras import Model

_TRIAL_SIDE = 32  # The side of a trial image, for a model that takes any size.

# The scalings that keras.applications leaves to the caller, by a pattern of the network's name.
_USUAL_SCALINGS = {
    r"mobilenet|xception|inception|nasnet|resnet\d+v2": "from -1 to 1",
    r"densenet": "with the mean 0.485,0.456,0.406 and the std 0.229,0.224,0.225",
    r"vgg|resnet\d+$": "as BGR less a mean, which needs a transform",
}


def from_keras(name: str, checkpoint: Path | None) -> LoadedModel:
    """Load a .keras file in safe mode, which runs no code from the file, and then the checkpoint's weights."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The file {name} does not exist. Give the path that model.save wrote.")
    if path.suffix != ".keras":  # Not every release of Keras honours safe mode for the older formats.
        raise ValueError(f"{name} is not a .keras file. Load it in Keras, and call model.save('model.keras').")
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", "torch")
        check_backend(os.environ["KERAS_BACKEND"])
    keras = require("keras")
    check_backend(keras.backend.backend())
    try:
        with keras.device("cpu"):
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # A damaged archive fails in many ways.
        lines = str(error).strip().splitlines()
        cause = lines[-1][:200] if lines else type(error).__name__
        raise ValueError(
            f"Keras could not load {name} in safe mode ({cause}). If it has Lambda or custom layers, load it in a "
            "FILE.py:FACTORY. Otherwise save it again with Keras 3."
        ) from error
    if checkpoint is not None:
        load_keras_weights(model, checkpoint)
    return described_by_keras(model)


def load_keras_weights(model: "Model", checkpoint: Path) -> None:
    """Load a checkpoint into a Keras model, in place."""
    if not checkpoint.name.endswith((".weights.h5", ".keras")):
        raise ValueError(f"A Keras model takes its weights from a .weights.h5 or .keras file, not {checkpoint}.")
    try:
        model.load_weights(checkpoint)
    except (ValueError, OSError) as error:
        raise ValueError(f"The checkpoint {checkpoint} does not fit the model: {str(error)[:300]}") from error


def described_by_keras(model: "Model") -> LoadedModel:
    """Wrap a Keras model as a torch module. It gets a preprocessor if its one input has the shape of an image."""
    network = KerasNetwork(model)
    shape = tuple(model.inputs[0].shape[1:])
    if len(model.inputs) != 1 or len(shape) != 3:
        return LoadedModel(network)
    channels_last = require("keras").config.image_data_format() == "channels_last"
    if channels_last:
        height, width, channels = shape
    else:
        channels, height, width = shape
    if channels not in (1, 3):
        return LoadedModel(network)

    size = None if height is None or width is None else (height, width)
    maximum = _expected_maximum(network, shape)
    transform = PlainTransform(channels == 1, channels_last, size, maximum or 1)
    # An array of uint8 is scaled only for a model that is known to take pixels from 0 to 1.
    preprocessor = ImagePreprocessor(transform, transform.record(), passes_uint8=maximum != 1)
    if maximum is None:
        preprocessor.range_warning = _unknown_range_warning(model)
    return LoadedModel(network, preprocessor=preprocessor)


def _expected_maximum(network: KerasNetwork, shape: tuple[int | None, ...]) -> int | None:
    """Return 1 or 255, the value of a white pixel that the model expects, or None if the model does not show it.

    The evidence is how the model scales and shifts its input before the first layer that has a kernel.
    """
    reached = _black_and_white_at_first_kernel(network, shape)
    if reached is None:
        return None
    black, white = reached
    is_pixel = black != white  # Padding is the same for both.
    gain = float((white - black)[is_pixel].mean()) / 255
    if not gain > 0:
        return None
    # A model that subtracts a mean shows its range by the input value that becomes 0.
    centre = -float(black[is_pixel].mean()) / gain
    if 0.02 < centre < 1:
        return 1
    if 5 < centre < 255:
        return 255
    # Otherwise only a division or a multiplication by something like 255 shows it.
    if 1 / 300 < gain < 1 / 30:
        return 255
    if 200 < gain < 300:
        return 1
    return None


def _black_and_white_at_first_kernel(network: KerasNetwork, shape: tuple[int | None, ...]) -> Tensor | None:
    """Return what an image of 0s and an image of 255s have become at the first convolution or dense layer."""
    seen: list[Tensor] = []

    def record_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        # A KerasNetwork calls a module for each layer, with the layer first and then the layer's input.
        if len(args) > 1 and (hasattr(args[0], "kernel") or hasattr(args[0], "depthwise_kernel")):
            seen.append(args[1])

    black = torch.zeros([side or _TRIAL_SIDE for side in shape])
    device = next((weight.device for weight in network.parameters()), None)
    handles = [module.register_forward_pre_hook(record_input) for module in network.modules()]
    # A later layer may need another size. Any other fault will show when the model runs on the data.
    with suppress(Exception), torch.no_grad():
        network(torch.stack([black, black + 255]).to(device))
    for handle in handles:
        handle.remove()
    if not seen or len(seen[0]) != 2:
        return None
    return seen[0].float()


def _unknown_range_warning(model: "Model") -> str:
    message = "The Keras model does not say how its pixels are scaled, so 0 to 1 is assumed."
    usual = _usual_scaling(model)
    if usual is not None:
        message += f" The preprocess_input of this kind of network gives them {usual}."
    return (
        f"{message} Say what training used with {option('mean')} and {option('std')}: 0 and 1 for 0 to 1; 0.5 and 0.5 "
        f"for -1 to 1; 0 and 0.003921569 for 0 to 255. Or give the whole preprocessing as {option('transform')}."
    )


def _usual_scaling(model: "Model") -> str | None:
    """Say how pixels are scaled for the network of keras.applications that this model is or holds, if any."""
    for pattern, scaling in _USUAL_SCALINGS.items():
        if re.match(pattern, model.name.lower()):
            return scaling
    for layer in model.layers:
        if hasattr(layer, "layers") and (inner_scaling := _usual_scaling(layer)):
            return inner_scaling
    return None
