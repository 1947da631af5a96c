"""The hooks that a `ResponseScorer` puts on its language model. They do nothing outside a `hooked` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from skprobe.network.pooling import block_tensor


@dataclass
class _Hooks(threading.local):
    """What the hooks do in this thread. They hold no state themselves, so a scorer can be copied and shared."""

    choose_states: Callable[[Tensor], Tensor] | None = None
    pool_layer: Callable[[int, Tensor], None] | None = None


_hooks = _Hooks()


@contextmanager
def hooked(
    choose_states: Callable[[Tensor], Tensor], pool_layer: Callable[[int, Tensor], None] | None = None
) -> Iterator[None]:
    """Change what a scorer's language model does in this block.

    Its output layer gets `choose_states` of the final hidden states. `pool_layer` gets each layer's number and output.
    """
    _hooks.choose_states = choose_states
    _hooks.pool_layer = pool_layer
    try:
        yield
    finally:
        _hooks.choose_states = None
        _hooks.pool_layer = None


def output_layer_hook(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    """Return the output layer's arguments with the chosen hidden states. Outside `hooked`, they stay as they are."""
    if _hooks.choose_states is None:
        return None
    return _hooks.choose_states(args[0]), *args[1:]


@dataclass(frozen=True)
class LayerHook:
    """A forward hook that pools a layer's output at once, so that no layer's output for all tokens is kept."""

    number: int

    def __call__(self, layer: nn.Module, args: object, output: object) -> None:
        if _hooks.pool_layer is None:
            return
        hidden = block_tensor(output)
        if hidden is not None:
            _hooks.pool_layer(self.number, hidden)
