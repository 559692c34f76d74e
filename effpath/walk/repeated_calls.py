"""Calls that are one layer, because the model only repeats them: for each time step, or for each sample.

A layer's name must not depend on how long the sentences are, or on how many images a list has. So these steps get
one name, as the time steps inside ``nn.LSTM`` have from the start.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable

from effpath.trace import Step, Value
from effpath.trace.graph import MOVES
from effpath.trace.layout import Coordinate
from effpath.trace.samples import SampleLayout

_NUMBERS = re.compile(r"#\d+|\[\d+\]$")


def tie_repeats(steps: list[Step], samples: SampleLayout, channels: dict[Value, Coordinate]) -> None:
    """Rename the steps of loops over recurrent cells, and of loops over samples."""
    if not samples.indexed and not any("part" in step.args for step in steps):
        return
    steps = [step for step in steps if step.kind != "reshape" and step.output in samples]
    likeness = _LayerKeys(channels)
    _rename(steps, _over_samples(steps, samples, likeness) | _over_time(steps, channels, likeness))


def _stem(step: Step) -> str:
    return _NUMBERS.sub("", step.name)


class _LayerKeys:
    """Gives equal keys to steps that could be calls of one layer: the same op, channels and weights."""

    def __init__(self, channels: dict[Value, Coordinate]) -> None:
        self._channels = channels
        self._weighted: dict[str, list[Step]] = defaultdict(list)

    def __call__(self, step: Step) -> Hashable:
        stem, channels = _stem(step), self._channels[step.output]
        if not step.weighted:
            return stem, None if "part" in step.args else step.kind, channels.size
        weight, known = step.args["weight"], self._weighted[stem]
        same = (each for each in known if each.args["weight"] is weight or each.args["weight"].equal(weight))
        if (first := next(same, None)) is None:
            known.append(first := step)
        return first


def _over_time(
    steps: list[Step], channels: dict[Value, Coordinate], likeness: _LayerKeys
) -> dict[Step, Hashable]:
    """A loop is a recurrent layer that is called again with a state. All that runs in between is part of it."""
    calls: dict[str, dict[str, list[Step]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        if step.args.get("part", "").startswith("hidden"):
            calls[_stem(step)][step.name].append(step)
    inside: set[Step] = set()
    for first, *later in (list(each.values()) for each in calls.values()):
        if any(call[0].kind != "initial" for call in later):
            body = [step for step in steps if first[0].index <= step.index <= later[-1][-1].index]
            read = (value.base.step for step in body for value in step.followed)
            inside.update(body, (step for step in read if step.kind in MOVES))
    if not inside:
        return {}
    keys = {step: (likeness(step), channels[step.output].stride) for step in steps}
    looping = {keys[step] for step in inside if step in keys}
    return {step: key for step, key in keys.items() if key in looping}


def _over_samples(steps: list[Step], samples: SampleLayout, likeness: _LayerKeys) -> dict[Step, Hashable]:
    """Each sample's first call of an op is one layer, its second another, provided that all samples make them."""
    calls: Counter[Hashable] = Counter()
    keys: dict[Step, Hashable] = {}
    for step in steps:
        if (owner := samples.sole_owner(step.output)) is not None:
            like = likeness(step)
            keys[step] = like, calls[like, owner]
            calls[like, owner] += 1
    members = Counter(keys.values())
    return {step: key for step, key in keys.items() if members[key] == samples.count}


def _rename(steps: list[Step], keys: dict[Step, Hashable]) -> None:
    """Count the layers of each op anew, with the steps of one key as one."""
    stems = {_stem(step) for step in keys}
    names: dict[Hashable, str] = {}
    counts: Counter[str] = Counter()
    for step in steps:
        if (stem := _stem(step)) in stems:
            key = keys.get(step, step.name)
            if key not in names:
                counts[stem] += 1
                names[key] = f"{stem}#{counts[stem]}" if counts[stem] > 1 else stem
            step.name = names[key]
