"""Opens effpath's own files for a command, and says what they hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from effpath.core.messages import InputError
from effpath.extraction.extract import extract
from effpath.loading import load
from effpath.paths.batch import STANDING_ALONE, Origin
from effpath.paths.classes import ClassPaths
from effpath.paths.layers import Unit
from effpath.paths.sample import SamplePaths
from effpath.recording.run import Run
from effpath.store.reading import Reader

_KINDS = {
    "class_paths": "class paths (from effpath profile)",
    "sample_paths": "sample paths (from effpath extract)",
    "recording": "a recording (from effpath record)",
    "circuits": "circuits (from effpath circuit)",
    "detector": "a detector (from effpath detect)",
}


def is_stored(path: Path) -> bool:
    """Whether a file that was given as data is HDF5."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix.lower() in (".h5", ".hdf5") or stream.read(4) == b"\x89HDF"


def kind_of(file: Path) -> str:
    reader = Reader(file)
    reader.close()
    return reader.kind


def opened(file: Path, *kinds: str) -> Any:
    """What a file of one of these kinds holds. It is closed when the command ends."""
    if kinds and (kind := kind_of(file)) not in kinds:
        wanted = " or ".join(_KINDS[each] for each in kinds)
        raise InputError(f"{file} holds {_KINDS.get(kind, kind)}. This takes {wanted}.")
    content = load(file)
    click.get_current_context().call_on_close(content.close)
    return content


def origin_of(stored: Any) -> Origin:
    """How class paths or sample paths were found."""
    if isinstance(stored, ClassPaths):
        return stored.header.origin
    if not len(stored):
        raise InputError("The file holds no samples. Write it again from some data.")
    return stored.batches[0].origin


def found_like(run: Run, origin: Origin, rank: int | None = None) -> SamplePaths:
    """A recording's paths, by the settings of other paths."""
    asked = {name: getattr(origin, name) for name in ("select", "against", "direction", "task")}
    return extract(run, rank=rank, **asked)


def origin_figures(origin: Origin) -> dict[str, Any]:
    against = origin.class_name(origin.against) if isinstance(origin.against, int) else origin.against
    return {
        "model": origin.model,
        "fingerprint": origin.fingerprint,
        "task": origin.task,
        "selection": origin.select,
        "against": against,
    }


def of_rank(paths: SamplePaths, rank: int) -> SamplePaths:
    """One file can hold several ranks. Paths to a named class count as the first."""
    return SamplePaths(batch for batch in paths.batches if (batch.origin.rank or 1) == rank)


def ranks_of(paths: SamplePaths) -> list[int]:
    return sorted({batch.origin.rank or 1 for batch in paths.batches})


def sample_count(paths: SamplePaths) -> int:
    """Of paths of one rank. A sample has several where it has several outputs or tokens to explain."""
    return len(paths) if origin_of(paths).task == "classification" else len(set(paths.ids))


def finest(units: Sequence[Unit]) -> Unit:
    return next(unit for unit in ("synapse", "weight", "neuron", "channel") if unit in units)  # type: ignore[return-value]


def class_figures(classes: ClassPaths) -> dict[str, Any]:
    """Classes of which there was no sample are left out of the table."""
    unit, seen = finest(classes.units), int(classes.seen.sum())
    origin, share = classes.header.origin, classes.samples.sum() / seen if seen else None
    return origin_figures(origin) | {
        "units": classes.units,
        "weighted_layers": len(classes.weighted_layers),
        "samples": seen,
        "accuracy": None if origin.task in STANDING_ALONE else share,
        "recall": share if origin.task == "multi-label" else None,
        "classes_with_a_path": np.count_nonzero(classes.samples),
        "density_unit": unit,
        "classes": [
            {"class": key, "name": name, "samples": met, "counted": counted, "density": density}
            for key, name, met, counted, density in zip(
                classes, classes.names, classes.seen, classes.samples, classes.density(unit=unit)
            )
            if met
        ],
    }
