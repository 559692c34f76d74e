"""Why the model said what it said of one sample: the map, the decisive units, and how they connect."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from effpath.effects.circuit import Circuit
from effpath.kernels.jit import Array
from effpath.paths.maps import evidence_map
from effpath.paths.sample import SamplePath
from effpath.paths.tokens import words
from effpath.paths.unit_layers import PathUnitLayer, UnitId
from effpath.report import pictures
from effpath.report.graph_layout import Drawing
from effpath.report.graphs import SIZES, circuit_graphs, path_graphs
from effpath.report.pictures import Map, Picture
from effpath.report.questions import EffectWording, QuestionWording, question_of
from effpath.report.unit_flows import UnitFlows
from effpath.report.units import Excerpt, ShownUnits, UnitName
from effpath.trace.graph import ENDS

DECISIVE = 10
EXCERPTS = 4
_AGAINST = 2
_ENOUGH = 5  # samples of a class, to say what is usual for it
_MOST_COLUMNS = 48
_WALKED_TRANSFORMER = (
    "On a transformer, this map of the paper's walk often has the wrong sign. Use a relevance path: "
    "select=effpath.Relevance()."
)


@dataclass(frozen=True)
class TopUnit:
    """One of the units that matter most."""

    name: UnitName
    value: float
    """Its effect or, with no circuit, the share of the path that passes through it."""
    excerpts: list[Excerpt]
    where: Map | None
    usual: float
    """The share of the explained class's paths that pass through it."""


class Grid(NamedTuple):
    """A table of shaded cells, with a row for each attention step."""

    columns: list[str]
    values: list[list[float]]
    largest: float

    @property
    def pattern(self) -> str:
        """A format that gives the largest value two or three digits."""
        return f".{max(0, 1 - math.floor(math.log10(self.largest / 2)))}f"


@dataclass(frozen=True)
class Story:
    question: QuestionWording
    picture: Picture | None
    text: str | None
    maps: list[tuple[QuestionWording, Map | None]]
    """The path's own, and then the runner-up's."""
    estimate: EffectWording | None
    """What the units' effects are of. None if they are ranked by the path."""
    heads: Grid | None
    decisive: list[TopUnit] = field(default_factory=list)
    graphs: dict[int, Drawing] = field(default_factory=dict)
    graph_of_circuit: bool = False
    tokens: Grid | None = None
    map_caution: str | None = None
    attribution: Any = None
    """A relevance path's graph and neurons, which take the place of ``decisive`` and ``graphs``."""

    @property
    def top_units(self) -> list[tuple[UnitId, float]]:
        """Each with its effect or, with neither a circuit nor a relevance path, its share of the path."""
        if self.attribution:
            return [(each.name.id, each.effect) for each in self.attribution.neurons]
        return [(each.name.id, each.value) for each in self.decisive]


def path_story(
    path: SamplePath,
    units: ShownUnits,
    circuit: Circuit | None,
    opposite: SamplePath | None,
    runner_up: SamplePath | None = None,
    sizes: Sequence[int] = SIZES,
) -> Story:
    flows, question, key = (
        UnitFlows(path),
        question_of(path, units.class_name),
        int(path.batch.samples.key[path.row]),
    )
    inner = {name: each for name, each in flows.through.items() if not _makes_scores(flows.units[name], path)}
    values = inner if circuit is None else _effects(circuit)
    other_side = None if opposite is None else UnitFlows(opposite)
    chosen, picture = _deciding(values), units.picture_store.thumbnail(path.thumbnail)
    where = _where_they_look(chosen, path, flows)
    if circuit is not None and (off_path := [unit for unit in chosen if unit not in where]):
        where |= {unit: _by_position(unit, circuit, path, flows.units) for unit in off_path}
        where |= {} if other_side is None else _where_they_look(off_path, path, other_side)
    decisive = _described(chosen, values, where, units, key, path.target)
    of_circuit = circuit is not None and circuit.edges is not None and bool(units.heads)
    if circuit is not None and of_circuit:
        graphs = circuit_graphs(circuit, units, question.target, sizes)
    else:
        on_path = {
            name: each.clip(min=0) * (inner[name] > 0) for name, each in values.items() if name in inner
        }
        graphs = path_graphs(flows, ranked(on_path, max(sizes)), units, picture, question.target, key, sizes)
    maps = [(question, _signed_map(path, opposite, question.hue))]
    if (
        runner_up is not None and path.batch.origin.classes > 2
    ):  # of two, it is the same question turned around
        second = _signed_map(runner_up, None, 1)
        maps.append((question_of(runner_up, units.class_name), second))
    return Story(
        question=question,
        picture=picture,
        text=pictures.text(path.tokens),
        maps=maps,
        estimate=None if circuit is None else EffectWording.of(circuit),
        decisive=decisive,
        graphs=graphs,
        graph_of_circuit=of_circuit,
        heads=_heads(values, units),
        tokens=_tokens_read(path, flows),
        map_caution=_WALKED_TRANSFORMER
        if any(each.kind == "head" for each in flows.units.values())
        else None,
    )


def circuit_story(circuit: Circuit, units: ShownUnits, sizes: Sequence[int]) -> Story:
    """For a circuit with no path beside it, such as that of a class."""
    values, question = _effects(circuit), QuestionWording.of_circuit(circuit)
    chosen = _deciding(values)
    where = {unit: _by_position(unit, circuit, None, {}) for unit in chosen}
    decisive = _described(chosen, values, where, units, circuit.key, circuit.target)
    graphs = {} if circuit.edges is None else circuit_graphs(circuit, units, question.target, sizes)
    estimate, heads = EffectWording.of(circuit), _heads(values, units)
    return Story(question, None, None, [], estimate, heads, decisive, graphs, graph_of_circuit=True)


def ranked(values: Mapping[str, Array], most: int) -> list[UnitId]:
    """The units of largest absolute value, of those that have any."""
    names, starts = list(values), np.cumsum([0, *map(len, values.values())])
    size = np.abs(np.concatenate([[], *values.values()]))
    best = np.argsort(-size, kind="stable")[: min(most, np.count_nonzero(size))]
    layer = starts.searchsorted(best, "right") - 1
    return [UnitId(names[i], number) for i, number in zip(layer, (best - starts[layer]).tolist())]


def _effects(circuit: Circuit) -> dict[str, Array]:
    return {name: circuit.effects(name) for name in circuit.layers}


def _makes_scores(layer: PathUnitLayer, path: SamplePath) -> bool:
    """All of a path passes through its target's own channel, which says nothing."""
    last = path.layer_table.weighted[-1:] == (layer.layer.name,)
    return last and layer.units == (1 if path.batch.single_logit else path.batch.origin.classes)


def decisive_units(circuit: Circuit) -> list[UnitId]:
    return _deciding(_effects(circuit))


def _deciding(values: Mapping[str, Array]) -> list[UnitId]:
    """Those that speak most for the score, and then a few that speak most against it."""
    against = ranked({name: each.clip(max=0) for name, each in values.items()}, DECISIVE)
    favour = ranked(
        {name: each.clip(min=0) for name, each in values.items()}, DECISIVE - len(against[:_AGAINST])
    )
    return (favour + against)[:DECISIVE]


def _described(
    chosen: list[UnitId],
    values: Mapping[str, Array],
    where: Mapping[UnitId, Map | None],
    units: ShownUnits,
    key: int,
    target: Any,
) -> list[TopUnit]:
    found = []
    for unit in chosen:
        use, value = units.use(unit.layer), float(values[unit.layer][unit.number])
        usual = (
            float(use[target][unit.number])
            if target in use and units.counted(target) >= _ENOUGH
            else math.nan
        )
        found.append(
            TopUnit(units.name(unit), value, units.excerpts(unit, EXCERPTS, key), where.get(unit), usual)
        )
    return found


def _signed_map(path: SamplePath, opposite: SamplePath | None, hue: int) -> Map | None:
    if not any(layer.kind in ENDS for layer in path.layer_table):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "On a transformer")  # the story says so, beside the map
        evidence = evidence_map(path, opposite)
    return pictures.signed_map(evidence, path.thumbnail, path.tokens, hue)


def _where_they_look(chosen: list[UnitId], path: SamplePath, flows: UnitFlows) -> dict[UnitId, Map | None]:
    """For those on the path, their own positions or else where in the input their part of the path ends."""
    found = {
        unit: _placed(flows.places(*unit), flows.units[unit.layer], path)
        for unit in chosen
        if flows.share(unit)
    }
    placeless = [unit for unit, values in found.items() if values is None]
    found |= dict(zip(placeless, flows.origins(placeless)))
    return {
        unit: pictures.spotlight(each, path.thumbnail, path.tokens)
        for unit, each in found.items()
        if each is not None
    }


def _placed(values: Array, layer: PathUnitLayer, path: SamplePath) -> Array | None:
    """Values over a layer's grid, as values over the sample's tokens or picture."""
    if path.tokens is not None:
        return values if layer.grid == (len(path.tokens),) else None
    shape = (1, 1) if path.thumbnail is None or not path.thumbnail.size else path.thumbnail.shape
    if (tiling := layer.over_picture(shape[1] / shape[0])) is None:
        return None
    plane = values.ravel()[tiling[0] :].reshape(tiling[1:])
    return plane if plane.any() else None


def _by_position(
    unit: UnitId, circuit: Circuit, path: SamplePath | None, layers: Mapping[str, PathUnitLayer]
) -> Map | None:
    """Two axes are a picture's rows and columns, unless attention may have cut it into windows."""
    if unit.layer not in circuit.by_position:
        return None
    effects = circuit.by_position[unit.layer][unit.number]
    effects = (effects * np.sign(effects.sum())).clip(min=0)
    picture, tokens = (None, None) if path is None else (path.thumbnail, path.tokens)
    layer = layers.get(unit.layer)
    if path is not None and layer is not None and layer.kind == "channel" and layer.grid == effects.shape:
        placed = _placed(effects, layer, path)
    elif effects.ndim == 2:
        attends = any(each.kind == "head" for each in circuit.units) or circuit.settings.own_layers
        placed = None if attends else effects
    else:
        placed = effects if effects.shape == (len(tokens or ()),) else None
    return None if placed is None else pictures.spotlight(placed, picture, tokens)


def _grid(columns: list[str], rows: list[Array]) -> Grid | None:
    largest = max((float(np.abs(row).max(initial=0)) for row in rows), default=0)
    return Grid(columns, [row.tolist() for row in rows], largest) if largest else None


def head_effects(circuit: Circuit, units: ShownUnits) -> Grid | None:
    return _heads(_effects(circuit), units)


def _heads(values: Mapping[str, Array], units: ShownUnits) -> Grid | None:
    if not set(units.heads) <= set(values):
        return None
    rows = [values[name] for name in units.heads]
    return _grid(list(map(str, range(max(map(len, rows), default=0)))), rows)


def _tokens_read(path: SamplePath, flows: UnitFlows) -> Grid | None:
    """For each attention step, the share of the path that its heads take from each token."""
    steps = [layer for layer in flows.units.values() if layer.kind == "head"]
    if not steps or path.tokens is None or any(layer.grid != (len(path.tokens),) for layer in steps):
        return None
    text, read = words(path.tokens), np.array([flows.places(each.layer.name) for each in steps])
    shown = np.flatnonzero([bool(word) for word in text])
    shown = np.sort(shown[np.argsort(-read[:, shown].sum(0), kind="stable")[:_MOST_COLUMNS]])
    return _grid([text[i].strip() for i in shown], list(read[:, shown]))
