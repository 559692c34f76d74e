"""Building a trace: finding the value of each tensor, adding steps, and keeping the data that rules need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from effpath.capture.call_log import CallLog
from effpath.capture.memory import Block, Memory, place_of
from effpath.capture.patterns import Patterns
from effpath.trace import Step, Trace, Value

_LARGE_ARGUMENTS = frozenset({"attention", "max_pool", "mix", "where"})


class quiet:
    """Hide effpath's own tensor work from every trace. It is a class because that is entered faster."""

    def __enter__(self) -> None:
        self._function, self._dispatch = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        self._function.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._dispatch.__exit__(*error)
        self._function.__exit__(*error)


class Tracer:
    """The trace of one forward pass in the making. Call it inside ``quiet()``.

    With a ``window``, only what the latest ``window`` weighted layers need is kept. Once more than ``budget``
    bytes are held, everything is let go, and only the count goes on.
    """

    def __init__(
        self, trace: Trace | None = None, window: int | None = None, budget: float = math.inf
    ) -> None:
        self.trace = trace or Trace()
        self.memory = Memory()
        self.patterns = Patterns()
        self.log: CallLog | None = None
        """What a tape needs to know of the pass, as long as one can be made."""
        self.function = ""
        """The torch function that is running, if any."""
        self.function_start = 0
        self.convolution_start: int | None = None
        """The first step of the convolution module that is running, if any."""
        self.exported: Value | None = None
        """The latest value that the model handed to NumPy or to Python lists."""
        self.shared: list[Tensor] = []
        """The model's arguments that all samples share, which are constants."""
        self.arrays: list[np.ndarray] = []
        """The model's arguments, if they are NumPy arrays. The tensors that it makes of them are the inputs."""
        self.overflowed = False
        self._several_inputs = False
        """If so, they may be graphs or a list, whose samples are found from the inputs' content."""
        self._window, self._budget = window, budget
        self._weighted: list[int] = []
        self._last_use: dict[Value, int] = {}
        for step in self.trace.steps:
            self.patterns.note(step)

    @property
    def keeps_nothing(self) -> bool:
        """Whether only the steps are wanted. A trace that has overflowed still counts what it would hold."""
        return self._window == 0 and not self.overflowed

    def value(self, tensor: Any) -> Value | None:
        """What ``tensor`` holds now, or ``None`` for a constant."""
        block = self.memory.find(tensor) if isinstance(tensor, Tensor) else None
        if block is None or not block.writes:
            return None
        reference, value = block.views.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor:
            value = self.from_storage(tensor, block)
            block.bind(tensor, value)
        return value

    def from_storage(self, tensor: Tensor, block: Block) -> Value | None:
        """Work out a tensor's value from the writes to its storage, as after a write through another view."""
        place = place_of(tensor)
        latest, value = block.writes[-1]
        if place == latest:
            return value
        if not tensor.numel():
            return None
        if any(each.dtype != place.dtype for each, _ in block.writes):
            cause = "memory is read as another dtype than it was written in"
            return self.add("unsupported", "view", [v for _, v in block.writes if v], tensor, cause=cause)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        cells = torch.full((size,), -1, device=tensor.device)
        spans, total = [], 0
        for written, value in block.writes:
            count = math.prod(written.shape)
            numbers = torch.arange(total, total + count, device=tensor.device).view(written.shape)
            distinct = tuple(slice(None) if stride else slice(1) for stride in written.strides)
            written.within(cells)[distinct] = numbers[distinct] if value else -1
            if value:
                spans.append((total, written, value))
                total += count
        index = place.within(cells).contiguous()
        sources: list[Value] = []
        renumbered = index.clone()
        for start, written, value in spans:
            if (mine := (index >= start) & (index < start + value.size)).any():
                renumbered[mine] -= start - sum(each.size for each in sources)
                self.use(value, written.within(tensor))
                sources.append(value)
        if len(sources) == 1 and renumbered.view(-1).equal(
            torch.arange(sources[0].size, device=index.device)
        ):
            return self.add("reshape", "assign", sources, tensor)
        return self.add("gather", "assign", sources, tensor, index=renumbered) if sources else None

    def add_input(self, tensor: Tensor, **known: Any) -> None:
        self._several_inputs |= bool(self.trace.steps or known)
        value = self.add("input", "input", [], tensor, **known)
        self.bind(tensor, value, written=True)
        self.use(value, tensor)

    def use(self, value: Value, tensor: Tensor, dense: bool = False) -> None:
        """See that a rule will be able to read ``value``, which ``tensor`` holds: all of it if ``dense``."""
        holders = None if dense and value.data is None else value.holders()
        if holders is None:
            value.data = self.memory.hold(tensor)
        for holder in holders or (value,):
            self._last_use[holder] = len(self.trace.steps)

    def add(
        self,
        kind: str,
        op: str,
        inputs: Sequence[Value],
        output: Tensor,
        axes: list[list[int | None]] | None = None,
        **args: Any,
    ) -> Value:
        """Append a step, and give the value that it makes."""
        steps = self.trace.steps
        value = Value(place_of(output).shape, output.dtype)
        step = Step(kind, op, tuple(inputs), value, args, axes, index=len(steps))
        steps.append(step)
        self.patterns.note(step)
        if self.memory.bytes_held > self._budget:
            self.overflowed, self._window = True, 0
        if self._window == 0:
            self._release_before(step.index)
        elif self._window and step.weighted and not self._is_repeat(step):
            self._weighted.append(step.index)
            if len(self._weighted) >= self._window:
                self._release_before(self._weighted[-self._window])
        return value

    def _is_repeat(self, step: Step) -> bool:
        """Whether it is a later time step of a recurrent layer that has been counted."""
        earlier = (self.trace.steps[index] for index in self._weighted)
        return "part" in step.args and any(each.args["weight"] is step.args["weight"] for each in earlier)

    def bind(self, tensor: Tensor, value: Value | None, written: bool = False) -> None:
        """Note that ``tensor`` holds ``value``, as a new view or because its elements were ``written``."""
        block = self.memory.block(tensor)
        if written or not block.writes:
            block.write(tensor, value)
        else:
            block.bind(tensor, value)

    def _release_before(self, index: int) -> None:
        for value in [value for value, used in self._last_use.items() if used < index]:
            if value.step.kind != "input" or (value.dtype.is_floating_point and not self._several_inputs):
                value.data = None
            del self._last_use[value]
        for step in self.trace.steps[self.trace.complete_from : index]:
            if step.kind in _LARGE_ARGUMENTS:
                step.args = {}
        self.trace.complete_from = index
        if not self.overflowed:
            self.memory.bytes_held = sum(each.size * each.dtype.itemsize for each in self._last_use)
