"""Keeping a long run's resident memory flat.

Holding a whole batch's tensors and then freeing them leaves holes in glibc's heap that later tensors do not quite
fit, so the process grows by a few percent of a batch each time although nothing leaks. Handing the holes back
costs page faults in the next batch, so it is done only once they add up.
"""

import ctypes
import math
import platform

import psutil

_SLACK = 64 << 20
_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


class Heap:
    """Call ``tidy`` after each batch."""

    def __init__(self) -> None:
        self._usual = math.inf

    def tidy(self, held: int = 0) -> None:
        """``held`` is the bytes that the caller keeps on purpose. Their growth is no hole, though it makes some."""
        if _trim is None:
            return
        resident = psutil.Process().memory_info().rss - held
        self._usual = min(self._usual, resident)
        if resident > self._usual + _SLACK + held // 2:
            _trim(0)
            self._usual = math.inf
