"""`Extractor`: a scikit-learn transformer from raw inputs to Activations."""

import inspect
import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from extract.model_cache import ModelCache, ModelCacheSlot, Row
from extract.naming import Naming, name_columns
from extract.options import DEFAULTS, SPECS
from extract.sources.workers import IndexedSource
from skprobe.activations import Activations, ArrayStore
from skprobe.common.own_output import OwnOutputTransformer
from skprobe.labels.headers import check_same_inputs
from skprobe.messages import listing, option
from skprobe.reading import reading_lines
from skprobe.schema import Schema
from skprobe.tasks import POSITION_TASKS

# A step of a Pipeline is called many times, so it shows no progress unless it is asked to.
_DEFAULTS = {name: DEFAULTS[name] for name, spec in SPECS.items() if spec.in_extractor} | {"progress": False}


class Extractor(OwnOutputTransformer, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Run a network over raw inputs, as the first step of a Pipeline.

    X is a sequence of texts, image paths or PIL images, a DataFrame or Dataset of those, or the model's inputs as
    arrays. The model is loaded at the first call. Clones share it, and the rows that it has computed.

    `transform` works without `fit`. Fitting matches the labels to the model's classes, as extraction does. It also
    prints what it read on standard error, unless a clone has printed the same.

    Parameters
    ----------
    model : as for `extract_activations`
    **options
        The options of `extract_activations`, except those that add or drop rows, or concern files and label columns.

    Attributes
    ----------
    naming_ : object
        The logit columns that are kept, and their names.
    plan_ : object
        The blocks and their pooling, so that a reloaded Extractor gives the same features.
    feature_names_in_ : array of str
        The column names, if X was a DataFrame of numbers. A later DataFrame with them in another order is refused.
    """

    def __init__(self, model: object, **options: Any) -> None:
        unknown = [name for name in options if name not in _DEFAULTS]
        if unknown:
            raise TypeError(f"Extractor has no option {listing(unknown)}. Its options are {listing(_DEFAULTS, 50)}.")
        self.model = model
        self.__dict__.update(_DEFAULTS | options)
        self._transform = self.__dict__.pop("transform")  # Under its own name, this option would hide the method.
        self._own = ModelCacheSlot()  # It holds the cache that this Extractor used last.
        self._shared = ModelCacheSlot()  # It holds the cache that this Extractor or any of its clones used last.
        self._is_serving = False  # This is true if the last call transformed a single row.

    def fit(self, X: object, y: ArrayLike | None = None) -> Self:
        """Choose the blocks, and match the labels y, of shape (n_rows,), to the model's classes."""
        cache = self._model_cache(read_weights=True)
        _refuse_single_input(X)
        source = cache.open(X, y)
        job = cache.job(X, source)
        self.naming_ = name_columns(source, cache.model, cache.options, _schema_of(source, job.schema))
        self.plan_ = job.plan
        self.__dict__.pop("feature_names_in_", None)
        if source.input_header is not None:
            self.feature_names_in_ = np.array(source.input_header, object)
        cache.tell_once(reading_lines(self.naming_.applied_to(job.schema)))
        self._is_serving = False
        return self

    def transform(self, X: object) -> Activations:
        """Return the Activations of X, in memory."""
        cache = self._model_cache(read_weights=False)
        _refuse_single_input(X)
        source = cache.open(X)
        if hasattr(self, "feature_names_in_"):
            check_same_inputs(self.feature_names_in_.tolist(), source.input_header)
        # Cached rows are safe to use only after every weight has been read, which costs as much as running one row.
        # So while single rows are served one after another, each goes through the network.
        uses_cached_rows = source.n_rows > 1 or not self._is_serving
        if uses_cached_rows:
            cache = self._model_cache(read_weights=True)
        job = cache.job(X, source, getattr(self, "plan_", None))
        schema = _schema_of(source, job.schema)
        naming = getattr(self, "naming_", None) or name_columns(source, cache.model, cache.options, schema)
        rows = cache.cached_rows(job, source) if uses_cached_rows else cache.compute_rows(job, source, [0])
        self._is_serving = source.n_rows == 1
        return _as_activations(rows, source, schema, naming)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the model and the options."""
        # A model of scikit-learn is already trained, so its own parameters are not ones that a search could set.
        params = {name: value for name, value in super().get_params(deep).items() if not name.startswith("model__")}
        return params | {"transform": self._transform}

    def set_params(self, **params: Any) -> Self:
        """Set the model or options. This undoes the fit, unless they leave the columns the same, as `device` does."""
        of_model = [name for name in params if name.startswith("model__")]
        if of_model:
            raise ValueError(
                f"An Extractor never trains or changes its model, so it cannot set {listing(of_model)}. Tune the model "
                "on its training rows first. To compare fitted models in a search, wrap each in FrozenEstimator."
            )
        if not all(name in SPECS and SPECS[name].keeps_fit for name in params):
            for fitted in ("naming_", "plan_", "feature_names_in_"):
                self.__dict__.pop(fitted, None)
        self._transform = params.pop("transform", self._transform)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted Extractor with the very same arguments.

        scikit-learn would copy the model, which doubles its memory, and would clone `like`, which loses its fit.
        """
        clone = type(self)(**self.get_params(deep=False))
        clone._shared = self._shared
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. Any option that was added after it was written gets its default."""
        defaults = {name: value for name, value in _DEFAULTS.items() if name != "transform"}
        super().__setstate__(defaults | state)

    def _model_cache(self, read_weights: bool) -> ModelCache:
        """Return a model cache for the present arguments. The model is loaded only if no clone holds a current one."""
        arguments = {name: getattr(self, name) for name in ("model", *_DEFAULTS)} | {"transform": self._transform}
        cache = self._current_cache(arguments, read_weights)
        if cache is None:
            self._hold(None)  # This frees an outdated model before the next one loads.
            cache = ModelCache(arguments)
        if cache.model.task in POSITION_TASKS:
            raise ValueError(
                f"An Extractor gives one row for each input, and {option('task', cache.model.task)} gives many. "
                "Fit the calibrator on what extract_activations returns, and serve it with CalibratedModel."
            )
        self._hold(cache)
        return cache

    def _current_cache(self, arguments: dict[str, object], read_weights: bool) -> ModelCache | None:
        own = self._own.cache
        if own is not None and own.is_current(arguments, read_weights):
            return own
        shared = self._shared.cache
        if shared is not None and shared is not own and shared.is_current(arguments, read_weights):
            return shared
        return None

    def _hold(self, cache: ModelCache | None) -> None:
        self._own.cache = cache
        self._shared.cache = cache


def _refuse_single_input(X: object) -> None:
    is_image = hasattr(X, "getpixel")
    if isinstance(X, str | os.PathLike) or is_image:
        raise TypeError("X must hold one input for each row, but it is a single input. Put it in a list: [x].")


def _schema_of(source: IndexedSource, of_job: Schema) -> Schema:
    """Return a job's schema with the column names of this source. The job may have been planned on other data."""
    return replace(of_job, provenance=replace(of_job.provenance, input_header=source.input_header))


def _as_activations(rows: list[Row], source: IndexedSource, schema: Schema, naming: Naming) -> Activations:
    """Stack the rows, and keep the logit columns of `naming`. `schema` describes the rows, which have all columns."""
    *features, logits = (np.stack(block) for block in zip(*rows, strict=True))
    arrays: dict[str | None, np.ndarray] = dict(zip(schema.block_sizes, features, strict=True))
    arrays[None] = logits[:, naming.columns]
    recorded = {"row_ids": source.row_ids, "groups": source.groups}
    columns = {name: column for name, column in recorded.items() if column is not None}
    return Activations.from_store(ArrayStore(naming.applied_to(schema), source.n_rows, arrays, columns))


# scikit-learn and help() read the parameters from the signature, so it lists each option in place of `**options`.
Extractor.__init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "model")]
    + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _DEFAULTS.items()]
)
