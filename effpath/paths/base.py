"""What sample paths and class paths have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Literal

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.layers import Layers, Level, Unit, compared

if TYPE_CHECKING:
    import networkx as nx
    from scipy import sparse


@dataclass(frozen=True, eq=False)
class Synapses:
    """One layer's synapses as parallel arrays, ordered by target, operand and source."""

    source: Array
    """Flat indices into the input that ``operand`` names."""
    target: Array
    """Flat indices into the layer's output."""
    operand: Array
    contribution: Array | None = None
    """Each synapse's term, with its sign. Only a sample path has it."""
    count: Array | None = None
    """How many samples have each synapse. Only a class path has it."""

    def __len__(self) -> int:
        return len(self.source)

    def __repr__(self) -> str:
        return f"<Synapses: {len(self):,} into {len(np.unique(self.target)):,} neurons>"


class Path(ABC):
    """A set of units in each layer of a model. Indices are flat, row-major, and within one sample."""

    layer_table: Layers
    connected = True
    """Whether each unit leads to a logit. Those of an intersection or a difference need not."""

    @abstractmethod
    def _keys(self, unit: str, layer: int) -> Array:
        """The rising keys of one layer's units."""

    @abstractmethod
    def _edges(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]:
        """The keys of the graph edges into one layer, and their attributes. The first is their strength."""

    @abstractmethod
    def _nodes(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]:
        """The indices of one layer's graph nodes, and their attributes."""

    @property
    def layers(self) -> list[str]:
        """The layers' names, in forward order."""
        return list(self.layer_table.numbers)

    @property
    def weighted_layers(self) -> list[str]:
        """The linear layers and convolutions, which overall measures run over."""
        return list(self.layer_table.weighted)

    def shape(self, layer: str) -> tuple[int, ...]:
        """The shape of one sample's output of a layer, which ``neurons`` indexes."""
        return self.layer_table[self.layer_table.index(layer, alias=True)].output.shape

    def neurons(self, layer: str) -> Array:
        """The sorted indices of a layer's critical outputs."""
        return self._keys("neuron", self.layer_table.index(layer, alias=True)).astype(np.int64)

    def channels(self, layer: str) -> Array:
        """The sorted channels of a layer's output that hold a critical neuron."""
        return self._keys("channel", self.layer_table.index(layer, alias=True)).astype(np.int64)

    def weights(self, layer: str) -> Array:
        """The sorted indices, into a weighted layer's weight tensor, of the weights that serve its synapses."""
        if not self.layer_table.named(layer).weighted:
            raise ValueError(f"Layer {layer!r} is not a linear layer or a convolution, so it has no weights.")
        return self._keys("weight", self.layer_table.index(layer)).astype(np.int64)

    def synapses(self, layer: str) -> Synapses:
        """A layer's critical synapses."""
        info = self.layer_table.named(layer)
        keys, values = self._edges("neuron", self.layer_table.index(layer))
        target, source = np.divmod(keys, max(info.source_size, 1))
        operand, source = info.by_operand(source)
        return Synapses(source, target, operand, **{name: each.copy() for name, each in values.items()})

    def to_sparse(self, layer: str, *, operand: int = 0) -> sparse.csr_array:
        """A layer's synapses as an array [target, source] of contributions or, for a class path, counts."""
        from scipy import sparse

        info, found = self.layer_table.named(layer), self.synapses(layer)
        if not 0 <= operand < len(info.sources):
            raise ValueError(f"Layer {layer!r} has {len(info.sources)} inputs, so no operand {operand}.")
        mine, values = (
            found.operand == operand,
            found.count if found.contribution is None else found.contribution,
        )
        assert values is not None
        shape = info.output.size, info.sources[operand].size
        return sparse.csr_array((values[mine], (found.target[mine], found.source[mine])), shape=shape)

    def size(self, *, unit: Unit | None = None, layer: str | None = None) -> int:
        """How many units are on the path: in one layer, or in all weighted layers."""
        unit = self.layer_table.unit_or_default(unit)
        names = self.layer_table.weighted if layer is None else (layer,)
        return sum(len(self._keys(unit, self.layer_table.index(name))) for name in names)

    def density(self, *, unit: Unit | None = None, layer: str | None = None) -> float:
        """Units on the path over all units: in one layer, or in all weighted layers."""
        unit = self.layer_table.unit_or_default(unit)
        names = self.layer_table.weighted if layer is None else (layer,)
        total = sum(self.layer_table.named(name).total(unit) for name in names)
        return self.size(unit=unit, layer=layer) / total if total else math.nan

    def jaccard(self, other: Path, *, unit: Unit | None = None, layer: str | None = None) -> float:
        """Units of both paths over units of either: in one layer, or in all weighted layers. NaN for none."""
        unit = self.layer_table.unit_or_default(unit)
        both = either = 0
        for name in compared(self.layer_table, other.layer_table, unit, layer):
            mine, theirs = (path._keys(unit, path.layer_table.index(name)) for path in (self, other))
            shared = len(np.intersect1d(mine, theirs, assume_unique=True))
            both, either = both + shared, either + len(mine) + len(theirs) - shared
        return both / either if either else math.nan

    def to_networkx(
        self,
        *,
        level: Literal["neuron", "channel", "layer"] = "channel",
        threshold: float = 0,
        max_edges: int = 1_000_000,
    ) -> nx.DiGraph:
        """The path as a DAG from the input to the logit, in which every node reaches the logit.

        Args:
            level: What a node is.
            threshold: Leave out edges whose absolute contribution, or count, is below this.
            max_edges: Refuse a larger graph. An edge takes about a kilobyte.
        """
        from effpath.paths.graphs import build

        return build(self, level, threshold, max_edges)

    def _shown_units(self) -> tuple[Unit, ...]:
        return ("synapse", "neuron") if self.layer_table.by_relevance else ("neuron", "synapse", "weight")

    def _repr_html_(self) -> str:
        """In a notebook: the size of the path in each weighted layer."""
        units = self._shown_units()
        sizes = {
            name: [self.size(unit=unit, layer=name) for unit in units] for name in self.layer_table.weighted
        }
        largest = max((row[-1] for row in sizes.values()), default=0) or 1
        rows = "".join(
            f'<tr><td style="text-align:left">{escape(name)}</td>{"".join(f"<td>{n:,}</td>" for n in row)}'
            f'<td><div style="background:#3b7dbf;height:9px;width:{120 * row[-1] / largest:.0f}px"></div></td></tr>'
            for name, row in sizes.items()
        )
        head = "".join(f"<th>{unit}s</th>" for unit in units)
        table = f'<table><tr><th style="text-align:left">layer</th>{head}<th></th></tr>{rows}</table>'
        return f'<b>{escape(repr(self))}</b><div style="max-height:24em;overflow:auto">{table}</div>'
