"""Faithfulness: what happened when the highest-ranked units were really replaced, or alone kept."""

from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.report.figures.style import GREEN, GREY, INK, Figure, compact, figure, titled
from effpath.report.wording import percent

_CURVES = {
    "ranked": ("the explanation's units", INK, "solid"),
    "random": ("random units", GREY, "dash"),
    "wrong class": ("those for a wrong class", GREEN, "dot"),
    "gradient": ("gradient × value", GREEN, "dashdot"),
}


def clearest_measure(found: Faithfulness) -> str:
    """Predictions or, where few of those change, the score."""
    gap = found.replaced["ranked"].changed - found.replaced["random"].changed
    return "score" if gap.max() < 0.5 and found.score > 0 else "predictions"


def curves(found: Faithfulness, mode: str, measure: str) -> Figure:
    """``mode`` is "replaced" or "kept", and ``measure`` is "predictions" or "score"."""
    if measure == "score":
        field, digits, yaxis = "score", ".3g", titled("mean score")
    else:
        field, text = (
            ("changed", "predictions that change") if mode == "replaced" else ("aimed", "predicted as aimed")
        )
        digits, yaxis = ".0%", titled(text, range=[-0.04, 1.04], tickformat=".0%")
    traces = [
        {
            "x": compact(found.shares),
            "y": compact(getattr(curve, field)),
            "name": _CURVES[ranking][0],
            "mode": "lines+markers",
            "line": {"color": _CURVES[ranking][1], "dash": _CURVES[ranking][2], "width": 2},
            "hovertemplate": f"%{{y:{digits}}} with %{{x:.1%}} of the {found.unit}s {mode}<extra></extra>",
        }
        for ranking, curve in getattr(found, mode).items()
    ]
    ticks = {"tickvals": compact(found.shares), "ticktext": list(map(percent, found.shares))}
    xaxis = titled(f"share of the {found.units:,} {found.unit}s {mode}", type="log", **ticks)
    return figure(traces, xaxis=xaxis, yaxis=yaxis, height=320)
