"""Absolute thresholds that give the density of a θ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.running import ModelInputs, evaluating, traced
from effpath.core.selection import Absolute, Cumulative, Forward, Hybrid, Selection
from effpath.kernels.terms import Cut
from effpath.trace import Step
from effpath.walk.collect import Collector
from effpath.walk.request import Request
from effpath.walk.rules import Critical, Links
from effpath.walk.walk import Walk


def calibrate(
    model: nn.Module,
    x: Any,
    *,
    theta: float = 0.5,
    variant: type[Absolute] | type[Forward] = Absolute,
    scores: Callable[[Any], Tensor] | None = None,
) -> Hybrid:
    """A threshold for each weighted layer that makes the paths of the batch ``x`` as dense as ``theta`` does.

    ``Absolute`` matches each layer's number of synapses, and ``Forward`` its number of neurons. Sums without
    weights, and layers that no path of ``x`` enters, keep ``Cumulative(theta)``.
    """
    if variant not in (Absolute, Forward):
        raise ValueError(f"variant must be effpath.Absolute or effpath.Forward, not {variant!r}.")
    cumulative = Cumulative(theta)
    with evaluating(model) as inner:
        request = Request(cumulative, scores=scores)
        tracer, output = traced(inner, ModelInputs.of(x))
        plan = request.plan(tracer, output)
        visits = [each for each in Collector(plan, 1, None, None).walk.back_to(0) if each.step.weighted]
        choices: dict[str, Selection] = {}
        if variant is Forward:
            for step, critical, _ in visits:
                threshold = _leaving(step.output.dense().flatten(), len(critical.index))
                choices[step.name] = Forward(threshold, terms=cumulative)
        else:
            wanted = {
                step: links.contribution.abs() for step, _, links in visits if links and len(links.source)
            }
            for _ in Collector(plan, 1, None, None, _matching(wanted, choices)).walk.back_to(0):
                pass
    tracer.trace.release()
    return Hybrid(dict(reversed(choices.items())), default=cumulative)


def _leaving(values: Tensor, count: int) -> float:
    """A threshold that ``count`` of ``values`` lie above."""
    if count >= len(values):
        return float(np.nextafter(np.float32(values.min().item()), -np.inf, dtype=np.float32))
    return float(values.float().kthvalue(len(values) - count).values)


def _matching(wanted: dict[Step, Tensor], choices: dict[str, Selection]) -> type[Walk]:
    """A walk that sets each threshold as it arrives, since later layers decide which neurons it applies to."""

    class Matching(Walk):
        def _apply(self, step: Step, critical: Critical) -> Links | None:
            if step not in wanted:
                return super()._apply(step, critical)
            count, typical = len(wanted[step]), float(wanted[step].median())
            for floor in (*(typical / 2**k for k in range(12)), 0.0):
                links = super()._apply(step, replace(critical, cut=Cut(floor=floor)))
                assert links is not None
                if len(links.source) > count:
                    floor = _leaving(torch.abs(links.contribution), count)
                    break
            choices[step.name] = Absolute(floor)
            return super()._apply(step, replace(critical, cut=Cut(floor=floor)))

    return Matching
