"""Record how an extraction's images were prepared, whether by the model's preprocessor or by a Dataset's transform."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from extract.options import Options
from extract.sources.arrays import ArraySource
from extract.sources.base import Source
from extract.sources.datasets import DatasetSource
from extract.sources.mirrored import MirroredSource
from skprobe.common.ranks import current_ranks
from skprobe.images.options import ImageOptions
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.images.steps import range_after
from skprobe.images.translation import common_shape, outputs_agree, steps_of, trial_outputs
from skprobe.messages import option, warn
from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.loading import LoadedModel
from skprobe.provenance import ImagesRecord

# Values that are this many times too large are on another scale. Another mean and std do not stretch them so far.
_OTHER_SCALE = 10


def record_images(source: Source, model: LoadedModel, options: Options, example: Inputs) -> ImagesRecord | None:
    """Return the record of how the images were prepared, or None if the inputs are not images.

    This also warns of what had to be assumed, and refuses options for images that would have no effect. `example` is
    the first few rows, as the model gets them.
    """
    if isinstance(source, MirroredSource):
        source = source.originals
    preprocessor = model.preprocessor if isinstance(model.preprocessor, ImagePreprocessor) else None
    is_first_rank = current_ranks().rank == 0
    if preprocessor is not None and source.preprocessing is not None:
        if is_first_rank:
            for message in preprocessor.warnings:
                warn(message)
        return _record_of_preprocessor(preprocessor)

    # The inputs are texts, or tensors that the user prepared.
    tensor = next(example.tensors())
    row_shape = tuple(tensor.shape[1:])
    record = _record_of_tensors(source, preprocessor) if len(row_shape) == 3 else None
    if record is not None and "same_as" in record:
        return record
    _refuse_unused_options(options.images, row_shape)
    if record is not None and preprocessor is not None and is_first_rank:
        _warn_of_other_scale(tensor, preprocessor, model)
    return record


def _record_of_preprocessor(preprocessor: ImagePreprocessor) -> ImagesRecord:
    return {"steps": preprocessor.steps, "one_size": preprocessor.gives_one_size()}


def _record_of_tensors(source: Source, preprocessor: ImagePreprocessor | None) -> ImagesRecord:
    """Return what can be known of images that come as tensors. A Dataset's `.transform` may show their steps."""
    if not isinstance(source, DatasetSource):
        return {"steps": None, "one_size": isinstance(source, ArraySource)}
    if source.has_own_collate:  # The user's collate_fn may do anything to the images.
        return {"steps": None, "one_size": False}
    datasets = _innermost_datasets(source.dataset)
    transform = _shared_transform(datasets)
    if transform is None:
        is_one_array = len(datasets) == 1 and type(datasets[0]) is data.TensorDataset
        return {"steps": None, "one_size": is_one_array}
    outputs = trial_outputs(transform)
    if (
        preprocessor is not None
        and preprocessor.record is not None
        and outputs_agree(outputs, trial_outputs(preprocessor.transform))
    ):
        record = _record_of_preprocessor(preprocessor)
        record["same_as"] = preprocessor.record
        return record
    return {"steps": steps_of(transform), "one_size": common_shape(outputs) is not None}


def _innermost_datasets(dataset: object) -> list[object]:
    """Return the Datasets that hold the items, from inside any ConcatDataset and Subset."""
    if isinstance(dataset, data.ConcatDataset):
        return [inner for part in dataset.datasets for inner in _innermost_datasets(part)]
    if isinstance(dataset, data.Subset):
        return _innermost_datasets(dataset.dataset)
    return [dataset]


def _shared_transform(datasets: list[object]) -> Callable[..., Any] | None:
    """Return the `.transform` that makes every input of these Datasets from a PIL image, if there is one."""
    first, *others = (getattr(dataset, "__dict__", {}).get("transform") for dataset in datasets)
    if not callable(first) or any(other is not first for other in others):
        return None
    return first if all(map(_only_applies_transform, datasets)) else None


class _RecordingTransform:
    """Calls a transform, and keeps the arguments and a copy of the result of each call."""

    def __init__(self, transform: Callable[..., object]) -> None:
        self.transform = transform
        self.calls: list[tuple[tuple[object, ...], Tensor | None]] = []

    def __call__(self, *args: object, **kwargs: object) -> object:
        result = self.transform(*args, **kwargs)
        self.calls.append((args, result.clone() if isinstance(result, Tensor) else None))
        return result


def _only_applies_transform(dataset: Any) -> bool:
    """Tell whether the input in a Dataset's first item is exactly what its `.transform` made of a PIL image."""
    if len(dataset) == 0:
        return True
    recording = _RecordingTransform(dataset.transform)
    dataset.transform = recording
    try:
        with torch.random.fork_rng(devices=[]):
            item_input = next(tensors_in(dataset[0]), None)
    except LookupError:  # Its items are indexed by other keys than numbers.
        return False
    finally:
        dataset.transform = recording.transform
    if len(recording.calls) != 1:
        return False
    args, transformed = recording.calls[0]
    if len(args) != 1 or not isinstance(args[0], Image.Image):
        return False
    return transformed is not None and item_input is not None and torch.equal(item_input, transformed)


def _refuse_unused_options(images: ImageOptions, row_shape: tuple[int, ...]) -> None:
    """Refuse options for images, since the data is tensors. Their own size may be given, to build the model for it."""
    unused = images.given
    if images.image_size in (row_shape[1:], row_shape[:2]):
        unused.remove("image_size")
    if unused:
        raise ValueError(
            f"{', '.join(map(option, unused))} would have no effect: the data is tensors of the shape {row_shape}, "
            "which go to the model as they are. Prepare them yourself and drop that, or give the images as files or "
            "PIL images."
        )


def _warn_of_other_scale(images: Tensor, preprocessor: ImagePreprocessor, model: LoadedModel) -> None:
    """Warn if a few images, which go to the model as they are, are on another scale than its preprocessor gives."""
    if preprocessor.steps is None or preprocessor.range_warning or not images.is_floating_point():
        return
    expected_low, expected_high = range_after(preprocessor.steps)
    low = images.min().item()
    high = images.max().item()
    is_too_large = high > _OTHER_SCALE * max(expected_high, -expected_low)

    # The user's own model may have been trained on values from 0 to 1, whatever its architecture's default is. So
    # such values are suspect only if the preprocessor is known to be the one that training used.
    is_from_library = model.spec is not None and model.source_digest is None
    is_as_trained = (is_from_library or preprocessor.is_from_user) and not preprocessor.warnings
    expects_other_than_0_to_1 = expected_low < 0 or expected_high > _OTHER_SCALE
    is_unscaled = 0 <= low < high <= 1 and expects_other_than_0_to_1 and is_as_trained

    if is_too_large or is_unscaled:
        raw_form = "files or PIL images" if preprocessor.passes_uint8 else "uint8 from 0 to 255"
        warn(
            f"The first images have values from {low:.3g} to {high:.3g}, and the model's own preprocessing gives "
            f"{expected_low:.3g} to {expected_high:.3g}. Floats go to the model as they are. Unless it was trained on "
            f"such values, prepare them as in training, or give them as {raw_form}, which get its preprocessing."
        )
