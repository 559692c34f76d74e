"""``circuits``: from a model and its input, or from a recording, to one circuit for each sample or class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any, Literal, overload

import numpy as np
from torch import Tensor, nn
from tqdm.auto import tqdm

from effpath.capture.running import ModelInputs, evaluating
from effpath.core.errors import MismatchError
from effpath.core.fingerprints import model_fingerprint
from effpath.effects.batches import batches_of, is_loader, parts_of
from effpath.effects.circuit import Circuit, Settings
from effpath.effects.cuts import Cutter
from effpath.effects.estimate import Estimate
from effpath.effects.passes import chosen_sites
from effpath.effects.sets import CLASS_FIELDS, Circuits, ClassCircuits
from effpath.effects.stand_ins import StandIns, check_one_kind, paired, reference_of
from effpath.kernels.select import Array
from effpath.recording.choice import Selectors
from effpath.recording.run import Run
from effpath.walk.request import Request

ByClass = Literal["label", "target", "predicted"]


@overload
def circuits(model: nn.Module | Run, x: Any = None, *, mean: None = None, **options: Any) -> Circuits: ...
@overload
def circuits(model: nn.Module | Run, x: Any = None, *, mean: ByClass, **options: Any) -> ClassCircuits: ...
def circuits(  # type: ignore[misc]
    model: nn.Module | Run,
    x: Any = None,
    *,
    target: Any = None,
    rank: int | None = None,
    against: Any = "rest",
    scores: Callable[[Any], Tensor] | None = None,
    task: str = "classification",
    positions: Any = None,
    baseline: Any = None,
    reference: Any = None,
    steps: int = 1,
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
        x: A batch, as for ``extract``, or a loader that yields ``x``, ``(x, labels)`` or mappings.
        target: The class to explain, one for each sample, or ``"label"``. The default is the predicted class.
        against: The contrast: ``"rest"``, ``"runner-up"``, a class, one for each sample, or ``None`` for the logit.
        rank, scores, task, positions, shared: As for ``extract``. A circuit explains one score of each sample.
        baseline: Paired inputs of the shape of ``x``, on which the units' values are their stand-ins.
        reference: Inputs, or a loader, over which each unit's mean is its stand-in. With neither, that is zero.
        steps: Average the gradient over this many points between the baseline's input and the sample's.
        layers: Names, patterns, module types or modules, whose channels are the units instead.
        edges: All edges, none, those among each sample's strongest nodes (a number), or those among a circuit's
            nodes. By default a batch gets all of them, if they are few enough, and a loader gets none.
        by_position: Keep the effects of all layers, or of those named, by token or place too.
        mean: Give the mean circuit of each ``"label"``, ``"target"`` or ``"predicted"`` class, in flat memory.
        class_names: One name for each of the model's classes.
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
    to_labels = isinstance(target, str) and target == "label"
    if task in ("regression", "multi-label") and isinstance(against, str) and against == "rest":
        against = None  # such outputs do not compete
    request = Request.of(
        target=None if to_labels else target,
        rank=rank,
        against=against,
        scores=scores,
        task=task,
        positions=positions,
        shared=shared,
    )
    if not isinstance(layers, str | type | nn.Module | None):
        layers = list(layers)
    job = Job(request, to_labels, int(steps), layers, edges, by_position, class_names, batch_size)
    if isinstance(model, Run):
        raise NotImplementedError
    with evaluating(model) as inner:
        return _gathered(job.run(inner, x, baseline, reference, progress), mean)


def _gathered(found: Iterator[Circuit], mean: str | None) -> Circuits | ClassCircuits:
    result = Circuits(found) if mean is None else ClassCircuits.by_class(found, mean)
    if not len(result):
        raise ValueError("There are no samples: the loader gave no batch.")
    return result


@dataclass(frozen=True)
class Job:
    """Which circuits are wanted."""

    request: Request
    to_labels: bool = False
    steps: int = 1
    layers: Selectors | None = None
    edges: bool | int | Circuit | None = False
    by_position: Any = False
    class_names: Sequence[str] | None = None
    batch_size: int | None = None

    def run(
        self, model: nn.Module, x: Any, baseline: Any, reference: Any, progress: bool = False
    ) -> Iterator[Circuit]:
        """The circuit of each sample in turn. Use it inside ``evaluating``."""
        loader = is_loader(x)
        if baseline is not None and is_loader(baseline) != loader:
            raise TypeError("x and baseline= must both be batches, or both be loaders that run in step.")
        means = reference_of(model, reference, self.layers, self.request)
        settings = Settings(
            type(model).__name__,
            means.fingerprint if means else model_fingerprint(model),
            0,
            self.request.contrast,
            "baseline" if baseline is not None else "mean" if means else "zero",
            self.steps,
            self.request.task,
            self.layers is not None,
            reference=means,
        )
        job = replace(self, edges=False) if loader and self.edges is None else self
        others = repeat((None, None)) if baseline is None else batches_of(baseline)
        first, known = 0, None
        for inputs, labels in batches_of(tqdm(x, "circuits", unit="batch") if progress and loader else x):
            if (other := next(others, None)) is None:
                raise MismatchError("The baseline's loader ended before the input's.")
            found = job.labelled(
                job._batch(model, inputs, paired(inputs, other[0]), labels, settings, first), labels
            )
            for circuit in found:
                known = _sharing(replace(circuit, id=first), known)
                first += 1
                yield known
        self.request.check_samples(first)

    def aimed_at(self, labels: Any, first: int, samples: int) -> Request:
        """The request for one batch."""
        request = self.request.part(first, samples)
        if not self.to_labels:
            return request
        if labels is None:
            raise ValueError(
                'target="label" needs labels: pass a loader of (x, labels), or the labels as target=.'
            )
        return replace(request, ranks=(None,), target=Request.of(target=labels).target)

    def labelled(self, found: list[Circuit], labels: Any) -> Circuits:
        plain = labels if self.request.task == "classification" else None
        return Circuits(found).annotate(labels=plain, class_names=self.class_names)

    def _batch(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        baseline: ModelInputs | None,
        labels: Any,
        settings: Settings,
        first: int,
    ) -> list[Circuit]:
        found: list[Circuit] = []
        for part, other in parts_of(inputs, baseline, self.batch_size, self.request):
            chosen = None if self.layers is None else chosen_sites(model, part, self.layers, self.request)
            stand_ins = StandIns.of(model, other, settings.reference, chosen, self.request)

            def ask(samples: int, low: int = len(found)) -> Request:
                mine = labels[low : low + samples] if self.to_labels and labels is not None else None
                return self.aimed_at(mine, first + low, samples)

            found += self._estimated(
                partial(Estimate, model, part, self.request, ask, stand_ins, chosen), settings
            )
        return found

    def _estimated(self, estimate: Callable[..., Estimate], settings: Settings) -> list[Circuit]:
        edges = self.edges
        if edges is False or (edges is None and self.layers is not None):
            return estimate().unit_effects(settings, self.by_position)
        if edges is None or edges is True:
            return estimate(Cutter).with_edges(settings, self.by_position, None, if_few=edges is None)
        plain = estimate().unit_effects(settings, False)
        return estimate(Cutter).with_edges(
            settings, self.by_position, _wanted_nodes(plain, edges), if_few=False
        )


def _sharing(circuit: Circuit, earlier: Circuit | None) -> Circuit:
    """The circuit with an earlier one's tables where they are equal, so that many circuits hold them once."""
    if earlier is None or not (circuit.units is earlier.units or circuit.units == earlier.units):
        return circuit
    edges = circuit.edges
    if edges and earlier.edges and np.array_equal(edges.ends, earlier.edges.ends):
        edges = edges._replace(ends=earlier.edges.ends)
    return replace(circuit, units=earlier.units, settings=earlier.settings, edges=edges)


def _wanted_nodes(found: list[Circuit], edges: int | Circuit) -> Array:
    """[sample, node]: each sample's strongest nodes, or those of one circuit."""
    units = found[0].units
    wanted = np.zeros((len(found), units.node_starts[-1]), bool)
    if isinstance(edges, Circuit):
        names = set(edges.nodes)
        wanted[:] = [units.node_name(number) in names for number in range(wanted.shape[1])]
        if names and not wanted.any():
            raise MismatchError(
                f"The model has none of the nodes of the circuit in edges=, such as {min(names)!r}."
            )
    else:
        for row, circuit in zip(wanted, found):
            row[circuit.top(edges).node_numbers()] = True
    return wanted
