"""The page for a few prompts: the paths of each answer, what their neurons do, steering, and the tests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from effpath.analysis.describing.descriptions import Descriptions
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.deletion import deletion_test
from effpath.analysis.faithfulness.measure import faithfulness
from effpath.analysis.faithfulness.neurons import Neuron, replaced_alone
from effpath.analysis.faithfulness.rankings import SharedInput
from effpath.analysis.faithfulness.trials import RANDOM_DRAWS, Trial
from effpath.core.messages import InputError, note
from effpath.core.selection import Relevance
from effpath.effects.reference import GroupMeans, Reference
from effpath.effects.stand_ins import means
from effpath.explaining.describe import describe
from effpath.explaining.explainer import REFERENCE_SAMPLES
from effpath.explaining.language.answers import Answering
from effpath.explaining.language.own_texts import OwnTexts, sink_values, with_sink
from effpath.explaining.language.questions import (
    PromptOptions,
    Question,
    has_whole_answers,
    is_prompts,
    questions,
)
from effpath.explaining.language.steered import steered
from effpath.explaining.stages import Plan
from effpath.explaining.stories import added
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.report.content import Answer, Content, Identity, Steering, identity
from effpath.report.relevance_stories import drawn_tables, units_to_describe
from effpath.sources.data import Data
from effpath.sources.models import LoadedModel

#: The most prompts that are explained one by one, unless ``samples=`` says.
FEW_PROMPTS = 8
#: Synapses cost a backward pass each, so the paths of a page share this many.
_SYNAPSE_TARGETS, _FEWEST_TARGETS, _MOST_TARGETS = 120, 6, 30
#: So few that each test is one batch of copies of the prompt.
_REPLACED_ALONE, _SHARES_TESTED = 9, (0.1, 1)
_SECONDS_UNTIL_A_BAR = 1
_TOO_SHORT = (
    "The map has no deletion test: among so few tokens, a random choice would find the best too often."
)


def one_by_one(model: LoadedModel | None, data: Any, asked: PromptOptions) -> bool:
    """Whether these are a language model's prompts that get a story each. Many others get a report on them all."""
    if model is None or not is_prompts(data):
        return False
    return len(data.samples) <= FEW_PROMPTS or has_whole_answers(model, data, asked)


class Explained(NamedTuple):
    """One prompt's paths."""

    answering: Answering
    paths: SamplePaths
    first_row: int
    decisive: int
    """Which of them is tested and steered."""

    @property
    def path(self) -> SamplePath:
        return self.paths[self.decisive]

    @property
    def words(self) -> int:
        """How many tokens the tested path reads, markers aside."""
        read = (
            len(self.markers)
            if self.answering.question.tokenizer.decoder_start
            else (self.path.position or 0) + 1
        )
        return self.markers[:read].count(False)

    @property
    def markers(self) -> list[bool]:
        """For each token of its paths."""
        markers = self.answering.question.markers
        return markers + [False] * (len(self.path.tokens or ()) - len(markers))


class Prompts:
    """``reference`` is data, means, or ``None`` for texts that the model writes itself."""

    def __init__(
        self, model: LoadedModel, data: Data, asked: PromptOptions, reference: Any, plan: Plan
    ) -> None:
        self._model, self._asked, self._given, self._plan = model, asked, reference, plan
        self._own = OwnTexts(model)
        self._sinks: dict[int, dict[str, GroupMeans]] = {}
        self._latest: dict[int, SharedInput] = {}
        self._questions = questions(model, data, asked, most := plan.samples or FEW_PROMPTS)
        if (total := len(data.samples)) > most:
            note(f"Explaining the first {most:,} of {total:,} prompts. samples= sets how many.")
        if asked.positions is not None and (
            asked.generate or any(len(q.answer) > 1 for q in self._questions)
        ):
            raise InputError(
                "positions= names tokens of the prompt, and takes a target of one token, or none."
            )

    def told(self, content: Content, progress: bool) -> Content:
        def bar(items: Iterable[Any], title: str) -> Iterable[Any]:
            return tqdm(items, title, delay=_SECONDS_UNTIL_A_BAR, disable=not progress, leave=False)

        if progress and (tokens := sum(len(each.answer) for each in self._questions)) > FEW_PROMPTS:
            note(f"Finding a path for each of {tokens:,} tokens.")
        found: list[Explained] = []
        paths = SamplePaths()
        for question in bar(self._questions, "prompts"):
            found.append(self._explained(question, len(paths)))
            paths += found[-1].paths
        content = replace(
            content,
            paths=paths,
            answers=[] if self._asked.positions is not None else list(map(_answer, found)),
            markers={each.first_row + row: each.markers for each in found for row in range(len(each.paths))},
            method=self._in_words(found),
            data=f"{len(found)} prompts." if len(found) > 1 else "One prompt.",
        )
        steps = {
            "descriptions": partial(self._descriptions, content),
            "replaced": partial(self._replaced, content),
            "steering": self._steering,
            "faithfulness": self._faithfulness,
            "deletion": self._deletion,
        }
        if not self._plan.brief and len(found) == 1 and found[0].words <= RANDOM_DRAWS:
            del steps["deletion"]
            content = replace(content, notes=[*content.notes, _TOO_SHORT])
        for field, step in () if self._plan.brief else bar(steps.items(), "tests"):
            content = added(content, field, partial(step, found))
        return content

    @cached_property
    def _select(self) -> Relevance:
        select = self._plan.select or Relevance()
        assert isinstance(select, Relevance)
        paths = sum(len(each.answer) + (len(each.answer) > 1) for each in self._questions)
        targets = min(max(_SYNAPSE_TARGETS // paths, _FEWEST_TARGETS), _MOST_TARGETS)
        return replace(select, synapses=select.synapses or (not self._plan.brief and targets))

    @cached_property
    def _given_means(self) -> Reference:
        if isinstance(self._given, Reference):
            return self._given
        return means(self._model, self._given.drawn(REFERENCE_SAMPLES).answered(), task="next-token")

    def _means(self, question: Question) -> Reference | None:
        if question.baseline is not None:
            return None
        reference = self._own.reference(question) if self._given is None else self._given_means
        if not self._keeps_sink(question):
            return reference
        if (first := question.prompt[0]) not in self._sinks:
            self._sinks[first] = sink_values(self._model, question)
        return with_sink(reference, self._sinks[first])

    def _keeps_sink(self, question: Question) -> bool:
        """A marker in the first place is the same in the texts. A lone token's neurons are all that there is."""
        unpaired = question.baseline is None and not isinstance(self._given, Reference)
        first_word = not (question.tokenizer.decoder_start or question.markers[0])
        return unpaired and first_word and len(question.prompt) > 1

    def _explained(self, question: Question, first_row: int) -> Explained:
        answering = Answering(self._model, question, self._select, self._means(question))
        if self._asked.positions is None:
            return Explained(answering, answering.paths(), first_row, question.decisive)
        target = None if self._asked.target is None else question.answer[0]
        paths = answering.paths_at(self._asked.positions, target)
        return Explained(answering, paths, first_row, len(paths) - 1)

    def _tested(self, prompt: Explained) -> SharedInput:
        """Only the latest prompt's passes are kept, since each holds its logits."""
        if prompt.first_row not in self._latest:
            self._latest = {prompt.first_row: SharedInput(prompt.answering.question.inputs())}
        return self._latest[prompt.first_row]

    def _descriptions(self, content: Content, found: Sequence[Explained]) -> Descriptions | None:
        """Of the neurons that the graphs draw, over the prompts too, so that each has an example."""
        if (units := units_to_describe(content)).empty:
            return None
        more = self._given.drawn(REFERENCE_SAMPLES) if isinstance(self._given, Data) else [self._own.batch()]
        own = [each.answering.question.inputs() for each in found]
        return describe(self._model, units, iter([*more, *own]))

    def _replaced(self, content: Content, found: Sequence[Explained]) -> dict[Identity, dict[Neuron, float]]:
        tables, lost = drawn_tables(content), {}
        for each in found[:FEW_PROMPTS]:
            if (table := tables.get((0, each.first_row + each.decisive))) is not None:
                first, paired = table.head(_REPLACED_ALONE), each.answering.question.paired
                (alone,) = replaced_alone(self._model, self._tested(each), [each.path], [first], paired)
                lost[identity(each.path)] = alone
        return lost

    def _steering(self, found: Sequence[Explained]) -> dict[int, Steering]:
        steerings = {}
        for each in found:
            x, position = each.answering.question.inputs(), each.path.position
            assert position is not None
            side = "decoder_" if "decoder_input_ids" in x else ""
            x = {key: row[:, : position + 1] if key.startswith(side) else row for key, row in x.items()}
            steerings[each.first_row + each.decisive] = steered(self._model, x, each.path)
        return {row: each for row, each in steerings.items() if each is not None}

    def _faithfulness(self, found: Sequence[Explained]) -> Faithfulness:
        """Each prompt has stand-ins of its own, and so a test of its own, with as many neurons as the others'."""
        tables = [each.path.table() for each in found[:FEW_PROMPTS]]
        most = max(min(int((each["effect"] > 0).sum()) for each in tables), 1)
        counts = np.rint(np.multiply(_SHARES_TESTED, self._select.neurons)).clip(1, most)
        tests = [
            faithfulness(
                self._model,
                self._tested(each),
                [each.path],
                shares=(counts / max(len(table), 1)).tolist(),
                **each.answering.stand_ins,
            )
            for each, table in zip(found, tables)
        ]
        trials = {name: Trial.joined([each.trials[name] for each in tests]) for name in tests[0].trials}
        return Faithfulness.of(trials, tests[0].counts, tests[0].units)

    def _deletion(self, found: Sequence[Explained]) -> Trial:
        tests = [
            deletion_test(
                self._model,
                self._tested(each),
                [each.path],
                markers=[each.markers],
                **each.answering.stand_ins,
            )
            for each in found[:FEW_PROMPTS]
        ]
        return Trial.joined(tests)

    def _in_words(self, found: Sequence[Explained]) -> str:
        select, first = found[0].path.select, found[0].answering.question
        assert isinstance(select, Relevance)
        if first.baseline is not None:
            read = "".join(first.tokenizer.readable(first.baseline))
            given = f"the baseline {read!r}" if len(found) == 1 and not any(first.markers) else "the baseline"
        elif self._given is None:
            given = "each neuron's mean over short texts that the model wrote itself, with a fixed seed"
        else:
            given = f"each neuron's mean over {self._given_means.samples:,} given texts"
        parts = [
            f"Relevance paths: the {select.neurons:,} neurons of largest effect, by the {select.rule} rule.",
            f"Effects are measured against {given}.",
        ]
        if any(map(self._keeps_sink, self._questions)):
            parts.append("The first token is an attention sink, so its neurons are left as they are.")
        if not self._plan.brief and any(len(each.paths) > 1 for each in found):
            tested = (each.path.batch.origin.class_name(each.path.target) for each in found[:FEW_PROMPTS])
            parts.append(f"The tests and the steering are of {', '.join(map(repr, tested))}.")
        return " ".join(parts)


def _answer(found: Explained) -> Answer:
    question = found.answering.question
    count = len(question.answer)
    before = question.tokenizer.decoder_start or question.prompt
    return Answer(
        tokens=question.tokenizer.readable([*before, *question.answer])[-count:],
        probabilities=found.answering.probabilities(list(found.paths)[:count]),
        rows=range(found.first_row, found.first_row + count),
        whole=found.first_row + count if count > 1 else None,
    )
