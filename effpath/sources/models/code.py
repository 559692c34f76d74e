"""Finds the function that ``file.py:name`` or ``package.module:name`` stands for."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from effpath.core.messages import InputError, cause, some


def find_function(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise InputError(f"{spec!r} names no function. Write FILE.py:NAME or PACKAGE.MODULE:NAME.")
    is_file = where.lower().endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"There is no file {where}. Check the path before the colon.")
    _search(Path.cwd())
    try:
        module = _import_file(Path(where).resolve()) if is_file else importlib.import_module(where)
    except Exception as error:
        raise InputError(
            f"Importing {where} failed ({cause(error)}). It has to import on its own."
        ) from error
    try:
        function = attrgetter(name)(module)
    except AttributeError:
        function = None
    if not callable(function):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise InputError(f"{where} has no function or class {name!r}. It defines {some(own, 10) or 'none'}.")
    return function


class NamedFunction:
    """A function that is pickled as its name, so that a spawned worker imports it as this process did."""

    def __init__(self, spec: str) -> None:
        self._spec, self._function = spec, find_function(spec)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFunction, (self._spec,)


@cache
def _import_file(file: Path) -> ModuleType:
    _search(file.parent)  # as for a script, the file may import its neighbours
    name = file.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError("it is not Python source")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
