"""The mean of circuits, taken one circuit at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import Edges
from effpath.paths.compatibility import check_together

_SHARED_FACTS = ("target", "against", "predicted", "label", "position")


def means(members: Iterable[tuple[Hashable, Circuit]]) -> dict[Hashable, Circuit]:
    """The mean circuit of each group. Only one sum for each is held, so the circuits may stream."""
    totals: dict[Hashable, Circuit] = {}
    for group, circuit in members:
        total = _scaled(circuit, circuit.samples, np.float64)
        totals[group] = _added(totals[group], total) if group in totals else total
        dtype = circuit.row.dtype
    return {group: _scaled(total, 1 / total.samples, dtype) for group, total in totals.items()}


def _scaled(circuit: Circuit, factor: float, dtype: np.dtype | type) -> Circuit:
    def scaled(values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float64) * factor).astype(dtype, copy=False)

    return replace(
        circuit,
        row=scaled(circuit.row),
        score=circuit.score * factor,
        edges=circuit.edges and circuit.edges._replace(effects=scaled(circuit.edges.effects)),
        by_position={name: scaled(each) for name, each in circuit.by_position.items()},
        id=None,
        key=0,
        chosen=None,
        chosen_from=None,
    )


def _added(first: Circuit, second: Circuit) -> Circuit:
    if first.settings is not second.settings:
        check_together(first, second, "These circuits have no mean")
    units = first.units.joined(second.units)
    first, second = first.within(units), second.within(units)
    return replace(
        first,
        row=first.row + second.row,
        score=first.score + second.score,
        samples=first.samples + second.samples,
        edges=first.edges and second.edges and _added_edges(first.edges, second.edges),
        by_position={
            name: each + second.by_position[name]
            for name, each in first.by_position.items()
            if name in second.by_position and second.by_position[name].shape == each.shape
        },
        **{name: None for name in _SHARED_FACTS if getattr(first, name) != getattr(second, name)},  # type: ignore[arg-type]
    )


def _added_edges(first: Edges, second: Edges) -> Edges:
    """An edge that a complete set lacks has no effect there. One that a partial set lacks is unknown."""
    complete = first.complete and second.complete
    if first.ends is second.ends or np.array_equal(first.ends, second.ends):
        return Edges(first.ends, first.effects + second.effects, complete)
    ends, place = np.unique(np.concatenate([first.ends, second.ends]), axis=0, return_inverse=True)
    effects = np.bincount(place, np.concatenate([first.effects, second.effects]), len(ends))
    known = np.ones(len(ends), bool)
    for edges, mine in ((first, place[: len(first.ends)]), (second, place[len(first.ends) :])):
        known &= edges.complete | (np.bincount(mine, minlength=len(ends)) > 0)
    return Edges(ends[known], effects[known], complete)
