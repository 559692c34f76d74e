"""What counts as damage to a file. ``Reader.checking`` adds the file's name to these errors."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from effpath.core.errors import EffpathError, FileFormatError

_FROM_A_WRONG_ADDRESS = (None, errno.EINVAL, errno.EOVERFLOW, errno.EFBIG)


class DamageError(FileFormatError):
    """Something in a file cannot be as effpath wrote it."""


class RefusedError(FileFormatError):
    """A file may be sound, but asks for something that effpath will not do."""


def require(condition: Any, fault: str) -> None:
    """State what a sound file satisfies. The compiled loops trust their indices, so a file's must be checked."""
    if not condition:
        raise DamageError(fault)


def check_fits(nbytes: int, what: str) -> None:
    if nbytes > 1 << 26 and nbytes > (memory := psutil.virtual_memory().total):
        raise RefusedError(
            f"{what} needs {nbytes:,} bytes, and this machine has {memory:,}. Read less at a time"
        )


@contextmanager
def hdf5_errors() -> Iterator[None]:
    """Around calls of h5py alone, which reports a broken record as any of these. The system's errors pass."""
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        if isinstance(error, EffpathError) or getattr(error, "errno", None) not in _FROM_A_WRONG_ADDRESS:
            raise
        raise DamageError(str(error)) from error
