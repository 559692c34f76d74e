"""A relevance path as an attribution graph: positions across, layers upward, from the input to the score."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from effpath.paths.sample import SamplePath
from effpath.paths.unit_layers import unit_layers
from effpath.report.figures.style import short_layers
from effpath.report.graph_layout import Edge, strongest
from effpath.report.positions import Position, Positions

if TYPE_CHECKING:
    import pandas as pd

End = tuple[str, int]
"""An end of a synapse: ``("input", position)``, ``("neuron", row of the path's table)`` or ``SCORE``."""
SCORE: End = ("score", 0)
_INPUTS_DRAWN, _SHORT = 8, 14
_PITCH, _ROW, _ACROSS, _WIDTH, _TOP = 23, 25, 6, 700, 64


def neurons_drawn(path: SamplePath, positions: Positions, count: int) -> pd.DataFrame:
    """The path's strongest neurons, spread so that no attention sink takes the whole graph.

    Those of special tokens and of the model's head come last. Where there are others, they take at most half. So
    does one token, and one patch, or one layer at one token, takes at most a fifth.
    """
    table = path.table()
    at = np.array(_positions_of(table, positions), int)
    content = np.array([positions.all[each].is_content for each in at], bool)
    patch = np.array([positions.all[each].box is not None for each in at], bool)
    crowding, fifth = np.zeros(len(table), bool), max(count // 5, 1)
    for group, most in (
        (list(zip(table["layer"], at)), fifth),
        (np.where(content, at, -1).tolist(), np.where(patch, fifth, max(count // 2, 1))),
    ):
        seen: Counter[Any] = Counter()
        for row, (key, limit) in enumerate(zip(group, np.broadcast_to(most, len(at)))):
            seen[key] += not crowding[row]
            crowding[row] |= seen[key] > limit
    rows = np.sort(np.argsort(crowding, kind="stable")[:count])
    return table.iloc[rows[np.argsort(~content[rows], kind="stable")]]


def _positions_of(table: pd.DataFrame, positions: Positions) -> list[int]:
    return [int(positions.of(*each)[0]) for each in zip(table["layer"], table[["position"]].to_numpy())]


def layer_names(names: Sequence[str]) -> dict[str, str]:
    """ "model.layers.23.mlp.mul" as "layer 23", as long as that tells the layers apart."""
    for pattern in (r"layer \2", r"\1 \2"):
        short = [re.sub(r"^(?:model\.)?(\w+?)\.(?:.*?\.)?(\d+)\..*", pattern, name) for name in names]
        if len(set(short)) == len(short):
            return dict(zip(names, short_layers(short, 16)))
    return dict(zip(names, short_layers(names, 16)))


def synapses_of(path: SamplePath, positions: Positions) -> dict[tuple[End, End], float]:
    """The contribution from each source to each target. The pixels of one position count together."""
    layers, units, table = path.layer_table, unit_layers(path.layer_table), path.table()
    rows = {each: row for row, each in enumerate(zip(table["layer"], table["unit"], table["position"]))}

    def ends(name: str, index: np.ndarray) -> list[End]:
        if name not in units:
            return [("input", each) for each in positions.of(name, index).tolist()]
        neurons = zip(units[name].unit_of(index).tolist(), units[name].place_of(index).tolist())
        return [("neuron", rows[name, *each]) for each in neurons]

    found: dict[tuple[End, End], float] = defaultdict(float)
    for number, layer in enumerate(layers):
        mine = path.found_in(number)
        operand, source = layer.by_operand(mine.source)
        for each in np.unique(operand).tolist():
            name, own = layer.sources[each].name, operand == each
            if name in units or positions.knows(name):
                targets = [SCORE] * own.sum() if layer.kind == "score" else ends(layer.name, mine.target[own])
                for pair, value in zip(
                    zip(ends(name, source[own]), targets), mine.contribution[own].tolist()
                ):
                    found[pair] += value
    return found


class Column(NamedTuple):
    position: Position | None
    """None for positions that are left out."""
    x: float
    width: float
    level: float
    """Its effect over the largest."""


class Synapse(NamedTuple):
    curve: str
    width: float
    contribution: float
    neurons: str
    """The numbers of the drawn neurons at its ends."""
    weak: bool
    """A weak one shows only when one of its neurons is chosen."""
    indirect: bool = False
    """It stands for all routes from a neuron to the score, where the graph has none of them."""


class NeuronGraph:
    """The drawing of some rows of a path's table. Its nodes are numbered in the order of those rows."""

    def __init__(
        self,
        path: SamplePath,
        drawn: pd.DataFrame,
        positions: Positions,
        synapses: Mapping[tuple[End, End], float],
    ) -> None:
        self.at = _positions_of(drawn, positions)
        """Each neuron's position."""
        names = layer_names(path.weighted_layers)
        cells = Counter(zip(drawn["layer"], self.at))
        self.left = 14 + 6 * max((len(names[layer]) for layer, _ in cells), default=0)
        self.columns, x = self._columns(positions, cells)
        self.width = round(self.columns[-1].x + self.columns[-1].width / 2 + 8)
        self.rows: list[tuple[str, float]] = []
        y, self.foot = {}, float(_TOP)
        for layer in reversed(path.weighted_layers):
            if fullest := max((count for (name, _), count in cells.items() if name == layer), default=0):
                y[layer] = self.foot
                self.rows.append((names[layer], self.foot))
                self.foot += _ROW * math.ceil(fullest / _ACROSS) + max(
                    0, 300 // drawn["layer"].nunique() - _ROW
                )
        self.foot += 4
        self.height = round(self.foot + (48 if any(each.box for each in positions.all) else 26))
        self.nodes: list[tuple[float, float, float]] = []
        """Each neuron's centre and radius."""
        placed, largest = Counter[tuple[str, int]](), drawn["effect"].abs().max()
        for cell, effect in zip(zip(drawn["layer"], self.at), drawn["effect"]):
            line, place = divmod(placed[cell], _ACROSS)
            placed[cell] += 1
            across = x[cell[1]] + _PITCH * (place - (min(cells[cell], _ACROSS) - 1) / 2)
            radius = 6.5 + 5 * math.sqrt(abs(effect) / largest)
            self.nodes.append((round(across, 1), y[cell[0]] + _ROW * line, round(radius, 1)))
        top = (
            x[self.at[int(drawn["layer"].map(path.weighted_layers.index).argmax())]] if self.at else self.left
        )
        self.score = min(max(top, 110), self.width - 110), 16
        points = {("neuron", row): node[:2] for row, node in zip(drawn.index, self.nodes)}
        points |= {("input", position): (across, self.foot) for position, across in x.items()}
        self.synapses = _curves(points | {SCORE: self.score}, drawn["effect"].tolist(), synapses)

    def _columns(
        self, positions: Positions, cells: Mapping[tuple[str, int], int]
    ) -> tuple[list[Column], dict[int, float]]:
        """A short text is shown whole. Else only the neurons' positions are, and a text's strongest."""
        content = np.array([each.is_content for each in positions.all])
        sizes, pictured = np.abs(positions.effects) * content, any(each.box for each in positions.all)
        shown = set(self.at)
        if not pictured:
            most = _SHORT if content.sum() <= _SHORT else _INPUTS_DRAWN
            shown |= {i for i in np.argsort(-sizes, kind="stable")[:most].tolist() if content[i]}
        numbers: list[int | None] = []
        for number in sorted(shown) or [len(content) - 1]:
            before = max(filter(None, numbers), default=0) + 1 if numbers else 0
            numbers += [None] * bool(not pictured and content[before:number].any()) + [number]
        widths = np.array([_width(positions, number, cells) for number in numbers], float)
        widths += max(_WIDTH - self.left - widths.sum(), 0) / len(widths)
        centres = (self.left + widths.cumsum() - widths / 2).round(1).tolist()
        levels = (positions.effects / (sizes.max() or 1)).clip(-1, 1)
        columns = [
            Column(None, x, width, 0) if n is None else Column(positions.all[n], x, width, levels[n])
            for n, x, width in zip(numbers, centres, widths.round(1).tolist())
        ]
        return columns, {number: x for number, x in zip(numbers, centres) if number is not None}


def _width(positions: Positions, number: int | None, cells: Mapping[tuple[str, int], int]) -> int:
    if number is None:
        return 14
    position = positions.all[number]
    fullest = max((count for (_, at), count in cells.items() if at == number), default=0)
    label = 38 if position.box else 10 + 7 * min(len(position.label.strip()), 14)
    return max(label, _PITCH * min(fullest, _ACROSS) + 4)


def _curves(
    points: Mapping[End, tuple[float, float]],
    effects: Sequence[float],
    synapses: Mapping[tuple[End, End], float],
) -> list[Synapse]:
    """Each node's strongest synapses and some weaker ones, the thinnest first. ``points`` starts with the neurons."""
    neurons = len(effects)
    numbers, at = {end: number for number, end in enumerate(points)}, list(points.values())
    edges = [
        Edge(numbers[source], numbers[target], value, "")
        for (source, target), value in synapses.items()
        if source in numbers and target in numbers and value
    ]
    edges.sort(key=lambda edge: -abs(edge.weight))
    strong = set(strongest(edges, 2 * neurons + 10))
    widest, found = abs(edges[min(2, len(edges) - 1)].weight) if edges else 1, []
    leading = {
        edge.source
        for edge in edges
        if edge.source >= neurons or abs(edge.weight) > abs(effects[edge.source]) / 50
    }
    rest = [
        Edge(n, len(at) - 1, effect, "rest") for n, effect in enumerate(effects) if edges and n not in leading
    ]
    for rank, edge in [*enumerate(edges), *enumerate(rest)]:
        if edge in strong or rank < 5 * neurons:
            (x0, y0), (x1, y1) = at[edge.source], at[edge.reader]
            bend = (y0 - y1) / 7 if abs(x0 - x1) < _PITCH else 0  # or it would run behind the nodes between
            bend *= 1 if edge.source % 2 else -1
            curve = f"M{x0} {y0}Q{(x0 + x1) / 2 + bend:.0f} {(y0 + y1) / 2:.0f} {x1} {y1}"
            width = round(0.6 + 4.4 * min(abs(edge.weight) / widest, 1.4) ** 0.8, 1)
            ends = " ".join(str(each) for each in edge[:2] if each < neurons)
            found.append(
                Synapse(curve, 1, edge.weight, ends, False, True)
                if edge.text
                else Synapse(curve, width, edge.weight, ends, edge not in strong)
            )
    return found[::-1]
