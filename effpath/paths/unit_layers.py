"""The channels and heads of a path's layers, and where in the input each of their neurons looks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.batch import LayerPaths
from effpath.paths.layers import Layer, LayerOutput, Layers

_LEADING_TOKENS = (
    0,
    1,
    2,
    5,
)  # before an image's patches: none, a class token, a distillation token, registers
_NARROWEST = 1 / 7


class UnitId(NamedTuple):
    """A channel or a head."""

    layer: str
    number: int


class PathUnitLayer(NamedTuple):
    """A weighted layer, whose units are channels, or an attention step, whose units are heads."""

    layer: Layer
    kind: Literal["channel", "head"]
    units: int
    grid: tuple[int, ...]
    """The shape of a unit's places: a channel's positions, or the tokens that a head reads."""
    valued_at: int
    """The layer that holds the units' values. A batch norm may flip a channel, so it is read after that."""
    reach: float
    """The standard deviation of a neuron's receptive field, as a share of the picture's side."""
    windowed: bool = False
    """Whether its grid is [window, token], as in Swin, and not the picture's rows and columns."""

    def unit_of(self, neuron: Array) -> Array:
        port = self.layer.output
        return neuron // (port.size // self.units) if self.kind == "head" else port.channel_of(neuron)

    def place_of(self, index: Array) -> Array:
        """The flat place of a channel's neuron, or of the source of a head's synapse."""
        port = self.layer.output
        if self.kind == "head":
            return index // port.shape[-1] % self.grid[0]
        return (
            index // (port.channel_stride * port.channels) * port.channel_stride + index % port.channel_stride
        )

    def firing(self, found: Sequence[LayerPaths], floors: Array) -> tuple[Array, Array, Array, Array]:
        """The row, unit, place and strength of each use that a batch's paths make of these units.

        A channel's strength is its absolute value. A head's is what the path takes from one token through it.
        Uses below their unit's floor may be left out.
        """
        mine = found[self.valued_at]
        if self.kind == "channel":
            unit, strength = self.unit_of(mine.neuron), np.abs(mine.activation).astype(np.float32, copy=False)
            kept = np.flatnonzero(strength >= floors.take(unit))
            row = mine.neuron_offsets.searchsorted(kept, "right") - 1
            return row, unit[kept], self.place_of(mine.neuron[kept]), strength[kept]
        offsets = mine.synapse_offsets
        row = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        shape = len(offsets) - 1, self.units, self.grid[0]
        cells = np.ravel_multi_index((row, self.unit_of(mine.target), self.place_of(mine.source)), shape)
        cells, inverse = np.unique(cells, return_inverse=True)
        row, unit, place = np.unravel_index(cells, shape)
        return row, unit, place, np.bincount(inverse, np.abs(mine.contribution), len(cells))

    def over_picture(self, aspect: float) -> tuple[int, int, int] | None:
        """How the places tile a picture: tokens to skip, rows and columns. None if they do not tile it."""
        if len(self.grid) == 2:
            rows, columns = self.grid
            fits = math.isclose(columns / rows, aspect, rel_tol=0.1) and not self.windowed
            fits = fits or self.layer.kind == "convolution"
            return (0, rows, columns) if fits and rows * columns > 1 else None
        for skipped in _LEADING_TOKENS if len(self.grid) == 1 else ():
            rows = round(math.sqrt(max(self.grid[0] - skipped, 0) / aspect))
            if rows > 1 and rows * round(rows * aspect) == self.grid[0] - skipped:
                return skipped, rows, round(rows * aspect)
        return None

    def boxes(self, place: Array, aspect: float) -> Array:
        """[place, 4]: the left, top, right and bottom of what each place sees, as shares of the picture."""
        whole = np.tile(np.array([0, 0, 1, 1], np.float32), (len(place), 1))
        if (tiling := self.over_picture(aspect)) is None:
            return whole
        skipped, rows, columns = tiling
        y, x = np.divmod(place - skipped, columns)
        side = 2.5 * self.reach + 1 / rows if len(self.grid) == 2 else 3 / rows
        side = min(max(side, _NARROWEST), 1)
        corner = (np.stack([(x + 0.5) / columns, (y + 0.5) / rows], 1) - side / 2).clip(0, 1 - side)
        return np.where((place >= skipped)[:, None], np.hstack([corner, corner + side]), whole)


def unit_layers(layers: Layers) -> dict[str, PathUnitLayer]:
    """The layers that have units, by name and in forward order."""
    readers: dict[str, list[int]] = defaultdict(list)
    variance: dict[str, float] = {}
    for number, layer in enumerate(layers):
        for port in layer.sources:
            readers[port.name].append(number)
        before = max((variance.get(port.name, 0) for port in layer.sources), default=0)
        variance[layer.name] = before + _kernel_variance(layer)
    attended = (layer.output.shape for layer in layers if "head" in layer.axes or layer.kind == "attention")
    found, windows = {}, {(shape[0], shape[-2]) for shape in attended if len(shape) == 4}
    for number, layer in enumerate(layers):
        port, reach = layer.output, math.sqrt(variance[layer.name])
        if layer.weighted or layer.kind == "neurons":
            after = [layers[each] for each in readers[layer.name]]
            scaled = len(after) == 1 and after[0].kind == "affine" and after[0].output.size == port.size
            valued_at = readers[layer.name][0] if scaled else number
            grid = _grid(port)
            found[layer.name] = PathUnitLayer(
                layer, "channel", port.channels, grid, valued_at, reach, grid in windows
            )
        elif _has_heads(layer):
            tokens = layer.sources[0].shape[-2]
            found[layer.name] = PathUnitLayer(layer, "head", port.shape[0], (tokens,), number, reach)
    return found


def _has_heads(layer: Layer) -> bool:
    """Whether it mixes the rows of one input, [head, token, feature]."""
    sources = [(len(port.shape), port.shape[-1]) for port in layer.sources if port.shape]
    return "head" in layer.axes and sources == [(3, layer.output.shape[-1])]


def _grid(port: LayerOutput) -> tuple[int, ...]:
    if (axis := port.channel_axis) is None:
        return (port.size // port.channels,)
    return (*port.shape[:axis], *port.shape[axis + 1 :])


def _kernel_variance(layer: Layer) -> float:
    if layer.kind != "convolution" or not layer.weight_shape or not layer.sources[0].size:
        return 0
    return (layer.weight_shape[-1] ** 2 - 1) / 12 / layer.sources[0].shape[-1] ** 2
