"""Reading one dataset, or some rows of it, and checking what is read."""

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5o, h5s, h5t, h5z

from effpath.store import checksums, chunks
from effpath.store.damage import RefusedError, check_fits, hdf5_errors, require

_OUR_FILTERS = [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE]
_BUILT_IN_FILTERS = {*_OUR_FILTERS, h5z.FILTER_FLETCHER32}
_BEST_DEFLATE_RATIO = 1100


class Dataset:
    """A dataset of plain numbers or text whose content really is in its file."""

    def __init__(self, file: h5py.File, name: str) -> None:
        with hdf5_errors():
            found = h5o.open(file.id, name.encode())
            require(isinstance(found, h5d.DatasetID), f"{name} is no dataset")
            self._shape, self._dtype, settings = found.shape, found.dtype, found.get_create_plist()
            require(self._dtype.kind in "biufcS" and self._shape is not None, f"{name} holds no plain data")
            filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
            layout = settings.get_layout()
            if layout == h5d.VIRTUAL or settings.get_external_count() or set(filters) - _BUILT_IN_FILTERS:
                raise RefusedError(f"{name} needs another file or a plug-in, which effpath refuses")
            stored = min(found.get_storage_size(), file.id.get_filesize())
            self._chunk: tuple[int, ...] = settings.get_chunk() if layout == h5d.CHUNKED else ()
            self._nbytes = math.prod(self._shape) * self._dtype.itemsize
            declared = max(self._nbytes, math.prod(self._chunk or (0,)) - (1 << 24))
            fits = declared <= stored * (_BEST_DEFLATE_RATIO if filters else 1)
            require(fits, f"{name} declares {self._nbytes:,} bytes, and holds {stored:,}")
            self._checksums = _stored_checksums(found)
        self._found, self._name = found, name
        self._packed_column = filters == _OUR_FILTERS and len(self._shape) == 1
        self._last_chunk = -1, np.empty(0)
        self.has_checksums = bool(filters) or self._checksums is not None or not self._nbytes

    def read(self, index: Any = ()) -> np.ndarray:
        """The whole array, or a part of it: ``index`` is a row, a slice of rows, or a tuple that begins with one."""
        first, *rest = (index or (slice(None),)) if isinstance(index, tuple) else (index,)
        if not self._shape:
            require(isinstance(index, tuple) and not index, f"{self._name} has no rows")
            return self._checked(self._from_hdf5(slice(0)), 0)
        require(len(rest) < len(self._shape), f"{self._name} has too few axes")
        if not isinstance(first, slice):
            require(0 <= first < self._shape[0], f"{self._name} is too short")
            return np.asarray(self._rows(first, first + 1)[0, *rest])
        low, high, step = first.indices(self._shape[0])
        check_fits(self._nbytes * (high - low) // max(1, self._shape[0]), self._name)
        return np.ascontiguousarray(self._rows(low, max(low, high))[::step, *rest])

    def _rows(self, low: int, high: int) -> np.ndarray:
        if low == high:
            return np.empty((0, *self._shape[1:]), self._dtype)
        if self._packed_column:
            return self._from_chunks(low, high)
        if self._checksums is None:
            return self._from_hdf5(slice(low, high))
        rows = checksums.block_rows(self._shape, self._dtype)
        start = low - low % rows
        blocks = self._checked(self._from_hdf5(slice(start, high + -high % rows)), start // rows)
        return blocks if len(blocks) == high - low else blocks[low - start : high - start].copy()

    def _from_chunks(self, low: int, high: int) -> np.ndarray:
        """What HDF5 would give, but sooner. The last chunk is kept: the next read often begins in it."""
        (size,), (last_start, last_values) = self._chunk, self._last_chunk
        starts = range(low - low % size, high, size)
        if list(starts) == [last_start]:
            return last_values[low - last_start : high - last_start].copy()
        values, stored = np.empty((len(starts), size), self._dtype), []
        for start, row in zip(starts, values):
            if start == last_start:
                row[:] = last_values
                continue
            with hdf5_errors():
                skipped_filters, packed = self._found.read_direct_chunk((start,))
            if skipped_filters:
                return self._from_hdf5(slice(low, high))
            stored.append((packed, row))
        chunks.each(lambda pair: chunks.unpack(*pair), stored)
        self._last_chunk = starts[-1], values[-1].copy()
        wanted = values.reshape(-1)[low - starts[0] : high - starts[0]]
        return wanted if len(starts) > 8 else wanted.copy()  # a view keeps its whole chunks alive

    def _from_hdf5(self, rows: slice) -> np.ndarray:
        with hdf5_errors():
            if self._shape and (rows.start or rows.stop < self._shape[0]):
                return h5py.Dataset(self._found)[rows]
            self._found.read(h5s.ALL, h5s.ALL, whole := np.empty(self._shape, self._dtype))
            return whole

    def _checked(self, blocks: np.ndarray, first: int) -> np.ndarray:
        if self._checksums is not None:
            found = checksums.checksums(blocks)
            matches = np.array_equal(found, self._checksums[first : first + len(found)])
            require(matches, f"{self._name} does not match its checksum")
        return blocks


def _stored_checksums(dataset: h5d.DatasetID) -> np.ndarray | None:
    if not h5a.exists(dataset, checksums.ATTRIBUTE):
        return None
    attribute = h5a.open(dataset, checksums.ATTRIBUTE)
    require(len(shape := attribute.shape) == 1, "a list of checksums is no list")
    attribute.read(found := np.empty(shape, np.uint64), h5t.NATIVE_UINT64)
    return found
