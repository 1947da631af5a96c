"""Export a calibrated model, and keep the file only if running it gives what `predict_proba` does.

An axis of the file is free if it has several sizes among the batches that the file is checked on. The first attempt
has batches of every length that is known to vary. If the model does not allow that, a second attempt fixes the lengths.
A network that labels pixels is tried before those with a free height and width.
"""

import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.base import BaseEstimator
from torch import nn

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step, policy_of
from skprobe.common.atomic import publish, writing
from skprobe.common.extras import require
from skprobe.common.torch_settings import usual_torch
from skprobe.messages import counted, escaped, option, size_text, warn
from skprobe.network.copies import working_copy
from skprobe.network.identity import text_reference
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.network.maps import Points
from skprobe.network.placement import check_not_offloaded
from skprobe.network.plan import tapped_network
from skprobe.network.verbalizer import as_recorded
from skprobe.provenance import Provenance
from skprobe.serving.agreement import check_exported
from skprobe.serving.axes import FileInput, file_inputs, other_image_sizes, shapes_of
from skprobe.serving.earlier_steps import check_earlier_steps
from skprobe.serving.example import example_batches, warn_of_other_shapes
from skprobe.serving.label_sets import SIGMOID_ADVICE
from skprobe.serving.made_up import made_up_batches
from skprobe.serving.metadata import export_metadata
from skprobe.serving.model import CalibratedModel, noise_output
from skprobe.serving.onnx_file import load_onnx, save_onnx
from skprobe.serving.program import load_program, save_program
from skprobe.serving.tracing import largest_sizes, recurrence_as_loops, traced


@dataclass(frozen=True)
class ExportReport:
    """What an export wrote, and how it was checked. Printing it gives the lines that the command prints.

    Attributes
    ----------
    files : dict of path to int
        The size in bytes of the exported file, and then of the file of its weights, if it has one.
    inputs : list
        The `name`, `dtype` and `shape` of each input. In a shape, a free axis has a name in place of a size.
    limits : dict of str to int
        The largest size of each free axis that has one. Beyond it the model fails, or runs other code than was traced.
    difference : float
        The largest difference of a probability from `predict_proba`.
    n_rows : int
        The number of rows that the file was run on.
    had_example : bool
        Whether those rows were the example's. If not, they were made up.
    preprocessing : str or None
        For a model of texts, whose file takes tokens, how a server must make them.
    activation : "softmax" or "sigmoid"
        The function that turns the file's logits into probabilities.
    """

    files: dict[Path, int]
    inputs: list[FileInput]
    limits: dict[str, int]
    difference: float
    n_rows: int
    had_example: bool
    preprocessing: str | None = None
    activation: str = "softmax"

    def __str__(self) -> str:
        (path, size), *others = self.files.items()
        rows = "the example" if self.had_example else counted(self.n_rows, "made-up row")
        lines = [
            f"{path}: {size_text(size)}; its probabilities are within {self.difference:.1e} of predict_proba on {rows}"
        ]
        lines += [f"{other}: {size_text(size)} of weights; keep it beside {path.name}" for other, size in others]
        lines += [f"Input {described}" for described in self.inputs]
        lines += [f"The file holds only for a {axis} of at most {size:,}." for axis, size in self.limits.items()]
        if self.preprocessing is not None:
            lines.append(f"Your code must prepare the inputs: {self.preprocessing}.")
        if self.activation == "sigmoid":
            lines.append(SIGMOID_ADVICE)
        return "\n".join(map(escaped, lines))


class _Case(NamedTuple):
    """A batch with its activations. For tokens and pixels, those are the rows at `points`."""

    batch: Inputs
    X: Activations
    points: Points | None


class _LengthError(ValueError):
    """A failure that a file of fixed lengths might not have."""


def check_format(path: Path) -> None:
    """Refuse a name that gives no format, or a format whose libraries are not installed."""
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"The format of {path.name} is not known. End the name in .onnx, or in .pt2 for torch.export.")
    if suffix == ".onnx":
        for library in ("onnx", "onnxscript", "onnxruntime"):
            require(library)


@usual_torch()
def export_verified(
    calibrator: BaseEstimator,
    model: LoadedModel,
    path: str | os.PathLike[str],
    allow_other_weights: bool = False,
    example: Sequence[Inputs] | None = None,
    upsample: bool = False,
) -> ExportReport:
    """Write a .onnx or .pt2 file, and check it on the batches of `example`, or else on made-up ones."""
    path = Path(path)
    check_format(path)
    check_not_offloaded(model.module)
    served = CalibratedModel(model.module, calibrator, allow_other_weights=allow_other_weights, upsample=upsample).cpu()
    provenance = last_step(calibrator).schema_.provenance
    check_earlier_steps(model, provenance, allow_other_weights)
    if provenance.inputs is None and example is None:
        raise ValueError(
            "The calibrator was not fitted on a cache, so the model's inputs are not known. Fit it on a cache, or give "
            f"a few real inputs as {option('example')}."
        )
    # The expected outputs come from a second copy of the network, so that they share no state with the served one.
    network = as_recorded(working_copy(model.module), provenance).cpu()
    if not allow_other_weights:
        _check_same_code(model, network, provenance)

    make_batches: Callable[[bool], list[Inputs]] = partial(made_up_batches, network, provenance)
    if example is not None:
        example = [batch.in_precision_of(network) for batch in example]
        warn_of_other_shapes(example, provenance)
        make_batches = partial(example_batches, example, provenance)
    policy = policy_of(calibrator)
    metadata = export_metadata(served.class_names, provenance, model, None if policy is None else policy.guarantees_)
    exporter = _Exporter(served, calibrator, tapped_network(network, provenance), metadata, example)

    varied = make_batches(True)
    if provenance.task == "pixels" and not _has_lengths(varied):
        # A model may run other code at an odd size. A .pt2 file then refuses that size, but ONNX would not notice.
        other_sizes = other_image_sizes(varied[0], with_odd_size=path.suffix.lower() == ".onnx")
        with suppress(_LengthError):  # The report shows which sizes the file takes.
            return exporter.export([*varied, *other_sizes], path)
    try:
        return exporter.export(varied, path)
    except _LengthError as error:
        reason = str(error)
    report = exporter.export(make_batches(False), path)
    shapes = ", ".join(f"{described.name} {described.shape_text}" for described in report.inputs)
    warn(
        f"The inputs vary in length, but the file fixes the length: it takes only {shapes}. Pad or cut every input to "
        f"that, or serve the model from Python with skprobe.CalibratedModel. With a free length: {reason}"
    )
    return report


@dataclass(frozen=True)
class _Exporter:
    """What both attempts at an export share. `tapped` is the network as an extraction runs it."""

    served: CalibratedModel
    calibrator: BaseEstimator
    tapped: nn.Module
    metadata: dict[str, str]
    example: Sequence[Inputs] | None

    @torch.no_grad()
    def export(self, batches: list[Inputs], path: Path) -> ExportReport:
        """Trace the model with the first batch, check the file on all of them, and only then give it its name."""
        task = last_step(self.calibrator).schema_.provenance.task
        has_lengths = _has_lengths(batches)
        with _blaming_length(has_lengths):
            cases = self._extracted(batches)
        inputs = file_inputs([case.batch for case in cases], are_images=task == "pixels")
        traced_batch = cases[0].batch

        with writing(path), tempfile.TemporaryDirectory(prefix=".export", dir=path.parent) as folder:
            unchecked = Path(folder) / path.name
            with _without_warnings():
                with _blaming_length(has_lengths), recurrence_as_loops(has_lengths):
                    program = traced(self.served, traced_batch, inputs)
                    if path.suffix.lower() == ".onnx":
                        save_onnx(program, inputs, self.metadata, unchecked)
                        run = load_onnx(unchecked)
                    else:
                        save_program(program, self.metadata, unchecked)
                        run = load_program(unchecked)
                differences = []
                for batch, X, points in cases:
                    with _blaming_length(shapes_of(batch) != shapes_of(traced_batch)):
                        outputs = run(batch.map(torch.clone))
                        if self.served.positions is not None and points is not None:
                            outputs = self.served.positions.outputs_at(outputs, points)
                        differences.append(check_exported(outputs, self.calibrator, X))
            del run  # Windows cannot rename a file that is open.
            files = _publish_all(unchecked, path)
        n_rows = sum(len(case.X) for case in cases)
        limits = largest_sizes(program, inputs)
        had_example = self.example is not None
        activation = "sigmoid" if task == "multilabel" else "softmax"
        return ExportReport(files, inputs, limits, max(differences), n_rows, had_example, activation=activation)

    def _extracted(self, batches: list[Inputs]) -> list[_Case]:
        """Return each batch with its activations. A batch that the model itself cannot run is left out.

        The first batch must run. So must another length, if the batches have several.
        """
        cases = []
        failure = None
        for index, batch in enumerate(batches):
            try:
                cases.append(self._case(batch))
            except MemoryError:
                raise
            except Exception as error:  # The user's model may raise anything.
                failure = self._cannot_run(batch, error)
                if index == 0:
                    raise failure from error
                if any(batch is given for given in self.example or ()):
                    warn(f"{failure} The file is not checked on that batch.")
        if failure is not None and _has_lengths(batches) and not _has_lengths([case.batch for case in cases]):
            raise failure
        return cases

    def _case(self, batch: Inputs) -> _Case:
        own = batch.map(torch.clone)  # A model may change its inputs in place.
        with _without_warnings():
            features, logits = self.tapped(*own.args, **own.kwargs)
            points = None
            if self.served.positions is not None:
                points = self.served.positions.points_to_check(batch, logits)
                *features, logits = points.rows(features, logits)
            block_names = last_step(self.calibrator).schema_.block_sizes
            X = Activations(dict(zip(block_names, features, strict=True)), logits)
            self.calibrator.predict_proba(X)  # This refuses NaN, and features of another width.
        return _Case(batch, X, points)

    def _cannot_run(self, batch: Inputs, error: Exception) -> ValueError:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in batch.tensors())
        cause = f"{type(error).__name__}: {str(error).strip():.200}"
        if self.example is not None:
            return ValueError(f"The model cannot run on inputs of shape {shapes} ({cause}).")
        return ValueError(
            f"The model cannot run on made-up inputs ({cause}). Give a few real inputs as {option('example')}."
        )


def _has_lengths(batches: Sequence[Inputs]) -> bool:
    """Tell whether the batches differ in more than their number of rows."""
    return any(shapes_of(batch) != shapes_of(batches[0]) for batch in batches)


@contextmanager
def _blaming_length(is_suspect: bool) -> Iterator[None]:
    """Turn a failure in this block into a `_LengthError`, if a length may be its cause."""
    try:
        yield
    except Exception as error:
        if not is_suspect or isinstance(error, OSError | MemoryError):
            raise
        raise _LengthError(f"{str(error).strip():.500}") from error


def _publish_all(finished: Path, path: Path) -> dict[Path, int]:
    """Move a finished file to `path`, with any other files of its folder, and return their paths and sizes.

    The file that names the others comes last, and an old one goes first. So no reader meets it with other weights.
    """
    others = [file for file in finished.parent.iterdir() if file != finished]
    published = []
    try:
        if others:
            path.unlink(missing_ok=True)
        for file in others:
            publish(file, path.with_name(file.name))
            published.append(path.with_name(file.name))
        publish(finished, path)
    except BaseException:
        for file in published:
            file.unlink()
        raise
    return {file: file.stat().st_size for file in (path, *published)}


def _check_same_code(model: LoadedModel, network: nn.Module, provenance: Provenance) -> None:
    """Refuse a model that gives other outputs for the fixed texts or the fixed noise than it gave at extraction."""
    if provenance.text_reference is not None:
        provenance.check_text_reference(text_reference(model, provenance.logits_at))
    if provenance.is_built_otherwise(noise_output(network, provenance)):
        raise ValueError(
            "The model is not built as the one that was calibrated, so no file was written. Build it as it was for the "
            f"extraction, or pass {option('allow_other_weights', True)}."
        )


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide what the exporters warn and log about their own internals. The check of the file is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
