"""Gathers what ``effpath report`` hands to the library, from data or from stored files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import effpath
from effpath.cli import counting, stories
from effpath.cli.accuracy import Accuracy
from effpath.cli.job import Job
from effpath.core.messages import InputError, note
from effpath.paths.classes import ClassPaths
from effpath.paths.examples import DEFAULT_EXAMPLES
from effpath.paths.sample import SamplePaths
from effpath.sources.data import Data
from effpath.walk.request import Request

_MOST_PATHS, _MOST_BYTES = 5000, 2 * 2**30
_SAMPLES_TO_MEASURE = 4


@dataclass(frozen=True)
class Scored:
    """The samples of a set that are scored one by one."""

    paths: SamplePaths
    runner_up: SamplePaths | None
    #: The set's other samples, if it has any.
    rest: Data | None


def request_for(job: Job, samples: Any) -> Request:
    """Against the rest unless told otherwise, and with the runner-up where classes compete for a sample."""
    request = job.request(samples, usual="rest")
    return job.request(samples, usual="rest", rank=(1, 2)) if request.task == "classification" else request


def scored(job: Job, samples: Any, most: int | None) -> Scored:
    request, rest = request_for(job, samples), None
    if isinstance(samples, Data):
        most, total = most or _fitting(job, samples, request), len(samples.samples)
        if most < total:
            note(f"Scoring {most:,} of {total:,} samples one by one. --samples sets how many.")
            drawn = samples.drawn(most)
            samples, rest = drawn, samples.without(drawn)
    first, *second = (sum(parts, SamplePaths()) for parts in zip(*job.paths(samples, request)))
    if not len(first):
        raise InputError(
            "There are no paths of rank 1, which a report starts from. Extract with --rank 1 or, for several "
            "labels, give samples of which some have one."
        )
    return Scored(first, next(filter(len, second), None), rest)


def check_accuracy(paths: SamplePaths) -> None:
    accuracy = Accuracy()
    accuracy.add_paths(paths)
    accuracy.checked()


def class_paths(job: Job, samples: Any, found: Scored, out: Path, brief: bool) -> ClassPaths:
    """Where the scored paths are most of what is needed, their samples do not go through the model again."""
    request, examples = job.request(samples, usual="rest"), 0 if brief else DEFAULT_EXAMPLES
    paths, rest = found.paths, found.rest
    if not counting.can_count(samples, request):
        note("The samples have no labels, so each counts for its predicted class.")
        paths, rest = paths.annotate(labels=paths.predicted), None
    elif request.task in ("multi-label", "next-token") or (
        rest and 2 * len(rest.samples) > len(samples.samples)
    ):
        return counting.class_paths(job, samples, request, out, "replace", examples=examples)
    more = (ranks[0] for ranks in job.paths(rest, request, shown=not brief)) if rest else ()
    classes = counting.in_memory(paths, more, examples)
    classes.save(out, if_exists="replace")
    return classes


def extras(
    job: Job, samples: Any, classes: ClassPaths, paths: SamplePaths, other: SamplePaths | None
) -> dict[str, Any]:
    """What ``--brief`` leaves out, as keywords for ``write_report``."""
    found: dict[str, Any] = {}
    with stories.unless_refused("outliers"):
        found["outliers"] = effpath.outliers(paths)
    if other is not None:
        with stories.unless_refused("differences"):
            found["differences"] = effpath.differences(paths, other)
    if isinstance(samples, Data):
        found |= stories.gather(job, samples, job.request(samples, usual="rest"), classes, paths)
    return found


def set_names(data: Path | None, other: Path | None) -> tuple[str, str]:
    names = [path.resolve().stem for path in (data, other) if path]
    return (names[0], names[1]) if len(set(names)) == 2 else ("data", "other")


def describe(path: Path, samples: Any, found: Scored, *, by_prediction: bool) -> str:
    name = path.resolve().name
    remark = " It has no labels, so each sample counts for its predicted class." * by_prediction
    if not isinstance(samples, Data):
        return f"{name}.{remark}"
    total, some = len(samples.samples), len(set(found.paths.ids))
    part = f", of which {some:,} are scored one by one" if some < total else ""
    return f"{name}: {total:,} samples{part}.{remark} Preprocessing: {samples.samples.preprocessing}."


def _fitting(job: Job, data: Data, request: Request) -> int:
    """How many samples' paths fit the budget, judged by a few."""
    few = data.drawn(_SAMPLES_TO_MEASURE)
    found = [paths for ranks in job.paths(few, request, quiet=True) for paths in ranks]
    size = sum(
        array.nbytes for paths in found for batch in paths.batches for layer in batch.found for array in layer
    )
    count = sum(map(len, found)) / len(request.ranks)
    return max(1, int(len(few.samples) * min(_MOST_PATHS / max(count, 1), _MOST_BYTES / max(size, 1))))
