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
    """Run a block, or a decorated function, with torch's default settings in this thread.

    Autocast and inference mode are off, and new tensors are made on the CPU. If the user's model runs in the block,
    `model_device` is where. The model's own code may rely on two things: a plain "cuda" then means that device, and
    a default device of the same type is kept.
    """
    with _thread_counts:
        torch.get_num_threads()  # A new thread takes the process's count on first use.
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        default_type = torch.empty(0).device.type
        is_type_of_model = model_device is not None and default_type == model_device.type
        if default_type != "cpu" and not is_type_of_model:
            stack.enter_context(torch.device("cpu"))
        if model_device is not None and model_device.type == "cuda":
            stack.enter_context(torch.cuda.device(model_device))
        yield


@contextmanager
def building_model() -> Iterator[None]:
    """Build a model in float32, and leave the state of torch's random generator as it was.

    Libraries build models in the default dtype, and draw their initial weights from the global generator.
    """
    with _building, torch.random.fork_rng(devices=[]), ExitStack() as stack:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


def limit_new_thread(n_threads: int) -> None:
    """Set how many threads torch uses for the calling thread alone, which must not have used torch yet."""
    with _thread_counts:
        process_count = torch.get_num_threads()
        torch.set_num_threads(n_threads)
        # That call also set the count that later threads start with. Only another thread can restore just that count.
        restoring = threading.Thread(target=torch.set_num_threads, args=[process_count])
        restoring.start()
        restoring.join()
