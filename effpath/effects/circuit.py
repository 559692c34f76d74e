"""The circuit of one sample, or the mean circuit of several."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from effpath.core.errors import MismatchError, NotRecordedError
from effpath.effects.circuit_data import PORTS, CircuitData, CircuitSettings, Edges
from effpath.effects.files import save_circuits
from effpath.effects.units import NODE_KINDS, SCORE, Units
from effpath.kernels.jit import Array
from effpath.paths.results import Result
from effpath.store.files import IfExists

if TYPE_CHECKING:
    import networkx as nx

ESTIMATE = "effects are first-order estimates"


class Columns(dict[str, Any]):
    """A table as a dictionary of columns. Like a data frame, it has ``attrs``: how its units were found."""

    def __init__(self, columns: Mapping[str, Any], attrs: Mapping[str, Any]) -> None:
        super().__init__(columns)
        self.attrs = dict(attrs)


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(CircuitData, Result):
    """What each channel and head does for one score: to first order, what is lost when its stand-in replaces it."""

    @property
    def layers(self) -> list[str]:
        """The names of the layers that hold units, in forward order."""
        return [layer.name for layer in self.units]

    @property
    def array(self) -> Array:
        """The effect of every unit. ``units.layers``, ``units.indices`` and ``units.kinds`` say which is which."""
        return self.row[self.units.columns]

    @property
    def explains(self) -> str:
        """The score in words, as in ``"bee rather than ant"``."""
        name, contrast = self.settings.class_name, self.settings.against
        target = "each sample's class" if self.target is None else name(self.target)
        if contrast is None:
            return target
        rivals = {"rest": "the rest", "runner-up": "the runner-up"}.get(str(contrast), "another class")
        return f"{target} rather than {rivals if self.against is None else name(self.against)}"

    def effects(self, layer: str, *, by_position: bool = False) -> Array:
        """A layer's effects: [unit] or, ``by_position``, [unit, token] or [unit, height, width]."""
        span = self.units.span(layer)
        if not by_position:
            return self.row[span].copy()
        if layer not in self.by_position:
            raise NotRecordedError(
                f"The effects of layer {layer!r} were not kept by position. Pass by_position= to circuits. "
                "A mean has them only if all its samples have the same shape."
            )
        return self.by_position[layer].copy()

    def heads(self) -> Array:
        """The heads' effects, [attention step in forward order, head]. NaN fills up steps with fewer heads."""
        steps = [self.effects(layer.name) for layer in self.units if layer.kind == "head"]
        if not steps:
            raise ValueError("This circuit has no heads: none of its layers is an attention step.")
        width = max(map(len, steps))
        return np.stack([np.pad(each, (0, width - len(each)), constant_values=np.nan) for each in steps])

    def top(self, count: int, *, kind: str | None = None) -> Circuit:
        """The nodes of largest absolute effect, and the edges among them. ``kind`` may be ``"head"``, say.

        ``effects``, ``heads``, ``array`` and ``similarity`` still cover all units.
        """
        if not isinstance(count, Integral) or count < 0:
            raise ValueError(f"top takes a number of nodes, 0 or more, not {count!r}.")
        numbers = self.node_numbers()
        if kind is not None:
            if kind not in (present := [each for each in NODE_KINDS if each in self.units.node_kinds]):
                raise ValueError(f"This circuit has no node of kind {kind!r}, only {', '.join(present)}.")
            numbers = numbers[self.units.node_kinds[numbers] == kind]
        return replace(self, chosen=numbers[:count], chosen_from=kind or self.chosen_from)

    def node_numbers(self) -> Array:
        if self.chosen is not None:
            return self.chosen
        return np.argsort(-np.abs(self.units.node_effects(self.row)), kind="stable")

    @property
    def nodes(self) -> list[str]:
        """The nodes' names, strongest first: ``"layer:index"`` for a channel or head, and else the block's."""
        return [self.units.node_name(number) for number in self.node_numbers().tolist()]

    def indices(self) -> dict[str, Array]:
        """The units that make up the nodes, by layer. Layers that ``top`` passed over are there, and empty."""
        numbers, found = np.sort(self.node_numbers()), {}
        for layer, first in zip(self.units.all, self.units.node_starts):
            mine = numbers[(first <= numbers) & (numbers < first + layer.nodes)] - first
            if (
                layer.nodes
                and self.chosen_from in (None, layer.node)
                and (len(mine) or layer.node != "embedding")
            ):
                found[layer.name] = np.arange(layer.size * len(mine)) if layer.nodes == 1 else mine
        return found

    @property
    def attrs(self) -> dict[str, Any]:
        """How its units were found, for the functions that take them."""
        found = {
            name: getattr(self.settings, name) for name in ("task", "stand_in", "reference", "fingerprint")
        }
        return found | {"position": self.position, "key": self.key}

    def table(self, of: Literal["nodes", "edges", "units"] = "nodes") -> dict[str, Any]:
        """Columns for ``pandas.DataFrame``, strongest first. Units are all of them, in forward order.

        A node that is a whole layer, as an MLP is, has the ``unit`` -1. ``index`` is the same as ``unit``.
        """
        units = self.units
        if of == "units":
            names = {
                "layer": units.layers,
                "kind": units.kinds,
                "unit": units.indices,
                "index": units.indices,
            }
            return Columns(names | {"effect": self.array}, self.attrs)
        if of == "edges":
            return self._edge_table()
        if of != "nodes":
            raise ValueError(f'A table is of "nodes", "edges" or "units", not {of!r}.')
        numbers = self.node_numbers()
        nodes = [units.node(number) for number in numbers.tolist()]
        index = np.array([-1 if unit is None else unit for _, unit in nodes], np.int64)
        columns = {
            "node": self.nodes,
            "layer": [layer.name for layer, _ in nodes],
            "kind": units.node_kinds[numbers],
            "unit": index,
            "index": index,
            "depth": units.node_layers[numbers],
            "effect": units.node_effects(self.row)[numbers],
        }
        return Columns(columns, self.attrs | {"layers": tuple(self.indices())})

    def _shown_edges(self) -> Array:
        assert self.edges is not None
        shown = np.zeros(self.units.node_starts[-1] + 1, bool)
        shown[self.node_numbers()] = shown[-1] = True
        return np.flatnonzero(shown[self.edges.ends[:, 0]] & shown[self.edges.ends[:, 1]])

    def _edge_table(self, threshold: float = 0, limit: float = np.inf) -> dict[str, Any]:
        if self.edges is None:
            raise NotRecordedError(_NO_EDGES)
        rows = self._shown_edges()
        rows = rows[np.abs(self.edges.effects[rows]) >= threshold]
        if len(rows) > limit:
            raise ValueError(
                f"The graph has {len(rows):,} edges, at about a kilobyte each. Keep fewer nodes with top(), "
                "drop weak edges with threshold=, or raise max_edges=."
            )
        rows = rows[np.argsort(-np.abs(self.edges.effects[rows]), kind="stable")]
        source, target, port = self.edges.ends[rows].T
        names = np.array([self.units.node_name(n) for n in range(self.units.node_starts[-1] + 1)], object)
        return {
            "source": names[source],
            "target": names[target],
            "port": np.array(PORTS, object)[port],
            "effect": self.edges.effects[rows],
        }

    def to_networkx(self, *, threshold: float = 0, max_edges: int = 1_000_000) -> nx.MultiDiGraph:
        """The nodes, the node ``"score"``, and the edges among them. An edge's key is its ``port``.

        Args:
            threshold: Leave out edges whose absolute effect is below this.
            max_edges: Refuse a larger graph. An edge takes about a kilobyte.
        """
        import networkx as nx

        graph = nx.MultiDiGraph(explains=self.explains, note=ESTIMATE)
        graph.add_nodes_from((row.pop("node"), row) for row in _rows(self.table()))
        graph.add_node(
            SCORE, layer=SCORE, kind=SCORE, unit=-1, index=-1, depth=len(self.units.all), effect=self.score
        )
        if self.edges is None:
            warnings.warn(f"The graph has only nodes. {_NO_EDGES}", stacklevel=2)
            return graph
        for row in _rows(self._edge_table(threshold, max_edges)):
            graph.add_edge(row.pop("source"), row.pop("target"), row["port"], **row)
        return graph

    def similarity(self, other: Circuit, *, layer: str | None = None) -> float:
        """The cosine between the two circuits' effects: in one layer, or over all units. NaN if one has none."""
        return float(cosines([self], [other], layer)[0, 0])

    def within(self, wider: Units) -> Circuit:
        """The same circuit among more layers, which have no effect."""
        if wider is self.units or wider == self.units:
            return self
        effects, nodes = self.units.places_in(wider)
        row, edges = np.zeros(wider.starts[-1], self.row.dtype), self.edges
        row[effects] = self.row
        if edges is not None:
            ends = np.column_stack([nodes[edges.ends[:, :2]], edges.ends[:, 2]]).astype(np.int32)
            known = ends.min(1) >= 0
            edges = Edges(ends[known], edges.effects[known], edges.complete and bool(known.all()))
        chosen = None if self.chosen is None else nodes[self.chosen][nodes[self.chosen] >= 0]
        return replace(self, units=wider, row=row, edges=edges, chosen=chosen)

    def save(self, file: str | os.PathLike[str], *, if_exists: IfExists = "error") -> None:
        """Write the circuit to HDF5. ``effpath.load`` gives it back."""
        save_circuits([self], "one", None, file, if_exists)

    @property
    def origins(self) -> list[CircuitSettings]:
        return [self.settings]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Circuit):
            return NotImplemented
        return all(_same(mine, vars(other)[name]) for name, mine in vars(self).items())

    def __hash__(self) -> int:
        return hash((self.id, self.key, self.target, self.score))

    def __repr__(self) -> str:
        whose = f"of {self.samples:,} samples" if self.id is None else repr(self.id)
        edges = "" if self.edges is None else f", {len(self._shown_edges()):,} edges"
        return f"<Circuit {whose} for {self.explains}: {len(self.node_numbers()):,} nodes{edges}; {ESTIMATE}>"


def checked_circuits(circuits: Iterable[Circuit]) -> tuple[Circuit, ...]:
    circuits = tuple(circuits)
    if wrong := [each for each in circuits if not isinstance(each, Circuit)]:
        raise TypeError(f"Expected circuits, not {type(wrong[0]).__name__}.")
    return circuits


def units_of(circuits: Sequence[Circuit]) -> Units:
    tables = {id(each.units): each.units for each in circuits}
    return reduce(Units.joined, tables.values()) if tables else Units(())


def stacked(circuits: Sequence[Circuit], units: Units, columns: Any) -> Array:
    """Some columns of the effects among ``units``, with a row for each circuit."""
    rows = [each.within(units).row[columns] for each in circuits]
    return np.stack(rows) if rows else np.empty((0, 0), np.float32)


def cosines(circuits: Sequence[Circuit], others: Iterable[Circuit], layer: str | None) -> Array:
    others = checked_circuits(others)
    mine, theirs = units_of(circuits), units_of(others)
    if not mine.numbers.keys() & theirs.numbers.keys():
        raise MismatchError("The circuits share no layer, so they cannot be compared.")
    units = mine.joined(theirs)
    columns = units.columns if layer is None else units.span(layer)
    first, second = (stacked(each, units, columns).astype(np.float64) for each in (circuits, others))
    lengths = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return (first @ second.T / np.where(lengths, lengths, np.nan)).clip(-1, 1)


_NO_EDGES = (
    "This circuit's edges were not measured. Pass edges=True to circuits, or edges=50 for those among each "
    "sample's 50 strongest nodes."
)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    if isinstance(one, Edges) and isinstance(other, Edges):
        return all(map(_same, one, other))
    return np.array_equal(one, other) if np.ndarray in (type(one), type(other)) else one == other


def _rows(table: dict[str, Any]) -> list[dict[str, Any]]:
    columns = (np.asarray(column).tolist() for column in table.values())
    return [dict(zip(table, values)) for values in zip(*columns)]
