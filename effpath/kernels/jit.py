"""How effpath's loops are compiled, and what a user is told while that happens."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from numba.core import event

Array = np.ndarray
U = np.uint64  # an unsigned index spares numba's test for a negative one
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

inlined = njit(inline="always", **_OPTIONS)
part_of_kernel = njit(no_cpython_wrapper=True, **_OPTIONS)
"""For a function that only compiled code calls. It is cached with its callers."""
hot_loop = njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
"""The same for one that allocates nothing. It counts no references, over which threads would contend."""


def compiled(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile on first use, and keep the code on disk if there is a place for it."""
    try:
        return njit(cache=True, parallel=parallel, **_OPTIONS)(function)
    except RuntimeError:  # neither the installation nor the user's home can be written to
        _notice.outlook = "Set NUMBA_CACHE_DIR to a writable folder, or every run will have to."
        return njit(parallel=parallel, **_OPTIONS)(function)


class _Notice(event.Listener):
    """Says once in each process that the pause is a compilation. Logging's default shows it on stderr."""

    outlook, given = "Later runs reuse them.", False

    def on_start(self, compilation: Any) -> None:
        if not self.given and compilation.data["dispatcher"].py_func.__module__.startswith("effpath."):
            self.given = True
            logging.getLogger("effpath").warning(
                "effpath is compiling its kernels, for some seconds. %s", self.outlook
            )

    def on_end(self, compilation: Any) -> None:
        pass


_notice = _Notice()
event.register("numba:compile", _notice)
