"""The tables of lowerings, and the call that a lowering receives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from effpath.capture.tracer import Tracer
from effpath.core.structure import tensors
from effpath.trace import Value
from effpath.trace.indexing import QUANTISED

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
OPS: dict[str, Callable[..., None]] = {}
FUNCTIONS: dict[Any, tuple[Callable[..., None], Callable[..., bool]]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
_COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
_STATIC_QUANTISATION = (
    "Pass the model as it was before convert(), with its fake quantisers, or one from quantize_dynamic."
)


class NoRule(Exception):
    """This form of an op has no rule. The text says which form, as in ``"with a rounding mode"``."""

    def __init__(self, form: str, advice: str | None = None) -> None:
        super().__init__(form)
        self.advice = advice


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register for ATen ops and their in-place forms. The lowering gets an ``Op`` and the op's arguments."""

    def register(function: Lowering) -> Lowering:
        OPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def lowers_function(
    *functions: Any, when: Callable[..., bool] = lambda *_, **__: True
) -> Callable[[Lowering], Lowering]:
    """Register for torch functions whose ATen ops vary. ``when`` sees the tracer and the arguments."""

    def register(function: Lowering) -> Lowering:
        FUNCTIONS.update(dict.fromkeys(functions, (function, when)))
        return function

    return register


def decomposes(names: str) -> Callable[[Lowering], Lowering]:
    """Register torch code that is traced in place of an ATen op. It returns ``None`` to decline."""

    def register(function: Lowering) -> Lowering:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Op:
    """One call of an op that reads neurons. It is made before the call runs, and lowered after."""

    def __init__(
        self, tracer: Tracer, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.tracer, self.function, self.name, self.args, self.kwargs = tracer, function, name, args, kwargs
        given = tensors(args) + tensors(kwargs) if kwargs else tensors(args)
        self.operands = {id(t): value for t in given if (value := tracer.value(t))}
        self.written: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._kept: list[Tensor] = []
        self._made: dict[int, Value | None] = {}

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def value(self, tensor: Any) -> Value | None:
        """What an argument held before the call, or ``None`` for a constant."""
        return self.operands.get(id(tensor))

    def constant(self, tensor: Any) -> Any:
        """An argument as it was before the call, safe to keep in a step."""
        if not isinstance(tensor, Tensor):
            return tensor
        if any(tensor is each for each in self.written):
            return self.operands[id(tensor)].dense()
        return self.tracer.memory.hold(tensor)

    def before(self, tensor: Tensor) -> Tensor:
        """An argument as it was before the call, for use now."""
        return self.constant(tensor) if any(tensor is each for each in self.written) else tensor

    def computed(self, function: Callable[..., Any], *args: Any) -> Any:
        """Tensors for a step to keep, made by a function of nothing but ``args``. A tape can make them again."""
        result = function(*args)
        if self.tracer.log:
            self.tracer.log.computed(function, args, result)
        return result

    def fixed(self, made: Any, read: Any = ()) -> Any:
        """Say that the step and the tensors ``made`` for it depend on the content of those in ``read`` alone."""
        if self.tracer.log:
            self.tracer.log.fixed(made, read)
        return made

    def only(self, tensor: Tensor) -> None:
        """Refuse the call unless ``tensor`` is its one argument with neurons."""
        if self.operands.keys() != {id(tensor)}:
            raise NoRule("with a weight, bias or bound that depends on the input")

    def emit(
        self,
        kind: str,
        inputs: Sequence[Tensor | Value],
        output: Tensor | None = None,
        *,
        dense: bool = False,
        axes: list[list[int | None]] | None = None,
        **args: Any,
    ) -> None:
        """Make ``output``, by default the first, a step of ``inputs``. ``dense`` rules read them all."""
        values = []
        for each in inputs:
            if not isinstance(each, Value):
                tensor, each = each, self.operands[id(each)]
                if kind != "unsupported" and not (self.written and any(tensor is t for t in self.written)):
                    self.tracer.use(each, tensor, dense)
            values.append(each)
        output = self.output if output is None else output
        self._made[id(output)] = self.tracer.add(
            kind, self.tracer.function or self.name, values, output, axes, **args
        )

    def keep(self, tensor: Tensor) -> Value:
        """Hold on to a tensor that was emitted on the way to the output, and give its value."""
        value = self._made[id(tensor)]
        assert value is not None
        self._kept.append(tensor)  # so that no other tensor gets its id
        self.tracer.bind(tensor, value)
        self.tracer.use(value, tensor)
        return value

    def emit_spectrogram(self) -> None:
        """The outputs are a spectrogram, or a view or magnitude of one. Its frequencies are its channels."""
        inputs = list(self.operands.values())
        for output in self.outputs:
            framed = self.tracer.function == "stft" or any(each.step.args.get("framed") for each in inputs)
            pairs = output.shape[-1:] == (2,) and not output.is_complex()
            channel_axis = max(-1 - framed - pairs, -output.ndim)
            axes = leading_axes(inputs, output)
            self.emit("spectrogram", inputs, output, axes=axes, channel_axis=channel_axis, framed=framed)

    def emit_constant(self, output: Tensor | None = None) -> None:
        """Say that the output holds no neurons."""
        self._made[id(self.output if output is None else output)] = None

    def lower(self, lowering: Callable[..., None] | None, result: Any, writes: bool = False) -> None:
        """Run a lowering, and bind the outputs. Those that it leaves out have no rule."""
        self.outputs, form, advice = tensors(result) or self.written, "", None
        try:
            dtypes = {each.dtype for each in self.operands.values()}
            if not QUANTISED.isdisjoint(dtypes) or (self.outputs and self.output.is_quantized):
                raise NoRule("on quantised tensors", _STATIC_QUANTISATION)
            if not _COMPLEX.isdisjoint(dtypes):
                spectra = all(each.step.kind == "spectrogram" for each in self.operands.values())
                if not spectra or self.name.startswith("_fft"):
                    raise NoRule("on complex numbers")
                self.emit_spectrogram()
            elif lowering and self.outputs:
                lowering(self, *self.args, **self.kwargs)
        except NoRule as reason:
            form, advice = f" {reason}", reason.advice
        for output in self.outputs:
            if id(output) not in self._made:
                if not output.numel():  # such as the statistics of a batch norm in eval mode
                    continue
                self.emit_unsupported(output, form, advice=advice)
            self.tracer.bind(output, self._made[id(output)], writes)

    def emit_unsupported(self, output: Tensor, form: str = "", axes: Any = None, **args: Any) -> None:
        inputs = list(self.operands.values())
        name = self.tracer.function or self.name
        inner = f" (ATen's {self.name})" if self.name != name else ""
        cause = f"the op {name}{inner}{form} has no rule"
        self.emit(
            "unsupported", inputs, output, axes=axes or leading_axes(inputs, output), cause=cause, **args
        )


def reduced_axes(x: Tensor, output: Tensor, dims: Sequence[int] | None = None) -> list[int | None]:
    """Where a reduction over ``dims``, by default all of them, puts each axis of ``x``."""
    kept = [axis for axis in range(x.ndim) if dims and axis not in dims and axis - x.ndim not in dims]
    places = kept if output.ndim == x.ndim else range(len(kept))
    return [places[kept.index(axis)] if axis in kept else None for axis in range(x.ndim)]


def leading_axes(inputs: Sequence[Value], output: Tensor) -> list[list[int | None]]:
    """The guess for an op of unknown geometry: each axis stays where it is."""
    return [[axis if axis < output.ndim else None for axis in range(len(each.shape))] for each in inputs]
