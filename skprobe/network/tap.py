"""Run a network, and pool the outputs of its blocks on the way. To *tap* a module is to read its output with a hook.

Extraction and serving both use this code, so they compute the same features.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.network.inputs import Inputs, tensors_in
from skprobe.network.lengths import Padding, Spans, by_name, parameter_names
from skprobe.network.logits import Route, logits_in
from skprobe.network.placement import device_of
from skprobe.network.pooling import Frames, Pooling, TokenMask, block_tensor, full_precision
from skprobe.network.trace import ACTIVATIONS
from skprobe.provenance import JSON, Provenance

LAST_TOKEN = ":last"  # This ends the name of a block that holds only the last token of a call's output.

# The names that models give to a padding mask, and the value that marks a real token in each.
_MASK_ARGUMENTS = {
    "attention_mask": True,
    "mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
    "pad_mask": False,
}
TORCH_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
# Version 0.1 lacks these fields of a Pooling.
_STORED_ONLY_IF_SET = ("last", "overpadded", "frames", "folded", "positions", "stride")


def is_usual_mask(padding: Padding) -> bool:
    """Tell whether the padding is shown by a mask that pooling finds by its name, and that means what the name says."""
    is_true_on_real_tokens = _MASK_ARGUMENTS.get(padding.argument)
    return is_true_on_real_tokens is not None and padding.axis == 1 and padding.value == int(not is_true_on_real_tokens)


@dataclass(frozen=True)
class Tap:
    """How to read one block. Its name is that of a module, as in "layer1.0", or of a later call, as in "relu#2"."""

    name: str
    pooling: Pooling
    activation: str | None = None  # A function of torch.nn.functional to apply before pooling.

    @property
    def call(self) -> str:
        """The label of the call whose output is read."""
        return self.name.removesuffix(LAST_TOKEN) if self.pooling.last else self.name

    def to_json(self) -> JSON:
        """Return this block's entry in the list `pooling` of a provenance."""
        entry = {"name": self.name, "activation": self.activation, **asdict(self.pooling)}
        if self.pooling.grid is not None:
            entry["grid"] = list(self.pooling.grid)
        for key in _STORED_ONLY_IF_SET:
            if not entry[key]:
                del entry[key]
        return entry

    @classmethod
    def from_json(cls, entry: JSON) -> Self:
        """Read an entry that `to_json` wrote. A field that a later version added is ignored as long as it is off."""
        options = {key: value for key, value in entry.items() if value is not None and value is not False}
        name = options.pop("name")
        activation = options.pop("activation", None)
        if "grid" in options:
            options["grid"] = tuple(options["grid"])
        if "frames" in options:
            frames = options["frames"]
            options["frames"] = Frames(Padding(**frames["padding"]), frames["axis"], frames["stride"], frames["offset"])
        unknown = sorted(options.keys() - {known.name for known in fields(Pooling)})
        if unknown:
            raise ValueError(f"The block {name!r} is pooled by {unknown[0]!r}, which is not known. Upgrade skprobe.")
        if activation is not None and activation not in ACTIVATIONS:
            raise ValueError(
                f"The block {name!r} names an unknown activation, {activation!r}. Upgrade skprobe, or extract again."
            )
        return cls(name, Pooling(**options), activation)


@dataclass
class _Pass:
    """What the hooks have collected so far in one forward pass."""

    taps: dict[str, list[Tap]]  # These are listed under the label of the call that they read.
    spans: dict[Padding, Spans | None]  # The real positions of the inputs, for the blocks that are pooled by frames.
    first_input: Tensor | None  # It shows the number of rows.
    mask: TokenMask | None = None
    mask_is_certain: bool = False
    n_calls: dict[str, int] = field(default_factory=dict)  # How often each tapped module has run.
    features: dict[str, Tensor] = field(default_factory=dict)


# `_thread.current` is the pass that is running in this thread. The hooks themselves hold no state and refer to no
# model, so a tapped network can be copied, pickled, and shared between threads.
_thread = threading.local()


@dataclass(frozen=True)
class _PoolHook:
    """A forward hook that pools a module's output into the current pass."""

    module_name: str

    def __call__(self, module: nn.Module, args: object, output: object) -> None:
        current: _Pass | None = getattr(_thread, "current", None)
        if current is None:
            return
        number = current.n_calls.get(self.module_name, 0) + 1
        current.n_calls[self.module_name] = number
        label = self.module_name if number == 1 else f"{self.module_name}#{number}"
        taps = current.taps.get(label)
        tensor = None if taps is None else block_tensor(output, taps[0].pooling.positions)
        if taps is None or tensor is None:
            return
        # Pool now: an in-place operation may overwrite the output as soon as this returns.
        with full_precision(tensor):
            for tap in taps:
                activated = tensor if tap.activation is None else getattr(functional, tap.activation)(tensor)
                if tap.pooling.folded and current.first_input is not None:
                    activated = tap.pooling.mean_of_parts(activated, current.first_input.shape[0])
                frames = tap.pooling.frames
                spans = None if frames is None else current.spans[frames.padding]
                current.features[tap.name] = tap.pooling(activated, current.mask, spans)


@dataclass(frozen=True)
class _MaskHook:
    """A forward pre-hook that finds the padding mask among a module's arguments, and gives it to the current pass."""

    parameters: tuple[str, ...]  # The names of the parameters of the module's `forward`.

    def __call__(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        current: _Pass | None = getattr(_thread, "current", None)
        if current is None or current.mask_is_certain:
            return
        given = {self.parameters[index]: value for index, value in enumerate(args[: len(self.parameters)])}
        given.update(kwargs)
        if isinstance(module, nn.TransformerEncoder):  # Its `mask` says which tokens may attend to which.
            given.pop("mask", None)
        for name, is_true_on_real_tokens in _MASK_ARGUMENTS.items():
            mask = given.get(name)
            if isinstance(mask, Tensor) and mask.dim() == 2:
                current.mask = TokenMask(mask != 0 if is_true_on_real_tokens else mask == 0)
                # A model's own "mask" may mark the padding instead, or omit a class token. The mask that reaches one
                # of torch's encoders has a fixed meaning, so it replaces the model's.
                current.mask_is_certain = isinstance(module, TORCH_ENCODERS)
                return


class TappedNetwork(nn.Module):
    """A network that returns its pooled blocks beside its logits.

    `model` must be a working copy, because hooks are put on it. `output` says what the model returns: "logits",
    "softmax", one "sigmoid" or several "sigmoids". `logits_block` names the call that gives the logits before such a
    function, if there is one. `logits_at` leads to the logits among several outputs.
    """

    # A network that an earlier version pickled has neither of these, and needs neither.
    _paddings: tuple[Padding, ...] = ()
    _parameter_names: tuple[str, ...] = ()

    def __init__(
        self,
        model: nn.Module,
        taps: Sequence[Tap],
        output: str = "logits",
        logits_block: str | None = None,
        logits_at: Route | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.taps = list(taps)
        self.output = output
        self.logits_block = logits_block
        self.logits_at = logits_at
        self._taps = {tap.name: tap for tap in taps}  # Unlike `taps`, this includes the logits' block.
        if logits_block is not None:
            self._taps.setdefault(logits_block, Tap(logits_block, Pooling()))
        self._by_call: dict[str, list[Tap]] = {}
        for tap in self._taps.values():
            self._by_call.setdefault(tap.call, []).append(tap)
        self._paddings = tuple({tap.pooling.frames.padding for tap in taps if tap.pooling.frames is not None})
        self._parameter_names = parameter_names(model)

        modules = dict(model.named_modules())
        self._handles = []
        for name in dict.fromkeys(label.partition("#")[0] for label in self._by_call):
            if name not in modules:
                raise ValueError(f"The model has no block {name!r}. Use the model that was calibrated.")
            self._handles.append(modules[name].register_forward_hook(_PoolHook(name)))
        for module in modules.values():
            if module is model or isinstance(module, TORCH_ENCODERS):
                hook = _MaskHook(parameter_names(module))
                self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def release(self) -> None:
        """Take the hooks off the model."""
        for handle in self._handles:
            handle.remove()

    def forward(self, *args: object, **kwargs: object) -> tuple[list[Tensor], Tensor]:
        """Return each block's features, and the logits with at least two columns. All are in float32."""
        collected, scores = self.run(args, kwargs)
        missing = [name for name in self._taps if name not in collected.features]
        if missing:
            raise ValueError(f"The block {missing[0]!r} did not run for these inputs. Choose blocks that always do.")
        if self.logits_block is not None:
            logits = collected.features[self.logits_block]
        elif self.output == "softmax":
            logits = scores.clamp(min=torch.finfo(torch.float32).tiny).log()
        elif self.output in ("sigmoid", "sigmoids"):
            logits = torch.logit(scores, eps=1e-7)
        else:
            logits = scores
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        return [collected.features[tap.name] for tap in self.taps], logits

    def run(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[_Pass, Tensor]:
        """Call the model. Return what the hooks collected, and the model's scores with one row for each input."""
        outer_pass = getattr(_thread, "current", None)  # This network may be running inside another tapped one.
        spans = {}
        for padding in self._paddings:
            spans[padding] = padding.spans(by_name(Inputs(args, dict(kwargs)), self._parameter_names))
        collected = _Pass(self._by_call, spans, next(tensors_in((args, kwargs)), None))
        _thread.current = collected
        try:
            result = self.model(*args, **kwargs)
        finally:
            _thread.current = outer_pass
        return collected, self.scores_in(result, collected.first_input)

    def scores_in(self, result: object, first_input: Tensor | None) -> Tensor:
        """Return the scores in what the model returned, in float32 and with the classes on the second axis."""
        scores = result if isinstance(result, Tensor) else logits_in(result, self.logits_at)
        if scores.dim() < 2 and first_input is not None:  # The model squeezed away its only column, or its only row.
            scores = scores.reshape(first_input.shape[0], -1)
        return scores.flatten(1).float()


class KeptColumns(nn.Module):
    """A tapped network that returns only the logits in `columns`, out of the `n_classes` that it has."""

    columns: Tensor

    def __init__(self, network: nn.Module, columns: list[int], n_classes: int) -> None:
        super().__init__()
        self.network = network
        self.n_classes = n_classes
        self.register_buffer("columns", torch.tensor(columns, device=device_of(network)))

    def forward(self, *args: object, **kwargs: object) -> tuple[list[Tensor], Tensor]:
        features, logits = self.network(*args, **kwargs)
        if logits.shape[1] != self.n_classes:
            raise ValueError(
                f"The model gives {logits.shape[1]} logits, but the classes were kept from {self.n_classes}. "
                "Use the model that was calibrated."
            )
        return features, logits.index_select(1, self.columns.to(logits.device))


def with_kept_columns(network: nn.Module, provenance: Provenance) -> nn.Module:
    """Limit a tapped network to the classes that `provenance` keeps, if it keeps only some."""
    kept = provenance.kept_classes
    return network if kept is None else KeptColumns(network, kept["columns"], kept["of"])
