"""Check that our logits are the object's own: call the user's object on a few of their rows, and compare.

This is for a model that can be called on raw inputs, such as a pipeline. Each row runs alone, once through the object
and once through the network that is tapped, so only their preparation of the row and their outputs can differ.
"""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from extract.sources.base import Source
from skprobe.messages import counted, option, warn
from skprobe.network.inputs import Inputs, main_tensor
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.original import Original
from skprobe.network.padding import rounding_of
from skprobe.preprocessing import Preprocessor
from skprobe.preprocessing.features import FeaturePreprocessor
from skprobe.preprocessing.texts import TextPreprocessor

_SMALLEST_LOG_PROBABILITY = -15.0  # Below this, a probability in half precision has lost its digits.
_FLOAT32_ROUNDING = 1e-5  # Probabilities are rounded by about this share, however small the logits are.


def check_own_logits(model: LoadedModel, network: nn.Module, source: Source, device: torch.device) -> None:
    """Warn if `network`, which is our copy of the model, gives some of the source's rows other logits than the object.

    A row is not compared if it came as tensors, or if an option such as `max_length` has it prepared in another way.
    """
    original = model.original
    if original is None or model.preprocessor is None or source.preprocessing is None:
        return
    raw_inputs = source.raw_inputs()
    if len(raw_inputs) == 0:
        return
    if original.needs_pairs and not isinstance(raw_inputs[0], tuple):
        raise ValueError(
            "A cross-encoder scores pairs of texts, and each row has one text. Give a list of pairs, or name the "
            f"table's column of second texts with {option('pair_column')}."
        )

    differences = {}
    for row in _rows_to_compare(raw_inputs, model.preprocessor):
        try:
            inputs = Inputs(*model.preprocessor.prepare([raw_inputs[row]]))
            if inputs.has_same_tensors(Inputs(*original.preprocessor.prepare([raw_inputs[row]]))):
                differences[row] = _difference(original, raw_inputs[row], network, inputs.suited_to(network, device))
        except Exception:  # The object is the user's code. The run itself reports a row that we cannot read.
            continue
    differing = {row: difference for row, difference in differences.items() if difference > 0}
    if differing:
        worst = max(differing, key=differing.__getitem__)
        warn(
            f"skprobe's logits differ from what {original.name} itself gives, on {len(differing)} of "
            f"{counted(len(differences), 'checked row')}, by up to {differing[worst]:.2g} (row {worst}). So the "
            "calibration will not hold for its outputs. "
            + _likely_cause(original, model.preprocessor, [raw_inputs[row] for row in differing])
        )


def _rows_to_compare(raw_inputs: Sequence[Any], preprocessor: Preprocessor) -> list[int]:
    """Return the first, the middle and the last row, with the longest text or else the rarest kind of image."""
    n_rows = len(raw_inputs)
    rows = {0, n_rows // 2, n_rows - 1}
    if isinstance(preprocessor, TextPreprocessor):
        lengths = [len(row) if isinstance(row, str) else sum(map(len, row)) for row in raw_inputs]
        rows.add(lengths.index(max(lengths)))
    elif isinstance(raw_inputs, list):  # Any other sequence of images may decode each one that is looked at.
        kinds = [_kind_of_image(image) for image in raw_inputs]
        rarest, _ = Counter(kinds).most_common()[-1]
        rows.add(kinds.index(rarest))
    return sorted(rows)


def _kind_of_image(image: object) -> object:
    """Return a file's suffix, or the mode of a PIL image, such as "RGBA"."""
    if isinstance(image, str):
        return os.path.splitext(image)[1].lower()
    return image.mode if isinstance(image, Image.Image) else None


def _difference(original: Original, raw_input: object, network: nn.Module, inputs: Inputs) -> float:
    """Return how far the object's logits for one input are from ours, or 0 if rounding or chance explains it."""
    logits = _logits(network, inputs)
    with torch.no_grad():
        scores = original.scores(raw_input).cpu().double().flatten()
    tolerance = rounding_of(network) * float(logits.nan_to_num(neginf=0).abs().max()) + _FLOAT32_ROUNDING
    distance = _distance(scores, logits, original.is_multi_label)
    if distance <= tolerance:
        return 0.0
    is_random = _largest_gap(_logits(network, inputs), logits) > tolerance / 2  # Another check warns of that.
    return 0.0 if is_random else distance


def _logits(network: nn.Module, inputs: Inputs) -> Tensor:
    with torch.no_grad():
        logits = main_tensor(network(*inputs.args, **inputs.kwargs))
    assert logits is not None
    return logits.cpu().double().flatten()


def _distance(scores: Tensor, logits: Tensor, is_multi_label: bool) -> float:
    """Return the largest gap between the object's scores and our logits. The scores may be logits or probabilities."""
    as_logits = _largest_gap(scores, logits)
    if (scores < 0).any() or (scores > 1).any():
        return as_logits
    expected = functional.logsigmoid(logits) if is_multi_label or len(logits) == 1 else logits.log_softmax(dim=0)
    floor = _SMALLEST_LOG_PROBABILITY
    return min(as_logits, _largest_gap(scores.log().clamp(min=floor), expected.clamp(min=floor)))


def _largest_gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).nan_to_num(nan=0.0).abs().max())


def _likely_cause(original: Original, preprocessor: Preprocessor, differing: list[Any]) -> str:
    """Return the sentences that say why these raw inputs probably got other logits, and what to do."""
    if isinstance(preprocessor, FeaturePreprocessor):
        return (
            "A subclass may have a predict_proba of its own. Make such changes in a step of a Pipeline, or serve "
            "with the Extractor, which gives the logits that were calibrated."
        )
    serving = "or serve with skprobe.calibrated_pipeline, which gives the logits that were calibrated."
    if not isinstance(preprocessor, TextPreprocessor):
        return (
            "It may treat transparent or 16-bit images otherwise, or have code of its own around its model. Give a "
            f"{option('transform')} that prepares images as it does, {serving}"
        )
    lengths = [preprocessor.prepare([row]).kwargs["input_ids"].shape[1] for row in differing]
    if preprocessor.max_length is not None and min(lengths) >= preprocessor.max_length:
        return (
            f"Those texts are long: skprobe cuts them to {preprocessor.max_length:,} tokens, and {original.name} may "
            f"not. Raise {option('max_length')}, or make {original.name} cut them too, as truncation=True does."
        )
    return (
        "It may change the texts before its model, or the scores after it, by a parameter or by code of its own. Make "
        f"such changes to the data or inside the model, {serving}"
    )
