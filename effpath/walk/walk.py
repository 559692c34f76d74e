"""The walk from one logit to the input, over a trace.

Steps are visited in reverse, so a tensor's turn comes after all of its consumers'. Their asks are merged and
each neuron's direction is settled. The step's rule then says which of its inputs become critical.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from effpath import kernels
from effpath.core.selection import Absolute, Cumulative, Forward, Selection
from effpath.kernels.terms import Ask, Cut
from effpath.trace import Step, Value
from effpath.walk.rules import RULES, Critical, Links


class Visit(NamedTuple):
    """What the walk found at one step."""

    step: Step
    critical: Critical
    links: Links | None


class Walk:
    """One walk for a whole batch. ``extract`` runs it in one go, and backward hooks a few steps at a time.

    ``steps`` are in forward order. Those before step number ``stop`` only receive their critical neurons.
    """

    def __init__(self, steps: list[Step], stop: int, select: Selection, start: Value, ask: Ask) -> None:
        self._steps, self._stop, self._select, self._start = list(steps), stop, select, start.base
        self._asks: dict[Value, list[Ask]] = defaultdict(list, {start.base: [ask]})

    def back_to(self, index: int) -> Iterator[Visit]:
        """Visit the remaining steps, down to step number ``index``."""
        while self._steps and self._steps[-1].index >= index:
            step = self._steps.pop()
            active = step.index >= self._stop
            critical = self._critical(step, active)
            if critical is None:
                continue
            links = self._apply(step, critical) if active else None
            if links is not None:
                for operand, ask in zip(step.inputs, _asks_by_operand(links, len(step.inputs))):
                    self._asks[operand.base].append(ask)
            yield Visit(step, critical, links)

    def _apply(self, step: Step, critical: Critical) -> Links | None:
        return RULES[step.kind](step, critical)

    def _critical(self, step: Step, active: bool) -> Critical | None:
        """Merge the consumers' asks. Where they disagree, or name no direction, a neuron's own sign holds."""
        choice = self._select.at(step.name)
        asks = self._asks.pop(step.output, [])
        if isinstance(choice, Forward):
            if step.weighted and active and step.output is not self._start:
                asks = [Ask((step.output.dense() > choice.threshold).reshape(-1).nonzero()[:, 0], None, True)]
            choice = choice.terms
        asks = [ask for ask in asks if len(ask.index)]
        if not asks:
            return None
        ask = asks[0]
        if len(asks) > 1 or not ask.distinct:
            ask = kernels.backend(ask.index).settle(asks, step.output.size)
        value = step.output.at(ask.index)
        direction = ask.direction
        if direction is None:
            direction = _own_sign(value)
        elif ask is not asks[0]:
            direction = direction + (direction == 0) * _own_sign(value)
        return Critical(ask.index, value, direction, _cut(choice))


def _own_sign(value: Tensor) -> Tensor:
    return (value >= 0).view(torch.int8).mul_(2).sub_(1)


def _cut(choice: Selection) -> Cut:
    if isinstance(choice, Absolute):
        return Cut(floor=choice.threshold)
    assert isinstance(choice, Cumulative)
    return Cut(theta=choice.theta)


def _asks_by_operand(links: Links, operands: int) -> list[Ask]:
    if links.operand is None or operands == 1:
        return [Ask(links.source, links.direction, links.distinct)]
    asks = []
    for operand in range(operands):
        mine = (links.operand == operand).nonzero()[:, 0]
        direction = None if links.direction is None else links.direction.index_select(0, mine)
        asks.append(Ask(links.source.index_select(0, mine), direction, links.distinct))
    return asks
