"""The verdict: whether an explanation's units are needed and enough, and whether its map passes a deletion test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from effpath.analysis.faithfulness.trials import LOST, REGAINED, Outcome, Trial
from effpath.kernels.jit import Array

ENOUGH_SAMPLES = 8
CHANCE = 0.1
"""The highest p-value at which random choices count as beaten."""
_CLEAR_LEAD, _TIE = 0.2, 1e-4
_BROKE = "That broke the model, and so does not count."
Status = Literal["passed", "failed", "undecided"]


class Check(NamedTuple):
    """One test, in words."""

    status: Status
    claim: str
    """As "The neurons are needed"."""
    reason: str
    """What was done, and what came of it for the explanation and its controls."""
    trial: Trial
    caveat: str = ""


@dataclass(frozen=True)
class Verdict:
    """``str`` gives it as a few sentences, with any test that did not pass first."""

    checks: tuple[Check, ...]

    @property
    def scope(self) -> str:
        samples = min((len(each.trial.target) for each in self.checks), default=0)
        if not samples:
            return "The explanation was not tested."
        if samples == 1:
            return "Only one sample was tested, which says nothing of others."
        if samples < ENOUGH_SAMPLES:
            return f"Only {samples} samples were tested, too few to speak for others."
        return ""

    def __str__(self) -> str:
        checks = sorted(self.checks, key=lambda each: each.status == "passed")
        parts = [part for each in checks for part in (f"{each.claim}: {each.reason}", each.caveat)]
        return " ".join(filter(None, [*parts, self.scope]))


class _Tested(Protocol):
    @property
    def trials(self) -> Mapping[str, Trial]: ...


def judged(faithfulness: _Tested | None, deletion: Trial | None = None) -> Verdict:
    checks = [_units(each) for each in (faithfulness.trials.values() if faithfulness else ())]
    return Verdict((*checks, *([_map(deletion)] if deletion else [])))


def _count(hits: Array, among: Array | None = None) -> str:
    """As "7 of 8". ``among`` says which samples count."""
    hits = hits if among is None else hits[..., among]
    return f"{hits.sum():,} of {hits.size:,}"


def _chance(wins: Array) -> float:
    """The p-value of so many wins [draw, sample], if each sample's rank among its random draws were uniform."""
    spread = np.ones(1)
    for _ in range(wins.shape[1]):
        spread = np.convolve(spread, np.full(len(wins) + 1, 1 / (len(wins) + 1)))
    return round(float(spread[wins.sum() :].sum()), 9)


def _of_one_sample(trial: Trial) -> str:
    """Counts say little of one sample, so this gives the scores themselves."""
    before, emptied, ranked = trial.before.score[0], trial.emptied[0], trial.at_step("ranked")
    digits = max(1, 1 - int(np.floor(np.log10(max(abs(before), abs(emptied), 1e-9)))))

    def score(value: float) -> str:
        return f"{value:z.{digits}f}".replace("-", "−")

    random = trial.random
    best, draws = random.score[np.nan_to_num(trial.share(random)).argmax(), 0], len(random.score)
    controls = [f"{f'best of {draws} random draws' if draws > 1 else 'random ones'} {score(best)}"]
    simple = "gradient × input" if trial.action == "deleted" else "gradient × value"
    names = {"wrong class": "a wrong class's", "reverse": "the lowest", "gradient": simple}
    controls += [
        f"{words} {score(trial.at_step(name).score[0])}"
        for name, words in names.items()
        if name in trial.rankings
    ]
    after, beside, share = score(ranked.score[0]), "; ".join(controls), trial.share(ranked)[0]
    if trial.action == "kept":
        return (
            f"gives a score of {after} ({beside}). That is {f'{share:.0%}' if share > 0 else 'none'} of the "
            f"way from {score(emptied)}, with none kept, back to {score(before)}."
        )
    changed = ", and changes the answer" * bool(ranked.predicted != trial.before.predicted)
    moved = f"moves the score from {score(before)} to {after}{changed} ({beside})."
    if trial.action == "replaced" and share > 0 and score(emptied) != score(before):
        moved += f" That is {share:.0%} as far as replacing all moves it, to {score(emptied)}."
    return moved


def _units(trial: Trial) -> Check:
    kept, units, usable = trial.action == "kept", f"{trial.noun}s", trial.usable
    word, ranked = "enough" if kept else "needed", trial.at_step("ranked")
    unknown = f"It is open whether the {units} are {word}"
    if not usable.any():
        return Check("undecided", unknown, "the stand-ins alone give as high a score.", trial)
    passed, random = trial.passed(ranked), trial.met(trial.random)
    controls = {"random ones": random}
    if "wrong class" in trial.rankings:
        controls["a wrong class's"] = trial.met(trial.at_step("wrong class"))
    counts = {name: _count(each, usable) for name, each in controls.items()}
    caveats = []
    if "gradient" in trial.rankings:
        simple = trial.passed(trial.at_step("gradient"))
        lead = np.median((trial.share(trial.at_step("gradient")) - trial.share(ranked))[usable])
        counts["gradient × value"] = _count(simple, usable)
        caveats += ["Plain gradient × value does better."] * bool(
            simple.sum() > passed.sum() or lead > _CLEAR_LEAD
        )
    if wrecked := int((trial.met(ranked) & ranked.broken).sum()):
        caveats.append(
            _BROKE if len(passed) == 1 else f"In {wrecked} more it broke the model, which does not count."
        )
    bar = (
        f"brings back {REGAINED:.0%} of what replacing all takes from the score"
        if kept
        else f"changes the answer, or moves the score {LOST:.0%} as far as replacing all does,"
    )
    beside = "; ".join(f"{name} {count}" for name, count in counts.items())
    result = _of_one_sample(trial) if len(passed) == 1 else f"{bar} in {_count(passed, usable)} ({beside})."
    reason = f"{'keeping only' if kept else 'replacing'} the top {trial.amount(trial.step)} {result}"

    mine, theirs = trial.share(ranked), trial.share(trial.random)
    wins = mine > np.where(random, 2 * theirs, theirs)  # a draw that meets the bar too must be beaten clearly
    rate = passed[usable].mean()
    level = [name for name, each in controls.items() if each[..., usable].mean() > rate / 2]
    status: Status = "failed"
    if rate <= 0.5:
        clear = wrecked + passed.sum() <= usable.sum() / 2
        claim = f"The {units} are not {word}" if clear else unknown
        status = "failed" if clear else "undecided"
    elif level:
        claim = f"The {units} are hardly better {'kept' if kept else 'replaced'} than {level[0]}"
    elif _chance(wins[:, usable]) > CHANCE:
        status, claim = "undecided", f"{unknown}, as chance is not ruled out"
    else:
        status, claim = "passed", f"The {units} are {word}"
        if kept and trial.wrong_target is not None:
            forced = trial.at_step("wrong class").predicted == trial.wrong_target
            if (forced & (trial.before.predicted != trial.wrong_target)).mean() >= 0.5:
                caveats.append(
                    f"A wrong class's {units} force that class too{f', in {_count(forced)}' * (len(forced) > 1)}."
                )
    return Check(status, claim, reason, trial, " ".join(caveats))


def _map(trial: Trial) -> Check:
    """An input with parts deleted may rightly get any answer, so only an output that is not finite is broken."""
    lost = np.nan_to_num(trial.share(trial.at_step("ranked")), nan=-np.inf)

    def leads(other: Outcome) -> Array:
        """+1, -1, or 0 for a tie, as when a short text's random draw is the very same token."""
        gap = lost - np.nan_to_num(trial.share(other))
        return np.sign(gap) * (np.abs(gap) > _TIE)

    random, reverse = leads(trial.random), leads(trial.at_step("reverse"))
    amount, caveat = trial.amount(trial.step), ""
    reason = f"costs the score more than random ones in {_count(random > 0)}"
    reason += f", and than its lowest in {_count(reverse > 0)}"
    if "gradient" in trial.rankings:
        simple = leads(trial.at_step("gradient"))
        reason += f", and at least as much as those of gradient × input in {_count(simple >= 0)}"
        caveat = "Plain gradient × input does better." * bool(simple.sum() < 0)
    reason = _of_one_sample(trial) if len(lost) == 1 else f"{reason}."
    status: Status = "passed"
    claim = "The map passes a deletion test"
    if min(random.sum(), reverse.sum(), np.sign(lost).sum()) <= 0:
        status, claim = "failed", "The map fails a deletion test"
    elif _chance(random > 0) > CHANCE:
        status, claim = "undecided", "The map's deletion test does not rule out chance"
        caveat += f" In {_count(random == 0)} random draws it was a tie." * bool((random == 0).any())
    if not random.any():
        status, claim = "undecided", "A deletion test cannot tell the map from chance"
    return Check(status, claim, f"deleting its top {amount} {reason}", trial, caveat.strip())
