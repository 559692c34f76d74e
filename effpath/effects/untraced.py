"""Patching without tracing again, which on a short text costs several times the pass itself.

A traced pass notes each torch call's place in the order. A later pass finds the calls to edit by that place, and
counts only if it makes the same calls, with the same parameters and shapes.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from effpath.capture.forward import METADATA, OPENED, Call, ForwardPass, name_of
from effpath.capture.hooks import uncompiled
from effpath.core.interrupts import guarded
from effpath.core.structure import map_tensors, tensors
from effpath.effects.activation_sites import Key, SiteFinder
from effpath.effects.passes import Pass
from effpath.walk.scores import default_scores

Edit = Callable[[Tensor], Tensor]


def _form(function: Any, args: Any, output: Any) -> tuple[Any, ...]:
    parameters = [id(each) for each in args if isinstance(each, nn.Parameter)]
    return function, parameters, [each.shape for each in tensors(output)]


class CallNoter(SiteFinder):
    """Also notes the calls that depend on the input, by their place among all calls."""

    def __init__(self, parameters: Mapping[int, str]) -> None:
        super().__init__(parameters)
        self.forms: dict[int, tuple[Any, ...]] = {}
        self.places: dict[str, int] = {}
        self.count = 0

    def ran(self, forward: ForwardPass, call: Call) -> None:
        super().ran(forward, call)
        if forward.open_calls:
            self.forms[forward.count] = _form(call.function, call.args, call.output)
            if any(each.is_floating_point() for each in tensors(call.output)):
                self.places[call.name] = forward.count

    def finish(self, forward: ForwardPass, output: Any) -> None:
        super().finish(forward, output)
        self.count = forward.count


class _Editor(TorchFunctionMode):
    def __init__(self, noted: CallNoter, edits: Mapping[Key, Edit]) -> None:
        super().__init__()
        self.count, self.agrees, self._forms = 0, True, noted.forms
        self._edits: dict[int, dict[int, Edit]] = {}
        for (name, number), edit in edits.items():
            self._edits.setdefault(noted.places[name], {})[number] = edit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in METADATA:
            return func(*args, **kwargs)
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        self.count += 1
        output = func(*args, **kwargs)
        if self.agrees and self.count in self._forms:
            self.agrees = _form(func, args, output) == self._forms[self.count]
        for number, edit in self._edits.get(self.count, {}).items() if self.agrees else ():
            old = tensors(output)[number]
            in_place = any(old is each for each in tensors((args, kwargs)))
            new = (old if in_place else torch.empty_like(old)).copy_(edit(old))
            output = map_tensors(lambda each: new if each is old else each, output)  # noqa: B023
        return output


@guarded
def _following(editor: _Editor) -> Iterator[None]:
    with uncompiled(), editor:
        yield


def untraced(
    model: nn.Module, plain: Pass, edits: Mapping[Key, Edit], pick: Callable[[Any], Tensor] | None
) -> Pass | None:
    """``plain`` with the scores of an edited pass, or ``None`` if that takes a trace."""
    noted = plain.finder
    assert isinstance(noted, CallNoter)
    hooked = any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    if (
        hooked
        or any(site.routed for site in plain.sites)
        or any(name not in noted.places for name, _ in edits)
    ):
        return None
    editor, random = _Editor(noted, edits), torch.get_rng_state()
    args, kwargs = plain.inputs.fresh_for(model)
    with _following(editor):
        output = model(*args, **kwargs)
    if not editor.agrees or editor.count != noted.count:
        torch.set_rng_state(random)
        return None
    run = copy.copy(plain)
    run.scores = (pick or default_scores)(output)
    return run
