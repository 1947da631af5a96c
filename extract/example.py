"""Read the example of an export, as an extraction `like` the calibrator would read it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from sklearn.base import BaseEstimator

from extract.job import Job
from extract.like import EarlierExtraction
from extract.options import Options
from extract.prompting import with_prompt
from skprobe.calibrators.pipelines import last_step
from skprobe.common.torch_settings import usual_torch
from skprobe.network.identity import weights_provenance
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.schema import Schema

MAX_ROWS = 256  # Reading stops after this many rows, so that the whole hold-out set may be given.
_ROWS_ALONE = 4


class _CalibratedExtraction(EarlierExtraction):
    """The calibrator's extraction. An example may be tensors where that had raw inputs, as the file takes tensors."""

    def check(self, found: Schema) -> None:
        if found.provenance.preprocessing is not None:
            super().check(found)


@usual_torch()
def read_example(
    model: LoadedModel, data: object, calibrator: BaseEstimator, allow_other_weights: bool, **columns: str | None
) -> list[Inputs]:
    """Return the model's inputs for the first rows of `data`: in batches, and then a few rows each on its own.

    `columns` are the options that name the columns of a table.
    """
    options = Options.among({"device": "cpu", "dtype": "float32", "workers": 0, "progress": False, **columns})
    if last_step(calibrator).schema_.provenance.is_extracted:
        options = replace(options, like=calibrator).following_like()
    if options.prompt is not None:
        model = with_prompt(model, options)
    if options.earlier is not None:
        earlier = _with_weights_of(model, options.earlier) if allow_other_weights else options.earlier
        options = replace(options, earlier=_CalibratedExtraction(**vars(earlier)))
    if isinstance(data, Mapping):  # These are the model's keyword arguments, with no labels beside them.
        data = (data, None)
    job = _plan(model, data, options)
    # The inputs are copied at once, because a loader may overwrite them with its next batch.
    return [inputs.map(lambda tensor: tensor.detach().to("cpu", copy=True)) for inputs in _passes(job)]


def _plan(model: LoadedModel, data: object, options: Options) -> Job:
    """Plan the extraction. Labels are not needed, and are read only if the inputs cannot be found without them."""
    try:
        return Job(model, data, replace(options, no_labels=True))
    except ValueError:
        with suppress(ValueError):
            return Job(model, data, options)
        raise


def _passes(job: Job) -> Iterator[Inputs]:
    """Yield the inputs of each forward pass. A row that is read on its own has its own length, with no padding."""
    n_rows = job.source.n_rows
    stop = None if n_rows is None else min(n_rows, MAX_ROWS)
    for first_row, batch in job.batches(0, stop):
        yield from batch.passes
        if first_row + len(batch) >= MAX_ROWS:
            break
    if n_rows is None:  # A stream cannot be read again.
        return
    for row in range(min(n_rows, _ROWS_ALONE)):
        for _, batch in job.batches(row, row + 1):
            yield from batch.passes


def _with_weights_of(model: LoadedModel, earlier: EarlierExtraction) -> EarlierExtraction:
    """Return the earlier extraction as if this model had made it, so that all but the weights are still compared."""
    own = weights_provenance(model.module)
    provenance = replace(
        earlier.schema.provenance,
        fingerprint=own.fingerprint,
        plain_fingerprint=own.plain_fingerprint,
        text_reference=None,
        noise_reference=None,
    )
    return replace(earlier, schema=replace(earlier.schema, provenance=provenance))
