"""Running a model with some weights set to zero, in the calls that use them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from effpath.analysis.path_units import enterable
from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.hooks import observing
from effpath.capture.lowering.sums import stored_order
from effpath.capture.running import ModelInputs, traced
from effpath.capture.tracer import quiet
from effpath.core.errors import MismatchError
from effpath.core.structure import map_tensors, tensors
from effpath.effects.unit_set import as_mask
from effpath.paths.base import Path
from effpath.paths.layers import Layers, check_match
from effpath.trace import Step
from effpath.walk.request import Request
from effpath.walk.scores import default_scores


def without_weights(
    model: nn.Module,
    inputs: ModelInputs,
    request: Request,
    paths: list[Any],
    shared: bool,
    keep: bool,
    names: Sequence[str] | None,
) -> Tensor:
    """The scores after one pass for each path. A ``shared`` path serves the whole batch."""
    editor = _Editor()
    with observing(model, editor):
        tracer, output = traced(model, inputs)
        plan = request.plan(tracer, output)
        tracer.trace.release()
        rows = []
        for i, path in enumerate(paths):
            editor.set_masks({name: mask ^ keep for name, mask in _masks(path, plan.layers, names).items()})
            part = inputs if shared else inputs.part(i, i + 1, plan.samples, plan.batch_axis)
            args, kwargs = part.fresh_for(model)
            rows.append((request.scores or default_scores)(model(*args, **kwargs)))
            editor.check_all_met()
    return torch.stack([each.reshape(-1) for each in rows]).reshape(plan.samples, -1)


def _masks(path: Path | Mapping[str, Any], model: Layers, names: Sequence[str] | None) -> dict[str, Tensor]:
    if isinstance(path, Path):
        table = path.layer_table
        names = enterable(table, table.weighted) if names is None else names
        names = [table[table.index(name, alias=True)].name for name in names]
        check_match(table, model, False, tuple(names))
        path = {name: path.weights(name) for name in names}
    layers = [model.named(name) for name in (path if names is None else names)]
    return {
        layer.name: as_mask(path[layer.name], layer.space("weight"), layer.name, "weight").view(
            layer.weight_shape or ()
        )
        for layer in layers
    }


class _Editor(Observer):
    """Learns in a first pass which torch function makes each layer. Then edits those calls."""

    edits = True

    def __init__(self) -> None:
        self._made_by: dict[Step, str] = {}
        self._edits: dict[str, tuple[Step, Tensor]] | None = None
        self._unmet: set[str] = set()

    def set_masks(self, masks: dict[str, Tensor]) -> None:
        self._unmet = set(masks)
        self._edits = {
            call: (step, masks[step.name]) for step, call in self._made_by.items() if step.name in masks
        }

    def check_all_met(self) -> None:
        if self._unmet:
            raise MismatchError(
                f"Layer {min(self._unmet)!r} cannot be ablated: it is no output of a torch function, or it did "
                "not run for a sample on its own."
            )

    def ran(self, forward: ForwardPass, call: Call) -> None:
        if self._edits is None:
            self._made_by |= dict.fromkeys(call.layers, call.name)

    def wants(self, call: Call) -> bool:
        return call.module is None and call.name in (self._edits or ())

    def enter(self, forward: ForwardPass, call: Call) -> None:
        step, mask = (self._edits or {})[call.name]
        with quiet():
            for weight in tensors((call.args, call.kwargs)):
                order = stored_order(weight) if step.kind == "linear" else list(range(weight.ndim))
                if not forward.tracer.value(weight) and weight.permute(order).shape == mask.shape:
                    edited = weight.masked_fill(
                        mask.to(weight.device).permute(*map(order.index, range(len(order)))), 0
                    )
                    call.args, call.kwargs = map_tensors(
                        lambda each: edited if each is weight else each,  # noqa: B023
                        (call.args, call.kwargs),
                    )
                    self._unmet.discard(step.name)
                    return
