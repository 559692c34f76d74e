"""Files of class paths: for each unit, the tallies of all classes end to end, and a table of where each lies."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

import numpy as np

from effpath.paths.batch import Origin
from effpath.paths.counts import Counts, Group, Header, checked_units
from effpath.paths.examples import Examples
from effpath.paths.layers import Layers
from effpath.paths.tally import EMPTY, LAYER_SHIFT, Tally, stored_units
from effpath.store.files import FilePath, json_array, writing
from effpath.store.reading import Reader, require
from effpath.store.writer import Writer

_CACHE_BYTES = 1 << 28
_DTYPES = {"keys": np.int64, "counts": np.int32, "totals": np.int64}


def _columns(unit: str) -> tuple[str, ...]:
    return Tally._fields if unit == "neuron" else Tally._fields[:2]


def write_counts(root: Writer, counts: Counts, extra: dict[str, Any] | None = None) -> None:
    """Write class paths into a group, holding one unit of one class at a time."""
    header = counts.header
    meta = header.layers.to_json() | {"origin": header.origin.to_json(), "units": header.units}
    meta["grouping"] = header.grouping
    meta |= {"classes": list(header.samples), "samples": list(header.samples.values())}
    root["meta"] = json_array(meta | {"seen": [header.seen[key] for key in header.samples]} | (extra or {}))
    bounds = header.layer_starts
    units = stored_units(header.units)
    offsets = {unit: np.empty((len(header.samples), len(bounds)), np.int64) for unit in units}
    with ExitStack() as stack:
        columns = {
            unit: [
                stack.enter_context(root.appending(f"units/{unit}/{c}", _DTYPES[c])) for c in _columns(unit)
            ]
            for unit in units
        }
        for row, key in enumerate(header.samples):
            for unit in units:
                tally = counts.read(key, unit)
                offsets[unit][row] = tally.keys.searchsorted(bounds) + (
                    offsets[unit][row - 1, -1] if row else 0
                )
                for append, values in zip(columns[unit], tally):
                    append(values)
    for unit in units:
        root[f"units/{unit}/offsets"] = offsets[unit]


def save_counts(counts: Counts, file: FilePath, if_exists: str, extra: dict[str, Any] | None = None) -> None:
    with writing(file, "class_paths", if_exists) as out:
        write_counts(out, counts, extra)
        if examples := counts.examples():
            for name, array in examples.to_arrays().items():
                out[f"examples/{name}"] = array


class StoredCounts(Counts):
    """Counts that are read from a file as they are needed. The layers read last stay in memory."""

    def __init__(self, reader: Reader, root: str = "") -> None:
        self._reader, self._root = reader, root
        self.meta = meta = reader.json(f"{root}/meta")
        samples, seen = (dict(zip(meta["classes"], meta[name], strict=True)) for name in ("samples", "seen"))
        require(all(0 <= count < 1 << 31 for count in samples.values()), "a class has an impossible size")
        self.header = Header(
            Layers.from_json(meta),
            Origin.from_json(meta["origin"]),
            checked_units(meta["units"]),
            samples,
            seen,
            meta.get("grouping", "like classes"),  # format version 1 does not say
        )
        self._rows = {key: row for row, key in enumerate(samples)}
        self._offsets: dict[str, np.ndarray] = {}
        self._recent: OrderedDict[tuple[Group, str, int], Tally] = OrderedDict()
        self._recent_bytes = 0

    def read(self, group: Group, unit: str) -> Tally:
        return self._layers(group, unit, 0, len(self.header.layers))

    def read_layer(self, group: Group, unit: str, layer: int) -> Tally:
        key = group, unit, layer
        if key not in self._recent:
            self._recent[key] = self._layers(group, unit, layer, layer + 1)
            self._recent_bytes += self._recent[key].nbytes
        self._recent.move_to_end(key)
        while self._recent_bytes > _CACHE_BYTES and len(self._recent) > 1:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
        return self._recent[key]

    def sizes(self, group: Group, unit: str) -> np.ndarray:
        return np.diff(self._bounds(unit)[self._rows[group]])

    def _bounds(self, unit: str) -> np.ndarray:
        if unit not in self._offsets:
            name = f"{self._root}/units/{unit}/offsets".lstrip("/")
            offsets = self._reader.array(name)
            with self._reader.checking():
                fits = (
                    offsets.shape == (len(self._rows), len(self.header.layers) + 1)
                    and offsets.dtype.kind == "i"
                )
                require(fits and (np.diff(offsets.ravel(), prepend=0) >= 0).all(), f"{name} is out of order")
            self._offsets[unit] = offsets
        return self._offsets[unit]

    def _layers(self, group: Group, unit: str, first: int, stop: int) -> Tally:
        if not self.header.samples.get(group):
            return EMPTY
        name = f"{self._root}/units/{unit}".lstrip("/")
        low, high = map(int, self._bounds(unit)[self._rows[group], [first, stop]])
        if low == high:
            return EMPTY
        columns = [
            self._reader.array(f"{name}/{c}", slice(low, high)).astype(_DTYPES[c], copy=False)
            for c in _columns(unit)
        ]
        keys = columns[0]
        with self._reader.checking():
            require(all(each.shape == (high - low,) for each in columns), f"{name} is too short")
            inside = first << LAYER_SHIFT <= keys[0] <= keys[-1] < stop << LAYER_SHIFT
            require(inside and (keys[1:] > keys[:-1]).all(), f"the keys of {name} are out of order")
        return Tally(*columns)

    def examples(self) -> Examples | None:
        reader, group = self._reader, f"{self._root}/examples"
        with reader.checking():
            return (
                Examples.from_arrays(lambda name: reader.array(f"{group}/{name}"))
                if reader.has(group)
                else None
            )

    def close(self) -> None:
        self._reader.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recent": OrderedDict(), "_recent_bytes": 0}
