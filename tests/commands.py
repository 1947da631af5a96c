"""Run the project's commands as a user would."""

import os
import socket
import subprocess
import sys

import numpy as np
import torch

from tests.synthetic import images, trained_cnn

FACTORY = """
from pathlib import Path
import torch
def build():
    return torch.load(Path(__file__).with_name("net.pt"), weights_only=False)
"""


def write_job(folder, n_rows, dropout=0.0):
    """Leave net.py:build and data.npz in the folder."""
    torch.save(trained_cnn(dropout), folder / "net.pt")
    (folder / "net.py").write_text(FACTORY)
    X, y = images(n_rows)
    np.savez(folder / "data.npz", X=X, y=y)


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True, timeout=400
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(n_ranks, *arguments, cwd):
    """Everything stays on loopback."""
    options = f"--nproc-per-node {n_ranks} --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {free_port()}"
    return python("-m", "torch.distributed.run", *options.split(), *arguments, cwd=cwd, GLOO_SOCKET_IFNAME="lo")
