"""Describing units from tensors: their strongest examples and, for a model of tokens, their logit lens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn

from effpath.analysis.describing.descriptions import Description, Descriptions, Token
from effpath.analysis.describing.logit_lens import LogitLens, UnitOutput
from effpath.analysis.describing.strongest_examples import DescribedUnit, StrongestExamples, Vocabulary
from effpath.capture.forward import Call, ForwardPass
from effpath.capture.names import module_names
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Key, Site
from effpath.effects.passes import Pass, parameter_names
from effpath.effects.patching import Patcher, for_any_task
from effpath.effects.stand_ins import ValueKeeper
from effpath.effects.unit_set import EVERY, unit_rows, unit_sets
from effpath.effects.untraced import CallNoter
from effpath.walk.batch_splitting import check_batch_size, parts_of, split
from effpath.walk.request import Request


class DescribeOptions(NamedTuple):
    """How much to keep for each unit, and how many samples to run at once."""

    examples: int
    tokens: int
    batch_size: int | None


class _NamedKeeper(CallNoter):
    """Keeps the outputs that go by some layers' names, which spares the first batch a second pass."""

    def __init__(self, parameters: Mapping[int, str], names: set[str]) -> None:
        super().__init__(parameters)
        self._names, self._kept = names, dict[Key, Tensor]()

    def ran(self, forward: ForwardPass, call: Call) -> None:
        super().ran(forward, call)
        if call.name in self._names or (call.owner and call.owner.name in self._names):
            self._kept |= {
                (call.name, n): self.own_tracer.memory.hold(t) for n, t in enumerate(tensors(call.output))
            }

    def taken(self, sites: list[Site]) -> list[Site]:
        """The sites with their values, or none if one was not kept."""
        kept, self._kept = self._kept, {}
        plain = all(site.key in kept and kept[site.key].shape == site.value.shape for site in sites)
        return [replace(site, data=kept[site.key]) for site in sites] if plain else []


def described(
    model: nn.Module, units: Any, data: Any, request: Request, vocabulary: Vocabulary, asked: DescribeOptions
) -> Descriptions:
    """Use it inside ``evaluating``."""
    check_batch_size(asked.batch_size)
    batches = parts_of(model, data, request)
    first = next(batches)

    def patcher_for(request: Request) -> Patcher:
        keeper = _NamedKeeper(parameter_names(model), {row["layer"] for row in unit_rows(units, model)})
        return Patcher(
            model, next(split(model, first, request, asked.batch_size)).inputs, request, None, keeper
        )

    patcher = for_any_task(patcher_for, request)
    request = patcher.request
    wanted = _wanted(units, patcher)
    if not wanted:
        raise ValueError("There is no unit to describe. A node that is a whole layer, as an MLP is, is none.")
    names = dict.fromkeys(each.layer for each in wanted)
    sites = [
        replace(_read_at(site, patcher), given_name=name) for name in names for site in patcher.sites(name)
    ]
    read_at = {site.key: site.name for site in sites}
    strongest = StrongestExamples(wanted, asked.examples, vocabulary)
    parts = (
        part for each in chain([first], batches) for part in split(model, each, request, asked.batch_size)
    )
    if kept := cast(_NamedKeeper, patcher.plain.finder).taken(sites):
        strongest.add(patcher.plain, kept, next(parts))
    for batch in parts:
        run = Pass(model, batch.inputs, ValueKeeper({}, read_at), request)
        strongest.add(run, run.sites, batch)
        run.release()
    found = [strongest.result(each) for each in wanted]
    lenses: list[Tensor | None] = [None] * len(wanted)
    if request.per_token and asked.tokens:
        driven = [
            UnitOutput(patcher.site(each.layer), each.unit, side[2]) for each, side in zip(wanted, found)
        ]
        lenses = LogitLens(patcher)(driven)
    members = (
        Description(
            *each[:3], sign, examples, *(_top(lens, side, asked.tokens, vocabulary) for side in (1, -1))
        )
        for each, (sign, examples, _), lens in zip(wanted, found, lenses)
    )
    return Descriptions(members, strongest.samples)


def _wanted(units: Any, patcher: Patcher) -> list[DescribedUnit]:
    """Each unit once, in the order given. Its first row tells on which side and where it was found."""
    usual, found = {site.key for site in patcher.plain.sites}, {}
    for name, rows in unit_sets([units], patcher.model)[0][0].layers.items():
        if np.size(rows.unit):
            rows.mask(patcher.axes(name).unit.size, name, patcher.site(name).kind)
    modules = set(module_names(patcher.model).values())
    for row in unit_rows(units, patcher.model):
        name, unit = row["layer"], row["unit"]
        if unit == EVERY or (name, unit) in found:
            continue
        site = patcher.site(name)
        weighted = site.key in usual or site.value.step.kind not in ("activation", "product")
        kind = "neuron" if row.get("kind") == "neuron" or not weighted else site.kind
        sign = (
            int(np.sign(max(row.get("value", 0), row.get("stand_in", 0), key=abs))) if "value" in row else 0
        )
        rectified = site.key in usual and _is_rectified(site, patcher)
        at_start = not patcher.request.per_token and row.get("position") == 0
        activation = site.value.step.kind == "activation" or name in modules
        side = 1 if rectified or kind == "head" else sign
        found[name, unit] = DescribedUnit(name, kind, unit, side, at_start, activation and kind == "neuron")
    return list(found.values())


def _sole_reader(site: Site, patcher: Patcher) -> Any:
    steps = patcher.layout.trace.steps[site.value.base.step.index :]
    readers = [s for s in steps if s.kind != "reshape" and any(v.base is site.value.base for v in s.inputs)]
    return readers[0] if len(readers) == 1 else None


def _read_at(site: Site, patcher: Patcher) -> Site:
    """A batch norm may flip a weighted layer's channel, so that is read after it."""
    after = _sole_reader(site, patcher) if site.value.base.step.weighted else None
    if after is None or "batch_norm" not in after.op or after.output not in patcher.plain.finder.made_by:
        return site
    return replace(site, key=patcher.plain.finder.made_by[after.output], value=after.output)


def _is_rectified(site: Site, patcher: Patcher) -> bool:
    """Whether a channel's positive side is the one that counts: a batch norm or an activation reads it."""
    after = _sole_reader(site, patcher)
    return after is not None and (after.kind == "activation" or "batch_norm" in after.op)


def _top(lens: Tensor | None, side: int, count: int, vocabulary: Vocabulary) -> tuple[Token, ...]:
    if lens is None:
        return ()
    ids = (side * lens).topk(min(count, len(lens) // 2)).indices.tolist()
    names = vocabulary.names if vocabulary.names and len(vocabulary.names) == len(lens) else None
    return tuple(Token(names[each] if names else str(each), each, float(lens[each])) for each in ids)
