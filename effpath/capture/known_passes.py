"""What was learned from a model's latest passes, each with the tape that lets a like pass use it again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from effpath.capture.inputs import ModelInputs
from effpath.capture.tape import Around, ModelState, Tape
from effpath.capture.tracer import Tracer
from effpath.core.inputs import all_tensors
from effpath.core.structure import tensors, to_json
from effpath.trace import Value

T = TypeVar("T")
_KEPT = 16
_UNLOGGED = 1
"""Logging adds a third to a traced pass on a short prompt, so it waits until a kind of pass has come again."""
_TRIES = 3
"""After so many passes that no tape served, a kind of pass is simply traced. Ten that it serves make up for one."""


@dataclass
class _Entry:
    identities: list[Any]
    passes: int = 0
    failures: float = 0
    taped: tuple[Tape, Any] | None = None


_entries: WeakKeyDictionary[nn.Module, OrderedDict[Hashable, _Entry]] = WeakKeyDictionary()


class KnownPass(Generic[T]):
    """One pass of a model: ``repeat`` it, or else trace it and ``learn`` from that. Then ``release`` it.

    A pass that turns out to differ from its tape has to run again. So no tape is made of a model that has hooks or
    changes its own attributes, where a second run could be noticed. ``kind`` is all else that decides what is learned.
    """

    def __init__(self, model: nn.Module, inputs: ModelInputs, kind: Hashable) -> None:
        self._inputs, self._state, given = inputs, ModelState(model), tensors(inputs)
        self._taped: tuple[Tape, Any] | None = None
        places = [id(each) for each in given]
        form = to_json(tuple(inputs), lambda t: (t.shape, t.dtype, t.device, places.index(id(t))))
        key = repr(form), kind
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

    def repeat(
        self, scores: Callable[[Any], Any] | None, around: Callable[[T], Mapping[int, Around]] = lambda _: {}
    ) -> T | None:
        """What was learned, if the model has now made a like pass, whose tensors its trace then holds."""
        entry = self._entry
        if not self.worth_logging or entry.taped is None:
            return None
        (tape, learned), entry.taped = entry.taped, None  # until it is released, so that an error drops it
        if not (played := tape.play(self._state, self._inputs, scores, around(learned))):
            entry.failures += played is False
            return None
        entry.failures, self._taped = max(0, entry.failures - 0.1), (tape, learned)
        return learned

    def learn(self, tracer: Tracer, ends: Iterable[Value], learned: T | None) -> None:
        """Make a tape that fills the steps behind ``ends``, if the pass allows one and something was ``learned``."""
        stateless = tracer.log and ModelState(self._state.modules[0]).identities == self._state.identities
        tape = Tape.of(tracer.log, tracer.trace, ends) if tracer.log and learned and stateless else None
        self._taped = (tape, learned) if tape else None
        self._entry.failures += self.worth_logging and tape is None

    def release(self) -> bool:
        """Free the pass's tensors and keep the rest, if there is a tape."""
        if self._taped:
            self._taped[0].release()
            self._entry.taped = self._taped
        return bool(self._taped)
