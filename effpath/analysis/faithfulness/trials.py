"""What one intervention did to each sample: to its score, to its answer, and to the rest of its output."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from effpath.capture.running import ModelInputs
from effpath.core.errors import EffpathError, NonFiniteError
from effpath.core.inputs import all_tensors, copied
from effpath.effects.activation_sites import SiteFinder
from effpath.effects.passes import Pass
from effpath.effects.patching import Patcher
from effpath.kernels.jit import Array
from effpath.paths.sample import SamplePath
from effpath.walk.explained_score import explained_score
from effpath.walk.question import one_question
from effpath.walk.request import Request

Action = Literal["replaced", "kept", "deleted"]
LOST, REGAINED = 0.5, 0.8
"""The share of a score that must go for units to count as needed, and come back for them to count as enough."""
RANDOM_DRAWS = 9
"""The fewest random choices over all samples. Beating nine has a chance of one in ten."""
_SCRAMBLED, _SHAKEN = 1.5, 0.5  # an independent output lies √2 away
_PLAUSIBLE = 10
_FEWEST_OTHERS = 4
_MOST_TOKENS = 256
Choices = Sequence[Any]
"""For each sample, the units or tokens that an intervention is about."""


class Outcome(NamedTuple):
    """Arrays whose last axis is the sample."""

    score: Array
    predicted: Array
    """-1 where the output is not finite."""
    moved: Array
    """How far the logits of the classes outside the question moved, over their spread. NaN if they are few."""
    unrelated: Array
    """Whether a class took over that was not the rival, the baseline's answer or among the ten likeliest."""

    @property
    def broken(self) -> Array:
        """Whether the model was wrecked, so that a change says nothing about the explanation."""
        scrambled = self.moved > np.where(self.unrelated, _SHAKEN, _SCRAMBLED)
        return scrambled | np.isnan(self.score)

    @staticmethod
    def stacked(steps: Sequence[Outcome]) -> Outcome:
        return Outcome(*map(np.stack, zip(*steps)))

    @staticmethod
    def joined(parts: Sequence[Outcome]) -> Outcome:
        return Outcome(*(np.concatenate(each, -1) for each in zip(*parts)))


class ScoredBatch:
    """Some samples that run together, and the score of each, pinned so that every pass measures the same."""

    def __init__(self, patcher: Patcher, baseline: ModelInputs | None, first: int) -> None:
        self.patcher, self.baseline, self.span = patcher, baseline, slice(first, first + patcher.samples)
        request, _, position = question = one_question(
            patcher.layout, patcher.request.part(first, patcher.samples)
        )
        self._index = patcher.layout.score_index(position)
        self._logits = patcher.plain.logits(self._index).float()
        self.explained = explained = explained_score(patcher.plain.logits(self._index), request)
        if len(bad := (self._logits.isnan().any(1) | ~explained.score.isfinite()).nonzero()):
            raise NonFiniteError(
                f"Sample {first + int(bad[0])} gives NaN or infinity with nothing replaced. Leave it out."
            )
        self.request = question.pinned(explained).request
        classes = torch.arange(self._logits.shape[1], device=self._logits.device)
        asked = (classes == explained.target[:, None]) | (classes == explained.against[:, None])
        self._others = ~asked & self._logits.isfinite() & request.competing
        likeliest = self._logits.topk(min(_PLAUSIBLE, len(classes))).indices
        self._related = asked.scatter(1, likeliest, True)
        if baseline is not None and not self._related.all():
            other = Pass(patcher.model, baseline, SiteFinder({}), patcher.request).logits(self._index)
            self._related.scatter_(1, other.argmax(1, keepdim=True), True)
        self.before = self.outcome(patcher.plain)
        self.by_gradient: Sequence[SamplePath] = ()
        """Its relevance paths by gradient × value, once a test has found them."""

    def outcome(self, run: Pass) -> Outcome:
        logits = run.logits(self._index)
        after = explained_score(logits, self.request)
        finite = after.score.isfinite() & ~logits.isnan().any(1)
        moved = self._spread(logits.float() - self._logits) / self._spread(self._logits)
        found = (
            after.score.double().where(finite, math.nan),
            after.predicted.where(finite, -1),
            moved.where(self._others.sum(1) >= _FEWEST_OTHERS, math.nan),
            ~self._related.gather(1, logits.argmax(1, keepdim=True))[:, 0] & self.request.competing,
        )
        return Outcome(*(each.cpu().numpy() for each in found))

    @cached_property
    def runner(self) -> ScoredBatch:
        """The batch that runs the interventions: for one short text, copies of it, which cost little more."""
        patcher, given = self.patcher, all_tensors(self.patcher.inputs)
        texts = all(each.ndim == 2 and len(each) == 1 and not each.is_floating_point() for each in given)
        count = min(RANDOM_DRAWS, _MOST_TOKENS // max(each.numel() for each in given))
        if patcher.samples > 1 or not texts or count < 3 or self.request.shared:
            return self

        def repeated(item: Any) -> Any:
            return copied(item, lambda each: each.repeat_interleave(count, 0))

        own = {name: repeated(getattr(self.request, name)) for name in ("target", "against", "positions")}
        try:
            copies = Patcher(patcher.model, repeated(patcher.inputs), replace(self.request, **own))
            found = ScoredBatch(copies, repeated(self.baseline), 0)
        except (EffpathError, RuntimeError, ValueError):  # the model takes one sample at a time
            return self
        alike = copies.samples == count and np.allclose(found.before.score, self.before.score, atol=1e-3)
        return found if alike else self

    def outcomes(self, jobs: Sequence[Choices], run: Callable[[ScoredBatch, Choices], Pass]) -> Outcome:
        """[job, sample]. ``run`` makes one pass of ``runner``, with a choice for each of its rows."""
        runner = self.runner
        each_pass, found = runner.patcher.samples // self.patcher.samples, []
        for low in range(0, len(jobs), each_pass):
            filled = [*jobs[low : low + each_pass], *[jobs[-1]] * each_pass][:each_pass]
            found.append(runner.outcome(run(runner, [choice for job in filled for choice in job])))
        return Outcome(
            *(each.reshape(-1, self.patcher.samples)[: len(jobs)] for each in Outcome.joined(found))
        )

    def _spread(self, logits: Tensor) -> Tensor:
        others = logits.where(self._others, math.nan)
        return (others - others.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()


def pinned(parts: Sequence[ScoredBatch]) -> Request:
    """One settled request for the samples of several batches."""
    requests = [part.request for part in parts]
    columns = {
        name: [getattr(each, name) for each in requests] for name in ("target", "against", "positions")
    }
    joined: dict[str, Any] = {k: torch.cat(v).cpu() for k, v in columns.items() if isinstance(v[0], Tensor)}
    return replace(requests[0], **joined)


@dataclass(frozen=True, eq=False)
class Trial:
    """Replacing, keeping or deleting the first units or tokens of several rankings, in rising amounts."""

    action: Action
    noun: str
    counts: Sequence[int]
    """How many units at each step, or for a deletion the percentage of each sample's tokens or patches."""
    target: Array
    direction: Array
    """[sample]: -1 where the explanation is of what lowered the score."""
    before: Outcome
    emptied: Array
    """[sample]: the score with everything replaced. The way from there to the score is what can be lost."""
    rankings: Mapping[str, Outcome]
    """[step, sample] for ``"ranked"`` and each control."""
    wrong_target: Array | None = None
    redraws: Sequence[Outcome] = ()
    """More random choices at ``step``, where the samples are few."""

    @staticmethod
    def joined(parts: Sequence[Trial]) -> Trial:
        """Of the samples of several trials with the same counts. Redraws serve only at the step they were made for."""
        first = parts[0]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(each, name) for each in parts])
            for name in ("target", "direction", "emptied", "wrong_target")
            if getattr(first, name) is not None
        }
        whole = replace(
            first,
            **arrays,
            before=Outcome.joined([each.before for each in parts]),
            rankings={
                name: Outcome.joined([each.rankings[name] for each in parts]) for name in first.rankings
            },
        )
        redraws = zip(*(each.redraws if each.step == whole.step else () for each in parts))
        return replace(whole, redraws=list(map(Outcome.joined, redraws)))

    def amount(self, step: int) -> str:
        """As "10 neurons"."""
        count = self.counts[step]
        if self.action == "deleted":
            return f"{count}% of {self.noun}{'es' if self.noun == 'patch' else 's'}"
        return f"{count:,} {self.noun}s" if count > 1 else self.noun

    @property
    def usable(self) -> Array:
        """[sample]: nothing can be brought back where the stand-ins alone score as high as the sample."""
        return (self.direction * (self.before.score - self.emptied) > 0) | (self.action != "kept")

    def share(self, outcome: Outcome) -> Array:
        """The share of each score that was lost or, with units kept, brought back."""
        gain = outcome.score - self.emptied if self.action == "kept" else self.before.score - outcome.score
        return self.direction * gain / np.maximum(np.abs(self.before.score - self.emptied), 1e-12)

    def met(self, outcome: Outcome) -> Array:
        """Whether the answer or half of its score went or, with units kept, most of the score came back."""
        if self.action == "kept":
            return (self.share(outcome) >= REGAINED) & self.usable
        overturned = (self.before.predicted == self.target) & (outcome.predicted != self.target)
        return (self.share(outcome) >= LOST) | (overturned & (self.direction > 0))

    def passed(self, outcome: Outcome) -> Array:
        return self.met(outcome) & ~outcome.broken

    @property
    def step(self) -> int:
        """Where it is judged: the fewest units with about the widest lead over random ones, or else the most."""
        if self.action == "deleted":  # nothing is chosen by its result, since no bar must be met
            return len(self.counts) // 2
        ranked, random = (self.rankings[name] for name in ("ranked", "random"))
        lead = self.passed(ranked).mean(1) - self.met(random).mean(1)
        if lead.max() > 0:
            return int(np.argmax(lead >= 0.9 * lead.max()))
        return int(np.argmax(met)) if (met := self.met(ranked).sum(1)).any() else len(lead) - 1

    def at_step(self, ranking: str) -> Outcome:
        return Outcome(*(each[self.step] for each in self.rankings[ranking]))

    @property
    def random(self) -> Outcome:
        """[draw, sample] at ``step``."""
        return Outcome.stacked([self.at_step("random"), *self.redraws])


@dataclass(frozen=True)
class TrialPlan:
    """Which rankings to try, and how far."""

    noun: str
    counts: Sequence[int]
    rankings: Sequence[str]
    ranking: Callable[[ScoredBatch, str], Callable[[int], Choices]]
    """Gives a function for the first so many of a ranking. Each call for ``"random"`` makes a new draw."""
    intervene: Callable[[bool, ScoredBatch, Choices], Pass]
    """One pass with the chosen replaced or, if the flag is set, with all others."""
    direction: Array
    prepare: Callable[[ScoredBatch], object] = lambda _: None
    """Finds a batch's stand-ins."""
    wrong_target: Array | None = None

    def run(self, parts: Sequence[ScoredBatch], actions: Sequence[Action]) -> dict[str, Trial]:
        measured: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
        emptied = []
        for part in self._prepared(parts):
            firsts = [self.ranking(part, name) for name in self.rankings]
            jobs = [first(count) for first in firsts for count in self.counts]
            for action in actions:  # keeping nothing empties the sample, and rides along with those jobs
                kept = action == "kept"
                found = part.outcomes(jobs + [firsts[0](0)] * kept, partial(self.intervene, kept))
                emptied += [found.score[-1]] * kept
                by_ranking = (np.split(each[: len(jobs)], len(firsts)) for each in found)
                for name, *columns in zip(self.rankings, *by_ranking):
                    measured[action, name].append(Outcome(*columns))
            if "kept" not in actions:
                emptied.append(part.outcomes([firsts[0](0)], partial(self.intervene, True)).score[0])
        trials = {
            action: Trial(
                action=action,
                noun=self.noun,
                counts=self.counts,
                target=np.concatenate([part.explained.target.cpu().numpy() for part in parts]),
                direction=self.direction,
                before=Outcome.joined([part.before for part in parts]),
                emptied=np.nan_to_num(np.concatenate(emptied)),
                rankings={name: Outcome.joined(measured[action, name]) for name in self.rankings},
                wrong_target=self.wrong_target,
            )
            for action in actions
        }
        return {action: self._redrawn(trial, parts) for action, trial in trials.items()}

    def _prepared(self, parts: Sequence[ScoredBatch]) -> Iterator[ScoredBatch]:
        """Only one batch holds its stand-ins at a time."""
        for part in parts:
            self.prepare(part.runner)
            yield part
            part.runner.patcher.prepare([], None, None)

    def _redrawn(self, trial: Trial, parts: Sequence[ScoredBatch]) -> Trial:
        """With enough random choices to rule out chance, if there is a success to doubt."""
        more = math.ceil(RANDOM_DRAWS / len(trial.target)) - 1
        if not more or not (trial.action == "deleted" or trial.passed(trial.at_step("ranked")).any()):
            return trial
        count, run = self.counts[trial.step], partial(self.intervene, trial.action == "kept")
        draws = [
            part.outcomes([self.ranking(part, "random")(count) for _ in range(more)], run)
            for part in self._prepared(parts)
        ]
        return replace(trial, redraws=[Outcome(*each) for each in zip(*Outcome.joined(draws))])
