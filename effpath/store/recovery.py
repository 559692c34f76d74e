"""Saving the finished batches of an interrupted recording, from its journal and the raw bytes of its file."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from effpath.core.errors import FileFormatError
from effpath.store import chunks
from effpath.store.checksums import checksums
from effpath.store.damage import DamageError, check_fits, require
from effpath.store.files import FilePath, writing
from effpath.store.reading import interrupted
from effpath.store.writer import Writer

DATA, JOURNAL = "data.h5", "journal.jsonl"
_NO_BATCH = -1
Place = dict[str, Any]
"""Where a dataset's bytes lie. All names of one dataset share one object."""


def rebuild(file: FilePath, out: FilePath | None, if_exists: str) -> Path:
    """Write the finished batches of the latest interrupted recording to ``file``, or to ``out``."""
    folder = _latest_folder(Path(file).resolve())
    destination = Path(out) if out is not None else folder.with_name(folder.name.rsplit(".", 2)[0])
    saved, stored_as = 0, dict[int, str]()
    with writing(destination, "recording", if_exists) as new, (folder / DATA).open("rb") as old:
        try:
            for number, places in _finished_batches(folder):
                _copy(old, new, places, stored_as)
                saved = number + 1
        except DamageError as error:  # a power cut can leave the journal ahead of the data
            if not saved:
                raise FileFormatError(f"{folder} is damaged: {error}.") from error
            warnings.warn(f"{folder} is damaged after its first {saved} batches: {error}.", stacklevel=3)
        if not saved:
            raise FileFormatError(f"{folder} holds no finished batch.")
    return destination


def _latest_folder(path: Path) -> Path:
    found = [path] if path.suffix == ".partial" else interrupted(path)
    usable = [each for each in found if (each / DATA).exists() and (each / JOURNAL).exists()]
    if not usable:
        raise FileNotFoundError(f"There is no interrupted recording {path.name}.*.partial in {path.parent}.")
    return max(usable, key=lambda each: (each / JOURNAL).stat().st_mtime_ns)


def _entries(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / JOURNAL).open("rb") as journal:
        for line in journal:
            if not line.endswith(b"\n"):  # the crash cut it short
                return
            if not line.startswith(b"{"):  # the lines of format version 1 have no checksum
                checksum, _, line = line[:-1].partition(b" ")
                require(checksum == xxhash.xxh3_64_hexdigest(line).encode(), "its journal fails a checksum")
            try:
                entry = json.loads(line)
            except ValueError as error:
                raise DamageError("a line of its journal is not JSON") from error
            require(entry.keys() == {"group", "data", "links"}, "a line of its journal lacks a field")
            yield entry


def _batch_of(name: str) -> int:
    return int(name.split("/")[1]) if name.startswith("batches/") else _NO_BATCH


def _finished_batches(folder: Path) -> Iterator[tuple[int, dict[str, Place]]]:
    """Each batch's datasets as they last were, after those outside any batch. Raises where the journal is damaged."""
    batches: dict[int, dict[str, Place]] = defaultdict(dict)
    damage = None
    try:
        for entry in _entries(folder):
            places = batches[_batch_of(group := entry["group"])]
            places |= {f"{group}/{name}": place for name, place in entry["data"].items()}
            for name, target in entry["links"].items():
                require(target in batches[_batch_of(target)], f"its journal lacks {target}")
                places[f"{group}/{name}"] = batches[_batch_of(target)][target]
    except DamageError as error:
        damage = error
    last = max(batches, default=_NO_BATCH)
    if last > 0 and _sections(batches[last]) < _sections(batches[last - 1]):
        del batches[last]  # its gradients, paths or labels were still to come
    yield from sorted(batches.items())
    if damage:
        raise damage


def _sections(places: dict[str, Place]) -> set[str]:
    """A batch's groups, without those such as ``paths:2:0``, whose number varies."""
    return {section for name in places if ":" not in (section := name.split("/")[2])}


def _copy(old: BinaryIO, new: Writer, places: dict[str, Place], stored_as: dict[int, str]) -> None:
    """Copy a whole batch, or raise before any of it is written."""
    distinct = {id(place): place for place in places.values() if id(place) not in stored_as}
    arrays = {key: _read(old, place) for key, place in distinct.items()}
    for name, place in places.items():
        if stored_as.setdefault(id(place), name) == name:
            new.put(name, arrays.pop(id(place)), compress="chunks" in place)
        else:
            new.link(name, stored_as[id(place)])


def _read(old: BinaryIO, place: Place) -> np.ndarray:
    def content(offset: int, size: int) -> bytes:
        require(
            offset + size <= os.fstat(old.fileno()).st_size, "its journal names bytes that its data lacks"
        )
        old.seek(offset)
        return old.read(size)

    dtype, shape = np.dtype(place["dtype"]), tuple(place["shape"])
    check_fits(nbytes := math.prod(shape) * dtype.itemsize, "A dataset")
    if "chunks" not in place:
        array = np.frombuffer(content(place["offset"] or 0, nbytes), dtype).reshape(shape)
        sound = "checksums" not in place or place["checksums"] == checksums(array).tolist()
        require(sound, "its data fails a checksum")
        return array
    array, chunk = np.empty(shape, dtype), place["chunks"]
    for corner, _, offset, size in place["pieces"]:
        values = chunks.unpack(content(offset, size), np.empty(chunk, dtype))
        part = array[chunks.region(corner, chunk)]
        part[...] = values[tuple(map(slice, part.shape))]
    return array
