"""Sharing the CPU: thread counts, and checkpoints at which long work can be paused or cancelled."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_handler: ContextVar[Callable[[], None] | None] = ContextVar("checkpoint_handler", default=None)


class Cancelled(BaseException):
    """The work was cancelled. This is not an `Exception`, so that no decoder can mistake it for a damaged file."""


def checkpoint() -> None:
    """Call this every few milliseconds in long work, while holding no lock. It may block, or raise `Cancelled`."""
    if handler := _handler.get():
        handler()


@contextmanager
def use_checkpoint_handler(handler: Callable[[], None] | None) -> Iterator[None]:
    """Run `handler` at each checkpoint that this thread passes inside the block."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def count_usable_cores(*, physical: bool = False) -> int:
    """The number of usable cores. With `physical`, hyperthreads are not counted, unless a CPU limit applies."""
    import joblib  # type: ignore[import-untyped]  # loads NumPy, so it must not be imported at start-up

    return int(joblib.cpu_count(only_physical_cores=physical))


def size_thread_pools(processes: int = 1) -> None:
    """Divide the cores among this many processes. Call it before NumPy or PyTorch is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would only take cores from the network
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # waking OpenCV's threads costs more than aligning a frame
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, count_usable_cores(physical=True) // processes)))
