"""Effects: gradient × (value − stand-in), summed over each unit's elements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from torch import Tensor

from effpath.core.errors import NonFiniteError, UnsupportedError, unknown_layer
from effpath.effects.activation_sites import Key, Site
from effpath.effects.axes import POSITION, SAMPLE, UNIT, Axes
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import CircuitSettings
from effpath.effects.passes import Layout
from effpath.effects.stand_ins import StandIns
from effpath.effects.units import Units
from effpath.kernels.jit import Array
from effpath.trace.indexing import working
from effpath.walk.explained_score import ExplainedScore


class Attribution:
    """The effects of a batch's sites, as their gradients arrive."""

    def __init__(self, layout: Layout, sites: Iterable[Site], stand_ins: StandIns, by_position: Any) -> None:
        self.layout, self.sites, self._stand_ins = layout, {site.key: site for site in sites}, stand_ins
        self._by_position = matching(by_position, [site.name for site in self.sites.values()])
        self._changes: dict[Key, Tensor] = {}
        self.effects: dict[Key, Tensor] = {}

    def change(self, site: Site, keep: bool = True) -> Tensor:
        """A site's values less its stand-ins. Without ``keep``, the memory is let go."""
        if site.key not in self._changes:
            assert site.data is not None
            axes, data = self.layout.axes(site), site.data.to(working(site.data.dtype))
            if self._stand_ins.kind != "zero":
                data = (axes.split(data) - self._stand_ins.at(site, axes, data)).reshape(data.shape)
            self._changes[site.key], site.data = data, None
        return self._changes[site.key] if keep else self._changes.pop(site.key)

    def add(self, key: Key, gradient: Tensor, keep: bool) -> None:
        if (site := self.sites.get(key)) is None:
            return
        if gradient.numel() != site.value.size:
            raise UnsupportedError(
                f"Layer {site.name!r} changes its shape between the baseline and the input, as a routed expert "
                "does, so its gradients cannot be averaged. Leave steps= out."
            )
        roles = (SAMPLE, UNIT, POSITION) if site.name in self._by_position else (SAMPLE, UNIT)
        change = self.change(site, keep)
        total = self.layout.axes(site).total(change * gradient.reshape(change.shape), *roles)
        self.effects[key] = self.effects[key] + total if key in self.effects else total

    def divide(self, by_sample: Tensor) -> None:
        for key, effects in self.effects.items():
            owners = self.layout.axes(self.sites[key]).owners
            rows = by_sample if owners is None or effects.ndim == 2 else by_sample[owners]
            self.effects[key] = (effects / rows.view(-1, *[1] * (effects.ndim - 1))).to(effects.dtype)

    def reached(self) -> list[Site]:
        """The sites that have a gradient."""
        return [site for key, site in self.sites.items() if key in self.effects]

    def circuits(
        self, units: Units, settings: CircuitSettings, explained: ExplainedScore, **columns: Sequence[Any]
    ) -> list[Circuit]:
        rows = np.zeros((self.layout.samples, units.starts[-1]), explained.score.cpu().numpy().dtype)
        maps: list[dict[str, list[Array]]] = [defaultdict(list) for _ in rows]
        for site in reversed(self.reached()):
            axes, effects = self.layout.axes(site), self.effects[site.key].cpu()
            if not effects.isfinite().all():
                raise NonFiniteError(
                    f"The effects of layer {site.name!r} are NaN or infinite, although the scores are not. Its "
                    "values are, or an op after it has no finite gradient there, such as a square root at 0."
                )
            if effects.ndim == 3:
                for mine, each in zip(maps, _by_position(effects, axes)):
                    mine[site.name][:0] = [each] if each.size else []
                effects = axes.by_sample(effects.sum(2))
            rows[:, units.span(site.name)] += effects.numpy()
        classes = {
            name: [None if c < 0 else c for c in getattr(explained, name).tolist()]
            for name in ("target", "against", "predicted")
        }
        facts = {"score": explained.score.tolist(), **classes, **columns}
        return [
            Circuit(
                units,
                row,
                settings,
                by_position={name: _in_turn(calls) for name, calls in reversed(maps[i].items()) if calls},
                **{name: column[i] for name, column in facts.items()},
            )
            for i, row in enumerate(rows)
        ]


def _by_position(effects: Tensor, axes: Axes) -> list[Array]:
    """Each sample's effects [unit, ...]. Where samples have unequal numbers of rows, those are positions too."""
    if axes.owners is None:
        return list(effects.reshape(*effects.shape[:2], *axes.positions or (1,)).numpy())
    rows = effects.reshape(*effects.shape[:2], *axes.positions).transpose(0, 1)
    found = [rows[:, axes.owners == sample].numpy() for sample in range(axes.samples)]
    return [
        each[:, 0] if len(axes.owners) == each.shape[1] == 1 and axes.positions else each for each in found
    ]


def _in_turn(calls: list[Array]) -> Array:
    """The positions of a layer that runs several times, such as a recurrent cell, follow each other."""
    return calls[0] if len(calls) == 1 else np.concatenate([each.reshape(len(each), -1) for each in calls], 1)


def matching(patterns: Any, names: list[str]) -> set[str]:
    """All names for ``True``, or those that fit one or several patterns. A pattern that fits none is refused."""
    if isinstance(patterns, bool | None):
        return set(names) if patterns else set()
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (some := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise unknown_layer(pattern, names)
        found |= some
    return found
