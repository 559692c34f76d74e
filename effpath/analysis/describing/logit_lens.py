"""The logit lens: how a unit moves each token's logit by the direct route, through no later block.

The model itself does the work, so its final norm, scales and caps need no code here. In one pass every layer that
writes to the residual stream is silenced, which leaves the positions independent. Each position then has one unit
driven far up or down, and the difference of the two logits is the lens.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from effpath.effects.activation_sites import Key, Site
from effpath.effects.axes import FEATURE, POSITION, SAMPLE, UNIT
from effpath.effects.nodes import Wiring
from effpath.effects.patching import Patcher
from effpath.trace import Step, Value
from effpath.trace.graph import MOVES

_DRIVE = 1e4
"""Large enough to drown the biases that are left in the stream."""


class UnitOutput(NamedTuple):
    """A unit and its output: one number for a neuron or channel, and a vector for a head."""

    site: Site
    unit: int
    output: Tensor


class LogitLens:
    """For a model with scores at each position. Use it inside ``evaluating``."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher, self._layout = patcher, patcher.layout
        self._wiring = wiring = Wiring(self._layout, patcher.plain.sites)
        self._read_out: set[Site] = set()
        """The layers that every route to the scores passes, such as the unembedding."""
        self._writers = wiring.last
        while len(self._writers) == 1 and wiring.reads[last := next(iter(self._writers))]:
            self._read_out, self._writers = self._read_out | {last}, wiring.reads[last]
        self._at = {site.value.base: site for site in wiring.sites}
        self._readers: dict[Value, list[Step]] = defaultdict(list)
        for step in self._layout.trace.steps:
            for value in step.inputs:
                self._readers[value].append(step)

    def __call__(self, units: Sequence[UnitOutput]) -> list[Tensor | None]:
        """For each unit, the change of each logit in standard deviations, or ``None`` with no direct route."""
        routes = {site: self._route(site) for site in {each.site for each in units}}
        usable = [number for number, each in enumerate(units) if routes[each.site] is not None]
        changes: list[Tensor | None] = [None] * len(units)
        if not usable:
            return changes
        cells = self._layout.tokens(units[usable[0]].site).real.cpu().nonzero()
        jobs = [(number, sign) for number in usable for sign in (1, -1)]
        for low in range(0, len(jobs), len(cells)):
            some = jobs[low : low + len(cells)]
            driven = [units[number]._replace(output=sign * units[number].output) for number, sign in some]
            for (number, sign), logits in zip(some, self._logits(driven, cells[: len(some)], routes)):
                changes[number] = sign * logits + (0 if sign > 0 else changes[number])  # type: ignore[operator]
        return [None if each is None else _standardised(each) for each in changes]

    def _route(self, site: Site) -> set[Key] | None:
        """The weighted layers by which a layer writes to the stream: none if it does so itself."""
        axes = self._layout.axes(site)
        shape = axes.sample.size, math.prod(axes.positions)
        if axes.owners is not None or shape != (self._layout.samples, self._layout.positions):
            return None
        if self._at.get(site.value.base) in self._writers:
            return set()
        route, waiting = set(), [site.value.base]
        while waiting:
            for step in self._readers[waiting.pop()]:
                if step.kind in MOVES:
                    waiting.append(step.output)
                elif step.weighted and step.output in self._at:
                    route.add(self._at[step.output])
        adapters = {each for each in self._writers if len(self._wiring.reads[each]) == 1}
        route |= {each for each in adapters if self._wiring.reads[each] <= route}
        return {each.key for each in route} if route & (self._writers | self._read_out) else None

    def _logits(self, units: list[UnitOutput], cells: Tensor, routes: dict[Site, set[Key] | None]) -> Tensor:
        """[unit, token], from one pass in which each unit has a ``cell`` of its own: a sample and a position."""
        patcher, layout = self._patcher, self._layout
        sites = {site.key: site for site in self._wiring.sites if site not in self._read_out}
        sites |= {each.site.key: each.site for each in units}

        def edit(site: Site, tensor: Tensor) -> Tensor:
            kept = [n for n, each in enumerate(units) if site.key in (routes[each.site] or ())]
            mine = [n for n, each in enumerate(units) if each.site.key == site.key]
            if not kept and not mine:
                return torch.zeros_like(tensor)
            axes = layout.axes(site)
            keep = torch.zeros(layout.samples, layout.positions, dtype=torch.bool)
            keep[cells[kept].unbind(1)] = True
            drive = torch.zeros(*keep.shape, axes.unit.size, axes.feature.size)
            size = _DRIVE / (10 if tensor.dtype == torch.float16 else 1)
            for n in mine:
                drive[(*cells[n], units[n].unit)] = size * units[n].output / units[n].output.norm()
            new = axes.spread(drive, SAMPLE, POSITION, UNIT, FEATURE).to(tensor)
            where = axes.spread(keep, SAMPLE, POSITION).to(tensor.device)
            return torch.where(where, axes.split(tensor), new).reshape(tensor.shape)

        run = patcher.unchecked({site: partial(edit, site) for site in sites.values()})
        first, second = (layout.score_index(torch.full((layout.samples,), each)) for each in (0, 1))
        sample, position = cells.unbind(1)
        return run.logits(first[sample] + position[:, None] * (second - first)[sample]).float().cpu()


def _standardised(change: Tensor) -> Tensor | None:
    """Tokens that the model rules out have no finite logit, and count as unmoved."""
    finite = change.isfinite()
    if finite.sum() < 2 or not (spread := change[finite].std()) > 0:
        return None
    return ((change - change[finite].mean()) / spread).where(finite, 0)
