"""The passes that give one batch its circuits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from effpath.capture.running import ModelInputs
from effpath.effects.activation_sites import Key, Site
from effpath.effects.attribution import Attribution
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import CircuitSettings, Edges
from effpath.effects.edges import EdgeSums
from effpath.effects.gradient_hooks import GradientWatcher
from effpath.effects.gradient_passes import NO_GRADIENT, GradientPasses
from effpath.effects.graph_cuts import Cutter
from effpath.effects.nodes import Wiring
from effpath.effects.passes import Layout, parameter_names
from effpath.effects.stand_ins import StandIns
from effpath.effects.units import Units
from effpath.kernels.jit import Array
from effpath.walk.question import one_question
from effpath.walk.request import Request
from effpath.walk.sample_digests import input_keys


class Estimate(GradientPasses):
    """The effects and edges of one batch, from its passes."""

    def __init__(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        request: Request,
        rows_for: Callable[[Layout], Request],
        stand_ins: StandIns,
        chosen: dict[Key, str] | None,
        watcher: Callable[..., GradientWatcher] = GradientWatcher,
    ) -> None:
        self.parameters = parameter_names(model)
        super().__init__(model, inputs, request, stand_ins, partial(watcher, self.parameters, chosen))
        self.question = one_question(self.layout, rows_for(self.layout))
        self.explained = self.explained_by(self.first, self.question)[1]
        self.wiring = Wiring(self.layout, self.first.sites)

    def sums(self, by_position: Any, steps: int) -> Attribution:
        if not (sites := self.wiring.with_units()):
            raise ValueError(
                "The model has no weighted layer before the one that makes its scores. Name layers with layers=."
            )
        odd = self.stand_ins.unpaired(sites) or [site for site in sites if site.routed and steps > 1]
        if 0 < len(odd) < len(sites):
            _warn_left_out(
                odd,
                "holds other tokens for other inputs, as a routed expert does",
                "Use reference=, without steps=.",
            )
            sites = [site for site in sites if site not in odd]
        return Attribution(self.layout, sites, self.stand_ins, by_position)

    def units(self, sums: Attribution) -> Units:
        """The table of the sites that a gradient reached."""
        assert isinstance(self.first.finder, GradientWatcher)
        self.first.finder.warn_of_uncovered()
        if not (reached := sums.reached()) or all(site.kind == "embedding" for site in reached):
            raise ValueError(NO_GRADIENT)
        if cut_off := [
            s for s in sums.sites.values() if s in self.wiring.leading and s.key not in sums.effects
        ]:
            _warn_left_out(
                cut_off, "gets no gradient", "The model detaches it, runs it under no_grad, or quantises it."
            )
        return self.wiring.units(reached, self.parameters)

    def circuits(
        self, sums: Attribution, settings: CircuitSettings, edges: Sequence[Edges] | None = None
    ) -> list[Circuit]:
        samples = self.layout.samples
        if self.scale != 1:
            sums.effects = {key: each / self.scale for key, each in sums.effects.items()}
            edges = edges and [each._replace(effects=each.effects / self.scale) for each in edges]
        return sums.circuits(
            self.units(sums),
            replace(settings, classes=max(self.layout.outputs, 2)),
            self.explained,
            key=input_keys(self.first.own_inputs, self.layout.placements).tolist(),
            position=self.question.positions,
            edges=[None] * samples if edges is None else edges,
        )

    def unit_effects(self, settings: CircuitSettings, by_position: Any) -> list[Circuit]:
        sums, keep = self.sums(by_position, settings.steps), settings.steps > 1
        for run, logits, seeds in self.points(self.question, settings.steps):
            assert isinstance(run.finder, GradientWatcher)
            run.finder.backward(logits, seeds, lambda site, gradient: sums.add(site.key, gradient, keep))
        return self.circuits(sums, settings)

    def with_edges(
        self, settings: CircuitSettings, by_position: Any, wanted: Array | None, budgeted: int | None = None
    ) -> list[Circuit]:
        """The circuits with the edges among the ``wanted`` nodes [sample, node], by default all.

        With ``budgeted``, there are edges only if those of so many samples are few.
        """
        sums, edges = self.sums(by_position, settings.steps), None
        for number, (run, logits, seeds) in enumerate(self.points(self.question, settings.steps)):
            cutter = run.finder
            assert isinstance(cutter, Cutter)
            cutter.backward(logits, seeds, lambda site, gradient: sums.add(site.key, gradient, True))
            if not number:
                edges = EdgeSums(sums, self.units(sums), wanted)
                edges = None if budgeted is not None and not edges.are_few(cutter, budgeted) else edges
            if edges:
                edges.add(cutter)
            cutter.release()
        return self.circuits(sums, settings, edges.edges() if edges else None)


def _warn_left_out(sites: Sequence[Site], cause: str, advice: str) -> None:
    more = f", and {len(sites) - 1} like it" * (len(sites) > 1)
    warnings.warn(
        f"Layer {sites[-1].name!r} {cause}, so the circuit leaves it out{more}. {advice}", stacklevel=2
    )
