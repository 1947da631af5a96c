"""Images with their masks, before either is decoded: in two sequences, or in the items of a Dataset."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils import data

from extract.options import Options
from extract.sources.arrays import ArraySource
from extract.sources.item_layout import LABEL_KEYS
from skprobe.common.arrays import as_numpy
from skprobe.files.roles import INPUT_ROLES, Tiers, names_in
from skprobe.images.decoding import is_image_in_memory
from skprobe.messages import listing, option
from skprobe.reading import Parts

IMAGE_NAMES: Tiers = [("pixel_values",), *INPUT_ROLES["image"], ("images",)]
MASK_NAMES: Tiers = [
    ("mask", "masks", "mask_path", "annotation", "segmentation", "segmentation_mask", "segmentation_map"),
    (*LABEL_KEYS, "label_path"),
]

_N_CHECKED_ITEMS = 4


@dataclass(frozen=True)
class Example:
    """One input, as the user gave it."""

    image: object
    mask: object = None
    group: object = None


class Examples(ABC):
    """Inputs that can be looked up by their number."""

    has_masks: bool
    has_groups = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, number: int) -> Example: ...

    @property
    def are_files(self) -> bool:
        """Whether every image and mask is known to be a path. Worker processes can then read them."""
        return False

    def digest(self) -> str | None:
        """Return a digest that changes whenever an image or a mask does, or None if that would mean decoding them."""
        return None


class Pairs(Examples):
    """A sequence of images, and one of their masks or None."""

    def __init__(self, images: Any, masks: Any) -> None:
        self._columns = [_by_position(column) for column in (images, masks) if column is not None]
        self.has_masks = masks is not None
        if masks is not None and len(images) != len(masks):
            raise ValueError(
                f"The data's lengths differ: it has {len(images):,} images and {len(masks):,} masks. Give one mask "
                "for each image."
            )

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, number: int) -> Example:
        return Example(*(column[number] for column in self._columns))

    @property
    def are_files(self) -> bool:
        return all(map(are_paths, self._columns))

    def digest(self) -> str | None:
        digest = xxhash.xxh3_128()
        for column in self._columns:
            if are_paths(column):
                digest.update(ascii([_file_status(path) for path in column]).encode())
            elif isinstance(column, np.ndarray | torch.Tensor):
                digest.update(ArraySource(column).identity.encode())
            else:
                return None
        return digest.hexdigest()


class Items(Examples):
    """The items of a Dataset at `indices`: (image, mask), a dict that has both, or an image alone.

    A loader's own `collate` function gets one item at a time, so that it pads no image to the size of another.
    """

    def __init__(
        self, dataset: Any, indices: Sequence[object], collate: Callable[..., Any] | None, options: Options
    ) -> None:
        self._dataset = dataset
        self._indices = indices
        self._collate = collate
        self._keys: dict[str, Hashable] = {}  # For "images", "masks" and "groups", their key in an item.
        self.used = {"images": Parts(None, ["item"])}
        self.left_out: Parts | None = None
        item: Any = self._item(0) if len(indices) else None
        if _has_parts(item):
            parts = dict(item) if isinstance(item, Mapping) else dict(enumerate(item))
            self._keys = _keys_in_dict(parts, options) if isinstance(item, Mapping) else _keys_in_tuple(parts, options)
            self.used = {role: Parts(None, [f"item[{key!r}]"]) for role, key in self._keys.items()}
            others = [f"item[{key!r}]" for key in parts if key not in self._keys.values()]
            self.left_out = Parts(None, others) if others else None
        self.has_masks = "masks" in self._keys
        self.has_groups = "groups" in self._keys

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, number: int) -> Example:
        item = self._item(number)
        if not self._keys:
            return Example(item)
        parts = {role: item[key] for role, key in self._keys.items()}
        return Example(parts["images"], parts.get("masks"), parts.get("groups"))

    def _item(self, number: int) -> Any:
        item = self._dataset[self._indices[number]]
        if self._collate is None:
            return item
        batch = self._collate([item])
        if isinstance(batch, Mapping):
            return {key: values[0] for key, values in batch.items()}
        if isinstance(batch, tuple | list) and len(batch) > 1:
            return [values[0] for values in batch]
        return batch[0]

    def check_mask_transform(self) -> None:
        """Refuse a `target_transform` that blends the labels of the first masks, or rounds them all away.

        Its results are whole numbers, so nothing else would show it.
        """
        owner = self._dataset
        while isinstance(owner, data.Subset):
            owner = owner.dataset
        transform = getattr(owner, "target_transform", None)
        if not self.has_masks or not callable(transform):
            return
        # The Dataset's own masks are used, because one with a palette is always resized by nearest resampling.
        joint = getattr(owner, "transforms", None)  # torchvision's Datasets call the transform through this.
        holders: list[Any] = [each for each in (owner, joint) if getattr(each, "target_transform", None) is transform]
        counts: list[tuple[int, int]] = []

        def counting(mask: object) -> object:
            result = transform(mask)
            if all(isinstance(each, Image.Image | np.ndarray | torch.Tensor) for each in (mask, result)):
                counts.append((_count_labels(mask), _count_labels(result)))
            return result

        try:
            for holder in holders:
                holder.target_transform = counting
            for number in range(min(len(self), _N_CHECKED_ITEMS)):
                self._item(number)
        finally:
            for holder in holders:
                holder.target_transform = transform
        if any(after > before for before, after in counts):
            raise ValueError(
                "The Dataset's target_transform gives a mask more labels than it had, so it blends neighbouring "
                "classes. Resize masks with nearest resampling, as interpolation=InterpolationMode.NEAREST does."
            )
        if len(counts) == _N_CHECKED_ITEMS and all(before > 2 and after == 1 for before, after in counts):
            raise ValueError(
                "The Dataset's target_transform gives all pixels of a mask one label. ToTensor divides labels by 255, "
                "and whole numbers of those are 0. Make masks with PILToTensor or numpy.array."
            )


def are_paths(values: Any) -> bool:
    """Tell whether this is a list of paths."""
    return isinstance(values, list) and all(isinstance(value, str | os.PathLike) for value in values)


def _by_position(column: Any) -> Any:
    """Return a sequence that numbers index. A Series is indexed by its labels, and paths may come in an array."""
    return list(column) if isinstance(column, tuple) or getattr(column, "ndim", 0) == 1 else column


def _file_status(path: str | os.PathLike[str]) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except OSError:  # Reading the file will report it.
        return (os.path.basename(path),)
    return os.path.basename(path), status.st_size, status.st_mtime_ns


def _count_labels(mask: object) -> int:
    """Return the number of different values in a mask, or of different colours if its channels come last."""
    values = np.asarray(mask) if isinstance(mask, Image.Image) else as_numpy(mask)
    if values.ndim == 3 and values.shape[-1] in (3, 4):
        return len(np.unique(values.reshape(-1, values.shape[-1]), axis=0))
    return len(np.unique(values))


def _has_parts(item: object) -> bool:
    return isinstance(item, Mapping | tuple | list) and not is_image_in_memory(item)


def _keys_in_tuple(parts: Mapping[int, Any], options: Options) -> dict[str, Hashable]:
    if options.group_column is not None:
        raise ValueError(f"{option('group_column')} names a key, and the items are not dicts. Use {option('groups')}.")
    maps = [index for index, part in parts.items() if isinstance(part, Image.Image) or np.ndim(part) >= 2]
    if any(index > 1 for index in maps):
        raise ValueError(
            f"The Dataset's items have several parts that could be the mask, at the indices {listing(maps[1:])}. Make "
            "each item (image, mask), or a dict with the keys 'image' and 'mask'."
        )
    if len(parts) == 1 or options.no_labels:
        return {"images": 0}
    return {"images": 0, "masks": 1}


def _keys_in_dict(item: Mapping[Any, object], options: Options) -> dict[str, Hashable]:
    wanted = {"images": ("image_column", IMAGE_NAMES), "groups": ("group_column", INPUT_ROLES["group"])}
    if not options.no_labels:
        wanted["masks"] = ("label_column", MASK_NAMES)
    keys: dict[str, Hashable] = {}
    for role, (option_name, tiers) in wanted.items():
        named = getattr(options, option_name)
        found = [[key for key in item if str(key).lower() in tier] for tier in tiers]
        if named is not None:
            found = [[key for key in item if key == named]]
        candidates = next(filter(None, found), [])
        may_lack = named is None and (role == "groups" or (role == "masks" and len(item) == len(keys)))
        if len(candidates) == 1:
            keys[role] = candidates[0]
        elif candidates or not may_lack:
            unlabelled = f", or pass {option('no_labels', True)}" if role == "masks" else ""
            raise ValueError(
                f"It is not clear which key of the Dataset's items holds the {role}: they have {listing(item, 20)}. "
                f"Call it {names_in(tiers)[0]!r}, or name it with {option(option_name)}{unlabelled}."
            )
    return keys
