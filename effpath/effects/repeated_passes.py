"""A pass with its sites found, made again without a trace. The first pass says at which calls the sites lie."""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from effpath.capture.forward import Call
from effpath.capture.tape import Around
from effpath.effects.activation_sites import Site, SiteFinder
from effpath.trace import Trace


class SitePlaces:
    """What a finder has learned from a logged pass, with no tensor of that pass."""

    def __init__(self, finder: SiteFinder, layout: Any) -> None:
        self.layout, self._rules, self._made_by = layout, finder.rules, finder.made_by
        self._sites = []
        for site, (call, output, address) in finder.touched.items():
            role = "neurons" if site in finder.neurons else "sites" if site in finder.sites else ""
            overwritten = site.data is not None and site.data.data_ptr() != address
            if role or site.kind == "input":
                self._sites.append((replace(site, data=None), role, call, output, overwritten))

    def around(self, finder: SiteFinder) -> dict[int, Around]:
        """Give a new finder these sites, and say what it does at which call."""
        finder.rules, finder.made_by, finder.own_tracer.trace = self._rules, self._made_by, self.layout.trace
        outputs: dict[int, list[tuple[int, Site]]] = defaultdict(list, {number: [] for number in self._rules})
        overwritten = set()
        for known, role, call, output, changes in self._sites:
            outputs[call].append((output, site := copy.copy(known)))
            overwritten |= {site} if changes else set()
            if role:
                getattr(finder, role).append(site)
        return {
            number: partial(_repeat, finder, number, sites, overwritten) for number, sites in outputs.items()
        }


def _repeat(
    finder: SiteFinder, number: int, sites: list[tuple[int, Site]], overwritten: set[Site], *call: Any
) -> Any:
    function, args, kwargs = call
    finder.repeat(number, sites, made := Call("", None, None, args, kwargs, 0, function=function))
    for _, site in sites:
        if site in overwritten and site.data is not None:
            site.data = site.data.clone()
    return made.output


def lasting_arguments(trace: Trace) -> list[tuple[dict[str, Any], dict[str, Tensor]]]:
    """The steps' tensors that are read after a pass: weights, and position embeddings before the first of them."""
    first = next((step.index for step in trace.steps if step.weighted), 0)
    names = (("weight",) if step.weighted else ("shift",) * (step.index < first) for step in trace.steps)
    return [
        (step.args, {n: step.args[n] for n in some if n in step.args})
        for step, some in zip(trace.steps, names)
    ]
