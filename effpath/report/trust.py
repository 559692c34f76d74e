"""A test of the explanation as the page shows it: a small chart, its counts, and what took over."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from effpath.analysis.faithfulness.trials import LOST, REGAINED, Trial
from effpath.report.figures.style import BLUE, GREEN, GREY, INK
from effpath.report.wording import counted, number

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 10, 170
_LOOKS = {
    "ranked": ("the explanation", INK, "none"),
    "random": ("random", GREY, "6 4"),
    "wrong class": ("a wrong class's", GREEN, "2 3"),
    "reverse": ("lowest first", GREEN, "2 3"),
    "gradient": ("gradient × value", BLUE, "8 3 2 3"),
}


class Line(NamedTuple):
    name: str
    colour: str
    dashes: str
    points: list[tuple[float, float]]
    cells: list[str]
    """Its values in the table."""


class Chart(NamedTuple):
    """In a drawing of 340 by 210."""

    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    judged_at: float
    bar: float | None
    """The height that a sample must reach."""


def chart(trial: Trial) -> Chart:
    """The median share of the score that each ranking takes away, or brings back."""
    usable = trial.usable if trial.usable.any() else ~trial.usable
    shares = {
        name: np.median(np.nan_to_num(trial.share(after))[:, usable], 1)
        for name, after in trial.rankings.items()
    }
    low, high = min(0, np.min([*shares.values()]) + 0.05), max(1, np.max([*shares.values()]) - 0.05)
    step = 0.5 * 2 ** max(0, np.ceil(np.log2((high - low) / 2)))
    low, high = np.floor(low / step) * step, np.ceil(high / step) * step
    x = np.linspace(_LEFT + 12, _RIGHT - 6, len(trial.counts)).round(1).tolist()

    def height(share: float) -> float:
        return round(float(np.interp(share, (low, high), (_BOTTOM, _TOP))), 1)

    lines = []
    for name, after in trial.rankings.items():
        cells = [number(each, ".0%") for each in shares[name]]
        if trial.action != "deleted":
            hits = trial.passed(after) if name in ("ranked", "gradient") else trial.met(after)
            cells = [f"{cell} ({each.sum()} of {trial.usable.sum()})" for cell, each in zip(cells, hits)]
        line = Line(*_LOOKS[name], list(zip(x, map(height, shares[name]))), cells)
        lines.append(
            line._replace(name=line.name.replace("value", "input")) if trial.action == "deleted" else line
        )
    ticks = np.arange(low, high + step / 2, step)
    bar = {"replaced": LOST, "kept": REGAINED}.get(trial.action)
    return Chart(
        lines,
        [(at, f"{count:,}{'%' * (trial.action == 'deleted')}") for at, count in zip(x, trial.counts)],
        [(height(each), number(each + 0.0, ".0%")) for each in ticks],
        x[trial.step],
        bar and height(bar),
    )


def aftermath(trial: Trial) -> str:
    """Whether answers changed or the model broke, with the explanation's units where the test is judged."""
    after = trial.at_step("ranked")
    changed, said = after.predicted != trial.before.predicted, []
    if changed.any():
        unrelated = int((changed & after.unrelated).sum())
        where = f"{unrelated} to an unrelated class" if unrelated else "none to an unrelated class"
        told = np.isfinite(after.moved).any()
        said.append(f"{counted(int(changed.sum()), 'answer')} changed{f', {where}' * bool(told)}.")
    if np.isfinite(after.moved).any():
        moved = number(float(np.nanmedian(after.moved)))
        said.append(f"The other classes' logits moved by {moved} of their spread.")
    return " ".join(said)
