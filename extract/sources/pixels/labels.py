"""Decide what the numbers in masks mean: which mark pixels with no label, and whether the classes count from 1."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from extract.options import Options
from extract.sources.base import KnownClasses
from skprobe.files.labels import listed_labels
from skprobe.images.masks import Mask, MaskError
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.labels.matching import whole_number
from skprobe.messages import listing, option
from skprobe.network.loading import LoadedModel
from skprobe.provenance import MasksRecord

_TORCH_IGNORED = -100  # torch's losses ignore this label by default, and no class can have it.
_WHITE = 255


@dataclass(frozen=True)
class MaskLabels:
    """How the numbers in masks become labels."""

    ignore_label: int | None
    is_reduced: bool  # Whether 0 marks pixels with no label, and every other number is 1 more than its class.
    origin: str = ""  # What gave `ignore_label`, if the user did not.
    class_numbers: tuple[int, ...] = ()  # The number that masks have for each logit, if `classes` lists those.

    @classmethod
    def chosen(cls, model: LoadedModel, options: Options, are_raw: bool) -> Self:
        """Follow the options, or else `like`, or else the model. `are_raw` says that its processor gets the images."""
        earlier = None if options.earlier is None else options.earlier.schema.provenance.masks
        class_numbers = tuple(listed_numbers(options))
        preprocessor = model.preprocessor
        is_reduced = isinstance(preprocessor, ImagePreprocessor) and preprocessor.reduces_labels and are_raw
        if class_numbers or (earlier is not None and earlier["are_raw"] and not earlier["is_reduced"]):
            is_reduced = False
        ignore_label, origin = _ignore_label(model, options, earlier, class_numbers)
        return cls(ignore_label, is_reduced, origin, class_numbers)

    def record(self, are_raw: bool) -> MasksRecord:
        """Return these settings as provenance stores them."""
        record: MasksRecord = {"ignore_label": self.ignore_label, "is_reduced": self.is_reduced, "are_raw": are_raw}
        if self.class_numbers:
            record["class_numbers"] = list(self.class_numbers)
        return record

    def described(self) -> list[str]:
        """Return the phrases that "What was read" shows."""
        phrases = []
        if self.is_reduced:
            phrases.append("0 is ignored and 1 is the first class (do_reduce_labels)")
        if self.ignore_label is not None:
            phrases.append(f"{self.ignore_label} is ignored" + (f", as {self.origin} says" if self.origin else ""))
        if not phrases:
            phrases.append(f"none is ignored (see {option('ignore_label')})")
        if self.class_numbers:
            phrases.append(f"the classes are numbered {listing(self.class_numbers)}")
        return phrases

    def is_labelled(self, mask: Mask) -> NDArray[np.bool_]:
        """Return which pixels have a label."""
        ignored = [_TORCH_IGNORED]
        if self.ignore_label is not None:
            ignored.append(self.ignore_label)
        if self.is_reduced:
            ignored += [0, _WHITE]
        return ~np.isin(mask, ignored)

    def labels(self, numbers: Mask) -> NDArray[np.int64]:
        """Return the labels of pixels that have one."""
        return numbers.astype(np.int64) - int(self.is_reduced)

    def check(self, mask: Mask, classes: KnownClasses) -> None:
        """Refuse a mask that has a number which is no class. All its pixels count, whichever are sampled."""
        numbers = np.unique(mask)
        numbers = numbers[self.is_labelled(numbers)]
        labels = self.labels(numbers)
        is_unmatched = (np.array(classes.find(labels.tolist())) < 0) & ~classes.unknown_rows(labels)
        if not is_unmatched.any():
            return
        unmatched = numbers[is_unmatched].tolist()
        n_classes = classes.n_classes
        ignoring = f"If pixels with no label have {unmatched[-1]}, pass {option('ignore_label', unmatched[-1])}."
        if n_classes == 2 and unmatched == [_WHITE]:
            fix = f"If 255 marks the second class, pass {option('classes', [0, _WHITE])}. {ignoring}"
        else:
            fix = (
                f"{ignoring} If masks number the classes otherwise, as from 1, list their number for each logit in "
                f"{option('classes')}. If a resize or a compression blended the labels, give the original masks."
            )
        raise MaskError(
            f"has labels that match none of the model's {n_classes:,} classes: {listing(unmatched)}. "
            f"{classes.describe_classes()} {fix}"
        )


def _ignore_label(
    model: LoadedModel, options: Options, earlier: MasksRecord | None, class_numbers: tuple[int, ...]
) -> tuple[int | None, str]:
    """Return the number that marks pixels with no label, and what gave that number if the user did not."""
    if options.ignore_label is not None:
        number = whole_number(str(options.ignore_label))
        if number is None:
            raise ValueError(
                f"{option('ignore_label')} must be the number that masks have at pixels with no label, such as "
                f"255; got {options.ignore_label!r}."
            )
        return number, ""
    if earlier is not None:
        return earlier["ignore_label"], option("like")
    config = getattr(model.module, "config", None)
    of_model = getattr(config, "semantic_loss_ignore_index", getattr(config, "loss_ignore_index", None))
    # Every config has a default here. For two classes, masks often have 255 at the object.
    if of_model is not None and of_model not in class_numbers and getattr(config, "num_labels", 0) > 2:
        return of_model, "the model's config"
    return None, ""


def listed_numbers(options: Options) -> list[int]:
    """Return the option `classes` if it lists the number that masks have for each class, and otherwise no numbers."""
    names = [] if options.classes is None else listed_labels(options.classes) or []
    numbers = [number for name in names if (number := whole_number(str(name))) is not None]
    return numbers if len(numbers) == len(names) else []
