"""Mean ablation's stand-ins: each unit's mean over some inputs, with attention sinks kept apart.

The first token of a causal language model has activations hundreds of times larger than any other, and so may a
marker such as [SEP]. A mean that mixed those in would be unlike the value at any position.
"""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from effpath.core.errors import MismatchError, NonFiniteError
from effpath.effects.activation_sites import Site
from effpath.effects.axes import FEATURE, POSITION, SAMPLE, UNIT, Axes
from effpath.effects.passes import Layout
from effpath.kernels.jit import Array
from effpath.trace.indexing import working
from effpath.trace.padding import Tokens

MASSIVE = 8
"""A sink's norm is, in some layer, at least this many times the median of its sample's tokens."""
_REST, _ROWS = np.iinfo(np.int64).max, 256


class GroupMeans(NamedTuple):
    """One layer's means at some positions or tokens."""

    keys: Array
    """Rising. A token's id or, for the position that has ``k`` real tokens before it, ``-1 - k``."""
    means: Array
    """[key, unit, feature]."""


@dataclass(frozen=True, eq=False)
class Reference:
    """Each unit's mean over some inputs. Pass it as ``reference=``."""

    means: Mapping[str, Array]
    """For each layer, [unit, feature]: the mean over all real positions but sinks. A channel has one feature."""
    samples: int
    fingerprint: str
    groups: Mapping[str, GroupMeans] = field(default_factory=dict)
    """For each layer, the means that take its place at sinks or, ``by_position``, at every position."""
    by_position: bool = False

    def __repr__(self) -> str:
        keys = sorted({key for each in self.groups.values() for key in each.keys.tolist()})
        named = ", ".join(f"token {key}" if key >= 0 else f"position {-1 - key}" for key in keys)
        apart = ", by position" if self.by_position else f", with {named} kept apart" if keys else ""
        return f"<Reference: the means of {len(self.means)} layers over {self.samples:,} samples{apart}>"

    def arrays(self) -> list[Array]:
        return [*self.means.values(), *(array for each in self.groups.values() for array in each)]

    def at(self, name: str, axes: Axes, like: Tensor) -> Tensor:
        """A layer's stand-ins, which broadcast against ``axes.split``. Its positions are ``axes.tokens``."""
        means = self.means.get(name)
        if means is None or means.shape != (axes.unit.size, axes.feature.size):
            why = "never ran for the reference" if means is None else "has another width for the reference"
            raise MismatchError(f"Layer {name!r} {why}, so it has no mean. Give more or other inputs.")
        if (groups := self.groups.get(name)) is None or axes.tokens is None:
            return axes.spread(torch.as_tensor(means).to(like.device, working(like.dtype)), UNIT, FEATURE)
        rows = _rows(torch.as_tensor(groups.keys), tokens := axes.tokens())
        if (
            self.by_position
            and axes.owners is None
            and axes.positions
            and ((rows == len(groups.keys)) & tokens.real).any()
        ):
            raise MismatchError(
                f"The reference has means for {len(groups.keys)} positions, and a sample has "
                f"{int(tokens.order.max()) + 1}. Means by position serve inputs of one template."
            )
        table = torch.as_tensor(np.concatenate([groups.means, means[None]])).to(
            like.device, working(like.dtype)
        )
        if (rows == rows[:1]).all():
            return axes.spread(table[rows[0].to(like.device)], POSITION, UNIT, FEATURE)
        return axes.spread(table[rows.to(like.device)], SAMPLE, POSITION, UNIT, FEATURE)


def _rows(keys: Tensor, tokens: Tokens) -> Tensor:
    """Each position's place among ``keys``, and else their number. Its order counts before its token."""
    rows = torch.full_like(tokens.order, len(keys))
    for key, known in ((tokens.id, tokens.id >= 0), (-1 - tokens.order, tokens.order >= 0)):
        place = torch.searchsorted(keys, key.contiguous()).clamp(max=len(keys) - 1)
        rows = torch.where((keys[place] == key) & known & tokens.real, place, rows)
    return rows


class _Sums:
    """One layer's sums and counts, by the keys of ``GroupMeans``. All other positions have the key ``_REST``."""

    def __init__(self) -> None:
        self.keys, self.counts, self.totals = torch.empty(0).long(), torch.empty(0).long(), torch.empty(0)

    def add(self, values: Tensor, keys: Tensor, real: Tensor) -> None:
        """``values`` are [row, position, unit, feature]."""
        if len(self.keys) and self.totals.shape[1:] != values.shape[2:]:  # an input's length may vary
            return
        values = values if real.all() else values.where(real.to(values.device)[..., None, None], 0)
        if (keys == keys[:1]).all():
            values, keys, counts = values.sum(0), keys[0], real.sum(0)
        else:
            values, keys, counts = values.flatten(0, 1), keys.flatten(), real.flatten().long()
        self.keys, group = torch.cat([self.keys, keys]).unique(return_inverse=True)
        old, new = group.split([len(self.counts), len(keys)])
        totals = torch.zeros(len(self.keys), *values.shape[1:], dtype=torch.float64)
        for rows, some in zip(new.split(_ROWS), values.split(_ROWS)):
            totals.index_add_(0, rows, some.cpu().double())
        self.totals = totals.index_add_(0, old, self.totals) if len(old) else totals
        self.counts = torch.zeros_like(self.keys).index_add_(0, group, torch.cat([self.counts, counts]))

    def means(self, sinks: Tensor, by_position: bool) -> tuple[Array, GroupMeans]:
        seen, sink = self.counts > 0, torch.isin(self.keys, sinks)
        rest, apart = seen & ~sink, seen & (self.keys != _REST if by_position else sink)
        rest = rest if rest.any() else seen
        table = self.totals[apart] / self.counts[apart][:, None, None]
        groups = GroupMeans(self.keys[apart].numpy(), (table.float() if by_position else table).numpy())
        return (self.totals[rest].sum(0) / self.counts[rest].sum()).numpy(), groups


def means_over(
    batches: Iterable[tuple[Layout, list[Site]]],
    fingerprint: str,
    *,
    causal: bool = False,
    by_position: bool = False,
) -> Reference:
    """From each batch's layout, and its sites with their values. A ``causal`` model's first token is a sink."""
    sums: dict[str, _Sums] = defaultdict(_Sums)
    votes, samples, lengths = _SinkVotes(causal), 0, set()
    for layout, sites in batches:
        samples += layout.samples
        sites = [site for site in sites if site.data is not None and site.value in layout.placements]
        massive = set() if by_position else votes.massive(layout, sites)
        for site in sites:
            axes, tokens, values = layout.axes(site), layout.tokens(site), _by_place(layout, site)
            site.data, keys = None, torch.full_like(tokens.order, _REST)
            if by_position and (axes.owners is None or layout.padding.has_tokens(site.value)):
                keys = keys.where(tokens.order < 0, -1 - tokens.order)
                lengths |= set(tokens.real.sum(1).tolist()) if site is sites[0] else set()
            elif massive and _is_sequence(layout, site):
                known = torch.tensor(sorted(massive))
                keys = torch.cat([known, torch.tensor([_REST])])[_rows(known, tokens)]
            sums[site.name].add(values, keys, tokens.real)
            if not sums[site.name].totals.isfinite().all():
                raise NonFiniteError(f"The reference gives NaN or infinity, first in {site.described}.")
            if not tokens.real.any() and axes.owners is None:
                raise ValueError(
                    "A batch of the reference is padding alone: its mask marks no token as real."
                )
    if not samples:
        raise ValueError("The reference is empty: it has no batch.")
    if len(lengths) > 1:
        warnings.warn(
            f"The reference's samples have from {min(lengths)} to {max(lengths)} positions, so those do not line "
            "up. Means by position serve inputs of one template.",
            stacklevel=3,
        )
    sinks = torch.tensor(sorted(votes.sinks(samples))).long()
    found = {name: each.means(sinks, by_position) for name, each in sums.items() if each.counts.any()}
    means = {name: each for name, (each, _) in found.items()}
    groups = {name: each for name, (_, each) in found.items() if len(each.keys)}
    return Reference(means, samples, fingerprint, groups, by_position)


def _by_place(layout: Layout, site: Site) -> Tensor:
    assert site.data is not None
    return layout.axes(site).total(site.data.to(working(site.data.dtype)), SAMPLE, POSITION, UNIT, FEATURE)


def _is_sequence(layout: Layout, site: Site) -> bool:
    """Whether its positions are tokens, or a row of patches in a model with attention."""
    return layout.padding.has_tokens(site.value) or len(layout.axes(site).positions) == 1


class _SinkVotes:
    """Finds the sinks: the first position, and the tokens that most samples have, if they are mostly massive."""

    def __init__(self, causal: bool) -> None:
        self._causal = causal
        self._met: Counter[int] = Counter()
        self._massive: Counter[int] = Counter()

    def massive(self, layout: Layout, sites: list[Site]) -> set[int]:
        """Count a batch. Give the keys that have been massive so far, whose sums must be kept apart."""
        ratios: dict[bytes, tuple[Tokens, Tensor]] = {}
        for site in sites if any(each.kind == "head" for each in sites) or self._causal else ():
            axes = layout.axes(site)
            if site.kind == "channel" and axes.owners is None and len(axes.positions) == 1:
                tokens, norms = layout.tokens(site), _by_place(layout, site).flatten(2).norm(dim=2).cpu()
                ratio = (norms / norms.where(tokens.real, torch.nan).nanmedian(1, True).values).nan_to_num(
                    0, 0
                )
                axis = tokens.id.numpy().tobytes()
                ratios[axis] = tokens, ratio.maximum(ratios[axis][1]) if axis in ratios else ratio
        for tokens, ratio in ratios.values():
            keys, known = tokens.id.where(tokens.order != 0, -1), (tokens.id >= 0) | (tokens.order == 0)
            self._met.update(keys[known & tokens.real].tolist())
            self._massive.update(keys[known & tokens.real & (ratio >= MASSIVE)].tolist())
        return set(self._massive) | ({-1} if self._causal else set())

    def sinks(self, samples: int) -> set[int]:
        found = {key for key, count in self._massive.items() if 2 * count >= max(self._met[key], samples)}
        return found | ({-1} if self._causal else set())
