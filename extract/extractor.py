"""Extractor: a scikit-learn transformer from raw inputs to Activations."""

import inspect
import os
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from extract.api import extract_activations
from extract.naming import name_columns
from extract.resident import Resident, Slot
from skprobe.activations import Activations, ArrayStore
from skprobe.common.own_output import OwnOutputTransformer
from skprobe.messages import listing

# A transformer gives one row for each that it is given, takes its labels from y, and writes no file.
_LEFT_OUT = {"model", "data", "augment", "skip_bad", "no_labels", "label_column"}
_LEFT_OUT |= {"out", "force", "delimiter", "encoding", "sheet"}
_KEEP_THE_FIT = {"batch_size", "device", "workers", "progress", "amp", "dtype"}
_DEFAULTS = {
    name: False if name == "progress" else parameter.default
    for name, parameter in inspect.signature(extract_activations).parameters.items()
    if name not in _LEFT_OUT
}


class Extractor(OwnOutputTransformer, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Run a network over raw inputs, as the first step of a Pipeline.

    X is a sequence of texts, image paths or PIL images, a DataFrame or Dataset of those, or the model's inputs as
    arrays. The model is loaded at the first call. Clones share it, and the rows that it has computed.

    `transform` needs no `fit`. Fitting matches the labels to the model's classes, as extraction does.

    Parameters
    ----------
    model : as for `extract_activations`
    **options
        Those of `extract_activations`, but for the ones that add or drop rows, or concern files and label columns.

    Attributes
    ----------
    naming_ : object
        The logit columns that are kept, and their names.
    plan_ : object
        The blocks and their pooling, so that a reloaded Extractor gives the same features.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        if unknown := [name for name in options if name not in _DEFAULTS]:
            raise TypeError(f"Extractor has no option {listing(unknown)}. Its options are {listing(_DEFAULTS, 50)}.")
        self.model = model
        self.__dict__.update(_DEFAULTS | options)
        self._transform = self.__dict__.pop("transform")  # Under its own name it would hide the method.
        self._own = Slot()
        self._shared = Slot()  # The one that any clone used last.
        self._is_serving = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the blocks, and match the labels y, of shape (n_rows,), to the model's classes."""
        resident = self._resident(read_weights=True)
        source = resident.open(_checked(X), y)
        job = resident.job(X, source)
        self.naming_ = name_columns(source, resident.model, resident.options, job.schema)
        self.plan_ = job.plan
        self._is_serving = False
        return self

    def transform(self, X: Any) -> Activations:
        """The Activations of X, in memory."""
        resident = self._resident(read_weights=False)
        source = resident.open(_checked(X))
        # Remembered rows are safe only once every weight is read, which costs as much as running one row.
        is_remembered = source.n_rows > 1 or not self._is_serving
        if is_remembered:
            resident = self._resident(read_weights=True)
        job = resident.job(X, source, getattr(self, "plan_", None))
        naming = getattr(self, "naming_", None) or name_columns(source, resident.model, resident.options, job.schema)
        rows = resident.remembered(job, source) if is_remembered else resident.computed(job, source, [0])
        self._is_serving = source.n_rows == 1

        *features, logits = (np.stack(block) for block in zip(*rows, strict=True))
        arrays = dict(zip([*job.schema.block_sizes, None], [*features, logits[:, naming.columns]], strict=True))
        recorded = {"row_ids": source.row_ids, "groups": source.groups}
        columns = {name: column for name, column in recorded.items() if column is not None}
        return Activations.from_store(ArrayStore(naming.applied_to(job.schema), source.n_rows, arrays, columns))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | {"transform": self._transform}

    def set_params(self, **params: Any) -> Self:
        """It forgets the fit, unless only options that leave the columns as they are change, such as `device`."""
        if not _KEEP_THE_FIT.issuperset(params):
            self.__dict__.pop("naming_", None)
            self.__dict__.pop("plan_", None)
        self._transform = params.pop("transform", self._transform)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """The arguments are shared. A copy would double the model, and a clone would unfit `like`."""
        twin = type(self)(**self.get_params(deep=False))
        twin._shared = self._shared
        return twin

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = True
        return tags

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", *_DEFAULTS)} | {"transform": self._transform}

    def _resident(self, read_weights: bool) -> Resident:
        arguments = self._arguments()
        known = filter(None, dict.fromkeys([self._own.resident, self._shared.resident]))
        resident = next((resident for resident in known if resident.suits(arguments, read_weights)), None)
        if resident is None:
            self._hold(None)  # So that an outdated model is freed before the next one loads.
            resident = Resident(arguments)
        self._hold(resident)
        return resident

    def _hold(self, resident: Resident | None) -> None:
        self._own.resident = resident
        self._shared.resident = resident


def _checked(X: Any) -> Any:
    if isinstance(X, str | os.PathLike) or hasattr(X, "getpixel"):
        raise TypeError("X must hold one input for each row, and is a single one. Put it in a list: [x].")
    return X


# scikit-learn and help() read the parameters from the signature.
Extractor.__init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "model")]
    + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _DEFAULTS.items()]
)
