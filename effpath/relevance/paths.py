"""The relevance paths of one batch: one forward pass, and a backward pass for each score that is asked about."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from effpath.capture.batches import InputBatch
from effpath.capture.inputs import ModelInputs
from effpath.core.errors import UnsupportedError
from effpath.core.inputs import input_tensors
from effpath.core.selection import Relevance
from effpath.effects.gradient_passes import NO_GRADIENT, GradientPasses
from effpath.effects.passes import parameter_names
from effpath.effects.reference import Reference
from effpath.effects.stand_ins import StandIns, input_sites
from effpath.paths.batch import LayerPaths, Origin, PathBatch, SampleFacts
from effpath.paths.layers import Layers
from effpath.relevance.assembly import Assembly, layer_table
from effpath.relevance.effects import Effects
from effpath.relevance.layers import ExpertLayer, NeuronLayer, input_layers
from effpath.relevance.synapses import Synapses
from effpath.relevance.watcher import NeuronWatcher
from effpath.walk.question import Question, questions
from effpath.walk.request import Request


def writes_text(model: nn.Module, request: Request) -> bool:
    return request.task == "next-token" or callable(getattr(model, "generate", None))


def default_rule(model: nn.Module, inputs: ModelInputs, request: Request) -> str:
    """What measured best. On pictures, the other rules' maps are no better, and their neurons matter far less."""
    if writes_text(model, request):
        return "relp"
    first = input_tensors(inputs.own(request.shared))[0]
    return "gradient" if first.is_floating_point() and first.ndim >= 4 else "attnlrp"


class RelevancePaths:
    """Makes the forward pass. If that needs more than ``budget`` bytes, it only measures how many: see ``cost``."""

    def __init__(self, model: nn.Module, part: InputBatch, request: Request, budget: float) -> None:
        assert isinstance(request.select, Relevance)
        self._model, self._part, self._select = model, part, request.select
        rule = self._select.rule or default_rule(model, part.inputs, request)
        watcher = partial(NeuronWatcher, parameter_names(model), rule=rule, budget=budget)
        self._passes = GradientPasses(model, part.inputs, request, StandIns(), watcher)
        self.first, self.layout = self._passes.first, self._passes.layout
        assert isinstance(self.first.finder, NeuronWatcher)
        self._watcher, self.cost = self.first.finder, self.first.finder.cost
        if self._select.rule is None:  # without attention, AttnLRP is RelP
            same = rule == "attnlrp" and not any(site.kind == "head" for site in self.first.sites)
            self._select = replace(self._select, rule="relp" if same else rule)

    def find(
        self, request: Request, reference: Reference | None, origin: Origin, keys: np.ndarray, memory: float
    ) -> list[list[PathBatch]]:
        """For each run of samples that have the same shapes, the paths of each rank."""
        self._prepare(request, reference)
        single = self.layout.outputs == 1
        asked = [
            list(questions(self.layout, replace(request, ranks=(r,)), self._logits)) for r in request.ranks
        ]
        self._again = sum(map(len, asked)) > 1 or bool(self._select.synapses)
        origin = replace(
            origin,
            select=self._select,
            classes=2 if single and request.competing else self.layout.outputs,
            stand_in=self._passes.stand_ins.kind,
        )
        answers = [[self._answer(each, keys, memory) for each in some] for some in asked]
        self._watcher.warn_of_uncovered()
        if origin.stand_in == "zero" and writes_text(self._model, request):
            warnings.warn(
                "Against stand-ins of zero, a language model's strongest neurons are often those of its attention "
                "sink, whatever the prompt. Pass a baseline= prompt, or some texts as reference=.",
                stacklevel=7,
            )
        return [
            [
                _batch(layers, samples, some, replace(origin, rank=rank))
                for rank, some in zip(request.ranks, answers)
            ]
            for layers, samples in self._runs()
        ]

    def _logits(self) -> Tensor:
        return self.first.logits(self.layout.score_index()).detach()

    def _prepare(self, request: Request, reference: Reference | None) -> None:
        sites, layout = self.first.finder.neurons, self.layout
        if not sites:
            raise UnsupportedError(
                "The model has no neurons for a relevance path: no activation or gate hands its output to a "
                "linear layer or a convolution. Use the paper's walk, or circuits."
            )
        name, calls = Counter(site.name for site in sites).most_common(1)[0]
        if calls > 1:
            raise UnsupportedError(
                f"Layer {name!r} runs once for each time step or sample, and a relevance path needs each layer's "
                "neurons in one tensor. For a list of samples, pass batch_size=1."
            )
        chosen = {site.key: site.name for site in sites}
        stand_ins = StandIns.of(self._model, self._part.baseline, reference, chosen, request)
        self._passes.stand_ins = stand_ins
        embeddings = [s for s in self.first.sites if s.kind == "embedding" and s.value in layout.placements]
        self._inputs = input_layers([*input_sites(self.first), *embeddings], layout, stand_ins)
        self._neurons = [
            (ExpertLayer if site.routed else NeuronLayer)(site, layout, stand_ins) for site in sites
        ]

    def _runs(self) -> Iterator[tuple[Layers, list[int]]]:
        table = partial(layer_table, self._inputs, self._neurons, connected=bool(self._select.synapses))
        samples = range(self.layout.samples)
        if all(each.own_rows is None for each in (*self._neurons, *(i.parts[0] for i in self._inputs))):
            yield table(0), list(samples)
        else:
            yield from ((layers, list(run)) for layers, run in itertools.groupby(samples, table))

    def _answer(self, question: Question, keys: np.ndarray, memory: float) -> Answer:
        select, passes = self._select, self._passes
        logits, explained = passes.explained_by(passes.first, question)
        points = partial(passes.points, question, select.steps)
        effects = Effects(self._inputs, self._neurons, select.neurons, select.steps)
        for run, start, seeds in points():
            run.finder.backward(start, seeds, effects.receive, again=self._again)
        if (critical := effects.critical()) is None:
            raise ValueError(NO_GRADIENT)
        synapses = None
        if most := select.neurons if select.synapses is True else select.synapses:
            synapses = Synapses(self._inputs, self._neurons, critical, most)
            for run, start, seeds in points():
                synapses.add(run.finder, start, seeds, memory)
        of_inputs = effects.of_inputs()
        if (scale := passes.scale) != 1:
            of_inputs = [each / scale for each in of_inputs]
            critical = [each._replace(effect=each.effect / scale) for each in critical]
            if synapses:
                synapses.blocks = {source: each / scale for source, each in synapses.blocks.items()}
        columns = {name: getattr(explained, name) for name in ("target", "predicted", "against", "score")}
        columns["logit"] = logits.detach().to(explained.score).gather(1, explained.columns[:, :1])[:, 0]
        if question.position is not None:
            columns["position"] = question.position
        if self.layout.padding.any and (first := self._inputs[0].parts[0]).axes.owners is None:
            pads = self.layout.tokens(first.site).real.byte().argmax(1)
            columns["padding"] = pads if len(self._inputs) == 1 else -pads.sign()  # a decoder has its own
        facts = SampleFacts.new(key=keys, **{name: each.cpu().numpy() for name, each in columns.items()})
        return (
            Assembly(of_inputs, critical, explained.score, synapses),
            facts,
            question.wanted.numpy(),
        )


Answer = tuple[Assembly, SampleFacts, np.ndarray]
"""One score of each sample: its paths, its facts, and which samples were asked about."""


def _batch(layers: Layers, samples: list[int], answers: list[Answer], origin: Origin) -> PathBatch:
    """Paths go by sample, and then by position or label."""
    rows = [(sample, answer) for sample in samples for answer in answers if answer[2][sample]]
    paths = [assembly.paths(sample, layers) for sample, (assembly, _, _) in rows]
    found = tuple(map(LayerPaths.joined, zip(*paths))) or (LayerPaths.empty(0),) * len(layers)
    facts = [SampleFacts(*(each[sample : sample + 1] for each in answer[1])) for sample, answer in rows]
    none = SampleFacts(*(each[:0] for each in answers[0][1]))
    return PathBatch(layers, found, SampleFacts(*map(np.concatenate, zip(none, *facts))), origin)
