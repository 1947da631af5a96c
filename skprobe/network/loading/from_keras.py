"""keras:FILE.keras: a Keras 3 model, run on torch."""

import os
import sys
from pathlib import Path
from typing import Any

from skprobe.common.extras import require
from skprobe.network.keras_network import KerasNetwork, check_backend
from skprobe.network.loading.images import PlainImage
from skprobe.network.loading.keras_pixels import expected_maximum, range_doubt
from skprobe.network.loading.loaded import LoadedModel


def from_keras(name: str, checkpoint: Path | None) -> LoadedModel:
    path = Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The file {name} does not exist. Give the path that model.save wrote.")
    if path.suffix != ".keras":  # The older formats do not honour safe mode in every release.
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
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise ValueError(
            f"Keras could not load {name} in safe mode ({cause[0][:200]}). If it has Lambda or custom layers, load "
            "it in a FILE.py:FACTORY; otherwise save it again with Keras 3."
        ) from error
    if checkpoint is not None:
        load_keras_weights(model, checkpoint)
    return described_by_keras(model)


def load_keras_weights(model: Any, checkpoint: Path) -> None:
    if not checkpoint.name.endswith((".weights.h5", ".keras")):
        raise ValueError(f"A Keras model takes its weights from a .weights.h5 or .keras file, not {checkpoint}.")
    try:
        model.load_weights(checkpoint)
    except (ValueError, OSError) as error:
        raise ValueError(f"The checkpoint {checkpoint} does not fit the model: {str(error)[:300]}") from error


def described_by_keras(model: Any) -> LoadedModel:
    network = KerasNetwork(model)
    shape = tuple(model.inputs[0].shape[1:])
    last = require("keras").config.image_data_format() == "channels_last"
    if len(model.inputs) != 1 or len(shape) != 3 or shape[-1 if last else 0] not in (1, 3):
        return LoadedModel(network)
    channels, (height, width) = (shape[-1], shape[:-1]) if last else (shape[0], shape[1:])
    size = None if height is None or width is None else (height, width)
    maximum = expected_maximum(network, shape)
    plain = PlainImage(channels == 1, last, size, maximum or 1)
    doubt = None if maximum else range_doubt(model)
    return LoadedModel(network, prepare_image=plain, preprocessing=plain.describe(), range_doubt=doubt)
