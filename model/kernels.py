"""How the CPU's Numba kernels are compiled, and the threads that they run on."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import numba
import torch

# Prefer OpenMP, so that Numba shares PyTorch's worker threads. Those spin between operations, so a second pool would
# compete with them for the cores.
vars(numba.config)["THREADING_LAYER_PRIORITY"] = ["omp", "tbb", "workqueue"]
_launch_lock = threading.Lock()  # Numba's fallback pool, used where OpenMP is missing, is not thread-safe

_jit = partial(numba.njit, nogil=True, fastmath=True, error_model="numpy")
kernel = _jit(cache=True)
parallel_kernel = _jit(cache=True, parallel=True)
# A helper can be called only from kernels. Omitting its Python wrappers makes it compile faster.
kernel_helper = _jit(no_cpython_wrapper=True, no_cfunc_wrapper=True)


def launch_kernel(parallel: Callable[..., None], *arguments: object) -> None:
    """Run a `parallel_kernel` on as many threads as torch uses."""
    with _launch_lock:
        thread_count = torch.get_num_threads()
        numba.set_num_threads(min(thread_count, vars(numba.config)["NUMBA_NUM_THREADS"]))
        if torch.get_num_threads() != thread_count:  # Numba resets OpenMP's thread count when it first starts
            torch.set_num_threads(thread_count)
        parallel(*arguments)


def run_in_thread[Result](function: Callable[[], Result]) -> Result:
    """Run tensor work on a temporary thread. Use this for work outside the network's own thread.

    A thread keeps its OpenMP workers for as long as it lives. Once there are more workers than cores, they all sleep
    between operations instead of spinning, and the network has to wait for them to wake.
    """
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(copy_context().run, function).result()
