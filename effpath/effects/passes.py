"""One forward pass with its sites found: the logits, the samples, and each site's axes."""

from __future__ import annotations

import copy
import math
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.call_log import CallLog
from effpath.capture.forward import Call, ForwardPass
from effpath.capture.hooks import observing
from effpath.capture.inputs import parameters_of
from effpath.capture.known_passes import KnownPass
from effpath.capture.names import module_names
from effpath.capture.running import ModelInputs
from effpath.core.errors import UnsupportedError, unknown_layer
from effpath.core.inputs import all_tensors
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Key, Site, SiteFinder
from effpath.effects.axes import NO_AXIS, Axes
from effpath.effects.repeated_passes import SitePlaces, lasting_arguments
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

    def for_other_inputs(self) -> Layout:
        other = copy.copy(self)
        other.forget_inputs()
        other._axes = {}
        return other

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
            if (key := (site.value, site.kind)) not in self.remembered:
                self.remembered[key] = site_axes(site, self.placements, self._channels)
            self._axes[site] = axes = copy.copy(self.remembered[key])
            vars(axes)["tokens"] = partial(
                Layout.tokens, weakref.proxy(self), site
            )  # a cycle would keep tensors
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
        self.inputs, self.own_inputs = inputs, inputs.own(request.shared)
        self.finder, self.sites = finder, finder.sites
        self._per_token, self._task = request.per_token, request.task
        self._trace_is_kept = False
        if finder.last_token_only:
            inputs = with_last_logits_only(model, inputs, request)
        if finder.kind is None:
            self._trace(model, inputs, request)
            return
        chosen = finder.chosen and tuple(finder.chosen.items())
        kind = (
            finder.kind,
            finder.finds_neurons,
            chosen or finder.chosen is None,
            request.task,
            request.shared,
        )
        known = KnownPass[SitePlaces](model, inputs, kind)
        if not self._repeat(known, request):
            if known.worth_logging:
                finder.start_over()
            self._trace(model, inputs, request, known.worth_logging)
            if known.worth_logging:
                self._learn(known)

    def _trace(self, model: nn.Module, inputs: ModelInputs, request: Request, logged: bool = False) -> None:
        args, kwargs = fresh = inputs.fresh_for(model)
        tracer = self.finder.own_tracer
        tracer.shared = all_tensors([fresh.named()[key] for key in request.shared or ()])
        tracer.log = CallLog(tracer.memory, tensors(fresh)) if logged else None
        with observing(model, self.finder):
            output = model(*args, **kwargs)
        self.scores = _scores(self.finder, output, request.scores)
        if (value := tracer.value(self.scores)) is None:
            raise ValueError(
                "The score has no gradient: it does not depend on the input through torch ops in this thread."
            )
        self._value = value

    def _learn(self, known: KnownPass[SitePlaces]) -> None:
        """The logits behind a closing softmax are found only by a trace."""
        tracer, places = self.finder.own_tracer, None
        with suppress(ValueError, UnsupportedError):
            closed = before_closing(self._value, torch.zeros(1, dtype=torch.int64))[0] is not self._value
            if tracer.log and self.layout.regular and (not closed or self._task == "regression"):
                tracer.log.scores = tracer.log.slots.get(id(self.scores))
                places = SitePlaces(self.finder, self.layout.for_other_inputs())
        lasting = lasting_arguments(tracer.trace) if places and self.layout.padding else []
        known.learn(tracer, (), places)
        self._trace_is_kept = known.release()
        tracer.log = None
        for args, kept in lasting:
            args.update(kept)

    def _repeat(self, known: KnownPass[SitePlaces], request: Request) -> bool:
        def pick(output: Any) -> Tensor:
            self.scores = (request.scores or default_scores)(output)
            return self.scores

        if (places := known.repeat(pick, lambda each: each.around(self.finder))) is None:
            return False
        self.layout, self._value = places.layout.for_other_inputs(), places.layout.scores
        self.layout.padding  # noqa: B018  # it reads the inputs, which the trace holds only for now
        self._trace_is_kept = known.release()
        return True

    def release(self) -> None:
        """Free the trace's tensors now. A trace that later passes repeat holds only what those need."""
        if not self._trace_is_kept:
            self.layout.trace.release()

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


def with_last_logits_only(model: nn.Module, inputs: ModelInputs, request: Request) -> ModelInputs:
    """Where the token after the last position is explained, a model that can is told to score no other."""
    tables = any(getattr(each, "ndim", 0) > 1 for each in (request.target, request.against))
    last = request.task == "next-token" and request.positions is None and not tables and not request.to_labels
    if (
        not last
        or request.scores
        or len(inputs.args) > 1
        or {"labels", "logits_to_keep"} & inputs.kwargs.keys()
    ):
        return inputs
    masks = (each for name, each in inputs.kwargs.items() if "mask" in name and each is not None)
    padded = not all(isinstance(each, Tensor) and each.ndim == 2 and each[:, -1].all() for each in masks)
    if padded or "logits_to_keep" not in parameters_of(model):
        return inputs
    return ModelInputs(inputs.args, inputs.kwargs | {"logits_to_keep": 1})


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
