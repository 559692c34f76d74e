"""``record``: keeping layers' inputs, outputs and gradients, and selecting paths during ``backward()``."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal

import torch
from torch import Tensor, nn

from effpath import __version__
from effpath.capture.hooks import observing
from effpath.capture.names import module_names, unwrap
from effpath.core.fingerprints import model_fingerprint
from effpath.core.selection import Selection, chosen
from effpath.recording.array_stores import FileStore, MemoryStore
from effpath.recording.calls import RecordedCall
from effpath.recording.choice import Choice, Selectors
from effpath.recording.recorder import Recorder
from effpath.recording.run import Run
from effpath.store.files import IfExists, json_array
from effpath.store.journal import Journalled
from effpath.walk.request import Request


@contextmanager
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
    scores: Callable[[Any], Tensor] | None = None,
    compression: Literal["gzip"] | None = None,
    if_exists: IfExists = "error",
) -> Iterator[Run]:
    """Record each call of ``model`` inside the block as one batch. The model computes what it would without.

    Args:
        file: The HDF5 file that batches stream to. Without one, they stay in memory.
        layers: Names, patterns, module types or modules. By default all layers are kept, with the op graph
            and weights from which ``extract`` and ``profile`` work offline.
        gradients: Keep the gradients of each ``backward()``. A second one through a batch replaces the first's.
        paths: Select each sample's rank-1 path as autograd passes each op.
        on_backward: Called with each call during ``backward()``, from output to input.
        theta, select, scores: As for ``extract``. With ``LastLayers``, only the last layers are kept.
        compression: ``"gzip"`` makes a smaller file, more slowly.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if on_backward is not None and not callable(on_backward):
        raise TypeError("on_backward must be a function that takes one call.")
    model, request = unwrap(model), Request(chosen(theta, select), scores=scores)
    layers = layers if layers is None or isinstance(layers, str | type | nn.Module) else list(layers)
    choice = Choice(layers, module_names(model))
    provenance = {
        "model": type(model).__name__,
        "fingerprint": model_fingerprint(model),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"effpath": __version__, "torch": torch.__version__, "python": platform.python_version()},
        "layers": None if layers is None else choice.described(),
        "gradients": bool(gradients),
        "paths": bool(paths),
        "select": request.select.to_json(),
        "compression": compression,
    }
    journal = None if file is None else Journalled(file, if_exists, compression)
    store = MemoryStore() if journal is None else FileStore(journal)
    run = None
    try:
        store.put("meta", {"provenance": json_array(provenance)})
        recorder = Recorder(model, store, choice, request, on_backward)
        run = recorder.run
        with observing(model, recorder), recorder.running():
            yield run
        if journal:
            journal.finish()
    except BaseException as error:
        if journal and journal.folder.exists():
            journal.abandon(keep=(kept := bool(run and run._count)))
            if kept:
                error.add_note(f"effpath.recover({str(file)!r}) saves the batches that were finished.")
        raise
    finally:
        if journal and isinstance(store, FileStore):
            store.source = journal.reader
    choice.warn_of_unmet()
