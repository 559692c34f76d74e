"""The plans of a model's latest passes, each with the tape that lets a like pass use it again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from effpath.capture.inputs import ModelInputs
from effpath.capture.tape import ModelState, Tape
from effpath.capture.tracer import Tracer
from effpath.core.inputs import all_tensors
from effpath.core.structure import tensors, to_json
from effpath.walk.plan import Plan
from effpath.walk.request import Request
from effpath.walk.scores import default_scores

_KEPT = 8
_UNLOGGED = 1
"""Logging adds a third to a traced pass on a short prompt, so it waits until a kind of pass has come again."""
_TRIES = 3
"""After so many passes that no tape served, a kind of pass is simply traced. Ten that it serves make up for one."""


@dataclass
class _Entry:
    identities: list[Any]
    passes: int = 0
    failures: float = 0
    taped: tuple[Tape, Plan] | None = None


_entries: WeakKeyDictionary[nn.Module, OrderedDict[Hashable, _Entry]] = WeakKeyDictionary()


class KnownPass:
    """One pass of a model: ``repeat`` it, or else trace it and ``learn`` from that. Then ``release`` it.

    A pass that turns out to differ from its tape has to run again. So no tape is made of a model that has hooks or
    changes its own attributes, where a second run could be noticed. ``limits`` are the tracer's settings.
    """

    def __init__(self, model: nn.Module, inputs: ModelInputs, request: Request, limits: Hashable) -> None:
        self._inputs, self._request, self._state = inputs, request, ModelState(model)
        self._taped: tuple[Tape, Plan] | None = None
        given = tensors(inputs)
        places = [id(each) for each in given]
        form = to_json(tuple(inputs), lambda t: (t.shape, t.dtype, t.device, places.index(id(t))))
        key = repr(form), limits, request.select, request.start, request.per_token, request.shared
        entries = _entries.setdefault(model, OrderedDict())
        entry = entries.pop(key, None)
        if entry is None or entry.identities != self._state.identities:
            entry = _Entry(self._state.identities)
        entries[key] = self._entry = entry
        if len(entries) > _KEPT:
            entries.popitem(last=False)
        plain = given and len(all_tensors(inputs)) == len(set(places))
        entry.passes += 1
        recurs = entry.passes > _UNLOGGED and entry.failures < _TRIES
        self.worth_logging = bool(plain) and recurs and not self._state.hooked

    def repeat(self) -> Plan | None:
        """The old plan with the tensors of a new pass, if there is one and the pass is like its own."""
        entry, request = self._entry, self._request
        if not self.worth_logging or entry.taped is None:
            return None
        (tape, plan), entry.taped = entry.taped, None  # until it is released, so that an error drops it
        scores = None if request.start is not None else request.scores or default_scores
        if not (played := tape.play(self._state, self._inputs, scores)):
            entry.failures += played is False
            return None
        entry.failures, self._taped = max(0, entry.failures - 0.1), (tape, plan)
        plan.forget_inputs()
        plan.read_data()
        return plan

    def learn(self, tracer: Tracer, plan: Plan) -> None:
        """Make a tape of the pass that was traced, if it allows one."""
        regular = plan.table.plain and not plan.placements.listed and not plan.placements.indexed
        stateless = tracer.log and ModelState(self._state.modules[0]).identities == self._state.identities
        tape = Tape.of(tracer.log, tracer.trace, plan.ends) if tracer.log and regular and stateless else None
        self._taped = (tape, plan) if tape else None
        self._entry.failures += self.worth_logging and tape is None

    def release(self, plan: Plan) -> None:
        """Free the pass's tensors."""
        if self._taped:
            self._taped[0].release()
            self._entry.taped = self._taped
        else:
            plan.trace.release()
