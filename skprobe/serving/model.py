"""CalibratedModel: a network and its calibrator as one nn.Module."""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import class_names, policy_of, steps_of
from skprobe.common.torch_settings import usual_torch
from skprobe.messages import advice, option
from skprobe.network.alignment import TokenAlignment
from skprobe.network.copies import Weights, working_copy
from skprobe.network.identity import has_fingerprint, response_to_noise
from skprobe.network.inputs import Inputs
from skprobe.network.loading.from_object import from_object, is_composite
from skprobe.network.placement import device_of
from skprobe.network.plan import tapped_network
from skprobe.network.pooling import full_precision
from skprobe.network.verbalizer import as_recorded
from skprobe.provenance import Provenance, ReferenceOutput
from skprobe.serving import migration
from skprobe.serving.agreement import check_head
from skprobe.serving.earlier_steps import check_earlier_steps
from skprobe.serving.image_size import ImageSize
from skprobe.serving.positions import ServedPositions
from skprobe.tasks import POSITION_TASKS

ServedOutput = Tensor | dict[str, Tensor]  # The calibrated logits or, with a policy, a dict that also has decisions.


class _WithModelSignature:
    """A method that shows the network's own arguments as its signature.

    torch.export matches dynamic shapes to the arguments of `forward` by name, so `*args, **kwargs` would not do. Each
    served model has its own signature, which is why this is a descriptor.
    """

    def __init__(self, function: Callable[..., ServedOutput]) -> None:
        self.function = function

    def __get__(self, served: "CalibratedModel | None", owner: type) -> Callable[..., ServedOutput]:
        function = self.function
        if served is None:
            return function
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the making of a method, and needs no signature.
            return partial(function, served)

        def forward(self: CalibratedModel, /, *args: object, **kwargs: object) -> ServedOutput:
            return function(self, *args, **kwargs)

        forward.__signature__ = served._signature  # type: ignore[attr-defined]
        return types.MethodType(forward, served)


class CalibratedModel(nn.Module):
    """A module that takes the model's own inputs, and returns calibrated logits of shape (n_rows, n_classes).

    The columns are in the network's class order, and a model with one logit gives two columns. With a `DecisionPolicy`
    the module returns a dict, which has the calibrated logits as "logits" and the policy's decisions by their names.

    For many labels a row, each column holds one label's log-odds, so a sigmoid gives the probabilities.

    For tokens the logits have the shape (batch, length, n_classes), and for pixels (batch, n_classes, height, width),
    as the model's own do. A policy's decisions have the same shapes, or lack the axis of the classes.

    It runs a copy of the model in eval mode, so changes to either do not affect the other. The calibration is computed
    in float32, also under autocast or after `.half()`.

    If skprobe tokenised the texts that were calibrated, served texts may be padded on either side.

    For a prompted language model, pass the language model itself. The module then takes the `input_ids` and
    `attention_mask` of finished prompts. These weights are shared and not copied, so do not train the language model
    afterwards. For responses, each row goes on with its response and the end of that, which `response_mask` marks.

    Parameters
    ----------
    model : torch.nn.Module, a pipeline of transformers, (sentence encoder, head), or an MLPClassifier
        Of a scikit-learn Pipeline, only the MLPClassifier at its end is run. A warning says so.
    calibrator : fitted calibrator, a Pipeline of probes and a calibrator, or a DecisionPolicy around either
    allow_other_weights : bool
        Accept a model whose weights are not the ones that were calibrated, or whose code differs.
    allow_other_sizes : bool
        Do not warn about images of another size than was calibrated.
    upsample : bool
        For pixels, give the outputs at the images' height and width, if the model's logits are smaller.

    Attributes
    ----------
    class_names : list of length n_classes
        The name or label of each column.
    is_multilabel : bool
        Whether the logits take a sigmoid, and not a softmax.
    """

    is_multilabel = False
    _alignment: TokenAlignment | None = None  # A module that an earlier version pickled has none.

    @usual_torch()
    def __init__(
        self,
        model: object,
        calibrator: BaseEstimator,
        *,
        allow_other_weights: bool = False,
        allow_other_sizes: bool = False,
        upsample: bool = False,
    ) -> None:
        super().__init__()
        probes, final = _split_pipeline(calibrator)
        provenance = final.schema_.provenance
        task = provenance.known_task
        if upsample and task != "pixels":
            raise ValueError(f"{option('upsample', True)} is for a calibrator of pixels, and this is not one. Drop it.")
        classifier = _own_classifier(model, provenance)
        if not allow_other_weights:
            _check_same_model(classifier, provenance)
        check_earlier_steps(model, provenance, allow_other_weights)

        head = final.head(probes)
        check_head(calibrator, head)
        needed_blocks = set(head.blocks)
        decisions = None
        policy = policy_of(calibrator)
        if policy is not None:
            decisions = policy.served()
            needed_blocks |= decisions.blocks
        if needed_blocks and provenance.pooling is None:
            raise ValueError(
                "The calibrator was fitted on blocks that were made by hand or by Blockwise, so a network cannot give "
                "them. Fit it on what extract_activations returns."
            )

        device = device_of(classifier)
        self._blocks = [name for name in final.schema_.block_sizes if name in needed_blocks]
        self.network = tapped_network(classifier, provenance, self._blocks)
        self.positions = None
        if task in POSITION_TASKS:
            self.positions = ServedPositions(task, head, decisions, upsample).to(device)
        self.head = head.to(device)
        self.decisions = None if decisions is None else decisions.to(device)
        self.class_names = class_names(final)
        self.is_multilabel = task == "multilabel"
        self._signature = _picklable_signature(classifier)
        self._image_size = None if allow_other_sizes else ImageSize.recorded(provenance, classifier)
        self._alignment = TokenAlignment.recorded(provenance, classifier)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever `mode` is, because the model was calibrated in eval mode."""
        return super().train(False)

    def _serve(self, /, *args: object, **kwargs: object) -> ServedOutput:
        """Run the network once, and return its calibrated logits, with the decisions if there is a policy."""
        if self._image_size is not None:
            self._image_size.warn_if_different(args, kwargs)
        given = Inputs(args, kwargs)
        aligned = given if self._alignment is None else self._alignment(given)
        pooled, logits = self.network(*aligned.args, **aligned.kwargs)
        if logits.shape[1] != len(self.class_names):
            raise ValueError(
                f"The model gives {logits.shape[1]} logits, but {len(self.class_names)} were calibrated. Use the model "
                "that was calibrated."
            )
        features = dict(zip(self._blocks, pooled, strict=True))
        with full_precision(logits):
            if self.positions is not None:
                outputs = self.positions(self.head, self.decisions, features, logits, given)
                if self._alignment is not None:
                    outputs = {name: self._alignment.restored(output, given) for name, output in outputs.items()}
                return outputs["logits"] if self.decisions is None else outputs
            calibrated = self.head(features, logits)
            if self.decisions is None:
                return calibrated
            return self.decisions(features, calibrated, logits)

    forward = _WithModelSignature(_serve)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "positions"):  # An earlier version pickled this module.
            self.positions = None
        if migration.is_first_release(self):
            migration.rebuild_model(self)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        migration.update_state_dict(state_dict, f"{prefix}head.", self.head)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def noise_output(model: nn.Module, provenance: Provenance) -> ReferenceOutput | None:
    """Return the model's logits for the fixed noise, if the extraction recorded some to compare them with."""
    if provenance.noise_reference is None:
        return None
    return response_to_noise(model, provenance.noise_inputs, provenance.logits_at)


def named_outputs(result: ServedOutput) -> dict[str, Tensor]:
    """Return the result of a CalibratedModel as a dict, whether or not the model has a policy."""
    return result if isinstance(result, dict) else {"logits": result}


def _split_pipeline(calibrator: BaseEstimator) -> tuple[BaseEstimator | None, BaseCalibrator]:
    """Return the step of probes that comes before the calibrator, or None if there is none, and the calibrator."""
    *earlier_steps, final = steps_of(calibrator)
    if not isinstance(final, BaseCalibrator):
        raise TypeError(f"The calibrator must be a skprobe.BaseCalibrator, not {type(final).__name__}.")
    probes = None
    if earlier_steps:
        probes = earlier_steps[0]
        if len(earlier_steps) > 1 or not hasattr(probes, "fit_id_"):
            raise TypeError(
                f"The step {type(probes).__name__} cannot be served. A Pipeline can be served only if it is one step "
                "of fitted probes and then a calibrator."
            )
    check_is_fitted(final)
    return probes, final


def _own_classifier(model: Any, provenance: Provenance) -> nn.Module:
    """Return a copy of the user's model, as the module that was extracted from."""
    if is_composite(model):
        model = from_object(model).module
    # A language model is too large to hold twice, so it shares its weights.
    weights: Weights = "copied" if provenance.prompt is None else "shared"
    return as_recorded(working_copy(model, weights), provenance)


def _check_same_model(classifier: nn.Module, provenance: Provenance) -> None:
    """Refuse a model with other weights than were calibrated, and warn if the same weights give other logits."""
    if provenance.fingerprint and not has_fingerprint(classifier, provenance.fingerprint):
        remedy = advice(
            shell="Give those weights with --weights",
            python="Load those weights, and cast to half precision only after wrapping the model",
        )
        raise ValueError(
            f"The model has other weights than the ones that were calibrated. {remedy}. Otherwise calibrate again, or "
            f"pass {option('allow_other_weights', True)}."
        )
    provenance.warn_if_built_otherwise(noise_output(classifier, provenance))


def _picklable_signature(model: nn.Module) -> inspect.Signature:
    """Return the signature of `model.forward`, with `self`, and with no annotation or default that may not pickle."""
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
    for parameter in inspect.signature(model.forward).parameters.values():
        default = parameter.empty if parameter.default is parameter.empty else None
        parameters.append(inspect.Parameter(parameter.name, parameter.kind, default=default))
    return inspect.Signature(parameters)
