"""The compiled selection kernel. It visits critical neurons only, and never sorts.

A neuron's terms are multiplied in blocks of 32, and each block's maximum is kept. A pick then costs one look
at the maxima and one at a block. Neurons that read the same inputs are visited together, so a convolution's
patch is gathered once however many of its channels are critical.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import prange
from numba.typed import List

from effpath.kernels.jit import Array, U, compiled, hot_loop, inlined, part_of_kernel
from effpath.kernels.simd import (
    BLOCK,
    RUN,
    block_above,
    block_equal,
    block_max,
    block_set,
    copy_run,
    lowest_bit,
    multiply_row,
)


@part_of_kernel
def _locate(neurons: Array, axes: Array) -> Array:
    """Each neuron's start, window, weight row and patch number."""
    places = np.empty((len(neurons), 4), np.int64)
    for i in range(len(neurons)):
        rest = U(neurons[i])
        start = window = row = patch = 0
        for a in range(len(axes) - 1, -1, -1):
            coordinate = np.int64(rest)
            if a:
                coordinate = np.int64(rest % U(axes[a, 0]))
                rest //= U(axes[a, 0])
            start += coordinate * axes[a, 1]
            window += coordinate * axes[a, 2]
            row += coordinate * axes[a, 3]
            patch += coordinate * axes[a, 4]
        places[i, 0], places[i, 1], places[i, 2], places[i, 3] = start, window, row, patch
    return places


@part_of_kernel
def _by_patch(patch: Array) -> Array:
    """The order that brings neurons of one patch together: a counting sort."""
    low = high = patch[0]
    for p in patch:
        low, high = min(low, p), max(high, p)
    order, first = np.empty(len(patch), np.int64), np.zeros(high - low + 2, np.int64)
    for p in patch:
        first[p - low + 1] += 1
    for p in range(1, len(first)):
        first[p] += first[p - 1]
    for i, p in enumerate(patch):
        order[first[p - low]] = i
        first[p - low] += 1
    return order


@inlined
def _split_into_runs(runs: Array, windows: Array, window: int) -> int:
    """Cut a window into runs of neighbouring inputs, as rows of (first tap, its offset, a bit for each real tap)."""
    count = first = origin = bits = 0
    for t in range(windows.shape[1]):
        offset = windows[U(window), U(t)]
        if t - first == RUN or (bits and offset >= 0 and offset != origin + t - first):
            count, first, bits = count + 1, t, 0
        if offset >= 0:
            origin, bits = offset - (t - first), bits | 1 << (t - first)
        runs[U(count), 0], runs[U(count), 1], runs[U(count), 2] = first, origin, bits
    return count + 1


@inlined
def _gather(
    patch: Array, runs: Array, values: Array, start: int, windows: Array, window: int, reach: Array
) -> None:
    taps = windows.shape[1]
    if taps == 1 and windows[window, 0] >= 0:
        start += windows[window, 0]
        for c in range(len(reach)):
            patch[U(c)] = values[U(start + reach[U(c)])]
        return
    count = _split_into_runs(runs, windows, window)
    for c in range(len(reach)):  # each run overwrites the zeros that the one before left past its end
        to, at = c * taps, start + reach[U(c)]
        for r in range(count):
            copy_run(patch, to + runs[U(r), 0], values, at + runs[U(r), 1], runs[U(r), 2])


@inlined
def _lowest_source(u: Array, k: int, windows: Array, window: int) -> int:
    """Among the terms of one channel that tie with term ``k``, the one whose source comes first."""
    taps = windows.shape[1]
    origin = k - k % taps
    for t in range(taps):
        if u[origin + t] == u[k] and windows[window, t] < windows[window, k - origin]:
            k = origin + t
    return k


@inlined
def _highest(peaks: Array) -> tuple[float, int]:
    """The largest element, and the first place that holds it."""
    best, place = peaks[0], 0
    for i in range(1, len(peaks)):
        if peaks[U(i)] > best:
            best, place = peaks[U(i)], i
    return best, place


@hot_loop
def _choose_while_there_is_room(
    job: Any, work: Any, scratch: Any, picks: Any, done: int, used: int
) -> tuple[int, int]:
    """Go on from neuron number ``done`` of the order, with ``used`` picks so far. Give both numbers as they end."""
    values, weights, windows, _, reach, ordered, theta, floor = job
    places, order, direction = work
    patch, u, tops, peaks, taken, marked, runs = scratch
    spans, taps, terms = picks
    width, blocks, groups = len(u), len(taken), len(peaks)
    start = window = -1
    while done < len(order) and used + width <= len(taps):
        i = U(order[U(done)])
        done += 1
        if places[i, 0] != start or places[i, 1] != window:
            start, window = places[i, 0], places[i, 1]
            _gather(patch, runs, values, start, windows, window, reach)
        row, following = places[i, 2], places[U(order[U(min(done, len(order) - 1))]), 2]
        total = multiply_row(patch, weights, row * width, following * width, direction[i], u, tops)
        if theta >= 1:
            for b in range(blocks):
                taken[U(b)] = bits = block_above(u, b * BLOCK, floor)
                marked[U(b // BLOCK)] |= np.int64(bits != 0) << b % BLOCK
        else:
            goal, reached = theta * total, 0.0
            for group in range(groups):
                peaks[U(group)] = block_max(tops, group * BLOCK)
            best, group = _highest(peaks)
            while best > 0:
                b = group * BLOCK + lowest_bit(block_equal(tops, group * BLOCK, best))
                k = b * BLOCK + lowest_bit(block_equal(u, b * BLOCK, best))
                if not ordered:
                    k = _lowest_source(u, k, windows, window)
                    b, group = k // BLOCK, k // BLOCK**2
                taken[U(b)] |= 1 << (k - b * BLOCK)
                marked[U(group)] |= 1 << (b - group * BLOCK)
                reached += best
                if reached >= goal:
                    break
                top = block_set(u, b * BLOCK, k - b * BLOCK, 0)
                best = max(top, block_set(tops, group * BLOCK, b - group * BLOCK, top))
                if groups > 1:
                    peaks[U(group)] = best
                    best, group = _highest(peaks)
        spans[i, 0] = used
        for group in range(groups):
            left, marked[U(group)] = marked[U(group)], 0
            while left:  # one turn for each pick, with no other branch to mispredict
                b = group * BLOCK + lowest_bit(left)
                bits = taken[U(b)]
                k = b * BLOCK + lowest_bit(bits)
                taken[U(b)] = bits = bits & (bits - 1)
                left &= left - np.int64(bits == 0)
                taps[U(used)] = k
                terms[U(used)] = patch[U(k)] * weights[U(row), U(k)]
                used += 1
        spans[i, 1] = used
    return done, used


@part_of_kernel
def _aligned(size: int, like: Array) -> Array:
    """Zeros that begin with a cache line, so that no vector straddles two."""
    room = np.zeros(size + 16, like.dtype)
    skip = np.int64(-room.ctypes.data % U(64)) // room.itemsize
    return room[skip : skip + size]


@compiled
def _choose(job: Any, neurons: Array, direction: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Select for some neurons. Give their places, the span of each one's picks, and the picks."""
    values, weights, windows, axes = job[:4]
    width = weights.shape[1]
    groups = (width + BLOCK**2 - 1) // BLOCK**2
    places = _locate(neurons, axes)
    work = places, _by_patch(places[:, 3]), direction
    scratch = (
        _aligned(width + RUN, values),
        _aligned(width, values),
        _aligned(groups * BLOCK, values),
        _aligned(groups, values),
        np.zeros(width // BLOCK, np.int64),  # a bit for each term that is picked
        np.zeros(groups, np.int64),  # and for each block that has one
        np.empty((windows.shape[1], 3), np.int64),
    )
    spans = np.empty((len(neurons), 2), np.int64)
    taps = np.empty(8 * len(neurons) + width, np.int32)
    terms = np.empty(len(taps), values.dtype)
    done = used = np.int64(0)
    while done < len(neurons):
        if used + width > len(taps):
            taps, terms = np.concatenate((taps, taps)), np.concatenate((terms, terms))
        done, used = _choose_while_there_is_room(job, work, scratch, (spans, taps, terms), done, used)
    return neurons, places, spans, taps[:used], terms[:used]


@compiled
def _write(job: Any, chosen: Any, out: Any, at: int) -> None:
    """Write picks in the order of their neurons, from position ``at`` on."""
    windows, reach = job[2], job[4]
    neurons, places, spans, taps, terms = chosen
    target, source, weight, contribution = out
    size = np.uint32(windows.shape[1])
    width = len(reach) * windows.shape[1]
    for i in range(len(neurons)):
        start, window, row = places[i, 0], U(places[i, 1]), places[i, 2]
        for j in range(spans[i, 0], spans[i, 1]):
            k = np.uint32(taps[U(j)])
            channel = np.uint32(k // size)
            target[U(at)] = neurons[i]
            source[U(at)] = start + reach[channel] + windows[window, k - channel * size]
            weight[U(at)] = row * width + k
            contribution[U(at)] = terms[U(j)]
            at += 1


def _allocate(count: int, like: Array) -> tuple[Array, ...]:
    return *(np.empty(count, np.int64) for _ in range(3)), np.empty(count, like.dtype)


def select_serial(job: Any, neurons: Array, direction: Array) -> Any:
    chosen = _choose(job, neurons, direction)
    out = _allocate(len(chosen[3]), job[0])
    _write(job, chosen, out, 0)
    return out


@partial(compiled, parallel=True)
def select_parallel(job: Any, neurons: Array, direction: Array, threads: int) -> Any:
    values, weights, windows, axes, reach, ordered, theta, floor = job  # a parallel loop cannot take a tuple
    chosen = List([_choose(job, neurons[:1], direction[:1])] * threads)
    for t in prange(threads):
        low, high = len(neurons) * np.int64(t) // threads, len(neurons) * (np.int64(t) + 1) // threads
        mine = (values, weights, windows, axes, reach, ordered, theta, floor)
        chosen[np.int64(t)] = _choose(mine, neurons[low:high], direction[low:high])
    first = np.empty(threads + 1, np.int64)
    first[0] = 0
    for t in range(threads):
        first[t + 1] = first[t] + len(chosen[t][3])
    count = first[threads]
    target, source, weight = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    contribution = np.empty(count, values.dtype)
    for t in prange(threads):
        mine = (values, weights, windows, axes, reach, ordered, theta, floor)
        _write(mine, chosen[np.int64(t)], (target, source, weight, contribution), first[t])
    return target, source, weight, contribution
