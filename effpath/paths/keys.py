"""Compiled loops over units as integer keys. A list of rows is ``offsets`` and one array of keys."""

import numpy as np

from effpath.kernels.jit import Array, U, compiled
from effpath.kernels.simd import lowest_bit

Columns = tuple[Array, ...]


def ranges(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """The offsets of some rows on their own, and the positions of their elements."""
    lengths = offsets[rows + 1] - offsets[rows]
    taken = np.concatenate([[0], lengths.cumsum()])
    return taken, np.arange(taken[-1]) + np.repeat(offsets[rows] - taken[:-1], lengths)


@compiled
def paired(high: Array, low: Array, base: int) -> Array:
    """``high * base + low`` in 64 bits."""
    keys = np.empty(len(high), np.int64)
    for i in range(len(high)):
        keys[i] = np.int64(high[i]) * base + low[i]
    return keys


@compiled
def channels_of(index: Array, ports: Array) -> Array:
    """The channel of each index. Rows of ``ports`` are (size, channels, channel stride), counted in turn."""
    result = np.empty(len(index), np.int32)
    for i in range(len(index)):
        at, port, first = index[i], 0, 0
        while port < len(ports) - 1 and at >= ports[port, 0]:
            at -= ports[port, 0]
            first += ports[port, 1]
            port += 1
        channels, stride = np.uint32(ports[port, 1]), np.uint32(ports[port, 2])
        block = np.uint32(at) if stride == 1 else np.uint32(np.uint32(at) // stride)
        result[i] = first + (block if block < channels else np.uint32(block % channels))
    return result


def distinct_rows(offsets: Array, keys: Array, space: int) -> tuple[Array, Array]:
    """Each row sorted and without repeats. Keys lie below ``space``."""
    words = space // 64 + 1
    if words * (len(offsets) - 1) <= 64 * len(keys):
        return _distinct_by_bits(offsets, keys, words)
    ordered = keys.copy()
    _sort_rows(offsets, ordered, np.diff(offsets) > 1)
    ends, found, _ = _count_runs(offsets, ordered)
    return ends, found.astype(keys.dtype, copy=False)


def _sort_rows(offsets: Array, keys: Array, which: Array) -> None:
    for row in np.flatnonzero(which):
        keys[offsets[row] : offsets[row + 1]].sort()  # NumPy's vectorised sort is several times numba's speed


@compiled
def _distinct_by_bits(offsets: Array, keys: Array, words: int) -> tuple[Array, Array]:
    result, ends = np.empty(len(keys), keys.dtype), np.zeros(len(offsets), np.int64)
    bits = np.zeros(words, np.int64)
    used = 0
    for row in range(len(offsets) - 1):
        for j in range(offsets[row], offsets[row + 1]):
            bits[U(keys[U(j)] >> 6)] |= 1 << (keys[U(j)] & 63)
        for w in range(words):
            word = bits[U(w)]
            if word:
                bits[U(w)] = 0
                while word:
                    result[U(used)] = w * 64 + lowest_bit(word)
                    word &= word - 1
                    used += 1
        ends[row + 1] = used
    return ends, result[:used]


def count_by_group(
    offsets: Array, keys: Array, group: Array, groups: int, space: int
) -> tuple[Array, Array, Array]:
    """For each group of rows, a row of its distinct keys, and in how many rows each occurs."""
    if groups * space <= 8 * len(keys):
        return _count_densely(offsets, keys, group, groups, space)
    starts, gathered = _gather_groups(
        offsets, keys, group, np.empty(len(keys), np.int32 if space < 1 << 31 else np.int64), groups
    )
    _sort_rows(starts, gathered, np.bincount(group, minlength=groups) > 1)
    return _count_runs(starts, gathered)


@compiled
def _count_densely(
    offsets: Array, keys: Array, group: Array, groups: int, space: int
) -> tuple[Array, Array, Array]:
    table = np.zeros((groups, space), np.int32)
    for row in range(len(group)):
        mine = table[group[row]]
        for j in range(offsets[row], offsets[row + 1]):
            mine[U(keys[U(j)])] += 1
    room = min(len(keys), table.size) + 1
    starts, found, counts = np.zeros(groups + 1, np.int64), np.empty(room, np.int64), np.empty(room, np.int32)
    used = 0
    for g in range(groups):
        for key in range(space):
            found[U(used)], counts[U(used)] = key, table[U(g), U(key)]
            used += table[U(g), U(key)] > 0
        starts[g + 1] = used
    return starts, found[:used], counts[:used]


@compiled
def _gather_groups(
    offsets: Array, keys: Array, group: Array, gathered: Array, groups: int
) -> tuple[Array, Array]:
    starts = np.zeros(groups + 1, np.int64)
    for row in range(len(group)):
        starts[group[row] + 1] += offsets[row + 1] - offsets[row]
    ends = np.zeros(groups, np.int64)
    for g in range(groups):
        ends[g] = starts[g]
        starts[g + 1] += starts[g]
    for row in range(len(group)):
        at = ends[group[row]] - offsets[row]
        for j in range(offsets[row], offsets[row + 1]):
            gathered[U(at + j)] = keys[U(j)]
        ends[group[row]] = at + offsets[row + 1]
    return starts, gathered


@compiled
def _count_runs(offsets: Array, keys: Array) -> tuple[Array, Array, Array]:
    starts, found, counts = (
        np.zeros_like(offsets),
        np.empty(len(keys), np.int64),
        np.empty(len(keys), np.int32),
    )
    last = -1
    for g in range(len(offsets) - 1):
        previous, run = -1, 0
        for j in range(offsets[g], offsets[g + 1]):
            key = int(keys[U(j)])
            new = int(key != previous)
            last += new
            run = run * (1 - new) + 1
            found[U(last)], counts[U(last)], previous = key, run, key
        starts[g + 1] = last + 1
    return starts, found[: last + 1], counts[: last + 1]


@compiled
def scatter_rows(offsets: Array, values: Array, add: int, starts: Array, out: Array) -> None:
    """Copy each row, plus ``add``, to its own start in ``out``."""
    for row in range(len(offsets) - 1):
        at = starts[row] - offsets[row]
        for j in range(offsets[row], offsets[row + 1]):
            out[U(at + j)] = values[U(j)] + add


@compiled
def totals_by_group(
    offsets: Array,
    keys: Array,
    amounts: Array,
    group: Array,
    rows: Array,
    starts: Array,
    found: Array,
    space: int,
) -> Array:
    """For each key that ``count_by_group`` found, the sum of its ``amounts``. ``rows`` is in order of group."""
    totals, place = np.zeros(len(found), np.int64), np.empty(space, np.int32)
    current = -1
    for row in rows:
        if group[row] != current:
            current = group[row]
            for i in range(starts[current], starts[current + 1]):
                place[U(found[i])] = i
        for j in range(offsets[row], offsets[row + 1]):
            totals[U(place[U(keys[U(j)])])] += amounts[U(j)]
    return totals


def merge(first: Columns, second: Columns) -> Columns:
    """The union of two lists of rising keys, their counts and their totals, which may be empty. Both add."""
    merged = tuple(np.empty(len(a) + len(b), a.dtype) for a, b in zip(first, second))
    used = _merge(*first, *second, *merged)
    for column in merged:  # a slice would keep the unused end alive
        column.resize(min(used, len(column)), refcheck=False)
    return merged


@compiled
def _merge(
    a: Array,
    a_counts: Array,
    a_totals: Array,
    b: Array,
    b_counts: Array,
    b_totals: Array,
    keys: Array,
    counts: Array,
    totals: Array,
) -> int:
    i = j = used = 0
    while i < len(a) and j < len(b):
        gap = a[U(i)] - b[U(j)]
        left, right = gap - 1 >> 63, ~gap >> 63  # all ones where that side is taken: no branch to mispredict
        keys[U(used)] = b[U(j)] + (gap & left)
        counts[U(used)] = (a_counts[U(i)] & left) + (b_counts[U(j)] & right)
        if len(totals):
            totals[U(used)] = (a_totals[U(i)] & left) + (b_totals[U(j)] & right)
        i -= left
        j -= right
        used += 1
    if j < len(b):
        a, a_counts, a_totals, i = b, b_counts, b_totals, j
    for k in range(i, len(a)):
        keys[U(used)], counts[U(used)] = a[U(k)], a_counts[U(k)]
        if len(totals):
            totals[U(used)] = a_totals[U(k)]
        used += 1
    return used


@compiled
def look_up(
    offsets: Array, keys: Array, rows: Array, known: Array, counts: Array, prefix: int, out: Array
) -> None:
    """For the keys of some rows, write to ``out`` their ``counts`` in ``known``, less ``prefix``, or 0."""
    wanted = 0
    for row in rows:
        wanted += offsets[row + 1] - offsets[row]
    span = known[-1] - prefix + 1 if len(known) else 0
    if span <= 8 * wanted:  # few enough possible keys for a table of them all
        table = np.zeros(span + 1, counts.dtype)
        for i in range(len(known)):
            table[U(known[i] - prefix)] = counts[i]
        for row in rows:
            for j in range(offsets[row], offsets[row + 1]):
                out[U(j)] = table[U(min(np.int64(keys[U(j)]), span))]
        return
    shift = 0  # a table of where each range of keys begins makes most searches one or two steps
    while span >> shift > (2 * len(known) if 16 * wanted > len(known) else 0):
        shift += 1
    first = np.zeros((span >> shift) + 2, np.int64)
    if span >> shift:
        for key in known:
            first[U((key - prefix >> shift) + 1)] += 1
        for i in range(1, len(first)):
            first[U(i)] += first[U(i - 1)]
    else:
        first[1] = len(known)
    for row in rows:
        for j in range(offsets[row], offsets[row + 1]):
            key = np.int64(keys[U(j)])
            out[U(j)] = 0
            if key < span:
                low = first[U(key >> shift)]
                size = first[U((key >> shift) + 1)] - low
                while size > 1:
                    half = size >> 1
                    low += half * (known[U(low + half)] <= key + prefix)
                    size -= half
                out[U(j)] = counts[U(low)] * (known[U(low)] == key + prefix)


@compiled
def row_means(offsets: Array, counts: Array, own: Array, logs: Array) -> tuple[Array, Array]:
    """For each row, with ``own`` taken off its counts: the share above 0, and the mean of ``logs[count]``."""
    shares, means = np.full(len(own), np.nan), np.full(len(own), np.nan)
    for row in range(len(own)):
        present, total = 0, 0.0
        for j in range(offsets[row], offsets[row + 1]):
            count = min(max(counts[U(j)] - own[row], 0), len(logs) - 1)
            present += count > 0
            total += logs[U(count)]
        size = offsets[row + 1] - offsets[row]
        if size:
            shares[row], means[row] = present / size, total / size
    return shares, means
