"""Graphs among a few units: of a path's flow, or of a circuit's effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from effpath.effects.circuit import Circuit
from effpath.paths.unit_layers import UnitId
from effpath.report.graph_layout import Drawing, Edge, drawn, strongest
from effpath.report.pictures import Picture
from effpath.report.unit_flows import UnitFlows
from effpath.report.units import Excerpt, ShownUnits
from effpath.report.wording import number, percent, signed

SIZES: tuple[int, ...] = (10, 20, 40)
"""How many units a graph has, at each step of its expansion."""
_EDGES_PER_UNIT = 2.4


class Node(NamedTuple):
    title: str
    subtitle: str = ""
    value: str = ""
    unit: UnitId | None = None
    excerpt: Excerpt | None = None


def path_graphs(
    flows: UnitFlows,
    ranked: Sequence[UnitId],
    units: ShownUnits,
    picture: Picture | None,
    target: str,
    key: int,
    sizes: Sequence[int],
) -> dict[int, Drawing]:
    """For each size, the first of the ``ranked`` units. An edge is the flow between two that passes no third."""
    depth = {name: i for i, name in enumerate(flows.units)}
    groups = [
        sorted(ranked[:size], key=lambda unit: depth[unit.layer]) for size in _needed(sizes, len(ranked))
    ]
    first = Node("input", excerpt=picture and Excerpt(picture, (0, 0, 100), None))
    graphs = {}
    for size, group, matrix in zip(sizes, groups, flows.between(groups)):
        nodes = [
            first,
            *(_node(unit, percent(flows.share(unit)), units, key) for unit in group),
            Node(target),
        ]
        depths = [*(depth[unit.layer] for unit in group), len(depth)]
        forward = np.less.outer(
            depths[:-1], depths
        )  # a recurrent layer's edges to its own past are not drawn
        edges = [_flow(i + 1, j + 1, matrix[i, j]) for i, j in np.argwhere(forward & (matrix > 0)).tolist()]
        edges = strongest(edges, int(_EDGES_PER_UNIT * len(group)))
        unfed = sorted(set(range(len(group))) - {edge.reader - 1 for edge in edges})
        edges += [_flow(0, i + 1, flows.share(group[i]) - matrix[:, i].sum()) for i in unfed]
        graphs[size] = drawn(nodes, [-1, *depths], edges)
    return graphs


def _flow(source: int, reader: int, share: float) -> Edge:
    return Edge(source, reader, max(float(share), 0), f"{percent(max(share, 0))} of the path")


def circuit_graphs(
    circuit: Circuit, units: ShownUnits, target: str, sizes: Sequence[int]
) -> dict[int, Drawing]:
    """For each size, the nodes of largest effect and the strongest of the edges that were measured among them."""
    graphs = {}
    for size in _needed(sizes, len(circuit.node_numbers())):
        top = circuit.top(size)
        table, links = top.table(), top.table("edges")
        order = np.argsort(table["depth"], kind="stable").tolist()
        nodes = []
        for row in order:
            effect, index = signed(table["effect"][row]), int(table["index"][row])
            if index >= 0:
                nodes.append(_node(UnitId(table["layer"][row], index), effect, units, circuit.key))
            else:
                nodes.append(
                    Node(table["kind"][row].replace("mlp", "MLP"), _tail(table["node"][row]), effect)
                )
        place = {table["node"][row]: i for i, row in enumerate(order)}
        edges = [
            Edge(
                place[source],
                place.get(reader, len(nodes)),
                float(effect),
                f"effect {number(effect, '+.3g')}",
                port,
            )
            for source, reader, port, effect in zip(*links.values())
            if effect
        ]
        depths = [*table["depth"][order], len(circuit.units.all)]
        graphs[size] = drawn(
            [*nodes, Node(target)], depths, strongest(edges, int(_EDGES_PER_UNIT * len(nodes)))
        )
    return graphs


def _needed(sizes: Sequence[int], available: int) -> list[int]:
    """Up to the first that holds all that there are."""
    return [size for size, before in zip(sizes, (0, *sizes)) if before < available]


def _node(unit: UnitId, value: str, units: ShownUnits, key: int) -> Node:
    name = units.name(unit)
    return Node(name.unit, _tail(name.layer), value, unit, next(iter(units.excerpts(unit, 1, key)), None))


def _tail(name: str) -> str:
    """As many of its last modules as fit under a node."""
    while len(name) > 21 and "." in name:
        name = name.partition(".")[2]
    return name if len(name) <= 21 else f"…{name[-20:]}"
