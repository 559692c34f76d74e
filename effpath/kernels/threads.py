"""Running numba's parallel loops on as many threads as torch uses."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import torch

if sys.platform == "darwin" and numba.config.THREADING_LAYER == "default":
    numba.config.THREADING_LAYER = "workqueue"  # torch brings its own OpenMP there, and a second one aborts

_lock = threading.Lock()  # numba's fallback thread pool aborts the process if two threads enter it
_owner: int | None = None


@contextmanager
def numba_threads(worthwhile: bool) -> Iterator[int]:
    """Yield the number of threads for a parallel loop. With 1, the caller must not enter one."""
    global _owner
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if not worthwhile or threads == 1 or _owner not in (None, os.getpid()):  # OpenMP does not survive a fork
        yield 1
        return
    with _lock:
        _owner = os.getpid()
        numba.set_num_threads(threads)
        if torch.get_num_threads() != wanted:  # starting numba's pool resets the OpenMP count they share
            torch.set_num_threads(wanted)
        yield threads
