"""The op trace: a dispatch mode that sees every ATen op, and lowers those that touch neurons."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from effpath.capture.lowering import DECOMPOSITIONS, OPS, Op
from effpath.capture.numpy_sharing import SharedWithNumpy
from effpath.capture.tracer import Tracer, quiet
from effpath.core.structure import tensors

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_EMPTY = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_IGNORES_SELF = frozenset({"copy", "fill", "zero", "bernoulli", "uniform", "normal", "random", "exponential"})
_READS_NO_DATA = frozenset({"relu", "hardtanh", "hardswish", "silu", "leaky_relu", "add"})
"""Common in-place ops whose lowering does not look at what they overwrite."""


class _Schema(NamedTuple):
    name: str
    composite: bool
    reshapes_self: bool
    written: tuple[int, ...]
    outs: tuple[str, ...]


@cache
def _schema(function: Any) -> _Schema:
    def has(key: Any) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key)

    name = function.overloadpacket.__name__.rstrip("_")
    known = torch._C._dispatch_has_kernel(function.name())
    changed = [
        (i, a) for i, a in enumerate(function._schema.arguments) if a.alias_info and a.alias_info.is_write
    ]
    reshapes = torch.Tag.inplace_view in function.tags
    return _Schema(
        name if function.namespace == "aten" else f"{function.namespace}::{name}",
        known and has(_COMPOSITE) and not has(torch._C.DispatchKey.CPU),
        reshapes,
        tuple(i for i, a in changed if not a.kwarg_only and not reshapes and a.name != "noise"),
        tuple(a.name for _, a in changed if a.kwarg_only),
    )


class OpTrace(TorchDispatchMode):
    """Adds a step to the tracer for each op. While ``paused``, it only guards held tensors from writes."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.paused = False
        self.numpy_shared = SharedWithNumpy(tracer)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = _schema(func), kwargs or {}
        if self.paused and not schema.written:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if schema.composite:  # inference mode hands these over whole; other modes take them apart first
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            return self._trace(func, schema, args, kwargs)

    def _trace(self, function: Any, schema: _Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        tracer = self.tracer
        changed = tensors([args[i] for i in schema.written]) if schema.written else []
        written = changed + tensors([kwargs[name] for name in schema.outs]) if schema.outs else changed
        # This mode is off while it handles an op, so there is only something to hide from if another is on.
        hidden = quiet if torch._C._len_torch_dispatch_stack() else nullcontext
        with hidden():
            op = None if self.paused else self._prepare(function, schema, args, kwargs, changed)
        stand_ins = None
        if op and op.operands and schema.name in DECOMPOSITIONS:
            with self:
                stand_ins = tensors(DECOMPOSITIONS[schema.name](op, *op.args, **op.kwargs))
        for tensor in written:
            with hidden():
                tracer.memory.protect(tensor)
                if self.numpy_shared.tensors:
                    self.numpy_shared.forget(tensor)
        result = function(*args, **kwargs)
        if stand_ins:
            tracer.log = None
        elif tracer.log and not self.paused:
            with hidden():
                tracer.log.op(function, result)
        if op is None:
            return result
        with hidden():
            if stand_ins:
                for output, stand_in in zip(tensors(result), stand_ins):
                    tracer.bind(output, tracer.value(stand_in), bool(written))
            elif op.operands:
                op.lower(OPS.get(schema.name), result, bool(written))
            else:
                for tensor in written:
                    tracer.bind(tensor, None, written=True)
            self._note_unseen_work(schema.name, result)
        return result

    def _prepare(
        self, function: Any, schema: _Schema, args: Any, kwargs: dict[str, Any], changed: list[Tensor]
    ) -> Op:
        """Note the operands, and keep those that the op is about to change."""
        if schema.outs:
            function, kwargs = (
                function.overloadpacket,
                {k: v for k, v in kwargs.items() if k not in schema.outs},
            )
        op = Op(self.tracer, function, schema.name, args, kwargs)
        for tensor in changed or ([args[0]] if schema.reshapes_self else []):
            if schema.name in _IGNORES_SELF:
                op.operands.pop(id(tensor), None)
            elif value := op.value(tensor):
                if self.tracer.keeps_nothing and schema.name in _READS_NO_DATA and value.step.inputs:
                    value.data = None  # or it would be copied before the write, for nobody
                else:
                    self.tracer.use(value, tensor)
                op.written.append(tensor)
            elif op.operands:
                op.args = [each.clone() if each is tensor else each for each in op.args]
        return op

    def _note_unseen_work(self, name: str, result: Any) -> None:
        """Numbers that arrive by way of NumPy or a foreign kernel must not pass for constants."""
        tracer = self.tracer
        if (
            name == "lift_fresh"
            and not tracer.exported
            and any(a.shape == result.shape for a in tracer.arrays)
        ):
            if result.numel():
                tracer.add_input(result)
            return
        if name in _EMPTY and (not tracer.function or "empty" in tracer.function):
            cause = "a tensor was filled by code that effpath cannot see, such as a custom kernel"
        elif name == "lift_fresh" and tracer.exported and result.numel() > 1:
            cause = "a tensor comes from NumPy or a list, after activations were handed to one"
        else:
            return
        if result.is_floating_point() and result.numel():
            tracer.bind(result, tracer.add("unsupported", name, [], result, cause=cause), written=True)
