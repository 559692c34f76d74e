"""The first steps of a contrast's walk: from several seeded scores to the terms of one neuron.

Seeds pass back through data movement, scales and shifts to the first sum. There each term is multiplied by its
neuron's seed, terms that share a source are added, and the usual selection runs on the result. In every layer on the
way, the target's neuron stands for all the seeded ones.

A contrast is *lost* if its terms have no positive total. θ is then a share of its positive terms.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from effpath.core.errors import UnsupportedError
from effpath.kernels.terms import Cut, Picked, Terms
from effpath.trace import Step, Value
from effpath.trace.graph import ENDS, MOVES
from effpath.trace.indexing import constant_at, restride, unbroadcast
from effpath.walk.rules import RULES, Critical, Links
from effpath.walk.start import Start

PASSED = MOVES | {"max_pool", "affine", "activation"}
_EVERY_TERM = Cut(theta=1, floor=0)
_FEW_TERMS = 3
_NEAR_TIE = 0.1  # the total, as a share of the positive terms


class Seeded(NamedTuple):
    """Seeded elements of one value, in the order of the start's entries: by row, and the target's first."""

    entry: Tensor
    element: Tensor
    seed: Tensor


class TermChoice:
    """Chooses among the terms of a contrast's first sum, and notes the near ties."""

    def __init__(self, start: Start) -> None:
        self._one_term_if_lost = start.one_term_if_lost
        self.near_tie = torch.zeros_like(start.direction, dtype=torch.bool)
        """For each row of the start: whether its terms all but cancel, so that a few reach θ of their total."""

    def among(self, terms: Tensor, neurons: Critical) -> Picked:
        """The critical ones of a row of terms for each neuron."""
        if neurons.cut.theta >= 1 or self._one_term_if_lost:
            return neurons.select_among(terms)
        terms = terms.to(neurons.index.device)
        directed = terms * neurons.direction[:, None]
        wide = torch.float32 if terms.device.type == "mps" else torch.float64
        total, positive = directed.sum(1, dtype=wide), directed.clamp(min=0).sum(1, dtype=wide)
        picked = neurons.select_among(terms.masked_fill((total <= 0)[:, None] & (directed < 0), 0))
        if len(terms) == len(self.near_tie):
            count = torch.bincount(picked.target, minlength=len(terms))
            few = (count <= _FEW_TERMS) & (2 * count < (directed > 0).sum(1))
            self.near_tie = few & (total > 0) & (total < _NEAR_TIE * positive)
        return picked

    def among_listed(self, row: Tensor, terms: Tensor, neurons: Critical) -> Tensor:
        """The places of the critical ones among terms that are listed row by row."""
        counts = torch.bincount(row, minlength=len(neurons.index))
        starts, width = counts.cumsum(0) - counts, max(int(counts.max()), 1)
        table = terms.new_zeros(len(counts), width)
        table[row, torch.arange(len(row), device=row.device) - starts[row]] = terms
        picked = self.among(table, neurons)
        return starts[picked.target] + picked.source % width

    def of_single_logit(self, step: Step, critical: Critical) -> Links | None:
        """The synapses of the first sum behind one logit that stands for two classes."""
        every = replace(critical, cut=_EVERY_TERM)
        raising = RULES[step.kind](step, every)
        if raising is None or raising.direction is not None:  # no sum
            return RULES[step.kind](step, critical)
        lowering = RULES[step.kind](step, replace(every, direction=-critical.direction))
        assert lowering is not None
        targets = torch.cat([raising.target, lowering.target]).long()
        row, order = torch.searchsorted(critical.index, targets).sort(stable=True)
        terms = torch.cat([raising.contribution, lowering.contribution])[order]
        return _some(raising, order[self.among_listed(row, terms, critical)])


class Contrast:
    """The steps from a start to its first sums. ``visits`` gives what the walk finds in them."""

    def __init__(self, start: Start, stop: int, choice: TermChoice) -> None:
        self._rows, self._width = start.elements.shape
        self._direction, self._choice = start.direction, choice
        self._seeded: dict[Step, Seeded] = {}
        self._passed: dict[Step, dict[int, Tensor]] = {}
        """For each step that seeds pass through: by operand, which rows have seeds there."""
        entries = torch.arange(start.elements.numel(), device=start.elements.device)
        waiting = defaultdict(list)
        waiting[start.value.base.step].append(
            Seeded(entries, start.elements.flatten(), start.seeds.flatten())
        )
        while waiting:
            step = max(waiting, key=lambda each: each.index)
            self._seeded[step] = seeded = _joined(waiting.pop(step))
            if step.index < stop or step.kind in ENDS:
                raise UnsupportedError(
                    f"The contrast's scores come from layer {step.name!r}, which is an input or lies before the "
                    "last layers that were asked for. Give LastLayers a larger count, or leave against= out."
                )
            if step.kind in PASSED:
                self._passed[step] = {}
                for operand, part in _passed_back(step, seeded).items():
                    self._passed[step][operand] = self._has_row(part.entry)
                    waiting[step.inputs[operand].base.step].append(part)
        self.sums = [step for step in self._seeded if step not in self._passed]
        self.sums.sort(key=lambda step: int(self._seeded[step].entry[0]))  # the target's first

    def _has_row(self, entry: Tensor) -> Tensor:
        return torch.bincount(entry // self._width, minlength=self._rows) > 0

    def visits(self, cut_of: Callable[[Step], Cut]) -> dict[Step, tuple[Critical, Links]]:
        """Each step's critical neurons and synapses. A sum that holds no target and no chosen term has none."""
        cut = cut_of(self.sums[0]) if self.sums else _EVERY_TERM
        neurons = {step: self._standing_for(step, cut) for step in self._seeded}
        synapses = self._added_rows(neurons) or self._added_terms(neurons, cut)
        on_path: dict[Step, Tensor] = {}
        found = {}
        for step in sorted(self._seeded, key=lambda each: each.index):
            if step in self._passed:
                synapses[step] = self._handed_on(step, neurons, on_path)
            links, entry = synapses[step], self._seeded[step].entry
            on_path[step] = self._has_row(entry[entry % self._width == 0])
            on_path[step][links.target] = True
            found[step] = _in_order(neurons[step], on_path[step], links)
        return found

    def _standing_for(self, step: Step, cut: Cut) -> Critical:
        """For each row, its first seeded neuron in a step, with the value of them all."""
        entry, element, seed = self._seeded[step]
        first = torch.searchsorted(entry, torch.arange(self._rows, device=entry.device) * self._width)
        shares = seed.new_zeros(self._rows * self._width)
        shares.index_add_(0, entry, seed * step.output.at(element).to(seed))
        value = shares.view(self._rows, -1).sum(1)
        return Critical(element[first.clamp(max=len(entry) - 1)], value, self._direction, cut)

    # In the links below, a target is still the number of a row.

    def _handed_on(self, step: Step, neurons: dict[Step, Critical], on_path: dict[Step, Tensor]) -> Links:
        none = self._direction.new_empty(0, dtype=torch.int64)
        parts = [(none, none, neurons[step].value[:0], none)]
        for operand, has_row in self._passed[step].items():
            before = step.inputs[operand].base.step
            row = (has_row & on_path[before]).nonzero()[:, 0]
            source = neurons[before]
            parts.append((row, source.index[row], source.value[row], torch.full_like(row, operand)))
        row, index, contribution, operands = map(torch.cat, zip(*parts))
        return Links(row, index, contribution, operand=operands)

    def _added_rows(self, neurons: dict[Step, Critical]) -> dict[Step, Links] | None:
        """The usual head is one linear layer, whose rows can be added before any term is computed."""
        if len(self.sums) != 1 or (step := self.sums[0]).kind != "linear":
            return None
        entry, element, seed = self._seeded[step]
        critical = neurons[step]
        added = _AddedRows(
            **vars(critical), row=entry // self._width, element=element, seed=seed, choice=self._choice
        )
        try:
            links = RULES[step.kind](step, added)
        except _SourcesDiffer:
            return None
        return {step: links} if links else None

    def _added_terms(self, neurons: dict[Step, Critical], cut: Cut) -> dict[Step, Links]:
        """Any other first sums: list every term, and add those of one row that share a source."""
        if not self.sums:
            return {}
        listed = [_every_term(step, self._seeded[step]) for step in self.sums]
        offsets: dict[Value, int] = {}
        size, places = 0, []
        for step, links in zip(self.sums, listed):
            for operand in step.inputs:
                if offsets.setdefault(operand.base, size) == size:
                    size += operand.size
            starts = links.source.new_tensor([offsets[each.base] for each in step.inputs])
            places.append(starts[links.operand] + links.source)
        entry, terms = (
            torch.cat([getattr(each, name) for each in listed]) for name in ("target", "contribution")
        )
        keys, shared = (entry // self._width * size + torch.cat(places)).unique(return_inverse=True)
        totals = terms.new_zeros(len(keys)).index_add_(0, shared, terms)
        # An added term is recorded where the earliest of its entries has it: in the target's sum if it can be.
        order = entry.argsort(stable=True)
        first = torch.full_like(keys, len(order)).scatter_reduce_(
            0, shared[order], torch.arange(len(order), device=order.device), "amin"
        )
        chosen = self._choice.among_listed(keys // size, totals, replace(neurons[self.sums[0]], cut=cut))
        kept = torch.zeros_like(entry, dtype=torch.bool).index_fill_(0, order[first[chosen]], True)
        lengths = [len(each.source) for each in listed]
        found = {}
        for step, links, mine, total in zip(
            self.sums, listed, kept.split(lengths), totals[shared].split(lengths)
        ):
            row = links.target // self._width
            direction = None if links.direction is None else links.direction * self._direction[row]
            found[step] = _some(replace(links, target=row, contribution=total, direction=direction), mine)
        return found


def _joined(parts: list[Seeded]) -> Seeded:
    if len(parts) == 1:
        return parts[0]
    columns = [torch.cat(column) for column in zip(*parts)]
    order = columns[0].argsort()
    return Seeded(*(column[order] for column in columns))


def _passed_back(step: Step, seeded: Seeded) -> dict[int, Seeded]:
    """The seeds of each operand that gets any."""
    entry, element, seed = seeded
    if step.kind in ("affine", "activation"):
        source = unbroadcast(element, step.output.shape, step.inputs[0].shape)
        return {0: Seeded(entry, source, seed * _scale(step, element, source))}
    # A move's rule gives each neuron's value as its contribution, so numbers tell which entries it kept.
    numbers = torch.arange(len(entry), device=entry.device)
    links = RULES[step.kind](
        step, Critical(element, numbers, torch.ones_like(entry, dtype=torch.int8), _EVERY_TERM)
    )
    assert links is not None
    kept = links.contribution
    moved = (
        Seeded(entry, links.source, seed)
        if kept is numbers
        else Seeded(entry[kept], links.source, seed[kept])
    )
    if links.operand is None:
        return {0: moved} if len(kept) else {}
    return {i: Seeded(*(each[links.operand == i] for each in moved)) for i in links.operand.unique().tolist()}


def _scale(step: Step, element: Tensor, source: Tensor) -> Tensor | float:
    """An activation counts as the constant scale that takes its input to its output, turned as its rule has it."""
    if step.kind == "affine":
        return constant_at(step.args["scale"], element, step.output.shape)
    before, after = step.inputs[0].at(source), step.output.at(element)
    scale = (after / before).abs().nan_to_num(0, 0, 0) * torch.as_tensor(step.args["slope"]).sign()
    if step.args["off"] is not None:
        scale = scale * (after != step.args["off"])
    return scale * before.sign() if step.args["even"] else scale


def _every_term(step: Step, seeded: Seeded) -> Links:
    """The terms of a step's seeded neurons, times their seeds. Their targets are the start's entries."""
    elements, place = seeded.element.unique(return_inverse=True)
    seeds = seeded.seed.new_zeros(len(elements)).index_add_(0, place, seeded.seed)
    entries = torch.zeros_like(elements).scatter_reduce_(0, place, seeded.entry, "amin", include_self=False)
    values, parts = step.output.at(elements), []
    for sign in (1, -1):
        direction = torch.full_like(elements, sign, dtype=torch.int8)
        if links := RULES[step.kind](step, Critical(elements, values, direction, _EVERY_TERM)):
            parts.append(links)
            if links.direction is not None:  # no sum, but a product: it names the same sources both ways
                break
    if not parts:
        return Links(elements[:0], elements[:0], seeds[:0], operand=elements[:0])
    columns = {
        name: None if getattr(parts[0], name) is None else torch.cat([getattr(each, name) for each in parts])
        for name in ("target", "source", "contribution", "direction", "operand", "weight")
    }
    links = Links(**columns)  # type: ignore[arg-type]
    neuron = torch.searchsorted(elements, links.target.long())
    return replace(
        links,
        target=entries[neuron],
        source=links.source.long(),
        contribution=links.contribution.to(seeds) * seeds[neuron],
        direction=None if links.direction is None else links.direction * seeds[neuron].sign().to(torch.int8),
        operand=torch.zeros_like(neuron) if links.operand is None else links.operand.long(),
    )


def _some(links: Links, which: Tensor) -> Links:
    columns = {name: each[which] for name, each in vars(links).items() if isinstance(each, Tensor)}
    return replace(links, **columns)  # type: ignore[arg-type]


def _in_order(neurons: Critical, rows: Tensor, links: Links) -> tuple[Critical, Links]:
    """The neurons of some rows and their synapses, ordered as rules give them."""
    links = replace(links, target=neurons.index[links.target], distinct=False)
    for key in ("source", "operand", "target"):
        if (column := getattr(links, key)) is not None:
            links = _some(links, column.argsort(stable=True))
    kept = rows.nonzero()[:, 0]
    kept = kept[neurons.index[kept].argsort()]
    return Critical(neurons.index[kept], neurons.value[kept], neurons.direction[kept], neurons.cut), links


class _SourcesDiffer(Exception):
    """The seeded neurons of one row read different inputs, as those of two tokens do."""


@dataclass(frozen=True)
class _AddedRows(Critical):
    """One neuron for each row of the start, whose weights are the seeded sum of several neurons' weights."""

    row: Tensor
    element: Tensor
    seed: Tensor
    choice: TermChoice

    def select(self, terms: Terms) -> Picked:
        shape, of_values, _, of_weights = zip(*terms.axes)
        first, own = (restride(self.index, shape, strides) for strides in (of_values, of_weights))
        if not restride(self.element, shape, of_values).equal(first[self.row]):
            raise _SourcesDiffer
        (outputs, width), rows = terms.weights.shape, len(self.index)
        output, seed = restride(self.element, shape, of_weights), self.seed.to(terms.weights)
        if len(output) < outputs:  # a few classes of many: only their rows are read
            weights = seed.new_zeros(rows, width).index_add_(
                0, self.row, terms.weights[output] * seed[:, None]
            )
        else:
            mix = seed.new_zeros(rows * outputs).index_add_(0, self.row * outputs + output, seed)
            weights = mix.view(rows, outputs) @ terms.weights
        window = terms.windows[0].to(first.device)
        channels = torch.arange(width // len(window), device=first.device) * terms.channel_stride
        source = first[:, None] + (channels[:, None] + window).flatten()
        picked = self.choice.among(terms.values[source] * weights, self)
        weight = own[picked.target] * width + picked.source % width
        return Picked(picked.target, source.flatten()[picked.source], weight, picked.contribution)
