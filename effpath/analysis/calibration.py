"""Absolute thresholds that give the density of a θ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.running import ModelInputs, evaluating, traced
from effpath.core.selection import Absolute, Cumulative, Forward, Hybrid, Selection
from effpath.kernels.terms import Cut
from effpath.trace import Step
from effpath.walk.explained_score import explained_score
from effpath.walk.plan import Plan
from effpath.walk.request import Request
from effpath.walk.rules import Critical, Links
from effpath.walk.start import Start
from effpath.walk.walk import Walk


def calibrate(
    model: nn.Module,
    x: Any,
    *,
    theta: float = 0.5,
    variant: type[Absolute] | type[Forward] = Absolute,
    against: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
) -> Hybrid:
    """A threshold for each weighted layer that makes the paths of the batch ``x`` as dense as ``theta`` does.

    ``Absolute`` matches each layer's number of synapses, and ``Forward`` its number of neurons. Sums without
    weights, and layers that no path of ``x`` enters, keep ``Cumulative(theta)``. ``against`` and ``scores`` are
    as for ``extract``.
    """
    if variant not in (Absolute, Forward):
        raise ValueError(f"variant must be effpath.Absolute or effpath.Forward, not {variant!r}.")
    cumulative = Cumulative(theta)
    request = Request.of(select=cumulative, against=against, scores=scores)
    with evaluating(model) as inner:
        tracer, output = traced(inner, ModelInputs.of(x))
        plan = request.plan(tracer, output)
        logits = plan.logits()
        every = torch.ones(plan.samples, dtype=torch.bool, device=plan.device)
        start = Start.of(logits, explained_score(logits.values, request, logits.scores), request, every)
        visits = [each for each in Walk(plan, start).back_to(0) if each.step.weighted]
        choices: dict[str, Selection] = {}
        if variant is Forward:
            for step, critical, _ in visits:
                threshold = _leaving(step.output.dense().flatten(), len(critical.index))
                choices[step.name] = Forward(threshold, terms=cumulative)
        else:
            wanted = {step: links.contribution for step, _, links in visits if links and len(links.source)}
            choices = _absolute_thresholds(plan, start, wanted)
    tracer.trace.release()
    return Hybrid(dict(reversed(choices.items())), default=cumulative)


def _leaving(values: Tensor, count: int) -> float:
    """A threshold that ``count`` of ``values`` lie above."""
    if count >= len(values):
        return float(np.nextafter(np.float32(values.min().item()), -np.inf, dtype=np.float32))
    return float(values.float().kthvalue(len(values) - count).values)


def _absolute_thresholds(plan: Plan, start: Start, wanted: dict[Step, Tensor]) -> dict[str, Selection]:
    """Set each threshold as the walk arrives, since later layers decide which neurons it applies to."""

    def in_opening(step: Step, floor: float) -> Links | None:
        return Walk(plan, start, Absolute(floor)).opening[step][1]

    def by_rule(step: Step, critical: Critical, floor: float) -> Links | None:
        return walk.links(step, replace(critical, cut=Cut(floor=floor)))

    heads = [step for step in Walk(plan, start).opening if step in wanted]
    choices: dict[str, Selection] = {
        step.name: Absolute(_matching(partial(in_opening, step), wanted[step])) for step in heads
    }
    walk = Walk(plan, start, Hybrid(choices, default=plan.select))
    for step, critical in walk.arrivals():
        if step in wanted and step not in heads:
            floor = _matching(partial(by_rule, step, critical), wanted[step])
            choices[step.name], critical = Absolute(floor), replace(critical, cut=Cut(floor=floor))
        walk.follow(step, walk.links(step, critical))
    return choices


def _matching(above: Callable[[float], Links | None], wanted: Tensor) -> float:
    """The threshold above which there are as many terms as ``wanted`` has."""
    typical = float(wanted.abs().median())
    for floor in (*(typical / 2**k for k in range(12)), 0.0):
        if (links := above(floor)) and len(links.source) > len(wanted):
            return _leaving(links.contribution.abs(), len(wanted))
    return 0.0
