"""The data of the page's unit browser, which its script draws."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.counts import Group
from effpath.paths.unit_layers import UnitId
from effpath.report.findings import Findings
from effpath.report.stories import Story, ranked
from effpath.report.units import ShownUnits

MOST_UNITS = 5000
_MOST_CLASSES = 10
_MOST_WORDS = 150_000


def unit_browser(
    findings: Findings, units: ShownUnits, stories: Mapping[str, Story], room: int
) -> dict[str, Any]:
    """Every unit that the page mentions, and as many of each layer's most used as ``MOST_UNITS`` allows.

    It takes ``room`` bytes at most, with the pictures that it adds to the picture_store.
    """
    wanted: dict[str, set[int]] = defaultdict(set)
    for unit in units.mentioned:
        wanted[unit.layer].add(unit.number)
    decides = defaultdict(list)
    for key, story in stories.items():
        for unit, value in story.top_units:
            decides[unit].append([key, _short(value), bool(story.estimate or story.attribution)])
    rows, class_circuits = (
        {group: row for row, group in enumerate(findings.groups)},
        findings.content.class_circuits,
    )
    layers: dict[str, list[dict[str, Any]]] = {}
    sources, left_out = _Sources(units), 0
    for name in dict.fromkeys([*units.layers, *wanted]):
        use = _ByClass(dict(sorted(units.use(name).items(), key=lambda item: -units.counted(item[0]))), rows)
        effects = _ByClass(
            {g: c.effects(name) for g, c in (class_circuits or {}).items() if name in c.layers}, rows
        )
        known = units.examples.rows[name].unit if name in units.examples.rows else np.empty(0, int)
        interest = use.largest if len(use.largest) else np.bincount(known).astype(float)
        numbers = [each.number for each in ranked({name: interest}, max(8, MOST_UNITS // len(units.layers)))]
        numbers += sorted(wanted[name] - set(numbers))
        left_out += len(set(np.flatnonzero(interest).tolist()) - set(numbers))
        layers[name] = [
            {
                "number": n,
                "use": use.top(n),
                "users": use.count(n),
                "effects": effects.top(n),
                "decides": decides.get(UnitId(name, n), []),
            }
            for n in numbers
        ]
    for turn in range(
        max(map(len, layers.values()), default=0)
    ):  # while there is room, each layer gets its share
        for name, entries in layers.items():
            for entry in entries[turn : turn + 1]:
                entry["examples"] = sources.examples(UnitId(name, entry["number"]))
    listed = sources.listed(findings)
    units.room = room - len(json.dumps([layers, listed], separators=(",", ":"))) - 40 * len(listed)
    for source, digest in zip(listed, sources.numbers):
        source["picture"] = units.picture(digest)
    return {
        "layers": {name: entries for name, entries in layers.items() if entries},
        "heads": units.heads,
        "neurons": units.neurons,
        "classes": findings.names,
        "sources": listed,
        "left_out": left_out,
    }


class _ByClass:
    """A number for each class and unit of one layer."""

    def __init__(self, values: Mapping[Group, Array], rows: Mapping[Group, int]) -> None:
        self._rows = [rows[group] for group in values if group in rows]
        self._table = np.array([each for group, each in values.items() if group in rows])
        self.largest = np.abs(self._table).max(0) if self._rows else np.empty(0)

    def count(self, unit: int) -> int:
        return int(np.count_nonzero(self._table[:, unit])) if self._rows else 0

    def top(self, unit: int) -> list[list[float]]:
        """Pairs of a class's row and its number, the largest first."""
        if not self._rows:
            return []
        column = self._table[:, unit]
        order = np.argsort(-np.abs(column), kind="stable")[: min(_MOST_CLASSES, np.count_nonzero(column))]
        return [[self._rows[i], _short(column[i])] for i in order]


class _Sources:
    """The samples that are examples, numbered as they are first needed."""

    def __init__(self, units: ShownUnits) -> None:
        self._units, self.numbers = units, dict[int, int]()

    def examples(self, unit: UnitId) -> list[list[float]]:
        return [
            [self.numbers.setdefault(key, len(self.numbers)), _short(strength), place, *box]
            for key, strength, place, box in self._units.rows(unit)
        ]

    def listed(self, findings: Findings) -> list[dict[str, Any]]:
        found, room = [], _MOST_WORDS
        for key in self.numbers:
            source, words = self._units.examples.sources[key], self._units.words(key)
            room -= len(words or ())
            label = None if source.label is None else findings.name(source.label)
            found.append({"id": source.id, "label": label, "words": words if room > 0 else None})
        return found


def _short(value: float) -> float:
    return float(f"{value:.3g}")
