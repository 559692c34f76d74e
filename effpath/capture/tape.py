"""Running a model again without tracing it again.

A trace's steps, names and layout depend only on the torch calls that the model makes, on which tensors go where,
and on their shapes. A ``Tape`` has all that from a traced pass. A later pass runs under a light function mode, which
checks each call against the tape and takes the tensors that the trace holds. If all agrees, they take the place
of the old ones. If anything differs, the caller traces anew.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from effpath.capture.call_log import (
    OUTSIDE,
    CallLog,
    HeldStorage,
    Recipe,
    Slots,
    TensorRole,
    forms,
    module_event,
    signature,
)
from effpath.capture.forward import METADATA, OPENED, name_of
from effpath.capture.hooks import in_tracing, uncompiled
from effpath.capture.inputs import ModelInputs
from effpath.capture.user_rules import USER_RULES
from effpath.core.interrupts import Interrupts, guarded
from effpath.core.structure import tensors
from effpath.trace import Step, Trace, Value
from effpath.trace.graph import ancestors

Around = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Runs a function on its arguments and keywords, and gives the output that the model goes on with."""
_KINDS = frozenset(
    "input embedding reshape view concatenate gather where max_pool affine activation add product linear mix "  # noqa: SIM905
    "bilinear reduce spread convolution resample attention unsupported".split()
)
"""The steps whose lowerings say what they read of a tensor's content, by ``Op.computed`` and ``Op.fixed``."""
_MOST_BYTES = 16 << 20
"""Of indices and the like, which stay in memory between calls."""


class ModelState:
    """A model's modules, and the identity of all that they hold. It shows most edits before the model is run."""

    def __init__(self, model: nn.Module) -> None:
        self.modules, self.identities = [model], list[Any]()
        torch_module = sys.modules[nn.Module.__module__]
        self.hooked = bool(USER_RULES or torch_module._global_forward_hooks)
        self.hooked |= bool(torch_module._global_forward_pre_hooks)
        seen = {id(model)}
        for module in self.modules:
            own = vars(module)
            if not isinstance(parts := own.get("_modules"), dict):  # TorchScript, which the trace refuses
                continue
            self.hooked |= bool(own["_forward_hooks"] or own["_forward_pre_hooks"])
            held = *own.values(), *parts.values(), *own["_parameters"].values(), *own["_buffers"].values()
            self.identities.append((id(type(module)), *parts, *map(id, held)))
            for part in parts.values():
                if part is not None and id(part) not in seen:
                    seen.add(id(part))
                    self.modules.append(part)


@dataclass(slots=True)
class _Call:
    function: Any
    signature: list[Any]
    forms: list[Any]
    ops: list[Any] | None = None
    """The ATen ops inside it, where one of their outputs is taken."""
    before: list[tuple[int, int]] = field(default_factory=list)
    """The arguments to take: each one's position, and its number among the tape's tensors."""
    copies: list[int] = field(default_factory=list)
    """The tape's tensors that this call is about to overwrite."""
    after: list[tuple[TensorRole, int, int]] = field(default_factory=list)


class _NotRepeatable(Exception):
    """The trace holds something that a later pass could not get without being traced."""


class Tape:
    """Make one with ``Tape.of``. ``play`` fills its trace with a new pass's tensors, and ``release`` frees them."""

    @staticmethod
    def of(log: CallLog, trace: Trace, ends: Iterable[Value]) -> Tape | None:
        """The tape that fills the steps which a path from ``ends`` can reach, if the pass can be repeated."""
        if not log.repeatable or any(step.kind not in _KINDS for step in trace.steps):
            return None
        try:
            return Tape(log, trace, list(ends))
        except _NotRepeatable:
            return None

    def __init__(self, log: CallLog, trace: Trace, ends: list[Value]) -> None:
        self.trace, self.modules, self.scores = trace, log.modules, log.scores
        self.calls = [_Call(each.function, each.signature, each.forms) for each in log.calls]
        self._outside = log.outside
        self._outside_forms = _outside_forms([each() for each in log.outside])
        self._tensors: list[Tensor | None] = []
        """The fixed ones. A pass takes most of the others, and ``_recipes`` make the rest of those."""
        self._recipes: list[tuple[int, Callable[..., Any], list[Any], int]] = []
        numbers: dict[int, int] = {}
        number_of = partial(self._number, log, numbers)
        self._read = [(number_of(held), content) for held, content in log.read]
        self._places: list[tuple[dict[str, Any], str, int]] = []
        needed = {*ancestors(trace.steps, ends), *(each.step for each in trace.inputs)}
        self._unneeded: list[tuple[dict[str, Any], str]] = []
        for step in trace.steps:
            for holder, key, item in _tensor_fields(step):
                if step in needed and isinstance(item, Tensor):
                    self._places.append((holder, key, number_of(item)))
                elif step in needed or (
                    step.kind == "gather" and key == "index"
                ):  # samples and tokens follow it
                    _require(all(log.origins.get(each, False) is None for each in tensors(item)))
                    self._tensors += tensors(item)
                else:
                    self._unneeded.append((holder, key))
        kept = [*filter(torch.is_tensor, self._tensors), *(content for _, content in self._read)]
        _require(self._outside_forms is not None and sum(each.nbytes for each in kept) <= _MOST_BYTES)

    def _number(self, log: CallLog, numbers: dict[int, int], tensor: Tensor) -> int:
        """A tensor's number among the tape's, with the orders by which a later pass gets its like."""
        if id(tensor) not in numbers:
            _require(tensor in log.origins)
            origin = log.origins[tensor]
            number = numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor if origin is None else None)
            if isinstance(origin, Recipe):
                args = [
                    _TapeTensor(self._number(log, numbers, each)) if isinstance(each, Tensor) else each
                    for each in origin.args
                ]
                self._recipes.append((number, origin.function, args, origin.position))
            elif origin is not None:
                self._take(log, origin, number)
        return numbers[id(tensor)]

    def _take(self, log: CallLog, held: HeldStorage, number: int) -> None:
        """Take it from any tensor that shares its storage, before that is overwritten."""
        copy, place = held.copied_before, held.place
        sightings = [
            each
            for each in log.sightings.get(held.block, ())
            if each.place.dtype == place.dtype
            and (copy is None or (each.call, each.side) <= (copy, TensorRole.ARGUMENT))
        ]
        _require(sightings)
        seen = min(sightings, key=lambda each: (each.side is TensorRole.INNER, each.place != place))
        call = self.calls[seen.call]
        if seen.side is TensorRole.ARGUMENT:
            call.before.append((seen.position, number))
        else:
            call.after.append((seen.side, seen.position, number))
        if seen.side is TensorRole.INNER:
            call.ops = log.calls[seen.call].ops
        if copy is not None:
            _require(seen.place == place)
            self.calls[copy].copies.append(number)
        elif seen.place != place:
            self._recipes.append((number, place.within, [_TapeTensor(number)], 0))

    def play(
        self,
        state: ModelState,
        inputs: ModelInputs,
        scores: Callable[[Any], Any] | None,
        around: Mapping[int, Around],
    ) -> bool | None:
        """Run the model inside ``evaluating``, and say whether the trace now holds that pass.

        ``None`` means that the model was not run, since its tensors are no longer those of the tape.
        ``scores`` picks the tensor that the trace's scores were from the output. ``around`` runs some calls, by
        their numbers. Number 0 is given the inputs.
        """
        outside = [each() for each in self._outside]
        if _outside_forms(outside) != self._outside_forms:
            return None
        model, random = state.modules[0], torch.get_rng_state()
        args, kwargs = fresh = inputs.fresh_for(model)
        if 0 in around:
            around[0](lambda *given: given, tuple(tensors(fresh)), {})
        slots = {id(t): (OUTSIDE, i) for i, t in enumerate(outside)}
        player = _Player(self, list(self._tensors), slots, around)
        player.gave(self.calls[0], tensors(fresh))
        hooked = {event[0] for event in self.modules}
        with player.following([each for each in state.modules if id(each) in hooked], sys._getframe()):
            output = model(*args, **kwargs)
            player.returned = True
            picked = player.slots.get(id(scores(output))) if scores and player.agrees else None
        complete = player.agrees and player.count == len(self.calls) and player.modules == self.modules
        if complete and picked == self.scores and self._fill(player.tensors):
            return True
        torch.set_rng_state(random)  # the pass that is traced draws what this one drew
        return False

    def _fill(self, found: list[Any]) -> bool:
        results: dict[Any, list[Tensor]] = {}
        for number, function, args, position in self._recipes:
            if (call := (function, *args)) not in results:
                results[call] = tensors(
                    function(*(found[a.number] if type(a) is _TapeTensor else a for a in args))
                )
            found[number] = results[call][position]
        if not all(found[number].equal(content) for number, content in self._read):
            return False
        for holder, key, number in self._places:
            holder[key] = found[number]
        return True

    def release(self) -> None:
        """Free the tensors of the pass, and keep the steps."""
        for holder, key, _ in self._places:
            holder[key] = None
        while self._unneeded:
            holder, key = self._unneeded.pop()
            holder[key] = None
        for step in self.trace.steps:
            step.output.forget_read()


@dataclass(frozen=True)
class _TapeTensor:
    """Stands for one of a tape's tensors among a recipe's arguments."""

    number: int


def _require(condition: Any) -> None:
    if not condition:
        raise _NotRepeatable


def _tensor_fields(step: Step) -> Iterator[tuple[dict[str, Any], str, Any]]:
    if step.output.data is not None:
        yield vars(step.output), "data", step.output.data
    yield from ((step.args, key, item) for key, item in step.args.items() if tensors(item))


def _outside_forms(outside: list[Any]) -> list[Any] | None:
    """Their content may change. Their addresses tell which of them share a storage."""
    if any(each is None for each in outside):
        return None
    return [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in outside]


class _Player(TorchFunctionMode):
    """Checks a pass against a tape. From the first difference on, it only lets the model finish."""

    def __init__(self, tape: Tape, fixed: list[Any], slots: Slots, around: Mapping[int, Around]) -> None:
        super().__init__()
        self._around = around
        self._calls, self._thread = tape.calls, threading.get_ident()
        self.tensors, self.slots = fixed, slots
        self.agrees, self.returned, self.count = True, False, 0
        self.modules: list[Any] = []

    @guarded
    def following(self, modules: list[nn.Module], caller: FrameType) -> Iterator[None]:
        """Hooks are put straight into torch's tables, since handles would cost more than the checks."""
        with ExitStack() as undo:
            self._interrupts = undo.enter_context(Interrupts(partial(in_tracing, caller)))
            undo.enter_context(uncompiled())
            key, hook = -id(self), self._module_event
            try:
                for module in modules:
                    module._forward_pre_hooks[key] = module._forward_hooks[key] = hook
                with self:
                    yield
            finally:
                for module in modules:
                    module._forward_pre_hooks.pop(key, None)
                    module._forward_hooks.pop(key, None)

    def _module_event(self, module: nn.Module, _: Any, *output: Any) -> None:
        if threading.get_ident() != self._thread:
            self.agrees = False
        elif not self.returned:
            self.modules.append(module_event(module, output, self.count, self.slots))
            self._interrupts.deliver()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in OPENED:  # even after a difference, so that the result is that of a traced pass
            with self:
                return OPENED[func](*args, **kwargs)
        if not self.agrees or name_of(func) in METADATA:
            return func(*args, **kwargs)
        given: list[Tensor] = []
        parts = signature((*args, *kwargs, *kwargs.values()) if kwargs else args, self.slots, given)
        call = self._calls[self.count % len(self._calls)]  # past the end, it meets that of the inputs
        if func != call.function or parts != call.signature:
            self.agrees = False
            return func(*args, **kwargs)
        for position, number in call.before:
            self.tensors[number] = given[position].data
        for number in call.copies:
            self.tensors[number] = self.tensors[number].clone()
        if call.ops is None:
            around = self._around.get(self.count)
            result = func(*args, **kwargs) if around is None else around(func, args, kwargs)
            self.gave(call, [result] if type(result) is Tensor else tensors(result))
        else:
            with _InnerOps() as inner:
                result = func(*args, **kwargs)
            self.agrees = inner.ops == call.ops
            self.gave(call, tensors(result), inner.outputs)
        return result

    def gave(self, call: _Call, outputs: list[Tensor], inner: Any = None) -> None:
        if self.agrees and forms(outputs, self.count, self.slots) == call.forms:
            for side, position, number in call.after:
                self.tensors[number] = (outputs if side is TensorRole.OUTPUT else inner)[position].data
            self.count += 1
        else:
            self.agrees = False


class _InnerOps(TorchDispatchMode):
    """Collects the ATen ops of one call, and their outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []
        self.outputs: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.ops.append(func)
        self.outputs += tensors(result)
        return result
