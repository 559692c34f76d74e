"""Tensors whose memory the model has shared with NumPy, which can write to it without any op."""

import torch
from torch import Tensor

from effpath.capture.tracer import Tracer


class SharedWithNumpy:
    """Remembers what each shared tensor held, so that a change is not taken for the old neurons."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.tensors: dict[int, list[tuple[Tensor, Tensor]]] = {}
        """By storage: each shared tensor, and a copy of it."""

    def share(self, tensor: Tensor) -> None:
        self._tracer.memory.protect(tensor)
        self.tensors.setdefault(id(self._tracer.memory.block(tensor)), []).append((tensor, tensor.clone()))

    def forget(self, tensor: Tensor) -> None:
        """An op is about to write to ``tensor``, which the trace follows by itself."""
        self.tensors.pop(id(self._tracer.memory.find(tensor)), None)

    def check(self, operands: list[Tensor]) -> None:
        """Before ``operands`` are read, mark what has changed in their storages as having no rule."""
        tracer = self._tracer
        for operand in operands if tracer.exported else ():
            for tensor, before in self.tensors.get(id(tracer.memory.find(operand)), ()):
                if not torch.allclose(tensor, before, 0, 0, equal_nan=True):
                    cause = "a tensor was overwritten through NumPy"
                    tracer.bind(tensor, tracer.add("unsupported", "numpy", [], tensor, cause=cause), True)
                    self.forget(tensor)
