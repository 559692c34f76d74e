"""Patching: running a batch with chosen channels, heads or neurons replaced by their stand-ins."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.batches import arguments_first
from effpath.capture.forward import Call
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import EffpathError, MismatchError, unknown_layer
from effpath.core.models import Model
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.axes import POSITION, SAMPLE, UNIT, Axes
from effpath.effects.circuit import Circuit
from effpath.effects.gradient_hooks import is_in_place
from effpath.effects.nodes import Wiring
from effpath.effects.passes import Pass, parameter_names
from effpath.effects.reference import Reference
from effpath.effects.stand_ins import StandIns, check_one_kind, reference_of
from effpath.effects.unit_set import LayerUnits, UnitSet, unit_sets
from effpath.effects.units import Units
from effpath.effects.untraced import CallNoter, Edit, untraced
from effpath.walk.batch_splitting import parts_of
from effpath.walk.question import one_question
from effpath.walk.request import Request
from effpath.walk.sample_digests import input_keys
from effpath.walk.scores import SAY_WHICH, before_closing

T = TypeVar("T")


def patch(
    model: Model,
    x: Any,
    units: Any,
    *,
    keep: bool = False,
    baseline: Any = None,
    reference: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
    task: str | None = None,
    positions: Any = None,
) -> Tensor:
    """Activation patching: the scores [sample, class] with some units replaced by their stand-ins.

    Args:
        units: Channels, heads or neurons: a table such as ``path.top(10)``, a circuit such as
            ``circuit.top(10)``, a path, or a mapping from layer names to indices or masks. Give one for all
            samples, or one for each. A table with the column ``position`` names its units at those positions.
        keep: Replace all other units instead, in all the layers that these were chosen from.
        baseline, reference: The stand-ins, as for ``circuits``. By default they are those that the units were
            found with, or else zero.
        scores, task, positions: As for ``extract``, with one position for each sample. By default the task
            and the position are those that the units were found for.
    """
    check_one_kind(baseline, reference)
    sets, shared = unit_sets(units, model)
    own_stand_ins = baseline is None and reference is None
    if own_stand_ins:
        reference = own_means(sets, keep)
    request = Request.about(
        model, x, scores=scores, task=task or _own_task(sets, positions), positions=positions
    )
    with evaluating(model) as inner:
        names, found = [name for each in sets for name in each.layers], []
        for patcher, mine in patchers(inner, x, request, sets, shared, baseline):
            mine = _past_padding(patcher, mine)
            position = _scored_positions(patcher, mine, shared)
            reference = patcher.prepare(names, patcher.baseline, reference)
            found.append(
                patcher.scores_of(patcher.replaced(mine, keep, own_stand_ins and not reference), position)
            )
        return torch.cat(found)


def patchers(
    model: nn.Module, x: Any, request: Request, units: list[Any], shared: bool, baseline: Any
) -> Iterator[tuple[Patcher, list[Any]]]:
    """A patcher for each batch of ``x``, with its samples' entries of ``units``, or the one that is ``shared``."""
    first = 0
    for part in parts_of(model, arguments_first(x, model), request, baseline=baseline):
        patcher = Patcher(model, part.inputs, request, part.baseline)
        low, first = first, first + patcher.samples
        if not shared and len(units) < first:
            break
        patcher.request = request.part(low, patcher.samples)
        yield patcher, units * patcher.samples if shared else units[low:first]
    if not shared and len(units) != first:
        raise ValueError(f"There are {len(units)} sets of units for {first} samples: give one each, or one.")
    request.check_samples(first)


def own_reference(circuit: Circuit, baseline: Any, reference: Any) -> Any:
    """The reference to use with a circuit, so that its stand-ins never turn into zeros unnoticed."""
    if baseline is not None or reference is not None:
        return reference
    return own_means(
        [UnitSet(stand_in=circuit.settings.stand_in, reference=circuit.settings.reference)], True
    )


def own_means(
    sets: list[UnitSet], keep: bool, remedy: str = "Pass the baseline here too, or a reference="
) -> Reference | None:
    """The means that the sets were found with. A table's own stand-ins serve only for its own rows."""
    for each in (each for each in sets if each.needs_stand_ins):
        if keep or any(units.stand_in is None and len(units.unit) for units in each.layers.values()):
            how = {"baseline": "baseline=", "mean": "reference="}.get(
                str(each.stand_in), "baseline= or reference="
            )
            raise ValueError(f"The units were found with {how}, so zero is not their stand-in. {remedy}.")
    return sets[0].reference if sets else None


def _own_task(sets: list[UnitSet], positions: Any) -> str | None:
    """A mean over several tokens of a tagger has no position, and gets the scores of all."""
    tasks = {each.task for each in sets if each.task}
    if len(tasks) > 1:
        raise MismatchError(f"The units were found for the tasks {sorted(tasks)}. Pass task=.")
    unplaced = positions is None and any(each.position is None for each in sets)
    return "classification" if tasks == {"tokens"} and unplaced else next(iter(tasks), None)


def _past_padding(patcher: Patcher, sets: list[UnitSet]) -> list[UnitSet]:
    """Each sample's set with its positions on the same tokens, where the padding before them has changed."""
    if not patcher.layout.padding.any and not any(each.padding for each in sets):
        return sets

    @cache
    def pads(name: str) -> list[int]:
        site = patcher.site(name)
        if patcher.layout.axes(site).owners is not None:  # an expert's positions are not the tokens'
            return [each.padding or 0 for each in sets]
        return patcher.layout.tokens(site).real.byte().argmax(1).tolist()

    def moved(units: UnitSet, sample: int) -> UnitSet:
        if units.padding is None or not units.layers:
            return units
        by = {name: pads(name)[sample] - units.padding for name in units.layers}
        position = None if units.position is None else units.position + (list(by.values())[-1])
        return replace(units, layers={n: units.layers[n].moved(by[n]) for n in by}, position=position)

    return [moved(units, sample) for sample, units in enumerate(sets)]


def _scored_positions(patcher: Patcher, sets: list[UnitSet], shared: bool) -> Tensor | None:
    """The token whose scores each sample gets. Units that are tried on other prompts go by the last."""
    request, own = patcher.request, [each.position for each in sets]
    if not request.per_token or request.positions is not None or not own or None in own:
        return one_question(patcher.layout, request).position
    if (
        shared
        and request.task == "next-token"
        and not sets[0].at_positions
        and patcher.keys() != [sets[0].key]
    ):
        last = one_question(patcher.layout, request).position
        if last is not None and set(last.tolist()) != {own[0]}:
            warnings.warn(
                f"The units were found for the scores after position {own[0]}, and these are the scores after "
                "each sample's last token. Pass positions= to choose.",
                stacklevel=3,
            )
        return last
    found = torch.tensor(own).expand(patcher.samples)[:, None]
    return one_question(patcher.layout, replace(request, positions=found)).position


def for_any_task(work: Callable[[Request], T], request: Request) -> T:
    """For work that explains no score, so that a model with scores for each token needs no ``task=``."""
    try:
        return work(request)
    except ValueError as error:
        if request.per_token or SAY_WHICH not in str(error):
            raise
        try:
            return work(replace(request, task="tokens"))
        except ValueError as second:
            raise second if isinstance(second, EffpathError) else error from None


class EditingFinder(SiteFinder):
    """Passes the output of each call that ``edits`` names through its edit."""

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

    def __init__(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        request: Request,
        baseline: ModelInputs | None = None,
        noter: CallNoter | None = None,
    ) -> None:
        self.model, self.inputs, self.request, self.baseline = model, inputs, request, baseline
        self.plain = Pass(model, inputs, noter or CallNoter(parameter_names(model)), request)
        self.layout, self.samples = self.plain.layout, self.plain.layout.samples
        self._sites: dict[str, list[Site]] = {}
        for site in self.plain.sites:
            self._sites.setdefault(site.name, []).append(site)
        self._stand_ins = StandIns()
        # Only a trace finds the logits behind a closing softmax.
        closed = before_closing(self.layout.scores, self.layout.score_index(None).flatten()[:1])[0]
        self._needs_trace = closed is not self.layout.scores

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

    def prepare(self, names: Iterable[str], baseline: Any, reference: Any) -> Reference | None:
        """Find the stand-ins of these layers. Give the reference's means, which serve later batches too."""
        sites = [self.site(name) for name in dict.fromkeys(names)]
        usual = not any(site.given_name for site in sites)
        means = reference_of(self.model, reference, None if usual else [s.name for s in sites], self.request)
        chosen = None if usual else {site.key: site.name for site in sites}
        self._stand_ins = StandIns.of(self.model, baseline, means, chosen, self.request)
        return means

    def keys(self) -> list[int]:
        """The digest of each sample's input."""
        return input_keys(self.plain.own_inputs, self.layout.placements).tolist()

    def replaced(self, each: Sequence[UnitSet], keep: bool = False, own_stand_ins: bool = False) -> Pass:
        """One pass in which each sample's units, or with ``keep`` all others, hold their stand-ins.

        Those come from ``prepare`` or, with ``own_stand_ins``, from the sets' rows.
        """
        edits: dict[Site, Edit] = {}
        for name in dict.fromkeys(name for chosen in each for name in chosen.layers):
            layer = [chosen.layers.get(name) for chosen in each]
            own = own_stand_ins and any(units and units.stand_in is not None for units in layer)
            if not own and not any(units and units.at_positions for units in layer):
                edits |= self._edits(name, self._mask(name, layer, keep))
            elif len(self.sites(name)) > 1:
                raise MismatchError(f"Layer {name!r} runs once for each time step, so it takes no positions.")
            else:
                edits[self.site(name)] = partial(self._at_positions, self.site(name), layer, keep, own)
        return self.edited(edits)

    def _mask(self, name: str, layer: list[LayerUnits | None], keep: bool) -> Tensor:
        """[sample, unit]: the units to replace. A sample whose set does not name the layer keeps it whole."""
        size, kind = self.axes(name).unit.size, self.site(name).kind
        none = torch.zeros(size, dtype=torch.bool)
        return torch.stack([none if each is None else each.mask(size, name, kind) ^ keep for each in layer])

    def _at_positions(
        self, site: Site, layer: list[LayerUnits | None], keep: bool, own: bool, tensor: Tensor
    ) -> Tensor:
        """Where samples have unequal shares, a sample's positions run through its rows."""
        axes = self.layout.axes(site)
        shape = axes.sample.size, axes.unit.size, math.prod(axes.positions)
        chosen, values = np.zeros(shape, bool), np.zeros(shape)
        for sample, units in enumerate(layer):
            if units is None:
                continue
            if axes.owners is None:
                units.mark(chosen[sample], values[sample], site.name, site.kind)
                chosen[sample] ^= keep
                continue
            rows = (axes.owners == sample).numpy()
            mask, listed = (np.zeros((shape[1], rows.sum() * shape[2]), kind) for kind in (bool, float))
            units.mark(mask, listed, site.name, site.kind)
            for table, mine in ((chosen, mask ^ keep), (values, listed)):
                table[rows] = mine.reshape(shape[1], -1, shape[2]).swapaxes(0, 1)
        where, new = (
            axes.spread(torch.from_numpy(each), SAMPLE, UNIT, POSITION) for each in (chosen, values)
        )
        where, new = where.to(tensor.device), new if own else self._stand_ins.at(site, axes, tensor)
        return torch.where(where, new.to(tensor), axes.split(tensor)).reshape(tensor.shape)

    def edited(self, edits: Mapping[Site, Edit]) -> Pass:
        """One pass, in which each site's output goes through its edit."""
        run = self.unchecked({site: _checked(edit, site) for site, edit in edits.items()})
        now = {site.key: site for site in run.sites}
        for site in edits:
            owners = self.layout.axes(site).owners
            if owners is not None and site.key in now:
                later = run.layout.axes(now[site.key]).owners
                if later is None or not later.equal(owners):
                    raise _rerouted(site)
        return run

    def unchecked(self, edits: Mapping[Site, Edit]) -> Pass:
        """The same, for edits that hold whichever tokens a router sends to a site."""
        by_key: dict[Key, Edit] = {}
        for site, edit in edits.items():
            by_key[site.key] = partial(_in_turn, by_key[site.key], edit) if site.key in by_key else edit
        if not (self._needs_trace or any(self.layout.axes(site).owners is not None for site in edits)):
            if (quick := untraced(self.model, self.plain, by_key, self.request.scores)) is not None:
                return quick
            self._needs_trace = True
        return Pass(self.model, self.inputs, EditingFinder(by_key), self.request)

    def patched(self, masks: Mapping[str, Tensor]) -> Pass:
        """One pass in which the units [sample, unit] of each layer's mask hold their stand-ins."""
        return self.edited({k: v for name, mask in masks.items() for k, v in self._edits(name, mask).items()})

    def _edits(self, name: str, mask: Tensor) -> dict[Site, Edit]:
        def edit(site: Site, tensor: Tensor) -> Tensor:
            axes = self.layout.axes(site)
            return axes.where(mask, self._stand_ins.at(site, axes, tensor), tensor)

        return {site: partial(edit, site) for site in self.sites(name) if mask.any()}

    def scores_of(self, run: Pass, position: Tensor | None = None) -> Tensor:
        return run.scores.reshape(-1)[self.layout.score_index(position).to(run.scores.device)]


def _in_turn(first: Edit, second: Edit, tensor: Tensor) -> Tensor:
    return second(first(tensor))


def _checked(edit: Edit, site: Site) -> Edit:
    def checked(tensor: Tensor) -> Tensor:
        if tensor.numel() != site.value.size:
            raise _rerouted(site)
        return edit(tensor)

    return checked


def _rerouted(site: Site) -> MismatchError:
    return MismatchError(
        f"Layer {site.name!r} gets other tokens once earlier units are replaced, as a routed expert does, so its "
        'own units cannot be replaced with them. Leave such layers out, as unit="head" does.'
    )
