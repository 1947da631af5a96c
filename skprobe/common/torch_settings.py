"""Keep the caller's torch settings from changing our results, and our work from changing those settings.

The default dtype belongs to the whole process, so our own code names the dtype of each float tensor that it makes.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_thread_counts = threading.Lock()
_building = threading.RLock()


@contextmanager
def usual_torch(model_device: torch.device | None = None) -> Iterator[None]:
    """In this thread: no autocast, no inference mode, and new tensors on the CPU. It is also a decorator.

    For the sake of the user's model on `model_device`, a plain "cuda" means that device, and a default device of
    its kind stays.
    """
    with _thread_counts:
        torch.get_num_threads()  # A new thread takes the process's count on first use.
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.empty(0).device.type not in ("cpu", model_device and model_device.type):
            stack.enter_context(torch.device("cpu"))
        if model_device is not None and model_device.type == "cuda":
            stack.enter_context(torch.cuda.device(model_device))
        yield


@contextmanager
def building_model() -> Iterator[None]:
    """Libraries build a model in the default dtype, and draw its first weights from torch's global generator."""
    with _building, torch.random.fork_rng(devices=[]), ExitStack() as stack:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


def limit_new_thread(n_threads: int) -> None:
    """Set how many threads torch uses for the calling thread alone, which must not have used torch yet."""
    with _thread_counts:
        of_process = torch.get_num_threads()
        torch.set_num_threads(n_threads)
        # That also set the count that later threads start with. Only another thread can undo just that part.
        undoing = threading.Thread(target=torch.set_num_threads, args=[of_process])
        undoing.start()
        undoing.join()
