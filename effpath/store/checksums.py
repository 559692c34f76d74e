"""Checksums of the datasets that are not compressed: one for each block of rows, so that a part can be checked."""

import math

import numpy as np
import xxhash

ATTRIBUTE = b"xxh3"
_BLOCK_BYTES = 1 << 18


def block_rows(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, _BLOCK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def checksums(array: np.ndarray) -> np.ndarray:
    """The XXH3 hash of each block of an array's rows. A scalar is one block."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    step = block_rows(array.shape, array.dtype) * max(1, math.prod(array.shape[1:]) * array.itemsize)
    hashes = [xxhash.xxh3_64_intdigest(content[low : low + step]) for low in range(0, len(content), step)]
    return np.array(hashes, np.uint64)
