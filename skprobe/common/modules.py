"""List the modules of a network."""

from collections.abc import Iterator

from torch import nn


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """Yield a model and every module inside it.

    This is `model.modules()`, but it also works for a network that has its own attribute of that name, as ESPNet has.
    """
    return nn.Module.modules(model)
