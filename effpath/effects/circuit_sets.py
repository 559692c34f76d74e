"""Several circuits: one for each sample, or one for each class or group."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, overload

import numpy as np

from effpath.effects.averaging import means
from effpath.effects.circuit import ESTIMATE, Circuit, Columns, checked_circuits, cosines, stacked, units_of
from effpath.effects.circuit_data import CircuitSettings
from effpath.effects.files import read_circuits, save_circuits
from effpath.effects.reference import Reference
from effpath.effects.units import Units
from effpath.kernels.jit import Array
from effpath.paths.batch import checked_annotations, objects
from effpath.paths.results import ByClass, BySample, Result
from effpath.store.files import IfExists
from effpath.store.reading import Reader, require

CLASS_FIELDS = ("label", "target", "predicted")


class _CircuitSet(Result):
    """What the two kinds of set share. Arrays have a row for each circuit."""

    def __init__(self, members: Iterable[Circuit]) -> None:
        self.members = checked_circuits(members)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def settings(self) -> CircuitSettings:
        if not self.members:
            raise ValueError("There are no circuits in this set.")
        return self.members[0].settings

    @cached_property
    def units(self) -> Units:
        """The layers of all circuits. ``units.layers``, ``.indices`` and ``.kinds`` name the columns of ``array``."""
        return units_of(self.members)

    @property
    def layers(self) -> list[str]:
        return [layer.name for layer in self.units]

    @property
    def reference(self) -> Reference | None:
        """The means that were the stand-ins, if any were."""
        return self.settings.reference

    @property
    def origins(self) -> list[CircuitSettings]:
        return list(dict.fromkeys(each.settings for each in self.members))

    @property
    def scores(self) -> Array:
        return np.array([each.score for each in self.members])

    @property
    def array(self) -> Array:
        """The effects, [circuit, unit]."""
        return stacked(self.members, self.units, self.units.columns)

    def effects(self, layer: str) -> Array:
        """One layer's effects, [circuit, unit]."""
        return stacked(self.members, self.units, self.units.span(layer))

    def heads(self) -> Array:
        """The heads' effects, [circuit, attention step, head]."""
        return np.stack([each.within(self.units).heads() for each in self.members])

    def similarity(self, other: Any = None, *, layer: str | None = None) -> Array:
        """The cosines [circuit, circuit of ``other``] between effects: in one layer, or over all units.

        ``other`` is one circuit, several, or by default these same ones. A circuit with no effect gives NaN.
        """
        if isinstance(other := self if other is None else other, _CircuitSet):
            other = other.members
        return cosines(self.members, [other] if isinstance(other, Circuit) else other, layer)

    def _table(self, of: Any, names: dict[str, Any]) -> dict[str, Array]:
        tables = [each.table(of) for each in self.members]
        lengths = [len(table["effect"]) for table in tables]
        first = {name: np.repeat(column, lengths) for name, column in names.items()}
        rest = {name: np.concatenate([each[name] for each in tables]) for name in (tables or [{}])[0]}
        known = [each.attrs for each in self.members] or [{}]
        shared = {
            name: each for name, each in known[0].items() if all(other[name] == each for other in known)
        }
        return Columns(first | rest, shared)

    def save(self, file: str | os.PathLike[str], *, if_exists: IfExists = "error") -> None:
        """Write the circuits to HDF5. An existing file is refused, or with ``"replace"`` swapped for a whole one."""
        groups = list(self) if isinstance(self, Mapping) else None
        save_circuits(self.members, "samples" if groups is None else "groups", groups, file, if_exists)


class Circuits(_CircuitSet, BySample[Circuit]):
    """One circuit for each sample. Index it with a number, a slice, a list of numbers or a mask; join with ``+``."""

    noun = "circuit"

    @classmethod
    def of(cls, circuits: Circuit | Iterable[Circuit]) -> Self:
        """From any iterable of circuits."""
        return cls([circuits] if isinstance(circuits, Circuit) else circuits)

    def __iter__(self) -> Iterator[Circuit]:
        return iter(self.members)

    def _member(self, number: int) -> Circuit:
        return self.members[number]

    def column(self, name: str) -> Array:
        found = [getattr(each, name) for each in self.members]
        if name == "id":
            return objects(found)
        kind = {"score": np.float64, "key": np.uint64}.get(name, np.int64)
        return np.array([-1 if each is None else each for each in found], kind)

    def annotate(
        self, *, labels: Any = None, ids: Any = None, class_names: Sequence[str] | None = None
    ) -> Circuits:
        """The same circuits with a label and an id for each sample, and a name for each class."""
        given = checked_annotations(
            len(self), self.settings.classes, labels=labels, ids=ids, class_names=class_names
        )
        fields = {
            field: np.asarray(given[f"{field}s"], object) for field in ("label", "id") if f"{field}s" in given
        }
        if class_names is not None:
            settings = {id(each.settings): each.settings for each in self.members}
            named = {
                k: replace(each, class_names=tuple(given["class_names"])) for k, each in settings.items()
            }
            fields["settings"] = np.array([named[id(each.settings)] for each in self.members], object)
        return Circuits(
            replace(each, **{name: column[i] for name, column in fields.items()})
            for i, each in enumerate(self)
        )

    @overload
    def mean(self, groups: None = None) -> Circuit: ...
    @overload
    def mean(self, groups: str | Sequence[Hashable] | Array) -> ClassCircuits: ...
    def mean(self, groups: Any = None) -> Circuit | ClassCircuits:
        """The mean circuit, or one for each group.

        ``groups`` is ``"label"``, ``"target"``, ``"predicted"``, or a class or name for each sample.
        """
        if not self.members:
            raise ValueError("There are no circuits to take the mean of.")
        if groups is None:
            return means((0, each) for each in self)[0]
        if isinstance(groups, str):
            return ClassCircuits.by_class(self, groups)
        groups = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        if len(groups) != len(self):
            raise ValueError(f"There are {len(groups)} groups for {len(self)} circuits: give one each.")
        return ClassCircuits(means(zip((g.item() if hasattr(g, "item") else g for g in groups), self)))

    def table(self, of: str = "nodes") -> dict[str, Array]:
        """Columns for ``pandas.DataFrame``: each circuit's table of nodes, edges or units, under its id."""
        names = {"id": np.array(self.ids, object), "class": self.targets, "label": self.labels}
        return self._table(of, names)

    def __repr__(self) -> str:
        return f"<Circuits: {len(self):,} samples, {len(self.units):,} units; {ESTIMATE}>"


class ClassCircuits(_CircuitSet, ByClass[Circuit]):
    """The mean circuit of each class or group. A class is found by its number or its name."""

    def __init__(self, circuits: Mapping[Any, Circuit]) -> None:
        if wrong := [group for group in circuits if not isinstance(group, int | float | str)]:
            raise TypeError(f"A group is a number or a name, not {wrong[0]!r}.")
        order = sorted(circuits, key=lambda group: (isinstance(group, str), group))
        self._circuits = {group: circuits[group] for group in order}
        super().__init__(self._circuits.values())

    @staticmethod
    def by_class(circuits: Iterable[Circuit], field: str) -> ClassCircuits:
        """The means by one of the circuits' own classes. The circuits may stream."""
        if field not in CLASS_FIELDS:
            raise ValueError(f'Circuits are grouped by "label", "target" or "predicted", not {field!r}.')

        def class_of(circuit: Circuit) -> int:
            if (found := getattr(circuit, field)) is None:
                raise ValueError(
                    f"Sample {circuit.id!r} has no {field}. Use annotate, or a loader of (x, labels)."
                )
            return found

        return ClassCircuits(means((class_of(each), each) for each in circuits))

    def __getitem__(self, group: Any) -> Circuit:
        group = group.item() if hasattr(group, "item") else group
        if group in self._circuits:
            return self._circuits[group]
        if isinstance(group, str) and group in self.names:
            return self.members[self.names.index(group)]
        raise KeyError(
            f"There is no circuit for {group!r}, only for {', '.join(self.names[:8])}{', ...' * (len(self) > 8)}"
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._circuits)

    @property
    def names(self) -> list[str]:
        known = self.class_names or ()
        return [known[g] if type(g) is int and 0 <= g < len(known) else str(g) for g in self._circuits]

    @property
    def samples(self) -> Array:
        """How many samples each circuit is the mean of."""
        return np.array([each.samples for each in self.members], np.int64)

    def table(self, of: str = "nodes") -> dict[str, Array]:
        """Columns for ``pandas.DataFrame``: each circuit's table of nodes, edges or units, under its name."""
        return self._table(of, {"class": np.array(self.names, object)})

    def __repr__(self) -> str:
        return f"<ClassCircuits: {len(self):,} groups of {self.samples.sum():,} samples; {ESTIMATE}>"


def load_circuits(reader: Reader) -> Circuit | Circuits | ClassCircuits:
    found, holds, groups = read_circuits(reader)
    reader.close()
    members = [Circuit(**vars(each)) for each in found]
    if holds == "samples":
        return Circuits(members)
    require(len(members) == (1 if holds == "one" else len(groups)), "circuits are missing")
    return members[0] if holds == "one" else ClassCircuits(dict(zip(groups, members)))
