"""What ``faithfulness`` measured: its curves, as arrays, a table and a plot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from effpath.analysis.faithfulness.trials import Trial
from effpath.analysis.faithfulness.verdict import Verdict, judged
from effpath.kernels.jit import Array

if TYPE_CHECKING:
    import plotly.graph_objects as go

_COLOURS = ("#1f66a8", "#9aa5b0", "#d9532c", "#1b8a6b")


class Curve(NamedTuple):
    """Means over the samples, one for each share of the units."""

    score: Array
    """The score that was explained."""
    changed: Array
    """The share of the predictions that changed."""
    aimed: Array
    """The share of the predictions that name the class which the ranking was aimed at."""


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness:
    """``replaced`` and ``kept`` each hold the curves ``"ranked"``, ``"random"`` and ``"wrong class"``.

    Where it was measured, they also hold ``"gradient"``: the ranking by gradient × value.
    """

    shares: Array
    counts: Array
    """How many units each share is."""
    units: int
    unit: str
    """``"channel"``, ``"head"``, ``"neuron"``, or ``"unit"`` for channels and heads."""
    samples: int
    score: float
    """The mean score with nothing replaced."""
    replaced: Mapping[str, Curve]
    kept: Mapping[str, Curve]
    trials: Mapping[str, Trial]
    """What happened to each sample, for ``"replaced"`` and ``"kept"``."""

    @staticmethod
    def of(trials: Mapping[str, Trial], counts: Array, units: int) -> Faithfulness:
        def curves(trial: Trial) -> dict[str, Curve]:
            return {
                name: Curve(
                    after.score.mean(1),
                    (after.predicted != trial.before.predicted).mean(1),
                    (after.predicted == (trial.wrong_target if name == "wrong class" else trial.target)).mean(
                        1
                    ),
                )
                for name, after in trial.rankings.items()
            }

        replaced, scores = trials["replaced"], trials["replaced"].before.score
        facts = counts / units, counts, units, replaced.noun, len(scores), float(scores.mean())
        return Faithfulness(*facts, curves(replaced), curves(trials["kept"]), trials)

    def broken(self, mode: str = "replaced", ranking: str = "ranked") -> Array:
        """For each share, the share of the samples in which the model was broken, not just its answer changed."""
        return self.trials[mode].rankings[ranking].broken.mean(1)

    @property
    def verdict(self) -> Verdict:
        """Whether the units are needed, and whether they are enough. Print it."""
        return judged(self)

    def table(self) -> dict[str, list[Any]]:
        """Columns for ``pandas.DataFrame``."""
        names = ("units are", "ranking", "share", "count", *Curve._fields, "broken")
        rows = [
            (mode, ranking, *values)
            for mode in ("replaced", "kept")
            for ranking, curve in getattr(self, mode).items()
            for values in np.column_stack(
                [self.shares, self.counts, *curve, self.broken(mode, ranking)]
            ).tolist()
        ]
        table = dict(zip(names, map(list, zip(*rows))))
        return table | {"count": list(map(int, table["count"]))}

    def plot(self) -> go.Figure:
        """A plotly figure of the score and the changed predictions, with the units replaced and with only them kept."""
        from plotly.subplots import make_subplots

        titles = (f"The first {self.unit}s replaced", f"Only the first {self.unit}s kept", "", "")
        figure = make_subplots(
            2, 2, shared_xaxes=True, shared_yaxes=True, subplot_titles=titles, vertical_spacing=0.08
        )
        for column, curves in enumerate((self.replaced, self.kept), 1):
            for (ranking, curve), colour in zip(curves.items(), _COLOURS):
                for row, values in enumerate((curve.changed, curve.score), 1):
                    style = {"name": ranking, "legendgroup": ranking, "showlegend": row == column == 1}
                    figure.add_scatter(
                        x=self.shares, y=values, line_color=colour, row=row, col=column, **style
                    )
            figure.add_hline(self.score, row=2, col=column, line={"dash": "dot", "width": 1})
            figure.update_xaxes(title=f"share of the {self.units:,} {self.unit}s", row=2, col=column)
        figure.update_xaxes(type="log", tickvals=self.shares, ticktext=[_percent(s) for s in self.shares])
        figure.update_yaxes(range=[-0.03, 1.03], tickformat=".0%", row=1)
        figure.update_yaxes(title="predictions changed", row=1, col=1)
        figure.update_yaxes(title="score (dotted: untouched)", row=2, col=1)
        return figure.update_layout(
            template="plotly_white", height=560, legend={"orientation": "h", "y": 1.14}
        )

    def __repr__(self) -> str:
        head = f"Faithfulness over {self.samples:,} samples and {self.units:,} {self.unit}s. Score: {self.score:.3g}"
        rows = [["score (changed)", *(_percent(share) for share in self.shares)]]
        for mode in ("replaced", "kept"):
            for ranking, curve in getattr(self, mode).items():
                rows.append(
                    [f"{mode}, {ranking}", *map("{:.3g} ({:.0%})".format, curve.score, curve.changed)]
                )
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([head, *lines, str(self.verdict)])


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"
