"""A profile's counts so far: in memory, and as finished parts on disk from which a killed run resumes."""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from effpath.core.errors import MismatchError
from effpath.core.fingerprints import content_digest
from effpath.core.heap import Heap
from effpath.core.selection import Relevance, Selection
from effpath.paths.batch import Origin, PathBatch
from effpath.paths.class_files import StoredCounts, save_counts
from effpath.paths.classes import ClassPaths
from effpath.paths.compatibility import mismatches
from effpath.paths.counts import Counter, Header, Merged
from effpath.paths.layers import Unit
from effpath.profiling.distributed import Processes
from effpath.profiling.part_files import Part, PartFiles, adding_up
from effpath.store.files import Drafts, FilePath, checked_destination, publish
from effpath.store.reading import Reader, file_state

_OTHER_DATA = "data, its order or its batch size"


class Parts:
    """Takes a profile's batches in order, and gives its class paths at the end.

    Each part notes how many batches came before its end, and a digest of them. A resumed run reads those
    batches again without running the model, and goes on only if they are the same. It does run the first,
    since a model's code and ``scores=`` show in no fingerprint.
    """

    def __init__(
        self,
        units: tuple[Unit, ...],
        out: FilePath | None,
        if_exists: str,
        processes: Processes,
        seconds: float,
        budget: float,
        examples: int = 0,
    ) -> None:
        self._units, self._examples, self._if_exists, self._processes = units, examples, if_exists, processes
        self._seconds, self._budget = seconds, budget
        self._counter, self._since = Counter(units, examples), time.monotonic()
        self._batches, self._digest = 0, xxhash.xxh3_128()
        self._heap = Heap()
        self._beginning: dict[str, Any] = {}
        self._before: dict[str, Any] = {"batches": 0}
        self._origin_before: Origin | None = None
        self._published = False
        self._out = None if out is None else Path(out).resolve()
        if self._out is not None:
            self._folder = self._out.with_name(f"{self._out.name}.parts")
            self._marker = self._folder / "published"
            self._resume(self._out)
        processes.wait()

    def _resume(self, out: Path) -> None:
        identity, _, states = (self._marker.read_text() if self._marker.exists() else "").partition("\n")
        if out.exists() and identity == _identity(out):
            # This run's own result: it was killed while clearing up.
            self._if_exists, self._published = "replace", bool(states)
        checked_destination(out, self._if_exists)
        stem, size = f"of-{self._processes.size}", self._processes.size
        if self._published:
            if len(json.loads(states)) != size:
                raise self._refusal(f"number of processes ({len(json.loads(states))} against {size})")
            with closing(StoredCounts(Reader(out))) as result:
                self._go_on_from(result.header, json.loads(states)[self._processes.rank])
            return
        if others := [each for each in self._folder.glob("part-*.h5") if f"-{stem}-" not in each.name]:
            raise self._refusal(f"number of processes ({others[0].name.split('-')[3]} against {size})")
        self._files = PartFiles(self._folder, f"part-{self._processes.rank}-{stem}", out)
        if self._files.parts:
            self._go_on_from(self._files.latest.header, self._files.latest.state)

    def _go_on_from(self, header: Header, state: dict[str, Any]) -> None:
        if header.units != header.layers.countable(self._units):
            raise self._refusal(f"units ({header.units} against {self._units})")
        self._origin_before, self._before = header.origin, state

    def _refusal(self, what: str) -> MismatchError:
        return MismatchError(
            f"{self._folder} holds parts of a run that differs in its {what}, so it cannot be resumed. "
            "Run as before, or delete that folder to start over."
        )

    def check_settings(self, fingerprint: str, select: Selection) -> None:
        if self._origin_before:
            if isinstance(select, Relevance) and select.rule is None:  # the first pass will choose it again
                select = replace(select, rule=getattr(self._origin_before.select, "rule", None))
            self._check_origin(replace(self._origin_before, fingerprint=fingerprint, select=select))

    def _check_origin(self, origin: Origin) -> None:
        if self._origin_before and (differences := mismatches(self._origin_before, origin)):
            raise self._refusal(" and ".join(differences))

    def offer(self, content: Any, extract: Callable[[], list[PathBatch]]) -> None:
        """Count the next batch, whose inputs and labels are ``content``, unless a finished part has it."""
        self._batches += 1
        if self._out is not None:
            self._digest.update(content_digest(content))
        done = self._batches <= self._before["batches"]
        if self._published and not done:
            raise self._refusal("data, of which there was less")
        found = extract() if self._batches == 1 or not done else []
        if self._batches == 1 and self._out is not None:
            self._check_first_batch(found[0])
        if self._batches == self._before["batches"] and self._digest.hexdigest() != self._before["digest"]:
            raise self._refusal(_OTHER_DATA)
        if done:
            return
        for batch in found:
            labels = batch.samples.label
            self._counter.add(batch, labels.tolist(), labels == batch.samples.predicted)
        overdue = time.monotonic() - self._since >= self._seconds
        if self._out is not None and (overdue or self._counter.nbytes > self._budget):
            self._checkpoint()
        self._heap.tidy(self._counter.nbytes)

    def _check_first_batch(self, batch: PathBatch) -> None:
        digest, logits = self._digest.hexdigest(), batch.samples.logit[:64].tolist()
        self._beginning = {"first_batch": digest, "first_logits": logits}
        self._check_origin(batch.origin)
        if self._before["batches"] and digest != self._before["first_batch"]:
            raise self._refusal(_OTHER_DATA)
        if self._before["batches"] and not _alike(logits, self._before["first_logits"]):
            raise self._refusal("model code or scores=")

    def _state(self) -> dict[str, Any]:
        return {"batches": self._batches, "digest": self._digest.hexdigest()} | self._beginning

    def _checkpoint(self) -> None:
        if self._counter.started and self._counter.header.seen:
            self._files.add(self._counter, self._state())
            self._counter, self._since = Counter(self._units, self._examples), time.monotonic()

    def finish(self) -> ClassPaths:
        """Add up the counts of all processes."""
        if self._batches < self._before["batches"]:
            raise self._refusal("data, of which there was more")
        if self._out is None:
            return self._finish_in_memory()
        if not self._published:
            self._finish_on_disk(self._out)
        self._processes.wait()
        if self._processes.rank == 0 and self._folder.exists():
            for file in self._folder.glob("*.h5"):  # the marker goes last, so a kill here costs nothing
                file.unlink()
            shutil.rmtree(self._folder)
        self._processes.wait()
        return ClassPaths(StoredCounts(Reader(self._out)))

    def _finish_in_memory(self) -> ClassPaths:
        counters = _not_empty([each for each in self._processes.gather(self._counter) if each.started])
        merged = _with_every_class(Merged(counters))
        if len(counters) > 1:
            return ClassPaths(Counter.holding(merged))
        counters[0].header = merged.header
        return ClassPaths(counters[0])

    def _finish_on_disk(self, out: Path) -> None:
        if self._processes.rank > 0:
            self._checkpoint()
        self._files.merge_into_base()  # the parts are then no larger than the file that is made of them
        mine = self._files.parts + [self._counter] * self._counter.started
        gathered = self._processes.gather((mine if self._processes.rank else [], self._state()))
        sources = mine + [each for theirs, _ in gathered for each in theirs]
        if self._processes.rank > 0:
            return
        files = [each.file for each in _not_empty(sources) if isinstance(each, Part)]
        if missing := [file for file in files if not file.exists()]:
            raise FileNotFoundError(
                f"{missing[0]} is not visible here: out= must be on a disk that all processes share."
            )
        for earlier in self._folder.glob("merged*"):
            earlier.unlink()
        result = self._folder / "merged.h5" if files else out
        with adding_up(sources) as merged:
            save_counts(_with_every_class(merged), result, self._if_exists)
        if files:
            with Drafts("replace") as drafts:
                drafts.text(self._marker).write(
                    f"{_identity(result)}\n{json.dumps([s for _, s in gathered])}"
                )
            publish(result, out, self._if_exists)


def _not_empty(counted: list[Any]) -> list[Any]:
    if not counted:
        raise ValueError("The loader is empty: it yielded no batch.")
    return counted


def _with_every_class(merged: Merged) -> Merged:
    """With an empty path for each class that was not met, unless the classes are a whole vocabulary."""
    if merged.header.origin.task != "next-token":
        nothing: dict[Any, int] = dict.fromkeys(range(merged.header.origin.classes), 0)
        merged.header = merged.header.plus(replace(merged.header, samples=nothing, seen=nothing))
    return merged


def _identity(file: Path) -> str:
    return " ".join(map(str, file_state(file)))


def _alike(logits: list[float], others: list[float]) -> bool:
    """Equal but for rounding, which may differ on the machine that resumes."""
    shared = min(len(logits), len(others))
    return np.allclose(logits[:shared], others[:shared], rtol=1e-3, atol=1e-4)
