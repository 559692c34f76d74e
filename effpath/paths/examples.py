"""The strongest examples of each channel and head: the samples in whose paths it fired most."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from effpath.core.errors import unknown_layer
from effpath.kernels.jit import Array
from effpath.paths.batch import PathBatch, objects
from effpath.paths.pictures import packed, pictures_of, unpacked
from effpath.paths.sample import SamplePath, SamplePaths
from effpath.paths.unit_layers import PathUnitLayer, unit_layers

DEFAULT_EXAMPLES = 8
MOST_BYTES = 1 << 27
"""Past this, the pictures and texts that the fewest units rank highly are dropped. Their examples remain."""


@dataclass(frozen=True, eq=False)
class Example:
    """A sample on which a neuron, channel or head fired strongly."""

    strength: float
    """A channel's largest absolute value on the path, or the most that a head's path took from one token."""
    id: int | str | None
    label: int | None
    picture: Array | None = field(repr=False)
    """The whole sample, as uint8."""
    box: tuple[float, ...] = field(repr=False)
    """The left, top, right and bottom of where the unit fired, as shares of the picture."""
    tokens: list[str] | None = field(repr=False)
    place: int | None
    """Where the unit fired: an index into ``tokens``, or a flat position in the channel's map."""

    @property
    def crop(self) -> Array | None:
        """The part of the picture in ``box``."""
        if self.picture is None:
            return None
        edges = np.reshape(self.box, (2, 2)) * self.picture.shape[1::-1]
        (left, top), (right, bottom) = np.floor(edges[0]).astype(int), np.ceil(edges[1]).astype(int)
        return self.picture[top:bottom, left:right]


class ExampleSample(NamedTuple):
    """What is kept of a sample that is some unit's example."""

    id: int | str | None
    label: int | None
    picture: bytes
    """An image file, or nothing."""
    tokens: list[str] | None

    @property
    def nbytes(self) -> int:
        return len(self.picture) + 64 * len(self.tokens or ())


class Rows(NamedTuple):
    """One layer's examples as parallel arrays, by rising unit and then falling strength."""

    unit: Array
    strength: Array
    key: Array
    """The digest of the sample's input."""
    place: Array
    """-1 where the layer has no positions, or they are not the sample's tokens."""
    box: Array

    def where(self, index: Array | slice) -> Rows:
        return Rows(*(column[index] for column in self))

    def of_unit(self, unit: int) -> Rows:
        return self.where(slice(*self.unit.searchsorted([unit, unit + 1])))

    @property
    def rank(self) -> Array:
        """0 for each unit's strongest."""
        return np.arange(len(self.unit)) - self.unit.searchsorted(self.unit)


_DTYPES = "i4", "f4", "u8", "i4", "f4"
_NO_ROWS = Rows._make([*(np.empty(0, dtype) for dtype in _DTYPES[:-1]), np.empty((0, 4), np.float32)])


class Examples:
    """For each channel and head, the samples in whose paths it fired most. ``examples[layer, unit]`` lists them.

    They do not depend on the order of the data, or on how it was split into batches and jobs.
    """

    def __init__(self, most: int = DEFAULT_EXAMPLES) -> None:
        if isinstance(most, bool) or not isinstance(most, Integral) or most < 0:
            raise ValueError(f"examples is how many to keep for each unit: 0 or more, not {most!r}.")
        self.most: int = int(most)
        self.units: dict[str, int] = {}
        """How many channels or heads each layer has."""
        self.rows: dict[str, Rows] = {}
        self.sources: dict[int, ExampleSample] = {}

    @staticmethod
    def from_paths(paths: SamplePath | Iterable[SamplePath], *, most: int = DEFAULT_EXAMPLES) -> Examples:
        """The ``most`` strongest examples among some sample paths, with their thumbnails or tokens."""
        found = Examples(most)
        for batch in SamplePaths.of(paths).batches:
            found.add(batch)
        return found

    def __getitem__(self, which: tuple[str, int]) -> list[Example]:
        if not isinstance(which, tuple) or len(which) != 2 or not isinstance(which[1], Integral):
            raise TypeError(f'Name a layer and a channel or head, as in examples["conv2", 7], not {which!r}.')
        layer, unit = which
        if layer not in self.units:
            raise unknown_layer(layer, self.units)
        if not 0 <= unit < self.units[layer]:
            raise IndexError(f"Layer {layer!r} has {self.units[layer]} units, so no unit {unit}.")
        found = []
        for _, strength, key, place, box in zip(*(each.tolist() for each in self.rows[layer].of_unit(unit))):
            name, label, content, tokens = self.sources[key]
            picture = unpacked(content) if content else None
            found.append(
                Example(strength, name, label, picture, tuple(box), tokens, None if place < 0 else place)
            )
        return found

    def __repr__(self) -> str:
        units = sum(int((rows.rank == 0).sum()) for rows in self.rows.values())
        return (
            f"<Examples: up to {self.most} for each of {units:,} units, from {len(self.sources):,} samples>"
        )

    def add(self, batch: PathBatch) -> None:
        """Take in a batch of paths."""
        if not self.most:
            return
        samples = batch.samples
        shape = next((each.shape for each in samples.thumbnail if each is not None and each.size), (1, 1))
        for name, layer in unit_layers(batch.layers).items():
            self.offer(
                name, layer.units, _peaks(batch, layer, self._floors(name, layer.units), shape[1] / shape[0])
            )
        row_of = {key: row for row, key in reversed(list(enumerate(samples.key.tolist())))}
        self.settle(lambda key: _source(batch, row_of[key]))

    @staticmethod
    def joined(parts: Iterable[Examples | None]) -> Examples | None:
        """The strongest of several collections, or None if there are none. They are read one at a time."""
        whole = None
        for part in parts:
            if part is not None and part.most:
                whole = whole or Examples(part.most)
                whole.most = min(whole.most, part.most)
                for name, rows in part.rows.items():
                    whole.offer(name, part.units[name], rows)
                whole.settle(part.sources.__getitem__)
        return whole

    def _floors(self, layer: str, units: int) -> Array:
        """For each unit, the strength below which a further sample cannot be among its examples."""
        rows, floors = self.rows.get(layer, _NO_ROWS), np.zeros(units, np.float32)
        last = rows.rank == self.most - 1
        floors[rows.unit[last]] = rows.strength[last]
        return floors

    def offer(self, layer: str, units: int, new: Rows) -> None:
        """Keep those of some rows that are among their unit's strongest. Call ``settle`` afterwards."""
        self.units[layer] = units
        new = Rows(*(column.astype(dtype, copy=False) for column, dtype in zip(new, _DTYPES)))
        rows = Rows(*map(np.concatenate, zip(self.rows.get(layer, _NO_ROWS), new)))
        rows = rows.where(np.lexsort((rows.place, rows.key, -rows.strength, rows.unit)))
        _, sample = np.unique(rows.key, return_inverse=True)
        _, first = np.unique(rows.unit.astype(np.int64) * len(sample) + sample, return_index=True)
        rows = rows.where(np.sort(first))  # a sample counts once, however many paths it has
        self.rows[layer] = rows.where(rows.rank < self.most)

    def settle(self, fetch: Callable[[int], ExampleSample]) -> None:
        """Hold a source for each example and no other, within ``MOST_BYTES``."""
        every = [_NO_ROWS, *self.rows.values()]
        keys, sample = np.unique(np.concatenate([rows.key for rows in every]), return_inverse=True)
        worth = np.bincount(sample, np.concatenate([1 / (1 + rows.rank) for rows in every]), len(keys))
        sources, room = {}, MOST_BYTES
        for key in keys[np.argsort(-worth, kind="stable")].tolist():
            source = self.sources.get(key) or fetch(key)
            room -= (size := source.nbytes)
            sources[key] = source._replace(picture=b"", tokens=None) if size and room < 0 else source
        self.sources = sources

    def to_arrays(self) -> dict[str, Array]:
        """What a file holds of them, by name."""
        keys = sorted(self.sources)
        sources, rows = [self.sources[key] for key in keys], [_NO_ROWS, *self.rows.values()]
        meta = {"most": self.most, "layers": [[name, self.units[name]] for name in self.rows]}
        meta["samples"] = [[each.id, each.label, each.tokens] for each in sources]
        return dict(zip(Rows._fields, map(np.concatenate, zip(*rows)))) | {
            "meta": np.frombuffer(json.dumps(meta, separators=(",", ":")).encode(), np.uint8),
            "offsets": np.cumsum([len(each.unit) for each in rows]),
            "sample_keys": np.array(keys, np.uint64),
            "picture_offsets": np.cumsum([0, *(len(each.picture) for each in sources)]),
            "pictures": np.frombuffer(b"".join(each.picture for each in sources), np.uint8),
        }

    @staticmethod
    def from_arrays(read: Callable[[str], Array]) -> Examples:
        """The inverse of ``to_arrays``. Arrays that do not fit each other raise ``ValueError``."""
        meta, pictures, ends = json.loads(read("meta").tobytes()), read("pictures"), read("picture_offsets")
        found, whole, offsets = Examples(meta["most"]), Rows(*map(read, Rows._fields)), read("offsets")
        keys = read("sample_keys")
        if {len(column) for column in whole} != {offsets[-1]} or not np.isin(whole.key, keys).all():
            raise ValueError("the examples' tables do not fit each other")
        for (name, units), low, high in zip(meta["layers"], offsets[:-1], offsets[1:], strict=True):
            found.units[name], found.rows[name] = units, whole.where(slice(low, high))
        for key, (name, label, tokens), low, high in zip(
            keys.tolist(), meta["samples"], ends[:-1], ends[1:], strict=True
        ):
            found.sources[key] = ExampleSample(name, label, pictures[low:high].tobytes(), tokens)
        return found


def _peaks(batch: PathBatch, layer: PathUnitLayer, floors: Array, aspect: float) -> Rows:
    """Where each unit fired most in each path, if that reaches the unit's floor."""
    row, unit, place, strength = layer.firing(batch.found, floors)
    strength, cell = strength.astype(np.float32, copy=False), row * layer.units + unit
    highest = np.tile(floors, len(batch))
    np.maximum.at(highest, cell, strength)
    peaks = np.flatnonzero(strength == highest[cell])
    row, place = row[peaks], place[peaks]
    placed = np.array(
        [layer.grid == (len(each),) if each else bool(layer.grid) for each in batch.samples.tokens], bool
    )
    return Rows(
        unit[peaks],
        strength[peaks],
        batch.samples.key[row],
        np.where(placed[row], place, -1),
        layer.boxes(place, aspect),
    )


def _source(batch: PathBatch, row: int) -> ExampleSample:
    path = SamplePath(batch, row)
    picture = b"" if path.thumbnail is None or not path.thumbnail.size else packed(path.thumbnail)
    return ExampleSample(
        path.id if isinstance(path.id, str | None) else int(path.id), path.label, picture, path.tokens
    )


def illustrated(batches: list[PathBatch], inputs: Iterable[Any], given: Mapping[str, Any]) -> list[PathBatch]:
    """The paths of one of a loader's batches, made fit to be examples, where the loader has ``given`` too little.

    Thumbnails come from the first image among the ``inputs``. A place within a batch is no use as an id.
    """
    pictures = None
    if given.get("thumbnails") is None:
        pictures = next((found for each in inputs if (found := pictures_of(each)) is not None), None)
    done = []
    for batch in batches:
        samples = batch.samples
        if given.get("ids") is None:
            samples = samples._replace(id=np.full(len(batch), None))
        if pictures is not None and samples.number.max(initial=0) < len(pictures):
            samples = samples._replace(thumbnail=objects([pictures[row] for row in samples.number]))
        done.append(replace(batch, samples=samples))
    return done
