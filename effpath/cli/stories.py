"""The parts of a report that take more passes of the model: both sides of a map, circuits, and their proof."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

from torch import nn

import effpath
from effpath.cli.effects import Effects
from effpath.cli.job import LABEL, Job
from effpath.core.errors import EffpathError
from effpath.core.messages import note, warn
from effpath.effects.circuit_data import Reference
from effpath.effects.circuit_sets import Circuits
from effpath.paths.classes import ClassPaths
from effpath.paths.sample import SamplePaths
from effpath.paths.unit_layers import unit_layers
from effpath.report.samples import story_rows
from effpath.sources.data import Data
from effpath.walk.request import Request

#: How many samples give the class circuits and the units' means, and how many the faithfulness curves.
_FOR_CLASSES, _FOR_MEANS, _FOR_FAITHFULNESS = 64, 32, 8
_SHARES = (0.001, 0.005, 0.02, 0.1)
_MOST_POSITIONS = 2**21
#: A confident transformer is saturated, so that one gradient says little.
_STEPS_WITH_ATTENTION = 5


def gather(job: Job, data: Data, request: Request, classes: ClassPaths, paths: SamplePaths) -> dict[str, Any]:
    """Keywords for ``write_report``."""
    note("Finding the circuits of the samples that the report tells of. --brief leaves this out.")
    model = job.classifier.module
    effects = Effects(job, request, data.drawn(_FOR_MEANS), steps=_steps(paths), quiet=True)
    batches = list(_batches(job, data, paths[story_rows(classes, paths)]))
    found: dict[str, Any] = {}
    if not batches:
        return found
    if request.against is not None or request.task in ("regression", "multi-label"):
        found["opposite"] = sum((opposite(model, *batch) for batch in batches), SamplePaths())
    with unless_refused("circuits"):
        circuits = (circuits_of(model, x, told, effects.means()) for x, told in batches)
        found["circuits"] = sum(circuits, Circuits([]))
        if request.task == "classification":
            to_labels = replace(request, ranks=(None,), target=LABEL) if data.labelled else request
            found["class_circuits"] = replace(effects, request=to_labels).of_classes(data.drawn(_FOR_CLASSES))
            found["faithfulness"] = effects.faithfulness(data, _FOR_FAITHFULNESS, shares=_SHARES)
    return found


@contextmanager
def unless_refused(part: str) -> Iterator[None]:
    """A model or a selection that rules out one part of the report still gets the others."""
    try:
        yield
    except (EffpathError, ValueError) as error:
        warn(f"the report has no {part}. {error}")


def opposite(model: nn.Module, x: Any, paths: SamplePaths) -> SamplePaths:
    """What spoke against each of ``paths``, whose inputs are the rows of ``x``."""
    origin = paths.batches[0].origin
    return effpath.extract(model, x, select=origin.select, direction=-1, **_question(paths))


def circuits_of(model: nn.Module, x: Any, paths: SamplePaths, reference: Reference) -> Circuits:
    """The circuit of each path's score. A report draws only a transformer's edges."""
    options: dict[str, Any] = {"reference": reference, "class_names": paths.class_names}
    options |= {"edges": None if _has_attention(paths) else False, "steps": _steps(paths)}
    return effpath.circuits(model, x, by_position=_mapped(paths, reference), **options, **_question(paths))


def _has_attention(paths: SamplePaths) -> bool:
    return any(layer.kind == "attention" for layer in paths[0].layer_table)


def _steps(paths: SamplePaths) -> int:
    return _STEPS_WITH_ATTENTION if _has_attention(paths) else 1


def _mapped(paths: SamplePaths, reference: Reference) -> list[str]:
    """The layers whose effects are kept by position, to show where a unit looks: the last, as many as fit."""
    layers = unit_layers(paths[0].layer_table)
    layers.popitem()  # the one that makes the scores has no effects
    names = [
        name for name in reversed(layers) if name in reference.means and math.prod(layers[name].grid) > 1
    ]
    sizes = accumulate(layers[name].units * math.prod(layers[name].grid) for name in names)
    return [name for name, size in zip(names, sizes) if size <= _MOST_POSITIONS]


def _question(paths: SamplePaths) -> dict[str, Any]:
    origin = paths.batches[0].origin
    positions = None if paths[0].position is None else paths.positions[:, None]
    return {"target": paths.targets, "against": origin.against, "task": origin.task, "positions": positions}


def _batches(job: Job, data: Data, paths: SamplePaths) -> Iterator[tuple[Any, SamplePaths]]:
    """The paths with their inputs. A text is padded as it was, since a report knows it by its digest."""
    samples = data.samples
    places = {samples.source.ids[row]: place for place, row in enumerate(samples.rows)}

    def length(path: Any) -> int:
        return len(path.tokens or ())

    for tokens, group in groupby(sorted(paths, key=length), length):
        alike = list(group)
        for low in range(0, len(alike), job.batch_size):
            some = alike[low : low + job.batch_size]
            x = samples.preprocessing.stack([samples[places[str(path.id)]].x for path in some], tokens)
            yield job.classifier.place(x), SamplePaths.of(some)
