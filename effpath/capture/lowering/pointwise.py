"""Lowering of arithmetic, activations and norms."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from effpath.capture.lowering.registry import NoRule, Op, decomposes, lowers, lowers_function, reduced_axes
from effpath.trace import Value
from effpath.trace.indexing import working


def _number(op: Op, operand: Any) -> Tensor | float:
    """A constant operand, as a float or a floating-point tensor."""
    if not isinstance(operand, Tensor) or (operand.ndim == 0 and operand.is_cpu and not op.value(operand)):
        return float(operand)
    held = op.constant(operand)
    return held if held.is_floating_point() else op.computed(Tensor.to, held, working(op.output.dtype))


def _affine(op: Op, x: Tensor, scale: Tensor | float = 1.0, shift: Tensor | float = 0.0, **args: Any) -> None:
    op.emit("affine", [x], scale=scale, shift=shift, **{"exact": True, **args})


def _activation(
    op: Op, x: Tensor | Value, function: str = "", off: Any = None, slope: int = 1, even: bool = False
) -> None:
    op.emit("activation", [x], function=function or op.name, off=off, slope=slope, even=even)


@lowers("add sub rsub")
def add(op: Op, x: Any, y: Any, alpha: float = 1) -> None:
    a, b = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[op.name]
    left, right = op.value(x), op.value(y)
    if left and right:
        step = right.base.step
        if step.op == "logsumexp" and step.inputs[0].base is left.base and (a, b) == (1, -1):
            _activation(op, x, "log_softmax")
        else:
            op.emit("add", [x, y], factors=[float(a), float(b)])
        return
    if right:
        x, y, a, b = y, x, b, a
    _affine(op, x, float(a), _number(op, y) if b == 1 else op.computed(operator.mul, _number(op, y), b))


@lowers("neg")
def negate(op: Op, x: Tensor) -> None:
    _affine(op, x, -1.0)


@lowers("mul div")
def multiply(op: Op, x: Any, y: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode:
        raise NoRule("with a rounding mode")
    divide, left, right, patterns = op.name == "div", op.value(x), op.value(y), op.tracer.patterns
    if left and right and divide and (logits := patterns.softmax_input(left, right)):
        _activation(op, x if logits is left else logits, "softmax")
    elif not right or (left and patterns.scales(right, left, divide)):
        if left and right:
            patterns.complete_norm(right, left)
        scale = _number(op, y)
        if divide:
            scale = op.computed(_reciprocal, scale, working(op.output.dtype))
        _affine(op, x, scale, **({"norm": True} if right and patterns.is_spread(right) else {}))
    elif divide and not left:
        _affine(op, y, -_number(op, x) / op.constant(y) ** 2, exact=False)
    elif not left or (not divide and patterns.scales(left, right, divide)):
        if left:
            patterns.complete_norm(left, right)
        _affine(op, y, _number(op, x), **({"norm": True} if left and patterns.is_spread(left) else {}))
    else:
        op.emit("product", [x, y], divide=divide)


def _reciprocal(number: Tensor | float, dtype: torch.dtype) -> Tensor | float:
    result = torch.as_tensor(number, dtype=dtype).reciprocal()
    return result.item() if result.ndim == 0 and result.is_cpu else result


@lowers(
    "elu celu gelu silu mish sigmoid tanh softplus log_sigmoid_forward _prelu_kernel rrelu_with_noise erf "
    "exp exp2 expm1 log log2 log10 log1p logit sqrt sinh tan asin atan asinh atanh round floor ceil trunc "
    "sign sgn nan_to_num _log_softmax fake_quantize_per_tensor_affine_cachemask "
    "fake_quantize_per_channel_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams "
    "_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine"
)
def rising(op: Op, x: Tensor, *_: Any, **__: Any) -> None:
    op.only(x)
    _activation(op, x, op.name.strip("_"))


@lowers("_fused_moving_avg_obs_fq_helper")
def observed_fake_quantiser(op: Op, x: Tensor, *_: Any, **__: Any) -> None:
    """It also updates its observer's range, which stays a constant."""
    _activation(op, x, "fake_quantize")


@lowers("_softmax _safe_softmax")
def softmax(op: Op, x: Tensor, *_: Any, **__: Any) -> None:
    _activation(op, x, "softmax")


@lowers("relu hardswish hardsigmoid hardshrink softshrink")
def rectifier(op: Op, x: Tensor, *_: Any) -> None:
    _activation(op, x, off=0.0)


@lowers("leaky_relu")
def leaky_relu(op: Op, x: Tensor, negative_slope: float = 0.01) -> None:
    _activation(op, x, off=None if negative_slope else 0.0)


@lowers("threshold")
def threshold(op: Op, x: Tensor, _: float, value: float) -> None:
    _activation(op, x, off=float(value))


@lowers("hardtanh clamp clamp_min clamp_max")
def clamp(op: Op, x: Tensor, *bounds: Any) -> None:
    """A clamp at 0 switches off, as a ReLU does. Any other bound passes the path on."""
    op.only(x)
    op.fixed((), read=bounds)
    at_zero = any(bound is not None and bool(torch.as_tensor(bound).eq(0).all()) for bound in bounds)
    relu6 = not any(isinstance(bound, Tensor) for bound in bounds) and bounds == (0, 6)
    _activation(op, x, "relu6" if relu6 else "", off=0.0 if at_zero else None)


@lowers("maximum minimum fmax fmin")
def extremum(op: Op, x: Tensor, y: Tensor) -> None:
    if not (op.value(x) and op.value(y)):
        clamp(op, *((x, y) if op.value(x) else (y, x)))
    else:
        op.emit("where", [x, y], condition=x >= y if "max" in op.name else x <= y)


@lowers("reciprocal rsqrt erfc acos")
def falling(op: Op, x: Tensor) -> None:
    _activation(op, x, slope=-1)


@lowers("abs cosh")
def even(op: Op, x: Tensor) -> None:
    _activation(op, x, even=True)


@lowers("pow")
def power(op: Op, x: Any, exponent: Any) -> None:
    if not isinstance(x, Tensor) and x > 0:  # 2 ** x
        _activation(op, exponent, slope=(x > 1) - (x < 1))
        return
    if isinstance(exponent, Tensor):
        if op.value(exponent) or exponent.numel() > 1:
            raise NoRule("with a tensor of exponents")
        exponent = exponent.item()
    slope = (exponent > 0) - (exponent < 0)
    _activation(op, x, "square" if exponent == 2 else "pow", slope=slope, even=exponent % 2 == 0)


@lowers("sin cos")
def wave(op: Op, x: Tensor) -> None:
    before = op.constant(x)
    _affine(op, x, before.cos() if op.name == "sin" else -before.sin(), exact=False)


@lowers("gt ge lt le")
def step_function(op: Op, x: Tensor, _: Any) -> None:
    op.only(x)
    _activation(op, x, off=0.0, slope=1 if op.name[0] == "g" else -1)


@lowers("native_dropout")
def dropout(op: Op, x: Tensor, p: float, train: bool | None) -> None:
    kept = op.outputs[1].to(working(x.dtype))
    _affine(op, x, 1.0 if train is False else kept / (1 - p) if p < 1 else kept)


@lowers("native_batch_norm cudnn_batch_norm miopen_batch_norm")
def batch_norm(
    op: Op, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> None:
    op.only(x)
    statistics = (*op.outputs[1:3], None) if training else (mean, variance, eps)
    noted = {"batch_statistics": True} if training and len(x) > 1 else {}  # an instance norm comes as one row
    _affine(
        op, x, *op.computed(_scale_and_shift, weight, bias, *statistics, x.ndim, working(x.dtype)), **noted
    )


def _scale_and_shift(
    weight: Any, bias: Any, mean: Tensor, spread: Tensor, eps: float | None, ndim: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """``spread`` is the variance or, with no ``eps``, one over the standard deviation."""
    scale = spread if eps is None else (spread.to(dtype) + eps).rsqrt_()
    scale = scale.data.clone() if weight is None else scale.data * weight.data
    shift = -mean.data * scale if bias is None else torch.addcmul(bias.data, mean.data, scale, value=-1)
    per_channel = (-1, *[1] * (ndim - 2))
    return scale.to(dtype).view(per_channel), shift.to(dtype).view(per_channel)


def _norm(op: Op, x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> None:
    """A norm whose statistics are each sample's own. They are positive, so only the learned scale matters."""
    op.only(x)
    scale, shift = (
        default if t is None else op.tracer.memory.hold(t.view(*t.shape, *[1] * trailing))
        for t, default in ((weight, 1.0), (bias, 0.0))
    )
    _affine(op, x, scale, shift, exact=False)


@lowers("native_layer_norm")
def layer_norm(op: Op, x: Tensor, _: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    _norm(op, x, weight, bias)


@lowers("native_group_norm")
def group_norm(op: Op, x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> None:
    _norm(op, x, weight, bias, x.ndim - 2)


@lowers_function(F.rms_norm, torch.rms_norm)
def rms_norm(
    op: Op, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None
) -> None:
    _norm(op, input, weight, None)


@lowers("var std linalg_vector_norm norm")
def spread(op: Op, x: Tensor, *args: Any, **__: Any) -> None:
    """A statistic that is pooled as a feature, or that a hand-written norm divides by."""
    centred = "norm" not in op.name
    given: list[Any] = [2, *args] if centred else list(args)  # a norm's order comes first
    order, dims, *_ = *given, None, None
    axes = reduced_axes(x, op.output, dims)
    if order is not None and not 0 < order < math.inf:
        op.emit_unsupported(op.output, f" of order {order}", axes=[axes], spread=True)
        return
    summed = [axis for axis, place in enumerate(axes) if place is None]
    op.emit("spread", [x], axes=[axes], dims=summed, centred=centred, order=float(order or 2), spread=True)


@decomposes("var_mean std_mean")
def spread_and_mean(
    op: Op, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    spread = x.var if op.name == "var_mean" else x.std
    return spread(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim=keepdim)


@decomposes("glu")
def glu(op: Op, x: Tensor, dim: int = -1) -> Tensor:
    signal, gate = x.chunk(2, dim)
    return signal * gate.sigmoid()


@decomposes("addcmul")
def addcmul(op: Op, x: Tensor, y: Tensor, z: Tensor, *, value: float = 1) -> Tensor:
    return torch.add(x, y * z, alpha=value)


@decomposes("addcdiv")
def addcdiv(op: Op, x: Tensor, y: Tensor, z: Tensor, *, value: float = 1) -> Tensor:
    return torch.add(x, y / z, alpha=value)


@decomposes("lerp")
def lerp(op: Op, x: Tensor, y: Tensor, weight: Any) -> Tensor:
    return x * (1 - weight) + y * weight
