"""Open images with their masks, for the task "pixels". This module only decides what kind of data it is.

folders.py   matches the files of images and masks by name
examples.py  looks up one image and its mask, in two sequences or in a Dataset
labels.py    decides what the numbers in a mask mean
source.py    prepares the images, moves their masks alike, and samples the pixels
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils import data as torch_data

from extract.options import Options, refuse_table_options
from extract.sources.arrays import read_npz
from extract.sources.columns import column_option, expected_names
from extract.sources.datasets import sampled_indices
from extract.sources.groups import checked_groups
from extract.sources.pixels.examples import IMAGE_NAMES, MASK_NAMES, Items, Pairs, are_paths
from extract.sources.pixels.folders import files_in, matched, split_folder
from extract.sources.pixels.source import PixelSource
from extract.sources.tables import as_table, portable_path, read_cells
from extract.sources.workers import count_workers
from skprobe.common.extras import is_instance
from skprobe.files.roles import INPUT_ROLES, find_named, find_usual, names_in
from skprobe.files.tables import Table, read_table
from skprobe.files.tables.typed import TypedTable, from_dataset
from skprobe.images.decoding import has_image_suffix, is_image_in_memory
from skprobe.messages import listing, option
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.factories import call_factory
from skprobe.reading import Parts

_COLUMN_NAMES = {"image": IMAGE_NAMES, "label": MASK_NAMES, "group": INPUT_ROLES["group"], "id": INPUT_ROLES["id"]}
_ROLE_NAMES = {"image": "images", "label": "masks", "group": "groups", "id": "row ids"}


def open_pixels(data: Any, model: LoadedModel, options: Options) -> PixelSource:
    """Return the source for images and masks, in any form that `extract_activations` takes."""
    for name in ("augment", "text_column", "pair_column"):
        if getattr(options, name) is not None:
            raise ValueError(f"{option(name)} cannot be used with {option('task', 'pixels')}. Drop it.")
    if options.masks is not None:
        if not _is_path(data) or not Path(data).expanduser().is_dir():
            raise ValueError(f"{option('masks')} goes with a folder of images, and the data is not one. Check both.")
        data = (data, options.masks)
    if _is_path(data):
        return _open_path(Path(data).expanduser(), model, options)
    if _is_images_and_masks(data):
        return _open_pair(data[0], data[1], model, options)
    if isinstance(data, Image.Image) or hasattr(data, "__array__") or are_paths(data):
        table = as_table(data, options)
        if table is not None:
            return _open_table(table, Path(), model, options)
        return _open_pair([data] if isinstance(data, Image.Image) else data, None, model, options)
    if is_instance(data, "datasets", "DatasetDict"):
        raise TypeError(f"The data has the splits {listing(data)}. Give one that the model was not trained on.")
    if is_instance(data, "datasets", "Dataset") and data.format["type"] is None:
        return _open_table(from_dataset(data), Path(), model, options)
    return _open_dataset(data, model, options)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_images_and_masks(data: object) -> bool:
    """Tell whether this is (images, masks), and not a sequence of two images or of two items."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    images, masks = data
    if isinstance(images, Mapping):
        return False
    if _is_path(images):
        return not has_image_suffix(images) or isinstance(data, tuple)
    if isinstance(data, tuple):
        return True
    # A list of two is two items, unless it holds whole lists or stacks of images and of masks.
    return isinstance(images, list) or getattr(images, "ndim", 0) == 4 or masks is None


def _open_path(path: Path, model: LoadedModel, options: Options) -> PixelSource:
    """Open a folder, one image, an .npz file, a table, or what FILE.py:FACTORY returns."""
    if path.is_dir():
        refuse_table_options(options)
        images, masks = split_folder(path, options)
        return _open_files(path, images, path, masks, model, options)
    if path.suffix == ".py" or (".py:" in path.name and not path.is_file()):
        return open_pixels(call_factory(str(path))[0], model, options)
    if not path.is_file():
        raise FileNotFoundError(f"The data {path} does not exist, or is not a regular file. Check the path.")
    if has_image_suffix(path):
        return _open_files(path.parent, [path.name], path.parent, [], model, options)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, model, options)
    expected = [*expected_names(options), *names_in(MASK_NAMES)]
    table = read_table(
        path, expected=expected, delimiter=options.delimiter, encoding=options.encoding, sheet=options.sheet
    )
    return _open_table(table, path.parent, model, options)


def _open_npz(path: Path, model: LoadedModel, options: Options) -> PixelSource:
    images, masks, groups = read_npz(path)
    used = {"images": Parts("array", ["X"]), "masks": Parts("array", ["y"])}
    source = _open_pair(images, masks, model, options, used)
    if groups is not None:
        source.use_groups(checked_groups(groups, str(path)), Parts("array", ["groups"]))
    return source


def _open_pair(
    images: Any, masks: Any, model: LoadedModel, options: Options, used: Mapping[str, Parts] | None = None
) -> PixelSource:
    """Open two folders, or two sequences. `masks` may be None, and `used` is what to call the two."""
    refuse_table_options(options)
    if options.no_labels:
        masks = None
    if _is_path(images) and not has_image_suffix(images) and (masks is None or _is_path(masks)):
        return _open_folders(Path(images).expanduser(), masks and Path(masks).expanduser(), model, options)
    if any(_is_path(part) or is_image_in_memory(part) for part in (images, masks)):
        raise TypeError("The data must be two folders, or a sequence of images and one of masks. Put one in a list.")
    examples = Pairs(images, masks)
    first = examples[0].image if len(examples) else None
    row_ids = [os.fspath(image) for image in images] if _is_path(first) and all(map(_is_path, images)) else None
    parts = {role: part for role, part in (used or {}).items() if role == "images" or masks is not None}
    return PixelSource(examples, parts, model, options, row_ids)


def _open_folders(images: Path, masks: Path | None, model: LoadedModel, options: Options) -> PixelSource:
    if masks is None:
        return _open_files(images, files_in(images), images, [], model, options)
    if images.resolve() == masks.resolve():
        return _open_path(images, model, options)
    mask_names = files_in(masks, with_arrays=True)
    image_names = files_in(images)
    if masks.resolve().is_relative_to(images.resolve()):
        inner = masks.resolve().relative_to(images.resolve())
        image_names = [name for name in image_names if not Path(name).is_relative_to(inner)]
    return _open_files(images, image_names, masks, mask_names, model, options)


def _open_files(
    image_folder: Path, images: list[str], mask_folder: Path, masks: list[str], model: LoadedModel, options: Options
) -> PixelSource:
    """Open images and masks by their paths from two folders. Without masks, the images are unlabelled."""
    mask_paths = None
    of_masks = Parts(None, ["none"])
    if masks and not options.no_labels:
        pairs = matched(images, masks, options)
        images = list(pairs)
        mask_paths = [os.path.join(mask_folder, pairs[name]) for name in images]
        of_masks = Parts(None, ["matched by name", f"as in {pairs[images[0]]!r}"])
    used = {"images": Parts(None, [f"{len(images):,}", f"as in {images[0]!r}"]), "masks": of_masks}
    examples = Pairs([os.path.join(image_folder, name) for name in images], mask_paths)
    return PixelSource(examples, used, model, options, images)


def _open_table(table: Table, folder: Path, model: LoadedModel, options: Options) -> PixelSource:
    """Open a table whose images and masks are paths from `folder`, or are stored in it."""
    roles = _columns(table, options)
    stored = {role: _stored_values(table, index) for role, index in roles.items() if role in ("image", "label")}
    text_roles = {role: index for role, index in roles.items() if stored.get(role) is None}
    cells = read_cells(table, text_roles) if text_roles else {}
    columns: dict[str, object] = {}
    for role, values in stored.items():
        if values is None:
            values = [os.path.join(folder, portable_path(folder, name)) for name in cells[role]]
        columns[role] = values

    used = {_ROLE_NAMES[role]: Parts("column", [table.header[index]]) for role, index in roles.items()}
    ids = cells.get("id", cells.get("image"))
    if "id" in cells and len(set(cells["id"])) < len(cells["id"]):  # Such ids would make several images count as one.
        ids = cells.get("image")
        del roles["id"], used["row ids"]
    source = PixelSource(Pairs(columns["image"], columns.get("label")), used, model, options, ids)
    if "group" in cells:
        source.groups = np.array(cells["group"])
    left_out = [index for index in range(len(table.header)) if index not in roles.values()]
    source.left_out = Parts("column", table.names(left_out)) if left_out else None
    return source


def _columns(table: Table, options: Options) -> dict[str, int]:
    """Return the column of the images, and those of the masks, groups and ids that the table has."""
    named = {role: getattr(options, f"{role}_column") for role in _COLUMN_NAMES}
    roles = {role: find_named(table, name, column_option(role)) for role, name in named.items() if name is not None}
    for role, tiers in _COLUMN_NAMES.items():
        if role not in roles and not (role == "label" and options.no_labels):
            index = find_usual(table, _ROLE_NAMES[role], tiers, roles.values(), column_option(role))
            if index is not None:
                roles[role] = index
    lacks_masks = "label" not in roles and len(roles) < len(table.header) and not options.no_labels
    if "image" not in roles or lacks_masks:
        raise ValueError(
            f"{table.path} has no columns of images and masks by usual names, such as 'image' and 'mask': it has "
            f"{listing(table.header, 20)}. Name them with {column_option('image')} and {column_option('label')}, or "
            f"pass {option('no_labels', True)} if there are no masks."
        )
    return roles


def _stored_values(table: Table, column: int) -> Sequence[object] | None:
    """Return a column that holds images or masks themselves, or None if it holds their paths."""
    if not isinstance(table, TypedTable):
        return None
    values = table.values(column)
    return None if len(values) == 0 or _is_path(values[0]) else values


def _open_dataset(data: Any, model: LoadedModel, options: Options) -> PixelSource:
    """Open a DataLoader, or anything else that has a length and items."""
    refuse_table_options(replace(options, image_column=None, label_column=None, group_column=None))
    loader = data if isinstance(data, torch_data.DataLoader) else None
    dataset: Any = data if loader is None else loader.dataset
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, Mapping)
    is_stream = isinstance(dataset, torch_data.IterableDataset) or (loader is not None and loader.batch_sampler is None)
    if is_stream or not is_indexed:
        raise TypeError(
            f"With {option('task', 'pixels')}, the data must be (images, masks), a path, a table, or a Dataset that "
            f"has a length and gives one image an item. It is a {type(dataset).__name__}. Put a stream in a list."
        )
    indices = None
    collate = None
    if loader is not None:
        indices, batch_size = sampled_indices(loader)
        collate = None if loader.collate_fn is torch_data.default_collate else loader.collate_fn
        options = replace(options, workers=count_workers(options) if options.workers else loader.num_workers)
    items = Items(dataset, range(len(dataset)) if indices is None else indices, collate, options)
    items.check_mask_transform()
    source = PixelSource(items, items.used, model, options)
    source.warn_if_random()
    source.left_out = items.left_out
    if loader is not None:
        source.batch_size = batch_size
    return source
