"""What a traced pass notes so that a ``Tape`` can be made of it: its calls, and where each held tensor came from."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from effpath.capture.memory import Block, Memory, Place, is_strided, place_of
from effpath.core.structure import tensors

Slots = dict[int, tuple[int, int]]
"""For each tensor's ``id``: the number of the call that gave it, and which of that call's outputs it is."""
OUTSIDE = -1
"""In place of a call's number, for a tensor that was there before the pass, such as a weight."""
_PLAIN = frozenset(
    {int, float, bool, complex, str, type(None), type(...), torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_UNKNOWN = object()


def signature(items: Any, slots: Slots, found: list[Any]) -> list[Any]:
    """Arguments in a form that is equal for equal calls. Tensors go by their slots.

    They are added to ``found``, and so is any object that cannot be compared.
    """
    parts = []
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            parts.append(item)
        elif isinstance(item, Tensor):
            found.append(item)
            parts.append(slots.get(id(item)) or _UNKNOWN)
        elif kind is slice:
            parts.append({slice: signature((item.start, item.stop, item.step), slots, found)})
        elif isinstance(item, tuple | list):
            parts.append([kind is list, *signature(item, slots, found)])
        elif isinstance(item, np.generic):
            parts.append(item.item())
        else:
            found.append(item)
            parts.append(_UNKNOWN)
    return parts


def forms(outputs: Sequence[Tensor], number: int, slots: Slots) -> list[Any]:
    """The shapes, strides and types of a call's outputs, which get their slots."""
    found = []
    for position, tensor in enumerate(outputs):
        slots[id(tensor)] = number, position
        found.append((tensor.shape, tensor.stride(), tensor.dtype))
    return found


class TensorRole(IntEnum):
    ARGUMENT = 0
    OUTPUT = 1
    INNER = 2
    """An output of one of the ATen ops inside the call, such as the indices of a max pool."""


class TensorAtCall(NamedTuple):
    """A tensor at a call."""

    call: int
    side: TensorRole
    position: int
    place: Place


@dataclass
class HeldStorage:
    """The storage that a held tensor shares, and the call before which it had to be copied, if any."""

    block: Block
    place: Place
    copied_before: int | None = None


class Recipe(NamedTuple):
    """How a lowering made a tensor: as item ``position`` of what ``function`` gives for ``args``."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    position: int


@dataclass
class LoggedCall:
    function: Any
    signature: list[Any]
    forms: list[Any] = field(default_factory=list)
    ops: list[Any] = field(default_factory=list)
    """The ATen ops inside it."""


class CallLog:
    """Follows a tracer. Call number 0 stands for the model's inputs, which are its outputs."""

    def __init__(self, memory: Memory, inputs: list[Tensor]) -> None:
        self._memory = memory
        self.repeatable = True
        """Whether equal calls are known to give an equal trace."""
        self.calls: list[LoggedCall] = []
        self.modules: list[Any] = []
        """Where each module call began and ended among the calls, and what it returned."""
        self.slots: Slots = {}
        self.outside: list[weakref.ref[Tensor]] = []
        self.sightings: dict[Block, list[TensorAtCall]] = defaultdict(list)
        self.origins: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """For a tensor that the trace may keep: a ``HeldStorage``, a ``Recipe``, or ``None`` if it never changes."""
        self.read: list[tuple[Tensor, Tensor]] = []
        """Tensors whose content shaped the trace, each with a copy."""
        self.scores: tuple[int, int] | None = None
        self._outside_blocks: set[Block] = set()
        self._numbers: list[Tensor] = []
        self.begin(None, (), {}, bool)
        self.end(inputs)
        memory.on_hold, memory.on_write = self._hold, self._write

    def begin(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Callable[[Tensor], Any]
    ) -> None:
        """A call is about to run. ``value`` is the tracer's, which tells neurons from constants."""
        self._open, self._inner, self._written = True, 0, set[Block]()
        given: list[Tensor] = []
        arguments = (*args, *kwargs, *kwargs.values())
        parts = signature(arguments, self.slots, given)
        self.repeatable &= all(map(_is_plain, given))
        if not self.repeatable:
            return
        if unknown := {id(each): each for each in given if id(each) not in self.slots}:
            for key, tensor in unknown.items():
                self.slots[key] = OUTSIDE, len(self.outside)
                self.outside.append(weakref.ref(tensor))
                self._outside_blocks.add(self._memory.block(tensor))
            parts = signature(arguments, self.slots, [])
        self.calls.append(LoggedCall(function, parts))
        self._see(given, TensorRole.ARGUMENT)
        # A tensor of one element may serve as an index or a factor, which a step keeps as a plain number.
        scalars_only = not any(each.ndim for each in given)
        self._numbers = [
            self._memory.hold(each)
            for each in given
            if each.numel() == 1
            and not (value(each) and (scalars_only or (each.ndim and each.is_floating_point())))
        ]

    def op(self, function: Any, result: Any) -> None:
        """An ATen op has run. Outside a call, it comes from code that only the op trace can see."""
        self.repeatable &= self._open
        self.calls[-1].ops.append(function)
        self._see(outputs := tensors(result), TensorRole.INNER, self._inner)
        self._inner += len(outputs)

    def end(self, result: Any) -> None:
        self._open = False
        self._see(outputs := tensors(result), TensorRole.OUTPUT)
        if not self.repeatable:
            return
        self.calls[-1].forms = forms(outputs, len(self.calls) - 1, self.slots)
        if outputs or result is None:  # and not a number or a truth value for the model's own code
            self.read += [(each, each.clone()) for each in self._numbers]
        self._numbers = []

    def module(self, module: nn.Module, *output: Any) -> None:
        self.modules.append(module_event(module, output, len(self.calls), self.slots))

    def computed(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        if not tensors(result):  # a plain number
            self.fixed((), args)
        kept = tuple(self._kept(each) if isinstance(each, Tensor) else each for each in args)
        for position, tensor in enumerate(tensors(result)):
            self.origins.setdefault(tensor, Recipe(function, kept, position))

    def fixed(self, made: Any, read: Any) -> None:
        for tensor in tensors(made):
            self.origins[tensor] = None
        self.read += [(self._kept(each), each.detach().clone()) for each in tensors(read)]

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor if tensor in self.origins else self._memory.hold(tensor)

    def _see(self, found: list[Tensor], side: TensorRole, first: int = 0) -> None:
        for position, tensor in enumerate(found, first):
            self.repeatable &= _is_plain(tensor)
            if self.repeatable:
                sighting = TensorAtCall(len(self.calls) - 1, side, position, place_of(tensor))
                self.sightings[self._memory.block(tensor)].append(sighting)

    def _hold(self, alias: Tensor, block: Block, place: Place) -> None:
        self.origins[alias] = HeldStorage(block, place)

    def _write(self, block: Block) -> None:
        """A tape copies before a whole call, and does not run a model that changes its own state."""
        aliases = [alias for each in block.held.values() if (alias := each()) is not None]
        self.repeatable &= block not in self._outside_blocks and not (aliases and block in self._written)
        self._written.add(block)
        for alias in aliases:
            self.origins[alias].copied_before = len(self.calls) - 1


def module_event(module: nn.Module, output: tuple[Any, ...], calls: int, slots: Slots) -> tuple[Any, ...]:
    """The beginning of a module's call or, with ``output`` as a tuple of one, its end."""
    if not output:
        return id(module), calls
    given = [slots.get(id(each), (OUTSIDE,)) for each in tensors(output)]
    return id(module), calls, [slot[0] != OUTSIDE and slot for slot in given]


def _is_plain(item: Any) -> bool:
    return type(item) in (Tensor, nn.Parameter) and is_strided(item)
