"""Holding Ctrl-C back where it would leave a model, torch or a file half changed."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def stack() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class Interrupts:
    """While it is entered, a Ctrl-C that lands where ``must_wait()`` holds is kept for ``deliver`` or the exit.

    A second one gets through at once, unless ``always``.
    """

    def __init__(self, must_wait: Callable[[], bool], always: bool = False) -> None:
        self._must_wait, self._always = must_wait, always
        self._handler: Any = None
        self.held = False

    def __enter__(self) -> Interrupts:
        self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        ours = signal.getsignal(signal.SIGINT) == self._receive
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._handler)
        self._must_wait = lambda: False  # it may refer to its owner, and keep that from being freed
        self.deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.held = (self._always or not self.held) and self._must_wait()
        if not self.held:
            self._handler(number, frame)

    def deliver(self) -> None:
        if self.held:
            self.held = False
            self._handler(signal.SIGINT, None)


def uninterrupted() -> Interrupts:
    """Hold back Ctrl-C until the block ends."""
    return Interrupts(lambda: True, always=True)


def guarded(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """``contextlib.contextmanager`` for a block that must undo what it did, such as hooking a model.

    Ctrl-C stops the block's body at once, but waits for the code before and after the ``yield``. A ``finally``
    alone is not enough, since the interrupt may land on the way to it or inside it.
    """
    plain = contextmanager(function)

    @wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Guard(lambda: plain(*args, **kwargs))

    return guard


class _Guard(AbstractContextManager, ContextDecorator):
    def __init__(self, new_block: Callable[[], AbstractContextManager]) -> None:
        self._new_block, self._block = new_block, new_block()

    def _recreate_cm(self) -> _Guard:  # for each call of a function that it decorates
        return _Guard(self._new_block)

    def _is_entering_or_leaving(self) -> bool:
        for frame in stack():
            if frame.f_code is threading.Condition.wait.__code__:  # another thread may take any time
                return False
            if frame.f_code in _SWITCHING and frame.f_locals["self"] is self:
                return True
        return False

    def __enter__(self) -> Any:
        self._interrupts = Interrupts(self._is_entering_or_leaving)
        self._interrupts.__enter__()
        leave: Callable[..., Any] = self._interrupts.__exit__
        try:
            value = self._block.__enter__()
            leave = self.__exit__
            if self._interrupts.held:  # Python looks for signals at calls, so none may follow this test
                self._interrupts.deliver()
        except BaseException:
            leave(*sys.exc_info())
            raise
        return value

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self._block.__exit__(*error)
        finally:
            self._interrupts.__exit__()


_SWITCHING = _Guard.__enter__.__code__, _Guard.__exit__.__code__
