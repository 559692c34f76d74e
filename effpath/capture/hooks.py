"""The forward hooks on a model. All observers of one model share one set, and so one trace."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.gradients import backward_number
from effpath.capture.names import module_names, unwrap
from effpath.capture.threads import calling, in_own_work
from effpath.capture.tracer import Tracer, quiet
from effpath.core.errors import UnsupportedError
from effpath.core.interrupts import Interrupts, guarded, stack

_TRACING = ("effpath.capture.", "torch.overrides")
_hooked: dict[nn.Module, ModelHooks] = {}
_hooking = threading.RLock()
_uncompiled, _uncompiling = ExitStack(), list[None]()


@guarded
def observing(model: nn.Module, observer: Observer, parts: bool = False) -> Iterator[ModelHooks]:
    """Show ``observer`` every forward pass of ``model`` inside the block, and leave no hook behind.

    With ``parts``, a submodule that is called outside the model's own ``forward`` makes a pass too.
    """
    model, watcher = unwrap(model), _Watcher(observer, parts)
    with ExitStack() as undo:
        with _hooking:
            hooks = _hooked[model] = _hooked.get(model) or ModelHooks(model)
            hooks.watchers.append(watcher)
            undo.callback(_detach, hooks, watcher)
            undo.callback(hooks.end_pass)  # torch calls no hook after Ctrl-C
        yield hooks


def _detach(hooks: ModelHooks, watcher: _Watcher) -> None:
    with _hooking:
        hooks.watchers.remove(watcher)
        if not hooks.watchers:
            _hooked.pop(hooks.model).remove()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turn ``torch.compile`` off, whose code would skip hooks, until the last thread leaves such a block."""
    with _hooking:
        _uncompiling.append(None)
        if "torch._dynamo" in sys.modules:
            _uncompiled.enter_context(torch.compiler.set_stance("force_eager"))
    try:
        yield
    finally:
        with _hooking:
            _uncompiling.pop()
            if not _uncompiling:
                _uncompiled.close()


@dataclass(eq=False)
class _Watcher:
    observer: Observer
    parts: bool
    thread: int = field(default_factory=threading.get_ident)


@dataclass
class _OpenPass:
    forward: ForwardPass
    observers: list[Observer]
    caller: FrameType
    """Torch's frame that calls the outermost module. Once it is off the stack, the pass is dead."""
    interrupts: Interrupts
    undo: ExitStack
    depth: int
    """How many calls are open while the outermost module is not."""
    returned: bool = False
    refusal: UnsupportedError | None = None


class ModelHooks:
    """Starts a ``ForwardPass`` when the model is called, and tells it of each module call."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.paths = model, module_names(model)
        self.watchers: list[_Watcher] = []
        self._open: _OpenPass | None = None
        self._handles = ExitStack()
        self._handles.enter_context(uncompiled())
        for module in self.paths:
            self._handles.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
            self._handles.enter_context(module.register_forward_hook(self._after, always_call=True))

    def remove(self) -> None:
        self._handles.close()

    def end_pass(self) -> None:
        """Stop tracing this thread's pass, and let other threads have the model."""
        if (current := self._open) and current.forward.thread == threading.get_ident():
            self._open = None
            with current.undo:
                current.forward.stop()

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
        if not self.paths or kwargs is None:  # another thread has just removed this hook
            return None
        self._check_thread(module)
        if self._open and self._open.caller not in stack():
            self.end_pass()  # Ctrl-C ended the last pass, and was caught inside the block
        if module not in self.paths:
            return None  # a shallow copy shares its original's hooks
        if (current := self._open) is None:
            if not (observers := self._observers_of(module)):
                return None
            outermost = Call(self.paths[module], module, None, args, kwargs, 0)
            current = self._begin(outermost, observers, sys._getframe(1))
            args, kwargs = outermost.args, outermost.kwargs
        elif current.returned:
            return None  # an observer's own call, as when scores= applies a head
        call = current.forward.enter_module(module, args, kwargs)
        current.interrupts.deliver()
        return call.args, call.kwargs

    def _check_thread(self, module: nn.Module) -> None:
        current = self._open
        elsewhere = current is not None and current.forward.thread != threading.get_ident()
        if not elsewhere and not getattr(module, "_is_replica", False):
            return
        name = self.paths.get(module, type(module).__name__)
        refusal = UnsupportedError(
            f"{f'Layer {name!r}' if name else 'The model'} runs in another thread, where ops cannot be traced. "
            "Run the model in one thread at a time: for DataParallel on several GPUs, call model.module or use "
            "DistributedDataParallel."
        )
        if current and module is not self.model:  # it may be a piece of the open pass, which then lacks it
            current.refusal = refusal
        raise refusal

    def _observers_of(self, module: nn.Module) -> list[Observer]:
        """Those that follow a pass which begins at ``module``."""
        me, watchers = threading.get_ident(), [each for each in self.watchers if not each.observer.paused]
        recomputing = backward_number() != -1  # checkpointing, during backward()
        if module is not self.model or recomputing:
            hidden = recomputing or in_own_work(module)
            watchers = [each for each in watchers if each.parts and (each.observer.edits or not hidden)]
        elif owners := [each for each in watchers if each.observer.takes_over and each.thread == me]:
            watchers = [each for each in watchers if each.observer.edits or each is owners[-1]]
        if len({each.thread for each in watchers}) > 1:
            raise UnsupportedError(
                "Another thread is inside an effpath.record or effpath.intervene block on this model, whose "
                "hooks act on every thread's calls. Give each thread its own copy.deepcopy(model)."
            )
        return [each.observer for each in watchers]

    def _begin(self, call: Call, observers: list[Observer], caller: FrameType) -> _OpenPass:
        with ExitStack() as undo:
            interrupts = undo.enter_context(Interrupts(partial(in_tracing, caller)))
            undo.enter_context(calling(self.paths))
            for observer in observers:
                observer.prepare(call)
            tracer = next(filter(None, (each.tracer() for each in observers)), None) or Tracer(window=0)
            forward = ForwardPass(tracer, self.paths, observers)
            if call.module is not self.model:  # so that the part's calls are named as they are in the model
                forward.open_calls.append(Call("", self.model, None, (), {}, 0))
            with quiet():
                forward.bind_inputs((call.args, call.kwargs), call.module)
            depth = len(forward.open_calls)
            self._open = _OpenPass(forward, observers, caller, interrupts, undo.pop_all(), depth)
        forward.start()
        return self._open

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        current = self._open
        if current is None or current.returned or current.forward.thread != threading.get_ident():
            return None
        forward, calls = current.forward, current.forward.open_calls
        if len(calls) == current.depth or calls[-1].module is not module:
            return None
        outermost = len(calls) == current.depth + 1
        try:
            if output is None and sys.exception() is not None:
                calls.pop()
                return None
            output = forward.leave_module(output)
            current.interrupts.deliver()
            if outermost:
                self._finish(current, output)
            return output
        finally:
            if outermost:
                self.end_pass()

    def _finish(self, current: _OpenPass, output: Any) -> None:
        if current.refusal:  # the other thread's error may have died with it
            raise current.refusal
        current.returned = True
        current.forward.stop()
        for observer in current.observers:
            observer.finish(current.forward, output)

    def __getstate__(self) -> dict[str, Any]:
        """A model that is copied or pickled inside the block takes its hooks along. There they do nothing."""
        return {"paths": {}, "_open": None}


def in_tracing(caller: FrameType) -> bool:
    """Whether effpath's code is running inside ``caller``, and not only the model's.

    Tracing switches torch's modes on and off for every op. Ctrl-C between the two halves of such a switch would
    leave torch in that state for the rest of the process.
    """
    frames = list(takewhile(lambda frame: frame is not caller, stack()))[1:]
    return any(each.f_globals.get("__name__", "").startswith(_TRACING) for each in frames)
