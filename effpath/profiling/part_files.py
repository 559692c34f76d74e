"""One process's finished counts on disk, merged as they come so that they need at most twice the final file.

Shuffled data puts much the same units into every part, so parts left alone would grow without bound. They are
merged into a *base*, which holds all counts from the first batch on. While that is small, each checkpoint rewrites
it. A large base is split by class into several files, and checkpoints are added beside it until they reach a share
of its size. It is then rewritten one file at a time, so only one file of it ever exists twice.

A file is deleted only once others hold all its counts, and ``_drop_superseded`` can tell from the files alone which
those are. So a kill at any moment loses nothing and counts nothing twice.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter as Totals
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from effpath.core.errors import FileFormatError
from effpath.paths.class_files import StoredCounts, save_counts
from effpath.paths.counts import Counter, Counts, Group, Merged
from effpath.paths.examples import Examples
from effpath.paths.tally import Tally, stored_units
from effpath.store.disk import make_folder
from effpath.store.reading import Reader

_SMALL_BYTES = 1 << 22
_BASE_FILES = 8
_SHARE_BESIDE_BASE = 0.5
_OPEN_AT_ONCE = 32


class Part(Counts):
    """A file of counts from the checkpoints after batch ``first`` to that after batch ``last``.

    Its ``header`` lists only the classes for which no later file has taken its place.
    """

    def __init__(self, file: Path) -> None:
        self.file, self.nbytes = file, file.stat().st_size
        self._stored = stored = StoredCounts(Reader(file))
        self.header, self.state = stored.header, stored.meta["resume"]
        self.last: int = self.state["batches"]
        self.first: int = self.state.get("first", self.last)  # format version 1 has one checkpoint in a part
        units = stored_units(self.header.units)
        self.keys = {key: sum(int(stored.sizes(key, u).sum()) for u in units) for key in self.header.samples}
        self._end = [key for key, samples in self.header.samples.items() if samples][-1:], units[-1]
        stored.close()

    def read(self, group: Group, unit: str) -> Tally:
        tally = self._stored.read(group, unit)
        if ([group], unit) == self._end:  # a merge of many processes' files must not hold them all open
            self.close()
        return tally

    def examples(self) -> Examples | None:
        try:
            return self._stored.examples()
        finally:
            self.close()

    def close(self) -> None:
        self._stored.close()


class PartFiles:
    """The files ``STEM-NUMBER.h5`` in a folder. ``parts`` lists them from the earliest batches to the latest."""

    def __init__(self, folder: Path, stem: str, out: Path) -> None:
        self._folder, self._stem, self._out = folder, stem, out
        files = sorted(folder.glob(f"{stem}-*.h5"))
        self._numbers = itertools.count(int(files[-1].stem.rpartition("-")[2]) + 1 if files else 0)
        self.parts = list(map(Part, files))
        for draft in folder.glob(f"{stem}-*.tmp"):
            draft.unlink()
        self._drop_superseded()
        seen = sum(sum(part.header.seen.values()) for part in self.parts)
        if self.parts and self.latest.state.get("seen", seen) != seen:
            raise FileFormatError(f"{folder} has lost some of its parts. Delete that folder to start over.")

    @property
    def latest(self) -> Part:
        return max(self.parts, key=lambda part: part.last)

    def add(self, counter: Counter, state: dict[str, Any]) -> None:
        """Keep the counts since the last checkpoint, and the ``state`` from which a run can resume."""
        make_folder(self._folder, self._out)
        state = state | {"seen": sum(sum(each.header.seen.values()) for each in (*self.parts, counter))}
        keys, new_keys = self._keys_by_class(), counter.nbytes // 12
        # Splitting by class saves no room if one class is much of the whole.
        cheap = self._bytes(self.parts) < _SMALL_BYTES or keys.total() <= 4 * max([new_keys, *keys.values()])
        if cheap:
            self.merge_into_base()
            with adding_up([*self.parts, counter]) as merged:
                self._write(merged, state | {"first": 0})
            return
        base = self._bytes(self.parts) - self._bytes(self._beside_base)
        new_bytes = counter.nbytes // 3  # sparse counts compress about that well
        if len(self.parts) == 1 or self._bytes(self._beside_base) + new_bytes > _SHARE_BESIDE_BASE * base:
            self.merge_into_base(split=True)
        self._write(counter, state)
        self._thin_out()

    def merge_into_base(self, split: bool = False) -> None:
        """Leave each class in one file. With ``split``, also divide a base that is a single file."""
        if not self._beside_base and not (split and len(self.parts) == 1):
            return
        self._thin_out()
        state, keys = self.latest.state | {"first": 0}, self._keys_by_class()
        with adding_up(self.parts) as merged:
            whole = merged.header
            for number, classes in enumerate(_even_runs({key: keys[key] for key in whole.samples})):
                self._write(Merged(merged.sources, only=whole.only(classes), examples=not number), state)

    def _thin_out(self) -> None:
        """Merge the smallest run of neighbouring checkpoints, until all files can be open at once."""
        while len(parts := self._beside_base) > _OPEN_AT_ONCE:
            length = max(2, _OPEN_AT_ONCE // 2)
            run = min((parts[low : low + length] for low in range(len(parts) - length + 1)), key=self._bytes)
            with adding_up(run) as merged:
                self._write(merged, run[-1].state | {"first": run[0].first})

    def _write(self, counts: Counts, state: dict[str, Any]) -> None:
        file = self._folder / f"{self._stem}-{next(self._numbers):07}.h5"
        save_counts(counts, file, "error", {"resume": state})
        self.parts.append(Part(file))
        self._drop_superseded()

    def _drop_superseded(self) -> None:
        """Going back from the latest, a file counts for a class if it ends before all that is covered so far."""
        covered_from: dict[Group, float] = {}
        for part in sorted(self.parts, key=lambda part: (part.last, part.file.name), reverse=True):
            classes = [key for key in part.header.samples if part.last < covered_from.get(key, math.inf)]
            covered_from |= dict.fromkeys(classes, part.first)
            part.header = part.header.only(classes)
            if not classes:
                part.close()
                part.file.unlink()
                self.parts.remove(part)
        self.parts.sort(key=lambda part: (part.first, part.last))

    @property
    def _beside_base(self) -> list[Part]:
        return [part for part in self.parts if part.first]

    @staticmethod
    def _bytes(parts: list[Part]) -> int:
        return sum(part.nbytes for part in parts)

    def _keys_by_class(self) -> Totals[Group]:
        keys: Totals[Group] = Totals()
        for part in self.parts:
            keys.update({key: part.keys[key] for key in part.header.samples})
        return keys


@contextmanager
def adding_up(sources: list[Any]) -> Iterator[Merged]:
    """The sum of some counts, whose files are closed afterwards."""
    sources = list(sources)
    try:
        yield Merged(sources)
    finally:
        for source in sources:
            source.close()


def _even_runs(sizes: dict[Group, int]) -> Iterator[list[Group]]:
    """The classes in order, in runs that each hold at most a share of the whole, or else one class."""
    most, run, held = sum(sizes.values()) / _BASE_FILES, list[Group](), 0
    for key, size in sizes.items():
        if held and held + size > most:
            yield run
            run, held = [], 0
        run.append(key)
        held += size
    yield run
