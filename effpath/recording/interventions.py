"""``intervene``: replacing a layer's input, output or gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.hooks import observing
from effpath.capture.tracer import quiet
from effpath.core.structure import map_once, tensors
from effpath.recording.choice import Choice, Selectors, input_of

Replacement = Tensor | Callable[[Any], Any] | None


@contextmanager
def intervene(
    model: nn.Module,
    layers: Selectors,
    *,
    input: Replacement = None,
    output: Replacement = None,
    grad_input: Replacement = None,
    grad_output: Replacement = None,
) -> Iterator[None]:
    """Inside the block, replace what passes through some layers. ``record`` and ``extract`` see the change.

    Each replacement is a tensor, or a function from the old value to the new. ``input`` and ``output`` have
    the structure that a recording shows. Gradients are replaced one tensor at a time, in a ``backward()``
    inside the block, and ``grad_input`` is only the share that flows through the layer.
    """
    if all(each is None for each in (input, output, grad_input, grad_output)):
        raise TypeError("Say what to replace: input=, output=, grad_input= or grad_output=.")
    observer = _Intervention(
        {"input": input, "output": output, "grad_input": grad_input, "grad_output": grad_output}
    )
    with observing(model, observer) as hooks:
        observer.choice = Choice(layers, hooks.paths)
        try:
            yield
        finally:
            observer.active = False
    observer.choice.warn_of_unmet()


class _Intervention(Observer):
    edits = True
    choice: Choice

    def __init__(self, replacements: dict[str, Replacement]) -> None:
        self._replacements = replacements
        self.active = True

    def wants(self, call: Call) -> bool:
        return call in self.choice

    def enter(self, forward: ForwardPass, call: Call) -> None:
        with quiet():
            old, keys = input_of(call, forward.tracer.value) if call.module is None else input_of(call)
        new = self._edited(call.name, "input", old)
        if new is not old:
            by_key = (
                {keys[0]: new}
                if len(keys) == 1
                else new
                if isinstance(old, dict)
                else dict(zip(keys, new, strict=True))
            )
            call.args = tuple(by_key.get(i, each) for i, each in enumerate(call.args))
            call.kwargs = {name: by_key.get(name, each) for name, each in call.kwargs.items()}

    def leave(self, forward: ForwardPass, call: Call) -> None:
        if tensors(call.output):
            call.output = self._edited(call.name, "output", call.output)

    def _edited(self, layer: str, what: str, value: Any) -> Any:
        if self._replacements[what] is not None:
            value = self._replaced(layer, what, value)
        if self._replacements[f"grad_{what}"] is None or not torch.is_grad_enabled():
            return value
        if not any(each.requires_grad for each in tensors(value)):
            raise ValueError(f"The {what} of layer {layer!r} needs no gradient, so there is none to replace.")

        def hooked(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            own = tensor.clone()  # a node of its own, which no other consumer shares and no in-place op skips
            own.register_hook(lambda g: self._replaced(layer, f"grad_{what}", g) if self.active else None)
            return own

        return map_once(hooked, value)

    def _replaced(self, layer: str, what: str, old: Any) -> Any:
        replacement = self._replacements[what]
        if callable(replacement):
            if (new := replacement(old)) is None:
                raise ValueError(
                    f"The function for the {what} of layer {layer!r} returned None, not a new value."
                )
            return new
        if not isinstance(old, Tensor):
            raise ValueError(
                f"The {what} of layer {layer!r} is a {type(old).__name__}: replace it with a function."
            )
        try:
            return torch.as_tensor(replacement).to(old).expand_as(old).clone()  # the model may overwrite it
        except RuntimeError as error:
            raise ValueError(
                f"The replacement does not fit the {what} of layer {layer!r}: {error}"
            ) from error
