"""Lays out a small graph in columns, from the input on the left to the score on the right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

NODE = 48
"""The side of a node's square."""
_NODE_SLOT, _EDGE_SLOT, _LABEL = 90, 7, 14  # the heights that a node and a passing edge take up
_WIDTH, _MARGIN, _NARROWEST = 1120, 56, 92
_Item = int | tuple[int, int]
"""What a column holds: a node, or the passing edges of a node as (node, column)."""


class Edge(NamedTuple):
    source: int
    reader: int
    weight: float
    text: str
    port: str = ""


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    nodes: list[tuple[Any, int, int]]
    """Each node, with the centre of its square."""
    edges: list[tuple[Edge, str, float]]
    """Each edge, with its SVG path and its line width, the thinnest first."""


def strongest(edges: Sequence[Edge], most: int) -> list[Edge]:
    """Each node's strongest edge in and out, and then others up to ``most``."""
    ranked = sorted(edges, key=lambda edge: -abs(edge.weight))
    needed = (
        {edge.source: edge for edge in reversed(ranked)},
        {edge.reader: edge for edge in reversed(ranked)},
    )
    kept = dict.fromkeys(edge for each in needed for edge in each.values())
    for edge in ranked:
        if len(kept) < most and abs(edge.weight) > abs(ranked[0].weight) / 100:
            kept[edge] = None
    return list(kept)


def drawn(nodes: Sequence[Any], depths: Sequence[int], edges: Sequence[Edge]) -> Drawing:
    """``nodes`` are in the order of their layers' ``depths``, the score last. Edges bend around other nodes."""
    column = _columns(depths, edges)
    routes: list[list[_Item]] = [
        [e.source, *((e.source, c) for c in range(column[e.source] + 1, column[e.reader])), e.reader]
        for e in edges
    ]  # a source's long edges run together until they part
    stacks: list[list[_Item]] = [[] for _ in range(max(column) + 1)]
    for item in dict.fromkeys([*range(len(nodes)), *(item for route in routes for item in route)]):
        stacks[column[item] if isinstance(item, int) else item[1]].append(item)
    y = _heights(stacks, routes)
    top = min(y[item] - _slot(item) / 2 for item in y)
    height = max(y[item] + _slot(item) / 2 for item in y) - top
    step = max(_NARROWEST, min(220, (_WIDTH - 2 * _MARGIN) / max(len(stacks) - 1, 1)))
    at = {
        item: (round(_MARGIN + c * step), round(y[item] - top - _LABEL * isinstance(item, int)))
        for c, stack in enumerate(stacks)
        for item in stack
    }
    widest = (
        min(sorted(abs(edge.weight) for edge in edges)[-2:], default=0) or 1
    )  # one edge may dwarf the rest
    lines = [
        (
            edge,
            _curve([at[item] for item in route]),
            round(0.8 + 6 * min(abs(edge.weight) / widest, 1.6) ** 0.75, 1),
        )
        for edge, route in zip(edges, routes)
    ]
    width = round(2 * _MARGIN + (len(stacks) - 1) * step)
    placed = [(node, *at[i]) for i, node in enumerate(nodes)]
    return Drawing(width, round(height), placed, sorted(lines, key=lambda line: line[2]))


def _columns(depths: Sequence[int], edges: Sequence[Edge]) -> list[int]:
    """Layers keep their order. They share a column while it has room and none of them reads another."""
    column, current = [0] * len(depths), [0]
    for _, group in groupby(range(1, len(depths)), depths.__getitem__):
        layer = list(group)
        reads = any(edge.source in current and edge.reader in layer for edge in edges)
        full = len(current) + len(layer) > max(3, len(depths) // 7)
        shift = (reads or full or len(depths) - 1 in layer) and depths[layer[0]] != depths[0]
        for node in layer:
            column[node] = column[current[0]] + shift
        current = layer if shift else current + layer
    return column


def _slot(item: _Item) -> int:
    return _NODE_SLOT if isinstance(item, int) else _EDGE_SLOT


def _heights(stacks: list[list[_Item]], routes: list[list[_Item]]) -> dict[_Item, float]:
    """Move each item to the mean height of its neighbours, as far as those in its column leave room."""
    neighbours = defaultdict(list)
    for a, b in (pair for route in routes for pair in pairwise(route)):
        neighbours[a].append(b)
        neighbours[b].append(a)
    y: dict[_Item, float] = {}
    for stack in [*stacks[::-1], *(stacks + stacks[::-1]) * 2]:
        known = {item: [y[each] for each in neighbours[item] if each in y] for item in stack}
        wanted = {item: sum(each) / max(len(each), 1) for item, each in known.items()}
        stack.sort(key=wanted.__getitem__)
        slots = np.array(list(map(_slot, stack)))
        packed = slots.cumsum() - slots / 2
        y.update(zip(stack, (packed - packed[-1] / 2 - slots[-1] / 4).tolist()))
    return y


def _curve(points: list[tuple[int, int]]) -> str:
    """Level while it passes a column, and an S between two."""
    half = NODE // 2
    text = f"M{points[0][0]} {points[0][1]}"
    for (x0, y0), (x1, y1) in pairwise(points):
        middle = (x0 + x1) // 2
        text += f"H{x0 + half}C{middle} {y0} {middle} {y1} {x1 - half} {y1}"
    return text
