"""Lowering of sums and maxima by index, and of sparse products."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from effpath.capture.lowering.registry import NoRule, Op, lowers, lowers_function
from effpath.trace.indexing import numbered, working


class Entries(NamedTuple):
    """Which rows are gathered into which. Both tensors count as [outer, row, ``inner``]."""

    target: Tensor
    source: Tensor
    rows: tuple[int, int]
    """How many the source and the output have."""
    inner: int = 1

    @staticmethod
    def along(dim: int, index: Tensor, x: Tensor, output: Tensor) -> Entries:
        """Row k of ``x`` goes to row ``index[k]``."""
        before, after = (each.shape or (1,) for each in (x, output))
        source = torch.arange(index.numel(), device=output.device)
        target = index.flatten().to(source, copy=True)
        return Entries(target, source, (before[dim], after[dim]), math.prod(after[dim:][1:]))

    def of_elements(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The flat target and source of every single element."""
        outer = torch.arange(output.numel() // self.rows[1] // self.inner, device=output.device)[
            :, None, None
        ]
        column = torch.arange(self.inner, device=output.device)
        source, target = (
            ((outer * rows + row[:, None]) * self.inner + column).flatten()
            for row, rows in zip((self.source, self.target), self.rows)
        )
        return target, source


def _reduced(
    op: Op, base: Any, x: Any, entries: Entries, how: str, include_base: bool = True, factor: Any = 1.0
) -> None:
    """The output is ``base``, with the rows of ``x`` added to it, averaged with it or compared with it."""
    if not op.value(base) and not op.value(x):
        raise NoRule("that only counts indices")
    if how in ("amax", "amin", "max", "min"):
        _winners(op, base, x, entries, include_base)
        return
    if how not in ("sum", "add", "mean"):
        raise NoRule(f"that takes the {how}")
    target, source, (sources, rows), inner = entries
    counts = torch.bincount(target, minlength=rows)
    with_base = (counts == 0) | include_base
    share = torch.ones(rows, dtype=working(op.output.dtype), device=target.device)
    if how == "mean":
        share /= counts + with_base
    parts = [(x, sources, target, source, share[target] * factor)] if op.value(x) else []
    if op.value(base):
        own = with_base.nonzero()[:, 0]
        parts.append((base, rows, own, own + (sources if parts else 0), share[own]))
    inputs, sizes, *columns = zip(*parts)
    listed: dict[str, Any] = dict(zip(("target", "source", "share"), map(torch.cat, columns)))
    op.emit("indexed_sum", inputs, dense=True, rows=[*sizes, rows], inner=inner, **listed)


def _winners(op: Op, base: Any, x: Tensor, entries: Entries, include_base: bool) -> None:
    """Torch reports no winner, so it is the first of equals, and the base before any."""
    target, source = entries.of_elements(op.output)
    result, nowhere = op.output.reshape(-1), x.numel()
    won = source.where(x.reshape(-1)[source] == result[target], nowhere)
    index = won.new_full(result.shape, nowhere).scatter_reduce_(0, target, won, "amin")
    from_base = index == nowhere
    if include_base and base is not None:
        from_base |= op.before(base).reshape(-1) == result
    own = numbered(result) + nowhere * bool(op.value(x)) if op.value(base) else -1
    index = torch.where(from_base, own, index if op.value(x) else -1)
    op.emit("gather", [each for each in (x, base) if op.value(each)], index=index.view(op.output.shape))


@lowers("index_add")
def index_add(op: Op, base: Tensor, dim: int, index: Tensor, x: Tensor, alpha: float = 1) -> None:
    _reduced(op, base, x, Entries.along(dim, index, x, op.output), "sum", factor=alpha)


@lowers("index_reduce")
def index_reduce(
    op: Op, base: Tensor, dim: int, index: Tensor, x: Tensor, reduce: str, include_self: bool = True
) -> None:
    _reduced(op, base, x, Entries.along(dim, index, x, op.output), reduce, include_self)


@lowers("scatter_add scatter_reduce")
def scatter(
    op: Op, base: Tensor, dim: int, index: Tensor, x: Any, reduce: str = "sum", include_self: bool = True
) -> None:
    if not isinstance(x, Tensor):
        raise NoRule("that accumulates a number")
    others = [axis for axis in range(index.ndim) if axis != dim % max(index.ndim, 1)]
    if all(index.shape[a] == x.shape[a] == base.shape[a] and not index.stride(a) for a in others):
        entries = Entries.along(
            dim, index[tuple(0 if a in others else slice(None) for a in range(index.ndim))], x, base
        )
    else:  # not one index for each row, but one for each element
        target = numbered(base).gather(dim, index.long()).flatten()
        source = numbered(x)[tuple(map(slice, index.shape))].flatten()
        entries = Entries(target, source, (x.numel(), base.numel()))
    _reduced(op, base, x, entries, reduce, include_self)


def accumulating_put(op: Op, base: Tensor, indices: list[Tensor | None], x: Tensor) -> None:
    target = numbered(base)[tuple(slice(None) if each is None else each for each in indices)]
    source = numbered(x).to(target.device).view(x.shape[max(x.ndim - target.ndim, 0) :]).expand_as(target)
    _reduced(op, base, x, Entries(target.flatten(), source.flatten(), (x.numel(), base.numel())), "sum")


@lowers("segment_reduce _segment_reduce")
def segments(op: Op, x: Tensor, reduce: str, *, axis: int = 0, **given: Any) -> None:
    lengths, offsets = given.get("lengths"), given.get("offsets")
    lengths = offsets.diff() if offsets is not None else lengths
    if lengths is None or lengths.ndim > 1 or (reduce == "mean" and given.get("initial")):
        raise NoRule("with several rows of segments")
    entries = Entries.along(axis, torch.repeat_interleave(lengths.long()), x, op.output)
    first = 0 if offsets is None else offsets[0]
    _reduced(op, None, x, entries._replace(source=entries.source + first), reduce, False)


@lowers_function(torch.sparse.mm, torch.spmm)
def sparse_product(op: Op, left: Tensor, right: Tensor, reduce: str = "sum", factor: float = 1) -> None:
    """The sparse matrix is a constant, as a graph's edges are, even where it is one of the model's inputs."""
    on_left = left.layout != torch.strided
    matrix, x = (left, right) if on_left else (right, left)
    dense = x.layout == op.output.layout == torch.strided and matrix.layout != torch.strided
    if not dense or not op.value(x) or matrix.ndim != 2 or reduce not in ("sum", "mean"):
        raise NoRule("in this form on sparse tensors")
    listed = matrix.detach().to_sparse_coo().coalesce()
    if listed.dense_dim():
        raise NoRule("in this form on sparse tensors")
    target, source = listed.indices().clone() if on_left else listed.indices().flip(0)
    rows = (matrix.shape[1], matrix.shape[0]) if on_left else (matrix.shape[0], matrix.shape[1])
    entries = Entries(target, source, rows, x.shape[-1] if on_left and x.ndim > 1 else 1)
    _reduced(op, None, x, entries, reduce, False, listed.values() * factor)
