"""Gathering a walk's findings where a layer has several steps, or samples have unequal shares of it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.batch import LayerPaths
from effpath.trace import Step, Value
from effpath.trace.samples import SampleLayout
from effpath.walk.layer_table import LayerTable
from effpath.walk.rules import Links
from effpath.walk.samples import mixes_samples, samples_lost
from effpath.walk.walk import Visit


class UnevenFindings:
    """Notes the sample of every neuron and synapse, and sorts them by sample at the end."""

    def __init__(self, table: LayerTable, samples: SampleLayout) -> None:
        self._table, self._samples = table, samples
        self._neurons: dict[str, list[tuple[Array, ...]]] = defaultdict(list)
        self._synapses: dict[str, list[tuple[Array, ...]]] = defaultdict(list)
        self._starts: dict[Value, Array] = {}
        """For each sample, where a step's output begins within its layer."""
        self._sizes: dict[str, Array] = defaultdict(lambda: np.zeros(samples.count, np.int64))
        for name, steps in table.members.items():
            for step in steps:
                self._starts[step.output] = self._sizes[name]
                self._sizes[name] = self._sizes[name] + table.sizes(step.output)

    def add(self, visit: Visit) -> None:
        step, critical, links = visit
        located = self._located(step.output, critical.index.numpy())
        self._neurons[step.name].append((*located, critical.value.numpy()))
        if links is None or not len(links.target):
            return
        sample, target = self._located(step.output, links.target.numpy())
        source = self._sources(step, links, sample, target)
        weight = target if links.weight is None else links.weight.numpy()
        self._synapses[step.name].append((sample, target, source, links.contribution.numpy(), weight))

    def _sources(self, step: Step, links: Links, sample: Array, target: Array) -> Array:
        """Each synapse's source, counted through its sample's share of the layers that the step reads."""
        flat, ports = links.source.numpy(), self._table.sources[step.name]
        used, operand = np.unique(
            np.zeros_like(flat) if links.operand is None else links.operand, return_inverse=True
        )
        values = [step.inputs[i].base for i in used]
        firsts = np.cumsum([0 * self._sizes[step.name], *(self._sizes[name] for name in ports)], axis=0)
        names = [value.step.name for value in values]
        firsts = firsts[[i if ports.count(name) > 1 else ports.index(name) for i, name in zip(used, names)]]
        if step.kind == "memory" and all(self._samples.alike(value, step.output) for value in values):
            starts = firsts + [
                self._starts[value] for value in values
            ]  # one for each time step, so all at once
            return starts[operand, sample] + target - self._starts[step.output][sample]
        source = np.empty_like(target)
        for i, value in enumerate(values):
            mine = np.flatnonzero(operand == i)
            owner, within = self._located(value, flat[mine])
            if (owner != sample[mine]).any():
                raise mixes_samples(step)
            source[mine] = firsts[i, owner] + within
        return source

    def _located(self, value: Value, flat: Array) -> tuple[Array, Array]:
        """The sample of each flat index, and its index within that sample's share of the layer."""
        if value not in self._samples:
            raise samples_lost(value, self._samples)
        index = self._samples.index_of(value)
        block, within = np.divmod(flat.astype(np.int64), index.stride)
        outer, entry = np.divmod(block, len(index.owners))
        sample = index.owners[entry]
        own = np.bincount(index.owners)[sample]
        return sample, self._starts[value][sample] + (
            outer * own + index.ranks[entry]
        ) * index.stride + within

    def layer(self, name: str) -> LayerPaths:
        found = LayerPaths.empty(self._samples.count)
        if name in self._neurons:
            offsets, neuron, activation = self._by_sample(self._neurons[name], 2)
            found = found._replace(
                neuron_offsets=offsets, neuron=neuron.astype(np.int32), activation=activation
            )
        if name not in self._synapses:
            return found
        spans, target, source, contribution, weight = self._by_sample(self._synapses[name], 3)
        weight = weight if self._table.members[name][-1].weighted else weight[:0]
        source, target, weight = (each.astype(np.int32) for each in (source, target, weight))
        return LayerPaths(*found[:3], spans, source, target, contribution, weight)

    def _by_sample(self, parts: list[tuple[Array, ...]], keys: int) -> tuple[Array, ...]:
        """Sort by the first ``keys`` columns. Give each sample's offset in place of the first."""
        columns = [np.concatenate(each) for each in zip(*parts)]
        order = np.lexsort(columns[:keys][::-1])
        sample, *rest = (each[order] for each in columns)
        return sample.searchsorted(np.arange(self._samples.count + 1)), *rest
