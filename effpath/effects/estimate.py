"""The passes that give one batch its circuits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.running import ModelInputs
from effpath.core.errors import NonFiniteError
from effpath.core.inputs import copied
from effpath.effects.activation_sites import Key, Site
from effpath.effects.attribution import Attribution
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import CircuitSettings, Edges
from effpath.effects.edges import EdgeSums
from effpath.effects.gradient_hooks import GradientWatcher
from effpath.effects.graph_cuts import Cutter
from effpath.effects.nodes import Wiring
from effpath.effects.passes import Layout, Pass, parameter_names
from effpath.effects.stand_ins import StandIns, first_non_finite, input_sites
from effpath.effects.units import Units
from effpath.kernels.jit import Array
from effpath.walk.explained_score import ExplainedScore, explained_score
from effpath.walk.request import Request
from effpath.walk.sample_digests import input_keys
from effpath.walk.tasks import questions


def one_question(layout: Layout, request: Request, mask: Tensor | None) -> tuple[Request, Tensor | None]:
    """The request with one target for each sample and, for a task on tokens, each sample's position."""
    request.check_samples(layout.samples)
    if not request.per_token:
        return request, None
    first, *more = questions(layout, request, mask)  # type: ignore[arg-type]
    if more or not first.wanted.all():
        raise ValueError(
            "A circuit explains one token of each sample. Name it with positions=, as in positions=-1."
        )
    return first.request, first.position


def fixed(request: Request, first: ExplainedScore) -> Request:
    """The request with its classes settled, so that it means the same score whatever the model then predicts."""
    two = bool((first.against >= 0).all())
    return replace(
        request, ranks=(None,), target=first.target, against=first.against if two else request.against
    )


class Estimate:
    """The passes over one batch: at the sample itself, and then at the other points of ``settings.steps``."""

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
        self._model, self._stand_ins, self._chosen, self._watcher = model, stand_ins, chosen, watcher
        self.parameters = parameter_names(model)
        self.first = self._run(inputs, request, None)
        self.layout = self.first.layout
        self.request, self.position = one_question(
            self.layout, rows_for(self.layout), inputs.kwargs.get("attention_mask")
        )
        self.explained = self._aimed(self.first, self.request)[1]
        self.wiring = Wiring(self.layout, self.first.sites)
        self._embeddings = {site.key: site for site in self.first.sites if site.kind == "embedding"}

    def _run(self, inputs: ModelInputs, request: Request, blend: Any) -> Pass:
        recurrent = torch.cuda.is_initialized() and any(
            isinstance(m, nn.RNNBase) for m in self._model.modules()
        )
        # cuDNN's recurrent layers have no gradient in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext():
            return Pass(self._model, inputs, self._watcher(self.parameters, self._chosen, blend), request)

    def _aimed(self, run: Pass, request: Request) -> tuple[Tensor, ExplainedScore]:
        with torch.enable_grad():
            logits = run.logits(self.layout.score_index(self.position))
        explained = explained_score(logits, request)
        if not explained.score.isfinite().all():
            raise NonFiniteError(
                f"NaN or infinity appears first in {first_non_finite(run)}, so the score has no gradient."
            )
        return logits, explained

    def points(self, steps: int) -> Iterable[tuple[Pass, Tensor, Tensor]]:
        """Each pass with its logits and their seeds, which are divided by ``steps``."""
        request = fixed(self.request, self.explained)
        for step in range(steps, 0, -1):
            blend = None if step == steps else self._toward_start(step / steps)
            run = self.first if blend is None else self._run(blend[0], self.request, blend[1])
            logits, explained = self._aimed(run, self.request if blend is None else request)
            if not logits.requires_grad:
                raise ValueError(_NO_GRADIENT)
            yield run, logits, (explained.seeds / steps).to(logits)

    def _toward_start(self, share: float) -> tuple[ModelInputs, Callable[[Site, Tensor], Tensor]]:
        """The inputs, and a function for the embeddings, at ``share`` of the way from the stand-in to the sample."""

        def blended(site: Site, tensor: Tensor) -> Tensor:
            axes = self.layout.axes(site)
            start = self._stand_ins.at(site, axes, tensor).to(tensor)
            return (start + share * (axes.split(tensor) - start)).reshape(tensor.shape)

        def embedding(site: Site, tensor: Tensor) -> Tensor:
            mine = self._embeddings.get(site.key)
            return blended(mine, tensor) if mine and mine.value in self.layout.placements else tensor

        sites = {id(site.data): site for site in input_sites(self.first)}
        if not sites and not self._embeddings:
            raise ValueError(
                "steps= needs an input of real numbers or an embedding, and this model has neither."
            )
        inputs = copied(
            self.first.inputs, lambda t: blended(sites[id(t)], t.detach()) if id(t) in sites else t
        )
        return inputs, embedding

    def sums(self, by_position: Any, steps: int) -> Attribution:
        if not (sites := self.wiring.with_units()):
            raise ValueError(
                "The model has no weighted layer before the one that makes its scores. Name layers with layers=."
            )
        odd = self._stand_ins.unpaired(sites) or [site for site in sites if site.routed and steps > 1]
        if 0 < len(odd) < len(sites):
            _warn_left_out(
                odd,
                "holds other tokens for other inputs, as a routed expert does",
                "Use reference=, without steps=.",
            )
            sites = [site for site in sites if site not in odd]
        return Attribution(self.layout, sites, self._stand_ins, by_position)

    def units(self, sums: Attribution) -> Units:
        """The table of the sites that a gradient reached."""
        if not (reached := sums.reached()) or all(site.kind == "embedding" for site in reached):
            raise ValueError(_NO_GRADIENT)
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
        return sums.circuits(
            self.units(sums),
            replace(settings, classes=max(self.layout.outputs, 2)),
            self.explained,
            key=input_keys(self.first.own_inputs, self.layout.placements).tolist(),
            position=[None] * samples if self.position is None else self.position.tolist(),
            edges=[None] * samples if edges is None else edges,
        )

    def unit_effects(self, settings: CircuitSettings, by_position: Any) -> list[Circuit]:
        sums, keep = self.sums(by_position, settings.steps), settings.steps > 1
        for run, logits, seeds in self.points(settings.steps):
            assert isinstance(run.finder, GradientWatcher)
            run.finder.backward(logits, seeds, lambda site, gradient: sums.add(site.key, gradient, keep))
        return self.circuits(sums, settings)

    def with_edges(
        self, settings: CircuitSettings, by_position: Any, wanted: Array | None, if_few: bool
    ) -> list[Circuit]:
        """The circuits with the edges among the ``wanted`` nodes [sample, node], by default all."""
        sums, edges = self.sums(by_position, settings.steps), None
        for number, (run, logits, seeds) in enumerate(self.points(settings.steps)):
            cutter = run.finder
            assert isinstance(cutter, Cutter)
            cutter.backward(logits, seeds, lambda site, gradient: sums.add(site.key, gradient, True))
            if not number:
                edges = EdgeSums(sums, self.units(sums), wanted)
                edges = None if if_few and not edges.are_few(cutter) else edges
            if edges:
                edges.add(cutter)
            cutter.release()
        return self.circuits(sums, settings, edges.edges() if edges else None)


def _warn_left_out(sites: Sequence[Site], cause: str, advice: str) -> None:
    more = f", and {len(sites) - 1} like it" * (len(sites) > 1)
    warnings.warn(
        f"Layer {sites[-1].name!r} {cause}, so the circuit leaves it out{more}. {advice}", stacklevel=2
    )


_NO_GRADIENT = (
    "The score has no gradient with respect to any unit. The model or scores= detaches it, runs under no_grad, "
    "or passes through an op that has none, such as a quantised layer."
)
