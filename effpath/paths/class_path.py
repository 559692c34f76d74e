"""One class path, and the set operations, which make one of any two paths."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from effpath.core.errors import NotRecordedError
from effpath.kernels.jit import Array
from effpath.paths.base import Path
from effpath.paths.batch import Origin
from effpath.paths.layers import (
    EDGE_UNIT,
    EDGE_UNITS,
    POSITIONAL,
    UNITS,
    Layers,
    Level,
    Unit,
    check_match,
)
from effpath.paths.tally import ACTIVATION_SCALE, Tally, holding, local, stored_units


def check_kept(unit: str, units: Sequence[str]) -> None:
    if unit not in stored_units(units):
        missing = unit if unit in UNITS else "channel"
        raise NotRecordedError(
            f"These class paths keep {', '.join(units)} counts only. Add {missing!r} to units=."
        )


class Combinable(Path):
    """A path with set operations."""

    @abstractmethod
    def _counted(self) -> ClassPath:
        """This path as a class path."""

    def union(self, other: Combinable) -> ClassPath:
        """The units of either path, with their counts added. Also ``a | b``."""
        return self._counted()._combined(other._counted(), "union")

    def intersection(self, other: Combinable) -> ClassPath:
        """The units of both paths, each with its smaller count. Also ``a & b``."""
        return self._counted()._combined(other._counted(), "intersection")

    def difference(self, other: Combinable) -> ClassPath:
        """The units of this path that the other lacks. Also ``a - b``."""
        return self._counted()._combined(other._counted(), "difference")

    __or__, __and__, __sub__ = union, intersection, difference


class ClassPath(Combinable):
    """The paths of a group of samples. It has a sample path's accessors, for the union, and counts."""

    def __init__(
        self,
        name: str,
        samples: int,
        layers: Layers,
        units: tuple[Unit, ...],
        read: Callable[[str], Tally],
        connected: bool = True,
        origins: Sequence[Origin] = (),
    ) -> None:
        self.origins = origins
        """The model and the settings behind the paths that were counted."""
        self.name = name
        self.samples = samples
        """How many paths were counted."""
        self.units = units
        self.connected = connected
        self.layer_table, self._read = layers, cache(read)

    def counts(self, layer: str, *, unit: Unit | None = None) -> Array:
        """How many samples have each unit, in the order of ``synapses``, ``weights``, ``neurons`` or ``channels``."""
        unit = self.layer_table.unit_or_default(unit)
        index = self.layer_table.index(layer, alias=unit in ("neuron", "channel"))
        return self._tally(unit, index).counts.astype(np.int64)

    def _tally(self, unit: str, layer: int) -> Tally:
        check_kept(unit, self.units)
        return self._read(unit).of_layer(layer)

    def _keys(self, unit: str, layer: int) -> Array:
        return local(self._tally(unit, layer))

    def _edges(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]:
        tally = self._tally(EDGE_UNIT[level], layer)
        return local(tally), {"count": tally.counts}

    def _nodes(self, level: Level, layer: int) -> tuple[Array, dict[str, Array]]:
        """A node's activation is the mean over the samples and neurons that were critical there."""
        if level == "layer":
            nodes, attributes = np.zeros(1, np.int64), {}
        else:
            tally = self._tally(level, layer)
            nodes, attributes = local(tally), {"count": tally.counts}
        if "neuron" in self.units:
            neurons, port = self._tally("neuron", layer), self.layer_table[layer].output
            node = (
                local(neurons)
                if level == "neuron"
                else port.channel_of(local(neurons)) * (level == "channel")
            )
            place = nodes.searchsorted(node)
            mine = np.isin(node, nodes)
            total, count = (
                np.bincount(place[mine], each[mine], len(nodes)) for each in (neurons.totals, neurons.counts)
            )
            attributes["activation"] = total / ACTIVATION_SCALE / np.where(count, count, np.nan)
        return nodes, attributes

    def _counted(self) -> ClassPath:
        return self

    def _combined(self, other: ClassPath, how: str) -> ClassPath:
        units = tuple(unit for unit in self.units if unit in other.units)
        check_match(self.layer_table, other.layer_table, not POSITIONAL.isdisjoint(units))
        sign, samples = {
            "union": ("|", self.samples + other.samples),
            "intersection": ("&", min(self.samples, other.samples)),
            "difference": ("-", self.samples),
        }[how]
        tallies = {unit: getattr(self._read(unit), how)(other._read(unit)) for unit in stored_units(units)}
        layers = self.layer_table
        coarse = {
            unit: self._read(unit) if how == "difference" else tallies[unit]
            for unit in EDGE_UNITS
            if unit in tallies
        }

        def read(unit: str) -> Tally:
            """Two classes use much the same pairs of layers, so a coarse edge stays if a finer one in it does."""
            if how == "union" or unit not in coarse:
                return tallies[unit]
            finest = "synapse" if "synapse" in units else "channel_edge"
            return (
                tallies[unit]
                if unit == finest
                else holding(coarse[unit], unit, tallies[finest], finest, layers)
            )

        connected = how == "union" and self.connected and other.connected
        name, origins = f"{self.name} {sign} {other.name}"[:200], {*self.origins, *other.origins}
        return ClassPath(name, samples, layers, units, read, connected, list(origins))

    def _shown_units(self) -> tuple[Unit, ...]:
        return self.units

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClassPath):
            return NotImplemented
        if (self.samples, self.units, self.layers) != (other.samples, other.units, other.layers):
            return False
        pairs = ((self._read(unit), other._read(unit)) for unit in stored_units(self.units))
        return all(np.array_equal(a.keys, b.keys) and np.array_equal(a.counts, b.counts) for a, b in pairs)

    def __repr__(self) -> str:
        return f"<ClassPath {self.name}: {self.samples:,} samples, {self.size(unit=self.units[0]):,} {self.units[0]}s>"
