"""Tracing a call that has a user's rule as one step."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from effpath.capture.lowering.registry import leading_axes
from effpath.capture.names import class_name
from effpath.capture.tracer import Tracer
from effpath.core.errors import UnsupportedError
from effpath.core.structure import map_tensors, tensors
from effpath.trace import Step

USER_RULES: dict[str, Callable[..., Any]] = {}
"""What ``register_rule`` was given, by the name of an op or a module class."""


def rule_key(module: nn.Module) -> str | None:
    """The most specific class of ``module`` that has a user's rule."""
    return next((key for key in map(class_name, type(module).__mro__) if key in USER_RULES), None)


class UserCall:
    """What a user's rule will need, taken before the call can change it."""

    def __init__(
        self, tracer: Tracer, key: str, name: str, module: nn.Module | None, args: Any, kwargs: Any
    ) -> None:
        self._tracer, self._key, self._name = tracer, key, name
        self._inputs = [(v, tracer.memory.hold(t)) for t in tensors((args, kwargs)) if (v := tracer.value(t))]
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        if module is not None:
            attributes = vars(module).items()
            given |= {
                k: v
                for k, v in attributes
                if k[0] != "_" and not isinstance(v, nn.Module) and not callable(v)
            }
            given |= dict(itertools.chain(module.named_parameters(), module.named_buffers()))
        constants = {k: v for k, v in given.items() if not any(map(tracer.value, tensors(v)))}
        self._arguments = map_tensors(tracer.memory.hold, constants)

    def emit(self, result: Any) -> list[Step]:
        """Make the call's output a step of its inputs, in place of the steps inside it."""
        outputs = [each for each in tensors(result) if each.is_floating_point()]
        if not self._inputs or not outputs:
            return []
        if len(outputs) > 1:
            raise UnsupportedError(
                f"Layer {self._name!r} returns {len(outputs)} tensors, and a rule can explain only one. "
                "Register rules for the modules or ops inside it."
            )
        tracer, (output,), inputs = self._tracer, outputs, [value for value, _ in self._inputs]
        for value, held in self._inputs:
            tracer.use(value, held, dense=True)
        axes = leading_axes(inputs, output)
        value = tracer.add(
            "custom", self._key, inputs, output, axes, rule=self._key, arguments=self._arguments
        )
        inner, block = tracer.value(output), tracer.memory.block(output)
        block.writes = [(place, value if each is inner else each) for place, each in block.writes]
        tracer.bind(output, value)
        return [value.step]
