"""Tables as samples: a column of text, or columns of numbers, and a column of labels."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from effpath.cli.data.rows import Table, column_key, read_csv, read_json_lines
from effpath.cli.data.source import LABEL_NAMES, Source, Unreadable
from effpath.cli.messages import InputError, note, some

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tweet")
ID_NAMES = ("id", "idx", "index")


def read_table(file: Path, *, inputs: Sequence[str], labels: str | None, text: bool) -> Source:
    """With ``text``, the model is known to read text. Otherwise the columns tell."""
    chosen = [column_key(name) for name in inputs]
    label = None if labels is None else column_key(labels)
    if file.suffix.lower() in JSON_SUFFIXES:
        table = read_json_lines(file)
    else:
        table = read_csv(file, {*(chosen or TEXT_NAMES), *([label] if label else LABEL_NAMES)})
    if not table.lines:
        raise InputError(
            f"{file} has no samples. It needs one row for each, and a CSV file a header above them."
        )
    for name in [*chosen, label]:
        if name is not None and name not in table.columns:
            raise InputError(f"{file} has no column {name!r}. Its columns are {some(table.columns, 10)}.")
    label = label or _only(table, [name for name in LABEL_NAMES if name not in chosen], "--labels")
    identifier = next((name for name in ID_NAMES if name in table.columns and name not in chosen), None)
    if not chosen:
        rest = [name for name in table.columns if name not in (label, *ID_NAMES)]
        usual = _only(table, [name for name in TEXT_NAMES if name in rest], "--inputs")
        numbers = [] if text else [name for name in rest if _has_numbers(table.columns[name])]
        chosen = [usual] if usual else numbers or rest
        if not chosen or (text and len(chosen) > 1):
            raise InputError(
                f"{file} has the columns {some(table.columns, 10)}. Name the input with --inputs."
            )
        text = text or usual is not None
    text = text or (len(chosen) <= 2 and all(_is_text(table.columns[name]) for name in chosen))
    if text and len(chosen) > 2:
        raise InputError(f"A text model takes one text or a pair, but --inputs names {len(chosen)} columns.")
    labelled = f"labels from {label!r}" if label else "no labels"
    note(f"{file.name}: {'text' if text else 'features, in this order,'} from {some(chosen, 8)}; {labelled}.")

    ids = [f"line {line}" for line in table.lines]
    if identifier and len(set(given := [_cell(value) for value in table.columns[identifier]])) == len(ids):
        ids = given
    read = (
        partial(_texts, [table.columns[name] for name in chosen])
        if text
        else _features(table, chosen).__getitem__
    )
    return Source(ids, read, _labels(table, label) if label else None)


def _only(table: Table, usual: Sequence[str], option: str) -> str | None:
    found = [name for name in table.columns if name in usual]
    if len(found) > 1:
        raise InputError(f"{table.file} has the columns {some(found)}. Choose one with {option}.")
    return next(iter(found), None)


def _cell(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _is_text(cells: list[Any]) -> bool:
    return (
        sum(isinstance(cell, str) and re.search(r"[^\W\deE]", cell) is not None for cell in cells)
        > len(cells) / 2
    )


def _has_numbers(cells: list[Any]) -> bool:
    return any(isinstance(cell, list) or math.isfinite(_number(cell, decimal_comma=True)) for cell in cells)


def _texts(columns: list[list[Any]], index: int) -> tuple[str, ...]:
    texts = tuple(_cell(column[index]) for column in columns)
    if not all(texts):
        raise Unreadable("its text is empty")
    return texts


def _labels(table: Table, name: str) -> list[str] | None:
    labels = [_cell(value) for value in table.columns[name]]
    if not any(labels):
        return None
    if not all(labels):
        line = table.lines[labels.index("")]
        raise InputError(f"{table.file}, line {line} has no {name!r}. Fill it in, or remove the row.")
    return labels


def _features(table: Table, names: list[str]) -> np.ndarray:
    """[sample, feature]. A JSON list is as many features as it has numbers."""
    texts = [cell for name in names for cell in table.columns[name] if isinstance(cell, str)]
    # 1,234 alone could be either; 0,5 or 12,25 in a file without points settles it.
    decimal_comma = not any("." in cell for cell in texts) and any(
        "," in cell and not re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", cell) for cell in texts
    )
    rows: list[list[float]] = []
    for index, line in enumerate(table.lines):
        row = []
        for name in names:
            cell = table.columns[name][index]
            for value in cell if isinstance(cell, list) else [cell]:
                row.append(_number(value, decimal_comma))
                if not math.isfinite(row[-1]):
                    raise InputError(
                        f"{table.file}, line {line}: {_cell(value)[:40]!r} in column {name!r} is not a "
                        "plain number. "
                        "Write it like 1234.5, or choose the columns with --inputs and --labels."
                    )
        if rows and len(row) != len(rows[0]):
            raise InputError(
                f"{table.file}, line {line} has {len(row)} numbers, "
                f"but line {table.lines[0]} has {len(rows[0])}. "
                "Give every sample as many."
            )
        rows.append(row)
    numbers = np.array(rows)
    return numbers.astype(np.int64) if (numbers % 1 == 0).all() and abs(numbers).max() < 2**53 else numbers


def _number(value: Any, decimal_comma: bool) -> float:
    if isinstance(value, str):
        value = {"true": "1", "false": "0"}.get(value.lower(), value).replace("−", "-")
        value = value.replace(",", ".") if decimal_comma else value
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
