"""Compressed chunks, in the form that HDF5's own shuffle and gzip filters read.

ISA-L makes and reads the same streams as HDF5's zlib, several times faster. Each stream ends in a checksum of its
content, which every reader verifies.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib

from effpath.core.threads import in_threads
from effpath.store.damage import DamageError, require

ELEMENTS = 1 << 16
"""The most that a chunk holds. Larger chunks compress no better, and make reading a small part slower."""


def pack(values: np.ndarray) -> bytes:
    """All the values' first bytes, then their second bytes and so on, deflated."""
    planes = np.ascontiguousarray(values).reshape(-1, 1).view(np.uint8).T
    stream = isal_zlib.compressobj(2)
    # High bytes repeat and low bytes are noise, so each plane gets a Huffman code of its own.
    pieces = [stream.compress(plane.copy().data) + stream.flush(isal_zlib.Z_SYNC_FLUSH) for plane in planes]
    return b"".join([*pieces, stream.flush()])


def unpack(stored: bytes, values: np.ndarray) -> np.ndarray:
    """Fill an array of one chunk's size with that chunk's values."""
    stream = isal_zlib.decompressobj()
    try:
        content = stream.decompress(stored, values.nbytes + 1)
    except igzip_lib.IsalError as error:  # type: ignore[misc]  # its stub is no exception
        raise DamageError(f"a chunk cannot be decompressed ({error})") from error
    require(len(content) == values.nbytes and stream.eof, "a chunk has the wrong length")
    planes = values.reshape(-1, 1).view(np.uint8).T
    for plane, found in zip(planes, np.frombuffer(content, np.uint8).reshape(planes.shape)):
        plane[:] = found
    return values


def each(function: Callable[[Any], Any], chunks: Sequence[Any]) -> list[Any]:
    """Pack or unpack several chunks, in threads if there are enough."""
    return in_threads(function, chunks, worthwhile=len(chunks) >= 4)


def shape_for(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A chunk's shape: whole rows where they fit, so that a sample can be read alone, and evenly divided."""
    chunk = list(shape)
    for axis, size in enumerate(shape):
        most = max(1, ELEMENTS // math.prod(shape[axis + 1 :]))
        chunk[axis] = math.ceil(size / math.ceil(size / most))
    return tuple(chunk)


def cut(array: np.ndarray, chunk: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each chunk's corner and values. Those at the edge are filled up with zeros."""
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(array.shape, chunk))):
        values = array[region(corner, chunk)]
        if values.shape != chunk:
            values = np.pad(values, [(0, full - size) for full, size in zip(chunk, values.shape)])
        yield corner, values


def region(corner: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(low, low + size) for low, size in zip(corner, shape))
