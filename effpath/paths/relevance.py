"""Reading a relevance path: its table of neurons, its inputs' effects, its map, and what its synapses leave out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.batch import LayerPaths, PathBatch
from effpath.paths.layers import Layer, Layers
from effpath.paths.unit_layers import unit_layers

if TYPE_CHECKING:
    import pandas as pd

_FINEST_GRID = 16
"""A neuron of a finer layer is drawn in a cell of this grid, since it sees more than its own place."""


def neuron_table(layers: Layers, found: Sequence[LayerPaths]) -> pd.DataFrame:
    """A row for each critical neuron, the largest absolute effect first."""
    import pandas as pd

    parts = [(each, found[layers.index(name)]) for name, each in unit_layers(layers).items()]
    channel = np.concatenate([each.unit_of(mine.neuron) for each, mine in parts]).astype(np.int64)
    table = pd.DataFrame(
        {
            "layer": [each.layer.name for each, mine in parts for _ in mine.neuron],
            "kind": "neuron",
            "unit": channel,
            "channel": channel,
            "position": np.concatenate([each.place_of(mine.neuron) for each, mine in parts]).astype(np.int64),
            "value": np.concatenate([mine.activation for _, mine in parts]),
            "stand_in": np.concatenate([mine.stand_in for _, mine in parts]),
            "effect": np.concatenate([mine.effect for _, mine in parts]),
        }
    )
    return table.sort_values("effect", key=np.abs, ascending=False, kind="stable", ignore_index=True)


def effects_by_position(layer: Layer, found: LayerPaths) -> Array:
    """A layer's effects, summed over its channels where it has positions."""
    port = layer.output
    dense = np.zeros(port.size, found.effect.dtype)
    dense[found.neuron] = found.effect
    dense = dense.reshape(port.shape)
    return dense.sum(port.channel_axis) if dense.ndim > 1 and port.channel_axis is not None else dense


def relevance_map(layers: Layers, found: Sequence[LayerPaths], layer: str | None, signed: bool) -> Array:
    """Effects by position, scaled so that their absolute values add up to 1.

    The effects of single pixels are mostly noise, so a picture's map is made of its critical neurons' effects.
    """
    number = 0 if layer is None else layers.index(layer, alias=True)
    effects = effects_by_position(layers[number], found[number]).astype(np.float64)
    if layer is None and effects.ndim == 2 and (drawn := _over_picture(layers, found, *effects.shape)).any():
        effects = drawn
    effects /= np.abs(effects).sum() or 1
    return effects if signed else np.abs(effects)


def _over_picture(layers: Layers, found: Sequence[LayerPaths], height: int, width: int) -> Array:
    """The later half of the layers. In earlier ones, ViT's strongest neurons build attention sinks on background."""
    picture, placed = np.zeros((height, width)), []
    for name, each in unit_layers(layers).items():
        if tiling := each.over_picture(width / height):
            placed.append((each, found[layers.index(name)], tiling))
    for number, (each, mine, (skipped, rows, columns)) in reversed(list(enumerate(placed))):
        if number < len(placed) // 2 and picture.any():
            break
        place = each.place_of(mine.neuron) - skipped
        y, x = np.divmod(place[place >= 0], columns)
        down, across = min(rows, _FINEST_GRID, height), min(columns, _FINEST_GRID, width)
        cells = np.arange(height)[:, None] * down // height * across + np.arange(width) * across // width
        totals = np.bincount(
            y * down // rows * across + x * across // columns, mine.effect[place >= 0], down * across
        )
        picture += (totals / np.bincount(cells.ravel()))[cells]
    return picture


def left_out(layers: Layers, found: Sequence[LayerPaths], number: int) -> Array:
    """For each of a layer's critical neurons, the part of its effect that none of its synapses carries."""
    name, mine = layers[number].name, found[number]
    rest = mine.effect.astype(np.float64)
    for reader, theirs in zip(layers.all[number + 1 :], found[number + 1 :]):
        names = [port.name for port in reader.sources]
        if len(theirs.source) and name in names:
            operand, source = reader.by_operand(theirs.source)
            own = operand == names.index(name)
            rest -= np.bincount(mine.neuron.searchsorted(source[own]), theirs.contribution[own], len(rest))
    return rest


def as_counted(batch: PathBatch) -> PathBatch:
    """What class paths count of some paths. Of relevance paths, that is only what raises the score."""
    if not batch.layers.by_relevance:
        return batch
    kept: dict[str, Array] = {}
    """For each layer, ``row * size + neuron`` of those that stay."""
    result = []
    for layer, mine in zip(batch.layers, batch.found):
        stays = (mine.effect > 0) | (layer.kind == "score")
        kept[layer.name] = (_rows(mine.neuron_offsets) * layer.output.size + mine.neuron)[stays]
        row, (operand, source) = _rows(mine.synapse_offsets), layer.by_operand(mine.source)
        joined = np.isin(row * layer.output.size + mine.target, kept[layer.name])
        for number in np.unique(operand):
            port, own = layer.sources[number], operand == number
            joined[own] &= np.isin(row[own] * port.size + source[own], kept[port.name])
        offsets = _offsets(mine.neuron_offsets, stays), _offsets(mine.synapse_offsets, joined)
        result.append(mine.part(*offsets, stays, joined))
    return replace(batch, found=tuple(result))


def _rows(offsets: Array) -> Array:
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


def _offsets(offsets: Array, stays: Array) -> Array:
    return np.concatenate([[0], stays.cumsum()])[offsets]
