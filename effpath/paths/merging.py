"""Merges class paths on disk, with a progress bar."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from effpath.paths.classes import ClassPaths
from effpath.paths.counts import Group, Merged, merged_jobs
from effpath.paths.tally import Tally, stored_units
from effpath.store.files import IfExists


def merge_into(out: Path, parts: Sequence[ClassPaths], if_exists: IfExists) -> None:
    class Watched(Merged):
        def read(self, group: Group, unit: str) -> Tally:  # saving reads each unit of each class once
            tally = super().read(group, unit)
            bar.update()
            return tally

    merged = Watched(merged_jobs([part.counts for part in parts]).sources)
    total = len(merged.header.samples) * len(stored_units(merged.header.units))
    with tqdm(desc="merge", total=total, unit="part") as bar:
        ClassPaths(merged).save(out, if_exists=if_exists)
