"""``record``: keeping layers' inputs, outputs and gradients, and selecting paths during ``backward()``."""

from __future__ import annotations

import os
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from effpath import __version__
from effpath.capture.hooks import observing
from effpath.capture.names import module_names, unwrap
from effpath.core.errors import NotRecordedError
from effpath.core.fingerprints import architecture_digest, model_fingerprint
from effpath.core.interrupts import guarded
from effpath.core.selection import Relevance, Selection
from effpath.recording.array_stores import ArrayStore, FileStore, MemoryStore
from effpath.recording.calls import RecordedCall
from effpath.recording.contents import Contents
from effpath.recording.layer_choice import Choice, Selectors
from effpath.recording.recorder import Recorder, Settings
from effpath.recording.run import Run
from effpath.store.files import IfExists, json_array
from effpath.store.journal import Journalled
from effpath.walk.request import NEEDS_MODEL, Request, Task


@guarded
def record(
    model: nn.Module,
    file: str | os.PathLike[str] | None = None,
    *,
    layers: Selectors | None = None,
    gradients: bool = False,
    paths: bool = False,
    on_backward: Callable[[RecordedCall], Any] | None = None,
    theta: float | None = None,
    select: Selection | None = None,
    rank: int | Sequence[int] | None = None,
    target: Any = None,
    against: Any = None,
    direction: int | None = None,
    scores: Callable[[Any], Tensor] | None = None,
    start: str | None = None,
    task: Task = "classification",
    positions: Any = None,
    compression: Literal["gzip"] | None = None,
    if_exists: IfExists = "error",
) -> Iterator[Run]:
    """Record each call of ``model`` inside the block as one batch. The model computes what it would without.

    Args:
        file: The HDF5 file that batches stream to. Without one, they stay in memory.
        layers: Names, patterns, module types or modules. By default all layers are kept, with the op graph
            and weights from which ``extract`` and ``profile`` work offline.
        gradients: Keep the gradients of each ``backward()``. A second one through a batch replaces the first's.
        paths: Select each sample's path as autograd passes each op. They are those that ``extract`` gives.
        on_backward: Called with each call during ``backward()``, from output to input.
        theta, select: As for ``extract``. With ``LastLayers``, only the last layers are kept.
        rank, target, against, direction, scores, start, task, positions: As for ``extract``. What is given
            for each sample runs on through the batches. ``Run.explaining`` takes it a batch at a time.
        compression: ``"gzip"`` makes a smaller file, more slowly.
    """
    if on_backward is not None and not callable(on_backward):
        raise TypeError("on_backward must be a function that takes one call.")
    gradients, paths = _switch("gradients", gradients), _switch("paths", paths)
    asked = {
        "rank": rank,
        "target": target,
        "against": against,
        "direction": direction,
        "positions": positions,
    }
    if not paths and (idle := [name for name, given in asked.items() if given is not None]):
        raise ValueError(
            f"{idle[0]}= says which paths to select. Add paths=True, or pass it to extract later."
        )
    if isinstance(select, Relevance):
        raise NotRecordedError(NEEDS_MODEL)
    request = Request.of(theta=theta, select=select, scores=scores, start=start, task=task, **asked)
    model = unwrap(model)
    names = module_names(model)
    _check_file(file, set(names.values()))
    settings = Settings(Choice(layers, names), request, rank is not None, gradients, paths, on_backward)
    provenance = _provenance(model, settings) | {
        "rank": list(request.ranks) if isinstance(rank, Sequence) else request.ranks[0],
        "compression": compression,
    }
    with _new_store(file, if_exists, compression) as store:
        store.put("meta", {"provenance": json_array(provenance)})
        contents = Contents(store)
        recorder = Recorder(model, contents, settings)
        with observing(model, recorder, parts=True), recorder.running():
            yield Run(contents)
    recorder.warn(stacklevel=5)


def _switch(name: str, given: Any) -> bool:
    if given is not None and not isinstance(given, Integral | np.bool_):
        raise TypeError(
            f"{name} must be True or False, not {given!r}. The second argument names the file, and layers= "
            "chooses layers."
        )
    return bool(given)


def _check_file(file: Any, layers: set[str]) -> None:
    if file is not None and not isinstance(file, str | os.PathLike):
        raise TypeError(
            f"The second argument of record is a file's name, not a {type(file).__name__}. Choose layers with "
            "layers=, and call the model on its input inside the block."
        )
    if file and file in layers:
        warnings.warn(
            f"Recording to a file named {file!r}. For that layer, pass layers={file!r}.", stacklevel=4
        )


def _provenance(model: nn.Module, settings: Settings) -> dict[str, Any]:
    return {
        "model": type(model).__name__,
        "fingerprint": model_fingerprint(model),
        "architecture": architecture_digest(model),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"effpath": __version__, "torch": torch.__version__, "python": platform.python_version()},
        "layers": settings.choice.described(),
        "gradients": settings.gradients,
        "paths": settings.paths,
        "select": settings.request.select.to_json(),
        "against": settings.request.contrast,
        "task": settings.request.task,
    }


@contextmanager
def _new_store(file: str | os.PathLike[str] | None, if_exists: str, compression: Any) -> Iterator[ArrayStore]:
    """A file takes its name when the block ends well. Otherwise its finished batches are left to recover."""
    if file is None:
        yield MemoryStore()
        return
    journal = Journalled(file, if_exists, compression)
    store = FileStore(journal)
    try:
        yield store
        journal.finish()
    except BaseException as error:
        if journal.folder.exists():
            journal.abandon(keep=store.has_batches)
            if store.has_batches:
                error.add_note(f"effpath.recover({str(file)!r}) saves the batches that were finished.")
        raise
    finally:
        store.source = journal.reader
