"""Gathers what ``effpath report`` hands to the library, from data or from stored files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from effpath.cli.accuracy import Accuracy
from effpath.cli.data import Data
from effpath.cli.data.labels import UnknownLabels
from effpath.cli.job import Job
from effpath.cli.messages import InputError, note
from effpath.core.selection import Selection
from effpath.paths.sample import SamplePaths

_MOST_SAMPLES, _MOST_BYTES = 5000, 2 * 2**30


def open_other(job: Job, path: Path) -> Any:
    """The second set may come from other classes than the model's."""
    try:
        return job.open(path)
    except UnknownLabels:
        note(f"The labels of {path} are not the model's classes, so it is used without them.")
        return job.open(path, labelled=False)


def both_ranks(
    job: Job, samples: Any, select: Selection | None, most: int | None, *, check: bool
) -> tuple[SamplePaths | None, SamplePaths | None]:
    """The paths of ranks 1 and 2. With ``check``, accuracy near chance gets its warning."""
    if samples is None:
        return None, None
    if isinstance(samples, Data):
        total = len(samples.samples)
        samples = replace(samples, samples=samples.samples.drawn(most or _fitting(job, samples, select)))
        if len(samples.samples) < total:
            note(
                f"Scoring {len(samples.samples):,} of {total:,} samples one by one. --samples sets how many."
            )
    first, second = (sum(parts, SamplePaths()) for parts in zip(*job.paths(samples, select, (1, 2))))
    if not len(first):
        raise InputError(
            "The file has no paths of rank 1, which a report starts from. Extract with --rank 1."
        )
    if check:
        accuracy = Accuracy()
        accuracy.add_paths(first)
        accuracy.checked()
    return first, second or None


def set_names(data: Path | None, other: Path | None) -> tuple[str, str]:
    names = [path.resolve().stem for path in (data, other) if path]
    return (names[0], names[1]) if len(set(names)) == 2 else ("data", "other")


def describe(path: Path, samples: Any, paths: SamplePaths | None, *, by_prediction: bool) -> str:
    name = path.resolve().name
    remark = " It has no labels, so each sample counts for its predicted class." * by_prediction
    if not isinstance(samples, Data):
        return f"{name}.{remark}"
    total, scored = len(samples.samples), len(paths or ())
    part = f", of which {scored:,} are scored one by one" if scored < total else ""
    return f"{name}: {total:,} samples{part}.{remark} Preprocessing: {samples.samples.preprocessing}."


def _fitting(job: Job, data: Data, select: Selection | None) -> int:
    """How many samples' paths fit the budget, judged by a few."""
    few = replace(data, samples=data.samples.drawn(16))
    found = [paths for ranks in job.paths(few, select, (1, 2), quiet=True) for paths in ranks]
    size = sum(
        array.nbytes for paths in found for batch in paths.batches for layer in batch.found for array in layer
    )
    return max(1, min(_MOST_SAMPLES, int(_MOST_BYTES * sum(map(len, found)) / 2 / max(size, 1))))
