"""A copy of a model whose weights hold some channels or heads at zero, or at their means."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from effpath.analysis.editing.weight_edits import WeightEdits
from effpath.capture.forward import Call, ForwardPass
from effpath.capture.lowering.sums import stored_order
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import UnsupportedError, unknown_layer
from effpath.core.models import module_of
from effpath.core.structure import tensors
from effpath.effects.activation_sites import Site, SiteFinder
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_data import Reference
from effpath.effects.passes import Pass, parameter_names
from effpath.effects.patching import as_mask
from effpath.effects.stand_ins import reference_of
from effpath.trace import Step, Value
from effpath.trace.indexing import restride, strides_of
from effpath.walk.request import Request


def switch_off(
    model: nn.Module,
    x: Any,
    units: pd.DataFrame | Mapping[str, Any] | Circuit,
    *,
    reference: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
) -> nn.Module:
    """A copy of the model with some channels or heads switched off. Only its weights differ from the model's.

    A channel then gives zero, and so does a batch norm that alone reads it. A head adds nothing to the
    projection after it. What no state dict can express, such as one use of a tied weight, is refused.

    Args:
        x: A small batch. One pass over it shows which weights make each unit.
        units: Rows of a table from ``differences`` or ``importance``, a mapping from layer names to indices,
            or the nodes of a circuit, as in ``circuit.top(5)``.
        reference: Inputs, or a loader. Each unit is then held at its mean over them, and not at zero. A
            circuit brings its own.
        scores: As for ``extract``.
    """
    wanted, request = _indices(units), Request.of(scores=scores)
    if isinstance(units, Circuit) and reference is None:
        reference = units.settings.reference
    with evaluating(model) as inner:
        means = reference_of(inner, reference, None, request)
        finder = _Finder(parameter_names(inner))
        editor = _WeightEditor(
            Pass(inner, ModelInputs.of(x), finder, request), finder, WeightEdits(module_of(model)), means
        )
        chosen = [(editor.site(name), index) for name, index in wanted.items()]
        chosen.sort(key=lambda each: each[0].kind != "head")  # a head's mean goes into its projection's bias
        for site, index in chosen:
            editor.switch_off(site, index)
    with torch.inference_mode(False):
        return editor.edits.copy((_name(call), each) for call, read in finder.reads.items() for each in read)


def _indices(units: Any) -> Mapping[str, Any]:
    if isinstance(units, Circuit):
        if units.chosen is None:
            raise ValueError("A whole circuit holds every unit. Choose some, as in circuit.top(5).")
        units = units.indices()
    elif isinstance(units, pd.DataFrame):
        if missing := {"layer", "unit"} - set(units):
            raise ValueError(
                f'A table of units needs the columns "layer" and "unit". It lacks {min(missing)!r}.'
            )
        if "weight" in set(units.get("kind", ())):
            raise ValueError("The table lists weights, and only channels and heads can be switched off.")
        units = {str(layer): np.array(rows["unit"]) for layer, rows in units.groupby("layer")}
    if not isinstance(units, Mapping):
        raise TypeError(
            "units must be a table, a mapping from layer names to indices, or a circuit's top nodes, not "
            f"{type(units).__name__}."
        )
    return units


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

    def __init__(self, run: Pass, finder: _Finder, edits: WeightEdits, means: Reference | None) -> None:
        self._layout, self._calls, self.edits, self._means = run.layout, finder.calls, edits, means
        self._trace = finder.own_tracer.trace
        self._sites = {site.value.base: site for site in run.sites if site.kind in ("channel", "head")}
        self._readers: dict[Value, list[Step]] = {step.output: [] for step in self._trace.steps}
        for step in self._trace.steps:
            for each in step.inputs if step.kind != "reshape" else ():
                self._readers[each.base].append(step)

    def site(self, name: str) -> Site:
        known = {site.name: site for site in self._sites.values()}
        if name in known:
            return known[name]
        values = {step.name: step.output for step in self._trace.steps} | self._trace.outputs
        if name not in values:
            raise unknown_layer(name, known)
        if values[name].base in self._sites:
            return self._sites[values[name].base]
        writers = ", ".join(repr(site.name) for site in self._writers(values[name])) or "no weighted layer"
        raise UnsupportedError(
            f"Layer {name!r} is no weighted layer and no attention step, so no weights make its channels. "
            f"They come from {writers}: name those, or use effpath.patch."
        )

    def _writers(self, value: Value) -> list[Site]:
        """The nearest layers with units: for a residual stream, all that add to it."""
        needed, found = {value}, []
        for step in reversed(self._trace.steps):
            if step.output in needed and step.output in self._sites:
                found.append(self._sites[step.output])
            elif step.output in needed:
                needed.update(step.inputs)
        return found[::-1]

    def switch_off(self, site: Site, index: Any) -> None:
        off = as_mask(index, self._layout.axes(site).unit.size, site.name, site.kind)
        if not off.any():
            return
        if self._means is not None and site.name not in self._means.means:
            raise ValueError(f"Layer {site.name!r} never ran for the reference, so it has no mean.")
        mean = None if self._means is None else torch.as_tensor(self._means.means[site.name])
        (self._head if site.kind == "head" else self._channel)(site, off, mean)

    def _channel(self, site: Site, off: Tensor, mean: Tensor | None) -> None:
        weight = self._weight(site)
        weight.masked_fill_(off[_channel_of_weights(site.value.base.step, weight)].to(weight.device), 0)
        level = torch.zeros(len(off)) if mean is None else mean[:, 0]
        layer, norm = self._batch_norm_after(site)
        if site.bias is not None:
            bias = self._bias(site, len(off))
            bias[off] = level[off].to(bias)
        elif mean is not None and norm is None:
            raise _no_bias(site, site)
        if norm is None:
            return
        if mean is None:
            for name in ("running_mean",) if norm.bias is None else ("weight", "bias"):
                if getattr(norm, name) is not None:
                    self.edits.draft(layer, getattr(norm, name))[off] = 0
        elif site.bias is None and norm.running_mean is not None:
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

    def _head(self, site: Site, off: Tensor, mean: Tensor | None) -> None:
        """Heads may share their queries', keys' and values' weights, but never those that read them."""
        value, moves = site.value.base, []
        while len(readers := self._readers[value]) == 1 and readers[0].kind == "view":
            moves.append(readers[0])
            value = readers[0].output
        if len(readers) != 1 or readers[0].kind != "linear" or readers[0].output not in self._sites:
            found = ", ".join(repr(step.name) for step in readers) or "nothing"
            raise UnsupportedError(
                f"The heads of {site.name!r} are read by {found}, and not by one linear layer, so no weights "
                "belong to one head alone. Use effpath.patch."
            )
        projection, axes = self._sites[readers[0].output], self._layout.axes(site)
        weight = self._weight(projection)
        element, summed = _inputs_of_weights(readers[0], weight)
        for step in reversed(moves):
            moved = restride(element.flatten(), step.output.shape, step.args["strides"], step.args["offset"])
            element = moved.view(element.shape)
        head, feature = (element // each.stride % each.size for each in (axes.unit, axes.feature))
        if len(head.unique()) != len(off):
            raise UnsupportedError(
                f"The heads of {site.name!r} share the weights of {projection.name!r}. Use effpath.patch."
            )
        if mean is not None:
            if projection.bias is None:
                raise _no_bias(site, projection)
            added = (weight * (mean[head, feature] * off[head]).to(weight)).sum(summed).flatten()
            self._bias(projection, len(added)).add_(added)
        weight.masked_fill_(off[head].to(weight.device), 0)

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

    def _bias(self, site: Site, channels: int) -> Tensor:
        bias = self.edits.draft(_name(self._calls[site.value.base.step]), site.bias)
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
    """For each weight of a linear step, the first input element that it reads. And the axes that are summed."""
    of_input, of_weight, _ = step.args["labels"]
    strides = dict(zip(of_input, strides_of(step.inputs[0].shape)))
    summed = [axis for axis, label in enumerate(of_weight) if label in strides]
    return sum((_along(axis, weight) * strides[of_weight[axis]] for axis in summed), torch.tensor(0)), summed


def _no_bias(site: Site, owner: Site) -> UnsupportedError:
    return UnsupportedError(
        f"A state dict cannot hold a {site.kind} of {site.name!r} at its mean, since {owner.name!r} has no "
        "bias to put it in. Leave out reference=, to set it to zero."
    )
