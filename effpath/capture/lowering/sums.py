"""Lowering of sums: matrix products, convolution, pooling, interpolation and attention."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from effpath.capture.lowering.indexed import sparse_product
from effpath.capture.lowering.registry import NoRule, Op, decomposes, lowers, lowers_function, reduced_axes
from effpath.capture.memory import is_strided
from effpath.capture.tracer import Tracer
from effpath.trace import Value

Labels = list[int]
_LONGEST_RUNNING_SUM = 2048


def stored_order(weight: Tensor) -> list[int]:
    """The permutation that undoes a transpose, so that ``x @ weight.T`` indexes ``weight`` itself."""
    base = weight._base
    whole = base is not None and base.is_contiguous() and base.numel() == weight.numel()
    return sorted(range(weight.ndim), key=lambda axis: -weight.stride()[axis] * whole)


def _contract(op: Op, x: Tensor, y: Tensor, labels: Sequence[Labels], factor: float = 1) -> None:
    """A product of two tensors. ``labels`` name the axes of ``x``, ``y`` and the output, as in ``einsum``."""
    if not (is_strided(x) and is_strided(y)):
        raise NoRule("on sparse tensors")
    left, right, patterns = op.value(x), op.value(y), op.tracer.patterns
    of_x, of_y, of_output = labels
    kind = "linear"
    if left and right:
        weights = [patterns.is_probabilities(each) or patterns.is_mask(each) for each in (left, right)]
        kind = "mix" if any(weights) else "bilinear"
        left = None if weights[0] and not (weights[1] and patterns.is_mask(right)) else left
    if not left:
        x, y, of_x, of_y = y, x, of_y, of_x
    axes = [
        [of_output.index(label) if label in of_output else None for label in each] for each in (of_x, of_y)
    ]
    if kind == "bilinear":
        op.emit(kind, [x, y], dense=True, axes=axes, labels=[of_x, of_y, of_output], factor=factor)
        return
    args: dict[str, Any] = {}
    if kind == "linear":
        order = stored_order(y)
        y, of_y = y.permute(order), [of_y[axis] for axis in order]
        args["channel_axis"] = max((i for i, label in enumerate(of_output) if label not in of_x), default=-1)
    labels = [of_x, of_y, of_output]
    op.emit(kind, [x], dense=True, axes=axes[:1], weight=op.constant(y), labels=labels, factor=factor, **args)


@lowers_function(F.linear, when=lambda tracer, input, weight, bias=None: not tracer.value(bias))
def linear(op: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    *batch, feature = range(input.ndim)
    outputs = [input.ndim] * (weight.ndim - 1)
    _contract(op, input, weight, ([*batch, feature], [*outputs, feature], [*batch, *outputs]))


@lowers("quantized::linear_dynamic quantized::linear_dynamic_fp16")
def quantised_linear(op: Op, x: Tensor, packed: Any, *_: Any) -> None:
    """The terms are the quantised weights times the input, before the op rounds that too."""
    linear(op, x, packed.unpack()[0].dequantize())


@lowers("_grouped_mm transformers::grouped_mm_fallback")
def experts(op: Op, x: Tensor, weight: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> None:
    """Rows that are sorted by expert, each times its own expert's matrix. ``offs`` are where the groups end."""
    if op.value(weight) or offs is None or (x.ndim, weight.ndim) != (2, 3):
        raise NoRule("in another form than sorted rows times constant matrices")
    order = stored_order(weight)
    order = order if order[0] == 0 else [0, 1, 2]
    labels = [[0, 1], order[1:], [0, 2]]
    held = op.constant(weight.permute(order))
    op.emit(
        "experts",
        [x],
        dense=True,
        axes=[[0, None]],
        weight=held,
        labels=labels,
        ends=offs.tolist(),
        channel_axis=1,
    )


@decomposes("_trilinear")
def bilinear_layer(op: Op, x: Tensor, weight: Tensor, y: Tensor, *axes: Any) -> Any:
    """``nn.Bilinear``, as a linear layer on its first input and a sum of products with its second."""
    if [list(each) for each in axes[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return None
    first = x @ weight.transpose(0, 1).flatten(1)
    return torch.bmm(first.view(len(x), len(weight), -1), y[:, :, None]).squeeze(2)


@lowers("logsumexp")
def soft_maximum(op: Op, x: Tensor, dim: Sequence[int], keepdim: bool = False) -> None:
    """A mean of the elements under their softmax, and a shift that no element accounts for."""
    if x.ndim == 0:
        return op.emit("reshape", [x])
    axes = reduced_axes(x, op.output, dim)
    dims = [axis for axis, place in enumerate(axes) if place is None]
    shares = (x.data - x.data.logsumexp(dims, keepdim=True)).exp()
    labels = [[*range(x.ndim)], [*range(x.ndim)], [axis for axis in range(x.ndim) if axis not in dims]]
    op.emit("mix", [x], dense=True, axes=[axes], weight=shares, labels=labels, factor=1)


@lowers_function(torch.matmul, Tensor.matmul, Tensor.__matmul__)
@lowers("mm bmm mv dot")
def matmul(op: Op, input: Tensor, other: Tensor, factor: float = 1) -> None:
    if input.layout != torch.strided or other.layout != torch.strided:
        return sparse_product(op, input, other, factor=factor)
    n = max(input.ndim, other.ndim, 2) - 2
    rows, columns, inner = [n] * (input.ndim > 1), [n + 1] * (other.ndim > 1), n + 2
    left, right = ([*range(n - max(each.ndim - 2, 0), n)] for each in (input, other))
    _contract(
        op,
        input,
        other,
        ([*left, *rows, inner], [*right, inner, *columns], [*range(n), *rows, *columns]),
        factor,
    )


@lowers("addmm baddbmm addmv")
def addmm(op: Op, bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> None:
    if op.value(x) or op.value(y):
        matmul(op, x, y, alpha)
    else:
        op.emit_constant()


@decomposes("addmm baddbmm addmv")
def addmm_of_neurons(op: Op, bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """A "bias" that holds neurons is a second term, as in ``bias + x @ y``."""
    return torch.add(bias * beta, x @ y, alpha=alpha) if op.value(bias) and beta else None


def _einsum_labels(equation: Any, *operands: Any) -> tuple[Sequence[Tensor], list[Labels]] | None:
    """The operands and labels of an ``einsum`` that is one plain contraction of two tensors."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        output = "." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    hidden = [
        each.ndim - len(term) + 1 if "." in term else 0 for each, term in zip(operands, inputs.split(","))
    ]
    x, y, out = labels = [
        [label for c in term for label in (range(-count, 0) if c == "." else [ord(c)])]
        for term, count in zip([*inputs.split(","), output], [*hidden, max(hidden)])
    ]
    summed = {*x, *y} - {*out}
    sizes = [dict(zip(each, operand.shape)) for each, operand in zip(labels, operands)]
    plain = all(len({*each}) == len(each) for each in labels) and all(
        sizes[0].get(s) == sizes[1].get(s) for s in summed
    )
    return (operands, labels) if summed and plain else None


@lowers_function(torch.einsum, when=lambda _, *args: _einsum_labels(*args) is not None)
def einsum(op: Op, *args: Any) -> None:
    (x, y), labels = _einsum_labels(*args)  # type: ignore[misc]
    _contract(op, x, y, labels)


@lowers("sum mean")
def reduce(op: Op, x: Tensor, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> None:
    if x.ndim == 0:
        op.emit("reshape", [x])
        return
    axes = reduced_axes(x, op.output, dim)
    dims = [axis for axis, place in enumerate(axes) if place is None]
    factor = 1 / max(math.prod(x.shape[each] for each in dims), 1) if op.name == "mean" else 1.0
    op.emit("reduce", [x], dense=True, axes=[axes], dims=dims, factor=factor)


@lowers("cumsum")
def running_sum(op: Op, x: Tensor, dim: int, **_: Any) -> None:
    """A product with a triangle of ones, which is no layer's weight."""
    if not x.is_floating_point() or x.ndim == 0 or x.shape[dim] > _LONGEST_RUNNING_SUM:
        raise NoRule(f"on integers, or over more than {_LONGEST_RUNNING_SUM} elements,")
    dim, size = dim % x.ndim, x.shape[dim]
    of_output = [x.ndim if axis == dim else axis for axis in range(x.ndim)]
    axes = [None if axis == dim else axis for axis in range(x.ndim)]
    ones = torch.ones(size, size, dtype=torch.bool, device=x.device).tril_()
    labels = [[*range(x.ndim)], [x.ndim, dim], of_output]
    op.emit("mix", [x], dense=True, axes=[axes], weight=op.fixed(ones), labels=labels, factor=1)


@decomposes("col2im")
def fold(op: Op, x: Tensor, area: list[int], kernel: list[int], *geometry: list[int]) -> Tensor:
    """Each tap is laid on a plane of its own, and the planes are summed."""
    dilation, padding, stride = geometry
    padded = [size + 2 * pad for size, pad in zip(area, padding)]
    reach = [size - d * (k - 1) for size, d, k in zip(padded, dilation, kernel)]
    taps = x.reshape(*x.shape[:-2], -1, math.prod(kernel), *(-(-r // s) for r, s in zip(reach, stride)))
    planes = x.new_zeros(*taps.shape[:-2], *padded)
    for tap, place in enumerate(itertools.product(*map(range, kernel))):
        rows, columns = (slice(k * d, k * d + r, s) for k, d, r, s in zip(place, dilation, reach, stride))
        planes[..., tap, rows, columns] = taps[..., tap, :, :]
    return planes.narrow(-2, padding[0], area[0]).narrow(-1, padding[1], area[1]).sum(-3)


@lowers("convolution _convolution")
def convolution(
    op: Op,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> None:
    op.only(x)
    n = x.ndim - 2
    stride, padding, dilation = (list(each) * (n // len(each)) for each in (stride, padding, dilation))
    source: Tensor | Value = x
    mode = "constant"
    before = op.operands[id(x)].base.step
    if not transposed and _is_own_padding(op.tracer, before, x, padding):
        source, mode = before.inputs[0], before.args["mode"]
        op.tracer.use(before.inputs[0], before.inputs[0].dense(), dense=True)
        added = (before.args["pad"][::2] + [0] * n)[:n]
        padding = [own + more for own, more in zip(padding, reversed(added))]
    axes: list[list[int | None]] = [[0, *[None] * (n + 1)]]
    op.emit(
        "convolution",
        [source],
        dense=True,
        axes=axes,
        weight=op.constant(weight),
        transposed=transposed,
        channel_axis=1,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        mode=mode,
    )


def _is_own_padding(tracer: Tracer, step: Any, x: Tensor, padding: list[int]) -> bool:
    """Whether ``step`` is this convolution's padding mode, so that sources index the unpadded input."""
    start = tracer.function_start if tracer.convolution_start is None else tracer.convolution_start
    if "pad" not in step.args or step.index < start or step.output.shape != x.shape:
        return False
    pad, plain = step.args["pad"], step.args["mode"] == "constant" or not any(padding)
    return plain and len(pad) <= 2 * len(padding) and min(pad) >= 0 and step.inputs[0].holders() is not None


@lowers(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool3d upsample_linear1d "
    "upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa "
    "_upsample_bicubic2d_aa"
)
def resample(op: Op, x: Tensor, *args: Any) -> None:
    dims = next(n for n in (1, 2, 3) if f"{n}d" in op.name)
    settings = tuple(tuple(each) if isinstance(each, list) else each for each in args)
    axes: list[int | None] = [*range(x.ndim - dims), *[None] * dims]
    op.emit(
        "resample",
        [x],
        dense=True,
        axes=[axes],
        matrices=op.fixed(_matrices(op.function, x.shape[-dims:], settings)),
    )


@lru_cache(256)
def _matrices(function: Any, area: tuple[int, ...], settings: tuple[Any, ...]) -> list[Tensor]:
    """Measure a separable linear op by running it on one line of ones at a time: a matrix for each axis.

    So each op's own rules for borders, divisors and corners hold without being restated here.
    """
    with torch.inference_mode(False):
        level = function(torch.ones(1, 1, *area, dtype=torch.float64), *settings)[0, 0]
        corner = [int(each) for each in torch.unravel_index(level.argmax(), level.shape)]
        matrices = []
        for axis, size in enumerate(area):
            along = (0, 0, *corner[:axis], slice(None), *corner[axis + 1 :])
            lines = torch.eye(size, dtype=torch.float64).view(size, 1, 1, size, *[1] * (len(area) - axis - 1))
            matrix = torch.stack(
                [function(line.expand(1, 1, *area).contiguous(), *settings)[along] for line in lines], 1
            )
            matrix[matrix.abs() < 1e-12 * matrix.abs().max()] = 0  # rounding in a coordinate is no term
            matrices.append(matrix / level.max() if axis else matrix)
        return matrices


def _without_dropout(
    _: Tracer,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    *__: Any,
    **___: Any,
) -> bool:
    return not dropout_p and not query.is_nested


@lowers_function(F.scaled_dot_product_attention, when=_without_dropout)
def attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    if not op.value(value):
        raise NoRule("with constant values")
    first = op.output.ndim - value.ndim
    op.emit(
        "attention",
        [value],
        dense=True,
        axes=[[*range(first, op.output.ndim - 2), None, op.output.ndim - 1]],
        query=op.constant(query),
        key=op.constant(key),
        mask=op.constant(attn_mask),
        causal=bool(is_causal),
        scale=float(query.shape[-1] ** -0.5 if scale is None else scale),
        grouped=enable_gqa,
    )
