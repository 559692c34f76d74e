"""A profile's counts so far: in memory, and as finished parts on disk from which a killed run resumes."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from effpath.core.errors import MismatchError
from effpath.core.fingerprints import content_digest
from effpath.core.heap import Heap
from effpath.core.selection import Selection
from effpath.paths.batch import PathBatch
from effpath.paths.class_files import StoredCounts, save_counts
from effpath.paths.classes import ClassPaths
from effpath.paths.counts import Counter, Counts, Merged
from effpath.paths.layers import Unit
from effpath.profiling.team import Team
from effpath.store.files import FilePath, checked_destination, publish
from effpath.store.reading import Reader

_OPEN_AT_ONCE = 64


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
        team: Team,
        seconds: float,
        budget: float,
        examples: int = 0,
    ) -> None:
        self._examples = examples
        self._units, self._if_exists, self._team, self._seconds, self._budget = (
            units,
            if_exists,
            team,
            seconds,
            budget,
        )
        self._counter, self._since = Counter(units, examples), time.monotonic()
        self._batches, self._digest = 0, xxhash.xxh3_128()
        self._heap = Heap()
        self._written: list[Path] = []
        self._resumed: StoredCounts | None = None
        self._out = None if out is None else Path(out).resolve()
        if self._out is not None:
            self._folder = self._out.with_name(f"{self._out.name}.parts")
            self._marker = self._folder / "published"
            if (
                self._marker.exists()
                and self._out.exists()
                and self._marker.read_text() == _identity(self._out)
            ):
                self._if_exists = "replace"  # this run's own result: it was killed while clearing up
            checked_destination(self._out, self._if_exists)
            self._find_parts()
        team.wait()

    def _find_parts(self) -> None:
        stem = f"of-{self._team.size}"
        if others := [each for each in self._folder.glob("part-*.h5") if f"-{stem}-" not in each.name]:
            raise self._refusal(
                f"number of processes ({others[0].name.split('-')[3]} against {self._team.size})"
            )
        self._written = sorted(self._folder.glob(f"part-{self._team.rank}-{stem}-*.h5"))
        if self._written:
            with closing(StoredCounts(Reader(self._written[-1]))) as self._resumed:
                if self._resumed.header.units != self._units:
                    raise self._refusal(f"units ({self._resumed.header.units} against {self._units})")

    def _refusal(self, what: str) -> MismatchError:
        return MismatchError(
            f"{self._folder} holds parts of a run that differs in its {what}, so it cannot be resumed. "
            "Run as before, or delete that folder to start over."
        )

    def check_settings(self, fingerprint: str, select: Selection) -> None:
        if self._resumed:
            before = self._resumed.header.origin
            if differences := before.differences(replace(before, fingerprint=fingerprint, select=select)):
                raise self._refusal(" and ".join(differences))

    def offer(self, content: Any, extract: Callable[[], list[PathBatch]]) -> None:
        """Count the next batch, whose inputs and labels are ``content``, unless a finished part has it."""
        self._batches += 1
        if self._out is not None:
            self._digest.update(content_digest(content))
        before: dict[str, Any] = self._resumed.meta["resume"] if self._resumed else {"batches": 0}
        done = self._batches <= before["batches"]
        found = extract() if self._batches == 1 or not done else []
        if self._batches == 1 and self._out is not None:
            self._first_batch, self._first_logits = (
                self._digest.hexdigest(),
                found[0].samples.logit[:64].tolist(),
            )
            if self._resumed:
                self.check_settings(found[0].origin.fingerprint, found[0].origin.select)
            if done and self._first_batch != before["first_batch"]:
                raise self._refusal("data, its order or its batch size")
            if done and not _alike(self._first_logits, before["first_logits"]):
                raise self._refusal("model code or scores=")
        if self._batches == before["batches"] and self._digest.hexdigest() != before["digest"]:
            raise self._refusal("data, its order or its batch size")
        if done:
            return
        for batch in found:
            labels = batch.samples.label
            self._counter.add(batch, labels.tolist(), labels == batch.samples.predicted)
        overdue = time.monotonic() - self._since >= self._seconds
        if self._out is not None and (overdue or self._counter.nbytes > self._budget):
            self._write_part()
        self._heap.tidy()

    def _write_part(self) -> None:
        self._folder.mkdir(exist_ok=True)
        file = self._folder / f"part-{self._team.rank}-of-{self._team.size}-{len(self._written):07}.h5"
        state = {"batches": self._batches, "digest": self._digest.hexdigest()}
        state |= {"first_batch": self._first_batch, "first_logits": self._first_logits}
        save_counts(self._counter, file, "error", {"resume": state})
        self._written.append(file)
        self._counter, self._since = Counter(self._units, self._examples), time.monotonic()

    def finish(self) -> ClassPaths:
        """Merge the parts of all processes."""
        if self._resumed and self._batches < self._resumed.meta["resume"]["batches"]:
            raise self._refusal("data, of which there was more")
        if self._out is None:
            counters = [each for each in self._team.gather(self._counter) if each.started]
            _require_batches(counters)
            merged = _of_every_class(counters)
            if len(counters) > 1:
                return ClassPaths(Counter.holding(merged))
            counters[0].header = merged.header
            return ClassPaths(counters[0])
        if self._counter.started:
            self._write_part()
        files = [file for written in self._team.gather(self._written) for file in written]
        _require_batches(files)
        if self._team.rank == 0:
            self._publish(files, self._out)
        self._team.wait()
        return ClassPaths(StoredCounts(Reader(self._out)))

    def _publish(self, files: list[Path], out: Path) -> None:
        if missing := [file for file in files if not file.exists()]:
            raise FileNotFoundError(
                f"{missing[0]} is not visible here: out= must be on a disk that all processes share."
            )
        level, depth = files, 0
        while not depth or len(level) > 1:
            groups = [level[low : low + _OPEN_AT_ONCE] for low in range(0, len(level), _OPEN_AT_ONCE)]
            depth += 1
            level = [self._folder / f"merged-{depth}-{i}.h5" for i in range(len(groups))]
            for group, file in zip(groups, level):
                with ExitStack() as stack:
                    sources = [stack.enter_context(closing(StoredCounts(Reader(each)))) for each in group]
                    save_counts(_of_every_class(sources), file, "replace")
        self._marker.write_text(_identity(level[0]))
        publish(level[0], out, self._if_exists)
        for file in reversed(files):  # whatever a kill leaves is again the beginning of a run
            file.unlink()
        shutil.rmtree(self._folder)


def _require_batches(counted: list[Any]) -> None:
    if not counted:
        raise ValueError("The loader is empty: it yielded no batch.")


def _of_every_class(sources: list[Any]) -> Counts:
    """The sources added up, with an empty path for each class that none of them met."""
    merged = Merged(sources)
    nothing: dict[Any, int] = dict.fromkeys(range(merged.header.origin.classes), 0)
    merged.header = merged.header.plus(replace(merged.header, samples=nothing, seen=nothing))
    return merged


def _identity(file: Path) -> str:
    status = file.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _alike(logits: list[float], others: list[float]) -> bool:
    """Equal but for rounding, which may differ on the machine that resumes."""
    shared = min(len(logits), len(others))
    return np.allclose(logits[:shared], others[:shared], rtol=1e-3, atol=1e-4)
