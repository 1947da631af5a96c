"""Choose the torch device, and tell what it can do."""

import os

import numpy as np
import torch

from skprobe.messages import option


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """Return a contiguous tensor of any array. It may share the array's memory, so never write to it."""
    array = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
    # For numpy a reversed axis of length one is contiguous, but torch refuses its negative stride.
    if min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the device that `device` names. "auto" is CUDA if there is one, and under torchrun this rank's GPU."""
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
        raise ValueError(f"{option('device', device)} was asked for, but torch sees {count} CUDA devices. Use 'auto'.")
    if chosen.index is not None:
        return chosen
    if "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    return torch.device("cuda", torch.cuda.current_device())


def probe_device(device: str | torch.device) -> torch.device:
    """Return the device where probes train and predict. They need float64, so the CPU stands in for Apple's MPS."""
    chosen = resolve_device(device)
    return torch.device("cpu") if chosen.type == "mps" else chosen


def free_memory(device: torch.device) -> int:
    """Return the free bytes of a CUDA device, including those that torch has freed but keeps for reuse."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def cpu_can(*abilities: str) -> bool:
    """Tell whether the processor has any of these instruction sets. With a torch too old to say, it has none."""
    found: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(found.get(ability) for ability in abilities)
