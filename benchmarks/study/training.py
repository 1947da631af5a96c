"""The paper's training recipe, with a checkpoint after each epoch."""

import logging
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.study.data import Rows
from benchmarks.study.storage import atomic

RATE, MOMENTUM, L2, BATCH = 0.1, 0.9, 1e-4, 128

log = logging.getLogger(__name__)


def train(network: nn.Module, rows: Rows, epochs: int, seed: int, checkpoint: Path, device: torch.device) -> None:
    """Bring `network` to its last epoch, from the checkpoint if there is one, and leave it in eval mode."""
    network.to(device=device, memory_format=_memory_format(network))  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(network.parameters(), RATE, MOMENTUM, weight_decay=L2, fused=True)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        network.load_state_dict(state["network"])
        done = state["epochs"]
        if done < epochs:
            optimizer.load_state_dict(state["optimizer"])
    images, labels = torch.tensor(rows.images, device=device), torch.tensor(rows.labels, device=device)
    for epoch in range(done, epochs):
        start = time.perf_counter()
        # Seeding each epoch makes a resumed run draw the same batches, flips and dropout as an unbroken one.
        torch.manual_seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))
        loss = _run_epoch(network.train(), optimizer, images, labels, epoch, epochs)
        state = {"network": network.state_dict(), "epochs": epoch + 1}
        with atomic(checkpoint) as file:
            torch.save(state if epoch + 1 == epochs else state | {"optimizer": optimizer.state_dict()}, file)
        log.info("  epoch %d of %d: loss %.3f, %.1f s", epoch + 1, epochs, loss, time.perf_counter() - start)
    network.eval()


def _memory_format(network: nn.Module) -> torch.memory_format:
    """Return channels-last, which is quicker, unless the network has a strided 1 x 1 convolution of under 8 channels.

    With channels last, torch 2.14 corrupts memory in the backward pass of such a convolution on a CPU with AVX2.
    """
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    if any(each.kernel_size == (1, 1) and each.stride != (1, 1) and each.in_channels < 8 for each in convolutions):
        return torch.contiguous_format
    return torch.channels_last


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device computes in bfloat16 itself. Imitating that is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _run_epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    images: torch.Tensor,
    labels: torch.Tensor,
    epoch: int,
    epochs: int,
) -> float:
    device = images.device
    # Batches of nearly equal size, since a last one of a few rows would upset batch normalisation.
    batches = torch.randperm(len(labels), device=device).tensor_split(math.ceil(len(labels) / BATCH))
    total = torch.zeros((), device=device)
    for step, batch in enumerate(batches):
        progress = (epoch + step / len(batches)) / epochs
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * progress)) / 2
        x = images[batch] / 255
        x = torch.where(torch.rand(len(x), 1, 1, 1, device=device) < 0.5, x.flip(3), x)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            loss = nn.functional.cross_entropy(network(x), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total.item() / len(batches)
