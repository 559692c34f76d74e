"""Where in the input a relevance path's neurons lie: at a token, in a part of a picture, or nowhere in particular."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.sample import SamplePath
from effpath.paths.tokens import is_special, words
from effpath.paths.unit_layers import unit_layers

_FINEST_GRID = 16


class Position(NamedTuple):
    """A column of the graph."""

    label: str
    is_content: bool
    """False for a special token, and for the whole sample."""
    box: tuple[int, int, int] | None = None
    """The left, top and side of a part of the picture, in hundredths."""


class Positions:
    """Numbers the sample's positions in reading order. The last stands for the whole sample.

    An encoder-decoder's ``answer`` follows its source. ``markers`` flag the tokens of a chat template.
    """

    def __init__(self, path: SamplePath, answer: Sequence[str] = (), markers: Sequence[bool] = ()) -> None:
        self._layers, inputs = unit_layers(path.layer_table), path.input_layers
        effects = [path.input_effects(name) for name in inputs]
        self._starts: dict[str, int] = {}
        """For each layer whose positions are tokens or features, the number of its first."""
        self._grid: tuple[int, int] | None = None
        self._planes: dict[str, tuple[int, ...]] = {}
        self.all: list[Position] = []
        self.effects: Array = np.zeros(0)
        if effects and effects[0].ndim == 2:
            self._of_picture(path, effects[0].shape)
        elif effects:
            self._of_sequences(path, effects, answer)
        for number in np.flatnonzero(markers[: len(self.all)]).tolist():
            self.all[number] = self.all[number]._replace(is_content=False)
        self.all.append(Position("whole sample", False))
        self.effects = np.append(self.effects, 0)

    def _of_sequences(self, path: SamplePath, effects: list[Array], answer: Sequence[str]) -> None:
        inputs, size = path.input_layers, effects[0].size
        is_text = path.layer_table.named(inputs[0]).kind == "embedding"
        if path.tokens is not None and len(path.tokens) >= size:
            labels = words(path.tokens)
        else:
            labels = [f" {'token' if is_text else 'input'} {i}" for i in range(size)]
        later = effects[1].size if is_text and len(effects) > 1 and _decodes(list(self._layers)) else 0
        said = ["<s>", *words(answer), *(f" answer {i}" for i in range(len(answer), later))]
        labels = labels[:size] + said[:later]
        self.all = [Position(each, bool(each) and not is_special(each)) for each in labels]
        self.effects = np.concatenate([each.ravel() for each in effects[: 1 + bool(later)]])
        self._starts = dict(zip(inputs, (0, size) if later else (0,)))
        for name, layer in self._layers.items():
            start, length = (size, later) if later and _decodes([name]) else (0, size)
            if layer.grid == (length,):
                self._starts[name] = start

    def _of_picture(self, path: SamplePath, shape: tuple[int, ...]) -> None:
        """The last layer that tiles the picture gives the grid. A class token comes before it."""
        tilings = {name: layer.over_picture(shape[1] / shape[0]) for name, layer in self._layers.items()}
        self._planes = {name: tiling for name, tiling in tilings.items() if tiling}
        _, rows, columns = [(0, 4, 4), *self._planes.values()][-1]
        self._grid = rows, columns = min(rows, _FINEST_GRID, shape[0]), min(columns, _FINEST_GRID, shape[1])
        patches = [each for each in path.layer_table if each.kind == "patches"]
        source = patches[0] if patches else path.layer_table[0]
        self._planes[source.name] = (0, *(source.output.shape[:2] if patches else shape))
        side = min(max(1 / rows, 1 / 7), 1)
        self.all = [Position("class token", False)]
        for y, x in np.ndindex(rows, columns):
            left, top = (np.array([(x + 0.5) / columns, (y + 0.5) / rows]) - side / 2).clip(0, 1 - side)
            box = round(100 * left), round(100 * top), round(100 * side)
            self.all.append(Position(f"row {y}, column {x}", True, box))
        cells = self._cells(np.arange(shape[0] * shape[1]), 0, *shape)
        self.effects = np.bincount(cells, path.input_map(signed=True).ravel(), len(self.all))

    def _cells(self, place: Array, skipped: int, rows: int, columns: int) -> Array:
        assert self._grid is not None
        (y, x), (down, across) = np.divmod(place - skipped, columns), self._grid
        return np.where(place < skipped, 0, 1 + y * down // rows * across + x * across // columns)

    def knows(self, layer: str) -> bool:
        return layer in self._starts or layer in self._planes

    def of(self, layer: str, place: Array) -> Array:
        """The numbers of some of a layer's own positions."""
        if layer in self._planes:
            return self._cells(place, *self._planes[layer])
        return (
            place + self._starts[layer] if layer in self._starts else np.full(len(place), len(self.all) - 1)
        )


def _decodes(names: Sequence[str]) -> bool:
    return any("decoder" in name for name in names)
