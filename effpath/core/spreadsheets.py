"""CSV files that a spreadsheet shows as they are written."""

import csv
from collections.abc import Iterable
from typing import TextIO

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def write_csv(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that would be taken for a formula gets a leading apostrophe. NaN and None are empty cells.

    Open ``file`` with ``newline=""``.
    """
    writer = csv.writer(file)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)


def as_written(cell: str) -> str:
    """A cell's text without the apostrophe that ``write_csv`` may have put before it."""
    return cell[1:] if _cell(cell[1:]) == cell else cell


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" \n").startswith(_FORMULA) else value
    return value if value == value else None
