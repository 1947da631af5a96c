"""Turn a request to stop into KeyboardInterrupt, so that a command cleans up as it does after Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOPPING = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


@contextmanager
def interruptible(received: list[int]) -> Iterator[None]:
    """Each signal is added to `received`. One that is ignored, as under nohup, stays so."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1 or number == signal.SIGINT:  # A closing terminal sends two, and cleaning up goes on.
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    usual = (signal.SIG_DFL, signal.default_int_handler)
    before = {stop: signal.signal(stop, interrupt) for stop in _STOPPING if is_main and signal.getsignal(stop) in usual}
    try:
        yield
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
