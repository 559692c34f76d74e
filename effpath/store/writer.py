"""Putting arrays into a new HDF5 file, each either compressed or with checksums."""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
import xxhash
from h5py import h5a, h5d, h5g, h5o, h5p, h5s, h5t

from effpath import __version__
from effpath.core.interrupts import uninterrupted
from effpath.store import checksums, chunks
from effpath.store.disk import NewFile
from effpath.store.shielded_file import ShieldedFile

FORMAT_VERSION = 3
_LAYOUT = ("v110", "v110")  # the oldest in which all of HDF5's own records carry checksums
_WORTH_COMPRESSING = 1024
_CHUNKS_AT_ONCE = 64


def json_array(content: Any) -> np.ndarray:
    """JSON as a scalar string, which ``json.loads(dataset[()])`` reads."""
    return np.array(json.dumps(content, separators=(",", ":")).encode())


def _settings(kind: Any) -> Any:
    settings = h5p.create(kind)
    settings.set_obj_track_times(False)  # the same content gives the same bytes
    return settings


class NewHDF5:
    """An HDF5 file with effpath's marks, while it is written. Change it only inside ``changing``.

    It uses h5py's low-level calls, which are quicker for the many small datasets of a recording.
    """

    def __init__(self, file: NewFile, kind: str) -> None:
        self.shield, self._digest = ShieldedFile(file), xxhash.xxh3_128()
        self._plain_settings = _settings(h5p.DATASET_CREATE)
        with uninterrupted():
            self.handle = h5py.File(self.shield, "w", libver=_LAYOUT)
            self._let_go = weakref.finalize(self, _abandon, self.shield, self.handle)  # before Python ends
            self.handle.attrs.update(
                format=np.bytes_("effpath"),
                format_version=FORMAT_VERSION,
                kind=np.bytes_(kind),
                written_by=np.bytes_(__version__),
            )

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Raises if a write has failed, in this block or before it."""
        self.shield.check()
        with uninterrupted():
            yield
        self.shield.check()

    def dataset(self, array: np.ndarray, compress: bool) -> tuple[h5d.DatasetID, np.ndarray | None]:
        """Store an array, as yet without a name. Gives the dataset and, unless it is compressed, its checksums."""
        self._digest.update(f"{array.dtype.str}{array.shape}".encode())
        if compress and array.ndim and array.nbytes >= _WORTH_COMPRESSING:
            chunk = chunks.shape_for(array.shape)
            dataset = self.chunked(array.dtype, h5s.create_simple(array.shape), chunk)
            self.write_chunks(dataset, chunks.cut(array, chunk))
            return dataset, None
        array = np.asarray(array, order="C")
        kind, space = h5t.py_create(array.dtype, logical=True), h5s.create_simple(array.shape)
        dataset = h5d.create(self.handle.id, None, kind, space, self._plain_settings)
        dataset.write(h5s.ALL, h5s.ALL, array, kind)
        if len(sums := checksums.checksums(array)):
            attribute = h5a.create(dataset, checksums.ATTRIBUTE, h5t.STD_U64LE, h5s.create_simple(sums.shape))
            attribute.write(sums, h5t.NATIVE_UINT64)
            self._digest.update(sums.data)
        return dataset, sums

    def chunked(self, dtype: np.dtype, space: h5s.SpaceID, chunk: tuple[int, ...]) -> h5d.DatasetID:
        settings = _settings(h5p.DATASET_CREATE)
        settings.set_chunk(chunk)
        settings.set_shuffle()
        settings.set_deflate(1)
        return h5d.create(self.handle.id, None, h5t.py_create(dtype, logical=True), space, settings)

    def write_chunks(
        self, dataset: h5d.DatasetID, pieces: Iterator[tuple[tuple[int, ...], np.ndarray]]
    ) -> None:
        while some := list(itertools.islice(pieces, _CHUNKS_AT_ONCE)):
            corners, values = zip(*some)
            for corner, packed in zip(corners, chunks.each(chunks.pack, values)):
                dataset.write_direct_chunk(corner, packed)
                self._digest.update(packed)
                self.shield.check()

    def group(self, name: str) -> h5g.GroupID:
        """A group, which is made if it is not there."""
        group = self.handle.id
        for part in filter(None, name.encode().split(b"/")):
            if group.links.exists(part):
                group = h5g.open(group, part)
            else:
                settings = _settings(h5p.GROUP_CREATE)
                if part == b"batches":  # h5py then lists batch 10 after batch 9
                    settings.set_link_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
                group = h5g.create(group, part, gcpl=settings)
        self._digest.update(name.encode())
        return group

    def name(self, group: h5g.GroupID, name: str, dataset: h5d.DatasetID | str) -> None:
        """Give a name to a dataset, or to the one that has a given full name. It replaces any of that name."""
        if isinstance(dataset, str):
            self._digest.update(dataset.encode())
            dataset = h5d.open(self.handle.id, dataset.encode())
        if group.links.exists(key := name.encode()):
            group.unlink(key)
        h5o.link(dataset, group, key)
        self._digest.update(key)

    def close(self) -> None:
        with self.changing():
            self.handle.attrs["digest"] = np.bytes_(self._digest.hexdigest())
            self.handle.close()

    def abandon(self) -> None:
        """Let go of the file, and write nothing more to it."""
        with uninterrupted():
            self._let_go()


def _abandon(shield: ShieldedFile, handle: h5py.File) -> None:
    shield.freeze()
    handle.close()


class Writer:
    """A group of a new file. ``out["a/b"] = array`` stores an array, and makes the groups on its way."""

    def __init__(self, file: NewHDF5, prefix: str = "") -> None:
        self._file, self._prefix = file, prefix

    def __setitem__(self, name: str, array: Any) -> None:
        self.put(name, np.asarray(array), compress=True)

    def put(self, name: str, array: np.ndarray, compress: bool) -> None:
        with self._file.changing():
            self._name(name, self._file.dataset(array, compress)[0])

    def create_group(self, name: str) -> Writer:
        """A writer whose names lie under ``name``."""
        return Writer(self._file, f"{self._prefix}{name}/")

    def link(self, name: str, target: str) -> None:
        """Give a second name to the array that this writer stored as ``target``."""
        with self._file.changing():
            self._name(name, self._prefix + target)

    def _name(self, name: str, dataset: h5d.DatasetID | str) -> None:
        group, _, last = (self._prefix + name).rpartition("/")
        self._file.name(self._file.group(group), last, dataset)

    @contextmanager
    def appending(self, name: str, dtype: Any) -> Iterator[Callable[[np.ndarray], None]]:
        """Yield a function that adds to a one-dimensional array, which need not fit in memory."""
        column = _Column(self._file, np.dtype(dtype))
        yield column.append
        with self._file.changing():
            self._name(name, column.finish())


class _Column:
    """A one-dimensional dataset that grows by whole chunks. What does not fill one waits in memory."""

    def __init__(self, file: NewHDF5, dtype: np.dtype) -> None:
        self._file = file
        self._dataset: h5d.DatasetID | None = None
        self._waiting, self._filled, self._written = np.empty(chunks.ELEMENTS, dtype), 0, 0

    def append(self, values: np.ndarray) -> None:
        size = len(self._waiting)
        head, values = values[: size - self._filled], values[size - self._filled :]
        self._waiting[self._filled : self._filled + len(head)] = head
        self._filled += len(head)
        if self._filled == size:
            self._filled = len(values) % size
            whole = values[: len(values) - self._filled].astype(self._waiting.dtype, copy=False)
            self._write([self._waiting, *whole.reshape(-1, size)], size + len(whole))
            self._waiting[: self._filled] = values[len(whole) :]

    def _write(self, pieces: list[np.ndarray], length: int) -> h5d.DatasetID:
        corners = ((start,) for start in itertools.count(self._written, len(self._waiting)))
        self._written += length
        with self._file.changing():
            if self._dataset is None:
                space = h5s.create_simple((0,), (h5s.UNLIMITED,))
                self._dataset = self._file.chunked(self._waiting.dtype, space, self._waiting.shape)
            self._dataset.set_extent((self._written,))
            self._file.write_chunks(self._dataset, zip(corners, pieces))
        return self._dataset

    def finish(self) -> h5d.DatasetID:
        if self._dataset is None:
            return self._file.dataset(self._waiting[: self._filled], compress=True)[0]
        self._waiting[self._filled :] = 0
        return self._write([self._waiting] * bool(self._filled), self._filled)
