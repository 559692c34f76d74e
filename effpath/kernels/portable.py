"""The back end for any device: torch ops only, on the tensors' own device.

It sorts each critical neuron's terms, many neurons at a time. The host waits once per chunk of neurons, for
the number of terms picked.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from effpath.kernels.terms import Ask, Cut, Picked, Terms

_CHUNK_TERMS = {"cpu": 1 << 20}
_DEVICE_CHUNK_TERMS = 1 << 25  # about 2 GB of scratch


def restride(index: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Read row-major indices as coordinates in ``shape``, and give their offsets under ``strides``."""
    result = torch.full_like(index, offset)
    for size, stride in zip(reversed(shape), reversed(strides)):
        if stride and size > 1:
            result += index % size * stride
        index = index // size
    return result


def select(terms: Terms, neurons: Tensor, direction: Tensor, cut: Cut) -> Picked:
    """The critical terms of ``neurons``."""
    width = terms.weights.shape[1]
    step = max(1, _CHUNK_TERMS.get(neurons.device.type, _DEVICE_CHUNK_TERMS) // width)
    parts = [_select(terms, n, d, cut) for n, d in zip(neurons.split(step), direction.split(step))]
    return Picked(*(torch.cat(column) for column in zip(*parts)))


def _select(terms: Terms, neurons: Tensor, direction: Tensor, cut: Cut) -> Picked:
    shape, *strides = zip(*terms.axes)
    start, window, row = (restride(neurons, shape, each) for each in strides)
    width = terms.weights.shape[1]
    offsets = terms.windows[window][:, None, :]
    channels = torch.arange(width // offsets.shape[2], device=neurons.device)[:, None] * terms.channel_stride
    source = torch.where(offsets >= 0, start[:, None, None] + channels + offsets, -1).flatten(1)
    term = torch.where(source >= 0, terms.values[source] * terms.weights[row], 0)
    u = term * direction[:, None]
    if terms.ordered:
        keep = critical_terms(u, cut)
    else:
        by_source = source.argsort(dim=1, stable=True)
        keep = critical_terms(u.gather(1, by_source), cut)
        keep = torch.empty_like(keep).scatter_(1, by_source, keep)
    which, place = keep.nonzero(as_tuple=True)
    return Picked(neurons[which], source[which, place], row[which] * width + place, term[which, place])


def select_pair(first: Tensor, second: Tensor, direction: Tensor, cut: Cut) -> tuple[Tensor, Tensor, Tensor]:
    """The critical terms of sums of two: each one's row, its side (0 or 1) and its value."""
    terms = torch.stack([first, second], 1)
    row, side = critical_terms(terms * direction[:, None], cut).nonzero(as_tuple=True)
    return row, side, terms[row, side]


def critical_terms(u: Tensor, cut: Cut) -> Tensor:
    """The definition, on rows of terms that are already multiplied by their neuron's direction."""
    if cut.theta >= 1:
        return u > cut.floor
    wide = torch.float32 if u.device.type == "mps" else torch.float64
    ranked, order = u.sort(dim=1, descending=True, stable=True)
    short = ranked.cumsum(1, dtype=wide) < cut.theta * u.sum(1, keepdim=True, dtype=wide)
    keep = ranked > 0
    keep[:, 1:] &= short[:, :-1]
    return torch.empty_like(keep).scatter_(1, order, keep)


def settle(asks: Sequence[Ask], size: int) -> Ask:
    """Merge what a tensor's consumers ask. Direction 0 marks a neuron that takes its own sign."""
    index = torch.cat([ask.index for ask in asks])
    if all(ask.direction is None for ask in asks):
        return Ask(index.unique(), None, True)
    direction = torch.cat(
        [torch.zeros_like(a.index) if a.direction is None else a.direction.long() for a in asks]
    )
    distinct, inverse, count = index.unique(return_inverse=True, return_counts=True)
    total = torch.zeros_like(distinct).index_add_(0, inverse, direction)
    return Ask(distinct, (total.sign() * (total.abs() == count)).to(torch.int8), True)


def directions(value: Tensor, asked: Tensor | None) -> Tensor:
    """The directions that were asked and, where they are 0 or none was, each value's own sign."""
    own = (value >= 0).view(torch.int8).mul_(2).sub_(1)
    return own if asked is None else asked + (asked == 0) * own


def kept(keep: Tensor) -> Tensor | None:
    """Where a mask holds, or ``None`` if that is everywhere."""
    rows = keep.nonzero()[:, 0]
    return None if len(rows) == len(keep) else rows


def rows_by_operand(operand: Tensor, operands: int) -> Sequence[Tensor]:
    """For each operand's number, the rising rows that hold it."""
    counts = operand.new_zeros(operands).index_add_(0, operand, torch.ones_like(operand))
    return operand.argsort(stable=True).split(counts.tolist())
