"""Imports an optional library and gets a model from it, with the cause if either fails."""

import errno
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from effpath.core.messages import InputError, cause


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"This model needs {package} ({cause(error)}). Install it with: pip install {package}"
        ) from error


def fetch(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # each library, and each HTTP client under it, has exceptions of its own
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room on the disk of its cache" if full else "Check the name and the network connection"
        raise InputError(f"Could not load {name} ({cause(error)}). {remedy}.") from error
