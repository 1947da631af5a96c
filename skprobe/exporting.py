"""`export`: load a model and its calibrator, read the example, and write the checked file.

This is the one module of skprobe that imports `extract`, whose readers it needs for an example in any form.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sklearn.base import BaseEstimator

from skprobe.calibrators.pipelines import last_step
from skprobe.common.torch_settings import building_model
from skprobe.images.options import ImageOptions
from skprobe.network.loading import load_model
from skprobe.network.loading.factories import defined_in_file
from skprobe.network.loading.from_transformers import Precision
from skprobe.preprocessing.texts import TextPreprocessor
from skprobe.serving.export import ExportReport, check_format, export_verified
from skprobe.storage.saving import load


def export(
    model: object,
    calibrator: BaseEstimator | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    example: object = None,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    allow_other_weights: bool = False,
    upsample: bool = False,
    tokenizer: object = None,
    transform: Callable[..., object] | str | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
) -> ExportReport:
    """Write a model and its calibrator as one ONNX or .pt2 file, which gives calibrated logits.

    The file is run, and is kept only if it agrees with `predict_proba`. It then replaces any file at `path`.

    Parameters
    ----------
    model : as for `extract_activations`
    calibrator : fitted calibrator or DecisionPolicy, or the path of a saved one
    path : path that ends in .onnx or .pt2
    example : data in any form that `extract_activations` takes, with or without labels, optional
        The file is traced with and checked on the first 256 of these rows. By default, inputs are made up within the
        ranges that the extraction saw.
    weights, weights_key, tokenizer, transform : as for `extract_activations`
        The calibrator records which weights of a checkpoint were taken, and how images were prepared. Both are
        repeated without being given again.
    allow_other_weights : bool
        Accept a model whose weights are not the ones that were calibrated, or whose code differs.
    upsample : bool
        For pixels, give the outputs at the images' height and width, if the model's logits are smaller.
    text_column, pair_column, image_column : str, optional
        The columns of the example, if it is a table in which they do not have the usual names.

    Returns
    -------
    report : object
        Print it to see the files, the shape of each input with its free axes, and the result of the check. It has
        them as `files`, `inputs`, `limits` and `difference`. For texts it also says how they must be prepared.
    """
    path = Path(path).expanduser()
    check_format(path)
    if isinstance(model, str) and ".py:" in model:  # The factory's file may register the user's own calibrator class.
        defined_in_file(model)
    if isinstance(calibrator, str | os.PathLike):
        calibrator = load(calibrator)
    final = last_step(calibrator)
    if not hasattr(final, "schema_"):
        raise TypeError(
            f"The calibrator must be a fitted calibrator of skprobe or the path of a saved one, and is an unfitted or "
            f"other {type(final).__name__}. The order is export(model, calibrator, path)."
        )
    provenance = final.schema_.provenance
    precision: Precision | None = None if provenance.prompt is None else "float32"
    with building_model():
        loaded = load_model(
            model,
            weights,
            weights_key=weights_key,
            tokenizer=tokenizer,
            images=ImageOptions.parsed(transform, None, None, None, None),
            earlier=provenance,
            language_model=precision,
        )
    batches = None
    if example is not None:
        from extract.example import read_example

        columns = {"text_column": text_column, "pair_column": pair_column, "image_column": image_column}
        batches = read_example(loaded, example, calibrator, allow_other_weights, **columns)
    report = export_verified(calibrator, loaded, path, allow_other_weights, batches, upsample)
    if provenance.preprocessing is not None and isinstance(loaded.preprocessor, TextPreprocessor):
        return replace(report, preprocessing=provenance.describe_preprocessing())
    return report
