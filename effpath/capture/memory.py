"""Which value each tensor holds now, and keeping old values safe from in-place ops.

Bookkeeping is by storage, since a write through one view changes every other view of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.trace import Value


class Place(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def within(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.shape, self.strides, self.offset)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def place_of(tensor: Tensor) -> Place:
    if not is_strided(tensor):
        return Place((), (), 0, tensor.dtype)
    return Place(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


@dataclass(eq=False)
class Block:
    """One storage."""

    owner: weakref.ref[Any]
    writes: list[tuple[Place, Value | None]] = field(default_factory=list)
    """What was put there, oldest first. ``None`` is a constant. Empty if no neuron ever was."""
    views: dict[int, tuple[weakref.ref[Tensor], Value | None]] = field(default_factory=dict)
    """The tensors whose value is known as of the last write, by ``id``."""
    held: dict[Place, weakref.ref[Tensor]] = field(default_factory=dict)
    counted: bool = False

    def bind(self, tensor: Tensor, value: Value | None) -> None:
        self.views[id(tensor)] = weakref.ref(tensor), value

    def copy_held(self) -> None:
        for reference in self.held.values():
            if (alias := reference()) is not None:
                with torch.inference_mode(alias.is_inference()):
                    alias.data = alias.clone()
                self.counted = False
        self.held.clear()

    def write(self, tensor: Tensor, value: Value | None) -> None:
        """Note that ``tensor``'s elements now hold ``value``."""
        place = place_of(tensor)
        self.writes = [each for each in self.writes if each[0] != place]
        if value or self.writes:
            self.writes.append((place, value))
        self.views.clear()
        self.bind(tensor, value)


class Memory:
    """The storages that a forward pass has touched."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self.bytes_held = 0
        """The size of the storages of neurons that are held."""
        self.on_hold: Callable[[Tensor, Block, Place], None] | None = None
        self.on_write: Callable[[Block], None] | None = None

    def find(self, tensor: Tensor) -> Block | None:
        owner = _owner(tensor)
        block = self._blocks.get(id(owner))
        return block if block and block.owner() is owner else None

    def block(self, tensor: Tensor) -> Block:
        block = self.find(tensor)
        if block is None:
            owner = _owner(tensor)
            block = self._blocks[id(owner)] = Block(weakref.ref(owner))
        return block

    def hold(self, tensor: Tensor) -> Tensor:
        """A detached tensor that keeps today's contents. It is copied only if they are about to change."""
        block, place = self.block(tensor), place_of(tensor)
        alias = block.held[place]() if place in block.held else None
        if alias is None:
            if tensor.is_inference() == torch.is_inference_mode_enabled():
                alias = tensor.data
            else:
                with torch.inference_mode(tensor.is_inference()):
                    alias = tensor.data
            block.held[place] = weakref.ref(alias)
            if self.on_hold:
                self.on_hold(alias, block, place)
            if block.writes and not block.counted and is_strided(tensor):
                block.counted = True
                self.bytes_held += tensor.untyped_storage().nbytes()
        return alias

    def protect(self, tensor: Tensor) -> None:
        """Move whatever is held in ``tensor``'s storage to a copy."""
        if block := self.find(tensor):
            if self.on_write:
                self.on_write(block)
            block.copy_held()

    def protect_all(self) -> None:
        """Copy all that is held, for a trace that must outlast the watch on in-place ops."""
        for block in self._blocks.values():
            block.copy_held()


def _owner(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if is_strided(tensor) else tensor
