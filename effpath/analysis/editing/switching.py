"""A copy of a model whose weights hold some channels, heads or neurons at zero, or at their means."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effpath.analysis.editing.weight_edits import WeightEdits
from effpath.capture.batches import first_batch
from effpath.capture.forward import Call, ForwardPass
from effpath.capture.lowering.sums import stored_order
from effpath.capture.names import op_name
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import UnsupportedError, unknown_layer
from effpath.core.models import Model, module_of
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Site, SiteFinder
from effpath.effects.circuit import Circuit
from effpath.effects.passes import Pass, parameter_names
from effpath.effects.patching import for_any_task
from effpath.effects.reference import Reference
from effpath.effects.stand_ins import reference_of
from effpath.effects.unit_set import LayerUnits, UnitSet, unit_sets
from effpath.trace import Step, Value
from effpath.trace.indexing import restride, strides_of
from effpath.walk.request import Request


def switch_off(
    model: Model,
    x: Any,
    units: Any,
    *,
    reference: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
) -> nn.Module:
    """A copy of the model with some channels, heads or neurons switched off. Only its weights differ.

    A channel then gives zero, and so does a batch norm that alone reads it. A head or an MLP neuron adds
    nothing to the layers that read it, at any position. What no state dict can express, such as one use of a
    tied weight, is refused.

    Args:
        x: A small batch. One pass over it shows which weights make each unit.
        units: As for ``patch``: rows of a table, as from ``differences``, ``circuit.top(5)``, a path or a mapping.
        reference: Inputs, or a loader. Each unit is then held at its mean over them, and not at zero. A
            circuit brings its own.
        scores: As for ``extract``.
    """
    wanted = chosen_units(units, model)
    reference = held_at(wanted, reference)

    def editor_for(inner: nn.Module, inputs: ModelInputs, request: Request) -> tuple[_WeightEditor, Request]:
        finder = _Finder(parameter_names(inner))
        run = Pass(inner, inputs, finder, request)
        return _WeightEditor(run, finder, WeightEdits(module_of(model))), request

    with evaluating(model) as inner:
        editor, request = for_any_task(
            partial(editor_for, inner, first_batch(x, inner)), Request.of(scores=scores)
        )
        named = {name: each for name, each in wanted.layers.items() if np.size(each.unit)}
        chosen = [(editor.site(name, reference is None), each) for name, each in named.items()]
        unusual = any(site.given_name for site, _ in chosen)
        means = reference_of(
            inner, reference, [site.name for site, _ in chosen] if unusual else None, request
        )
        # The means of heads and neurons go into biases, which a channel that is switched off then sets.
        chosen.sort(key=lambda each: each[0].kind != "head" and not each[0].given_name)
        for site, each in chosen:
            editor.switch_off(site, each, means)
    with torch.inference_mode(False):
        return editor.edits.copy(
            (_name(call), each) for call, read in editor.finder.reads.items() for each in read
        )


def chosen_units(units: Any, model: Model) -> UnitSet:
    if isinstance(units, Circuit) and units.chosen is None:
        raise ValueError("A whole circuit holds every unit. Choose some, as in circuit.top(5).")
    return unit_sets([units], model)[0][0]


def held_at(units: UnitSet, reference: Any) -> Any:
    """The reference whose means the units are held at, or ``None`` for zero."""
    if reference is None and units.needs_stand_ins:
        warnings.warn(
            "The units were found against a baseline or means, which says nothing of what zero does, and are "
            "now set to zero. Pass reference= to hold them at their means.",
            stacklevel=3,
        )
    return units.reference if reference is None else reference


def _name(call: Call) -> str:
    return call.layers[0].name if call.layers else call.name


class _Finder(SiteFinder):
    """Also notes which call made each step, and the constants that each call read."""

    def __init__(self, parameters: Mapping[int, str]) -> None:
        super().__init__(parameters)
        self.calls: dict[Step, Call] = {}
        self.reads: dict[Call, list[Tensor]] = {}

    def ran(self, forward: ForwardPass, call: Call) -> None:
        super().ran(forward, call)
        self.calls |= dict.fromkeys(self.own_tracer.trace.steps[call.first_step :], call)
        given = tensors((call.args, call.kwargs))
        self.reads[call] = [t for t in given if t.layout == torch.strided and not self.own_tracer.value(t)]


class _WeightEditor:
    """Turns units into edits of the weights that make or read them."""

    def __init__(self, run: Pass, finder: _Finder, edits: WeightEdits) -> None:
        self._layout, self.finder, self._calls, self.edits = run.layout, finder, finder.calls, edits
        self._trace = finder.own_tracer.trace
        self._sites = {site.value.base: site for site in run.sites if site.kind in ("channel", "head")}
        self._readers: dict[Value, list[Step]] = {step.output: [] for step in self._trace.steps}
        for step in self._trace.steps:
            for each in step.inputs if step.kind != "reshape" else ():
                self._readers[each.base].append(step)

    def site(self, name: str, to_zero: bool) -> Site:
        known = {site.name: site for site in self._sites.values()}
        if name in known:
            return known[name]
        values = {step.name: step.output for step in self._trace.steps} | self._trace.outputs
        if name not in values:
            raise unknown_layer(name, known)
        value = values[name].base
        if value in self._sites:
            return self._sites[value]
        before = self._sites.get(value.step.inputs[0].base) if value.step.inputs else None
        if before and before.kind == "channel" and self._later_bias(before):
            return before
        readers = [step for step, _ in self._readers_after_views(value)]
        if value in self.finder.made_by and readers and all(map(self._is_plain_product, readers)):
            return Site(self.finder.made_by[value], "channel", value, value.step, given_name=name)
        if to_zero and (maker := self._rectified_in(value.step)):
            return maker
        writers = ", ".join(repr(site.name) for site in self._writers(values[name])) or "no weighted layer"
        raise UnsupportedError(
            f"Layer {name!r} is no weighted layer and no attention step, and not only weighted layers read it, "
            f"so no weights belong to its channels. They come from {writers}: name those, or use effpath.patch."
        )

    def _rectified_in(self, step: Step) -> Site | None:
        """The layer whose channels a ReLU alone reads, perhaps after a batch norm. Their zero is the ReLU's."""
        if step.kind != "activation" or step.args["function"] not in (
            "relu",
            "relu6",
            "leaky_relu",
            "gelu",
            "silu",
        ):
            return None
        read = step.inputs[0].base
        normed = read not in self._sites and len(read.step.inputs) == 1
        site = self._sites.get(read.step.inputs[0].base if normed else read)
        fits = site and site.kind == "channel" and (not normed or self._batch_norm_after(site)[1] is not None)
        return site if fits and self._readers[read] == [step] else None

    def _readers_after_views(
        self, value: Value, views: tuple[Step, ...] = ()
    ) -> list[tuple[Step, tuple[Step, ...]]]:
        """The steps that read a value, each with the views through which it does."""
        return [
            found
            for step in self._readers[value]
            for found in (
                self._readers_after_views(step.output, (*views, step))
                if step.kind == "view"
                else [(step, views)]
            )
        ]

    def _is_plain_product(self, step: Step) -> bool:
        convolution = step.kind == "convolution" and not step.args["transposed"] and step.args["groups"] == 1
        return step.output in self._sites and (step.kind == "linear" or convolution)

    def _writers(self, value: Value) -> list[Site]:
        """The nearest layers with units: for a residual stream, all that add to it."""
        needed, found = {value}, []
        for step in reversed(self._trace.steps):
            if step.output in needed and step.output in self._sites:
                found.append(self._sites[step.output])
            elif step.output in needed:
                needed.update(step.inputs)
        return found[::-1]

    def switch_off(self, site: Site, units: LayerUnits, means: Reference | None) -> None:
        off = units.mask(self._layout.axes(site).unit.size, site.name, site.kind)
        if not off.any():
            return
        if means is not None and site.name not in means.means:
            raise ValueError(f"Layer {site.name!r} never ran for the reference, so it has no mean.")
        mean = None if means is None else torch.as_tensor(means.means[site.name])
        (self._unread if site.kind == "head" or site.given_name else self._channel)(site, off, mean)

    def _channel(self, site: Site, off: Tensor, mean: Tensor | None) -> None:
        weight = self._weight(site)
        weight.masked_fill_(off[_channel_of_weights(site.value.base.step, weight)].to(weight.device), 0)
        level = torch.zeros(len(off)) if mean is None else mean[:, 0]
        layer, norm = self._batch_norm_after(site)
        if (bias := self._bias(site, len(off))) is not None:
            added_later = site.bias is None and mean is not None  # the mean was then taken before it
            bias[off] = level[off].to(bias) + bias[off] * added_later
        elif mean is not None and norm is None:
            raise _no_bias(site, site)
        if norm is None:
            return
        if mean is None:
            for name in ("running_mean",) if norm.bias is None else ("weight", "bias"):
                if getattr(norm, name) is not None:
                    self.edits.draft(layer, getattr(norm, name))[off] = 0
        elif bias is None and norm.running_mean is not None:
            centre = self.edits.draft(layer, norm.running_mean)
            centre[off] = (norm.running_mean - level.to(centre))[off]

    def _batch_norm_after(self, site: Site) -> tuple[str, Any]:
        """A batch norm would turn a channel of zeros into a constant. Frozen ones count too."""
        value = site.value.base
        if len(readers := self._readers[value]) == 1 and (call := self._calls.get(readers[0])) and call.owner:
            norm, shape = call.owner.module, readers[0].inputs[0].shape
            aligned = len(shape) > 1 and self._layout.axes(site).unit == (strides_of(shape)[1], shape[1])
            if aligned and hasattr(norm, "running_var") and "Instance" not in type(norm).__name__:
                return _name(call), norm
        return "", None

    def _unread(self, site: Site, off: Tensor, mean: Tensor | None) -> None:
        """Zero the weights that read heads or neurons. Heads may share those that make them, but never these."""
        readers, axes = self._readers_after_views(site.value.base), self._layout.axes(site)
        if not readers or not all(self._is_plain_product(step) for step, _ in readers):
            found = ", ".join(repr(step.name) for step, _ in readers) or "nothing"
            raise UnsupportedError(
                f"The heads of {site.name!r} are read by {found}, and not by one linear layer, so no weights "
                "belong to one head alone. Use effpath.patch."
            )
        for reader, views in readers:
            projection = self._sites[reader.output]
            weight = self._weight(projection)
            element, summed = _inputs_of_weights(reader, weight)
            for step in reversed(views):
                moved = restride(
                    element.flatten(), step.output.shape, step.args["strides"], step.args["offset"]
                )
                element = moved.view(element.shape)
            unit, feature = (element // each.stride % each.size for each in (axes.unit, axes.feature))
            if len(unit.unique()) != len(off):
                raise UnsupportedError(
                    f"The {site.kind}s of {site.name!r} share the weights of {projection.name!r}. Use effpath.patch."
                )
            if mean is not None:
                added = (weight * (mean[unit, feature] * off[unit]).to(weight)).sum(summed).flatten()
                windowed = reader.kind == "convolution" and weight[0, 0].numel() > 1  # its padding stays zero
                if windowed or (bias := self._bias(projection, len(added))) is None:
                    raise _no_bias(site, projection)
                bias.add_(added)
            weight.masked_fill_(off[unit].to(weight.device), 0)

    def _weight(self, site: Site) -> Tensor:
        """A draft of a layer's weight, with its axes in the order of the step's labels."""
        step = site.value.base.step
        if not step.weighted or step.args.get("factor", 1) != 1 or site.weight is None:
            raise UnsupportedError(
                f"Layer {site.name!r} is more than one product with a matrix, so no slice of a weight makes "
                "one of its channels. Use effpath.patch."
            )
        draft = self.edits.draft(_name(self._calls[step]), site.weight)
        return draft.permute(stored_order(site.weight)) if step.kind == "linear" else draft

    def _later_bias(self, site: Site) -> tuple[Step, Tensor] | None:
        """The step that adds a layer's bias, and that bias, where it is a call of its own, as in Falcon."""
        readers, unit = self._readers[site.value.base], self._layout.axes(site).unit
        call = self._calls.get(readers[0]) if len(readers) == 1 and site.bias is None else None
        if call is None or op_name(call.function) != "add" or "alpha" in call.kwargs or unit.stride != 1:
            return None
        constants = self.finder.reads[call]
        return (readers[0], constants[0]) if [each.shape for each in constants] == [(unit.size,)] else None

    def _bias(self, site: Site, channels: int) -> Tensor | None:
        """A draft of a layer's bias, if it has one."""
        step, found = self._later_bias(site) or (site.value.base.step, site.bias)
        if found is None:
            return None
        bias = self.edits.draft(_name(self._calls[step]), found)
        if len(bias) != channels:
            raise UnsupportedError(f"The channels of layer {site.name!r} share one bias. Use effpath.patch.")
        return bias


def _along(axis: int, weight: Tensor) -> Tensor:
    """Each weight's coordinate on one axis, in a shape that broadcasts."""
    return torch.arange(weight.shape[axis]).view(-1, *[1] * (weight.ndim - axis - 1))


def _channel_of_weights(step: Step, weight: Tensor) -> Tensor:
    if step.kind == "linear":
        _, of_weight, of_output = step.args["labels"]
        return _along(of_weight.index(of_output[step.args["channel_axis"]]), weight)
    if not step.args["transposed"]:
        return _along(0, weight)
    group = _along(0, weight) // (len(weight) // step.args["groups"])
    return group * weight.shape[1] + _along(1, weight)


def _inputs_of_weights(step: Step, weight: Tensor) -> tuple[Tensor, list[int]]:
    """For each weight of a step, the first input element that it reads. And the axes that are summed."""
    if step.kind == "convolution":
        stride = math.prod(step.inputs[0].shape[2 - weight.ndim :])
        return _along(1, weight) * stride, [*range(1, weight.ndim)]
    of_input, of_weight, _ = step.args["labels"]
    strides = dict(zip(of_input, strides_of(step.inputs[0].shape)))
    summed = [axis for axis, label in enumerate(of_weight) if label in strides]
    return sum((_along(axis, weight) * strides[of_weight[axis]] for axis in summed), torch.tensor(0)), summed


def _no_bias(site: Site, owner: Site) -> UnsupportedError:
    return UnsupportedError(
        f"A state dict cannot hold a {site.kind} of {site.name!r} at its mean, since {owner.name!r} has no "
        "bias that could hold it. Leave out reference=, to set it to zero."
    )
