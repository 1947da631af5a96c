"""Image files, decoded and given the model's own preprocessing."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from PIL import Image

from extract.options import Options
from extract.sources.base import Batch
from extract.sources.decoding import SUFFIXES, decode, why_unreadable
from extract.sources.workers import IndexedSource, count_workers
from skprobe.messages import listing
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel

_REMEDY = "or leave such files out with --skip-bad (skip_bad=True)."


def are_image_paths(strings: Sequence[str], model: LoadedModel) -> bool:
    """To a model with a tokeniser any string is a text."""
    if model.tokenize is not None:
        return False
    return any(os.path.splitext(name)[1].lower() in SUFFIXES for name in strings) or os.path.isfile(strings[0])


@dataclass(frozen=True)
class ImagePreparer:
    """The part of a model that workers need."""

    prepare: Callable[[Image.Image], torch.Tensor]
    keyword: str | None

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        if model.prepare_image is None:
            raise ValueError(
                "The data is images, but the model has no image preprocessing of its own. Name an image model "
                "(timm:, torchvision:, hf:), or give a Dataset that makes its inputs, as FILE.py:FACTORY."
            )
        return cls(model.prepare_image, model.image_keyword)

    def stack(self, rows: list[torch.Tensor]) -> Inputs:
        shapes = sorted({tuple(row.shape) for row in rows})
        if len(shapes) > 1:
            raise ValueError(f"The preprocessing gives images of several shapes: {listing(shapes)}. Make it resize.")
        pixels = torch.stack(rows)
        return Inputs((pixels,)) if self.keyword is None else Inputs((), {self.keyword: pixels})


class ImageSource(IndexedSource):
    """`names` are paths from `folder`, and the rows' ids."""

    from_files = True
    may_skip = True  # With or without the option, so that adding it resumes a run that a bad file stopped.

    def __init__(self, folder: Path, names: Sequence[str], model: LoadedModel, options: Options) -> None:
        self._preparer = ImagePreparer.of(model)
        self._workers = count_workers(options)
        self._folder = folder
        self._names = names
        self.n_rows = len(names)
        self.row_ids = np.array(names, str)
        self.preprocessing = model.preprocessing
        self._skip_bad = options.skip_bad
        digest = xxhash.xxh3_128()
        missing = []
        for name in names:
            try:
                status = os.stat(os.path.join(folder, name))
                digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
            except OSError:
                missing.append(name)
                digest.update(ascii(name).encode())
        if missing and (not self._skip_bad or len(missing) == len(names)):
            remedy = "which start from there unless they are absolute." if len(missing) == len(names) else _REMEDY
            raise FileNotFoundError(
                f"{len(missing):,} of {len(names):,} images are not found from {folder.absolute()}: "
                f"{listing(missing)}. Correct the paths, {remedy}"
            )
        self.identity = digest.hexdigest()

    def paths_of(self, row_ids: list[str]) -> list[str]:
        """With the id too, where a table gives the rows other ids than their paths."""
        assert self.row_ids is not None
        rows = np.flatnonzero(np.isin(self.row_ids, row_ids)).tolist()
        if len(rows) != len(row_ids):  # Ids that repeat do not tell which file it was.
            return row_ids
        named = zip([self._names[row] for row in rows], self.row_ids[rows].tolist(), strict=True)
        return [name if name == row_id else f"{name} (id {row_id})" for name, row_id in named]

    def row_key(self, row: int) -> bytes:
        return xxhash.xxh3_128_digest(Path(self._folder, self._names[row]).read_bytes())

    def _read(self, rows: Sequence[int]) -> Batch:
        prepared = []
        skipped = {}
        for place, row in enumerate(rows):
            path = os.path.join(self._folder, self._names[row])
            try:
                image = decode(path)
            except MemoryError:
                raise  # No fault of the file's, so it is not skipped.
            except Exception as error:  # Pillow's decoders raise many kinds.
                skipped[place] = why_unreadable(error)
                if not self._skip_bad:
                    raise ValueError(
                        f"The image {path} cannot be read: {skipped[place]}. Replace it, {_REMEDY}"
                    ) from error
            else:
                prepared.append(self._preparer.prepare(image))
        return Batch(self._preparer.stack(prepared) if prepared else None, skipped=skipped)
