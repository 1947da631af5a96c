"""Choose the torch device."""

import os

import torch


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
