"""Patching: running a batch with chosen channels or heads replaced by their stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.forward import Call
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import MismatchError, unknown_layer
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.axes import Axes
from effpath.effects.batches import one_batch
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import ClassCircuits
from effpath.effects.estimate import one_question
from effpath.effects.gradient_hooks import is_in_place
from effpath.effects.nodes import Wiring
from effpath.effects.passes import Pass, parameter_names
from effpath.effects.stand_ins import StandIns, check_one_kind, paired, reference_of
from effpath.effects.units import Units
from effpath.walk.request import Request

Chosen = Circuit | Mapping[str, Any]
Edit = Callable[[Tensor], Tensor]


def patch(
    model: nn.Module,
    x: Any,
    units: Chosen | Iterable[Chosen],
    *,
    keep: bool = False,
    baseline: Any = None,
    reference: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
) -> Tensor:
    """The scores [sample, class] with some channels or heads replaced by their stand-ins. The model is not changed.

    Args:
        units: The nodes of a circuit, such as ``circuit.top(10)``, or a mapping from layer names to channels or
            heads, as indices or a mask. Give one for all samples, or one for each.
        keep: Replace all other units of those layers instead.
        baseline, reference: The stand-ins, as for ``circuits``. By default they are the circuit's, or else zero.
        scores: As for ``extract``.
    """
    check_one_kind(baseline, reference)
    if isinstance(units, ClassCircuits):
        raise TypeError("Pick from the class circuits, as in [classes[label].top(10) for label in labels].")
    one = isinstance(units, Circuit | Mapping)
    listed: list[Any] = [units] if one else list(units)  # type: ignore[arg-type]
    if listed and isinstance(listed[0], Circuit):
        reference = own_reference(listed[0], baseline, reference)
    each = [chosen.indices() if isinstance(chosen, Circuit) else chosen for chosen in listed]
    if wrong := [chosen for chosen in each if not isinstance(chosen, Mapping)]:
        raise TypeError(
            f"units must be circuits, or mappings from layers to units, not {type(wrong[0]).__name__}."
        )
    with evaluating(model) as inner:
        patcher = Patcher(inner, one_batch(x, model, "patch"), Request.of(scores=scores))
        patcher.prepare([name for chosen in each for name in chosen], baseline, reference)
        return patcher.scores(patcher.masks(each * patcher.samples if one else each, keep))


def own_reference(circuit: Circuit, baseline: Any, reference: Any) -> Any:
    """The reference to use with a circuit, so that its stand-ins never turn into zeros unnoticed."""
    if baseline is not None or reference is not None:
        return reference
    if circuit.settings.stand_in == "baseline":
        raise ValueError("The circuit was found with baseline=. Pass the baseline here too, or a reference=.")
    return circuit.settings.reference


class _Patcher(SiteFinder):
    def __init__(self, edits: Mapping[Key, Edit]) -> None:
        super().__init__({}, dict.fromkeys(edits, ""))
        self._edits = edits

    def touch(self, site: Site, tensor: Tensor, call: Call) -> Tensor:
        if site.key not in self._edits:
            return tensor
        edited = self._edits[site.key](tensor)
        if is_in_place(tensor, call):
            return tensor.copy_(edited)
        edited = torch.empty_like(tensor).copy_(edited)  # the model may count on the strides
        self.own_tracer.bind(edited, site.value, written=True)
        return edited


class Patcher:
    """One plain pass shows where a batch's units lie. Each patch then takes one pass. Use it inside ``evaluating``."""

    def __init__(self, model: nn.Module, inputs: ModelInputs, request: Request) -> None:
        self.model, self.inputs, self.request = model, inputs, request
        self.plain = Pass(model, inputs, SiteFinder(parameter_names(model)), request)
        self.layout, self.samples = self.plain.layout, self.plain.layout.samples
        self._sites: dict[str, list[Site]] = {}
        for site in self.plain.sites:
            self._sites.setdefault(site.name, []).append(site)
        self._stand_ins = StandIns()

    def units(self) -> Units:
        """The layers that hold units by default."""
        wiring = Wiring(self.layout, self.plain.sites)
        return wiring.units(wiring.with_units(), self.plain.finder.parameters)

    def sites(self, name: str) -> list[Site]:
        """The calls of any layer that a torch function makes. A recurrent cell has several."""
        if name not in self._sites:
            self._sites[name] = [self._other_site(name)]
        return self._sites[name]

    def site(self, name: str) -> Site:
        return self.sites(name)[0]

    def _other_site(self, name: str) -> Site:
        trace = self.layout.trace
        values = {**trace.outputs, **{step.name: step.output for step in trace.steps if step.name}}
        if name not in values:
            raise unknown_layer(name, values)
        if (key := self.plain.finder.made_by.get(values[name].base)) is None:
            raise MismatchError(f"Layer {name!r} cannot be replaced: it is no output of a torch function.")
        usual = next((site for site in self.plain.sites if site.key == key and site.kind == "head"), None)
        site = usual or Site(key, "channel", values[name].base, values[name].base.step)
        return replace(site, given_name=name)

    def axes(self, name: str) -> Axes:
        return self.layout.axes(self.site(name))

    def prepare(self, names: Iterable[str], baseline: Any, reference: Any) -> None:
        """Find the stand-ins of these layers."""
        sites = [self.site(name) for name in dict.fromkeys(names)]
        usual = not any(site.given_name for site in sites)
        means = reference_of(self.model, reference, None if usual else [s.name for s in sites], self.request)
        chosen = None if usual else {site.key: site.name for site in sites}
        self._stand_ins = StandIns.of(
            self.model, paired(self.model, self.inputs, baseline), means, chosen, self.request
        )

    def masks(self, each: list[Mapping[str, Any]], keep: bool) -> dict[str, Tensor]:
        """For each layer, the units [sample, unit] to replace, from each sample's indices or masks."""
        if len(each) != self.samples:
            raise ValueError(
                f"There are {len(each)} sets of units for {self.samples} samples: give one each, or one."
            )
        masks: dict[str, Tensor] = {}
        for sample, chosen in enumerate(each):
            for name, units in chosen.items():
                size, kind = self.axes(name).unit.size, self.site(name).kind
                mask = masks.setdefault(name, torch.zeros(self.samples, size, dtype=torch.bool))
                mask[sample] = as_mask(units, size, name, kind) ^ keep
        return masks

    def edited(self, edits: Mapping[Site, Edit]) -> Pass:
        """One pass, in which each site's output goes through its edit."""
        by_key: dict[Key, Edit] = {}
        for site, edit in edits.items():
            by_key[site.key] = _checked(edit, site, by_key.get(site.key))
        run = Pass(self.model, self.inputs, _Patcher(by_key), self.request)
        now = {site.key: site for site in run.sites}
        for site in edits:
            owners = self.layout.axes(site).owners
            if owners is not None and site.key in now:
                later = run.layout.axes(now[site.key]).owners
                if later is None or not later.equal(owners):
                    raise _rerouted(site)
        return run

    def patched(self, masks: Mapping[str, Tensor]) -> Pass:
        def edit(site: Site, mask: Tensor) -> Edit:
            axes = self.layout.axes(site)
            return lambda tensor: axes.where(mask, self._stand_ins.at(site, axes, tensor), tensor)

        chosen = ((site, mask) for name, mask in masks.items() if mask.any() for site in self.sites(name))
        return self.edited({site: edit(site, mask) for site, mask in chosen})

    def scores(self, masks: Mapping[str, Tensor]) -> Tensor:
        return self.scores_of(self.patched(masks))

    def scores_of(self, run: Pass) -> Tensor:
        return run.scores.reshape(-1)[self.layout.score_index(None).to(run.scores.device)]

    def question(self, request: Request) -> tuple[Request, Tensor | None]:
        return one_question(self.layout, request, self.inputs.kwargs.get("attention_mask"))


def _checked(edit: Edit, site: Site, before: Edit | None) -> Edit:
    def checked(tensor: Tensor) -> Tensor:
        if tensor.numel() != site.value.size:
            raise _rerouted(site)
        return edit(before(tensor) if before else tensor)

    return checked


def _rerouted(site: Site) -> MismatchError:
    return MismatchError(
        f"Layer {site.name!r} gets other tokens once earlier units are replaced, as a routed expert does, so its "
        'own units cannot be replaced with them. Leave such layers out, as unit="head" does.'
    )


def as_mask(units: Any, size: int, layer: str, what: str) -> Tensor:
    """Truth values [unit], from indices or from a mask of any shape."""
    given = torch.as_tensor(
        sorted(units)
        if isinstance(units, set | frozenset)
        else np.asarray(units.cpu() if isinstance(units, Tensor) else units)
    )
    if given.dtype == torch.bool:
        if given.numel() != size:
            raise ValueError(f"Layer {layer!r} has {size:,} {what}s, and its mask has {given.numel():,}.")
        return given.reshape(-1)
    if given.is_floating_point() and not given.equal(given.round()):
        raise ValueError(f"The {what}s of layer {layer!r} must be whole indices or a mask of truth values.")
    index = given.long().reshape(-1)
    if not size or (len(index) and not 0 <= index.min() <= index.max() < size):
        raise ValueError(f"Layer {layer!r} has {size:,} {what}s, and an index lies outside them.")
    return torch.zeros(size, dtype=torch.bool).index_fill_(0, index, True)
