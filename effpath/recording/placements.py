"""Noting, as a batch is stored, where each sample lies in each recorded tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from effpath.core import structure
from effpath.trace import Value
from effpath.trace.layout import axis_coordinate, axis_holding
from effpath.trace.samples import SampleLayout


@dataclass
class Placement:
    """Where a tensor's samples lie. By default each has an equal run of the rows along ``axis``, in turn."""

    axis: int | None
    row_samples: np.ndarray | None = None
    """Otherwise, the sample of each row."""
    known: bool = True
    """False for a guess from the shape."""
    item_of: int | None = None
    """The sample whose item it is in, within a list that has one item for each sample."""
    packed: bool = False
    """Whether it is the data of a packed sequence that has one sequence for each sample."""
    mixed: bool = False
    """Whether it has rows that come from the input, and could not be told apart by sample."""

    def to_json(self) -> dict[str, Any]:
        rare = {"item_of": self.item_of, "packed": self.packed or None, "mixed": self.mixed or None}
        usual = {"batch_axis": self.axis, "interleaved": self.row_samples is not None}
        return usual | {name: each for name, each in rare.items() if each is not None}


class Placements:
    """Turns what the trace says of a batch's samples into placements."""

    def __init__(self, layout: SampleLayout) -> None:
        self._layout, self.samples, self.axis = layout, layout.count, layout.axis

    def place(self, plain: Any, tensors: list[Tensor], values: list[Value | None]) -> list[Placement]:
        """The placement of each tensor of a call's input or output, whose structure is ``plain``."""
        placed = [self._place(tuple(tensor.shape), value) for tensor, value in zip(tensors, values)]
        if plain == {"tensor": 0}:
            return placed
        for container in _containers(structure.from_json(plain, _Slot)):
            if isinstance(container, dict):
                if tuple(container) == PackedSequence._fields:
                    placed[container["data"]].packed = (
                        int(tensors[container["batch_sizes"]][0]) == self.samples
                    )
            elif len(container) == self.samples:
                items = [_slots(each) for each in container]
                traced = any(values[slot] for item in items for slot in item)
                if traced and self._one_item_each(items, placed, tensors, isinstance(container, list)):
                    for sample, item in enumerate(items):
                        for slot in item:
                            placed[slot] = Placement(placed[slot].axis, item_of=sample)
        return placed

    def _place(self, shape: tuple[int, ...], value: Value | None) -> Placement:
        samples, coordinate = self.samples, self._layout.strided.get(value) if value else None
        if (coordinate and shape and samples == 1) or (0 in shape and samples in shape[:2]):
            return Placement(next((a for a in (self.axis, 0, 1) if shape[a : a + 1] == (samples,)), 0))
        if coordinate and (axis := axis_holding(shape, coordinate)) is not None:
            stride, size = axis_coordinate(shape, axis)
            if coordinate.stride * samples == stride * size:
                return Placement(axis)
            return Placement(axis, np.arange(size) * stride // coordinate.stride % samples)
        if value and not coordinate and (rows := self._layout.rows(value)) is not None:
            return Placement(*rows)
        if shape[:1] == (0,) and samples:
            return Placement(0, np.empty(0, np.int64), known=False)
        if shape[:1] == (samples,):
            return Placement(0, known=False)
        return Placement(None, known=False, mixed=bool(value and shape) and samples > 1)

    def _one_item_each(
        self, items: list[list[int]], placed: list[Placement], tensors: list[Tensor], is_list: bool
    ) -> bool:
        """Whether a sequence as long as the batch is its samples, as with a detector's images and results."""
        slots = [(sample, slot) for sample, item in enumerate(items) for slot in item]
        if not all(items):
            return False
        if self.samples == 1:  # every tensor is that sample's, so only the lack of a batch axis tells
            return is_list and any(
                tensors[slot].ndim and 1 not in tensors[slot].shape[:2] for _, slot in slots
            )
        owners = [(sample, placed[slot].row_samples) for sample, slot in slots if placed[slot].known]
        if owners:
            return all(rows is not None and (rows == sample).all() for sample, rows in owners)
        return is_list and any(tensors[slot].shape[:1] != (self.samples,) for _, slot in slots)


class _Slot(int):
    """A tensor's number, in its place in a structure."""


def _containers(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple | dict):
        yield item
        for child in item.values() if isinstance(item, dict) else item:
            yield from _containers(child)


def _slots(item: Any) -> list[int]:
    children = (each.values() if isinstance(each, dict) else each for each in _containers([item]))
    return [child for each in children for child in each if isinstance(child, _Slot)]
