"""CalibratedModel: a network and its calibrator as one nn.Module."""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import nn

from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import class_names, policy_of, steps_of
from skprobe.common.torch_settings import usual_torch
from skprobe.network.answering import Answering, as_recorded
from skprobe.network.copies import working_copy
from skprobe.network.dropout import tapped_network
from skprobe.network.fingerprints import has_fingerprint
from skprobe.network.loading.from_object import from_object, is_composite
from skprobe.network.pooling import full_precision
from skprobe.network.witness import response_to_noise
from skprobe.provenance import Provenance, ReferenceOutput
from skprobe.serving.agreement import check_agreement
from skprobe.serving.image_size import ImageSize


class _WithModelSignature:
    """Shows `forward` with the network's own arguments, which torch.export matches dynamic shapes against."""

    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        self.function = function

    def __get__(self, served: "CalibratedModel | None", owner: type) -> Callable[..., torch.Tensor]:
        if served is None:
            return self.function
        function = self.function
        if torch.compiler.is_dynamo_compiling():  # It cannot trace the making of a method, and needs no signature.
            return partial(function, served)

        def forward(self: CalibratedModel, /, *args: Any, **kwargs: Any) -> torch.Tensor:
            return function(self, *args, **kwargs)

        forward.__signature__ = served._signature  # type: ignore[attr-defined]
        return types.MethodType(forward, served)


class CalibratedModel(nn.Module):
    """From the model's own inputs to calibrated logits of shape (n_rows, n_classes), in the network's class order.

    It runs a copy of the model in eval mode, so neither affects the other. The calibration is computed in
    float32, also under autocast or after `.half()`. A model with one logit gives two columns.

    With a `DecisionPolicy` it returns a dict: those as "logits", and the policy's decisions by their names.

    A prompted language model is given bare. It takes the `input_ids` and `attention_mask` of finished prompts,
    padded on the right. Its weights are shared and not copied, so do not train it afterwards.

    Parameters
    ----------
    model : torch.nn.Module, a pipeline of transformers, or (sentence encoder, head)
    calibrator : fitted calibrator, a Pipeline of probes and a calibrator, or a DecisionPolicy around either
    allow_other_weights : bool
        Accept a model whose weights are not the ones that were calibrated, or that is built otherwise.
    allow_other_sizes : bool
        Accept images of another size than was calibrated.

    Attributes
    ----------
    class_names : list of length n_classes
        The name or label of each column.
    """

    @usual_torch()
    def __init__(
        self, model: Any, calibrator: Any, *, allow_other_weights: bool = False, allow_other_sizes: bool = False
    ) -> None:
        super().__init__()
        probes, final = _split_pipeline(calibrator)
        provenance = final.schema_.provenance
        if is_composite(model):
            model = from_object(model).module
        own = as_recorded(working_copy(model), provenance)
        if not allow_other_weights and provenance.fingerprint and not has_fingerprint(own, provenance.fingerprint):
            raise ValueError(
                "The model has other weights than the ones that were calibrated. Load those (--weights; cast to half "
                "precision only after wrapping), calibrate again, or pass allow_other_weights=True "
                "(--allow-other-weights)."
            )
        if not allow_other_weights:
            provenance.warn_if_built_otherwise(noise_output(own, provenance))
        for parameter in () if isinstance(own, Answering) else own.parameters():
            parameter.data = parameter.data.clone()
        head = final.head(probes)
        check_agreement(calibrator, head)
        policy = policy_of(calibrator)
        decisions = None if policy is None else policy.served()
        needed = head.blocks if decisions is None else head.blocks | decisions.blocks
        if needed and provenance.pooling is None:
            raise ValueError(
                "The calibrator's blocks were made by hand or by Blockwise, so a network cannot give them. "
                "Fit it on what extract_activations returns."
            )
        self._blocks = [name for name in final.schema_.block_sizes if name in needed]
        self.network = tapped_network(own, provenance, self._blocks)
        device = next((tensor.device for tensor in own.parameters()), torch.device("cpu"))
        self.head = head.to(device)
        self.decisions = None if decisions is None else decisions.to(device)
        self.class_names = class_names(final)
        self._signature = _bare_signature(own)
        self._image_size = None if allow_other_sizes else ImageSize.recorded(provenance, own)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode, which is what was calibrated."""
        return super().train(False)

    def _serve(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._image_size is not None:
            self._image_size.check(args, kwargs)
        features, logits = self.network(*args, **kwargs)
        if logits.shape[1] != len(self.class_names):
            raise ValueError(f"The model gives {logits.shape[1]} logits, but {len(self.class_names)} were calibrated.")
        with full_precision(logits):
            named = dict(zip(self._blocks, features, strict=True))
            calibrated = self.head(named, logits)
            return calibrated if self.decisions is None else self.decisions(named, calibrated, logits)

    forward = _WithModelSignature(_serve)


def noise_output(model: nn.Module, provenance: Provenance) -> ReferenceOutput | None:
    """Return the model's logits for the fixed noise, if the extraction recorded some to compare them with."""
    if provenance.noise_reference is None:
        return None
    return response_to_noise(model, provenance.inputs or [])


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """What a CalibratedModel returns, as a dict also where it has no policy."""
    return result if isinstance(result, dict) else {"logits": result}


def _split_pipeline(calibrator: Any) -> tuple[Any, BaseCalibrator]:
    """The probes that come before the calibrator, if any do, and the calibrator."""
    *before, final = steps_of(calibrator)
    if not isinstance(final, BaseCalibrator):
        raise TypeError(f"The calibrator must be a skprobe.BaseCalibrator, not {type(final).__name__}.")
    for step in before:
        if len(before) > 1 or not hasattr(step, "fit_id_"):
            raise TypeError(f"The step {type(before[0]).__name__} cannot be served. Only probes and a calibrator can.")
    check_is_fitted(final)
    return before[0] if before else None, final


def _bare_signature(model: nn.Module) -> inspect.Signature:
    """The signature of its forward, with self, and without the annotations and defaults that may not pickle."""
    parameters = [
        inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else None)
        for p in inspect.signature(model.forward).parameters.values()
    ]
    return inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *parameters])
