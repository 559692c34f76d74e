"""``write_report``: the page, and its numbers in a folder beside it."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from effpath.analysis.describing.descriptions import Descriptions
from effpath.analysis.detection.detector import Detector
from effpath.analysis.faithfulness.curves import Faithfulness
from effpath.core.spreadsheets import write_csv
from effpath.effects.circuit import Circuit
from effpath.effects.circuit_sets import ClassCircuits
from effpath.paths.classes import ClassPaths
from effpath.report.content import Content, PathsOrFile
from effpath.report.page import Page, render
from effpath.report.tables import TABLES
from effpath.store.files import Drafts, FilePath, IfExists, checked_destination

if TYPE_CHECKING:
    import pandas as pd


def write_report(
    classes: ClassPaths | FilePath | None,
    out: FilePath,
    *,
    paths: PathsOrFile = None,
    runner_up: PathsOrFile = None,
    other: PathsOrFile = None,
    other_runner_up: PathsOrFile = None,
    set_names: Sequence[str] = ("clean", "other"),
    detector: Detector | FilePath | None = None,
    opposite: PathsOrFile = None,
    relevance: PathsOrFile = None,
    descriptions: Descriptions | None = None,
    circuits: Iterable[Circuit] | FilePath | None = None,
    class_circuits: ClassCircuits | FilePath | None = None,
    faithfulness: Faithfulness | None = None,
    differences: pd.DataFrame | None = None,
    outliers: ArrayLike | None = None,
    checkpoint: PathsOrFile = None,
    examples: bool = True,
    title: str | None = None,
    data: str | None = None,
    if_exists: IfExists = "error",
    progress: bool = True,
) -> None:
    """Write the report: one HTML file that works offline. It needs no model.

    Its numbers go in a folder beside it, as CSV files and ``numbers.json``. For ``report.html`` that is
    ``report_numbers``. Paths and the detector are given as objects, or as the names of their HDF5 files.

    Args:
        classes: The class paths. With None, the page has only the stories of ``paths``, and no numbers.
        out: The HTML file.
        paths: The rank-1 paths of some samples. Annotate them with labels, and thumbnails or tokens.
        runner_up: The rank-2 paths of the same samples.
        other: The rank-1 paths of a second set, such as attacked inputs.
        other_runner_up: The rank-2 paths of the second set.
        set_names: What to call the two sets.
        detector: A fitted detector, to score the samples with.
        opposite: For some or all of the samples, the paths with ``direction=-1``. Maps then show both sides.
        relevance: For some or all of the samples, relevance paths, which then tell their stories. ``paths`` and
            ``classes`` may be relevance paths too.
        descriptions: From ``effpath.describe``: what some units respond to, and which tokens they promote.
        circuits: The circuits of some or all of the samples. Their effects then choose the decisive units.
        class_circuits: One circuit for each class, as from ``circuits.mean("label")``.
        faithfulness: What ``effpath.faithfulness`` measured, to say how far the explanations can be trusted.
        differences: The table from ``effpath.differences``. ``set_names`` names its two groups.
        outliers: A number for each of ``paths``, from ``effpath.outliers``.
        checkpoint: The paths of the same samples in another checkpoint, to show where the two models part.
        examples: Show what each unit responds to. Without, the page is smaller and quicker to write.
        title: The page's heading.
        data: A sentence that describes the data.
        if_exists: ``"replace"`` to write over an earlier report and its numbers.
        progress: Show a progress bar on a step that takes long.
    """
    given = {name: value for name, value in locals().items() if name in Content.__dataclass_fields__}
    checked_page(out, if_exists)
    save(render(Content(**given), progress=progress), out, if_exists)


def save(page: Page, out: FilePath, if_exists: IfExists = "error") -> None:
    """Write the page and, if it has tables, the folder of its numbers."""
    file, numbers = checked_page(out, if_exists), page.numbers["tables"]
    whole, *tables = files_of_numbers(file)
    with Drafts("replace") as drafts:
        if numbers:
            drafts.folder(whole.parent)
            drafts.text(whole).write(json.dumps(page.numbers, allow_nan=False))
        for name, table in numbers.items():
            write_csv(drafts.text(whole.with_name(f"{name}.csv")), table, zip(*table.values()))
        drafts.text(file).write(page.html)  # last, so that a page never appears without its numbers
    earlier = [each for each in tables if each.stem not in numbers] if numbers else [whole, *tables]
    for leftover in earlier + _drafts_of(file):  # an earlier report's numbers would pass for this one's
        leftover.unlink(missing_ok=True)


def files_of_numbers(page: Path) -> list[Path]:
    """``numbers.json``, and every table that a page may have beside it."""
    folder = page.with_name(f"{page.stem}_numbers")
    return [folder / "numbers.json", *(folder / f"{name}.csv" for name in TABLES)]


def checked_page(out: FilePath, if_exists: str) -> Path:
    """The page's file, if it and its numbers may be written."""
    file = checked_destination(out, if_exists)
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is a web page, and {out} does not end in .html. Name it so.")
    numbers = files_of_numbers(file)
    if (folder := numbers[0].parent).is_dir():
        for each in numbers:
            checked_destination(each, "replace" if _drafts_of(file) else if_exists)
    elif folder.exists():
        raise FileExistsError(f"{folder} is a file, and the report's numbers go there. Choose another name.")
    return file


def _drafts_of(file: Path) -> list[Path]:
    """What runs have left that were killed before their page appeared. Any numbers beside them are theirs."""
    return list(file.parent.glob(f"{glob.escape(file.name)}.{'[0-9a-f]' * 8}.tmp"))
