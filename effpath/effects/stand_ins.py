"""Stand-ins: what a unit would hold if it said nothing about the sample."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call
from effpath.capture.running import ModelInputs
from effpath.core.errors import MismatchError, NonFiniteError
from effpath.core.fingerprints import model_fingerprint
from effpath.core.inputs import described_inputs
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.axes import FEATURE, POSITION, SAMPLE, UNIT, Axes
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import Reference
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.passes import Layout, Pass, chosen_sites, parameter_names
from effpath.recording.layer_choice import Selectors
from effpath.trace.indexing import working
from effpath.walk.batch_splitting import check_part, parts_of
from effpath.walk.request import Request

_REFERENCE_BYTES = 1 << 28
_NUMBERS = re.compile(r"#?\d+")


class Keeper(SiteFinder):
    """Keeps each site's values."""

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        site.data = self.own_tracer.memory.hold(tensor)
        return tensor


def input_sites(run: Pass) -> list[Site]:
    """The model's inputs of real numbers, as sites. Masks are left out."""
    masks = {id(each) for name, each in run.inputs.kwargs.items() if "mask" in name}
    distinct = {id(each): each for each, _ in described_inputs(*run.own_inputs) if each.numel()}
    return [
        Site(("", number), "input", value, value.step, data=tensor)
        for number, (tensor, value) in enumerate(zip(distinct.values(), run.layout.trace.inputs))
        if tensor.is_floating_point() and id(tensor) not in masks and value in run.layout.placements
    ]


@dataclass(frozen=True)
class StandIns:
    """The stand-ins for one batch: the values on a baseline, a reference's means, or with neither, zero."""

    values: dict[Key, Tensor] | None = None
    reference: Reference | None = None

    @staticmethod
    def of(
        model: nn.Module,
        baseline: ModelInputs | None,
        reference: Reference | None,
        chosen: dict[Key, str] | None,
        request: Request,
    ) -> StandIns:
        if baseline is None:
            return StandIns(reference=reference)
        run = Pass(model, baseline, Keeper(parameter_names(model), chosen), request)
        values = {site.key: site.data for site in (*input_sites(run), *run.sites) if site.data is not None}
        if not run.scores.isfinite().any() or run.scores.isnan().any():
            raise NonFiniteError(f"The baseline gives NaN or infinity, first in {first_non_finite(run)}.")
        return StandIns(values)

    @property
    def kind(self) -> str:
        return "baseline" if self.values is not None else "mean" if self.reference else "zero"

    def unpaired(self, sites: Iterable[Site]) -> list[Site]:
        """The sites that hold other tokens for the baseline, as routed experts do, and their numbered siblings."""
        if self.values is None:
            return []
        sizes, stems = (
            {k: v.numel() for k, v in self.values.items()},
            {s: _NUMBERS.sub("", s.name) for s in sites},
        )
        odd = {stem for site, stem in stems.items() if site.routed or sizes.get(site.key) != site.value.size}
        return [site for site, stem in stems.items() if stem in odd]

    def at(self, site: Site, axes: Axes, like: Tensor) -> Tensor:
        """A site's stand-in, which broadcasts against ``axes.split``."""
        if self.values is not None:
            found = self.values.get(site.key)
            if found is None or found.numel() != like.numel() or site.routed:
                raise MismatchError(
                    f"Layer {site.name!r} holds other tokens or positions for the baseline, as a routed expert "
                    "does, so its units cannot be paired. Use reference= instead."
                )
            return axes.split(found)
        if self.reference is None:
            return like.new_zeros(())
        means = self.reference.means.get(site.name)
        if means is None or means.shape != (axes.unit.size, axes.feature.size):
            why = "never ran for the reference" if means is None else "has another width for the reference"
            raise MismatchError(f"Layer {site.name!r} {why}, so it has no mean. Give more or other inputs.")
        return axes.spread(torch.as_tensor(means).to(like.device, working(like.dtype)), UNIT, FEATURE)


def first_non_finite(run: Pass) -> str:
    """In words, where NaN or infinity first appears."""
    for site in (*input_sites(run), *run.sites):
        if site.data is not None and not site.data.isfinite().all():
            return site.described
    return "the scores"


def check_one_kind(baseline: Any, reference: Any) -> None:
    for name, given in (("baseline", baseline), ("reference", reference)):
        if isinstance(given, str | Number):
            raise TypeError(
                f"{name}= takes inputs of the model, not {given!r}. Without any, stand-ins are zero."
            )
    if isinstance(reference, Circuit | Circuits | ClassCircuits):
        raise TypeError(
            "reference= takes inputs or means, not circuits. Pass found.reference for their means."
        )
    if baseline is not None and reference is not None:
        raise ValueError("Pass baseline= or reference=, not both: each gives the units their stand-ins.")


def reference_of(
    model: nn.Module, data: Any, layers: Selectors | None, request: Request, batch_size: int | None = None
) -> Reference | None:
    """Each unit's mean over ``data``, a batch or a loader, and over all positions that are not padding."""
    if data is None:
        return None
    if isinstance(data, Reference):
        return checked_reference(data, model_fingerprint(model))
    runs = _reference_passes(model, data, layers, request, batch_size)
    batches = ((run.layout, [*input_sites(run), *run.sites, *run.finder.neurons]) for run in runs)
    return means_over(batches, model_fingerprint(model))


def checked_reference(reference: Reference, fingerprint: str) -> Reference:
    if reference.fingerprint != fingerprint:
        raise MismatchError(
            "The reference holds the means of a model with other weights. Pass its inputs again."
        )
    return reference


def means_over(batches: Iterable[tuple[Layout, list[Site]]], fingerprint: str) -> Reference:
    """From each batch's layout, and its sites with their values."""
    sums: dict[str, Any] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    samples = 0
    for layout, sites in batches:
        samples += layout.samples
        for site in sites:
            if site.data is not None and site.value in layout.placements:
                total, count = _summed(site.data, layout.axes(site), layout.tokens(site).real)
                if not total.isfinite().all():
                    raise NonFiniteError(f"The reference gives NaN or infinity, first in {site.described}.")
                if (
                    getattr(sums[site.name], "shape", total.shape) == total.shape
                ):  # an input's length may vary
                    sums[site.name], counts[site.name] = sums[site.name] + total, counts[site.name] + count
            site.data = None
    if not samples:
        raise ValueError("The reference is empty: it has no batch.")
    return Reference({name: (sums[name] / counts[name]).numpy() for name in sums}, samples, fingerprint)


def _summed(data: Tensor, axes: Axes, real: Tensor) -> tuple[Tensor, float]:
    data = axes.split(data.to(working(data.dtype))).where(
        axes.spread(real.to(data.device), SAMPLE, POSITION), 0
    )
    return axes.total(data, UNIT, FEATURE).cpu().double(), int(real.sum())


def _reference_passes(
    model: nn.Module, data: Any, layers: Selectors | None, request: Request, batch_size: int | None
) -> Iterator[Pass]:
    """A lone tensor, which may be a whole training set, is cut into parts that fit in memory."""
    parameters = parameter_names(model)

    def run(inputs: ModelInputs) -> Pass:
        chosen = None if layers is None else chosen_sites(model, inputs, layers, request)
        keeper = Keeper(parameters, chosen)
        keeper.finds_neurons = layers is None
        return Pass(model, inputs, keeper, request)

    if batch_size is None and isinstance(data, Tensor) and data.ndim > 1 and len(data) > 8:
        try:
            first: Pass | None = run(ModelInputs.of(data[:7]))
        except (RuntimeError, IndexError):  # the model, or scores=, counts on the batch's size
            first = None
        if first and (first.layout.samples, first.layout.batch_axis) == (7, 0):
            size = max(1, 7 * _REFERENCE_BYTES // (1 + sum(4 * site.value.size for site in first.sites)))
            yield first
            yield from (run(ModelInputs.of(part)) for part in data[7:].split(size))
            return
    for part in parts_of(model, data, replace(request, to_labels=False), batch_size):
        check_part(part, (whole := run(part.inputs)).layout.placements)
        yield whole
