"""Open the pickles and state dicts of a CalibratedModel that version 0.1 wrote.

That version had a class of head for each calibrator, and its model did not keep the calibrator. The classes here stand
in for those heads (see `skprobe.moves`), and they compute nothing. Each reads its old arrays back into a calibrator, in
the stored form of version 0.1. That calibrator passes through the usual migrations, and then builds today's head.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.calibrators.base import BaseCalibrator
from skprobe.common.state import known_class, restored
from skprobe.network.dropout import MCDropout
from skprobe.network.head import Head
from skprobe.network.tap import TappedNetwork
from skprobe.schema import Schema

# What version 0.1 called the arrays of Platt and matrix scaling. The arrays of a curve have kept their names.
_RENAMED_ARRAYS = {"slope": "coef_", "intercept": "intercept_", "weight": "coef_", "bias": "intercept_"}
# Today's head may have these arrays where it only multiplies the logits by a weight.
_ARRAYS_OF_SCALING = {"weights_", "betas", "classes_", "column_labels_"}


class OldModule(nn.Module):
    """A module of version 0.1, of which only the stored attributes and buffers are used."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return this module's own buffers, by name."""
        return {name: buffer.numpy(force=True) for name, buffer in self.named_buffers(recurse=False)}


class OldScaleHead(OldModule):
    """The head that multiplied the logits by one weight."""

    weight: float

    def calibrator(self, n_classes: int) -> BaseCalibrator:
        return _estimator("TemperatureCalibrator", weights_=np.array([self.weight]))


class OldPlattHead(OldModule):
    """The head of Platt scaling."""

    def calibrator(self, n_classes: int) -> BaseCalibrator:
        arrays = self.arrays()
        return _estimator("PlattCalibrator", coef_=arrays["slope"], intercept_=arrays["intercept"])


class OldMatrixHead(OldModule):
    """The head of matrix and vector scaling. `floor` is the logarithm of the smallest probability."""

    scale: float
    floor: float

    def calibrator(self, n_classes: int) -> BaseCalibrator:
        arrays = self.arrays()
        return _estimator(
            "MatrixScalingCalibrator",
            inverse_temperature_=self.scale,
            floor_=np.exp(self.floor),
            coef_=arrays["weight"],
            intercept_=arrays["bias"],
        )


class OldCurveHead(OldModule):
    """The head of isotonic and spline calibration, which held each class's curve as a sum of ramps."""

    scale: float
    floor: float

    def calibrator(self, n_classes: int) -> BaseCalibrator:
        arrays = self.arrays()
        # A ramp starts at each point of the curve, at the height that the ramps before it have reached.
        steps = np.column_stack([arrays["first"], arrays["rises"][:, :-1]])
        curves = np.stack([arrays["starts"], steps.cumsum(axis=1)], axis=1)
        return _estimator("SplineCalibrator", curves_=list(curves), floor_=self.floor, inverse_temperature_=self.scale)


class OldProbe(OldModule):
    """One probe of an `OldProbeHead`.

    Its "folded_weight" was divided by the features' scale. `columns` counts the rows of that matrix that gave logits,
    and then those that measured novelty. Only a linear probe had rows for logits, and they were multiplied by `factor`.
    Any other probe kept its parameters under `names`, and its formula as `scores`, which the table of moves replaces
    with the class of the probes.
    """

    factor: float
    columns: list[int]
    names: list[str]
    scores: type | None

    def probes(self, block: str, seen: np.ndarray) -> Any:
        """Return a fitted estimator of probes that has only this probe."""
        arrays = self.arrays()
        n_logits = self.columns[0]
        if self.scores is None:
            class_name = "LinearProbes"
            parameters = {
                "mean": arrays["mean"],
                "scale": np.ones_like(arrays["mean"]),
                "weight": arrays["folded_weight"][:n_logits] / self.factor,
                "bias": arrays["folded_bias"][:n_logits] / self.factor,
            }
        else:
            class_name = self.scores.__name__
            parameters = {name: arrays[name] for name in self.names}
        parameters["novelty"] = arrays["folded_weight"][n_logits:] * parameters["scale"]
        return _estimator(
            class_name, schema_=Schema({}, len(seen)), probes_={block: parameters}, seen_=seen, fit_id_=""
        )


class OldProbeHead(OldModule):
    """The head of probe scaling. `inputs` has, for each probe, the index of its block in `blocks`."""

    blocks: tuple[str, ...]
    inputs: list[int]
    probes: nn.ModuleList
    network_weight: float
    fades: bool
    inverse_temperature: float

    def calibrator(self, n_classes: int) -> BaseCalibrator:
        arrays = self.arrays()
        probes = []
        for probe, block_index, seen in zip(self.probes, self.inputs, arrays["seen"], strict=True):
            assert isinstance(probe, OldProbe)
            probes.append(probe.probes(self.blocks[block_index], seen.ravel()))
        return _estimator(
            "ProbeScalingCalibrator",
            schema_=Schema({}, n_classes),
            column_labels_=np.arange(n_classes),
            probes_=probes,
            probes_id_="+".join(kind.fit_id_ for kind in probes),
            weights_=np.append(arrays["beta"], self.network_weight),
            fade_=self._fade() if self.fades else None,
        )

    def _fade(self) -> dict[str, object]:
        """Return the settings of the fallback for out-of-distribution rows.

        The head held `novelty_scale * beta` and `novelty_scale * usual_novelty + threshold`. Only the second sum
        matters, and not how it is split, so its first entry serves as the threshold.
        """
        arrays = self.arrays()
        scale = float(arrays["novelty_weights"].sum() / arrays["beta"].sum())
        allowances = arrays["allowances"].ravel()
        threshold = float(allowances[0])
        return {
            "inverse_temperature": self.inverse_temperature,
            "novelty_scale": scale,
            "usual_novelty": (allowances - threshold) / (scale or 1.0),
            "threshold": threshold,
        }


def is_first_release(served: nn.Module) -> bool:
    """Tell whether an unpickled CalibratedModel has the layout of version 0.1."""
    return isinstance(served.head, OldModule)


def rebuild_model(served: Any) -> None:
    """Give an unpickled CalibratedModel of version 0.1 today's layout, in place."""
    if isinstance(served.network, MCDropout):
        served.network.network = _tapped_again(served.network.network)
        tapped = served.network.network
    else:
        served.network = _tapped_again(served.network)
        tapped = served.network
    device = next((parameter.device for parameter in tapped.parameters()), torch.device("cpu"))
    served.head = served.head.calibrator(len(served.class_names)).head().to(device)
    served.decisions = None
    served._blocks = [tap.name for tap in tapped.taps]
    served._image_size = None
    served.eval()


def update_state_dict(state_dict: dict[str, Tensor], prefix: str, head: Head) -> None:
    """Replace the entries of a head of version 0.1, whose keys start with `prefix`, with today's, in place.

    `head` is the head that they will be loaded into. Entries of any later version are left as they are.
    """
    given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    if any(key.startswith(("constants.", "readers.")) for key in given):
        return
    updated = head.state_dict()
    constants = head.constants.tensors()
    if "beta" in given:
        # Part of this head was never in the state dict, so it cannot be rebuilt. The calibrator has supplied all of it.
        _check_same_probe_weights(given["beta"], constants.get("betas"))
    elif given:
        renamed = {_RENAMED_ARRAYS.get(name, name): value for name, value in given.items()}
        if not renamed.keys() <= constants.keys():
            return  # These are the arrays of another kind of calibrator, and torch will report them.
        for name, value in renamed.items():
            updated[f"constants.array{head.constants.names.index(name)}"] = value
    elif head.readers or not constants.keys() <= _ARRAYS_OF_SCALING:
        return  # Only a head that scales the logits had no entries, so torch will report these as missing.
    for key in given:
        del state_dict[prefix + key]
    state_dict.update({prefix + key: value for key, value in updated.items()})


def _check_same_probe_weights(old_beta: Tensor, betas: Tensor | None) -> None:
    """Refuse a state dict whose weights of the probes are not the first entries of today's `betas`."""
    expected = old_beta.flatten().cpu()
    if betas is None or not torch.equal(betas[0, : len(expected)].cpu(), expected):
        raise ValueError(
            "This state dict was written by skprobe 0.1, for another calibrator than the one in this CalibratedModel. "
            "Build the CalibratedModel from the calibrator that the state dict was made with, or open a pickle of the "
            "whole CalibratedModel."
        )


def _tapped_again(old: nn.Module) -> TappedNetwork:
    """Take the old hooks off the model, and return a new tapped network with the same blocks."""
    assert isinstance(old, TappedNetwork)
    old.release()
    return TappedNetwork(old.model, old.taps, old.output, old.logits_block)


def _estimator(class_name: str, **fitted: object) -> Any:
    """Return the public estimator of this name, from fitted attributes in the form that version 0.1 stored."""
    estimator_class = known_class(class_name)
    assert estimator_class is not None
    return restored(estimator_class, fitted, versions={})
