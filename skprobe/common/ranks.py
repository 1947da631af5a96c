"""The processes that torchrun started for one command. Outside `sharing_work`, there is only this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among the `size` processes that share the work."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in order. All ranks wait here for each other."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        with _explaining_lost_rank():
            distributed.all_gather_object(values, value)
        return values

    def add_up(self, tensors: "list[Tensor]") -> None:
        """Replace each tensor by its sum over the ranks. Gloo sums on the host, so this waits for the device."""
        if self.size > 1:
            import torch

            total = torch.cat([tensor.reshape(-1) for tensor in tensors])
            with _explaining_lost_rank():
                torch.distributed.all_reduce(total)
            for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))


_current = Ranks()


def current_ranks() -> Ranks:
    """Return the processes that share the present work."""
    return _current


@contextmanager
def sharing_work(device: str = "cpu") -> Iterator[Ranks]:
    """Share the work of this block with the other ranks, if torchrun started this process.

    Only the commands use this. A library call inside somebody's training job must not wait for its other ranks.
    """
    global _current
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield _current
        return
    import torch
    from torch import distributed

    from skprobe.common.devices import resolve_device

    own_device = resolve_device(device)
    if own_device.type == "cuda":
        torch.cuda.set_device(own_device)  # Otherwise a model that says "cuda" would use GPU 0 in every rank.
    # Ranks may finish hours apart. One that dies closes its connections, which ends the wait at once.
    distributed.init_process_group("gloo", timeout=timedelta(days=7))
    _current = Ranks(distributed.get_rank(), distributed.get_world_size())
    try:
        yield _current
    finally:
        _current = Ranks()
        distributed.destroy_process_group()


@contextmanager
def _explaining_lost_rank() -> Iterator[None]:
    """Reword the error that torch raises when another rank has died."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            "Another rank stopped before the work was done, so no result was written. See its message, "
            "then run the same command again."
        ) from error
