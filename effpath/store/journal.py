"""Writing a recording so that a kill or a full disk costs only the batch in hand.

No HDF5 file is safe against a kill, since its index is rewritten in place. Its raw data is only ever appended,
though. So the file grows inside a folder ``NAME.*.partial``, beside a journal that says where the bytes of each
finished dataset lie. A clean end moves the file into place. After a crash, ``rebuild`` copies those bytes into a
new file without opening the old one as HDF5.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from effpath.core.errors import FileFormatError
from effpath.store.files import FilePath, checked_destination, create, interrupted, publish, sync, writing
from effpath.store.reading import Reader

_GZIP = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
_CHUNK_BYTES = 1 << 20


class Journalled:
    """A recording's file while it is written."""

    def __init__(self, file: FilePath, if_exists: str, compression: str | None) -> None:
        if compression not in (None, "gzip"):
            raise ValueError(
                f'compression must be None or "gzip", which every HDF5 reads, not {compression!r}.'
            )
        self.path, self._if_exists, self._compress = (
            checked_destination(file, if_exists),
            if_exists,
            compression,
        )
        self.folder = self.path.with_name(f"{self.path.name}.{secrets.token_hex(4)}.partial")
        self.folder.mkdir()
        self._file = _prepared(create(self.folder / "data.h5", "recording"))
        self._journal = (self.folder / "journal.jsonl").open("wb", buffering=0)
        self.reader = Reader(self.folder / "data.h5", self._file)

    def put(self, group: str, arrays: Mapping[str, np.ndarray], links: Mapping[str, str]) -> None:
        """Add datasets, and further names for datasets. Either all of them survive a crash, or none."""
        made = {name: self._dataset(array) for name, array in arrays.items()}
        entry = {"group": group, "data": {name: _locate(each) for name, each in made.items()}, "links": links}
        replaced = _link(self._file, group, made, links)
        del made  # closing a dataset hands its last buffered bytes to the operating system
        line = json.dumps(entry).encode() + b"\n"
        if self._journal.write(line) != len(line):
            raise OSError(f"The disk that holds {self.path} is full.")
        replaced.clear()  # only now may their space be used again

    def _dataset(self, array: np.ndarray) -> h5py.Dataset:
        if not self._compress or not array.ndim or array.nbytes < 1024:
            return self._file.create_dataset(None, data=array)
        chunks = list(array.shape)
        for axis in range(array.ndim):  # whole samples where they fit, so that one can be read alone
            rest = math.prod(chunks[axis + 1 :]) * array.itemsize
            chunks[axis] = min(chunks[axis], max(1, _CHUNK_BYTES // rest))
        return self._file.create_dataset(None, data=array, chunks=tuple(chunks), **_GZIP)

    def finish(self) -> None:
        self._journal.close()
        self._file.close()
        if self.path.exists():  # the older file must not give way to one that a power cut could still empty
            sync(self.folder / "data.h5")
        publish(self.folder / "data.h5", self.path, self._if_exists)
        shutil.rmtree(self.folder)
        self.reader = Reader(self.path)
        self.reader.close()

    def abandon(self, keep: bool) -> None:
        self._journal.close()
        with suppress(Exception):  # on a full disk, closing fails too
            self._file.close()
        if not keep:
            shutil.rmtree(self.folder)


def _prepared(file: h5py.File) -> h5py.File:
    file.create_group("batches", track_order=True)  # this kind of group takes a new member in constant time
    return file


def _locate(dataset: h5py.Dataset) -> dict[str, Any]:
    entry = {"dtype": dataset.dtype.str, "shape": dataset.shape}
    if not dataset.chunks:
        return entry | {"offset": dataset.id.get_offset()}
    dataset.flush()
    pieces: list[Any] = []
    dataset.id.chunk_iter(lambda c: pieces.append((c.chunk_offset, c.filter_mask, c.byte_offset, c.size)))
    return entry | {"chunks": dataset.chunks, "pieces": pieces}


def _link(
    file: h5py.File, name: str, made: Mapping[str, h5py.Dataset], links: Mapping[str, str]
) -> list[h5py.Dataset]:
    """Name datasets in a group, and give those that had the names before."""
    fresh, replaced = name not in file, []
    group = file.require_group(name)
    for key in () if fresh else (*made, *links):
        if key in group:
            replaced.append(group[key])
            del group[key]
    for key, dataset in made.items():
        h5py.h5o.link(dataset.id, group.id, key.encode())
    for key, target in links.items():
        group.id.links.create_hard(key.encode(), file.id, target.encode())
    return replaced


def rebuild(file: FilePath, out: FilePath | None, if_exists: str) -> Path:
    """Write the finished batches of the latest interrupted recording to ``file``, or to ``out``."""
    path = Path(file).resolve()
    found = [path] if path.suffix == ".partial" else interrupted(path)
    journals = [
        each / "journal.jsonl"
        for each in found
        if (each / "data.h5").exists() and (each / "journal.jsonl").exists()
    ]
    if not journals:
        raise FileNotFoundError(f"There is no interrupted recording {path.name}.*.partial in {path.parent}.")
    folder = max(journals, key=lambda each: each.stat().st_mtime_ns).parent
    destination = Path(out) if out is not None else folder.with_name(folder.name.rsplit(".", 2)[0])
    try:
        unfinished = _unfinished_batch(folder)
        with writing(destination, "recording", if_exists) as out, (folder / "data.h5").open("rb") as old:
            new = _prepared(out._file.handle)
            for entry in _entries(folder):
                if not entry["group"].startswith(unfinished):
                    made = {name: _copy(old, new, each) for name, each in entry["data"].items()}
                    _link(new, entry["group"], made, entry["links"])
    except (LookupError, ValueError, TypeError) as error:
        raise FileFormatError(f"{folder} is damaged: {error}") from error
    return destination


def _entries(folder: Path) -> Any:
    with (folder / "journal.jsonl").open("rb") as journal:
        yield from (json.loads(line) for line in journal if line.endswith(b"\n"))


def _unfinished_batch(folder: Path) -> tuple[str, ...]:
    """The last batch, if it lacks the gradients, paths or labels that the one before it has."""
    sections: dict[int, set[str]] = {}
    for entry in _entries(folder):
        if entry["group"].startswith("batches/"):
            _, batch, section = entry["group"].split("/")
            sections.setdefault(int(batch), set()).add(section)
    if not sections:
        raise FileFormatError(f"{folder} holds no finished batch.")
    last = max(sections)
    return (f"batches/{last}/",) if sections[last] < sections.get(last - 1, set()) else ()


def _copy(old: BinaryIO, new: h5py.File, entry: dict[str, Any]) -> h5py.Dataset:
    def read(offset: int, size: int) -> bytes:
        if offset + size > os.fstat(old.fileno()).st_size:
            raise ValueError("its journal names bytes that its data lacks")
        old.seek(offset)
        return old.read(size)

    dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
    if "chunks" not in entry:
        content = read(entry["offset"] or 0, math.prod(shape) * dtype.itemsize)
        return new.create_dataset(None, data=np.frombuffer(content, dtype).reshape(shape))
    dataset = new.create_dataset(None, shape, dtype, chunks=tuple(entry["chunks"]), **_GZIP)
    for position, skipped, offset, size in entry["pieces"]:
        dataset.id.write_direct_chunk(tuple(position), read(offset, size), skipped)
    return dataset
