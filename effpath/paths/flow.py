"""How one whole flows back along a path, from its start to the input."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.batch import PathBatch
from effpath.paths.layers import Layer
from effpath.trace.graph import ENDS, MOVES

_ONE_TERM = MOVES | {"max_pool", "affine", "activation"}
_IN_ORDER = slice(None)


class Link(NamedTuple):
    """A layer's synapses from one of its inputs. Neurons are counted among the critical ones."""

    source: str
    target: Array | slice
    place: Array | slice
    """Each synapse's neuron in the source. A slice stands for every neuron once, in order."""
    neurons: int
    """How many the source has."""
    share: Array
    """The part of its target's flow that each synapse takes."""
    term: Array

    def added_up(self, amounts: Array) -> Array:
        """From an amount for each synapse to one for each neuron of the source."""
        return amounts if isinstance(self.place, slice) else np.bincount(self.place, amounts, self.neurons)


class _Places:
    """Finds neurons in a list of them. One table serves all layers, as filling it is most of the work."""

    def __init__(self, size: int) -> None:
        self._table = np.zeros(size, np.int32)

    def of(self, wanted: Array, neurons: Array) -> Array | slice:
        """Where some neurons are among ``neurons``. -1 for one that is not."""
        if np.array_equal(wanted, neurons):
            return _IN_ORDER
        neurons = neurons.astype(np.intp)
        self._table[neurons] = np.arange(1, len(neurons) + 1)
        found = np.subtract(self._table.take(wanted), 1, dtype=np.intp)
        self._table[neurons] = 0
        return found


class Flow:
    """Each neuron divides what it gets among its synapses, by their absolute contributions."""

    def __init__(self, batch: PathBatch, row: int) -> None:
        self.batch, self.row, self.layers = batch, row, batch.layers
        self.found = {layer.name: found.row(row) for layer, found in zip(self.layers, batch.found)}
        places = _Places(max(layer.output.size for layer in self.layers))
        self.links = {layer.name: list(self._links(layer, places)) for layer in self.layers}

    def _links(self, layer: Layer, places: _Places) -> Iterator[Link]:
        mine = self.found[layer.name]
        if not len(mine.target):
            return
        target, share = places.of(mine.target, mine.neuron), np.ones(len(mine.target))
        if not isinstance(target, slice):
            strength = np.abs(mine.contribution, dtype=float) + 1e-300
            share = strength / np.bincount(target, strength)[target]
        operand, source = layer.by_operand(mine.source) if len(layer.sources) > 1 else (None, mine.source)
        for i, port in enumerate(layer.sources):
            if port.name not in self.found or not len(neurons := self.found[port.name].neuron):
                continue
            rows = _IN_ORDER if operand is None else np.flatnonzero(operand == i)
            place = places.of(source[rows], neurons)
            if not isinstance(place, slice) and not (kept := place >= 0).all():
                # Forward selection need not keep what later layers ask for.
                rows, place = np.arange(len(source))[rows][kept], place[kept]
            targets = rows if isinstance(target, slice) else target[rows]
            yield Link(port.name, targets, place, len(neurons), share[rows], mine.contribution[rows])

    def sweep(self, start: Array, hand_back: Callable[[Layer, Array], Iterable[tuple[str, Array]]]) -> None:
        """From the last layer down, give ``hand_back`` what a layer's neurons got, and pass on what it yields."""
        waiting = {self.layers[-1].name: start}
        while waiting:  # one sweep, unless a recurrent layer hands something back to itself
            for layer in reversed(self.layers.all):
                if (amounts := waiting.pop(layer.name, None)) is not None and amounts.any():
                    for name, more in hand_back(layer, amounts):
                        waiting[name] = waiting[name] + more if name in waiting else more

    def arriving(self, signed: bool = False) -> dict[str, Array]:
        """What arrives at each critical neuron.

        For signs, two amounts flow. One is the evidence. The other counts positive where a higher neuron would
        raise the score, and turns each term of a sum into evidence for or against.
        """
        arrived = {name: np.zeros(len(each.neuron)) for name, each in self.found.items()}

        def hand_back(layer: Layer, amounts: Array) -> Iterator[tuple[str, Array]]:
            arrived[layer.name] += amounts[0]
            for link in self.links[layer.name]:
                moving = [each[link.target] * link.share for each in amounts]
                if signed:
                    if layer.kind not in _ONE_TERM:
                        moving[0] = moving[1] * _sign(link.term)
                    moving[1] *= _slope(layer.kind, link.term, self.found[link.source].activation[link.place])
                yield link.source, np.stack([link.added_up(each) for each in moving])

        falling = self.batch.single_logit and self.batch.samples.target[self.row] == 0
        start = [int(self.batch.directions[self.row]), -1 if falling else 1] if signed else [1]
        self.sweep(np.outer(start, np.ones(len(arrived[self.layers[-1].name]))), hand_back)
        return arrived

    def input_map(self, name: str | None, signed: bool) -> Array:
        layers, flows = self.layers, self.arriving(signed)

        def at(end: Layer) -> Array:
            return _over_positions(end, self.found[end.name].neuron, flows[end.name])

        if name is not None:
            return at(layers[layers.index(name, alias=True)])
        if not (ends := [layer for layer in layers if layer.kind in ENDS]):
            raise ValueError("The path stops before the input. Name one of its layers with layer=.")
        first, lookups = ends[0], layers.lookups
        own = lookups.get(first.name)
        table = own.input if own and own.width else first.name
        if coded := [
            (end, lookups[end.name])
            for end in ends
            if end.name in lookups and lookups[end.name].input == table
        ]:
            total = np.zeros(coded[0][1].width) if own else at(first)
            for end, lookup in coded:  # a column of categories gets what ends at its embedding
                np.add.at(total, lookup.columns, at(end).ravel())
            return total
        # A token has a word, a position and a type embedding. A decoder's are at other tokens.
        alike = [e for e in ends if e.kind == "embedding" and e.output.shape == first.output.shape]
        alike = [each for each in alike if lookups.get(each.name) == own]
        return np.sum([at(end) for end in (alike if first in alike else [first])], axis=0)


def _sign(values: Array) -> Array:
    return 1 - 2 * (values < 0).view(np.int8)


def _slope(kind: str, term: Array, source: Array) -> Array:
    """Whether each term rises or falls with its source. An activation rises, unless it is ``abs`` or a square."""
    if kind != "activation":
        return _sign(term) * _sign(source)
    return np.where((source < 0) & ((term == -source) | np.isclose(term, source**2, 1e-6, 0)), -1, 1)


def _over_positions(layer: Layer, neurons: Array, flow: Array) -> Array:
    port = layer.output
    dense = np.zeros(port.size)
    dense[neurons] = flow
    dense = dense.reshape(port.shape)
    axis = port.channel_axis
    return dense.sum(axis) if axis is not None and (dense.ndim > 1 or layer.kind == "embedding") else dense
