"""From a request and a plan to paths: all the walks that one batch needs, taken side by side."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from effpath.core.fingerprints import ModelId
from effpath.paths.batch import Origin, PathBatch, SampleFacts
from effpath.walk.collect import Collector
from effpath.walk.explained_score import explained_score
from effpath.walk.layer_table import LayerGroup
from effpath.walk.plan import Plan
from effpath.walk.question import Question, questions
from effpath.walk.request import Request
from effpath.walk.scores import warn_of_lone_probability
from effpath.walk.start import Start


class BatchWalks:
    """The paths of one batch in the making. ``extract`` finishes them at once, and backward hooks step by step.

    The request's rows are this batch's (see ``Request.part``).
    """

    def __init__(self, plan: Plan, request: Request) -> None:
        self._plan, self._request = plan, request
        with torch.no_grad(), torch.autocast(plan.device.type, enabled=False):
            self._by_rank = [
                [
                    _OneWalk(plan, each)
                    for each in questions(plan, replace(request, ranks=(rank,)), lambda: plan.logits().values)
                ]
                for rank in request.ranks
            ]
        if plan.start is not plan.scores and (plan.outputs == 1 or request.task == "regression"):
            warn_of_lone_probability(plan.trace, plan.start)
        single = plan.outputs == 1 and not plan.hidden and request.competing
        self.classes = 2 if single else plan.outputs

    def back_to(self, index: int) -> None:
        """Let every walk go on down to step number ``index``."""
        for answers in self._by_rank:
            for answer in answers:
                answer.collector.back_to(index)

    def finish(self, model: ModelId, keys: np.ndarray) -> list[list[PathBatch]]:
        """Walk to the end. For each run of samples that have the same shapes, give the paths of each rank.

        There is one run, except with graphs and the like. Paths go by sample, and then by position or label.
        """
        request, batches = self._request, []
        for rank, answers in zip(request.ranks, self._by_rank):
            origin = Origin(
                model.name,
                model.fingerprint,
                request.select,
                self.classes,
                rank,
                request.direction,
                request.start,
                against=request.contrast,
                task=request.task,
                architecture=model.architecture,
                old_contrast=request.old_contrast,
            )
            batch = PathBatch.joined([answer.finish(origin, keys) for answer in answers])
            batches.append(batch.take(batch.samples.number.argsort(kind="stable")))
        return [[_of_piece(batch, piece) for batch in batches] for piece in self._plan.table.pieces]


def _of_piece(batch: PathBatch, piece: LayerGroup) -> PathBatch:
    low, high = batch.samples.number.searchsorted([piece.samples.start, piece.samples.stop])
    return replace(batch.take(np.arange(low, high)), layers=piece.layers)


class _OneWalk:
    def __init__(self, plan: Plan, question: Question) -> None:
        logits = plan.logits(question.position)
        explained = explained_score(logits.values, question.request, logits.scores)
        self.collector = Collector(
            plan, Start.of(logits, explained, question.request, question.wanted.to(plan.device))
        )
        self._plan, self._wanted = plan, question.wanted.nonzero()[:, 0].numpy()
        columns = {name: getattr(explained, name) for name in ("target", "predicted", "against", "score")}
        columns["logit"] = logits.values.gather(1, explained.columns[:, :1])[:, 0]
        if question.position is not None:
            columns["position"] = question.position
        self._started = (question.wanted.to(plan.device) & (explained.weights[:, 0] != 0)).cpu().numpy()
        self._columns = {name: each.cpu().numpy() for name, each in columns.items()}

    def finish(self, origin: Origin, keys: np.ndarray) -> PathBatch:
        found, near_tie = self.collector.finish(), np.zeros_like(self._started)
        near_tie[self._started] = self.collector.walk.choice.near_tie.cpu().numpy()
        samples = SampleFacts.new(key=keys, near_tie=near_tie, **self._columns)
        return PathBatch(self._plan.layers, found, samples, origin).take(self._wanted)
