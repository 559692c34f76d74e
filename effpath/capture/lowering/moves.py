"""Lowering of data movement, maxima, embeddings and ops that make constants."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from effpath.capture.lowering.indexed import accumulating_put, scatter
from effpath.capture.lowering.registry import NoRule, Op, leading_axes, lowers, lowers_function
from effpath.core.structure import tensors
from effpath.trace import Value
from effpath.trace.indexing import numbered, strides_of

_MOVED = {  # op: (the arguments whose elements it moves, the argument that is a fill value)
    **dict.fromkeys(
        "roll flip rot90 repeat index _unsafe_index index_select gather take masked_select tril "  # noqa: SIM905
        "triu im2col diag_embed pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle "
        "max_unpool2d max_unpool3d embedding".split(),
        ((0,), None),
    ),
    **{
        name.format(n): ((0,), None)
        for name in (
            "reflection_pad{}d",
            "replication_pad{}d",
            "upsample_nearest{}d",
            "_upsample_nearest_exact{}d",
        )
        for n in (1, 2, 3)
    },
    **dict.fromkeys(("index_put", "_index_put_impl", "masked_scatter"), ((0, 2), None)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), ((0, 3), 3)),
    **dict.fromkeys(("slice_scatter", "select_scatter"), ((0, 1), None)),
    "constant_pad_nd": ((0,), 2),
}


@lowers(
    "zeros_like ones_like full_like empty_like rand_like randn_like randint_like new_zeros new_ones new_full "
    "new_empty new_empty_strided zero bernoulli uniform normal random exponential"
)
def constant(op: Op, *args: Any, **_: Any) -> None:
    if op.name in ("bernoulli", "normal") and not op.written:
        raise NoRule("with parameters that depend on the input")
    op.emit_constant()


@lowers("view _unsafe_view _reshape_alias squeeze unsqueeze detach clone _to_copy lift_fresh")
def reshape(op: Op, x: Tensor, *args: Any, **_: Any) -> None:
    if args and isinstance(args[0], torch.dtype):
        raise NoRule("as another dtype")
    op.emit("reshape", [x])


@lowers("copy fill")
def copy(op: Op, x: Tensor, source: Any, *_: Any) -> None:
    if not op.value(source):
        op.emit_constant()
    elif source.numel() == x.numel():
        op.emit("reshape", [source])
    else:
        _emit_view(op, source, op.output, torch.empty(source.shape, device="meta").expand(x.shape))


@lowers(
    "alias t transpose permute expand slice select narrow diagonal unfold unbind split split_with_sizes "
    "unsafe_split unsafe_split_with_sizes"
)
def view(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> None:
    """Run the op on a contiguous tensor without data: the result's strides are the mapping."""
    value = op.operands[id(x)]
    step = value.step
    source: Tensor | Value = x
    stand_in = torch.empty(value.shape, device="meta")
    if step.kind == "view" and op.tracer.function and step.index >= op.tracer.function_start:
        source = step.inputs[0]  # x[:, 0, 1:] is one layer, however many ops it takes
        stand_in = torch.empty(step.inputs[0].size, device="meta")
        stand_in = stand_in.as_strided(value.shape, step.args["strides"], step.args["offset"])
    for output, mapped in zip(op.outputs, tensors(op.function(stand_in, *args, **kwargs))):
        _emit_view(op, source, output, mapped)


def _emit_view(op: Op, source: Any, output: Tensor, mapped: Tensor) -> None:
    shape = (op.value(source) or source).shape
    strides = list(mapped.stride())
    axes: list[int | None] = []
    for size, stride in zip(shape, strides_of(shape)):
        same = [
            axis for axis, each in enumerate(strides) if each == stride and 1 < mapped.shape[axis] <= size
        ]
        axes.append(same[0] if same else None)
    op.emit("view", [source], output, axes=[axes], strides=strides, offset=mapped.storage_offset())


@lowers("as_strided")
def as_strided(op: Op, x: Tensor, *_: Any) -> None:
    value = op.tracer.from_storage(op.output, op.tracer.memory.block(op.output))
    if value is None:
        op.emit_constant()
    else:
        op.tracer.use(value, op.output)
        op.emit("reshape", [value])


@lowers("cat stack")
def concatenate(op: Op, parts: Sequence[Tensor], dim: int = 0) -> None:
    if not op.output.numel():
        raise NoRule("on empty tensors")
    dim %= op.output.ndim
    rows = math.prod(op.output.shape[:dim])
    inputs, starts, start = [], [], 0
    for part in parts:
        if op.value(part) and part.numel():
            inputs.append(part)
            starts.append(start)
        start += part.numel() // rows
    if not inputs:
        op.emit_constant()
        return
    axes: list[int | None] = [a for a in range(op.output.ndim) if a != dim or op.name == "cat"]
    lengths = [part.numel() // rows for part in inputs]
    op.emit("concatenate", inputs, axes=[axes] * len(inputs), block=start, starts=starts, lengths=lengths)


@lowers("where")
def where(op: Op, condition: Tensor, x: Any, y: Any) -> None:
    inputs = [each for each in (x, y) if op.value(each)]
    if inputs:
        op.emit(
            "where",
            inputs,
            condition=op.constant(condition) if op.value(x) else op.computed(Tensor.logical_not, condition),
        )
    else:  # two constants: a step function of the condition
        rise = torch.as_tensor(x).to(op.output) - torch.as_tensor(y).to(op.output)
        op.emit("affine", [condition], scale=rise.nan_to_num(), shift=0.0, exact=False)


@lowers("masked_fill")
def masked_fill(op: Op, x: Tensor, mask: Tensor, value: Any) -> None:
    where(op, mask, value, x)


@lowers(" ".join(_MOVED))
def any_move(op: Op, *args: Any, **kwargs: Any) -> None:
    """Run the op on numbered elements, with constants as 0: the result is the mapping."""
    moved, fill = _MOVED[op.name]
    if kwargs.get("reduce"):
        return scatter(op, *args, **kwargs)
    if "index_put" in op.name and any(args[3:4]):
        return accumulating_put(op, *args[:3])
    inputs = [args[i] for i in moved if op.value(args[i])]
    if not inputs:
        if op.name in ("index", "index_select", "embedding", "gather", "take"):
            _lookup(op, args[1] if op.name == "index_select" else 0)
        return
    stand_ins, total = list(args), 0
    exact = torch.float32 if sum(each.numel() for each in inputs) < 1 << 24 else torch.float64
    if fill is not None and fill < len(args):
        stand_ins[fill] = 0
    for i in moved:
        if op.value(args[i]):
            numbers = torch.arange(total + 1, total + 1 + args[i].numel(), device=args[i].device)
            stand_ins[i], total = numbers.to(exact).view(args[i].shape), total + args[i].numel()
        elif isinstance(args[i], Tensor):
            stand_ins[i] = torch.zeros_like(args[i], dtype=exact)
    steering = [each for i, each in enumerate(args) if i not in (*moved, fill)]
    index = op.fixed(_from_numbers(op.function(*stand_ins, **kwargs)), read=(steering, kwargs))
    zero_padding = op.name == "constant_pad_nd" and not any(args[2:])
    noted: dict[str, Any] = {"pad": list(args[1]), "mode": "constant"} if zero_padding else {}
    op.emit("gather", inputs, index=index, **noted)


def _from_numbers(numbers: Tensor) -> Tensor:
    return numbers.to(torch.int32 if numbers.dtype == torch.float32 else torch.int64).sub_(1).contiguous()


@lowers_function(F.pad)
def pad(
    op: Op, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> None:
    """As any other move, but noted as padding, which a convolution module takes into its own step."""
    exact = torch.float32 if input.numel() < 1 << 24 else torch.float64
    numbers = torch.arange(1, input.numel() + 1, device=input.device).to(exact).view(input.shape)
    noted: dict[str, Any] = {} if value else {"pad": [int(each) for each in pad], "mode": mode}
    op.emit("gather", [input], dense=True, index=op.fixed(_from_numbers(F.pad(numbers, pad, mode))), **noted)


@lowers_function(torch._pack_padded_sequence, torch._pad_packed_sequence)
def pack_or_pad(op: Op, x: Tensor, sizes: Tensor, batch_first: bool, *padding: Any) -> None:
    """One move, however many lengths there are. The lengths that come with it are constants."""
    if op.value(x):
        numbers = torch.arange(1, x.numel() + 1, device=x.device).view(x.shape)
        moved = op.function(numbers, sizes, batch_first, *((0, *padding[1:]) if padding else ()))[0]
        op.emit("gather", [x], index=_from_numbers(moved), channel_axis=-1)
    for output in op.outputs[bool(op.value(x)) :]:
        op.emit_constant(output)


@lowers_function(F.embedding_bag)
def bags(op: Op, input: Tensor, weight: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> None:
    """With offsets, the step lists each token's ``bag``, from which the tokens' samples follow."""
    if offsets is None or not op.value(input) or input.ndim != 1:
        return _lookup(op, 0)
    bag = torch.bucketize(numbered(input), offsets[1 : len(op.output)].to(input.device).long(), right=True)
    _lookup(op, 0, bag=bag)


@lowers_function(F.embedding, when=lambda tracer, input, weight, *_, **__: not tracer.value(weight))
@lowers_function(F.one_hot)
def embedding(op: Op, *_: Any, **__: Any) -> None:
    _lookup(op, 0)


def _lookup(op: Op, dim: int, **args: Any) -> None:
    """Rows of a constant table, chosen by the input."""
    ids = list(op.operands.values())
    axes = [
        [None if a is None else a + dim % op.output.ndim for a in each]
        for each in leading_axes(ids, op.output)
    ]
    op.emit("embedding", ids, axes=axes, channel_axis=-1, **args)


@lowers("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d")
@lowers("fractional_max_pool2d fractional_max_pool3d")
def max_pool(op: Op, x: Tensor, *_: Any) -> None:
    dims = 2 if "2d" in op.name else 3
    axes: list[int | None] = [*range(x.ndim - dims), *[None] * dims]
    op.emit("max_pool", [x], axes=[axes], index=op.constant(op.outputs[1]), dims=dims)


@lowers("max min amax amin median mode kthvalue topk sort cummax cummin")
def winner(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> None:
    """Ops that return some of their input's elements."""
    numbers = numbered(x)
    if len(op.outputs) == 2:
        position = 1 if op.name in ("kthvalue", "topk") else 0
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        chosen = op.outputs[1]
        index = numbers.gather(dim, chosen if chosen.ndim == x.ndim else chosen.unsqueeze(dim))
    else:
        dims = sorted(dim % x.ndim for dim in (args[0] if args and args[0] else range(x.ndim)))
        order = [dim for dim in range(x.ndim) if dim not in dims] + dims
        values, numbers = (each.permute(order).reshape(op.output.numel(), -1) for each in (x, numbers))
        index = numbers.gather(
            1, (values == op.output.reshape(-1, 1)).to(torch.uint8).argmax(1, keepdim=True)
        )
    op.emit("gather", [x], index=index.reshape(op.output.shape))
