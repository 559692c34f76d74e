"""Gathering what a walk finds into per-sample paths."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from effpath import kernels
from effpath.core.structure import map_tensors, tensors
from effpath.kernels.jit import Array, U, compiled
from effpath.paths.batch import LayerPaths
from effpath.trace import Step, Value
from effpath.walk.collect_ragged import UnevenFindings
from effpath.walk.plan import Plan
from effpath.walk.samples import mixes_samples, samples_lost
from effpath.walk.start import Start
from effpath.walk.walk import Visit, Walk

_NO_OPERAND = np.empty(0, np.int64)


class Collector:
    """One walk, and the paths that it has found so far."""

    def __init__(self, plan: Plan, start: Start) -> None:
        self._plan, self.walk = plan, Walk(plan, start)
        self._found: dict[str, LayerPaths] = {}
        self._uneven = None if plan.table.plain else UnevenFindings(plan.table, plan.placements)
        self._on_device: list[Visit] = []
        """Visits whose tensors are fetched together at the end, so that a GPU need not wait at each layer."""

    def back_to(self, index: int) -> None:
        """Let the walk go on down to step number ``index``."""
        with torch.no_grad(), torch.autocast(self._plan.device.type, enabled=False):
            for visit in self.walk.back_to(index):
                if kernels.backend(visit.critical.index) is kernels.compiled:
                    self._note(visit)
                else:
                    self._on_device.append(visit)

    def finish(self) -> tuple[LayerPaths, ...]:
        """Walk to the end, and give what was found in each of the plan's layers."""
        self.back_to(0)
        for visit in _on_host(self._on_device):
            self._note(visit)
        self._on_device.clear()
        empty = LayerPaths.empty(self._plan.samples)
        if self._uneven:
            return tuple(map(self._uneven.layer, self._plan.table.names))
        return tuple(self._found.get(name, empty) for name in self._plan.table.names)

    def _note(self, visit: Visit) -> None:
        if self._uneven:
            self._uneven.add(visit)
        else:
            self._found[visit.step.name] = self._by_sample(visit)

    def _by_sample(self, visit: Visit) -> LayerPaths:
        step, critical, links = visit
        offsets, order = self._split(step.output, critical.index)
        neurons = self._local(step, [step.output], offsets, _array(critical.index, order))
        activation = _array(critical.value, order)
        if links is None:
            return LayerPaths.empty(len(offsets) - 1)._replace(
                neuron_offsets=offsets, neuron=neurons, activation=activation
            )
        spans, target = offsets, neurons
        if links.target is not critical.index:
            spans, order = self._split(step.output, links.target)
            target = self._local(step, [step.output], spans, _array(links.target, order))
        operands = [each.base for each in step.inputs]
        batch = self._plan.placements.strided
        if (
            links.source is links.target
            and links.operand is None
            and batch.get(operands[0]) == batch[step.output]
        ):
            source = target
        else:
            operand = _NO_OPERAND if links.operand is None else _array(links.operand, order)
            source = self._local(step, operands, spans, _array(links.source, order), operand)
        contribution = (
            activation if links.contribution is critical.value else _array(links.contribution, order)
        )
        weight = (
            target[:0] if links.weight is None else _array(links.weight, order).astype(np.int32, copy=False)
        )
        return LayerPaths(offsets, neurons, activation, spans, source, target, contribution, weight)

    def _split(self, value: Value, index: Tensor) -> tuple[Array, Array | None]:
        """Where each sample's share of rising indices begins, and the order that brings the shares together."""
        if value not in self._plan.placements.strided:
            raise samples_lost(value, self._plan.placements)
        stride, samples = self._plan.placements.strided[value]
        if samples == 1:
            return np.array([0, index.numel()]), None
        flat = index.numpy()
        if stride * samples == value.size:
            return flat.searchsorted(np.arange(samples + 1) * stride), None
        sample = flat // stride % samples
        order = sample.argsort(kind="stable")
        return sample[order].searchsorted(np.arange(samples + 1)), order

    def _local(
        self, step: Step, values: list[Value], offsets: Array, index: Array, operand: Array = _NO_OPERAND
    ) -> Array:
        batch, samples = self._plan.placements.strided, self._plan.samples
        if samples == 1 and not len(operand):
            return index.astype(np.int32)
        geometry = np.array([(batch[v].stride, v.size // samples) if v in batch else (0, 0) for v in values])
        local = np.empty(len(index), np.int32)
        if (stray := _localise(offsets, index, operand, geometry, local)) >= 0:
            raise (
                mixes_samples(step)
                if values[stray] in batch
                else samples_lost(values[stray], self._plan.placements)
            )
        return local


def _on_host(visits: list[Visit]) -> list[Visit]:
    """The same visits, in one copy for each dtype. Fields that were one tensor stay one."""
    parts = [(visit.critical, visit.links) for visit in visits]
    by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors(parts):
        by_dtype[tensor.dtype][id(tensor)] = tensor
    fetched: dict[int, Tensor] = {}
    for group in by_dtype.values():
        joined = torch.cat(list(group.values())).cpu()
        fetched.update(zip(group, joined.split([len(each) for each in group.values()])))
    parts = map_tensors(lambda tensor: fetched[id(tensor)], parts)
    return [Visit(visit.step, *part) for visit, part in zip(visits, parts)]


def _array(tensor: Tensor, order: Array | None = None) -> Array:
    array = tensor.numpy()
    return array if order is None else array[order]


@compiled
def _localise(offsets: Array, index: Array, operand: Array, geometry: Array, local: Array) -> int:
    """Count indices within their own sample, through the operands in turn.

    Give -1, or an operand in which some index belongs to another sample.
    """
    samples = len(offsets) - 1
    starts = geometry[:, 1].cumsum() - geometry[:, 1]
    for sample in range(samples):
        low, high = offsets[sample], offsets[sample + 1]
        stride, size = geometry[0]
        if stride == size and not len(operand):  # the usual case, in a loop that vectorises
            outside = False
            for j in range(low, high):
                within = index[U(j)] - sample * size
                outside |= bool(U(within) >= U(size))
                local[U(j)] = within
            if outside:
                return 0
            continue
        for j in range(low, high):
            which = operand[j] if len(operand) else 0
            stride, size = geometry[which, 0], geometry[which, 1]
            within = index[j] - sample * size
            if stride != size:
                block = index[j] // stride
                within = block // samples * stride + index[j] % stride if block % samples == sample else -1
            if not 0 <= within < size:
                return which
            local[j] = starts[which] + within
    return -1
