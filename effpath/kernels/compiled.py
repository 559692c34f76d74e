"""The back end for the CPU: numba kernels over NumPy views of the tensors."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from effpath.kernels.jit import Array, U, compiled
from effpath.kernels.select import select_parallel, select_serial
from effpath.kernels.simd import BLOCK, bit_count, lowest_bit
from effpath.kernels.terms import Ask, Axis, Cut, Picked, Terms
from effpath.kernels.threads import numba_threads

_PARALLEL_TERMS = 20_000  # below this, waking other threads costs more than they save


def select(terms: Terms, neurons: Tensor, direction: Tensor, cut: Cut) -> Picked:
    """The critical terms of ``neurons``."""
    width = terms.weights.shape[1]
    weights = torch.nn.functional.pad(terms.weights, (0, -width % BLOCK)) if width % BLOCK else terms.weights
    reach = np.arange(width // terms.windows.shape[1]) * terms.channel_stride
    arrays = (tensor.contiguous().numpy() for tensor in (terms.values, weights, terms.windows))
    job = (*arrays, _axes(tuple(terms.axes), width), reach, terms.ordered, *cut)
    index, signs = neurons.numpy(), direction.numpy()
    if not _in_bounds(job, int(index[-1])):
        raise IndexError("A sum reaches outside its tensors, so its step does not match its data.")
    with numba_threads(len(index) >= 64 and len(index) * max(width, BLOCK) > _PARALLEL_TERMS) as threads:
        kernel = select_serial if threads == 1 else partial(select_parallel, threads=threads)
        columns = kernel(job, index, signs)
    return Picked(*map(torch.from_numpy, columns))


@compiled
def _in_bounds(job: Any, last_neuron: int) -> bool:
    """The kernel checks no index, and a trace may come from a damaged file."""
    values, weights, windows, axes, reach = job[:5]
    value, window, row, neurons = reach[-1] + windows.max(), 0, 0, 1
    for axis in axes:
        value += (axis[0] - 1) * axis[1]
        window += (axis[0] - 1) * axis[2]
        row += (axis[0] - 1) * axis[3]
        neurons *= axis[0]
    return value < len(values) and window < len(windows) and row < len(weights) and last_neuron < neurons


@lru_cache(1024)
def _axes(axes: tuple[Axis, ...], width: int) -> Array:
    """The axes as rows, each with a stride that numbers the patches where regrouping by patch pays."""
    axes = tuple(axis for axis in axes if axis.size > 1) or (Axis(1),)
    moves = [bool(axis.value or axis.window) for axis in axes]
    regroup = width > BLOCK and moves != sorted(moves, reverse=True)
    rows, patches = [], 1
    for axis, moving in zip(reversed(axes), reversed(moves)):
        rows.append((*axis, patches if moving and regroup else 0))
        patches *= axis.size if moving else 1
    return np.array(rows[::-1], np.int64)


def select_pair(first: Tensor, second: Tensor, direction: Tensor, cut: Cut) -> tuple[Tensor, ...]:
    """The critical terms of sums of two: each one's row, its side (0 or 1) and its value."""
    return tuple(map(torch.from_numpy, _select_pair(first.numpy(), second.numpy(), direction.numpy(), *cut)))


@compiled
def _select_pair(
    first: Array, second: Array, direction: Array, theta: float, floor: float
) -> tuple[Array, ...]:
    room = 2 * len(first) + 1
    row, side, term = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, first.dtype)
    least = first.dtype.type(floor)
    used = 0
    for i in range(len(first)):  # without branches, since either side is as likely
        a, b = np.float64(first[i]) * direction[i], np.float64(second[i]) * direction[i]
        both = (theta >= 1) | (max(a, b) < theta * (a + b))
        row[U(used)], side[U(used)], term[U(used)] = i, 0, first[i]
        used += (a > least) & (both | (a >= b))
        row[U(used)], side[U(used)], term[U(used)] = i, 1, second[i]
        used += (b > least) & (both | (b > a))
    return row[:used], side[:used], term[:used]


def restride(index: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Read row-major indices as coordinates in ``shape``, and give their offsets under ``strides``."""
    return torch.from_numpy(_restride(index.numpy(), _runs(tuple(shape), tuple(strides)), offset))


@lru_cache(4096)
def _runs(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """(size, stride) from the last axis to the first, with neighbours that act as one axis merged."""
    runs = [[1, 0]]
    for size, stride in zip(reversed(shape), reversed(strides)):
        if runs[-1][0] == 1:
            runs[-1] = [size, stride]
        elif size == 1 or stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    return np.array(runs, np.int64)


@compiled
def _restride(index: Array, runs: Array, offset: int) -> Array:
    result = np.empty(len(index), np.int64)
    size, stride = runs[0, 0], runs[0, 1]
    first = end = origin = 0
    for i in range(len(index)):
        if not first <= index[i] < end:  # neighbours mostly share all but the last coordinate
            rest = U(index[i]) // U(size)
            first, origin = np.int64(rest) * size, offset
            end = first + size
            for a in range(1, len(runs)):
                origin += np.int64(rest % U(runs[a, 0])) * runs[a, 1]
                rest //= U(runs[a, 0])
        result[i] = origin + (index[i] - first) * stride
    return result


def settle(asks: Sequence[Ask], size: int) -> Ask:
    """Merge what a tensor's consumers ask. Direction 0 marks a neuron that takes its own sign."""
    own = all(ask.direction is None for ask in asks)
    up = np.zeros(size // 64 + 1, np.int64)
    down = up if own else np.zeros_like(up)
    for ask in asks:
        if ask.direction is not None:
            _mark_directed(up, down, ask.index.numpy(), ask.direction.numpy())
            continue
        _mark(up, ask.index.numpy())
        if not own:
            _mark(down, ask.index.numpy())
    index, direction = map(torch.from_numpy, _collect(up, down))
    return Ask(index, None if own else direction, True)


@compiled
def _mark(bits: Array, index: Array) -> None:
    for i in index:
        if U(i >> 6) >= U(len(bits)):
            raise IndexError("A source lies outside its tensor.")
        bits[U(i >> 6)] |= 1 << (i & 63)


@compiled
def _mark_directed(up: Array, down: Array, index: Array, direction: Array) -> None:
    for j, i in enumerate(index):
        if U(i >> 6) >= U(len(up)):
            raise IndexError("A source lies outside its tensor.")
        up[U(i >> 6)] |= np.int64(direction[j] > 0) << (i & 63)
        down[U(i >> 6)] |= np.int64(direction[j] < 0) << (i & 63)


@compiled
def _collect(up: Array, down: Array) -> tuple[Array, Array]:
    count = 0
    for w in range(len(up)):
        count += bit_count(up[w] | down[w])
    index, direction = np.empty(count, np.int64), np.empty(count, np.int8)
    count = 0
    for w in range(len(up)):
        raised, lowered = up[w], down[w]
        bits = raised | lowered
        while bits:
            bit = lowest_bit(bits)
            bits &= bits - 1
            index[U(count)] = w * 64 + bit
            direction[U(count)] = (raised >> bit & 1) - (lowered >> bit & 1)
            count += 1
    return index, direction


def directions(value: Tensor, asked: Tensor | None) -> Tensor:
    """The directions that were asked and, where they are 0 or none was, each value's own sign."""
    return torch.from_numpy(_directions(value.numpy(), None if asked is None else asked.numpy()))


@compiled
def _directions(value: Array, asked: Array | None) -> Array:
    found = np.empty(len(value), np.int8)
    for i in range(len(value)):
        found[i] = 1 if value[i] >= 0 else -1
        if asked is not None:
            found[i] = asked[i] if asked[i] else found[i]
    return found


def kept(keep: Tensor) -> Tensor | None:
    """Where a mask holds, or ``None`` if that is everywhere."""
    return None if keep.numpy().all() else torch.from_numpy(np.flatnonzero(keep.numpy()))


def rows_by_operand(operand: Tensor, operands: int) -> Sequence[Tensor]:
    """For each operand's number, the rising rows that hold it."""
    numbers = operand.numpy()
    return [torch.from_numpy((numbers == number).nonzero()[0]) for number in range(operands)]
