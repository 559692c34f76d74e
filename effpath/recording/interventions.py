"""``intervene``: replacing a layer's input, output or gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from effpath.capture.forward import Call, ForwardPass, Observer
from effpath.capture.gradients import backward_number
from effpath.capture.hooks import observing
from effpath.capture.names import module_names, unwrap
from effpath.capture.tracer import quiet
from effpath.core.errors import UnsupportedError
from effpath.core.interrupts import guarded
from effpath.core.structure import map_once, tensors
from effpath.recording.layer_choice import Choice, Selectors, input_of

Replacement = Tensor | Callable[[Any], Any] | None


@guarded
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
    replacements = {"input": input, "output": output, "grad_input": grad_input, "grad_output": grad_output}
    if all(each is None for each in replacements.values()):
        raise TypeError("Say what to replace: input=, output=, grad_input= or grad_output=.")
    choice = Choice(layers, module_names(unwrap(model)))
    observer = _Intervention(choice, replacements)
    with observing(model, observer, parts=True):
        try:
            yield
        finally:
            observer.active = False
    choice.warn_of_unmet(stacklevel=5)


class _Intervention(Observer):
    edits = True

    def __init__(self, choice: Choice, replacements: dict[str, Replacement]) -> None:
        self._choice, self._replacements = choice, replacements
        self.active = True

    def wants(self, call: Call) -> bool:
        if backward_number() != -1 and self._choice.counts_calls_of(call):
            raise UnsupportedError(
                f"A checkpoint runs layer {call.name!r} again during backward(), where its calls cannot be told "
                "apart by number. Intervene in all of its calls, or turn checkpointing off."
            )
        return call in self._choice

    def enter(self, forward: ForwardPass, call: Call) -> None:
        with quiet():
            old, keys = input_of(call, forward.tracer.value) if call.module is None else input_of(call)
        new = self._edited(call.name, "input", old)
        if new is not old or isinstance(old, dict):  # a function may change the dictionary that it is given
            by_key = _by_argument(call.name, old, new, keys)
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
            given = torch.as_tensor(replacement)
            new = given.to(old)
            if not (old.is_floating_point() or old.is_complex() or new.to(given).equal(given)):
                raise ValueError(f"its values cannot be held as {old.dtype}")
            return new.expand_as(old).clone()  # the model may overwrite it
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The replacement does not fit the {what} of layer {layer!r}: {error}"
            ) from error


def _by_argument(layer: str, old: Any, new: Any, keys: list[int | str]) -> dict[int | str, Any]:
    """A new ``input`` by position and keyword. A dictionary may leave out what stays as it is."""
    if len(keys) == 1:
        return {keys[0]: new}
    if isinstance(old, dict) and isinstance(new, dict) and set(new) <= set(keys):
        return new
    if isinstance(old, tuple) and isinstance(new, tuple | list) and len(new) == len(keys):
        return dict(zip(keys, new))
    form = f"a dictionary with the keys {keys}" if isinstance(old, dict) else f"a tuple of {len(keys)}"
    raise ValueError(f"The input of layer {layer!r} is {form}, and its replacement must be one too.")
