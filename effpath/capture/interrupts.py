"""Letting Ctrl-C through only where a traced pass can be left cleanly.

Tracing switches torch's modes and dispatch keys on and off for every op. An interrupt between the two halves of
such a switch would leave torch in that state for the rest of the process.
"""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class Interrupts:
    """While it is entered, a Ctrl-C that lands in the tracing below ``caller`` waits for ``deliver``.

    One that lands in the model's own code is not held, and nor is a second one.
    """

    def __init__(self, caller: FrameType) -> None:
        self._caller = caller
        self._handler: Any = None
        self._held = False

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.getsignal(signal.SIGINT)
            if callable(self._handler):
                signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None and signal.getsignal(signal.SIGINT) == self._receive:
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._held = not self._held and self._in_tracing(frame)
        if not self._held:
            self._handler(number, frame)

    def _in_tracing(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._caller:
            if frame.f_globals.get("__name__", "").startswith(("effpath.", "torch.overrides")):
                return True
            frame = frame.f_back
        return False

    def deliver(self) -> None:
        if self._held:
            self._held = False
            self._handler(signal.SIGINT, None)
