"""The tensors in a model's arguments, as people pass them: also in graph objects, caches and packed sequences.

``structure`` looks into containers only. Here any plain object is opened, which is right for inputs and for nothing
else: a layer's other arguments and outputs may be configurations, or caches that go on changing.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from effpath.core.structure import map_once, named_tensors, tensors


def _parts(item: Any) -> list[Any] | None:
    """What a container or plain object holds, or ``None`` for anything else."""
    if isinstance(item, tuple | list):
        return list(item)
    if isinstance(item, Mapping):
        return list(item.values())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if isinstance(item, Tensor | nn.Module | ModuleType | enum.Enum | type) or not hasattr(item, "__dict__"):
        return None
    parts = list(vars(item).values())
    routine = hasattr(item, "__qualname__")  # a graph object is callable too, but has no name
    return None if routine else parts


def leaves(item: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Everything in ``item`` that holds nothing further, in order."""
    seen = set() if seen is None else seen
    if id(item) not in seen:
        seen.add(id(item))
        if (parts := _parts(item)) is None:
            yield item
        for part in parts or ():
            yield from leaves(part, seen)


def is_numbers(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind in "biuf"


def all_tensors(item: Any) -> list[Tensor]:
    return [each for each in leaves(item) if isinstance(each, Tensor)]


def input_tensors(item: Any) -> list[Tensor]:
    """The tensors that count as a model's input. Those in objects do only where there are no others.

    So a graph object's tensors are the input, its features first, and a key-value cache beside tokens is a constant.
    """
    return tensors(item) or sorted(all_tensors(item), key=lambda each: not each.is_floating_point())


def copied(item: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of ``item`` with each tensor replaced once. Its objects are copied too, so a model may change them."""
    found = list(leaves(item))
    replaced = {id(each): function(each) if isinstance(each, Tensor) else each for each in found}
    try:
        return copy.deepcopy(item, dict(replaced))
    except (TypeError, RuntimeError, copy.Error):
        if len({id(each) for each in tensors(item)}) < sum(isinstance(each, Tensor) for each in found):
            raise
        return map_once(lambda tensor: replaced[id(tensor)], item)


class Input(NamedTuple):
    """One input tensor, and what its container says of its samples."""

    tensor: Tensor
    known: dict[str, Any]
    """``samples``, and the ``owners`` of its rows, or its one owner. Empty for a tensor on its own."""


def described_inputs(args: Any, kwargs: Mapping[str, Any]) -> list[Input]:
    """The model's inputs in order. Each item of a list could be a sample, and packed sequences certainly are."""
    if not tensors((args, kwargs)):
        return [Input(each, {}) for each in input_tensors((args, kwargs))]
    found = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, PackedSequence):
            order = torch.arange(int(argument.batch_sizes[0]))
            running = order < argument.batch_sizes[:, None]
            order = order if argument.sorted_indices is None else argument.sorted_indices.cpu()
            owners = order.expand_as(running)[running]
            found.append(Input(argument.data, {"samples": len(order), "owners": owners, "packed": True}))
        elif type(argument) in (list, tuple):
            items = named_tensors(argument)
            found += [Input(each, {"samples": len(argument), "owners": [path[0]]}) for path, each in items]
        else:
            found += [Input(each, {}) for each in tensors(argument)]
    return found
