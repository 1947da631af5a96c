"""Save and load calibrators as arrays and JSON in HDF5. Loading builds only estimators that are already known."""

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
from skprobe.common.state import StoredEstimator, known_class, restored, state_versions, stored_names
from skprobe.messages import listing, warn
from skprobe.schema import Schema
from skprobe.storage import hdf5
from skprobe.storage.cache.layout import schema_from_json, schema_to_json

KIND = "calibrator"
VERSION = 2

_FITTED = re.compile(r"[a-zA-Z]\w*_")
_ONLY_FOR_FITTING = ("cv", "random_state")  # Where one is an object, the default is stored in its place.


def save(calibrator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted calibrator, or a Pipeline of probes and a calibrator, to one file, atomically.

    It also takes a `DecisionPolicy`. The file holds arrays and JSON, and no code.
    """
    last = last_step(calibrator)
    if not isinstance(last, BaseCalibrator):
        raise TypeError(f"save takes a calibrator and then a path, not {type(last).__name__}. Use joblib for others.")
    check_is_fitted(last)
    encoder = _Encoder()
    header = {"calibrator": encoder.encode(calibrator), "written_by": skprobe.__version__}
    header["checksums"] = [hdf5.checksum(array) for array in encoder.arrays]
    header["arrays"] = [[array.dtype.str, array.shape] for array in encoder.arrays]
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Make it, or save elsewhere.")
    with atomic.written_whole(target) as temporary, hdf5.created(temporary, KIND, VERSION, header) as file:
        for number, array in enumerate(encoder.arrays):
            file[f"arrays/{number}"] = array


def load(path: str | os.PathLike[str]) -> Any:
    """Read a calibrator that `save` wrote. It runs on a GPU if there is one, wherever it was fitted."""
    path = Path(path).expanduser()
    with hdf5.opened(path, KIND, VERSION) as (file, header):
        arrays = []
        for number, (expected, (dtype, shape)) in enumerate(zip(header["checksums"], header["arrays"], strict=True)):
            array = hdf5.read_array(file, f"arrays/{number}")
            if (hdf5.checksum(array), array.dtype.str, list(array.shape)) != (expected, dtype, shape):
                raise hdf5.Damaged(f"array {number} fails its checksum")
            arrays.append(array)
    try:
        return _Decoder(arrays).decode(header["calibrator"])
    except (hdf5.Damaged, KeyError, IndexError, TypeError) as error:
        raise hdf5.damaged(path, KIND, error) from error
    except ValueError as error:
        raise ValueError(f"The calibrator {path} cannot be loaded. {error}") from None


class _Encoder:
    """JSON's own values stand for themselves. Any other is an object with one key, which names its type."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._estimators: dict[int, int] = {}  # Frozen probes are both an option and the fit: store them once.

    def encode(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | range):
            return [self.encode(item) for item in value]
        if hasattr(value, "items"):  # A dict, or a pandas Series.
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, Schema):
            return {"schema": schema_to_json(value)}
        if type(value) is FrozenEstimator:
            return {"frozen": self.encode(value.estimator)}
        if type(value) is Pipeline:
            return {"pipeline": self.encode(value.steps)}
        if isinstance(value, StoredEstimator):
            return self._estimator(value)
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype.kind in "UO":
                return {"text" if array.dtype.kind == "U" else "objects": self.encode(array.tolist())}
            if array.dtype.kind in "biuf":
                self.arrays.append(array)
                return {"array": len(self.arrays) - 1}
        raise TypeError(f"{type(value).__name__} cannot be saved without pickle. Leave it out, or use joblib.dump.")

    def _estimator(self, estimator: BaseEstimator) -> dict[str, Any]:
        if id(estimator) in self._estimators:
            return {"same": self._estimators[id(estimator)]}
        kind = type(estimator)
        if known_class(kind.__name__) is not kind:
            raise TypeError(f"{kind.__name__} cannot be saved until its class is passed to skprobe.register.")
        names = [name for name in stored_names(kind) if hasattr(estimator, name)]
        if unlisted := [name for name in vars(estimator) if _FITTED.fullmatch(name) and name not in names]:
            raise TypeError(f"Saving would lose {listing(unlisted)}. List each in {kind.__name__}.stored.")
        options = estimator.get_params(deep=False)
        for name in _ONLY_FOR_FITTING:
            if not isinstance(options.get(name), int | np.integer | None):
                warn(f"The option {name} is an object, and is not saved. Predictions do not depend on it.")
                del options[name]
        if "device" in options:
            options["device"] = "cpu" if str(options["device"]) == "cpu" else "auto"
        entry = {
            "class": kind.__name__,
            "versions": state_versions(kind),
            "options": {name: self.encode(value) for name, value in options.items()},
            "fitted": {name: self.encode(getattr(estimator, name)) for name in names},
        }
        self._estimators[id(estimator)] = len(self._estimators)
        return {"estimator": entry}


class _Decoder:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._estimators: list[BaseEstimator] = []

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        match kind:
            case "float":
                return float(content)
            case "dict":
                return {key: self.decode(item) for key, item in content}
            case "array":
                return self._arrays[content]
            case "text" | "objects":
                return np.array(content, dtype=str if kind == "text" else object)
            case "schema":
                return schema_from_json(content)
            case "frozen":
                return FrozenEstimator(self.decode(content))
            case "pipeline":
                return Pipeline([tuple(step) for step in self.decode(content)])
            case "same":
                return self._estimators[content]
            case "estimator":
                return self._estimator(content)
        raise hdf5.Damaged(f"it holds a value of the unknown type {kind!r}")

    def _estimator(self, entry: dict[str, Any]) -> BaseEstimator:
        kind = known_class(entry["class"])
        if kind is None:
            raise ValueError(
                f"Its class {entry['class']!r} is not an estimator of this skprobe. If it is yours, pass it to "
                "skprobe.register before loading. If not, upgrade skprobe."
            )
        state = {name: self.decode(value) for name, value in (entry["options"] | entry["fitted"]).items()}
        estimator = restored(kind, state, entry.get("versions", {}))
        if unknown := sorted(vars(estimator).keys() - {*inspect.signature(kind).parameters, *stored_names(kind)}):
            raise ValueError(f"This {kind.__name__} has no {listing(unknown)}. Upgrade to the version that saved it.")
        self._estimators.append(estimator)
        return estimator
