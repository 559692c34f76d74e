"""Notes, warnings and errors about users' models and data. They name keywords, which ``cli`` turns into options."""

import sys
import warnings
from collections.abc import Iterable

from tqdm import tqdm

from effpath.core.errors import EffpathError


class InputError(EffpathError, ValueError):
    """A user's mistake: one line with the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = [repr(item) for item in items]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def cause(error: BaseException) -> str:
    """Another library's exception, cut to its type and first line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__
