"""Choose the torch device."""

import os

import numpy as np
import torch


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """A contiguous tensor of any array. It shares the array's memory where torch can, so never write to it."""
    array = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
    # A reversed axis of length one counts as contiguous, and keeps its negative stride.
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def resolve_device(device: str | torch.device) -> torch.device:
    """The device that `device` names; "auto" is CUDA if there is one, and under torchrun this rank's."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {device!r}.") from error
    if chosen.type != "cuda":
        return chosen
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= count:
        raise ValueError(f"device={device!r} was asked for, but torch sees {count} CUDA devices. Use 'auto'.")
    if chosen.index is None:
        rank = os.environ.get("LOCAL_RANK")
        return torch.device("cuda", torch.cuda.current_device() if rank is None else int(rank) % count)
    return chosen


def probe_device(device: str | torch.device) -> torch.device:
    """Where probes train and predict. They need float64, which Apple's MPS lacks, so there it is the CPU."""
    chosen = resolve_device(device)
    return torch.device("cpu") if chosen.type == "mps" else chosen


def free_memory(device: torch.device) -> int:
    """Of a CUDA device, in bytes. The driver counts what torch has freed, but keeps for later, as in use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def cpu_can(*abilities: str) -> bool:
    """Whether the processor has any of these instruction sets. An older torch does not say."""
    found: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(found.get(ability) for ability in abilities)
