"""What happens during ``backward()`` for one recorded batch: gradients gather, callbacks run, the walk goes on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from effpath.capture.gradients import GradientHooks, Receiver
from effpath.recording.calls import RecordedCall, tensor_name
from effpath.walk.collect import Collector

if TYPE_CHECKING:
    from effpath.recording.recorder import Recorder


class Backward:
    """One batch's side of every backward pass through it. The batch's graph keeps it alive."""

    def __init__(self, recorder: Recorder, number: int) -> None:
        self._recorder, self.number = recorder, number
        self.hooks = GradientHooks(self._reached)
        self.calls: list[tuple[int, str, dict[str, int]]] = []
        """In forward order: the last autograd node that each call waits for, its name, and its parameters' ids."""
        self.collector: Collector | None = None
        self.finish_walk: Callable[[], None] = lambda: None
        self._task = -1
        self._waiting: list[tuple[int, str, dict[str, int]]] = []
        self._gradients: dict[str, Tensor] = {}
        self._touched: set[str] = set()

    def close(self) -> None:
        """The batch is no longer the latest. Its gradients may still come, but its walk is over."""
        self.hooks.release_leaves()
        self.collector, self.finish_walk = None, lambda: None

    def receiver(self, call: str, field: str, which: int) -> Receiver:
        """Shares of an input's gradient add up. For an output, the last to arrive is the whole."""
        return partial(self._receive, call, tensor_name(call, field, which), field == "grad_input")

    def _receive(self, call: str, name: str, add: bool, gradient: Tensor) -> None:
        self._touched.add(call)
        self._gradients[name] = (
            self._gradients[name] + gradient if add and name in self._gradients else gradient.clone()
        )

    def walk_to(self, step: int, _: Tensor) -> None:
        """Autograd is passing the op that made this step, so all its consumers have had their turn."""
        if self.collector is not None:
            self.collector.back_to(step)

    def _reached(self, number: int) -> bool:
        """Autograd is at node ``number``, so every call that began after that node is complete."""
        if not self._recorder.open or self.number >= self._recorder.run._count:
            return False
        if self._task != (task := torch._C._current_graph_task_id()):
            self._task, self._waiting, self._gradients, self._touched = task, list(self.calls), {}, set()
            torch.autograd.Variable._execution_engine.queue_callback(self._end)
        self._complete_calls(number)
        return True

    def _complete_calls(self, number: int) -> None:
        recorder = self._recorder
        while self._waiting and self._waiting[-1][0] > number:
            _, name, parameters = self._waiting.pop()
            if name in self._touched and recorder.on_backward:
                self._take_parameters(name, parameters)
                recorder.on_backward(
                    RecordedCall(recorder.run, name, [recorder.run.batches[self.number]], self._gradients)
                )

    def _take_parameters(self, call: str, parameters: dict[str, int]) -> None:
        arrived = self._recorder.parameter_gradients(self._task)
        for name, key in parameters.items():
            if key in arrived:
                self._gradients[tensor_name(call, "grad_parameters", name)] = arrived[key]

    def _end(self) -> None:
        self._complete_calls(-1)
        for _, name, parameters in self.calls:
            if name in self._touched:
                self._take_parameters(name, parameters)
        gradients, self._gradients = self._gradients, {}
        self._recorder.keep_gradients(self.number, gradients, self._task)
        self.finish_walk()  # frozen layers have no nodes, so the replay takes the rest
