"""What a path knows of the model: its layers, their shapes, and how they connect."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from effpath.core.errors import MismatchError, UnsupportedError, unknown_layer
from effpath.trace.indexing import strides_of

Axis = Literal["channel", "head", "position"]
Unit = Literal["synapse", "weight", "neuron", "channel"]
UNITS: tuple[Unit, ...] = ("synapse", "weight", "neuron", "channel")
POSITIONAL = frozenset({"synapse", "neuron"})
EDGE_UNITS = ("channel_edge", "layer_edge")
"""Kept beside the channels, for the graphs of class paths."""
Level = Literal["neuron", "channel", "layer"]
EDGE_UNIT = {"neuron": "synapse", "channel": "channel_edge", "layer": "layer_edge"}
"""The unit that a graph's edges are, at each level."""


def checked_unit(unit: str) -> str:
    if unit not in UNITS:
        raise ValueError(f"unit must be one of {', '.join(map(repr, UNITS))}, not {unit!r}.")
    return unit


class LayerOutput(NamedTuple):
    """One sample's share of a layer's output."""

    name: str
    shape: tuple[int, ...]
    channels: int
    channel_stride: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channel_axis(self) -> int | None:
        """The axis that is exactly the channels. There is none after a reshape has split or folded it."""
        fitting = enumerate(zip(self.shape, strides_of(self.shape)))
        return next((axis for axis, each in fitting if each == (self.channels, self.channel_stride)), None)

    def channel_of(self, index: np.ndarray) -> np.ndarray:
        return index // self.channel_stride % self.channels


class Lookup(NamedTuple):
    """Where an embedding's indices come from: some ``columns`` of a table of this ``width``, or a decoder's input."""

    input: str
    width: int = 0
    columns: Sequence[int] = ()


class Layer(NamedTuple):
    """One layer call. Sources are counted through its operands in turn."""

    output: LayerOutput
    kind: str
    sources: tuple[LayerOutput, ...]
    weight_shape: tuple[int, ...] | None = None
    connections: int = 0
    """How many synapses a weighted layer has."""
    repeats: bool = False
    """Whether a neuron's terms may come in any order, and name one source twice, as reflected padding does."""

    @property
    def name(self) -> str:
        return self.output.name

    @property
    def weighted(self) -> bool:
        return self.weight_shape is not None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """What each axis of one sample's output is. A position is a pixel, a token, a time step or a node."""
        shape, channel = self.output.shape, self.output.channel_axis
        head = 0 if self.kind in ("attention", "mix") and len(shape) == 3 and channel != 0 else None
        return tuple(
            "channel" if a == channel else "head" if a == head else "position" for a in range(len(shape))
        )

    @property
    def source_size(self) -> int:
        return sum(port.size for port in self.sources)

    @property
    def source_channels(self) -> int:
        return sum(port.channels for port in self.sources)

    def space(self, unit: str) -> int:
        """One more than the largest key of a unit."""
        match unit:
            case "synapse":
                return self.output.size * self.source_size
            case "weight":
                return math.prod(self.weight_shape or (0,))
            case "neuron":
                return self.output.size
            case "channel":
                return self.output.channels
            case "channel_edge":
                return self.output.channels * self.source_channels
            case _:
                return len(self.sources)

    def total(self, unit: str) -> int:
        """How many units the layer has."""
        if unit in ("synapse", "weight") and not self.weighted and self.kind != "neurons":
            raise ValueError(f"Layer {self.name!r} is no weighted layer, so its {unit}s have no density.")
        return self.connections if unit == "synapse" else self.space(unit)

    def by_operand(self, source: np.ndarray, channels: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Split sources, or source channels, into the operand and the index within it."""
        starts = np.cumsum([0, *(port.channels if channels else port.size for port in self.sources)])
        operand = starts.searchsorted(source, side="right") - 1
        return operand, source - starts[operand]


@dataclass(frozen=True)
class Layers:
    """A path's layers in forward order. The walk started in the last."""

    all: tuple[Layer, ...]
    aliases: Mapping[str, str] = field(default_factory=dict, compare=False)
    lookups: Mapping[str, Lookup] = field(default_factory=dict, compare=False)
    """For the embeddings that do not lie at the positions of the first input."""

    def __post_init__(self) -> None:
        for layer in self.all:
            if max(layer.output.size, layer.source_size, layer.space("weight")) >= 1 << 31:
                raise UnsupportedError(
                    f"Layer {layer.name!r} has 2**31 or more neurons or weights, the limit."
                )

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def __getitem__(self, index: int) -> Layer:
        return self.all[index]

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {layer.name: i for i, layer in enumerate(self.all)}

    @cached_property
    def weighted(self) -> tuple[str, ...]:
        """The layers that measures run over: those with weights or, in a relevance path, those of neurons."""
        return tuple(layer.name for layer in self.all if layer.weighted or layer.kind == "neurons")

    @property
    def by_relevance(self) -> bool:
        """Whether they are a relevance path's: inputs, layers of neurons, and the score."""
        return self.all[-1].kind == "score"

    def unit_or_default(self, unit: Unit | None) -> Unit:
        """Measures go by synapses. Those of relevance paths go by neurons or, since texts differ, by channels."""
        if unit is not None:
            checked_unit(unit)
            return unit
        if not self.by_relevance:
            return "synapse"
        return "channel" if self.all[0].kind == "embedding" else "neuron"

    def countable(self, units: tuple[Unit, ...]) -> tuple[Unit, ...]:
        """What class paths count when ``units`` are asked for. Relevance paths have no weights."""
        if not self.by_relevance:
            return units
        lacking = {"weight"} if self.all[-1].sources else {"weight", "synapse"}
        if units == UNITS and self.unit_or_default(None) == "channel":
            lacking |= POSITIONAL
        if lacking.issuperset(units):
            raise ValueError(
                f"These relevance paths have no {units[0]}s to count. Count neurons or channels."
            )
        return tuple(unit for unit in units if unit not in lacking)

    @cached_property
    def enterable(self) -> frozenset[str]:
        """The layers that a path could reach. The others only feed queries, keys or gates."""
        found, waiting = {self.all[-1].name}, [self.all[-1]]
        while waiting:
            fresh = {port.name for port in waiting.pop().sources if port.name in self.numbers} - found
            found |= fresh
            waiting += map(self.named, fresh)
        return frozenset(found)

    def index(self, name: str, alias: bool = False) -> int:
        """A layer's place. With ``alias``, a container's name finds the layer that made its output."""
        if name in self.numbers:
            return self.numbers[name]
        if name not in self.aliases:
            raise unknown_layer(name, self.numbers)
        if alias:
            return self.numbers[self.aliases[name]]
        raise ValueError(
            f"{name!r} has no synapses of its own: its output is that of {self.aliases[name]!r}."
        )

    def named(self, name: str) -> Layer:
        return self.all[self.index(name)]

    def to_json(self) -> dict[str, Any]:
        def plain(layer: Layer) -> dict[str, Any]:
            rest = layer._asdict() | {"sources": [port._asdict() for port in layer.sources]}
            del rest["output"]
            return layer.output._asdict() | rest

        return {"layers": list(map(plain, self.all)), "aliases": dict(self.aliases)} | (
            {"lookups": {name: each._asdict() for name, each in self.lookups.items()}} if self.lookups else {}
        )

    @staticmethod
    def from_json(plain: Mapping[str, Any]) -> Layers:
        def port(entry: Mapping[str, Any]) -> LayerOutput:
            if min(entry["channels"], entry["channel_stride"]) < 1 or min(entry["shape"], default=0) < 0:
                raise ValueError(f"layer {entry['name']!r} has an impossible shape")
            return LayerOutput(
                entry["name"], tuple(entry["shape"]), entry["channels"], entry["channel_stride"]
            )

        def layer(entry: Mapping[str, Any]) -> Layer:
            weights = None if entry["weight_shape"] is None else tuple(entry["weight_shape"])
            sources = tuple(map(port, entry["sources"]))
            return Layer(port(entry), entry["kind"], sources, weights, entry["connections"], entry["repeats"])

        lookups = {name: Lookup(**each) for name, each in plain.get("lookups", {}).items()}
        return Layers(tuple(map(layer, plain["layers"])), dict(plain["aliases"]), lookups)


def check_match(first: Layers, second: Layers, positions: bool, only: tuple[str, ...] | None = None) -> None:
    """Refuse layers that differ, and name how. ``only`` limits the check to some layers' own units."""
    if first is second or first.all == second.all:
        return
    for one, other, side in ((first, second, "second"), (second, first, "first")):
        names = one.numbers if only is None else only
        if missing := [name for name in names if name not in other.numbers]:
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise MismatchError(f"The paths' layers differ: the {side} has no layer {missing[0]!r}{more}.")
    if only is None and list(first.numbers) != list(second.numbers):
        raise MismatchError("The paths' layers differ: they ran in another order.")
    for name in first.numbers if only is None else only:
        mine, theirs = (_traits(each.named(name), positions, only is None) for each in (first, second))
        for trait, value in mine.items():
            if value != theirs[trait]:
                hint = " Only weights and channels compare across input shapes." if "put" in trait else ""
                raise MismatchError(
                    f"The paths differ in the {trait} of layer {name!r}: {value} against {theirs[trait]}.{hint}"
                )


def _traits(layer: Layer, positions: bool, wiring: bool) -> dict[str, Any]:
    traits: dict[str, Any] = {"weight shape": layer.weight_shape, "number of channels": layer.output.channels}
    if positions:
        traits["output shape"] = tuple(size for size in layer.output.shape if size != 1)
        traits["input size"] = [port.size for port in layer.sources]
    if wiring:
        traits["sources and their channels"] = [(port.name, port.channels) for port in layer.sources]
    return traits


def compared(first: Layers, second: Layers, unit: str, layer: str | None) -> tuple[str, ...]:
    """The layers that a measure runs over: the one named, or all weighted ones. They must match."""
    if layer is not None:
        first.index(layer)
    names = first.weighted if layer is None else (layer,)
    both = tuple(dict.fromkeys((*names, *first.weighted, *second.weighted)))
    check_match(first, second, checked_unit(unit) in POSITIONAL, both)
    return names
