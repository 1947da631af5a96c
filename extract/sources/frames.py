"""Which DataFrames and Datasets of Hugging Face are tables of raw inputs, and what they call their classes."""

from typing import Any

from extract.options import TABLE_OPTIONS, Options
from extract.sources.layouts import LABEL_KEYS
from skprobe.common.extras import is_instance
from skprobe.files.tables.typed import TypedTable, from_dataset, from_frame, is_named
from skprobe.messages import listing

_PREPARED = {"input_ids", "pixel_values"}


def as_table(data: Any, options: Options) -> TypedTable | None:
    """None for other data, and for those that already hold what the model takes."""
    if is_instance(data, "datasets", "DatasetDict"):
        raise TypeError(f"The data has the splits {listing(data)}. Give one that the model was not trained on.")
    is_asked = options.prompt is not None or any(getattr(options, name) is not None for name in TABLE_OPTIONS)
    if is_instance(data, "pandas", "DataFrame"):
        is_numeric = all(dtype.kind in "biuf" for dtype in data.dtypes)
        return from_frame(data) if is_asked or not is_numeric else None
    if is_instance(data, "datasets", "Dataset") and (is_asked or _is_raw(data)):
        return from_dataset(data)
    return None


def label_names_of(data: Any) -> list[str] | None:
    """The names of a ClassLabel: of a Dataset's column, or of the label column of a whole Dataset."""
    if is_instance(data, "datasets", "Dataset") or is_instance(data, "datasets", "IterableDataset"):
        features = data.features or {}
        feature = next((features[key] for key in LABEL_KEYS if key in features), None)
    else:
        feature = getattr(data, "features", None)
    return list(feature.names) if feature is not None and is_named(feature) else None


def _is_raw(dataset: Any) -> bool:
    """A transform or a tensor format is the user's own preprocessing."""
    if dataset.format["type"] == "custom" or _PREPARED & set(dataset.column_names):
        return False
    shown = [dataset.features[name] for name in dataset.format["columns"]]
    has_texts = any(getattr(feature, "dtype", None) in ("string", "large_string") for feature in shown)
    has_images = any(is_instance(feature, "datasets", "Image") for feature in shown)
    return has_texts or (has_images and dataset.format["type"] is None)
