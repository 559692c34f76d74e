"""Keeping threads that share a model apart. A model has one mode and one set of hooks for all of them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from torch import nn

from effpath.core.errors import UnsupportedError


@dataclass(eq=False)
class _Claim:
    modules: frozenset[nn.Module]
    own_work: bool
    """Whether effpath is running the model for itself, and not watching a call that the user made."""
    thread: int = field(default_factory=threading.get_ident)


_claims: list[_Claim] = []
_released = threading.Condition()


def exclusive(model: nn.Module) -> AbstractContextManager[None]:
    """For effpath's own use of a model: wait until no other thread uses any of its modules, and hold them."""
    return _holding(_Claim(frozenset(model.modules()), own_work=True))


def calling(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Hold modules for one watched call. It is refused and not kept waiting, which could deadlock its caller."""
    return _holding(_Claim(frozenset(modules), own_work=False))


def in_own_work(module: nn.Module) -> bool:
    """Whether this thread is inside ``exclusive`` for a model that has ``module``."""
    me = threading.get_ident()
    return any(each.own_work and each.thread == me and module in each.modules for each in tuple(_claims))


@contextmanager
def _holding(claim: _Claim) -> Iterator[None]:
    def free() -> bool:
        return all(each.thread == claim.thread or each.modules.isdisjoint(claim.modules) for each in _claims)

    try:
        with _released:
            if not _released.wait_for(free, None if claim.own_work else 0):
                raise UnsupportedError(
                    "The model was called while effpath runs or records it in another thread. Let the threads "
                    "take turns under a lock, or give each its own copy.deepcopy(model)."
                )
            _claims.append(claim)
        yield
    finally:
        with _released:
            _claims[:] = [each for each in _claims if each is not claim]
            _released.notify_all()
