"""What a circuit knows of the model: its layers of units, and the nodes that they make in the graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from effpath.core.errors import MismatchError, unknown_layer
from effpath.kernels.jit import Array

NODE_KINDS = ("channel", "head", "mlp", "embedding")
SCORE = "score"
"""The name of the graph's last node."""


class UnitLayer(NamedTuple):
    """A weighted layer, whose units are channels, or an attention step, whose units are heads."""

    name: str
    kind: str
    """``"channel"`` or ``"head"``. An ``"embedding"`` is a node of the graph, and no unit."""
    size: int
    node: str | None = None
    """The kind of node that it makes. An ``"mlp"`` or ``"embedding"`` is one node, whatever its size."""
    block: str = ""
    """The name of that one node."""
    weight: str | None = None
    """The parameter that makes a channel, or that reads a head, by its name in the state dict."""
    axis: int | None = None
    """The axis of ``weight`` along which the units lie, in equal slices."""
    bias: str | None = None

    @property
    def nodes(self) -> int:
        return 0 if self.node is None else self.size if self.node in ("channel", "head") else 1


@dataclass(frozen=True)
class Units:
    """The layers in forward order. Their effects lie side by side in one row, and so do their nodes."""

    all: tuple[UnitLayer, ...]

    def __iter__(self) -> Iterator[UnitLayer]:
        """The layers that hold units."""
        return (layer for layer in self.all if layer.kind != "embedding")

    def __len__(self) -> int:
        return len(self.columns)

    def __repr__(self) -> str:
        sizes = {kind: int((self.kinds == kind).sum()) for kind in ("channel", "head")}
        counts = " and ".join(f"{size:,} {kind}s" for kind, size in sizes.items() if size)
        return f"<Units: {counts} in {len(list(self))} layers>"

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {layer.name: number for number, layer in enumerate(self.all)}

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *(layer.size for layer in self.all)])

    @cached_property
    def columns(self) -> Array:
        """The places of the units in a row of effects."""
        return np.flatnonzero(self._repeated([layer.kind != "embedding" for layer in self.all]))

    @property
    def layers(self) -> Array:
        """The name of each unit's layer."""
        return self._repeated(np.array([layer.name for layer in self.all], object))[self.columns]

    @property
    def kinds(self) -> Array:
        """``"channel"`` or ``"head"`` for each unit."""
        return self._repeated(np.array([layer.kind for layer in self.all], object))[self.columns]

    @property
    def indices(self) -> Array:
        """Each unit's place within its layer."""
        return self.columns - self._repeated(self.starts[:-1])[self.columns]

    def _repeated(self, by_layer: Iterable[object]) -> Array:
        return np.repeat(np.asarray(by_layer), np.diff(self.starts))

    def named(self, name: str) -> UnitLayer:
        if name not in self.numbers:
            raise unknown_layer(name, self.numbers)
        return self.all[self.numbers[name]]

    def span(self, name: str) -> slice:
        """A layer's place in a row of effects."""
        start = int(self.starts[self.numbers[self.named(name).name]])
        return slice(start, start + self.named(name).size)

    @cached_property
    def node_starts(self) -> Array:
        """The number of each layer's first node. The last entry is the score's number."""
        return np.cumsum([0, *(layer.nodes for layer in self.all)])

    @cached_property
    def node_layers(self) -> Array:
        """The number of each node's layer."""
        return np.repeat(np.arange(len(self.all)), np.diff(self.node_starts))

    @cached_property
    def node_kinds(self) -> Array:
        return np.array([layer.node for layer in self.all], object)[self.node_layers]

    def node(self, number: int) -> tuple[UnitLayer, int | None]:
        """A node's layer and, unless it is the whole of that, its unit."""
        place = self.node_layers[number]
        layer = self.all[place]
        return layer, int(number - self.node_starts[place]) if layer.node in ("channel", "head") else None

    def node_name(self, number: int) -> str:
        if number == self.node_starts[-1]:
            return SCORE
        layer, unit = self.node(number)
        return layer.block if unit is None else f"{layer.name}:{unit}"

    def node_effects(self, row: Array) -> Array:
        parts = (
            (row[low:high], layer.nodes) for layer, low, high in zip(self.all, self.starts, self.starts[1:])
        )
        return np.concatenate([row[:0], *(part.reshape(nodes, -1).sum(1) for part, nodes in parts if nodes)])

    def joined(self, other: Units) -> Units:
        """The layers of both. Batches of one model differ where an expert is idle, or a loop is shorter."""
        if self is other or self == other:
            return self
        layers, place = list(self.all), 0
        for layer in other.all:
            if layer.name not in self.numbers:
                layers.insert(place, layer)
                place += 1
                continue
            mine = self.named(layer.name)
            if (mine.kind, mine.size) != (layer.kind, layer.size):
                raise MismatchError(
                    f"The circuits differ in layer {layer.name!r}: {mine.size} {mine.kind}s against "
                    f"{layer.size} {layer.kind}s."
                )
            place = max(place, layers.index(mine) + 1)
        return self if len(layers) == len(self.all) else Units(tuple(layers))

    def places_in(self, wider: Units) -> tuple[Array, Array]:
        """Where these effects, and these nodes with the score, lie among those of ``wider``. -1 is nowhere."""
        effects, nodes = [], []
        for layer in self.all:
            number = wider.numbers[layer.name]
            effects.append(wider.starts[number] + np.arange(layer.size))
            same = wider.all[number].nodes == layer.nodes
            nodes.append(np.where(same, wider.node_starts[number] + np.arange(layer.nodes), -1))
        return np.concatenate(effects), np.concatenate([*nodes, wider.node_starts[-1:]])
