"""The walk from the start to the input, over a trace.

Steps are visited in reverse, so a tensor's turn comes after all of its consumers'. Their asks are merged and
each neuron's direction is settled. The step's rule then says which of its inputs become critical.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from effpath import kernels
from effpath.core.errors import UnsupportedError
from effpath.core.selection import Absolute, Cumulative, Forward, Selection
from effpath.kernels.terms import Ask, Cut
from effpath.trace import Step, Value
from effpath.walk.contrast import PASSED, Contrast, TermChoice
from effpath.walk.plan import Plan
from effpath.walk.rules import RULES, Critical, Links
from effpath.walk.start import Start


class Visit(NamedTuple):
    """What the walk found at one step."""

    step: Step
    critical: Critical
    links: Links | None


class Walk:
    """One walk for a whole batch. ``extract`` runs it in one go, and backward hooks a few steps at a time.

    Steps before the plan's ``stop`` only receive their critical neurons.
    """

    def __init__(self, plan: Plan, start: Start, select: Selection | None = None) -> None:
        self._steps, self._stop, self._select = list(plan.steps), plan.stop, select or plan.select
        self._start = start.value.base
        self._asks: dict[Value, list[Ask]] = defaultdict(list)
        self.opening: dict[Step, tuple[Critical, Links]] = {}
        """What a contrast finds between its scores and their first sum, where the rules take over."""
        self.choice = TermChoice(start)
        self._single_logit = set() if start.is_contrast or start.one_term_if_lost else {self._start}
        """The values from a single logit back to its first sum, if that logit was asked for as a contrast."""
        if not start.is_contrast:
            direction = start.direction * start.seeds[:, 0].to(torch.int8)
            self._asks[self._start].append(Ask(start.elements[:, 0], direction))
        elif len(start.elements):
            self.opening = Contrast(start, plan.stop, self.choice).visits(
                lambda step: _cut(self._select.at(step.name))
            )

    def back_to(self, index: int) -> Iterator[Visit]:
        """Visit the remaining steps, down to step number ``index``."""
        for step, critical in self.arrivals(index):
            links = self.links(step, critical)
            self.follow(step, links)
            yield Visit(step, critical, links)

    def arrivals(self, index: int = 0) -> Iterator[tuple[Step, Critical]]:
        """Each step that has critical neurons, down to number ``index``. Call ``follow`` before the next."""
        while self._steps and self._steps[-1].index >= index:
            step = self._steps.pop()
            if step not in self.opening:
                if critical := self._critical(step):
                    yield step, critical
            elif self._asks.pop(step.output, None):
                raise UnsupportedError(
                    f"Layer {step.name!r} gives some of the contrast's scores and feeds others of them, so its "
                    "neurons have no one direction. Leave against= out."
                )
            else:
                yield step, self.opening[step][0]

    def links(self, step: Step, critical: Critical) -> Links | None:
        """The synapses into a step's critical neurons."""
        if step in self.opening:
            return self.opening[step][1]
        if step.index < self._stop:
            return None
        if step.output in self._single_logit:
            if step.kind not in PASSED:
                return self.choice.of_single_logit(step, critical)
            self._single_logit.update(each.base for each in step.inputs)
        return RULES[step.kind](step, critical)

    def follow(self, step: Step, links: Links | None) -> None:
        """Make the sources of these synapses critical."""
        if links is None or (step in self.opening and step.kind in PASSED):
            return
        for operand, ask in zip(step.inputs, _asks_by_operand(links, len(step.inputs))):
            if ask.index.numel():
                self._asks[operand.base].append(ask)

    def _critical(self, step: Step) -> Critical | None:
        """Merge the consumers' asks. Where they disagree, or name no direction, a neuron's own sign holds."""
        choice = self._select.at(step.name)
        asks = self._asks.pop(step.output, [])
        by_rule = step.weighted and step.index >= self._stop and step.output is not self._start
        if by_rule and isinstance(choice, Forward):
            asks = [Ask((step.output.dense() > choice.threshold).reshape(-1).nonzero()[:, 0], None, True)]
        asks = [ask for ask in asks if ask.index.numel()]
        if not asks:
            return None
        ask = asks[0]
        if len(asks) > 1 or not ask.distinct:
            ask = kernels.backend(ask.index).settle(asks, step.output.size)
        value = step.output.at(ask.index)
        direction = ask.direction
        if direction is None or ask is not asks[0]:
            direction = kernels.backend(value).directions(value, direction)
        return Critical(ask.index, value, direction, _cut(choice))


def _cut(choice: Selection) -> Cut:
    if isinstance(choice, Forward):
        choice = choice.terms
    if isinstance(choice, Absolute):
        return Cut(floor=choice.threshold)
    assert isinstance(choice, Cumulative)
    return Cut(theta=choice.theta)


def _asks_by_operand(links: Links, operands: int) -> list[Ask]:
    if links.operand is None or operands == 1:
        return [Ask(links.source, links.direction, links.distinct)]
    asks = []
    for mine in kernels.backend(links.operand).rows_by_operand(links.operand, operands):
        direction = None if links.direction is None else links.direction.index_select(0, mine)
        asks.append(Ask(links.source.index_select(0, mine), direction, links.distinct))
    return asks
