"""What the provenance records of how its images were prepared, by the model's preprocessing or by a Dataset's own."""

from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch.utils import data

from extract.options import Options
from extract.pixel_range import doubt_pixel_range
from extract.sources.arrays import ArraySource
from extract.sources.base import Source
from extract.sources.datasets import DatasetSource
from extract.sources.mirrored import MirroredSource
from skprobe.common.ranks import current_ranks
from skprobe.images.steps import size_after
from skprobe.images.translation import common_shape as one_shape
from skprobe.images.translation import outputs_agree as are_alike
from skprobe.images.translation import steps_of
from skprobe.images.translation import trial_outputs as trial_rows
from skprobe.messages import warn
from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.loading import LoadedModel
from skprobe.provenance import ImagesRecord


def record_images(source: Source, model: LoadedModel, options: Options, example: Inputs) -> ImagesRecord | None:
    """The record of the images, or None for other inputs. It warns of what had to be assumed."""
    source = source.originals if isinstance(source, MirroredSource) else source
    shape = tuple(next(example.tensors()).shape[1:])
    if source.preprocessing is not None and model.tokenize is None:
        for doubt in model.image_doubts if current_ranks().rank == 0 else ():
            warn(doubt)
        return _of_model(model)
    images = _of_tensors(source, model) if len(shape) == 3 else None
    if images is None or "same_as" not in images:
        _refuse_unused_flags(options, shape)
        if images and current_ranks().rank == 0:
            doubt_pixel_range(next(example.tensors()), model)
    return images


def _of_model(model: LoadedModel) -> ImagesRecord:
    if model.image_steps is not None:
        return {"steps": model.image_steps, "one_size": size_after(model.image_steps) is not None}
    assert model.prepare_image is not None
    return {"steps": None, "one_size": one_shape(trial_rows(model.prepare_image)) is not None}


def _of_tensors(source: Source, model: LoadedModel) -> ImagesRecord:
    if not isinstance(source, DatasetSource):
        return {"steps": None, "one_size": isinstance(source, ArraySource)}
    datasets = _leaves(source.dataset)
    transform = None if source.has_own_collate else _shared_transform(datasets)
    if transform is None:
        is_arrays = len(datasets) == 1 and type(datasets[0]) is data.TensorDataset
        return {"steps": None, "one_size": is_arrays and not source.has_own_collate}
    rows = trial_rows(transform)
    if model.preprocessing is not None and model.prepare_image and are_alike(rows, trial_rows(model.prepare_image)):
        record = _of_model(model)
        record["same_as"] = model.preprocessing
        return record
    return {"steps": steps_of(transform), "one_size": one_shape(rows) is not None}


def _leaves(dataset: Any) -> list[Any]:
    if isinstance(dataset, data.ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in _leaves(part)]
    return _leaves(dataset.dataset) if isinstance(dataset, data.Subset) else [dataset]


def _shared_transform(datasets: list[Any]) -> Any:
    """The one `.transform` that makes every input from an image, if there is one."""
    first, *others = (getattr(dataset, "__dict__", {}).get("transform") for dataset in datasets)
    if not callable(first) or any(other is not first for other in others):
        return None
    return first if all(map(_gives_what_it_transforms, datasets)) else None


@dataclass
class _Watched:
    transform: Any
    calls: list[tuple[Any, Any]] = field(default_factory=list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.transform(*args, **kwargs)
        self.calls.append((args, result.clone() if torch.is_tensor(result) else None))
        return result


def _gives_what_it_transforms(dataset: Any) -> bool:
    """Whether an item's input is just what `.transform` made of a PIL image."""
    if not len(dataset):
        return True
    watched = _Watched(dataset.transform)
    dataset.transform = watched
    try:
        with torch.random.fork_rng(devices=[]):
            given = next(tensors_in(dataset[0]), None)
    except LookupError:  # Its rows go by other keys than numbers.
        return False
    finally:
        dataset.transform = watched.transform
    if len(watched.calls) != 1:
        return False
    args, made = watched.calls[0]
    is_of_image = len(args) == 1 and isinstance(args[0], Image.Image)
    return is_of_image and made is not None and given is not None and torch.equal(given, made)


def _refuse_unused_flags(options: Options, shape: tuple[int, ...]) -> None:
    """A size that the tensors have already may be needed to build the model."""
    images = options.images
    unused = [flag for flag in images.given if flag != "image_size" or images.image_size not in (shape[1:], shape[:2])]
    if unused:
        raise ValueError(
            f"{', '.join(unused)} would have no effect: the data is tensors of the shape {shape}, which go to the "
            "model as they are. Prepare them yourself and drop that, or give the images as files or PIL images."
        )
