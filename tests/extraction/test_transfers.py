"""Transfers to the device and back. These tests make the CPU stage its inputs, which otherwise only CUDA does."""

import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from extract import extract_activations, transfers
from extract.forward import Forward
from extract.sources.arrays import ArraySource
from extract.transfers import DeviceLink
from skprobe.common.ranks import sharing_work
from skprobe.network.inputs import Inputs
from skprobe.storage.cache.reader import CacheStore
from tests.synthetic import images, trained_cnn

CPU = torch.device("cpu")


class Refilled(IterableDataset):
    """Gives every batch in the same memory."""

    def __init__(self, X, y, pinned=False):
        self.batches = list(zip(torch.from_numpy(X).split(20), torch.from_numpy(y).split(20), strict=True))
        self.buffers = [torch.empty_like(part, pin_memory=pinned) for part in self.batches[0]]

    def __iter__(self):
        for batch in self.batches:
            yield [buffer.copy_(part) for buffer, part in zip(self.buffers, batch, strict=True)]


@pytest.fixture
def staged(monkeypatch):
    """Turns staging on, and lists the address of each staged tensor."""
    addresses, start, stage = [], DeviceLink.__init__, transfers._StagingArea.staged

    def staging(self, device):
        start(self, device)
        self._uses_staging = True

    def watched(*args, **kwargs):
        tensor = stage(*args, **kwargs)
        addresses.append(tensor.data_ptr())
        return tensor

    monkeypatch.setattr(DeviceLink, "__init__", staging)
    monkeypatch.setattr(transfers._StagingArea, "staged", watched)
    return addresses


def test_staging_reuses_its_buffers_and_changes_no_value(request):
    model, data = trained_cnn(), images(205)
    expected = extract_activations(model, data, batch_size=10, progress=False)[0]
    addresses = request.getfixturevalue("staged")
    found = extract_activations(model, data, batch_size=10, progress=False)[0]
    assert_array_equal(found.to_numpy(), expected.to_numpy())
    assert 0 < len(set(addresses)) < len(addresses) / 4


def test_staging_takes_any_layout_and_grows(staged):
    link = DeviceLink(CPU)
    for size in range(1, 9):
        staged.clear()  # An outgrown buffer is freed, and anything may then take its address.
        pixels = torch.rand(size, 3, 4, 5).to(memory_format=torch.channels_last)
        given = Inputs((pixels, pixels[:, 0, ::2].double()), {"mask": pixels > 0.5, "step": torch.tensor(size)})
        with link.sent(given) as sent:
            for found, expected in zip(sent.tensors(), given.tensors(), strict=True):
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
                assert found.data_ptr() not in (expected.data_ptr(), *staged)
            assert sent.args[0].is_contiguous(memory_format=torch.channels_last)


def test_a_buffer_is_filled_only_after_its_last_pass_is_done(staged, monkeypatch):
    class Event:
        def record(self, stream):
            staged.append(("record", self))

        def synchronize(self):
            staged.append(("wait", self))

    monkeypatch.setattr(torch.cpu, "Event", Event)
    link = DeviceLink(CPU)
    for _ in range(4):
        with link.sent(Inputs((torch.ones(2),))):
            staged.append("pass")
    (_, event), address = staged[:2]
    assert staged[:4] == staged[12:] == [("wait", event), address, "pass", ("record", event)]


def test_a_loader_that_uses_its_buffer_again(tmp_path):
    model, (X, y) = trained_cnn(), images(400)
    fresh = [[part.clone() for part in batch] for batch in Refilled(X, y)]
    for name, batches in (("refilled.h5", Refilled(X, y)), ("fresh.h5", fresh)):
        extract_activations(model, DataLoader(batches, batch_size=None), tmp_path / name, progress=False)
    for key in ("logits", "labels", "input_digests"):
        found, expected = (
            CacheStore(tmp_path / name).dataset(key, slice(None)) for name in ("refilled.h5", "fresh.h5")
        )
        assert_array_equal(found, expected)
    assert_array_equal(CacheStore(tmp_path / "refilled.h5").dataset("labels", slice(None)), y)


class Given(nn.Module):
    def forward(self, *outputs):
        return list(outputs[:-1]), outputs[-1]


def test_the_cast_is_numpys_to_the_bit_and_spares_what_float16_cannot_hold():
    halves = np.arange(0x7BFF + 1, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    usual = np.stack([ties, -ties, np.nextafter(ties, np.float32(0))])
    blocks = [usual, usual * 2, usual * np.float32(1e-9), usual * 0, usual[:, :3]]
    pending = Forward(Given(), CPU, "float16", False, 3).launch([Inputs(tuple(map(torch.tensor, blocks)))], int)
    types = [np.float16, np.float32, np.float32, np.float16, np.float32]
    for output, block, dtype in zip(pending.wait(), blocks, types, strict=True):
        assert output.values.tobytes() == block.astype(dtype).tobytes()
        assert (output.min, output.max) == (block.min(), block.max())


def test_float64_inputs_are_cast_before_they_are_sent_to_mps(monkeypatch):
    def send(tensor, *args, **kwargs):
        if args and isinstance(args[0], torch.device):
            sent.append(tensor.dtype)
            return tensor
        return to(tensor, *args, **kwargs)

    sent, to, mps = [], torch.Tensor.to, torch.device("mps")
    inputs = Inputs((torch.ones(2, 3, dtype=torch.float64),))
    monkeypatch.setattr(torch.Tensor, "to", send)
    Forward(Given(), mps, "float16", False, 2)._send_and_run(inputs)
    inputs.suited_to(Given(), mps)
    assert sent == [torch.float32] * 2


def test_the_network_does_not_wait_for_the_digest_of_the_data(tmp_path, monkeypatch):
    model, last_batch = trained_cnn(), threading.Event()
    model.register_forward_hook(lambda module, args, output: last_batch.set() if len(output) == 7 else None)
    monkeypatch.setattr(ArraySource, "identity", property(lambda self: str(waited.append(last_batch.wait(10)))))
    waited = []
    extract_activations(model, images(107), batch_size=10, progress=False)
    assert not waited
    last_batch.clear()
    extract_activations(model, images(107), tmp_path / "cache.h5", batch_size=10, progress=False)
    assert waited == [True]


@pytest.mark.parametrize(("device", "chosen"), [("auto", [3]), ("cuda", [3]), ("cuda:1", [1]), ("cpu", [])])
def test_each_rank_makes_its_own_gpu_the_current_one(device, chosen, monkeypatch):
    found = []
    for name, value in {"WORLD_SIZE": "8", "RANK": "7", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    for name in ("init_process_group", "destroy_process_group", "get_rank", "get_world_size"):
        monkeypatch.setattr(torch.distributed, name, lambda *args, **kwargs: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda own: found.append(own.index))
    with sharing_work(device):
        assert found == chosen
