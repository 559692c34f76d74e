"""``write_report``: the page, and its numbers in a folder beside it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from effpath.analysis.detector import Detector
from effpath.core.spreadsheets import write_csv
from effpath.paths.classes import ClassPaths
from effpath.report import about, page
from effpath.report.findings import Findings
from effpath.report.inputs import PathsOrFile, opened
from effpath.report.tables import TABLES, Table, tables
from effpath.store.files import FilePath, IfExists, checked_destination, publish

_JSON = "numbers.json"
_FILES = (_JSON, *(f"{name}.csv" for name in TABLES))


def write_report(
    classes: ClassPaths | FilePath,
    out: FilePath,
    *,
    paths: PathsOrFile = None,
    runner_up: PathsOrFile = None,
    other: PathsOrFile = None,
    other_runner_up: PathsOrFile = None,
    set_names: Sequence[str] = ("clean", "other"),
    detector: Detector | FilePath | None = None,
    title: str | None = None,
    data: str | None = None,
    if_exists: IfExists = "error",
    progress: bool = True,
) -> None:
    """Write the path-similarity report: one HTML file that works offline. It needs no model.

    Its numbers go in a folder beside it, as CSV files and ``numbers.json``. For ``report.html`` that is
    ``report_numbers``. Paths and the detector are given as objects, or as the names of their HDF5 files.

    Args:
        classes: The class paths.
        out: The HTML file.
        paths: The rank-1 paths of some samples. Annotate them with labels, and thumbnails or tokens.
        runner_up: The rank-2 paths of the same samples.
        other: The rank-1 paths of a second set, such as attacked inputs.
        other_runner_up: The rank-2 paths of the second set.
        set_names: What to call the two sets.
        detector: A fitted detector, to score the samples with.
        title: The page's heading.
        data: A sentence that describes the data.
        if_exists: ``"replace"`` to write over an earlier report and its numbers.
        progress: Show a progress bar on a step that takes long.
    """
    file, folder = checked_destinations(out, if_exists)
    with opened(classes, paths, runner_up, other, other_runner_up, set_names, detector) as inputs:
        findings = Findings(inputs, progress=progress)
        title = title or f"Effective paths of {findings.header.origin.model}"
        facts = about.facts(findings, data)
        html, notes = page.render(findings, title, facts, folder.name)
        numbers = tables(findings)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f"{file.name}.", suffix=".tmp") as drafts:
        _write_numbers(Path(drafts), {"title": title, "about": facts, "left_out": notes}, numbers)
        Path(drafts, "page").write_text(html, encoding="utf-8", errors="backslashreplace")
        checked_destinations(out, if_exists)
        folder.mkdir(exist_ok=True)
        for name in _FILES:
            if Path(drafts, name).exists():
                publish(Path(drafts, name), folder / name, if_exists)
            else:
                (folder / name).unlink(missing_ok=True)  # an earlier report's table would pass for this one's
        publish(Path(drafts, "page"), file, if_exists)


def checked_destinations(out: FilePath, if_exists: str) -> tuple[Path, Path]:
    """The page's file and the folder of its numbers, if they may be written."""
    file = checked_destination(out, if_exists)
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is a web page, and {out} does not end in .html. Name it so.")
    folder = file.with_name(f"{file.stem}_numbers")
    if folder.exists():
        if not folder.is_dir():
            raise FileExistsError(
                f"{folder} is a file, and the report's numbers go there. Choose another name."
            )
        for name in _FILES:
            checked_destination(folder / name, if_exists)
    return file, folder


def _write_numbers(folder: Path, heading: dict[str, Any], numbers: dict[str, Table]) -> None:
    (folder / _JSON).write_text(json.dumps(heading | {"tables": numbers}, allow_nan=False), encoding="utf-8")
    for name, table in numbers.items():
        with (folder / f"{name}.csv").open(
            "w", newline="", encoding="utf-8", errors="backslashreplace"
        ) as file:
            write_csv(file, table, zip(*table.values()))
