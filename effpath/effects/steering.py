"""``steer``: scaling chosen neurons, channels or heads while the model runs or generates."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.hooks import observing
from effpath.capture.inputs import parameters_of
from effpath.capture.names import children, module_names, unwrap
from effpath.capture.running import evaluating
from effpath.capture.tracer import quiet
from effpath.core.errors import MismatchError, UnsupportedError, unknown_layer
from effpath.core.interrupts import guarded
from effpath.core.models import Model
from effpath.core.structure import map_tensors, tensors
from effpath.effects.activation_sites import Site, attention_axes
from effpath.effects.axes import POSITION, SAMPLE, UNIT, Axes
from effpath.effects.gradient_hooks import is_in_place
from effpath.effects.passes import site_axes
from effpath.effects.patching import own_means
from effpath.effects.reference import Reference
from effpath.effects.stand_ins import check_one_kind, reference_of
from effpath.effects.unit_set import EVERY, LayerUnits, UnitSet, unit_sets
from effpath.trace import Step, Trace
from effpath.trace.layout import channel_coordinates
from effpath.trace.padding import Tokens, unmasked
from effpath.walk.request import Request
from effpath.walk.samples import recorded_samples

_CACHES = ("cache", "past_key_values", "cache_params")
"""What Hugging Face's models have called their cache."""


@guarded
def steer(
    model: Model,
    units: Any,
    *,
    scale: float,
    positions: Literal["own", "all"] = "own",
    reference: Any = None,
) -> Iterator[None]:
    """Inside the block, each unit's value becomes ``stand_in + scale * (value - stand_in)``.

    A scale of 0 replaces the units, -1 reverses them, and 2 doubles them. It holds for every call of the model,
    and for ``generate`` with its cache on or off. The model's weights are not touched.

    Args:
        units: As for ``patch``, such as ``path.top(10)``: one set for all samples, or one for each prompt.
        positions: ``"own"`` steers a unit at the position in its row, and a unit without one everywhere.
            ``"all"`` steers each at every position, the generated tokens too.
        reference: Inputs, or their means, for the stand-ins. By default they are those that the units were
            found with, or else zero.
    """
    if isinstance(scale, bool) or not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(f"scale must be a number, such as -1 or 2, not {scale!r}.")
    if not isinstance(positions, str) or positions not in ("own", "all"):
        raise ValueError(
            f'positions must be "own" or "all", not {positions!r}. For others, give a table the column "position".'
        )
    check_one_kind(None, reference)
    sets, _ = unit_sets(units, model)
    if not sets:
        raise ValueError("There are no units to steer: the list is empty.")
    means = own_means(sets, keep=False, remedy="Pass reference=") if reference is None else reference
    if means is not None:
        with evaluating(model) as inner:
            names = list(dict.fromkeys(name for each in sets for name in each.layers))
            request = Request.about(model, means, task=sets[0].task)
            means = reference_of(inner, means, names, request)
    sets = list(map(_at_all_positions, sets)) if positions == "all" else sets
    steering = _Steering(unwrap(model), sets, float(scale), means)
    with (
        steering.model.register_forward_pre_hook(steering.begin, with_kwargs=True, prepend=True),
        steering.model.register_forward_hook(steering.end, always_call=True),
        observing(steering.model, steering, parts=True),
    ):
        yield
    if unmet := steering.unmet():
        warnings.warn(unmet, stacklevel=4)


def _at_all_positions(units: UnitSet) -> UnitSet:
    """A unit that has several rows gets the mean of their stand-ins."""

    def merged(rows: LayerUnits) -> LayerUnits:
        if rows.position is None:
            return rows
        unit, inverse, counts = np.unique(rows.unit, return_inverse=True, return_counts=True)
        stand_in = None if rows.stand_in is None else np.bincount(inverse, rows.stand_in, len(unit)) / counts
        return LayerUnits(unit, np.full(len(unit), EVERY), stand_in)

    return replace(units, layers={name: merged(rows) for name, rows in units.layers.items()})


class _Tokens(NamedTuple):
    """Where the tokens of one call of an encoder or decoder lie in the whole text."""

    cached: int | None = None
    """How many came before them, or ``None`` if that cannot be told."""
    padding: list[int] | None = None
    """For each row, how many pad tokens come before its first. ``None`` without a mask."""
    ids: Tensor | None = None

    @staticmethod
    def of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Tokens:
        parameters = parameters_of(module)
        given = dict(zip(parameters, args)) | kwargs
        caches = [given.get(name) for name in _CACHES if name in given or name in parameters]
        cached = _length(next((each for each in caches if each is not None), ())) if caches else None
        rows = {name: each for name, each in given.items() if isinstance(each, Tensor) and each.ndim == 2}
        masks = (unmasked(name, each) for name, each in rows.items())
        real = next((each for each in masks if each is not None), None)
        ids = next((each.cpu() for each in rows.values() if not each.is_floating_point()), None)
        if real is not None:
            return _Tokens(cached, real.byte().argmax(1).tolist(), ids)
        places = rows.get("position_ids")  # a static cache comes with a mask of another form
        if given.get("attention_mask") is not None and places is not None:
            return _Tokens(cached, ((cached or 0) + places.shape[1] - 1 - places[:, -1]).tolist(), ids)
        return _Tokens(cached, None, ids)

    def at(self, shape: tuple[int, int], template: float) -> Tokens:
        """For a reference's means at sinks or by position. Tokens beyond its ``template`` get the plain mean."""
        position = torch.arange(shape[1]).expand(shape) + (self.cached or 0)
        order = position - torch.tensor(self.padding or [0])[:, None]
        ids = self.ids if self.ids is not None and self.ids.shape == shape else torch.full(shape, -1)
        return Tokens((order >= 0) & (order < template), position, order, ids.long())


def _length(cache: Any) -> int | None:
    """How many tokens a cache holds. The state of a recurrent layer does not tell."""
    if isinstance(cache, tuple | list):  # pairs of keys and values [..., token, feature]
        return next((each.shape[-2] for each in tensors(cache)), 0)
    try:
        length = int(cache.get_seq_length())
    except (AttributeError, ValueError):
        return None
    recurrent = any(not hasattr(layer, "keys") for layer in getattr(cache, "layers", ()))
    return None if recurrent and not length else length


class _Steering(Observer):
    edits = True

    def __init__(self, model: nn.Module, sets: list[UnitSet], scale: float, means: Reference | None) -> None:
        self.model, self._sets, self._scale, self._means = model, sets, scale, means
        self._names = {name for each in sets for name, rows in each.layers.items() if np.size(rows.unit)}
        modules = set(module_names(model).values())
        for name in sorted(self._names):
            if name.partition("#")[0] not in modules and name.rpartition(".")[0] not in modules:
                raise unknown_layer(name, modules)
        self._placed = any(each.at_positions for each in sets) or bool(means and means.groups)
        places = [rows.position for each in sets for rows in each.layers.values() if np.size(rows.unit)]
        everywhere = any(each is None or (each == EVERY).any() for each in places)
        self._last = (
            math.inf if everywhere else max((each.max() for each in places if each is not None), default=0)
        )
        self._tokens: dict[Call, _Tokens] = {}
        self._done: set[Call] = set()
        self._heads: dict[Step, tuple[list[int], list[int]]] = {}
        self._reached: dict[str, int] = {}
        """For each layer that ran, how many positions it has had."""
        self._axes: dict[str, tuple[Any, Axes]] = {}
        self._lengths: dict[str, int] = {}
        self._notes: list[str] = []

    def begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A cached step beyond the last position has nothing to steer, and runs untraced at full speed."""
        with quiet():
            tokens = _Tokens.of(model, args, kwargs)
        encodes = "decoder_input_ids" in kwargs and kwargs.get("encoder_outputs") is None
        self.paused = not encodes and (tokens.cached or 0) > self._last + max(tokens.padding or [0])

    def end(self, *_: object) -> None:
        self.paused = False

    def prepare(self, call: Call) -> None:
        self._tokens, self._done, self._heads = {}, set(), {}
        if self._placed:
            self._tokens[call] = _Tokens.of(call.module or self.model, call.args, call.kwargs)

    def wants(self, call: Call) -> bool:
        if call.name in self._names:
            return True
        if call.module is None:
            return call.owner is not None and call.owner.name in self._names
        return self._placed and ("input_ids" in call.kwargs or "inputs_embeds" in call.kwargs)

    def enter(self, forward: ForwardPass, call: Call) -> None:
        """A cache grows as the layers run, so its length is read before they do."""
        if self._placed and call.module is not None and call.kwargs.keys() & {"input_ids", "inputs_embeds"}:
            with quiet():
                self._tokens[call] = _Tokens.of(call.module or self.model, call.args, call.kwargs)

    def ran(self, forward: ForwardPass, call: Call) -> None:
        if self.wants(call):
            found = ((step, attention_axes(step, forward.tracer)) for step in call.layers)
            self._heads |= {step: axes for step, axes in found if axes}

    def leave(self, forward: ForwardPass, call: Call) -> None:
        with quiet():
            tensor = next((each for each in tensors(call.output) if each.is_floating_point()), None)
            if tensor is None or (site := self._site(forward, call, tensor)) is None:
                return
            axes = self._axes_of(site, forward.tracer.trace)
            calls = (self._tokens.get(each) for each in reversed(forward.open_calls))
            tokens = next(filter(None, calls), None) or next(iter(self._tokens.values()), _Tokens())
            chosen, stand_in = self._chosen(site, axes, tokens)
            if not chosen.any():
                return
            chosen, stand_in = chosen.to(tensor.device), stand_in.to(tensor)
        old = axes.split(tensor)
        new = torch.where(chosen, stand_in + self._scale * (old - stand_in), old).reshape(tensor.shape)
        in_place = is_in_place(tensor, call) and not tensor.requires_grad
        new = (tensor if in_place else torch.empty_like(tensor)).copy_(new)  # the model may count on strides
        call.output = map_tensors(lambda each: new if each is tensor else each, call.output)

    def _axes_of(self, site: Site, trace: Trace) -> Axes:
        """Finding them takes the whole trace, so a layer keeps them while its shape and the input's stay."""
        shapes = site.value.shape, [each.shape for each in trace.inputs[:1]]
        known, axes = self._axes.get(site.name, (None, None))
        if axes is None or known != shapes or axes.owners is not None:
            axes = site_axes(site, recorded_samples(trace, None), channel_coordinates(trace.steps))
            self._axes[site.name] = shapes, axes
        return axes

    def _site(self, forward: ForwardPass, call: Call, tensor: Tensor) -> Site | None:
        """Heads are steered at their attention step, even where it goes by the name of a module around it."""
        if call in self._done or (value := forward.tracer.value(tensor)) is None:
            return None
        step, name = value.base.step, call.name
        heads = self._heads.get(step)
        if name not in self._names:
            owner = call.owner
            if (
                not heads
                or call.module is not None
                or not owner
                or owner.module is None
                or children(owner.module)
            ):
                return None
            name = owner.name
            self._done.add(owner)
        if heads:
            return Site(("", 0), "head", step.output, step, name, lead=heads[0], features=heads[1])
        return Site(("", 0), "channel", value.base, step, name)

    def _chosen(self, site: Site, axes: Axes, tokens: _Tokens) -> tuple[Tensor, Tensor]:
        """What to steer, and its stand-ins. Both broadcast against ``axes.split``."""
        name, length, count = site.name, math.prod(axes.positions), len(self._sets)
        rows, first = axes.sample.size, tokens.cached or 0
        placed = any(each.layers[name].at_positions for each in self._sets if name in each.layers)
        if axes.owners is not None and (placed or count > 1):
            raise UnsupportedError(
                f"Layer {name!r} gets its tokens in no fixed order, as a routed expert does. Steer it with one "
                'set of units and positions="all".'
            )
        if rows % count:
            raise MismatchError(f"There are {count} sets of units for {rows} samples: give one each, or one.")
        if placed and tokens.cached is None and length == 1 < self._lengths.get(name, 0):
            raise UnsupportedError(
                f"Layer {name!r} now gets one token, and the model's cache does not tell its position. Generate "
                'with the cache off, or steer with positions="all".'
            )
        self._lengths[name], self._reached[name] = length, max(self._reached.get(name, 0), first + length)
        pads = tokens.padding if tokens.padding and len(tokens.padding) == rows else None
        chosen = torch.zeros(rows, axes.unit.size, length, dtype=torch.bool)
        stand_ins = torch.zeros(chosen.shape, dtype=torch.float64)
        for row in range(rows):
            units = self._sets[row // (rows // count)]  # beams and repeated draws follow their prompt
            if name in units.layers:
                here = self._window(units, name, pads[row] if pads else 0, first, length)
                here.mark(chosen[row].numpy(), stand_ins[row].numpy(), name, site.kind)
        where = axes.spread(chosen, SAMPLE, UNIT, POSITION)
        if self._means is None:
            return where, axes.spread(stand_ins, SAMPLE, UNIT, POSITION)
        if axes.owners is None and (groups := self._means.groups.get(name)):
            template = len(groups.keys) if self._means.by_position else math.inf
            axes = replace(axes, tokens=partial(tokens._replace(padding=pads).at, (rows, length), template))
        return where, self._means.at(name, axes, stand_ins)

    def _window(self, units: UnitSet, name: str, padding: int, first: int, length: int) -> LayerUnits:
        """The rows that fall among this call's tokens, with their positions counted from there."""
        rows = units.layers[name]
        if rows.position is None or not rows.at_positions:
            return rows
        every, place = rows.position == EVERY, rows.position
        if units.padding is not None:
            place = place + padding - units.padding
        elif (place[~every] < padding).any():
            self._notes.append(
                f"A position of layer {name!r} lies in the padding. Positions count pad tokens too."
            )
        inside = every | ((first <= place) & (place < first + length))
        stand_in = None if rows.stand_in is None else rows.stand_in[inside]
        return LayerUnits(rows.unit[inside], np.where(every, EVERY, place - first)[inside], stand_in)

    def unmet(self) -> str:
        """In words, what was not steered although the model ran."""
        if missing := sorted(self._names - self._reached.keys()):
            return f"Layer {missing[0]!r} did not run inside the block, so it was not steered."
        for units in self._sets:
            for name, rows in units.layers.items():
                if rows.position is not None and name in self._reached:
                    last = rows.position.max(initial=EVERY) - (units.padding or 0)
                    if last >= self._reached[name]:
                        return f"Layer {name!r} never reached position {last}, so it was not steered there."
        return next(iter(self._notes), "")
