"""Samples as paths or circuits, and the groups among them, for the commands that compare or rank them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from effpath.cli.effects import Effects
from effpath.cli.job import Job
from effpath.cli.stored import is_stored, kind_of, of_rank, opened, ranks_of
from effpath.core.messages import InputError, some
from effpath.effects.circuit_sets import Circuits
from effpath.paths.sample import SamplePaths
from effpath.sources.data.labels import class_index
from effpath.sources.data.rows import read_csv, read_lines

Explained = SamplePaths | Circuits


def explained(job: Job, paths: list[Path], *, circuits: bool, target: str | None) -> list[Explained]:
    """Each set's stored paths or circuits, or else new ones, found as the stored ones were."""
    found: dict[Path, Any] = {path: _stored(path) for path in paths}
    first = next((each for each in found.values() if each is not None), None)
    if len({type(each) for each in found.values() if each is not None}) > 1:
        raise InputError("One file holds paths and the other circuits. Give two of a kind.")
    if first is not None and circuits and not isinstance(first, Circuits):
        raise InputError("--circuits needs the samples and a model, or circuits. These files hold paths.")
    if target is not None and all(each is not None for each in found.values()):
        raise InputError("Stored paths and circuits explain their classes already. Leave out --target.")
    if isinstance(first, SamplePaths):
        job.follow(first)
    effects = None
    for path in [path for path in found if found[path] is None]:
        samples = job.open_any(path)
        request = job.request(samples, usual="rest", target=target)
        if circuits or isinstance(first, Circuits):
            effects = effects or Effects.like(first, job, request, samples)
            found[path] = effects.of_samples(samples)
        else:
            found[path] = sum((ranks[0] for ranks in job.paths(samples, request, shown=False)), SamplePaths())
    return [found[path] for path in paths]


def of_classes(found: Explained, wanted: Sequence[str]) -> Explained:
    """Those that explain one of these classes, or all if none is given."""
    classes = [class_index(text, found.class_names or ()) for text in wanted]
    kept = found[np.isin(found.targets, classes)] if classes else found
    if not len(kept):
        raise InputError("No sample is explained as that class. To explain all as it, give --target.")
    return kept


def split(found: Explained, by: str) -> list[Explained]:
    """The wrongly predicted, or those whose ids a file lists; and the others."""
    if by == "wrong":
        if (found.labels < 0).any():
            raise InputError(
                "--split wrong needs one class as the label of each sample. Give --labels or, for a regression "
                "or several labels, a file of ids."
            )
        first = found.labels != found.predicted
    else:
        first = np.isin(list(map(str, found.ids)), _ids(Path(by)))
    if first.all() or not first.any():
        raise InputError(
            f"--split {by} takes {'all' if first.any() else 'none'} of the samples, whose ids are "
            f"{some(found.ids, 3)}. Each group needs some."
        )
    return [found[first], found[~first]]


def values_of(found: Explained) -> str:
    return "mean effects, to first order" if isinstance(found, Circuits) else "shares of the paths"


def sample_rows(found: Explained, columns: dict[str, np.ndarray], *, by: str) -> list[dict[str, Any]]:
    """A row for each sample, the highest ``by`` first."""
    names = dict(enumerate(found.class_names or ())) | {-1: None}
    classes = {"class": found.targets, "label": found.labels, "predicted": found.predicted}
    table: dict[str, Any] = {"id": found.ids} | {
        key: [names.get(i, i) for i in each.tolist()] for key, each in classes.items()
    }
    if any(each.position is not None for each in found):
        table["position"] = [each.position for each in found]
    table |= {key: each.tolist() for key, each in columns.items()}
    return [
        {key: each[row] for key, each in table.items()} for row in np.argsort(-columns[by], kind="stable")
    ]


def _stored(path: Path) -> Explained | None:
    if not is_stored(path) or kind_of(path) == "recording":
        return None
    content = opened(path, "sample_paths", "circuits", "recording")
    if isinstance(content, SamplePaths):
        return of_rank(content, min(ranks_of(content), default=1))
    if not isinstance(content, Circuits):
        raise InputError(f"{path} holds means of circuits. This takes each sample's: leave out --by-class.")
    return content


def _ids(file: Path) -> list[str]:
    if not file.is_file():
        raise InputError(f"There is no file {file}. --split takes a file of ids, or the word wrong.")
    columns = read_csv(file, {"id"}).columns if file.suffix.lower() in (".csv", ".tsv") else {}
    listed = columns.get("id") or read_lines(file)
    return [
        *listed,
        *(each.removeprefix("'") for each in listed),
    ]  # effpath's CSV files guard a leading = or -
