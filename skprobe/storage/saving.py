"""Save and load calibrators as arrays and JSON in an HDF5 file.

Loading builds only skprobe's own estimators and those that the user has registered, so a file cannot run code.
"""

import inspect
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

import skprobe
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import last_step
from skprobe.common import atomic
from skprobe.common.arrays import as_numpy
from skprobe.common.state import StoredEstimator, known_class, restored, state_versions, stored_names
from skprobe.messages import listing, warn
from skprobe.schema import Schema
from skprobe.storage import hdf5
from skprobe.storage.cache.layout import schema_from_json, schema_to_json

KIND = "calibrator"
VERSION = 2

_FITTED_ATTRIBUTE = re.compile(r"[a-zA-Z]\w*_")  # By scikit-learn's convention, its name ends in an underscore.
# These options may be objects, such as a splitter, which JSON cannot hold. They are then left out, and take their
# defaults on loading. No prediction depends on them.
_OPTIONS_FOR_FITTING = ("cv", "random_state")


def save(calibrator: BaseEstimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted calibrator to one file, which holds arrays and JSON, and no code.

    A reader sees either the old file or all of the new one.

    Parameters
    ----------
    calibrator : fitted calibrator, a Pipeline of probes and a calibrator, or a DecisionPolicy around either
    path : str or path
        The file to write. Its folder must exist.
    """
    final = last_step(calibrator)
    if not isinstance(final, BaseCalibrator):
        raise TypeError(
            f"save takes a calibrator and then a path, but its first argument is a {type(final).__name__}. For any "
            "other object, use joblib.dump."
        )
    check_is_fitted(final)
    encoder = _Encoder()
    tree = encoder.encode(calibrator)
    header = {
        "calibrator": tree,
        "written_by": skprobe.__version__,
        "checksums": [hdf5.checksum(array) for array in encoder.arrays],
        "arrays": [[array.dtype.str, array.shape] for array in encoder.arrays],
    }
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Make it, or save elsewhere.")
    with atomic.written_whole(target) as temporary, hdf5.created(temporary, KIND, VERSION, header) as file:
        for index, array in enumerate(encoder.arrays):
            file[f"arrays/{index}"] = array


def load(path: str | os.PathLike[str]) -> BaseEstimator:
    """Return the calibrator, Pipeline or policy that `save` wrote to `path`.

    It runs on a GPU if there is one, wherever it was fitted, unless it was fitted with `device="cpu"`.
    """
    path = Path(path).expanduser()
    with hdf5.opened(path, KIND, VERSION) as (file, header):
        arrays = []
        for index, (checksum, (dtype, shape)) in enumerate(zip(header["checksums"], header["arrays"], strict=True)):
            array = hdf5.read_array(file, f"arrays/{index}")
            if hdf5.checksum(array) != checksum or array.dtype.str != dtype or list(array.shape) != shape:
                raise hdf5.Damaged(f"array {index} fails its checksum")
            arrays.append(array)
    try:
        return _Decoder(arrays).decode(header["calibrator"])
    except (hdf5.Damaged, KeyError, IndexError, TypeError) as error:
        raise hdf5.damaged(path, KIND, error) from error
    except ValueError as error:
        raise ValueError(f"The calibrator {path} cannot be loaded. {error}") from None


class _Encoder:
    """Turn an estimator into a tree of JSON values, and collect its numeric arrays in `arrays`.

    JSON's scalars and lists stand for themselves. Any other value becomes an object with one key, which names its type.
    """

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        # The index of each estimator encoded so far, by its id. Frozen probes are both an option and a fitted attribute
        # of their calibrator, and should be stored only once.
        self._estimator_indices: dict[int, int] = {}

    def encode(self, value: Any) -> object:
        """Return the JSON value that stands for `value`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | range):
            return [self.encode(item) for item in value]
        if hasattr(value, "items"):  # It is a dict or a pandas Series.
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, Schema):
            return {"schema": schema_to_json(value)}
        if type(value) is FrozenEstimator:
            return {"frozen": self.encode(value.estimator)}
        if type(value) is Pipeline:
            return {"pipeline": self.encode(value.steps)}
        if isinstance(value, StoredEstimator):
            return self._encode_estimator(value)
        if hasattr(value, "__array__"):
            array = as_numpy(value)
            if array.dtype.kind == "U":
                return {"text": self.encode(array.tolist())}
            if array.dtype.kind == "O":
                return {"objects": self.encode(array.tolist())}
            if array.dtype.kind in "biuf":
                self.arrays.append(array)
                return {"array": len(self.arrays) - 1}
        raise TypeError(f"{type(value).__name__} cannot be saved without pickle. Leave it out, or use joblib.dump.")

    def _encode_estimator(self, estimator: StoredEstimator) -> dict[str, object]:
        """Return the estimator's class, options and fitted attributes, or a reference if it is already encoded."""
        if id(estimator) in self._estimator_indices:
            return {"same": self._estimator_indices[id(estimator)]}
        estimator_class = type(estimator)
        class_name = estimator_class.__name__
        if known_class(class_name) is not estimator_class:
            raise TypeError(f"{class_name} cannot be saved until its class is passed to skprobe.register.")
        fitted = [name for name in stored_names(estimator_class) if hasattr(estimator, name)]
        unlisted = [name for name in vars(estimator) if _FITTED_ATTRIBUTE.fullmatch(name) and name not in fitted]
        if unlisted:
            raise TypeError(f"Saving would lose {listing(unlisted)}. List each in {class_name}.stored.")
        entry = {
            "class": class_name,
            "versions": state_versions(estimator_class),
            "options": {name: self.encode(value) for name, value in _storable_options(estimator).items()},
            "fitted": {name: self.encode(getattr(estimator, name)) for name in fitted},
        }
        self._estimator_indices[id(estimator)] = len(self._estimator_indices)
        return {"estimator": entry}


def _storable_options(estimator: StoredEstimator) -> dict[str, object]:
    """Return the estimator's options, without those that JSON cannot hold and with no particular GPU named."""
    options = estimator.get_params(deep=False)
    for name in _OPTIONS_FOR_FITTING:
        if not isinstance(options.get(name), int | np.integer | None):
            warn(f"The option {name} is an object, so it is not saved. Predictions do not depend on it.")
            del options[name]
    if "device" in options:
        options["device"] = "cpu" if str(options["device"]) == "cpu" else "auto"
    return options


class _Decoder:
    """Turn a tree that `_Encoder` made, and its arrays, back into an estimator."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._estimators: list[StoredEstimator] = []  # They are in the order in which the encoder numbered them.

    def decode(self, value: object) -> Any:
        """Return what the JSON value stands for."""
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        [(type_name, content)] = value.items()
        match type_name:
            case "float":
                return float(content)
            case "dict":
                return {key: self.decode(item) for key, item in content}
            case "array":
                return self._arrays[content]
            case "text":
                return np.array(content, dtype=str)
            case "objects":
                return np.array(content, dtype=object)
            case "schema":
                return schema_from_json(content)
            case "frozen":
                return FrozenEstimator(self.decode(content))
            case "pipeline":
                return Pipeline([tuple(step) for step in self.decode(content)])
            case "same":
                return self._estimators[content]
            case "estimator":
                return self._decode_estimator(content)
        raise hdf5.Damaged(f"it holds a value of the unknown type {type_name!r}")

    def _decode_estimator(self, entry: dict[str, Any]) -> StoredEstimator:
        """Return the estimator, with its state migrated from the version that saved it."""
        estimator_class = known_class(entry["class"])
        if estimator_class is None:
            raise ValueError(
                f"Its class {entry['class']!r} is not an estimator of this skprobe. If the class is yours, pass it to "
                "skprobe.register before loading. If not, upgrade skprobe."
            )
        state = {name: self.decode(value) for name, value in (entry["options"] | entry["fitted"]).items()}
        estimator = restored(estimator_class, state, entry.get("versions", {}))
        known_names = {*inspect.signature(estimator_class).parameters, *stored_names(estimator_class)}
        unknown = sorted(vars(estimator).keys() - known_names)
        if unknown:
            raise ValueError(
                f"It holds {listing(unknown)}, which this version of {estimator_class.__name__} does not have. "
                "Upgrade to the version that saved it."
            )
        self._estimators.append(estimator)
        return estimator
