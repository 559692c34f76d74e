"""Testing relevance paths: their neurons are replaced at their own positions, together or one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from effpath.analysis.faithfulness.rankings import JudgedExplanation, found_again
from effpath.analysis.faithfulness.trials import Choices, ScoredBatch, TrialPlan
from effpath.capture.running import evaluating
from effpath.core.models import Model
from effpath.core.selection import Relevance
from effpath.effects.passes import Pass
from effpath.effects.unit_set import LayerUnits, UnitSet
from effpath.paths.sample import SamplePath
from effpath.walk.request import Request

if TYPE_CHECKING:
    import pandas as pd

Neuron = tuple[str, int, int]
"""A layer, a channel and a position."""


class NeuronRankings:
    """The neurons that raise each sample's score, and those of its controls.

    A random neuron lies in the same layer and at the same position as the one that it takes the place of.
    """

    def __init__(self, paths: Sequence[SamplePath], names: Sequence[str], seed: int) -> None:
        self._paths, self._names, self._generator = paths, names, np.random.default_rng(seed)
        self._tables = {"ranked": self._raising(paths)}
        self.size = max(int(each.table()["layer"].isin(names).sum()) for each in paths)
        self.most = max(1, *map(len, self._tables["ranked"]))

    def _raising(self, paths: Sequence[SamplePath], sign: int = 1) -> list[pd.DataFrame]:
        tables = (each.table() for each in paths)
        return [each[(sign * each["effect"] > 0) & each["layer"].isin(self._names)] for each in tables]

    def add_controls(
        self, parts: Sequence[ScoredBatch], settled: Request, wrong: Request, means: Any
    ) -> None:
        select = self._paths[0].select
        assert isinstance(select, Relevance)
        select = replace(select, synapses=False)
        if (
            wrong.direction == -1
            or isinstance(settled.against, Tensor)
            or self._paths[0].batch.origin.classes == 2
        ):
            self._tables["wrong class"] = self._raising(self._paths, -1)
        else:
            self._tables["wrong class"] = self._raising(found_again(parts, wrong, select, means))
        if select != (plain := Relevance(select.neurons, rule="gradient")):
            for part in parts:
                part.by_gradient = found_again([part], settled, plain, means)
            self._tables["gradient"] = self._raising([each for part in parts for each in part.by_gradient])

    def plan(self, counts: Sequence[int], means: Any, wrong: Request) -> TrialPlan:
        return TrialPlan(
            noun="neuron",
            counts=counts,
            rankings=["ranked", "random", *list(self._tables)[1:]],
            ranking=self._ranking,
            intervene=self._intervene,
            direction=np.ones(len(self._paths), int),
            prepare=lambda part: part.patcher.prepare(self._names, part.baseline, means),
            wrong_target=wrong.target.numpy(),
        )

    def _ranking(self, part: ScoredBatch, name: str) -> Callable[[int], Choices]:
        tables = self._tables["ranked" if name == "random" else name][part.span]
        if name == "random":
            sizes = {layer: part.patcher.axes(layer).unit.size for layer in self._names}
            tables = [
                each.assign(unit=self._generator.integers(0, each["layer"].map(sizes).to_numpy(np.int64)))
                for each in tables
            ]
        return lambda count: [each.head(count) for each in tables]

    def _intervene(self, keep: bool, part: ScoredBatch, tables: Choices) -> Pass:
        return part.patcher.replaced([_unit_set(each, self._names if keep else ()) for each in tables], keep)


def _unit_set(table: pd.DataFrame, also: Sequence[str] = ()) -> UnitSet:
    layer, *columns = (table[name].to_numpy() for name in ("layer", "unit", "position"))
    columns.append(table["stand_in"].to_numpy(float))
    names = dict.fromkeys([*also, *layer])
    return UnitSet({name: LayerUnits(*(each[layer == name] for each in columns)) for name in names})


def replaced_alone(
    model: Model, x: Any, paths: Sequence[SamplePath], tables: Sequence[pd.DataFrame], baseline: Any = None
) -> list[dict[Neuron, float]]:
    """For each path, the score that is lost when each neuron of its table alone holds its stand-in.

    It takes one pass of ``x`` for each row of the longest table.
    """
    explanation = JudgedExplanation.of(list(paths))
    found: list[dict[Neuron, float]] = []

    def alone(part: ScoredBatch, rows: Choices) -> Pass:
        return part.patcher.replaced(list(map(_unit_set, rows)), own_stand_ins=True)

    with evaluating(model) as inner:
        for part in explanation.scored_batches(
            inner, x, baseline, None, explanation.request(None, None, None)
        ):
            mine = tables[part.span]
            jobs = [[each.iloc[turn : turn + 1] for each in mine] for turn in range(max(1, *map(len, mine)))]
            lost = part.before.score - part.outcomes(jobs, alone).score
            for table, column in zip(mine, lost.T.tolist()):
                found.append(dict(zip(zip(table["layer"], table["unit"], table["position"]), column)))
    return found
