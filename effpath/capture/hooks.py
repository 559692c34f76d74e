"""The forward hooks on a model. All observers of one model share one set, and so one trace."""

from __future__ import annotations

import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.names import module_names, unwrap
from effpath.capture.tracer import Tracer, quiet
from effpath.core.errors import UnsupportedError

_hooked: dict[nn.Module, ModelHooks] = {}


@contextmanager
def observing(model: nn.Module, observer: Observer) -> Iterator[ModelHooks]:
    """Show ``observer`` every forward pass of ``model`` inside the block, and leave no hook behind."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    model = unwrap(model)
    hooks = _hooked.get(model) or ModelHooks(model)
    _hooked[model] = hooks
    hooks.observers.append(observer)
    try:
        yield hooks
    finally:
        hooks.observers.remove(observer)
        hooks.abandon()  # torch calls no hook after Ctrl-C
        if not hooks.observers:
            _hooked.pop(model).remove()


class ModelHooks:
    """Starts a ``ForwardPass`` when the model is called, and tells it of each module call."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.paths = model, module_names(model)
        self.observers: list[Observer] = []
        self._active: list[Observer] = []
        self._forward: ForwardPass | None = None
        self._caller: FrameType | None = None
        self._refusal: UnsupportedError | None = None
        self._undo = ExitStack()
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in self.paths:
            self._undo.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
            self._undo.enter_context(module.register_forward_hook(self._after, always_call=True))

    def remove(self) -> None:
        self._undo.close()

    def abandon(self) -> None:
        if self._forward is not None and self._forward.thread == threading.get_ident():
            self._forward.stop()
            self._forward = self._caller = None

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.paths or (torch._C._current_graph_task_id() != -1 and self._forward is None):
            return None  # checkpointing runs layers again during backward()
        if getattr(module, "_is_replica", False) or (
            self._forward and self._forward.thread != threading.get_ident()
        ):
            self._refusal = UnsupportedError(
                f"Layer {self.paths.get(module, type(module).__name__)!r} runs in another thread, where ops "
                "cannot be traced. Run the model in one thread: for DataParallel on several GPUs, call "
                "model.module or use DistributedDataParallel."
            )
            raise self._refusal
        if module is self.model and self._forward and not _on_stack(self._caller):
            self.abandon()  # Ctrl-C ended the last pass, and was caught inside the block
        if module not in self.paths:
            return None  # a shallow copy shares its original's hooks
        if self._forward is None:
            if module is not self.model:
                message = "was called outside a call of the model, so effpath passes over it. Call model(x)"
                warnings.warn(f"Layer {self.paths[module]!r} {message}, not model.forward(x).", stacklevel=2)
                return None
            args, kwargs = self._begin(args, kwargs)
            self._caller, self._refusal = sys._getframe(1), None
        assert self._forward is not None
        call = self._forward.enter_module(module, args, kwargs)
        return call.args, call.kwargs

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        owners = [each for each in self.observers if each.takes_over][-1:]
        self._active = [each for each in self.observers if each.edits or not owners or each in owners]
        call = Call("", self.model, None, args, kwargs, 0)
        for observer in self._active:
            observer.prepare(call)
        tracer = next(filter(None, (each.tracer() for each in self._active)), None) or Tracer(window=0)
        self._forward = ForwardPass(tracer, self.paths, self._active)
        with quiet():
            self._forward.bind_inputs((call.args, call.kwargs))
        self._forward.start()
        return call.args, call.kwargs

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        forward = self._forward
        if forward is None or forward.thread != threading.get_ident():
            return None
        calls = forward.open_calls
        if not calls or calls[-1].module is not module:
            return None
        try:
            if output is None and sys.exception() is not None:
                calls.pop()
                return None
            output = forward.leave_module(output)
            if self._refusal and not calls:  # the other thread's error may have died with it
                raise self._refusal
        finally:
            if not calls:
                self.abandon()
        if not calls:
            for observer in self._active:
                observer.finish(forward, output)
        return output

    def __getstate__(self) -> dict[str, Any]:
        """A model that is copied or pickled inside the block takes its hooks along. There they do nothing."""
        return {"paths": {}, "_forward": None}


def _on_stack(frame: FrameType | None) -> bool:
    return any(each is frame for each, _ in traceback.walk_stack(sys._getframe()))
