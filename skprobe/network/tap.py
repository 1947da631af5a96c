"""Run a network and pool its blocks on the way. Extraction and serving share this path, so cannot drift."""

import inspect
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from skprobe.network.blocks import ACTIVATIONS
from skprobe.network.inputs import tensors_in
from skprobe.network.layouts import block_tensor
from skprobe.network.outputs import Route, logits_in
from skprobe.network.pooling import Pooling, TokenMask, full_precision

# Argument names of padding masks, and the value that marks a real token in each.
_MASKS = {
    "attention_mask": True,
    "mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
    "pad_mask": False,
}
_TORCH_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
LAST_TOKEN = ":last"  # Ends the name of a block that is a call's last token.
_WRITTEN_IF_ON = ("last", "overpadded")


@dataclass(frozen=True)
class Tap:
    """One block: a call of a module, named as "layer1.0" or, for a later call, "relu#2"."""

    name: str
    pooling: Pooling
    activation: str | None = None

    @property
    def call(self) -> str:
        return self.name.removesuffix(LAST_TOKEN) if self.pooling.last else self.name

    def to_json(self) -> dict[str, Any]:
        grid = self.pooling.grid
        pooling = {**asdict(self.pooling), "grid": None if grid is None else list(grid)}
        pooling = {key: value for key, value in pooling.items() if value or key not in _WRITTEN_IF_ON}
        return {"name": self.name, "activation": self.activation, **pooling}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        options = {key: value for key, value in entry.items() if value is not None and value is not False}
        name = options.pop("name")
        activation = options.pop("activation", None)
        if "grid" in options:
            options["grid"] = tuple(options["grid"])
        if unknown := sorted(options.keys() - {known.name for known in fields(Pooling)}):
            raise ValueError(f"The block {name!r} is pooled by {unknown[0]!r}, which is not known. Upgrade skprobe.")
        if activation is not None and activation not in ACTIVATIONS:
            raise ValueError(f"The block {name!r} names an unknown activation, {activation!r}.")
        return cls(name, Pooling(**options), activation)


@dataclass
class _Pass:
    """What one forward pass has seen so far."""

    taps: dict[str, list[Tap]]  # By the call that they read.
    mask: TokenMask | None = None
    mask_is_certain: bool = False
    calls: dict[str, int] = field(default_factory=dict)
    features: dict[str, torch.Tensor] = field(default_factory=dict)


# The hooks hold no state and refer to no model, so a tapped network can be copied, pickled and shared.
_thread = threading.local()


@dataclass(frozen=True)
class _PoolHook:
    module_name: str

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        current: _Pass | None = getattr(_thread, "current", None)
        if current is None:
            return
        number = current.calls[self.module_name] = current.calls.get(self.module_name, 0) + 1
        taps = current.taps.get(self.module_name if number == 1 else f"{self.module_name}#{number}")
        tensor = block_tensor(output)
        if taps is None or tensor is None:
            return
        # Pool now: an in-place operation may overwrite the output as soon as this returns.
        with full_precision(tensor):
            for tap in taps:
                activated = tensor if tap.activation is None else getattr(functional, tap.activation)(tensor)
                current.features[tap.name] = tap.pooling(activated, current.mask)


@dataclass(frozen=True)
class _MaskHook:
    parameters: tuple[str, ...]

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        current: _Pass | None = getattr(_thread, "current", None)
        if current is None or current.mask_is_certain:
            return
        given = {self.parameters[place]: value for place, value in enumerate(args[: len(self.parameters)])}
        given.update(kwargs)
        if isinstance(module, nn.TransformerEncoder):  # Its `mask` is between tokens, not over them.
            given.pop("mask", None)
        for name, real in _MASKS.items():
            mask = given.get(name)
            if isinstance(mask, torch.Tensor) and mask.dim() == 2:
                current.mask = TokenMask(mask != 0 if real else mask == 0)
                # A model's own "mask" may mark either kind of token, or omit a class token. torch's cannot.
                current.mask_is_certain = isinstance(module, _TORCH_ENCODERS)
                return


class TappedNetwork(nn.Module):
    """A network that returns its pooled blocks beside its logits.

    `model` is a working copy: it keeps the hooks. `output` says what the model returns: "logits",
    "softmax" or "sigmoid". `logits_block` names the call that gives the logits before either of those.
    `logits_at` leads to them among several outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        taps: Sequence[Tap],
        output: str = "logits",
        logits_block: str | None = None,
        logits_at: Route | None = None,
    ) -> None:
        super().__init__()
        self.model, self.taps, self.output, self.logits_block = model, list(taps), output, logits_block
        self.logits_at = logits_at
        self._taps = {tap.name: tap for tap in taps}
        if logits_block is not None:
            self._taps.setdefault(logits_block, Tap(logits_block, Pooling()))
        self._by_call: dict[str, list[Tap]] = {}
        for tap in self._taps.values():
            self._by_call.setdefault(tap.call, []).append(tap)
        modules = dict(model.named_modules())
        self._handles = []
        for name in dict.fromkeys(label.partition("#")[0] for label in self._by_call):
            if name not in modules:
                raise ValueError(f"The model has no block {name!r}. Use the model that was calibrated.")
            self._handles.append(modules[name].register_forward_hook(_PoolHook(name)))
        for module in modules.values():
            parameters = tuple(inspect.signature(module.forward).parameters)
            if module is model or isinstance(module, _TORCH_ENCODERS):
                self._handles.append(module.register_forward_pre_hook(_MaskHook(parameters), with_kwargs=True))

    def release(self) -> None:
        """Take the hooks off the model."""
        for handle in self._handles:
            handle.remove()

    def forward(self, *args: Any, **kwargs: Any) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Each block's features, and the logits with at least two columns, all in float32."""
        seen, logits = self.run(args, kwargs)
        missing = [name for name in self._taps if name not in seen.features]
        if missing:
            raise ValueError(f"The block {missing[0]!r} did not run for these inputs. Choose blocks that always do.")
        if self.logits_block is not None:
            logits = seen.features[self.logits_block]
        elif self.output == "softmax":
            logits = logits.clamp(min=torch.finfo(torch.float32).tiny).log()
        elif self.output == "sigmoid":
            logits = torch.logit(logits, eps=1e-7)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        return [seen.features[tap.name] for tap in self.taps], logits

    def run(self, args: Any, kwargs: dict[str, Any]) -> tuple[_Pass, torch.Tensor]:
        outer = getattr(_thread, "current", None)
        _thread.current = seen = _Pass(self._by_call)
        try:
            result = self.model(*args, **kwargs)
        finally:
            _thread.current = outer
        output = result if isinstance(result, torch.Tensor) else logits_in(result, self.logits_at)
        if output.dim() < 2:  # The model squeezed away its only column, or its only row.
            n_rows = next(tensors_in((args, kwargs))).shape[0]
            output = output.reshape(n_rows, -1)
        return seen, output.flatten(1).float()
