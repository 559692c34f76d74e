"""Reads the lists of units and of ids that commands take, such as those that other commands wrote."""

import math
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from effpath.core.messages import InputError, some
from effpath.core.spreadsheets import as_written
from effpath.sources.data.numbers import read_numbers
from effpath.sources.data.rows import read_csv, read_lines


def listed_units(file: Path) -> list[tuple[str, int]]:
    """Layers and indices. Of a table from ``differences``, only those that its first group uses more."""
    table = read_csv(file, {"layer", "unit"})
    columns = table.columns
    if not {"layer", "unit"} <= columns.keys():
        raise InputError(f"{file} has the columns {some(columns, 8)}, and needs 'layer' and 'unit'.")
    if "weight" in columns.get("kind", ()):
        raise InputError(f"{file} lists weights, and only channels and heads can be switched off.")
    differences = columns.get("difference", ["1"] * len(table.lines))
    values, units = read_numbers([*differences, *columns["unit"]]), []
    for line, layer, unit, difference in zip(table.lines, columns["layer"], columns["unit"], differences):
        if not (values[unit] >= 0 and values[unit].is_integer()) or math.isnan(values[difference]):
            raise InputError(
                f"{file}, line {line} needs a whole number as its unit, and a number as its difference."
            )
        units += [(as_written(layer), int(values[unit]))] * (values[difference] > 0)
    return units


def listed_ids(file: Path) -> list[str]:
    """One a line, or those in a table's column ``id``."""
    if not file.is_file():
        raise InputError(f"There is no file {file}. --split takes a file of ids, or the word wrong.")
    columns = read_csv(file, {"id"}).columns if file.suffix.lower() in (".csv", ".tsv") else {}
    return [as_written(each) for each in columns.get("id") or read_lines(file) if each]


def comparable(ids: Iterable[object]) -> list[str]:
    """macOS stores the accents in file names apart from their letters."""
    return [unicodedata.normalize("NFC", str(each)) for each in ids]
