"""One forward pass with its sites found: the logits, the samples, and each site's axes."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass
from effpath.capture.hooks import observing
from effpath.capture.names import module_names
from effpath.capture.running import ModelInputs
from effpath.core.errors import unknown_layer
from effpath.core.inputs import all_tensors
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.axes import NO_AXIS, Axes
from effpath.recording.layer_choice import Choice, Selectors
from effpath.trace import Trace, Value
from effpath.trace.indexing import strides_of
from effpath.trace.layout import Coordinate, axis_holding, channel_coordinates
from effpath.trace.padding import Tokens
from effpath.trace.samples import SampleLayout
from effpath.walk.repeated_calls import tie_repeats
from effpath.walk.request import Request
from effpath.walk.samples import find_samples, mixes_samples, samples_lost
from effpath.walk.score_layout import ScoreLayout
from effpath.walk.scores import SAY_WHICH, before_closing, default_scores, warn_of_lone_probability


def parameter_names(model: nn.Module) -> dict[int, str]:
    return {id(each): name for name, each in model.named_parameters()}


class Layout(ScoreLayout):
    """The samples of a trace, and the axes of its sites."""

    def __init__(self, trace: Trace, scores: Value, per_token: bool) -> None:
        found = find_samples(trace, scores, per_token=per_token)
        placements = found if found.listed else SampleLayout.follow(trace.steps, found.count, found.axis)
        super().__init__(trace, scores, placements, per_token)
        self._channels = channel_coordinates(trace.steps)
        tie_repeats(trace.steps, self.placements, self._channels)
        self._axes: dict[Site, Axes] = {}

    def sample_of(self, value: Value) -> Coordinate | None:
        """The sample coordinate of a value of which all samples have equal shares."""
        return self.placements.strided.get(value)

    def tokens(self, site: Site) -> Tokens:
        """[row, position] of a site, as ``axes.total(tensor, SAMPLE, POSITION)`` has them.

        Without a token axis, as in a picture, a position is its flat index. One that is a sample's only is real.
        """
        axes = self.axes(site)
        plain = axes.owners is None and len(axes.positions) == 1
        if plain and (known := self.padding.by_token(site.value, axes.positions[0])):
            self.padding.warn_if_unknown(site.value)
            return known
        index = axes.places()
        several = index.numel() > self.samples
        if several or axes.owners is not None:
            self.padding.warn_if_unknown(site.value)
        if (found := self.padding.at(site.value, index)) is None:
            flat = torch.arange(index.shape[1]).expand_as(index)
            return Tokens(flat >= 0, flat, flat, torch.full_like(index, -1))
        return found if several or axes.owners is not None else found._replace(real=index >= 0)

    def warn_if_coupled(self) -> None:
        """One backward pass serves all samples only if no gradient passes from one to another."""
        coupled = (step for step in self.trace.steps if "batch_statistics" in step.args and self.samples > 1)
        if step := next(coupled, None):
            warnings.warn(
                f"Layer {step.name!r} normalises by the statistics of the batch, so each sample's effects include "
                "gradients of the other samples' scores. Give it running statistics, and use eval mode.",
                stacklevel=2,
            )

    def axes(self, site: Site) -> Axes:
        if site not in self._axes:
            tokens = partial(
                Layout.tokens, weakref.proxy(self), site
            )  # a cycle would keep the sites' tensors
            self._axes[site] = replace(site_axes(site, self.placements, self._channels), tokens=tokens)
        return self._axes[site]


def site_axes(site: Site, placements: SampleLayout, channels: dict[Value, Coordinate]) -> Axes:
    value, shape = site.value, site.value.shape
    if value not in placements:
        raise samples_lost(value, placements)
    index = placements.indexed.get(value)
    sample = placements.strided[value] if index is None else index.coordinate
    if site.kind == "head":
        unit, feature = _heads(site, sample), _spanning(shape, site.features)
    else:
        channel = NO_AXIS if channels[value] == sample else channels[value]
        unit, feature = (channel, NO_AXIS) if site.kind == "channel" else (NO_AXIS, channel)
    owners = None if index is None else torch.from_numpy(index.owners).long()
    axes = Axes(shape, sample, unit, feature, owners, placements.count)
    if not axes.consistent:
        raise mixes_samples(value.base.step)
    return axes


def _spanning(shape: tuple[int, ...], axes: Any) -> Coordinate:
    return Coordinate(strides_of(shape)[axes[-1]], math.prod(shape[a] for a in axes)) if axes else NO_AXIS


def _heads(site: Site, sample: Coordinate) -> Coordinate:
    """Heads have the leading axes that the samples leave or, in ``nn.MultiheadAttention``, share one with them."""
    shape, lead = site.value.shape, list(site.lead)
    own = axis_holding(shape, sample) if sample.size > 1 else next(iter(lead), None)
    # Local attention cuts its values into overlapping chunks of tokens, which are no heads.
    values = site.value.step.inputs[0].base.step
    overlapping = values.kind == "gather" and values.output.size > sum(each.size for each in values.inputs)
    chunked = overlapping and own in lead and shape[own] > sample.size
    if not chunked and (others := [axis for axis in lead if axis != own]):
        return _spanning(shape, others)
    if own not in lead:
        return NO_AXIS
    stride, size = _spanning(shape, [own])
    return Coordinate(stride * sample.size if sample.stride == stride else stride, size // sample.size)


class Pass:
    """A finished forward pass. Run it inside ``evaluating``."""

    def __init__(self, model: nn.Module, inputs: ModelInputs, finder: SiteFinder, request: Request) -> None:
        args, kwargs = fresh = inputs.fresh_for(model)
        self.inputs = inputs
        self.own_inputs = inputs.own(request.shared)
        finder.own_tracer.shared = all_tensors([fresh.named()[key] for key in request.shared or ()])
        with observing(model, finder):
            output = model(*args, **kwargs)
        self.finder, self.sites = finder, finder.sites
        self.scores, self._per_token = _scores(finder, output, request.scores), request.per_token
        if (value := finder.own_tracer.value(self.scores)) is None:
            raise ValueError(
                "The score has no gradient: it does not depend on the input through torch ops in this thread."
            )
        self._value, self._task = value, request.task

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.finder.own_tracer.trace, self._value, self._per_token)

    def take_any_scores(self) -> Pass:
        """For work that explains no score, so that a model with scores for each token needs no ``task=``."""
        try:
            self.layout  # noqa: B018
        except ValueError:
            if len(self._value.shape) != 3:
                raise
            self._per_token = True
        return self

    def logits(self, index: Tensor) -> Tensor:
        """The scores at ``index`` or, if a softmax or sigmoid made them, the logits behind them.

        A regression explains its outputs as they are.
        """
        index = index.to(self.scores.device)
        if self._task == "regression":
            return self.scores.reshape(-1)[index]
        start, behind = before_closing(self._value, index.flatten())
        if start is not self._value and index.shape[-1] == 1:
            warn_of_lone_probability(self.finder.own_tracer.trace, start)
        if start is self._value or start not in self.finder.logits:
            return self.scores.reshape(-1)[index]
        return self.finder.logits[start]().reshape(-1)[behind.view(index.shape)]


def _scores(finder: SiteFinder, output: Any, pick: Callable[[Any], Tensor] | None) -> Tensor:
    if pick is None:
        tensor = default_scores(output)
    else:
        forward = ForwardPass(finder.own_tracer, {}, [finder])
        forward.start()
        try:
            with forward.aside("scores"):
                tensor = pick(output)
        finally:
            forward.stop()
    if not isinstance(tensor, Tensor):
        raise ValueError(
            f"The output is not class scores: it is of type {type(tensor).__name__}. {SAY_WHICH}"
        )
    if not tensor.is_floating_point():
        raise ValueError(f"The score has no gradient: it is a {tensor.dtype} tensor. {SAY_WHICH}")
    return tensor


class _Chooser(SiteFinder):
    def __init__(self, model: nn.Module, layers: Selectors) -> None:
        super().__init__({})
        self.choice = Choice(layers, module_names(model))
        self.names: list[str] = []

    def wants(self, call: Call) -> bool:
        return call in self.choice

    def leave(self, forward: ForwardPass, call: Call) -> None:
        self.names.append(call.name)


def chosen_sites(
    model: nn.Module, inputs: ModelInputs, layers: Selectors, request: Request
) -> dict[Key, str]:
    """Run the model once, to find the calls that make the outputs of ``layers``."""
    Pass(model, inputs, chooser := _Chooser(model, layers), request)
    outputs = chooser.own_tracer.trace.outputs
    names = [name for name in chooser.names if name in outputs and outputs[name].base in chooser.made_by]
    if not names:
        raise unknown_layer(", ".join(chooser.choice.described() or ()), outputs)
    chooser.choice.warn_of_unmet(stacklevel=2)
    return {chooser.made_by[outputs[name].base]: name for name in reversed(names)}
