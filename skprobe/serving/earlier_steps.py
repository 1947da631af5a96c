"""What serving does about the steps of a scikit-learn Pipeline that come before its MLPClassifier."""

from skprobe.messages import option, warn
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.from_scikit_learn import from_scikit_learn, is_scikit_learn
from skprobe.provenance import JSON, Provenance


def check_earlier_steps(model: object, provenance: Provenance, allow_other_weights: bool) -> None:
    """Warn that a served module lacks a Pipeline's earlier steps, and refuse other steps than were calibrated.

    `model` is the user's object, or a LoadedModel.
    """
    if is_scikit_learn(model):
        model = from_scikit_learn(model)
    given = model.preprocessor.record if isinstance(model, LoadedModel) and model.preprocessor else None
    recorded = provenance.preprocessing
    if _steps_in(given) and _steps_in(recorded) and given != recorded and not allow_other_weights:
        raise ValueError(
            "The Pipeline's earlier steps are not the ones that were calibrated: they have other settings, or were "
            "fitted on other rows. Give the Pipeline that was calibrated, calibrate again, or pass "
            f"{option('allow_other_weights', True)}."
        )
    steps = _steps_in(recorded) or _steps_in(given)
    if steps:
        warn(
            f"The Pipeline's earlier steps ({', '.join(steps)}) are not part of a CalibratedModel or an exported file, "
            "which run only the MLPClassifier. Give them pipeline[:-1].transform(rows) as a dense array, and never raw "
            "rows. To serve raw rows, use make_pipeline(Extractor(pipeline), calibrator), as docs/recipes.md shows."
        )


def _steps_in(record: JSON | None) -> list[str]:
    """Return the names of the earlier steps in a preprocessor's record. Other kinds of preprocessor have none."""
    if record is None or record["kind"] != "scikit-learn":
        return []
    return record["steps"]
