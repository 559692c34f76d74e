"""Stand-ins: what a unit would hold if it said nothing about the sample."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, cast

from torch import Tensor, nn

from effpath.capture.forward import Call
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import MismatchError, NonFiniteError
from effpath.core.fingerprints import model_fingerprint
from effpath.core.inputs import described_inputs
from effpath.core.models import Model
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.axes import Axes
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import Circuits, ClassCircuits
from effpath.effects.passes import Pass, chosen_sites, parameter_names
from effpath.effects.reference import Reference, means_over
from effpath.recording.layer_choice import Selectors
from effpath.walk.batch_splitting import check_part, parts_of
from effpath.walk.request import Request

_REFERENCE_BYTES = 1 << 28
_NUMBERS = re.compile(r"#?\d+")


class ValueKeeper(SiteFinder):
    """Keeps each site's values."""

    kind = "keeping"

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        site.data = self.own_tracer.memory.hold(tensor)
        return tensor


def input_sites(run: Pass) -> list[Site]:
    """The model's inputs of real numbers, as sites. Masks are left out."""
    distinct = {id(each): each for each, _ in described_inputs(*run.own_inputs) if each.numel()}
    return [
        Site(("", number), "input", value, value.step, data=tensor)
        for number, (tensor, value) in enumerate(zip(distinct.values(), run.layout.trace.inputs))
        if tensor.is_floating_point()
        and value in run.layout.placements
        and not any("mask" in name for name in value.step.args["arguments"])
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
        run = Pass(model, baseline, ValueKeeper(parameter_names(model), chosen), request)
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
        return self.reference.at(site.name, axes, like)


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


def means(
    model: Model,
    data: Any,
    *,
    by_position: bool = False,
    layers: Selectors | None = None,
    scores: Callable[[Any], Tensor] | None = None,
    task: str | None = None,
    batch_size: int | None = None,
    shared: Any = None,
) -> Reference:
    """The mean of each channel, head and neuron over ``data``: the stand-ins of mean ablation, for ``reference=``.

    Padding does not count. Attention sinks get means of their own: a causal language model's first token, and a
    class token or marker whose activations are massive.

    Args:
        data: A batch or a loader, as for ``extract``.
        by_position: Take a mean at each position, for prompts of one template or pictures of one size.
        layers, scores, task, batch_size, shared: As for ``circuits``.
    """
    if data is None or isinstance(data, Reference):
        raise TypeError(f"means takes inputs of the model, not {data!r}.")
    request = Request.about(model, data, scores=scores, task=task, shared=shared)
    layers = layers if isinstance(layers, str | type | nn.Module | None) else list(layers)
    with evaluating(model) as inner:
        return cast(Reference, reference_of(inner, data, layers, request, batch_size, by_position))


def reference_of(
    model: nn.Module,
    data: Any,
    layers: Selectors | None,
    request: Request,
    batch_size: int | None = None,
    by_position: bool = False,
) -> Reference | None:
    """What ``reference=`` was given, as means. Use it inside ``evaluating``."""
    if data is None:
        return None
    if isinstance(data, Reference):
        return checked_reference(data, model_fingerprint(model))
    runs = _reference_passes(model, data, layers, request, batch_size)
    batches = ((run.layout, [*input_sites(run), *run.sites, *run.finder.neurons]) for run in runs)
    causal = request.task == "next-token" or any(
        getattr(m, "is_causal", None) is True for m in model.modules()
    )
    return means_over(batches, model_fingerprint(model), causal=causal, by_position=by_position)


def checked_reference(reference: Reference, fingerprint: str) -> Reference:
    if reference.fingerprint != fingerprint:
        raise MismatchError(
            "The reference holds the means of a model with other weights. Pass its inputs again."
        )
    return reference


def _reference_passes(
    model: nn.Module, data: Any, layers: Selectors | None, request: Request, batch_size: int | None
) -> Iterator[Pass]:
    """A lone tensor, which may be a whole training set, is cut into parts that fit in memory."""
    parameters = parameter_names(model)

    def run(inputs: ModelInputs) -> Pass:
        chosen = None if layers is None else chosen_sites(model, inputs, layers, request)
        keeper = ValueKeeper(parameters, chosen)
        keeper.finds_neurons = layers is None
        return Pass(model, inputs, keeper, request).take_any_scores()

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
