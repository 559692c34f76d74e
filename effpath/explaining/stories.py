"""Compute a report's opposite paths, circuits, faithfulness curves, outliers and differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.deletion import deletion_test
from effpath.analysis.faithfulness.measure import faithfulness
from effpath.analysis.faithfulness.trials import Trial
from effpath.analysis.groups.differences import differences
from effpath.analysis.groups.outliers import outliers
from effpath.core.errors import EffpathError
from effpath.core.messages import warn
from effpath.core.models import Model
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.circuits import circuits
from effpath.explaining.explainer import LABEL, Explainer
from effpath.explaining.samples import Samples
from effpath.extraction.extract import extract
from effpath.paths.batch import STANDING_ALONE
from effpath.paths.sample import SamplePaths
from effpath.paths.unit_layers import unit_layers
from effpath.report.content import Content
from effpath.report.samples import rows_with_stories
from effpath.sources.data import Data

#: How many samples give the class circuits and the units' means, and how many are tested.
_FOR_CLASSES, _FOR_MEANS, _FOR_TESTS = 64, 32, 8
_SHARES = (0.001, 0.005, 0.02, 0.1)
_MOST_POSITIONS = 2**21
_NODES_DRAWN = 40
#: A confident transformer is saturated, so that one gradient says little.
_STEPS_WITH_ATTENTION = 5


class Told(NamedTuple):
    """Some paths with their inputs, as one batch."""

    paths: SamplePaths
    x: Any
    baseline: Any = None

    @property
    def question(self) -> dict[str, Any]:
        paths, origin = self.paths, self.paths.batches[0].origin
        return {
            "target": paths.targets,
            "against": paths.column("against") if origin.against == "chosen" else origin.against,
            "task": origin.task,
            "positions": None if paths[0].position is None else paths.positions[:, None],
        }

    def opposite(self, model: Model) -> SamplePaths:
        """What spoke against each score."""
        return extract(
            model, self.x, select=self.paths.batches[0].origin.select, direction=-1, **self.question
        )

    def circuits(self, model: Model, reference: Any, steps: int = 1) -> Circuits:
        """The circuit of each score. A report draws only a transformer's edges."""
        return circuits(
            model,
            self.x,
            reference=reference,
            baseline=self.baseline,
            steps=steps,
            edges=_NODES_DRAWN if _has_attention(self.paths) else False,
            by_position=_mapped(self.paths, reference),
            class_names=self.paths.class_names,
            **self.question,
        )


def with_groups(content: Content) -> Content:
    if content.classes is not None:
        content = _with(content, "outliers", lambda: outliers(content.paths))
    if content.other is not None:
        content = _with(content, "differences", lambda: differences(content.paths, content.other))
    return content


def with_stories(content: Content, explainer: Explainer, sets: Sequence[Samples | None]) -> Content:
    """Add what takes more passes of the model: for the samples whose story the page tells, and for its tests."""
    data = sets[0]
    if not isinstance(data, Data):
        return content
    model, bar = explainer.loaded, explainer.bar
    told = [
        batch
        for samples, shown, rows in zip(sets, content.sets, rows_with_stories(content))
        if isinstance(samples, Data)
        for batch in batches_of(explainer, samples, shown.paths[rows])
    ]
    if explainer.reference is None and explainer.baseline is None and len(data.samples) > 1:
        explainer = replace(explainer, reference=data.drawn(_FOR_MEANS))
    steps = _STEPS_WITH_ATTENTION if _has_attention(content.paths) else 1
    two_sided = explainer.against is not None or explainer.task in STANDING_ALONE

    def opposite() -> SamplePaths:
        return sum((each.opposite(model) for each in bar(told, "maps")), SamplePaths())

    def of_samples() -> Circuits:
        nonlocal explainer
        explainer = explainer.with_means()
        return sum(
            (each.circuits(model, explainer.reference, steps) for each in bar(told, "circuits")), Circuits([])
        )

    def of_classes() -> ClassCircuits:
        against = explainer.against if isinstance(explainer.against, str | None) else "rest"
        mine = replace(explainer, target=LABEL if data.labelled else None, against=against)
        mine, some = mine.drawn(data, _FOR_CLASSES)
        return mine.class_circuits(some, steps=steps)

    if two_sided:
        content = _with(content, "opposite", opposite)
    content = _with(content, "circuits", of_samples)
    if content.circuits is None:
        return content
    if content.classes is not None and explainer.task == "classification":
        content = _with(content, "class_circuits", of_classes)
    tested = _to_test(explainer, data, content.paths)
    stand_ins: dict[str, Any] = {"baseline": tested.baseline, "reference": explainer.reference}

    def of_units() -> Faithfulness:
        found = circuits(model, tested.x, steps=steps, edges=False, **stand_ins, **tested.question)
        return faithfulness(model, tested.x, found, shares=_SHARES, batch_size=data.batch_size, **stand_ins)

    def of_maps() -> Trial:
        sides = tested.opposite(model) if content.opposite is not None else None
        return deletion_test(
            model, tested.x, tested.paths, opposite=sides, batch_size=data.batch_size, **stand_ins
        )

    for field, test in bar([("faithfulness", of_units), ("deletion", of_maps)], "tests"):
        content = _with(content, field, test)
    return content


def _to_test(explainer: Explainer, data: Data, known: SamplePaths) -> Told:
    """A few samples, drawn at random, with a path each."""
    explainer, some = explainer.drawn(replace(data, batch_size=_FOR_TESTS), _FOR_TESTS)

    def batches(paths: SamplePaths) -> list[Told]:
        rows = {str(name): row for row, name in enumerate(paths.ids)}
        wanted = (str(some.samples.source.ids[row]) for row in some.samples.rows)
        return list(batches_of(explainer, some, paths[[rows[name] for name in wanted if name in rows]]))

    if len(found := batches(known)) != 1:  # texts have to be padded alike
        found = batches(explainer.paths(some)[0]) or list(batches_of(explainer, data, known[:1]))
    return found[0]


def _with(content: Content, field: str, compute: Callable[[], Any]) -> Content:
    """A model or a selection that rules out one part of the report still gets the others."""
    try:
        return replace(content, **{field: compute()})
    except (EffpathError, ValueError) as error:
        warn(message := f"the report has no {field.replace('_', ' ')}. {error}")
        return replace(content, notes=[*content.notes, f"T{message[1:]}"])


def _has_attention(paths: SamplePaths) -> bool:
    return any(layer.kind == "attention" for layer in paths[0].layer_table)


def _mapped(paths: SamplePaths, reference: Any) -> list[str]:
    """The layers whose effects are kept by position, to show where a unit looks: the last, as many as fit."""
    layers = unit_layers(paths[0].layer_table)
    layers.popitem()  # the one that makes the scores has no effects
    known = layers if reference is None else reference.means
    names = [name for name in reversed(layers) if name in known and math.prod(layers[name].grid) > 1]
    sizes = accumulate(layers[name].units * math.prod(layers[name].grid) for name in names)
    return [name for name, size in zip(names, sizes) if size <= _MOST_POSITIONS]


def batches_of(explainer: Explainer, data: Data, paths: SamplePaths) -> Iterator[Told]:
    """A text is padded as it was, since a report knows it by its digest."""
    places = {str(data.samples.source.ids[row]): place for place, row in enumerate(data.samples.rows)}

    def length(path: Any) -> int:
        return len(path.tokens or ())

    def inputs(source: Data | None, some: list[Any]) -> Any:
        if source is None:
            return None
        rows = source.samples.__getitems__([places[str(path.id)] for path in some])
        return source.samples.stack([each.x for each in rows], length(some[0]))

    for _, group in groupby(sorted(paths, key=length), length):
        alike = list(group)
        for low in range(0, len(alike), data.batch_size):
            some = alike[low : low + data.batch_size]
            yield Told(
                SamplePaths.of(some), inputs(explainer.answered(data), some), inputs(explainer.baseline, some)
            )
