"""The selection itself: compiled for the CPU, and in torch ops for any device.

Both back ends offer the same functions, and give the same results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

from torch import Tensor

from effpath.kernels import compiled, portable

_forced: ContextVar[ModuleType | None] = ContextVar("backend", default=None)


def backend(tensor: Tensor) -> ModuleType:
    """The back end for the device that ``tensor`` is on."""
    return _forced.get() or (compiled if tensor.is_cpu else portable)


@contextmanager
def using(module: ModuleType) -> Iterator[None]:
    """Force one back end, so that tests and benchmarks can run the GPU's code on the CPU."""
    token = _forced.set(module)
    try:
        yield
    finally:
        _forced.reset(token)
