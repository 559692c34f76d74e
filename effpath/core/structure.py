"""Nested arguments and outputs: tuples, lists, mappings and dataclasses with tensors in them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEAVES = frozenset({int, float, bool, str, type(None)})


class Fields(dict[str, Any]):
    """A named tuple, dataclass or Hugging Face output, read from a file that does not hold its class.

    A field is found by name, as an attribute, or by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}, only {', '.join(map(repr, self))}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def _is_dataclass(item: Any) -> bool:
    return hasattr(type(item), "__dataclass_fields__")


def named_tensors(item: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Each tensor in ``item``, with the keys that lead to it."""
    if isinstance(item, Tensor):
        yield path, item
        return
    if isinstance(item, tuple | list):
        children: Any = enumerate(item)
    elif isinstance(item, Mapping):
        children = item.items()
    elif _is_dataclass(item):
        children = ((f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item))
    else:
        return
    for key, child in children:
        if type(child) not in _LEAVES:
            yield from named_tensors(child, (*path, key))


def tensors(item: Any) -> list[Tensor]:
    """The tensors in ``item``, in order."""
    if isinstance(item, Tensor):
        return [item]
    if type(item) not in (tuple, list, dict):
        return [tensor for _, tensor in named_tensors(item)]
    found: list[Tensor] = []  # the usual arguments of an op, by a faster way
    for child in item.values() if type(item) is dict else item:
        if type(child) not in _LEAVES:
            found += (child,) if isinstance(child, Tensor) else tensors(child)
    return found


def map_tensors(function: Callable[[Tensor], Any], item: Any) -> Any:
    """A copy of ``item``, of the same types, with each tensor replaced. Parts without tensors are shared."""
    if isinstance(item, Tensor):
        return function(item)
    if next(named_tensors(item), None) is None:
        return item
    if isinstance(item, tuple | list):
        parts = [map_tensors(function, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, Mapping):
        fields = {key: map_tensors(function, part) for key, part in item.items()}
        if not isinstance(item, MutableMapping):
            return fields
        result = copy.copy(item)
        for key, part in fields.items():
            result[key] = part
        return result
    result = copy.copy(item)
    for field in dataclasses.fields(item):
        object.__setattr__(result, field.name, map_tensors(function, getattr(item, field.name, None)))
    return result


def map_once(function: Callable[[Tensor], Any], item: Any) -> Any:
    """``map_tensors`` in which a tensor that occurs twice stays one tensor."""
    results = {id(tensor): tensor for tensor in tensors(item)}
    results = {key: function(tensor) for key, tensor in results.items()}
    return map_tensors(lambda tensor: results[id(tensor)], item)


def to_json(item: Any, number: Callable[[Tensor], Any]) -> Any:
    """The plain form of ``item``, each tensor as its ``number``. Other objects leave their type's name."""
    if isinstance(item, Tensor):
        return {"tensor": number(item)}
    if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufU":
        return item.tolist()
    if isinstance(item, bool | int | float | str | None):
        return item
    if isinstance(item, Mapping):
        kind, pairs = "dict" if type(item) is dict else "fields", list(item.items())
    elif _is_dataclass(item):
        kind, pairs = "fields", [(f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)]
    elif isinstance(item, tuple) and hasattr(item, "_fields"):
        kind, pairs = "fields", list(zip(item._fields, item))
    elif isinstance(item, tuple | list):
        parts = [to_json(part, number) for part in item]
        return parts if isinstance(item, list) else {"tuple": parts}
    else:
        return str(item) if isinstance(item, torch.dtype | slice) else f"<{type(item).__name__}>"
    return {kind: [[k if isinstance(k, int) else str(k), to_json(part, number)] for k, part in pairs]}


def from_json(plain: Any, tensor: Callable[[int], Any]) -> Any:
    """The inverse of ``to_json``."""
    if isinstance(plain, list):
        return [from_json(part, tensor) for part in plain]
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    if kind == "tensor":
        return tensor(content)
    if kind == "tuple":
        return tuple(from_json(content, tensor))
    return {"dict": dict, "fields": Fields}[kind]((key, from_json(part, tensor)) for key, part in content)
