"""Which calls a user means by ``layers=``, and what a call's ``input`` is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call
from effpath.capture.names import unwrap
from effpath.core.errors import unknown_layer
from effpath.core.structure import tensors

Selector = str | type[nn.Module] | nn.Module
Selectors = Selector | Iterable[Selector]
_TORCH = (torch, Tensor, nn.functional, torch.linalg, torch.special, torch.fft)


class Choice:
    """Names, patterns, module types and modules. A name means all calls of a layer, and ``#n`` only one."""

    def __init__(self, layers: Selectors | None, paths: dict[nn.Module, str]) -> None:
        self._paths = paths
        self.everything = layers is None
        self._selectors = [] if layers is None else _listed(layers)
        self._unmet = list(self._selectors)
        self._met: dict[str, None] = {}
        for selector in self._unmet:
            self._check(selector)

    def _check(self, selector: Any) -> None:
        paths = self._paths
        if isinstance(selector, str):
            stem = selector.partition("#")[0]
            owner, _, op = stem.rpartition(".")
            op = op.removesuffix("_op")
            is_op = "*" in op or any(hasattr(each, name) for each in _TORCH for name in (op, f"__{op}__"))
            names = list(paths.values())
            if not any(
                name == stem or fnmatchcase(name, stem) or (is_op and fnmatchcase(name, owner))
                for name in names
            ):
                raise unknown_layer(selector, filter(None, names))
        elif not isinstance(selector, type | nn.Module):
            raise TypeError(f"A layer is a name, a pattern, a module type or a module, not {selector!r}.")
        elif not any(_is(module, selector) for module in paths):
            raise ValueError(f"The model has no layer that is {getattr(selector, '__name__', selector)}.")

    def described(self) -> list[str] | None:
        """The choice in words, for a file."""
        named = (
            self._paths[unwrap(each)] if isinstance(each, nn.Module) else each for each in self._selectors
        )
        return None if self.everything else [getattr(each, "__name__", each) for each in named]

    def __contains__(self, call: Call) -> bool:
        if call.is_detail:
            return False
        if self.everything:
            return bool(call.name) or next(call.module.parameters(recurse=False), None) is not None  # type: ignore[union-attr]
        self._met[call.name] = None
        matching = [each for each in self._selectors if _matches(call, each)]
        self._unmet = [each for each in self._unmet if not any(each is other for other in matching)]
        return bool(matching)

    def counts_calls_of(self, call: Call) -> bool:
        """Whether it names one of this layer's calls by its number."""
        stems = (each.partition("#")[0] for each in self._selectors if isinstance(each, str) and "#" in each)
        return any(fnmatchcase(call.name.partition("#")[0], stem) for stem in stems)

    def warn_of_unmet(self, stacklevel: int) -> None:
        """Some names, such as those of functional ops, can only be checked once the model has run."""
        for selector in self._unmet if self._met else ():
            hint = unknown_layer(selector, self._met) if isinstance(selector, str) else ""
            warnings.warn(f"No call matched {selector!r}. {hint}", stacklevel=stacklevel)


def _listed(layers: Any) -> list[Any]:
    """A ``ModuleList`` or ``ModuleDict`` is never called, so it stands for its members."""
    several = isinstance(layers, Iterable) and not isinstance(layers, str | type | nn.Module | Tensor)
    if isinstance(layers, nn.ModuleList | nn.ModuleDict) and type(layers).forward is nn.Module.forward:
        several, layers = True, layers.children()
    return [each for layer in layers for each in _listed(layer)] if several else [layers]


def _is(module: nn.Module | None, selector: Any) -> bool:
    return isinstance(module, selector) if isinstance(selector, type) else module is unwrap(selector)


def _matches(call: Call, selector: Any) -> bool:
    if not isinstance(selector, str):
        return _is(call.module, selector)
    stem, _, number = call.name.partition("#")
    name = f"{stem}#{number or 1}" if "#" in selector else stem
    return name == selector or (bool(stem) and fnmatchcase(name, selector))


def input_of(call: Call, counts: Callable[[Tensor], Any] = lambda _: True) -> tuple[Any, list[int | str]]:
    """A call's ``input``, and the positions and keywords of the arguments in it.

    That is the argument itself where only one holds tensors that ``counts``. Otherwise it is a tuple or,
    with keywords, a dictionary by position and keyword.
    """
    given: dict[int | str, Any] = {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]
    keys = [key for key, item in given.items() if any(map(counts, tensors(item)))]
    if len(keys) == 1:
        return given[keys[0]], keys
    keys = list(given) if call.module is not None else keys
    return (
        {key: given[key] for key in keys}
        if any(isinstance(k, str) for k in keys)
        else tuple(given[k] for k in keys)
    ), keys
