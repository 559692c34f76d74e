"""``circuits``: from a model and its input, or from a recording, to one circuit for each sample or class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, Literal, overload

from torch import Tensor, nn

from effpath.capture.running import evaluating
from effpath.core.models import Model
from effpath.core.selection import checked_rule
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import CLASS_FIELDS, Circuits, ClassCircuits
from effpath.effects.live import CircuitJob
from effpath.effects.recorded import from_recording
from effpath.effects.stand_ins import check_one_kind
from effpath.recording.layer_choice import Selectors
from effpath.recording.run import Run
from effpath.walk.request import Request

ByClass = Literal["label", "target", "predicted"]


@overload
def circuits(model: Model | Run, x: Any = None, *, mean: None = None, **options: Any) -> Circuits: ...
@overload
def circuits(model: Model | Run, x: Any = None, *, mean: ByClass, **options: Any) -> ClassCircuits: ...
def circuits(  # type: ignore[misc]
    model: Model | Run,
    x: Any = None,
    *,
    target: Any = None,
    rank: int | None = None,
    against: Any = "rest",
    scores: Callable[[Any], Tensor] | None = None,
    task: str | None = None,
    positions: Any = None,
    baseline: Any = None,
    reference: Any = None,
    steps: int = 1,
    rule: str = "gradient",
    layers: Selectors | None = None,
    edges: bool | int | Circuit | None = None,
    by_position: bool | str | Sequence[str] = False,
    mean: ByClass | None = None,
    class_names: Sequence[str] | None = None,
    batch_size: int | None = None,
    shared: Any = None,
    progress: bool = False,
) -> Circuits | ClassCircuits:
    """The effect of each channel and head on each sample's score. An effect is a first-order estimate.

    Args:
        model: An unedited model or, with no ``x``, a recording that has gradients.
        x: A batch or a loader, as for ``extract``.
        target: The class to explain, one for each sample, or ``"label"``. The default is the predicted class.
        against: The contrast: ``"rest"``, ``"runner-up"``, a class, one for each sample, or ``None`` for the logit.
        rank, scores, task, positions, shared, class_names: As for ``extract``. A circuit explains one score
            of each sample.
        baseline: Paired inputs of the shape of ``x``, on which the units' values are their stand-ins.
        reference: Inputs, or a loader, over which each unit's mean is its stand-in. With neither, that is zero.
            For a recording, the baseline and the reference are recordings too.
        steps: Average the gradient over this many points between the baseline's input and the sample's.
        rule: The backward rule: ``"gradient"``, ``"relp"`` or ``"attnlrp"``.
        layers: Names, patterns, module types or modules, whose channels are the units instead.
        edges: All edges, none, those among each sample's strongest nodes (a number), or those among a circuit's
            nodes. By default a batch gets all of them, if they are few enough, and a loader gets none.
        by_position: Keep the effects of all layers, or of those named, by token or place too.
        mean: Give the mean circuit of each ``"label"``, ``"target"`` or ``"predicted"`` class, in flat memory.
        batch_size: The most samples for one pass.
        progress: Show a progress bar over a loader's batches.
    """
    if not isinstance(steps, Integral) or isinstance(steps, bool) or steps < 1:
        raise ValueError(f"steps must be a whole number, 1 or more, not {steps!r}.")
    if mean not in (None, *CLASS_FIELDS):
        raise ValueError(f'mean must be "label", "target" or "predicted", not {mean!r}.')
    if not isinstance(edges, Integral | Circuit | None) or (isinstance(edges, Integral) and edges < 0):
        raise ValueError(f"edges must be True, False, a number of nodes or a circuit, not {edges!r}.")
    if not isinstance(rank, Integral | None):
        raise TypeError(f"circuits takes one rank, not {rank!r}.")
    check_one_kind(baseline, reference)
    request = Request.about(
        model,
        x,
        target=target,
        rank=rank,
        against=against,
        scores=scores,
        task=task,
        positions=positions,
        shared=shared,
        class_names=class_names,
    )
    if not isinstance(layers, str | type | nn.Module | None):
        layers = list(layers)
    job = CircuitJob(request, int(steps), layers, edges, by_position, batch_size, checked_rule(rule))
    if isinstance(model, Run):
        if x is not None:
            raise TypeError("A recording holds its own inputs, so circuits takes no x with it.")
        return _gathered(from_recording(model, job, baseline, reference), mean)
    with evaluating(model) as inner:
        return _gathered(job.run(inner, x, baseline, reference, progress), mean)


def _gathered(found: Iterator[Circuit], mean: str | None) -> Circuits | ClassCircuits:
    result = Circuits(found) if mean is None else ClassCircuits.by_class(found, mean)
    if not len(result):
        raise ValueError("There are no samples: the recording has no batch.")
    return result
