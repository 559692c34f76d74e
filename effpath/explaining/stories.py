"""Compute a report's relevance and opposite paths, circuits, tests, outliers and differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, cast

from effpath.analysis.describing.descriptions import Descriptions
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.deletion import deletion_test
from effpath.analysis.faithfulness.measure import faithfulness
from effpath.analysis.faithfulness.neurons import Neuron, replaced_alone
from effpath.analysis.faithfulness.rankings import SharedInput
from effpath.analysis.faithfulness.trials import Trial
from effpath.core.errors import EffpathError
from effpath.core.messages import warn
from effpath.core.models import Model
from effpath.core.selection import Relevance, Selection
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.circuits import circuits
from effpath.explaining.describe import describe
from effpath.explaining.explainer import LABEL, Explainer
from effpath.explaining.samples import origin_of
from effpath.extraction.extract import extract
from effpath.paths.batch import STANDING_ALONE
from effpath.paths.sample import SamplePaths
from effpath.paths.unit_layers import unit_layers
from effpath.report.content import Content, Identity, identity
from effpath.report.relevance_stories import drawn_tables, units_to_describe
from effpath.report.samples import rows_with_stories
from effpath.sources.data import Data

#: How many samples give the class circuits, and how many are tested.
_FOR_CLASSES, _FOR_EACH_CLASS, _FOR_TESTS = 64, 16, 8
#: How many samples are searched for a unit's examples, and how many neurons are replaced alone in all stories.
_FOR_EXAMPLES, _FOR_REPLACING = 128, 80
_FEWEST_REPLACED, _MOST_REPLACED = 2, 10
_SHARES = (0.001, 0.005, 0.02, 0.1)
#: Each share takes eight passes of the tested samples.
_SHARES_OF_PATHS = (0.15, 1)
_MOST_POSITIONS = 2**21
_NODES_DRAWN = 40
_STEPS_WITH_ATTENTION = 5


class StoryBatch(NamedTuple):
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
        return extract(model, self.x, select=origin_of(self.paths).select, direction=-1, **self.question)

    def relevance(self, model: Model, select: Relevance, reference: Any) -> SamplePaths:
        """The relevance path of each score, with what is known of its sample."""
        found = extract(
            model, self.x, select=select, reference=reference, baseline=self.baseline, **self.question
        )
        about = {name: self.paths.column(name) for name in ("label", "id", "thumbnail", "tokens")}
        return SamplePaths(
            replace(
                batch, samples=batch.samples._replace(**{name: each[span] for name, each in about.items()})
            )
            for batch, span in found.spans()
        ).annotate(class_names=self.paths.class_names)

    def circuits(self, model: Model, reference: Any, **options: Any) -> Circuits:
        """The circuit of each score. By default it has no edges, and shows where its units look."""
        if "by_position" not in options:
            options["by_position"] = _mapped(self.paths, reference)
        options = {"edges": False} | options | self.question
        names = self.paths.class_names
        return circuits(
            model, self.x, reference=reference, baseline=self.baseline, class_names=names, **options
        )


def with_groups(content: Content) -> Content:
    # scikit-learn and scipy.stats take a second or two to import, which one sample's page is spared.
    from effpath.analysis.groups.differences import differences
    from effpath.analysis.groups.outliers import outliers

    if content.classes is not None:
        content = added(content, "outliers", lambda: outliers(content.paths))
    if content.other is not None:
        content = added(content, "differences", lambda: differences(content.paths, content.other))
    return content


class Stories:
    """What takes more passes of the model: for the samples whose story the page tells, and for its tests."""

    def __init__(
        self, content: Content, explainer: Explainer, sets: Sequence[Any], relevance: Relevance | None
    ) -> None:
        self.explainer, self._content, self._data, self._relevance = explainer, content, sets[0], relevance
        self._model = explainer.loaded
        self._told = [
            batch
            for samples, shown, rows in zip(sets, content.sets, rows_with_stories(content))
            if isinstance(samples, Data)
            for batch in batches_of(explainer, samples, shown.paths[rows])
        ]

    def told(self, brief: bool) -> Content:
        content, explainer = self._content, self.explainer
        examples = self._data if len(self._data.samples) > 1 else explainer.reference
        if self._relevance and not _alike(origin_of(content.paths).select, self._relevance):
            content = added(content, "relevance", self._by_relevance)
            self._relevance = content.relevance and self._relevance
        if self._relevance:  # with the rule that was chosen
            self._relevance = cast(Relevance, origin_of(content.relevance or content.paths).select)
        if brief:
            return content
        self._two_sided = not self._relevance and (
            explainer.against is not None or explainer.task in STANDING_ALONE
        )
        if self._two_sided:
            content = added(content, "opposite", self._opposite)
        content = added(content, "circuits", self._circuits)
        if (
            content.circuits is not None
            and content.classes is not None
            and explainer.task == "classification"
        ):
            content = added(content, "class_circuits", self._class_circuits)
        if content.circuits is not None or self._relevance:
            tests = {"faithfulness": self._faithfulness, "deletion": self._deletion}
            for field, test in tests.items():
                with explainer.stage(f"{field} test"):
                    content = added(content, field, test)
        if self._relevance:
            content = added(content, "replaced", partial(self._replaced, content))
        if isinstance(examples, Data) and len(examples.samples) > 1:
            content = added(content, "descriptions", partial(self._descriptions, content, examples))
        return content

    @property
    def _means(self) -> Any:
        self.explainer = self.explainer.with_means()
        return self.explainer.reference

    @property
    def _gradients(self) -> dict[str, Any]:
        """A confident transformer is saturated, so that one plain gradient says little."""
        if self._relevance:
            return {"rule": self._relevance.rule}
        return {"steps": _STEPS_WITH_ATTENTION if _has_attention(self._content.paths) else 1}

    def _each(self, title: str) -> Iterable[StoryBatch]:
        return self.explainer.bar(self._told, title)

    def _by_relevance(self) -> SamplePaths:
        assert self._relevance
        found = (
            each.relevance(self._model, self._relevance, self._means) for each in self._each("relevance")
        )
        return sum(found, SamplePaths())

    def _opposite(self) -> SamplePaths:
        return sum((each.opposite(self._model) for each in self._each("maps")), SamplePaths())

    def _circuits(self) -> Circuits:
        """Beside a relevance path they give only a table of heads. Else a transformer's graph is drawn from them."""
        options = self._gradients
        if self._relevance:
            options["by_position"] = False
        elif _has_attention(self._content.paths):
            options["edges"] = _NODES_DRAWN
        found = (each.circuits(self._model, self._means, **options) for each in self._each("circuits"))
        return sum(found, Circuits([]))

    def _class_circuits(self) -> ClassCircuits:
        against = self.explainer.against if isinstance(self.explainer.against, str | None) else "rest"
        explainer = replace(self.explainer, target=LABEL if self._data.labelled else None, against=against)
        met = int((self._content.classes.samples > 0).sum())
        most = min(_FOR_CLASSES, _FOR_EACH_CLASS * met) if self._relevance else _FOR_CLASSES
        explainer, some = explainer.drawn(self._data, most)
        return explainer.class_circuits(some, **self._gradients)

    @cached_property
    def _tested(self) -> StoryBatch:
        told = _to_test(self.explainer, self._data, self._content.paths)
        if self._relevance and not _alike(
            origin_of(told.paths).select, replace(self._relevance, synapses=False)
        ):
            select = replace(self._relevance, synapses=False)
            return told._replace(paths=told.relevance(self._model, select, self._means))
        return told

    @cached_property
    def _shared(self) -> SharedInput:
        return SharedInput(self._tested.x)

    @property
    def _test_options(self) -> dict[str, Any]:
        return {
            "baseline": self._tested.baseline,
            "reference": self._means,
            "batch_size": self._data.batch_size,
        }

    def _faithfulness(self) -> Faithfulness:
        """Of what ranks a story's units."""
        told = self._tested
        if self._relevance:
            shares = _SHARES_OF_PATHS if len(told.paths) > 1 else None
            return faithfulness(
                self._model.module, self._shared, told.paths, shares=shares, **self._test_options
            )
        found = told.circuits(self._model, self._means, by_position=False, **self._gradients)
        return faithfulness(self._model.module, told.x, found, shares=_SHARES, **self._test_options)

    def _replaced(self, content: Content) -> dict[Identity, dict[Neuron, float]]:
        """Each story's strongest neurons, one at a time: as many as a fixed number of passes allows."""
        drawn, sets = drawn_tables(content), content.sets
        most = min(max(_FOR_REPLACING // len(drawn), _FEWEST_REPLACED), _MOST_REPLACED)
        tables = {identity(sets[side].paths[row]): table.head(most) for (side, row), table in drawn.items()}
        found: dict[Identity, dict[Neuron, float]] = {}
        for told in self._each("neurons"):
            known = [identity(path) for path in told.paths]
            mine = [tables[each] for each in known]
            found |= dict(zip(known, replaced_alone(self._model, told.x, told.paths, mine)))
        return found

    def _descriptions(self, content: Content, data: Data) -> Descriptions | None:
        if (units := units_to_describe(content)).empty:
            return None
        some = data.drawn(_FOR_EXAMPLES)
        return describe(self._model, units, some, progress=self.explainer.progress)

    def _deletion(self) -> Trial:
        told = self._tested
        opposite = told.opposite(self._model) if self._two_sided else None
        return deletion_test(self._model, self._shared, told.paths, opposite=opposite, **self._test_options)


def _alike(found: Selection, wanted: Relevance) -> bool:
    """Whether paths that were found serve for those that are wanted."""
    return isinstance(found, Relevance) and bool(found.synapses or not wanted.synapses)


def _to_test(explainer: Explainer, data: Data, known: SamplePaths) -> StoryBatch:
    """A few samples, drawn at random, with a path each."""
    explainer, some = explainer.drawn(replace(data, batch_size=_FOR_TESTS), _FOR_TESTS)

    def batches(paths: SamplePaths) -> list[StoryBatch]:
        rows = {str(name): row for row, name in enumerate(paths.ids)}
        wanted = (str(some.samples.source.ids[row]) for row in some.samples.rows)
        return list(batches_of(explainer, some, paths[[rows[name] for name in wanted if name in rows]]))

    if len(found := batches(known)) != 1:  # texts have to be padded alike
        found = batches(explainer.paths(some)[0]) or list(batches_of(explainer, data, known[:1]))
    return found[0]


def added(content: Content, field: str, compute: Callable[[], Any]) -> Content:
    """A model or a selection that rules out one part of the report still gets the others."""
    try:
        return replace(content, **{field: compute()})
    except (EffpathError, ValueError) as error:
        return without(content, field, error)


def without(content: Content, field: str, error: Exception) -> Content:
    part = {
        "relevance": "relevance paths",
        "deletion": "deletion test",
        "replaced": "tests of single neurons",
        "opposite": "two-sided maps",
    }.get(field)
    message = f"report has no {part or field.replace('_', ' ')}. {error}"
    warn(f"the {message}")
    return replace(content, notes=[*content.notes, f"The {message}"])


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


def batches_of(explainer: Explainer, data: Data, paths: SamplePaths) -> Iterator[StoryBatch]:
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
            yield StoryBatch(
                SamplePaths.of(some), inputs(explainer.answered(data), some), inputs(explainer.baseline, some)
            )
