"""Match the user's labels to the model's logit columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from extract.sources.base import Source
from skprobe.classes import resolve_classes
from skprobe.network.loading import LoadedModel


class LabelMap:
    """`class_names` names the columns, if anything does, and `columns` turns labels into column numbers."""

    def __init__(self, source: Source, model: LoadedModel, classes: Sequence[Any] | None, n_classes: int) -> None:
        self._n_classes, self._classes = n_classes, classes
        self.class_names = model.class_names if classes is None else np.asarray(classes).tolist()
        if self.class_names is None and source.labels is not None and source.labels.dtype.kind in "USO":
            self.class_names = resolve_classes(source.labels, n_classes)[0].tolist()

    def columns(self, labels: np.ndarray) -> np.ndarray:
        return resolve_classes(labels, self._n_classes, self.class_names, self._classes)[1]
