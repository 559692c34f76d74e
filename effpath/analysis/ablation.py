"""Running a model with a path's units removed, or with only those kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.hooks import observing
from effpath.capture.lowering.sums import stored_order
from effpath.capture.running import ModelInputs, evaluating, traced
from effpath.capture.tracer import quiet
from effpath.core.errors import MismatchError
from effpath.core.selection import Cumulative
from effpath.core.structure import map_tensors, tensors
from effpath.paths.base import Path
from effpath.paths.layers import Layers, check_match
from effpath.trace import Step
from effpath.walk.plan import Plan
from effpath.walk.request import Request
from effpath.walk.scores import default_scores

Units = Path | Mapping[str, Any]


def ablate(
    model: nn.Module,
    x: Any,
    paths: Units | Iterable[Units],
    *,
    unit: Literal["neuron", "weight"] = "neuron",
    keep: bool = False,
    layers: Sequence[str] | None = None,
    scores: Callable[[Any], Tensor] | None = None,
) -> Tensor:
    """The scores [sample, class] with each sample's path set to zero. The model itself is not changed.

    Args:
        paths: One path for each sample, or one for all, such as a class path. A mapping from layer names to
            flat indices serves as well, for controls.
        unit: Zero the layers' critical outputs, or their critical weights.
        keep: Zero everything else in those layers instead.
        layers: By default, the weighted layers that a path can enter. That leaves out queries, keys and
            gates, and for neurons the last layer, whose critical neuron is the logit itself.
        scores: As for ``extract``.
    """
    if unit not in ("neuron", "weight"):
        raise ValueError(f'unit must be "neuron" or "weight", not {unit!r}.')
    inputs, editor = ModelInputs.of(x), _Editor(unit, keep)
    with evaluating(model) as inner, observing(inner, editor):
        tracer, output = traced(inner, inputs)
        plan = Request(Cumulative(), scores=scores).plan(tracer, output)
        editor.plan = plan
        each = [paths] * plan.samples if isinstance(paths, Path | Mapping) else list(paths)
        if len(each) != plan.samples:
            raise ValueError(
                f"There are {len(each)} paths for {plan.samples} samples: give one each, or one."
            )
        tracer.trace.release()
        rows = []
        for i, path in enumerate(each):
            editor.aim(_indices(path, plan.layers, unit, layers))
            args, kwargs = inputs.part(i, i + 1, plan.samples, plan.batch_axis).fresh_for(inner)
            rows.append((scores or default_scores)(inner(*args, **kwargs)).reshape(-1))
            editor.check_all_met()
    return torch.stack(rows)


def _enterable(layers: Layers) -> list[str]:
    names = {layers[-1].name}
    for layer in reversed(layers.all):
        if layer.name in names:
            names.update(port.name for port in layer.sources)
    return [name for name in layers.weighted if name in names]


def _indices(path: Units, model: Layers, unit: str, names: Sequence[str] | None) -> dict[str, Tensor]:
    if isinstance(path, Path):
        if names is None:
            names = _enterable(path.layer_table)[: -1 if unit == "neuron" else None]
        names = [path.layer_table[path.layer_table.index(name, alias=True)].name for name in names]
        check_match(path.layer_table, model, unit == "neuron", tuple(names))
        path = {name: path.neurons(name) if unit == "neuron" else path.weights(name) for name in names}
    found = {name: torch.as_tensor(path[name]).long() for name in (path if names is None else names)}
    for name, index in found.items():
        size = model.named(name).space(unit)
        if not size or (len(index) and not 0 <= index.min() <= index.max() < size):
            raise ValueError(f"Layer {name!r} has {size:,} {unit}s, and an index lies outside them.")
    return found


class _Editor(Observer):
    """Learns in a first pass which torch function makes each layer. Then edits those calls."""

    edits = True
    plan: Plan

    def __init__(self, unit: str, keep: bool) -> None:
        self._unit, self._keep = unit, keep
        self._made_by: dict[Step, tuple[str, int]] = {}
        self._edits: dict[str, list[tuple[Step, int, Tensor]]] | None = None
        self._unmet: set[str] = set()

    def aim(self, indices: dict[str, Tensor]) -> None:
        self._edits, self._unmet = {}, set(indices)
        for step, (call, position) in self._made_by.items():
            if step.name in indices:
                self._edits.setdefault(call, []).append((step, position, indices[step.name]))

    def check_all_met(self) -> None:
        if self._unmet:
            raise MismatchError(
                f"Layer {min(self._unmet)!r} cannot be ablated: it is no output of a torch function, or it did "
                "not run for a sample on its own."
            )

    def ran(self, forward: ForwardPass, call: Call) -> None:
        if self._edits is None:
            for position, output in enumerate(tensors(call.output)):
                if (value := forward.tracer.value(output)) and value.base.step in call.layers:
                    self._made_by[value.base.step] = call.name, position

    def wants(self, call: Call) -> bool:
        return call.module is None and call.name in (self._edits or ())

    def enter(self, forward: ForwardPass, call: Call) -> None:
        if self._unit == "weight" and self._edits:
            ((step, _, index),) = self._edits[call.name]
            shape = self.plan.layers.named(step.name).weight_shape
            with quiet():
                for weight in tensors((call.args, call.kwargs)):
                    order = stored_order(weight) if step.kind == "linear" else list(range(weight.ndim))
                    if not forward.tracer.value(weight) and weight.permute(order).shape == shape:
                        edited = self._zeroed(weight.permute(order), index).permute(
                            *map(order.index, range(len(order)))
                        )
                        call.args, call.kwargs = _swapped((call.args, call.kwargs), weight, edited)
                        self._unmet.discard(step.name)
                        return

    def leave(self, forward: ForwardPass, call: Call) -> None:
        outputs = tensors(call.output)
        for step, position, index in self._edits[call.name] if self._unit == "neuron" and self._edits else ():
            if position < len(outputs) and outputs[position].numel() * self.plan.samples == step.output.size:
                output = outputs[position]
                changed = any(output is each for each in tensors(call.args))
                edited = self._zeroed(output, index)
                call.output = _swapped(call.output, output, output.copy_(edited) if changed else edited)
                self._unmet.discard(step.name)

    def _zeroed(self, tensor: Tensor, index: Tensor) -> Tensor:
        with quiet():
            mask = torch.full((tensor.numel(),), self._keep, device=tensor.device)
            mask[index] = not self._keep
        return tensor.masked_fill(mask.view(tensor.shape), 0)


def _swapped(item: Any, old: Tensor, new: Tensor) -> Any:
    return map_tensors(lambda each: new if each is old else each, item)
