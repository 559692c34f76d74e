"""How much each sample uses each unit: the one form in which analyses read paths and circuits."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from effpath.core.errors import MismatchError, unknown_layer
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.kernels.jit import Array
from effpath.paths import keys
from effpath.paths.batch import PathBatch
from effpath.paths.class_path import ClassPath
from effpath.paths.classes import ClassPaths
from effpath.paths.compatibility import MODEL, check_together, mismatches
from effpath.paths.layers import Layers, compared
from effpath.paths.relevance import as_counted
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.unit_layers import unit_layers

Kind = Literal["channel", "head", "weight"]


class UnitsOf(NamedTuple):
    """The channels, heads or weights of one layer."""

    layer: str
    kind: str
    size: int

    def table(self, index: Array, **columns: Array) -> pd.DataFrame:
        """A row for each of some units."""
        return pd.DataFrame({"layer": self.layer, "kind": self.kind, "unit": index, **columns})


def path_units(table: Layers, unit: Kind | None, layers: Sequence[str] | None) -> list[UnitsOf]:
    """The units of a path's layers. By default the scores themselves are not among the channels."""
    if unit == "weight":
        found = [UnitsOf(layer.name, unit, layer.space(unit)) for layer in table if layer.weighted]
    else:
        found = [UnitsOf(name, each.kind, each.units) for name, each in unit_layers(table).items()]
        if (
            layers is None
            and not table.by_relevance
            and found[1:]
            and found[-1].size == table[-1].output.channels
        ):
            found.pop()
    return chosen(found, unit, layers)


def chosen(found: list[UnitsOf], unit: Kind | None, layers: Sequence[str] | None) -> list[UnitsOf]:
    """Those that the caller's ``unit=`` and ``layers=`` ask for."""
    if unit not in (None, "channel", "head", "weight"):
        raise ValueError(f'unit must be "channel", "head" or "weight", not {unit!r}.')
    known = {each.layer: each for each in found if unit in (None, each.kind)}
    names = dict.fromkeys(known if layers is None else [layers] if isinstance(layers, str) else layers)
    if not known or not names:
        raise ValueError(f"There is no layer with {unit or 'unit'}s to look at.")
    for name in names:
        if name not in known:
            raise unknown_layer(name, known)
    return [known[name] for name in names]


class PathUsage:
    """For sample paths: 1 where a unit is on the path. In a relevance path, its critical neurons' summed effect."""

    def __init__(self, paths: SamplePaths, unit: Kind | None, layers: Sequence[str] | None) -> None:
        self.found, self._batches, self.samples = paths, paths.batches, len(paths)
        for batch in self._batches:
            compared(self._batches[0].layers, batch.layers, "channel", None)
        self.units = path_units(self._batches[0].layers, unit, layers)
        self.has_effects = self._batches[0].layers.by_relevance

    def values(self, units: UnitsOf) -> sparse.csr_array:
        """[sample, unit]."""
        read = _effects if self.has_effects else _on_path
        return sparse.vstack([read(batch, units) for batch in self._batches], format="csr")

    def counts(self, units: UnitsOf) -> Array:
        """How many paths have each unit, as a class path would count them."""
        return reduce(np.add, (_on_path(batch, units).sum(0).astype(np.int64) for batch in self._counted))

    @cached_property
    def _counted(self) -> list[PathBatch]:
        return list(map(as_counted, self._batches))


def _effects(batch: PathBatch, units: UnitsOf) -> sparse.csr_array:
    number = batch.layers.index(units.layer)
    found, channel_of = batch.found[number], batch.layers[number].output.channel_of
    entries = found.effect.astype(np.float64), channel_of(found.neuron), found.neuron_offsets.copy()
    effects = sparse.csr_array(entries, (len(batch), units.size))
    effects.sum_duplicates()
    return effects


def _on_path(batch: PathBatch, units: UnitsOf) -> sparse.csr_array:
    if units.kind == "head":
        offsets, neurons = batch.units(units.layer, "neuron")
        heads = neurons // (batch.layers.named(units.layer).output.size // units.size)
        offsets, index = keys.distinct_rows(offsets, heads, units.size)
    else:
        offsets, index = batch.units(units.layer, units.kind)
    return sparse.csr_array((np.ones(len(index), np.float32), index, offsets), (len(batch), units.size))


class ClassPathUsage:
    """For a class path, which has the counts but not the samples."""

    has_effects = False

    def __init__(self, path: ClassPath, unit: Kind | None, layers: Sequence[str] | None) -> None:
        self.found, self.samples = path, path.samples
        self.units = path_units(path.layer_table, unit, layers)
        if unit == "head" or (layers is not None and any(each.kind == "head" for each in self.units)):
            raise ValueError("A class path does not count heads. Give sample paths, or circuits.")
        self.units = [each for each in self.units if each.kind != "head"]

    def counts(self, units: UnitsOf) -> Array:
        path, counts = self.found, np.zeros(units.size, np.int64)
        if units.kind == "weight":
            counts[path.weights(units.layer)] = path.counts(units.layer, unit="weight")
        else:
            counts[path.channels(units.layer)] = path.counts(units.layer, unit="channel")
        return counts


class CircuitUsage:
    """For circuits: each unit's effect."""

    has_effects = True

    def __init__(self, circuits: Circuits, unit: Kind | None, layers: Sequence[str] | None) -> None:
        if unit == "weight":
            raise ValueError("Circuits have channels and heads, and no weights. Use paths for those.")
        self.found, self.samples = circuits, len(circuits)
        self.units = chosen(
            [UnitsOf(each.name, each.kind, each.size) for each in circuits.units], unit, layers
        )

    def values(self, units: UnitsOf) -> Array:
        """[sample, unit]."""
        return self.found.effects(units.layer).astype(np.float64)


def dense(values: Array | sparse.csr_array) -> Array:
    return values.toarray() if isinstance(values, sparse.csr_array) else values


def of_samples(found: Any) -> SamplePaths | Circuits:
    """The paths or the circuits of single samples, from any iterable of them."""
    if isinstance(found, ClassPath | ClassPaths | ClassCircuits) or (
        isinstance(found, Circuit) and found.samples > 1
    ):
        raise TypeError(
            f"This needs each sample's own path or circuit, which a {type(found).__name__} of several samples "
            "does not keep. Give the result of extract or circuits."
        )
    if not isinstance(found, SamplePaths | Circuits):
        listed: list[Any] = [found] if isinstance(found, SamplePath | Circuit) else list(found)
        found = Circuits(listed) if listed and isinstance(listed[0], Circuit) else SamplePaths.of(listed)
    if not len(found):
        raise ValueError("There are no samples in this group.")
    return found


def usage(found: Any, unit: Kind | None, layers: Sequence[str] | None) -> PathUsage | CircuitUsage:
    found = of_samples(found)
    check_together(found.origins[0], found, "These samples cannot be taken as one group", ignore=MODEL)
    if mismatches(found.origins[0], found):
        warnings.warn(
            "These samples were explained with different weights, so a unit may not mean the same in all.",
            stacklevel=3,
        )
    return (
        CircuitUsage(found, unit, layers) if isinstance(found, Circuits) else PathUsage(found, unit, layers)
    )


def class_mix(found: SamplePaths | Circuits | ClassPath) -> dict[str, int]:
    """How many samples explain each class, the commonest first."""
    if isinstance(found, ClassPath):
        return {found.name: found.samples}
    names = found.class_names
    return dict(Counter(names[i] if names else str(i) for i in found.targets.tolist()).most_common())


def check_same_units(first: list[UnitsOf], second: list[UnitsOf]) -> None:
    for mine, theirs, side in ((first, second, "second"), (second, first, "first")):
        if missing := [each for each in mine if each not in theirs]:
            layer, kind, size = missing[0]
            raise MismatchError(f"The {side} group has no layer {layer!r} with {size:,} {kind}s.")
