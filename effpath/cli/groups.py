"""Turns the options of ``differences`` and ``outliers`` into groups of paths or circuits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from effpath.cli.job import Job, opened
from effpath.cli.lists import comparable, listed_ids
from effpath.core.messages import InputError, some, warn
from effpath.effects.circuit_sets import Circuits
from effpath.explaining.explainer import USUAL
from effpath.explaining.samples import is_stored, kind_of, with_any_labels
from effpath.paths.ranks import of_rank
from effpath.paths.sample import SamplePaths
from effpath.sources.data.labels import class_index

Explained = SamplePaths | Circuits


def explained(job: Job, paths: list[Path], circuits: bool, reference: Path | None) -> list[Explained]:
    """Each set's stored paths or circuits, or else new ones, found as the stored ones were."""
    found: dict[Path, Any] = {path: each for path in paths if (each := _stored(path)) is not None}
    first = next(iter(found.values()), None)
    if len(set(map(type, found.values()))) > 1:
        raise InputError("One file holds paths and the other circuits. Give two of a kind.")
    if circuits and isinstance(first, SamplePaths):
        raise InputError("--circuits needs the samples and a model, or circuits. These files hold paths.")
    if reference and (isinstance(first, Circuits) or found.keys() == set(paths)):
        raise InputError("Stored paths and circuits have their stand-ins already. Leave out --reference.")
    if job.asked["select"] and (circuits or isinstance(first, Circuits)):
        warn("circuits select no path, so --select and its options do not apply.")
    if found.keys() == set(paths) and job.asked["target"] is not None:
        raise InputError("Stored paths and circuits explain their classes already. Leave out --target.")
    if isinstance(first, Circuits) and (against := job.asked["against"]) is not USUAL:
        if against not in (None, "rest", "runner-up"):
            against = class_index(against, first.class_names or ())
        if against != first.settings.against:
            raise InputError("The stored circuits have another contrast, and say which. Leave out --against.")
    if isinstance(first, SamplePaths):
        job.follow(first)
        job.explainer(first)  # refuses options that say otherwise
    sets = {path: with_any_labels(job.open, path) for path in paths if path not in found}
    # A unit that only the suspect group drives has no effect against that group's own means.
    means = (job.stand_ins(reference) or sets.get(paths[-1])) if circuits else None
    for path, samples in sets.items():
        if isinstance(first, Circuits):
            found[path] = job.explainer(samples).circuits_like(first, samples)
        elif circuits:
            found[path] = job.explainer(samples, usual="rest", reference=means).circuits(samples, edges=False)
            means = found[path].reference
        else:
            (found[path],) = job.path_finder(samples, reference, usual="rest").paths(samples)
    return [found[path] for path in paths]


def of_classes(found: Explained, wanted: Sequence[str]) -> Explained:
    """Those that explain one of these classes, or all if none is given."""
    classes = {text: class_index(text, found.class_names or ()) for text in wanted}
    absent = [text for text, index in classes.items() if index not in found.targets]
    if wanted and len(absent) == len(classes):
        raise InputError(
            "No sample of a group is explained as that class. To explain all as it, give --target."
        )
    if absent:
        warn(f"no sample of a group is explained as class {some(absent)}.")
    return found[np.isin(found.targets, list(classes.values()))] if wanted else found


def split(found: Explained, by: str) -> list[Explained]:
    """The wrongly predicted, or those whose ids a file lists; and the others."""
    unknown = []
    if by != "wrong":
        ids, listed = comparable(found.ids), comparable(listed_ids(Path(by)))
        first, unknown = np.isin(ids, listed), np.setdiff1d(listed, ids).tolist()
    elif (found.labels < 0).any():
        raise InputError(
            "--split wrong needs one class as the label of each sample. Give --labels or, for a regression "
            "or several labels, a file of ids."
        )
    else:
        first = found.labels != found.predicted
    if first.all() or not first.any():
        raise InputError(
            f"--split {by} takes {'all' if first.any() else 'none'} of the samples, whose ids are "
            f"{some(found.ids, 3)}. Each group needs some."
        )
    if unknown:
        warn(
            f"{by} lists ids that no sample has: {some(unknown)}. The samples' are like {some(found.ids, 3)}."
        )
    return [found[first], found[~first]]


def _stored(path: Path) -> Explained | None:
    if not is_stored(path) or kind_of(path) == "recording":
        return None
    content = opened(path, "sample_paths", "circuits", "recording")
    if not isinstance(content, SamplePaths | Circuits):
        raise InputError(f"{path} holds means of circuits. This takes each sample's: leave out --by-class.")
    return of_rank(content) if isinstance(content, SamplePaths) else content
