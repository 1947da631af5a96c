"""Check that what is served computes what the estimator does.

`check_head` checks the torch form of a user's own subclass. `check_exported` checks the outputs of an exported file.
"""

from collections.abc import Mapping

import numpy as np
import torch
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step, listed, network_order, parts_of, policy_of, steps_of, unfrozen
from skprobe.network.head import Head
from skprobe.schema import Schema
from skprobe.serving.label_sets import log_probabilities

_PROBABILITY_TOLERANCE = 1e-3
_LOG_PROBABILITY_TOLERANCE = 0.02  # This is absolute. A relative 1e-3 is allowed on top of it.
_DECISION_TOLERANCE = 0.02  # This is for a policy's outputs that are numbers, such as a p-value.
_LOGIT_ROUNDING = 1e-3  # Rounding may move a served logit this far.
_FLOAT32_ROUNDING = 1e-6  # Another order of arithmetic moves a logit by about this share of itself.

# Each made-up row has its logits multiplied by one of these, so the rows range from undecided to saturated.
_LOGIT_SCALES = np.geomspace(0.1, 30, 32)[:, None]

_EXPORT_REMEDY = "No file was kept. Try the other format, or serve the model from Python with skprobe.CalibratedModel."


def check_head(calibrator: BaseEstimator, head: Head) -> None:
    """Refuse a calibrator or probes of the user's own class, if `head` does not give their predictions.

    A subclass may override any method, so both forms are run on made-up rows. skprobe's own classes are not run,
    because its tests compare their two forms.
    """
    final = last_step(calibrator)
    probe_kinds = steps_of(calibrator)[:-1] or listed(getattr(final, "probes_", None))
    packages = {type(unfrozen(part)).__module__.partition(".")[0] for part in (*parts_of(calibrator), *probe_kinds)}
    if packages <= {"skprobe", "sklearn"}:
        return

    X = _made_up_rows(final.schema_)
    features = {name: torch.from_numpy(X.block(name)) for name in X.block_names}
    is_multilabel = final.schema_.task == "multilabel"
    logits = torch.from_numpy(X.stored(None) if is_multilabel else X.shifted_logits()).float()
    if head.blocks and not is_multilabel:
        # The probes are also checked alone, because the calibrator may ignore them on rows as unfamiliar as these.
        for probes in probe_kinds:
            probe_logits = probes.transform(X)
            readers = probes.served(np.arange(len(probe_logits.names)), with_novelty=False)
            served = torch.cat([reader(features, logits)[0] for reader in readers])
            expected = np.exp(probe_logits.stack(slice(None))[:-1])  # The last entry is the network's own.
            _check_torch_form(probes, served.softmax(dim=-1), expected, "probe_logits")
    expected = calibrator.predict_proba(X)[:, network_order(calibrator)]
    calibrated = head(features, logits)
    found = calibrated.sigmoid() if is_multilabel else calibrated.softmax(dim=-1)
    _check_torch_form(final, found, expected, "calibrate and calibrate_torch")


def _made_up_rows(schema: Schema) -> Activations:
    """Return seeded random activations with the blocks and the number of classes of `schema`."""
    random = np.random.default_rng(0)
    n_rows = len(_LOGIT_SCALES)
    blocks = {name: random.standard_normal((n_rows, size), np.float32) for name, size in schema.block_sizes.items()}
    logits = _LOGIT_SCALES * random.standard_normal((n_rows, schema.n_classes or 0))
    return Activations(blocks, logits)


def _check_torch_form(estimator: BaseEstimator, found: torch.Tensor, expected: np.ndarray, methods: str) -> None:
    """Refuse the estimator unless the probabilities `found` are as `expected`. `methods` names what must be mended."""
    difference = np.abs(found.numpy(force=True) - expected).max()
    if not difference <= _PROBABILITY_TOLERANCE:  # This also refuses NaN.
        raise TypeError(
            f"{type(estimator).__name__} cannot be served: its torch form differs from its own predictions by "
            f"{difference:.2g}. Put the whole formula in {methods}; see docs/guides/extending.md."
        )


def check_exported(outputs: Mapping[str, np.ndarray], calibrator: BaseEstimator, X: Activations) -> float:
    """Refuse a file's `outputs` for X unless they are the calibrator's. Return the largest error in a probability."""
    expected = np.asarray(calibrator.predict_log_proba(X))[:, network_order(calibrator)]
    found = log_probabilities(outputs["logits"], last_step(calibrator).schema_.task)
    difference = float(np.abs(np.exp(found) - np.exp(expected)).max())
    # Made-up inputs can push probabilities to 0 or 1, which would hide a fault. Their logarithms would still show it.
    logarithms_agree = np.allclose(found, expected, rtol=_PROBABILITY_TOLERANCE, atol=_LOG_PROBABILITY_TOLERANCE)
    if not (difference <= _PROBABILITY_TOLERANCE and logarithms_agree):
        raise ValueError(
            f"The exported model differs from predict_proba by {difference:.2g} in a probability, and by "
            f"{np.abs(found - expected).max():.2g} in its logarithm. {_remedy(calibrator, X)}"
        )
    policy = policy_of(calibrator)
    if policy is not None:
        _check_decisions(outputs, policy, X)
    return difference


def _remedy(calibrator: BaseEstimator, X: Activations) -> str:
    """Say what to do about a file that differs. No format would help if rounding alone moves the calibrator as far."""
    logits = np.asarray(X.logits, np.float32)
    is_top = logits == logits.max(axis=1, keepdims=True)
    blocks = {name: X.block(name) for name in X.block_names}
    results = []
    for direction in (-1, 1):
        nudged = np.where(is_top, logits * (1 + direction * _FLOAT32_ROUNDING), logits)
        results.append(calibrator.predict_proba(Activations(blocks, nudged)))
    if np.abs(results[0] - results[1]).max() <= _PROBABILITY_TOLERANCE:
        return _EXPORT_REMEDY
    return (
        "No file was kept. The calibrator has steps between logits that differ only by rounding, so it cannot be "
        "served faithfully. Fit it again, which merges such logits, or choose a smooth method such as Platt scaling."
    )


def _check_decisions(outputs: Mapping[str, np.ndarray], policy: BaseEstimator, X: Activations) -> None:
    """Refuse a file whose decisions for X are not the policy's. The file's logits are already known to be right.

    A row within rounding of a threshold may go either way. So a decision need only match what the policy decides for
    the file's own logits, or for those logits made a little sharper or a little flatter.
    """
    order = network_order(policy)
    logits = outputs["logits"].astype(np.float64)[:, np.argsort(order)]
    task = last_step(policy).schema_.task
    is_nudged = (logits == logits.max(axis=1, keepdims=True)) | (task == "multilabel")
    variants = []
    for nudge in (0, -_LOGIT_ROUNDING, _LOGIT_ROUNDING):
        variants.append(policy.decisions(X, np.exp(log_probabilities(logits + nudge * is_nudged, task))))

    for name in variants[0]:
        if name == "familiarity" and name not in outputs:  # It is not served for pixels.
            continue
        allowed = np.array([variant[name] for variant in variants], np.float64)
        if allowed.ndim == 3:  # This output has a column for each class.
            allowed = allowed[:, :, order]
        lowest = allowed.min(axis=0) - _DECISION_TOLERANCE
        highest = allowed.max(axis=0) + _DECISION_TOLERANCE
        found = outputs[name].astype(np.float64)
        if not np.all((lowest <= found) & (found <= highest)):
            raise ValueError(f"The exported model's output {name!r} differs from the policy's. {_EXPORT_REMEDY}")
