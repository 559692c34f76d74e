"""Absolute thresholds that give the density of a θ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.batches import arguments_first, batches_of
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
    """A threshold for each weighted layer that makes the paths of ``x`` as dense as ``theta`` does.

    ``Absolute`` matches each layer's number of synapses, and ``Forward`` its number of neurons. Sums without
    weights, and layers that no path of ``x`` enters, keep ``Cumulative(theta)``. ``against`` and ``scores`` are
    as for ``extract``. All of a loader's batches are held at once, so give a few.
    """
    if variant not in (Absolute, Forward):
        raise ValueError(f"variant must be effpath.Absolute or effpath.Forward, not {variant!r}.")
    cumulative = Cumulative(theta)
    request = Request.of(select=cumulative, against=against, scores=scores)
    with evaluating(model) as inner:
        starts = [
            _start(inner, batch.inputs, request) for batch in batches_of(arguments_first(x, inner), inner)
        ]
        visits = [each for start in starts for each in Walk(*start).back_to(0) if each.step.weighted]
        choices: dict[str, Selection] = {}
        if variant is Forward:
            for name, same in groupby(
                sorted(visits, key=lambda each: -each.step.index), lambda each: each.step.name
            ):
                values, counts = zip(*((step.output.dense().flatten(), len(c.index)) for step, c, _ in same))
                choices[name] = Forward(_leaving(torch.cat(values), sum(counts)), terms=cumulative)
        else:
            wanted = {step: links.contribution for step, _, links in visits if links and len(links.source)}
            choices = _absolute_thresholds(starts, wanted)
    for plan, _ in starts:
        plan.trace.release()
    return Hybrid(dict(reversed(choices.items())), default=cumulative)


def _start(model: nn.Module, inputs: ModelInputs, request: Request) -> tuple[Plan, Start]:
    plan = request.plan(*traced(model, inputs))
    logits = plan.logits()
    every = torch.ones(plan.samples, dtype=torch.bool, device=plan.device)
    return plan, Start.of(logits, explained_score(logits.values, request, logits.scores), request, every)


def _leaving(values: Tensor, count: int) -> float:
    """A threshold that ``count`` of ``values`` lie above."""
    if count >= len(values):
        return float(np.nextafter(np.float32(values.min().item()), -np.inf, dtype=np.float32))
    return float(values.float().kthvalue(len(values) - count).values)


def _absolute_thresholds(
    starts: list[tuple[Plan, Start]], wanted: dict[Step, Tensor]
) -> dict[str, Selection]:
    """Set each threshold as the batches' walks arrive, since later layers decide which neurons it applies to."""

    def in_opening(name: str, floor: float) -> list[Links | None]:
        openings = (Walk(*start, Absolute(floor)).opening for start in starts)
        return [links for opening in openings for step, (_, links) in opening.items() if step.name == name]

    def by_rule(arrived: dict[Walk, tuple[Step, Critical]], floor: float) -> list[Links | None]:
        return [walk.links(step, replace(c, cut=Cut(floor=floor))) for walk, (step, c) in arrived.items()]

    heads = [step for start in starts for step in Walk(*start).opening if step in wanted]
    choices: dict[str, Selection] = {}
    for name in dict.fromkeys(step.name for step in heads):
        terms = [wanted[step] for step in heads if step.name == name]
        choices[name] = Absolute(_matching(partial(in_opening, name), torch.cat(terms)))
    walks = [Walk(plan, start, Hybrid(choices, default=plan.select)) for plan, start in starts]
    arrivals = {walk: walk.arrivals() for walk in walks}
    waiting = {walk: found for walk in walks if (found := next(arrivals[walk], None))}
    while waiting:
        name = max(waiting.values(), key=lambda each: each[0].index)[0].name
        here = {walk: waiting.pop(walk) for walk in list(waiting) if waiting[walk][0].name == name}
        if terms := [wanted[step] for step, _ in here.values() if step in wanted and step not in heads]:
            floor = _matching(partial(by_rule, here), torch.cat(terms))
            choices[name], links = Absolute(floor), by_rule(here, floor)
        else:
            links = [walk.links(*arrival) for walk, arrival in here.items()]
        for (walk, (step, _)), own in zip(here.items(), links):
            walk.follow(step, own)
            if found := next(arrivals[walk], None):
                waiting[walk] = found
    return choices


def _matching(above: Callable[[float], list[Links | None]], wanted: Tensor) -> float:
    """The threshold above which there are as many terms as ``wanted`` has."""
    typical = float(wanted.abs().median())
    for floor in (*(typical / 2**k for k in range(12)), 0.0):
        terms = [links.contribution for links in above(floor) if links]
        if sum(map(len, terms)) > len(wanted):
            return _leaving(torch.cat(terms).abs(), len(wanted))
    return 0.0
