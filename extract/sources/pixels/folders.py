"""Match the files of images with the files of their masks, by name."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from extract.options import Options
from extract.sources.images import list_files
from skprobe.images.decoding import has_image_suffix
from skprobe.images.masks import ARRAY_SUFFIX
from skprobe.messages import listing, option, warn

# Where one folder holds both, the masks are the files that have such a word in their path.
_MASK_WORD = re.compile(r"(?<![a-z])(masks?|labels?|annotations?|gt)(?![a-z])", re.IGNORECASE)
# A name may start by saying what kind of file it is. Any other start, such as "train_", is part of the name.
_KIND_PREFIX = re.compile(r"(^|(?<=/))(images?|imgs?|masks?|labels?|annotations?|gt)([_\- ./]|(?=\d))", re.IGNORECASE)
_SEPARATOR = re.compile(r"[_\- .]")


def files_in(folder: Path, *, with_arrays: bool = False) -> list[str]:
    """Return the sorted paths of the images below a folder, from that folder. Masks may also be files of arrays."""
    if not folder.is_dir():
        raise FileNotFoundError(f"The folder {folder} does not exist. Check the path.")
    names = sorted(list_files(folder))
    found = [name for name in names if has_image_suffix(name) or (with_arrays and name.endswith(ARRAY_SUFFIX))]
    others = sorted(set(names) - set(found))
    if not found:
        raise ValueError(f"{folder} holds no images (other files: {listing(others)}). Check the path.")
    if others:
        warn(f"Files in {folder} that are not named as images are passed over: {listing(others)}.")
    return found


def split_folder(folder: Path, options: Options) -> tuple[list[str], list[str]]:
    """Return the images and the masks of one folder. If it has no masks, it must not seem to have any."""
    names = files_in(folder, with_arrays=True)
    masks = [name for name in names if _MASK_WORD.search(name) or name.endswith(ARRAY_SUFFIX)]
    images = sorted(set(names) - set(masks))
    if not images and options.no_labels:
        return names, []
    base_names = [os.path.splitext(os.path.basename(name))[0] for name in images]
    has_namesakes = len(set(base_names)) < len(base_names)
    if not images or (has_namesakes and not masks and not options.no_labels):
        raise ValueError(
            f"It is not clear which files in {folder} are images and which are masks: {listing(names, 4)}. Give the "
            f"folder of images as the data, and that of their masks as {option('masks')}. If all are images, pass "
            f"{option('no_labels', True)}."
        )
    return images, masks


def matched(images: Sequence[str], masks: Sequence[str], options: Options) -> dict[str, str]:
    """Map each image to its mask. Their names may differ in the extension, and in an ending such as "_mask".

    A file without a partner is refused, unless such files may be left out.
    """
    image_keys = _ways_to_name(images, "images")
    mask_keys = _ways_to_name(masks, "masks")
    by_image, by_mask = max(product(image_keys, mask_keys), key=lambda keys: len(keys[0].keys() & keys[1].keys()))
    pairs = {image: by_mask[key] for key, image in by_image.items() if key in by_mask}

    problems = []
    if lone_images := sorted(set(images) - pairs.keys()):
        problems.append(f"{len(lone_images):,} of {len(images):,} images have no mask: {listing(lone_images)}.")
    if lone_masks := sorted(set(masks) - set(pairs.values())):
        problems.append(f"{len(lone_masks):,} of {len(masks):,} masks have no image: {listing(lone_masks)}.")
    if problems and not (pairs and options.skip_bad):
        skipping = f", or leave such files out with {option('skip_bad', True)}" if pairs else ""
        raise ValueError(
            f"{' '.join(problems)} Name each mask as its image, apart from the extension and an ending that all "
            f"masks share. Or list the pairs in a table with the columns 'image' and 'mask'{skipping}."
        )
    if problems:
        warn(f"{' '.join(problems)} They are left out.")
    return pairs


def _ways_to_name(names: Sequence[str], kind: str) -> list[dict[str, str]]:
    """Return the files by their keys, for each way to make a key of a name. The most literal way comes first."""
    stems = [os.path.splitext(name)[0] for name in names]
    counts = Counter(stems)
    if len(counts) < len(stems):
        twins = [name for name, stem in zip(names, stems, strict=True) if counts[stem] > 1]
        raise ValueError(f"Some {kind} differ only in their extension: {listing(twins)}. Keep one of each.")
    ways = []
    for starts in (stems, [_KIND_PREFIX.sub("", stem) for stem in stems]):
        for ending in ["", *_commonest_endings(starts)]:
            by_key = {stem.removesuffix(ending): name for stem, name in zip(starts, names, strict=True)}
            if len(by_key) == len(names):
                ways.append(by_key)
    return ways


def _commonest_endings(stems: Sequence[str]) -> list[str]:
    """Return the endings that most of the names have, such as "_mask". One that is only a number does not count."""
    counts: Counter[str] = Counter()
    for stem in map(os.path.basename, stems):
        endings = (stem[separator.start() :] for separator in _SEPARATOR.finditer(stem, 1))
        counts.update(ending for ending in endings if any(map(str.isalpha, ending)))
    return sorted((ending for ending, count in counts.items() if count > len(stems) / 2), key=len)
