"""The errors that effpath raises. A mistake in an argument is a plain ``ValueError`` or ``TypeError``."""

import difflib
from collections.abc import Iterable


class EffpathError(Exception):
    """Base of effpath's own errors."""


class UnsupportedError(EffpathError, NotImplementedError):
    """The model does something that no exact path can be given for. The message names the layer."""


class MismatchError(EffpathError, ValueError):
    """Paths, files or runs do not belong together. The message names the difference."""


class NotRecordedError(EffpathError, LookupError):
    """A recording lacks what was asked for. The message says why."""


class FileFormatError(EffpathError, ValueError):
    """A file is damaged, foreign, or written by a newer effpath."""


class NonFiniteError(EffpathError, ValueError):
    """An activation is NaN or infinite."""


class UnknownLayerError(EffpathError, KeyError):
    """No layer has this name."""

    def __str__(self) -> str:
        return str(self.args[0])


def unknown_layer(name: object, known: Iterable[str]) -> UnknownLayerError:
    """The error for a wrong layer name, with the nearest right ones."""
    nearest = difflib.get_close_matches(str(name), list(known), n=4, cutoff=0)
    return UnknownLayerError(f"There is no layer {name!r}. Nearest names: {', '.join(map(repr, nearest))}.")
