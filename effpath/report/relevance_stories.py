"""The story of a relevance path: its maps, its graph, and what is known of each neuron in the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from effpath.analysis.faithfulness.neurons import Neuron
from effpath.effects.circuit import Circuit
from effpath.paths.sample import SamplePath
from effpath.paths.unit_layers import UnitId
from effpath.report import pictures
from effpath.report.content import Content, identity, opened
from effpath.report.findings import Findings
from effpath.report.neuron_graph import SCORE, End, NeuronGraph, layer_names, neurons_drawn, synapses_of
from effpath.report.pictures import Map, Marker
from effpath.report.positions import Position, Positions
from effpath.report.questions import EffectWording, QuestionWording, question_of
from effpath.report.samples import story_samples
from effpath.report.stories import Story, decisive_units, head_effects
from effpath.report.units import Excerpt, ShownUnits, UnitName

if TYPE_CHECKING:
    import pandas as pd

_EXCERPTS, _SYNAPSES, _TOKENS = 6, 4, 6
_FEW_STORIES = 8


class Measured(NamedTuple):
    """A relevance path, with what else is known of its sample."""

    path: SamplePath
    positions: Positions
    size: int
    """How many neurons to draw."""
    circuit: Circuit | None
    replaced: Mapping[Neuron, float]
    is_whole_answer: bool = False


def measured_for(findings: Findings, sample: tuple[int, int], stories: int) -> Measured | None:
    """For a sample as (side, row), on a page of so many stories. None if it has no relevance path."""
    (side, row), content = sample, findings.content
    path = findings.relevance.get(sample) or findings.sets[side].paths[row]
    if not path.layer_table.by_relevance:
        return None
    answer, markers = (None, ()) if side else (content.answer_of(row), content.markers.get(row, ()))
    positions, size = (
        Positions(path, answer.tokens if answer else (), markers),
        30 if stories <= _FEW_STORIES else 16,
    )
    return Measured(
        path,
        positions,
        size,
        findings.circuits.get(sample),
        content.replaced.get(identity(path), {}),
        bool(answer and answer.whole == row),
    )


def drawn_tables(content: Content) -> dict[tuple[int, int], pd.DataFrame]:
    """By side and row, the neurons that the page draws of each relevance path."""
    with opened(content) as given:
        samples = story_samples(findings := Findings(given))
        found = {sample: measured_for(findings, sample, len(samples)) for sample in samples}
        return {sample: neurons_drawn(*each[:3]) for sample, each in found.items() if each}


class Link(NamedTuple):
    """The other end of a synapse."""

    text: str
    contribution: float
    number: int | None
    """Its place among the neurons of the graph."""


@dataclass(frozen=True)
class ShownNeuron:
    name: UnitName
    layer: str
    position: Position
    value: float
    stand_in: float
    effect: float
    lost: float | None
    """What the score really lost when this neuron alone was replaced."""
    excerpts: list[Excerpt]
    promotes: list[str]
    suppresses: list[str]
    sources: list[Link]
    targets: list[Link]
    left_out: float
    """The part of its effect that goes to neurons off the path, or to those whose synapses were not measured."""


@dataclass(frozen=True)
class Attribution:
    graph: NeuronGraph
    neurons: list[ShownNeuron]
    critical: int
    share: float
    """Of the critical neurons' absolute effects, that of those in the graph."""
    stand_in: str

    @property
    def confirmed(self) -> float:
        """What replacing neurons one at a time did to the score, over what was estimated. 1 if none was."""
        pairs = [(each.lost, each.effect) for each in self.neurons if each.lost is not None]
        real = sum(lost * np.sign(effect) for lost, effect in pairs)
        return real / sum(abs(effect) for _, effect in pairs) if pairs else 1


def units_to_describe(content: Content) -> pd.DataFrame:
    """The neurons that the page draws or, with none, the decisive units with few examples in the class paths."""
    import pandas as pd

    if tables := drawn_tables(content):
        return pd.concat(tables.values())
    stored = content.classes and content.classes.counts.examples()
    circuits = [*(content.circuits or ()), *(content.class_circuits or {}).values()]
    lacking = [
        unit
        for unit in dict.fromkeys(unit for circuit in circuits for unit in decisive_units(circuit))
        if not stored
        or unit.layer not in stored.rows
        or len(stored.rows[unit.layer].of_unit(unit.number).key) < 3
    ]
    return pd.DataFrame(lacking, columns=["layer", "unit"])


def relevance_story(measured: Measured, units: ShownUnits) -> Story:
    path, positions, size = measured[:3]
    question = (
        QuestionWording.of_answer(path.score)
        if measured.is_whole_answer
        else question_of(path, units.class_name)
    )
    table, drawn, synapses = path.table(), neurons_drawn(path, positions, size), synapses_of(path, positions)
    graph, names = NeuronGraph(path, drawn, positions, synapses), layer_names(path.weighted_layers)
    numbers = {("neuron", row): number for number, row in enumerate(drawn.index)}
    incoming, outgoing = defaultdict(list), defaultdict(list)
    for (source, target), value in sorted(synapses.items(), key=lambda item: -abs(item[1])):
        incoming[target].append((source, value))
        outgoing[source].append((target, value))

    def link(end: End, contribution: float) -> Link:
        if end == SCORE:
            return Link("the score", contribution, None)
        if end[0] == "input":
            return Link(f"input {_where(positions.all[end[1]])}", contribution, None)
        layer, unit, place = (table[name].iat[end[1]] for name in ("layer", "unit", "position"))
        position = positions.all[positions.of(layer, np.array([place]))[0]]
        return Link(f"{names[layer]} · {unit} {_where(position)}", contribution, numbers.get(end))

    neurons = []
    for row, at in zip(drawn.itertuples(), graph.at):
        unit, end = UnitId(row.layer, int(row.unit)), ("neuron", row.Index)
        least = abs(row.effect) / 200
        promotes, suppresses = units.lens(unit, row.value - row.stand_in)
        neurons.append(
            ShownNeuron(
                name=units.name(unit),
                layer=names[row.layer],
                position=positions.all[at],
                value=row.value,
                stand_in=row.stand_in,
                effect=row.effect,
                lost=measured.replaced.get((row.layer, row.unit, row.position)),
                excerpts=units.excerpts(unit, _EXCERPTS, path.key),
                promotes=promotes[:_TOKENS],
                suppresses=suppresses[:_TOKENS],
                sources=[link(*each) for each in incoming[end][:_SYNAPSES] if abs(each[1]) > least],
                targets=[link(*each) for each in outgoing[end][:_SYNAPSES] if abs(each[1]) > least],
                left_out=row.effect - sum(value for _, value in outgoing[end]),
            )
        )
    share = float(drawn["effect"].abs().sum() / (table["effect"].abs().sum() or 1))
    circuit = measured.circuit
    return Story(
        question=question,
        picture=units.picture_store.thumbnail(path.thumbnail),
        text=pictures.text(path.tokens),
        maps=[(question, _map(path, positions, question.hue))],
        estimate=None if circuit is None else EffectWording.of(circuit),
        heads=None if circuit is None else head_effects(circuit, units),
        attribution=Attribution(graph, neurons, len(table), share, path.batch.origin.stand_in or "zero"),
    )


def _where(position: Position) -> str:
    label = position.label.strip()
    return f"at {label}" if position.box else f"“{label}”" if position.is_content else f"({label})"


def _map(path: SamplePath, positions: Positions, hue: int) -> Map | None:
    """Tokens and features show their effects as they are. An encoder-decoder's answer follows its source."""
    if not path.input_layers:
        return None
    if (effects := path.input_effects()).ndim > 1:
        return pictures.signed_map(path.input_map(signed=True), path.thumbnail, None, hue)
    if path.layer_table[0].kind != "embedding":
        found = pictures.signed_map(effects, path.thumbnail, path.tokens, hue)
        return found and replace(found, of_effects=True)
    read = positions.all[:-1]
    if path.position is not None and path.batch.origin.task == "next-token":
        read = read[: path.position + 1 + (effects.size if len(read) > effects.size else 0)]
    labels = [each.label if each.is_content else Marker(each.label) for each in read]
    return Map(tokens=pictures.shaded_words(positions.effects, labels), of_effects=True)
