"""Which sample, unit, position and feature each element of a layer's output belongs to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from effpath.trace.indexing import strides_of
from effpath.trace.layout import Coordinate, sample_shape
from effpath.trace.padding import Tokens

NO_AXIS = Coordinate(1, 1)
SAMPLE, UNIT, POSITION, FEATURE = range(4)


@dataclass(frozen=True, eq=False)
class Axes:
    """The axes of a layer's output. A channel has one feature, and a head has its width."""

    shape: tuple[int, ...]
    sample: Coordinate
    unit: Coordinate
    feature: Coordinate = NO_AXIS
    owners: Tensor | None = None
    """Where samples have unequal shares, as graphs do, ``sample`` counts rows, and this is each row's sample."""
    samples: int = 0
    """How many samples the rows belong to."""
    tokens: Callable[[], Tokens] | None = None
    """Finds the token at each [row, position]."""

    @cached_property
    def _split(self) -> tuple[list[int], list[int]]:
        """The sizes and roles of the axes, once those that hold several coordinates are taken apart."""
        roles = {SAMPLE: self.sample, UNIT: self.unit, FEATURE: self.feature}
        spans = {
            role: (each.stride, each.stride * each.size) for role, each in roles.items() if each.size > 1
        }
        cuts = sorted({math.prod(self.shape), 1, *strides_of(self.shape), *itertools.chain(*spans.values())})
        pieces = list(itertools.pairwise(cuts))[::-1]
        return [high // low for low, high in pieces], [
            next((role for role, (start, end) in spans.items() if start <= low < end), POSITION)
            for low, _ in pieces
        ]

    def _sizes(self, *roles: int) -> list[int]:
        return [size for size, role in zip(*self._split) if role in roles]

    @property
    def consistent(self) -> bool:
        """Whether the coordinates keep clear of each other."""
        found = [math.prod(self._sizes(role)) for role in (SAMPLE, UNIT, FEATURE)]
        whole = math.prod(self._split[0]) == math.prod(self.shape)
        return whole and found == [self.sample.size, self.unit.size, self.feature.size]

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self._sizes(POSITION))

    def total(self, tensor: Tensor, *kept: int) -> Tensor:
        """The sum over all but the ``kept`` roles, which become one axis each, in that order.

        Where positions are kept, rows of unequal samples stay rows.
        """
        sizes, roles = self._split
        split = tensor.reshape(sizes)
        if summed := [axis for axis, role in enumerate(roles) if role not in kept]:
            split = split.sum(summed)
        left = [role for role in roles if role in kept]
        order = sorted(range(len(left)), key=lambda axis: kept.index(left[axis]))
        total = split.permute(order).reshape([math.prod(self._sizes(role)) for role in kept])
        return self.by_sample(total) if kept[0] == SAMPLE and POSITION not in kept else total

    def by_sample(self, rows: Tensor) -> Tensor:
        if self.owners is None:
            return rows
        return rows.new_zeros(self.samples, *rows.shape[1:]).index_add_(0, self.owners.to(rows.device), rows)

    def spread(self, table: Tensor, *given: int) -> Tensor:
        """The reverse: a table with an axis for each ``given`` role, made to broadcast against ``split``."""
        sizes, roles = self._split
        axes = [axis for each in given for axis, role in enumerate(roles) if role == each]
        order = sorted(range(len(axes)), key=axes.__getitem__)
        arranged = table.reshape([sizes[axis] for axis in axes]).permute(order)
        return arranged.reshape([size if role in given else 1 for size, role in zip(sizes, roles)])

    def places(self) -> Tensor:
        """[row, position]: the flat index of each one's first element."""
        sizes, roles = self._split
        index = {SAMPLE: torch.zeros(1, dtype=torch.int64), POSITION: torch.zeros(1, dtype=torch.int64)}
        for size, stride, role in zip(sizes, strides_of(tuple(sizes)), roles):
            if role in index:
                index[role] = (index[role][:, None] + torch.arange(size) * stride).flatten()
        return index[SAMPLE][:, None] + index[POSITION]

    def split(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self._split[0])

    def rows(self, tensor: Tensor) -> Tensor:
        """Each sample's elements in a row, if all have as many."""
        return tensor.reshape(-1, self.sample.size, self.sample.stride).transpose(0, 1).flatten(1)

    def where(self, chosen: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """``old`` with ``new``, which broadcasts against ``split``, in the units ``chosen`` [sample, unit]."""
        mask = self.spread(
            (chosen if self.owners is None else chosen[self.owners]).to(old.device), SAMPLE, UNIT
        )
        return torch.where(mask, new.to(old), self.split(old)).reshape(old.shape)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample's share, without axes of length 1."""
        return tuple(size for size in sample_shape(self.shape, self.sample) if size != 1)

    def neurons(self, sample: int) -> Tensor:
        """The flat indices of one sample's elements, in the order in which a path numbers them."""
        stride, rows = self.sample
        own = torch.tensor([sample]) if self.owners is None else (self.owners == sample).nonzero()[:, 0]
        starts = torch.arange(0, math.prod(self.shape), stride * rows)[:, None] + own * stride
        return (starts[:, :, None] + torch.arange(stride)).flatten()

    def unit_of(self, flat: Tensor) -> Tensor:
        return flat // self.unit.stride % self.unit.size
