"""Circuits from a running model, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from effpath.capture.batches import InputBatch, is_loader, shown
from effpath.core.errors import MismatchError
from effpath.core.fingerprints import architecture_digest, model_fingerprint
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import CircuitSettings
from effpath.effects.circuit_sets import Circuits
from effpath.effects.estimate import Estimate
from effpath.effects.gradient_hooks import GradientWatcher
from effpath.effects.graph_cuts import Cutter
from effpath.effects.passes import Layout, chosen_sites
from effpath.effects.stand_ins import StandIns, reference_of
from effpath.kernels.jit import Array
from effpath.recording.layer_choice import Selectors
from effpath.walk.batch_splitting import check_part, parts_of
from effpath.walk.request import Request


@dataclass(frozen=True)
class CircuitJob:
    """Which circuits are wanted."""

    request: Request
    steps: int = 1
    layers: Selectors | None = None
    edges: bool | int | Circuit | None = False
    by_position: Any = False
    batch_size: int | None = None
    rule: str = "gradient"

    def run(
        self, model: nn.Module, x: Any, baseline: Any, reference: Any, progress: bool = False
    ) -> Iterator[Circuit]:
        """The circuit of each sample in turn. Use it inside ``evaluating``."""
        loader = is_loader(x)
        means = reference_of(model, reference, self.layers, self.request, self.batch_size)
        settings = CircuitSettings(
            type(model).__name__,
            means.fingerprint if means else model_fingerprint(model),
            0,
            self.request.contrast,
            "baseline" if baseline is not None else "mean" if means else "zero",
            self.steps,
            self.request.task,
            self.layers is not None,
            architecture=architecture_digest(model),
            reference=means,
            rule=self.rule,
        )
        job = replace(self, edges=False) if loader and self.edges is None else self
        first, known = 0, None
        for part in parts_of(model, shown(x, "circuits", progress), self.request, self.batch_size, baseline):
            found = job._part(model, part, settings, first)
            for circuit in job.labelled(found, part.labels, part.about.get("ids"), first):
                yield (known := _sharing(circuit, known))
            first += len(found)
        self.request.check_samples(first)

    def labelled(self, found: list[Circuit], labels: Any, ids: Any, first: int) -> Circuits:
        return Circuits(found).annotate(
            labels=labels if self.request.task == "classification" else None,
            ids=range(first, first + len(found)) if ids is None else ids,
            class_names=self.request.class_names,
        )

    def _part(
        self, model: nn.Module, part: InputBatch, settings: CircuitSettings, first: int
    ) -> list[Circuit]:
        chosen = None if self.layers is None else chosen_sites(model, part.inputs, self.layers, self.request)
        stand_ins = StandIns.of(model, part.baseline, settings.reference, chosen, self.request)

        def ask(layout: Layout) -> Request:
            check_part(part, layout.placements)
            return self.request.part(first, layout.samples, part.labels)

        estimate = partial(Estimate, model, part.inputs, self.request, ask, stand_ins, chosen)
        edges = self.edges
        plain, cutting = (partial(kind, rule=self.rule) for kind in (GradientWatcher, Cutter))
        if edges is False or (edges is None and self.layers is not None):
            return estimate(plain).unit_effects(settings, self.by_position)
        if edges is None or edges is True:
            return estimate(cutting).with_edges(
                settings, self.by_position, None, None if edges else part.whole
            )
        found = estimate(plain).unit_effects(settings, False)
        return estimate(cutting).with_edges(settings, self.by_position, _wanted_nodes(found, edges))


def _sharing(circuit: Circuit, earlier: Circuit | None) -> Circuit:
    """The circuit with an earlier one's tables where they are equal, so that many circuits hold them once."""
    if earlier is None or not (circuit.units is earlier.units or circuit.units == earlier.units):
        return circuit
    edges = circuit.edges
    if edges and earlier.edges and np.array_equal(edges.ends, earlier.edges.ends):
        edges = edges._replace(ends=earlier.edges.ends)
    return replace(circuit, units=earlier.units, settings=earlier.settings, edges=edges)


def _wanted_nodes(found: list[Circuit], edges: int | Circuit) -> Array:
    """[sample, node]: each sample's strongest nodes, or those of one circuit."""
    units = found[0].units
    wanted = np.zeros((len(found), units.node_starts[-1]), bool)
    if isinstance(edges, Circuit):
        names = set(edges.nodes)
        wanted[:] = [units.node_name(number) in names for number in range(wanted.shape[1])]
        if names and not wanted.any():
            raise MismatchError(
                f"The model has none of the nodes of the circuit in edges=, such as {min(names)!r}."
            )
    else:
        for row, circuit in zip(wanted, found):
            row[circuit.top(edges).node_numbers()] = True
    return wanted
