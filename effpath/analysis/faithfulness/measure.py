"""``faithfulness``: what really happens to the score when the units that a circuit or path names are replaced."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.analysis.faithfulness.neurons import NeuronRankings
from effpath.analysis.faithfulness.rankings import JudgedExplanation, merits
from effpath.analysis.faithfulness.trials import Choices, ScoredBatch, TrialPlan, pinned
from effpath.capture.running import evaluating
from effpath.core.errors import MismatchError
from effpath.core.fingerprints import ModelId
from effpath.core.models import Model
from effpath.effects.attribution import matching
from effpath.effects.circuit import Circuit
from effpath.effects.passes import Pass
from effpath.effects.stand_ins import check_one_kind, reference_of
from effpath.paths.compatibility import mismatches
from effpath.paths.sample import SamplePath
from effpath.paths.unit_layers import unit_layers
from effpath.walk.request import Request

SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
SHARES_OF_A_PATH = (0.05, 0.15, 0.5, 1)


def faithfulness(
    model: Model,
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
    shares: float | Sequence[float] | None = None,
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
            A relevance path ranks the neurons that raise its score, each at its position.
        baseline, reference: The stand-ins, as for ``circuits``. By default they are the circuit's, or else zero.
        target, against: The score to measure. By default it is the one that was explained.
        unit: Rank only channels, or only heads.
        layers: Rank only the units of the layers with these names or patterns.
        shares: The shares of the units, each in (0, 1]. For samples' relevance paths, of their own neurons.
        scores, batch_size, shared: As for ``circuits``.
        seed: For the random units, the wrong classes, and the order of units that tie.
    """
    check_one_kind(baseline, reference)
    if unit not in (None, "channel", "head"):
        raise ValueError(f'unit must be "channel", "head" or None, not {unit!r}.')
    explanation = JudgedExplanation.of(found)
    by_neuron = explanation.by_relevance and isinstance(explanation.first, SamplePath)
    asked = np.ravel((SHARES_OF_A_PATH if by_neuron else SHARES) if shares is None else shares)
    if not len(asked) or not all(0 < share <= 1 for share in asked):
        raise ValueError(
            f"shares must each lie in (0, 1], as 0.01 does for 1% of the units, not {asked.tolist()}."
        )
    first, reference = explanation.first, explanation.stand_ins(baseline, reference)
    request = replace(explanation.request(target, against, scores), shared=Request.of(shared=shared).shared)
    generator = torch.Generator().manual_seed(seed)
    with evaluating(model) as inner:
        parts = explanation.scored_batches(inner, x, baseline, batch_size, request)
        if (
            explanation.origin
            and "mixed" not in explanation.origin.fingerprint
            and (differ := mismatches(explanation.origin, ModelId.of(inner)))
        ):
            warnings.warn(
                f"The explanation is of another model. They differ in {'; '.join(differ)}.", stacklevel=2
            )
        ranked = _ranked_layers(explanation, parts, unit, layers)
        names = list(ranked)
        own_layers = isinstance(first, Circuit) and first.settings.own_layers
        means = reference_of(inner, reference, first.layers if own_layers else None, request, batch_size)

        settled = pinned(parts)
        outputs = parts[0].patcher.layout.outputs
        wrong = explanation.wrong(
            settled, 2 if outputs == 1 and request.task == "classification" else outputs, generator
        )
        if by_neuron:
            neurons = NeuronRankings(explanation.members(settled.target), names, seed)
            neurons.add_controls(parts, settled, wrong, means)
            counts = np.unique(np.round(asked * neurons.size).clip(1, neurons.most).astype(np.int64))
            trials = neurons.plan(counts.tolist(), means, wrong).run(parts, ("replaced", "kept"))
            return Faithfulness.of(trials, counts, max(neurons.size, 1))
        members = {
            "ranked": explanation.members(settled.target),
            "wrong class": explanation.redone(parts, wrong, means),
        }
        if simple := explanation.by_gradient(parts, settled, means):
            members["gradient"] = simple
        sizes = [parts[0].patcher.axes(name).unit.size for name in names]
        total = sum(sizes)
        counts = np.unique(np.maximum(np.round(asked * total), 1).astype(np.int64))
        directions = {"ranked": explanation.directions(len(settled.target))}
        directions["wrong class"] = np.full(len(settled.target), wrong.direction or 1)
        directions["gradient"] = directions["ranked"]

        draws: Counter[ScoredBatch] = Counter()
        generators = [generator]  # each goes through all batches in turn, so that their sizes change no draw

        def ranking(part: ScoredBatch, name: str) -> Callable[[int], Choices]:
            merit = np.zeros((part.patcher.samples, total))
            if name != "random":
                merit = merits(members[name][part.span], part.patcher, names)
                if isinstance(members[name][0], Circuit):
                    merit = merit * directions[name][part.span, None]
            if draws[part] == len(generators):
                generators.append(torch.Generator().manual_seed(seed + draws[part]))
            ties = torch.rand(merit.shape, generator=generators[draws[part]]).numpy()
            draws[part] += 1
            places = torch.from_numpy(np.lexsort((ties, -merit)).argsort(1))
            return lambda count: list(places < count)

        def intervene(keep: bool, part: ScoredBatch, chosen: Choices) -> Pass:
            return part.patcher.patched(dict(zip(names, (torch.stack(list(chosen)) ^ keep).split(sizes, 1))))

        kinds = set(ranked.values())
        plan = TrialPlan(
            noun=kinds.pop() if len(kinds) == 1 else "unit",
            counts=counts.tolist(),
            rankings=["ranked", "random", *list(members)[1:]],
            ranking=ranking,
            intervene=intervene,
            prepare=lambda part: part.patcher.prepare(names, part.baseline, means),
            direction=directions["ranked"],
            wrong_target=wrong.target.numpy(),
        )
        return Faithfulness.of(plan.run(parts, ("replaced", "kept")), counts, total)


def _ranked_layers(
    explanation: JudgedExplanation, parts: Sequence[ScoredBatch], unit: str | None, patterns: Any
) -> dict[str, str]:
    """The layers whose units are ranked, each with the kind of its units."""
    first, patcher = explanation.first, parts[0].patcher
    if isinstance(first, Circuit) or not explanation.by_relevance:
        units = first.units if isinstance(first, Circuit) else patcher.units()
        layers = [(each.name, each.kind, each.size) for each in units]
    else:
        layers = [(name, "channel", each.units) for name, each in unit_layers(first.layer_table).items()]
    if unit is None and isinstance(first, Circuit) and first.chosen_from == "head":
        unit = "head"
    wanted = matching(patterns is None or patterns, [name for name, _, _ in layers])
    if not (layers := [each for each in layers if unit in (None, each[1]) and each[0] in wanted]):
        raise ValueError(f"There are no {unit or 'unit'}s to rank.")
    for name, kind, size in layers:
        if (found := patcher.axes(name).unit.size) != size:
            raise MismatchError(f"Layer {name!r} has {found} {kind}s, and {size} in the circuit or path.")
    return {name: kind for name, kind, _ in layers}
