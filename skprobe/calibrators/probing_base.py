"""The base class of the calibrators that weigh the logits of probes."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.base import BaseCalibrator, CalibratorInput
from skprobe.calibrators.pipelines import Probes, listed
from skprobe.calibrators.probing import check_probes, logits_alone, transformed
from skprobe.messages import advice, warn
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.near_copies import shared_rows, tolerated_overlap
from skprobe.rows.validation import check_activations

if TYPE_CHECKING:
    import torch

    from skprobe.probes.base import BaseProbes


class ProbingCalibrator(BaseCalibrator):
    """A calibrator that holds probes, applies them to new rows, and serves them.

    A subclass has the option `probes`. Its fit calls `fit_probes`, sets `probes_`, and calls `_record_probes`.
    """

    stored: ClassVar[tuple[str, ...]] = ("fitted_on_both_sets_",)

    def set_params(self, **params: object) -> Self:
        """Set options. With `probes=None`, a name such as `probes__alpha` sets that option of the default probes."""
        if any(name.startswith("probes__") for name in params):
            probes = params.get("probes", self.probes)
            if isinstance(probes, list | tuple):
                raise ValueError(
                    "probes is a list, so probes__NAME cannot tell which kind it means. Set or search probes itself, "
                    "as in {'probes': [[LinearProbes(alpha=alpha), MemoryProbes()] for alpha in (0.01, 0.1)]}."
                )
            params["probes"] = self.default_probes() if probes is None else probes
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        check_probes(self.probes)
        return super().__sklearn_clone__()

    # Other modules of skprobe call the next three methods. The manual leaves them out, but they are released names.

    def default_probes(self) -> BaseEstimator:
        """Return the unfitted probes that `probes=None` stands for."""
        from skprobe.probes.linear import LinearProbes  # A fit on logits alone never loads torch.

        return LinearProbes()

    def checked(self, X: CalibratorInput) -> Activations | ProbeLogits:
        """Return X in the form that prediction takes. Raise an error if X does not match the data of the fit."""
        if isinstance(X, ProbeLogits):
            if X.fit_id != self.probes_id_:
                raise ValueError(
                    "X comes from other probes than those that the calibrator was fitted with. Use the same probes, "
                    "or fit the calibrator again."
                )
            return X
        if self.probes_ is None and self.probe_names_:
            raise ValueError(
                "This calibrator was fitted on the output of probes, so it needs their output to predict. Call the "
                "whole Pipeline, or pass probes.transform(X)."
            )
        return check_activations(self, X, reset=False, plain=self._plain_array)

    def probe_logits(self, X: CalibratorInput) -> ProbeLogits:
        """Return R(x) for new rows."""
        X = self.checked(X)
        if isinstance(X, ProbeLogits):
            return X
        if self.probes_ is None:
            return logits_alone(X, self.column_labels_)
        return transformed(self.probes_, X)

    @property
    def _plain_array(self) -> Literal["block", "logits"]:
        """What a plain array is taken to be in prediction."""
        return "block"

    def _forget_fit(self) -> None:
        super()._forget_fit()
        self.__dict__.pop("fitted_on_both_sets_", None)

    def _record_probes(self, R: ProbeLogits) -> None:
        """Set the attributes that say which probes gave R(x), and whether they also learned from `train`."""
        self.probe_names_ = R.names
        self.probe_blocks_ = R.blocks
        self.probes_id_ = R.fit_id
        if R.n_train:  # Other fits leave the attribute out, so that earlier releases can read their files.
            self.fitted_on_both_sets_ = True

    def _warn_if_trained_on(self, R: ProbeLogits) -> None:
        """Warn if the probes were trained on more than a few of the rows that are being predicted."""
        n_trained_on, _ = shared_rows(R.trained_on, [], R.source)
        if n_trained_on > tolerated_overlap(len(R)):
            warn(
                "The probes were trained on rows of X, so the probabilities of those rows look better than those of "
                "new rows will. Do not set thresholds on them. "
                + advice(
                    shell="Use rows that were not in the fit.",
                    python="For the hold-out rows themselves, use fit_predict_proba.",
                )
            )

    def _require_logits(self) -> None:
        """Refuse to serve a fit that had no network."""
        if self.schema_.n_logits is None:
            raise ValueError(
                "The calibrator was fitted without logits, so it cannot follow a network. Fit it on a cache."
            )

    def _servable_probes(self, probes: Probes) -> list[BaseProbes]:
        """Return each kind of probe of this fit. `probes` is the step before the calibrator, if it has one."""
        from skprobe.probes.base import BaseProbes  # This loads torch.

        kinds = listed(probes or self.probes_)
        if not kinds:
            raise ValueError("This calibrator was fitted on the output of probes. Serve the whole Pipeline.")
        for kind in kinds:
            if not isinstance(kind, BaseProbes):
                raise TypeError(
                    f"Probes inside a {type(kind).__name__} cannot be served. Fit them on the cache itself."
                )
        if "+".join(kind.fit_id_ for kind in kinds) != self.probes_id_:
            raise ValueError("The probes were refitted after the calibrator. Fit the calibrator again.")
        return kinds

    def _served_probes(self, probes: Probes, is_used: np.ndarray, is_watched: np.ndarray) -> list[torch.nn.Module]:
        """Return the torch modules of the probes that are used. The blocks of the others need not be read at all.

        A kind of probe also returns its novelty if any of its probes is watched.
        """
        modules = []
        start = 0
        for kind in self._servable_probes(probes):
            own = slice(start, start + len(kind.inputs_))
            if is_used[own].any():
                modules += kind.served(np.flatnonzero(is_used[own]), with_novelty=bool(is_watched[own].any()))
            start = own.stop
        return modules
