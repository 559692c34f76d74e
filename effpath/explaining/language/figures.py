"""What ``effpath explain`` prints of a prompt: its answer, its strongest tokens and neurons, and the steering."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from effpath.analysis.describing.descriptions import Descriptions
from effpath.report.content import Content

_TOKENS, _NEURONS, _QUOTED = 8, 5, 3


def prompt_figures(content: Content) -> dict[str, Any]:
    """Tokens and neurons are those of the path that was steered. Other models' results have no such figures."""
    figures: dict[str, Any] = {}
    for answer in content.answers[:1]:
        figures |= {"answer": repr("".join(answer.tokens)), "probability": np.prod(answer.probabilities)}
    for row, steering in list(content.steering.items())[:1]:
        path = content.paths[row]
        effects, markers = path.input_effects(), set(np.flatnonzero(content.markers[row]))
        strongest = [n for n in np.argsort(-np.abs(effects)) if effects[n] and n not in markers][:_TOKENS]
        figures["tokens"] = [
            {"position": n, "token": repr(path.tokens[n]), "effect": effects[n]} for n in sorted(strongest)
        ]
        figures["neurons"] = [_neuron(each, content.descriptions) for each in path.top(_NEURONS).itertuples()]
        before, after = steering.continuations or ("", "")
        figures["steered"] = (
            f"With {steering.neurons} neurons at scale {steering.scale:g}: {after!r}, not {before!r}"
        )
        figures["steering"] = [
            {"before": repr(one), "probability_before": p, "after": repr(other), "probability_after": q}
            for (one, p), (other, q) in zip(steering.before, steering.after)
        ]
    return figures


def _neuron(row: Any, descriptions: Descriptions | None) -> dict[str, Any]:
    about = descriptions.get(row.layer, row.unit) if descriptions else None
    examples = zip(about.fires_on, about.examples) if about else ()
    fires_on = [
        token for token, each in examples if about and 2 * each.strength >= about.examples[0].strength
    ]
    promotes = [each.text for each in about.promotes] if about else []
    found = {name: getattr(row, name) for name in ("layer", "unit", "position", "effect")}
    return found | {"fires_on": _quoted(fires_on), "promotes": _quoted(promotes)}


def _quoted(tokens: Iterable[Any]) -> str:
    return " ".join(map(repr, list(dict.fromkeys(tokens))[:_QUOTED]))
