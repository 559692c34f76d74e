"""``faithfulness``: what really happens to the score when the units that a circuit or path names are replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.rankings import JudgedExplanation, merits
from effpath.analysis.faithfulness.trials import Intervention, ScoredBatch, TrialPlan
from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import MismatchError
from effpath.effects.attribution import matching
from effpath.effects.circuit import Circuit
from effpath.effects.patching import own_reference
from effpath.effects.stand_ins import check_one_kind, reference_of
from effpath.effects.units import UnitLayer
from effpath.walk.request import Request

SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def faithfulness(
    model: nn.Module,
    x: Any,
    found: Any,
    *,
    baseline: Any = None,
    reference: Any = None,
    scores: Callable[[Any], Tensor] | None = None,
    target: Any = None,
    against: Any = None,
    unit: Literal["channel", "head"] | None = None,
    layers: str | Sequence[str] | None = None,
    shares: float | Sequence[float] = SHARES,
    batch_size: int | None = None,
    shared: Any = None,
    seed: int = 0,
) -> Faithfulness:
    """Replace rising shares of the units in ranked order, and keep only those, beside two controls.

    The controls are random units, and the same procedure aimed at a wrong class. Samples' paths, and circuits
    with steps, are also set beside gradient × value. Each share takes two passes for each ranking.

    Args:
        found: Circuits or paths: one for each sample of ``x``, one for each class, or one for all. Circuits rank
            units by their signed effect, paths by the flow through them, and class paths by their counts.
        baseline, reference: The stand-ins, as for ``circuits``. By default they are the circuit's, or else zero.
        target, against: The score to measure. By default it is the one that was explained.
        unit: Rank only channels, or only heads.
        layers: Rank only the units of the layers with these names or patterns.
        shares: The shares of the units, each in (0, 1].
        scores, batch_size, shared: As for ``circuits``.
        seed: For the random units, the wrong classes, and the order of units that tie.
    """
    check_one_kind(baseline, reference)
    if unit not in (None, "channel", "head"):
        raise ValueError(f'unit must be "channel", "head" or None, not {unit!r}.')
    asked = np.ravel(shares)
    if not len(asked) or not all(0 < share <= 1 for share in asked):
        raise ValueError(
            f"shares must each lie in (0, 1], as 0.01 does for 1% of the units, not {asked.tolist()}."
        )
    explanation = JudgedExplanation.of(found)
    if isinstance(first := explanation.first, Circuit):
        reference = own_reference(first, baseline, reference)
    request = replace(explanation.request(target, against, scores), shared=Request.of(shared=shared).shared)
    generator = torch.Generator().manual_seed(seed)
    with evaluating(model) as inner:
        parts = explanation.scored_batches(inner, x, baseline, batch_size, request)
        ranked = _ranked_layers(explanation, parts, unit, layers)
        names = [layer.name for layer in ranked]
        own_layers = isinstance(first, Circuit) and first.settings.own_layers
        means = reference_of(inner, reference, first.layers if own_layers else None, request, batch_size)

        settled = _joined([part.request for part in parts])
        outputs = parts[0].patcher.layout.outputs
        wrong = explanation.wrong(
            settled, 2 if outputs == 1 and request.task == "classification" else outputs, generator
        )
        members = {
            "ranked": explanation.members(settled.target),
            "wrong class": explanation.redone(inner, _asked(parts, wrong), means),
        }
        if simple := explanation.by_gradient(inner, _asked(parts, settled), means):
            members["gradient"] = simple
        total = sum(layer.size for layer in ranked)
        counts = np.unique(np.maximum(np.round(asked * total), 1).astype(np.int64))
        directions = {"ranked": explanation.directions(len(settled.target))}
        directions["wrong class"] = np.full(len(settled.target), wrong.direction or 1)
        directions["gradient"] = directions["ranked"]

        def ranking(part: ScoredBatch, name: str) -> Intervention:
            merit = np.zeros((part.patcher.samples, total))
            if name != "random":
                merit = merits(members[name][part.span], part.patcher, names)
                if isinstance(members[name][0], Circuit):
                    merit = merit * directions[name][part.span, None]
            ties = torch.rand(merit.shape, generator=generator).numpy()
            places = torch.from_numpy(np.lexsort((ties, -merit)).argsort(1))
            by_layer = dict(zip(names, places.split([layer.size for layer in ranked], 1)))
            return lambda count, keep: part.patcher.patched(
                {layer: (place < count) ^ keep for layer, place in by_layer.items()}
            )

        kinds = {layer.kind for layer in ranked}
        plan = TrialPlan(
            noun=kinds.pop() if len(kinds) == 1 else "unit",
            counts=counts.tolist(),
            rankings=["ranked", "random", *list(members)[1:]],
            ranking=ranking,
            prepare=lambda part: part.patcher.prepare(names, part.baseline, means),
            direction=directions["ranked"],
            wrong_target=wrong.target.numpy(),
        )
        return Faithfulness.of(plan.run(parts, ("replaced", "kept")), counts, total)


def _asked(parts: Sequence[ScoredBatch], request: Request) -> list[tuple[ModelInputs, Any, Request]]:
    """Each part's inputs and baseline, with its rows of a request."""
    return [(p.patcher.inputs, p.baseline, request.part(p.span.start, p.patcher.samples)) for p in parts]


def _joined(requests: Sequence[Request]) -> Request:
    """One settled request for the samples of several."""
    columns = {
        name: [getattr(each, name) for each in requests] for name in ("target", "against", "positions")
    }
    joined: dict[str, Any] = {k: torch.cat(v).cpu() for k, v in columns.items() if isinstance(v[0], Tensor)}
    return replace(requests[0], **joined)


def _ranked_layers(
    explanation: JudgedExplanation, parts: Sequence[ScoredBatch], unit: str | None, patterns: Any
) -> list[UnitLayer]:
    first, patcher = explanation.first, parts[0].patcher
    layers = list(first.units if isinstance(first, Circuit) else patcher.units())
    if unit is None and isinstance(first, Circuit) and first.chosen_from == "head":
        unit = "head"
    wanted = matching(patterns is None or patterns, [layer.name for layer in layers])
    if not (layers := [layer for layer in layers if unit in (None, layer.kind) and layer.name in wanted]):
        raise ValueError(f"There are no {unit or 'unit'}s to rank.")
    for layer in layers:
        if (size := patcher.axes(layer.name).unit.size) != layer.size:
            raise MismatchError(
                f"Layer {layer.name!r} has {size} {layer.kind}s, and {layer.size} in the circuit."
            )
    return layers
