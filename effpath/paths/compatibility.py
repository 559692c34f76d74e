"""Whether results belong together: the one check that every function of two results goes through."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from effpath.core.errors import MismatchError

TRAITS = {
    "fingerprint": "model weights",
    "architecture": "model architecture",
    "select": "selection",
    "rule": "backward rule",
    "direction": "direction",
    "start": "start",
    "against": "contrast",
    "task": "task",
    "stand_in": "stand-ins",
    "steps": "steps",
    "own_layers": "the use of layers=",
}
"""The fields of a path's ``Origin`` or a circuit's ``CircuitSettings`` that must agree, with their words."""
MODEL = ("fingerprint", "architecture")
"""Ignore these to compare two checkpoints on purpose."""
METHOD = ("select", "rule", "direction", "stand_in", "steps", "own_layers")
"""Ignore these to set two methods' answers to one question side by side."""
_MAY_BE_UNKNOWN = ("architecture", "stand_in", "rule")


def mismatches(first: Any, second: Any, ignore: Collection[str] = ()) -> list[str]:
    """In words, how two results or their origins differ. What one of them does not record is not compared."""
    pairs = ((one, other) for one in _origins(first) for other in _origins(second))
    return list(dict.fromkeys(words for one, other in pairs for words in _between(one, other, ignore)))


def weights_of(*results: Any) -> str:
    """For a unit table's ``attrs``: the fingerprints of the weights that its results come from."""
    found = {each.fingerprint for result in results for each in _origins(result)}
    return "" if any(each.startswith("mixed") for each in found) else " ".join(sorted(found))


def check_together(first: Any, second: Any, refusal: str, ignore: Collection[str] = ()) -> None:
    """Raise a ``MismatchError`` that begins with ``refusal``, such as "These groups cannot be compared"."""
    if found := mismatches(first, second, ignore):
        raise MismatchError(f"{refusal}. They differ in {'; '.join(found[:4])}.")


def check_same_question(first: Any, second: Any, refusal: str) -> None:
    """For one sample's path or circuit and another: the same model, input, target, rival and position."""
    check_together(first, second, refusal, (*METHOD, "against"))
    mine, theirs = _question(first), _question(second)
    if found := [
        f"{name} ({mine[name]} against {theirs[name]})" for name in mine if mine[name] != theirs[name]
    ]:
        raise MismatchError(f"{refusal}. They differ in {'; '.join(found)}.")


def check_pairs(first: Any, second: Any) -> None:
    """For two results by sample that are taken as pairs. Ids count where they show that the rows are shifted.

    Sets with no id in common, such as clean and marked files, are paired by their order.
    """
    if len(first) != len(second):
        raise ValueError(
            f"Paired groups have the same samples, but these have {len(first)} and {len(second)}."
        )
    mine, theirs = first.ids, second.ids
    if mine != theirs and not set(mine).isdisjoint(theirs):
        row = next(row for row, (a, b) in enumerate(zip(mine, theirs)) if a != b)
        raise MismatchError(
            f"Paired groups have the same samples in the same order, but pair {row} has the ids {mine[row]!r} and "
            f"{theirs[row]!r}. Keep the samples that both have, or annotate each pair with one id."
        )


def _origins(result: Any) -> Iterable[Any]:
    return {id(each): each for each in getattr(result, "origins", [result])}.values()


def _between(one: Any, other: Any, ignore: Collection[str]) -> list[str]:
    names = [name for name in TRAITS if name not in ignore and _differ(one, other, name)]
    if not names and "direction" not in ignore and _differ(one, other, "old_contrast"):
        mostly_lost = one.against is not None and (one.direction == -1 or (one.rank or 1) > 1)
        return ["the terms that a lost contrast keeps (one, in files of format version 2)"] * mostly_lost
    return [f"{TRAITS[name]} ({getattr(one, name)} against {getattr(other, name)})" for name in names]


def _differ(one: Any, other: Any, name: str) -> bool:
    if not (hasattr(one, name) and hasattr(other, name)):
        return False
    values = getattr(one, name), getattr(other, name)
    return values[0] != values[1] and not (name in _MAY_BE_UNKNOWN and None in values)


def _question(found: Any) -> dict[str, Any]:
    """A runner-up counts as the class that it was."""
    rival = found.origins[0].against if found.against is None else found.against
    return {"the input": found.key, "target": found.target, "contrast": rival, "position": found.position}
