"""Tables as samples: a column of text, or columns of numbers, and the columns of labels."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from effpath.core.messages import InputError, note, some
from effpath.sources.data import lists
from effpath.sources.data.numbers import is_number, read_numbers
from effpath.sources.data.rows import (
    Table,
    cell_text,
    column_key,
    has_header,
    read_conll,
    read_csv,
    read_json_lines,
)
from effpath.sources.data.source import LABEL_NAMES, Source, Unreadable

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tweet")
WORD_NAMES = ("tokens", "words")
TAG_NAMES = ("tags", "ner tags", "ner", *LABEL_NAMES)
ID_NAMES = ("id", "idx", "index")


def read_table(
    file: Path,
    *,
    inputs: Sequence[str],
    labels: str | None,
    text: bool,
    task: str = "classification",
    class_names: Sequence[str] = (),
    order: Sequence[str] = (),
) -> Source:
    """With ``text``, the model is known to read text. Otherwise the columns tell.

    If the features are the columns of ``order``, which an earlier table had, they are read in that order.
    """
    chosen, classes = [column_key(name) for name in inputs], [column_key(name) for name in class_names]
    usual_labels = TAG_NAMES if task in ("tokens", "multi-label") else LABEL_NAMES
    table = _read(file, chosen, map(column_key, labels.split(",")) if labels else usual_labels, task)
    _check_columns(table, chosen)
    label_columns = _label_columns(table, labels, [n for n in usual_labels if n not in chosen], task, classes)
    identifier = next((name for name in ID_NAMES if name in table.columns and name not in chosen), None)
    if not chosen:
        chosen = _input_columns(table, label_columns, text, task)
        chosen = list(order) if set(chosen) == set(order) else chosen
        text = text or chosen[0] in TEXT_NAMES
    text = text or (len(chosen) <= 2 and all(_is_text(table.columns[name]) for name in chosen))
    if text and len(chosen) > (1 if task == "tokens" else 2):
        raise InputError(
            f"A text model takes one text or, unless it tags words, a pair; but inputs= names {len(chosen)}."
        )
    labelled = f"labels from {some(label_columns, 8)}" if label_columns else "no labels"
    note(f"{file.name}: {'text' if text else 'features, in this order,'} from {some(chosen, 8)}; {labelled}.")

    ids = [f"line {line}" for line in table.lines]
    if identifier and len(set(given := list(map(cell_text, table.columns[identifier])))) == len(ids):
        ids = given
    columns = [table.columns[name] for name in chosen]
    if task == "tokens":
        words = list(map(lists.items, columns[0]))
        columns = [list(map(" ".join, words))]
        text = text or _is_text(columns[0])
    read = partial(_texts, columns) if text else _features(table, chosen).__getitem__
    source = partial(Source, ids, read, lines=table.lines, feature_columns=() if text else tuple(chosen))
    if not label_columns or task in ("regression", "next-token"):
        return source(None)
    if task == "tokens":
        return source(_tags(table, label_columns[0], words))
    if task == "classification":
        return source(_labels(table, label_columns[0]))
    if len(label_columns) == 1:
        return source([lists.label_set(cell, set(classes)) for cell in table.columns[label_columns[0]]])
    rows = _features(table, label_columns).tolist()
    return source([tuple(map(str, row)) for row in rows], label_columns=tuple(label_columns))


def _read(file: Path, inputs: Sequence[str], labels: Iterable[str], task: str) -> Table:
    expected = {*(inputs or TEXT_NAMES + WORD_NAMES * (task == "tokens")), *labels}
    suffix = file.suffix.lower()
    if suffix in JSON_SUFFIXES:
        table = read_json_lines(file)
    elif task == "tokens" and suffix != ".csv" and not has_header(file, expected):
        table = read_conll(file)
    else:
        table = read_csv(file, expected)
    if not table.lines:
        raise InputError(
            f"{file} has no samples. It needs one row for each, and a CSV file a header above them."
        )
    return table


def _check_columns(table: Table, names: Sequence[str]) -> None:
    for name in names:
        if name not in table.columns:
            raise InputError(
                f"{table.file} has no column {name!r}. Its columns are {some(table.columns, 10)}."
            )


def _label_columns(
    table: Table, given: str | None, usual: Sequence[str], task: str, classes: list[str]
) -> list[str]:
    """Outputs that stand alone may have a column each. Those come in the model's order, if it names them."""
    several = task in ("multi-label", "regression")
    if given is None:
        named = several and all(name in table.columns for name in classes)
        return (classes if named else []) or _only(table, usual, "labels=")
    parts = given.split(",") if several and column_key(given) not in table.columns else [given]
    _check_columns(table, names := list(map(column_key, parts)))
    return classes if set(names) == set(classes) else names


def _input_columns(table: Table, labels: Sequence[str], text: bool, task: str) -> list[str]:
    rest = [name for name in table.columns if name not in (*labels, *ID_NAMES)]
    chosen = (
        _only(table, [name for name in WORD_NAMES if name in rest and task == "tokens"], "inputs=")
        or _only(table, [name for name in TEXT_NAMES if name in rest], "inputs=")
        or [name for name in rest if not text and _has_numbers(table.columns[name])]
        or rest
    )
    if not chosen or (text and len(chosen) > 1):
        raise InputError(
            f"{table.file} has the columns {some(table.columns, 10)}. Name the input with inputs=."
        )
    return chosen


def _only(table: Table, usual: Sequence[str], option: str) -> list[str]:
    found = [name for name in table.columns if name in usual]
    if len(found) > 1:
        raise InputError(f"{table.file} has the columns {some(found)}. Choose one with {option}.")
    return found


def _is_text(cells: list[Any]) -> bool:
    return (
        sum(isinstance(cell, str) and re.search(r"[^\W\deE]", cell) is not None for cell in cells)
        > len(cells) / 2
    )


def _has_numbers(cells: list[Any]) -> bool:
    return any(isinstance(cell, list) or is_number(cell_text(cell)) for cell in cells)


def _texts(columns: list[list[Any]], index: int) -> tuple[str, ...]:
    texts = tuple(cell_text(column[index]) for column in columns)
    if not all(texts):
        raise Unreadable("its text is empty")
    return texts


def _labels(table: Table, name: str) -> list[str] | None:
    cells = table.columns[name]
    labels = list(map(cell_text, cells))
    if not any(labels):
        return None
    for line, cell, label in zip(table.lines, cells, labels):
        if not label:
            raise InputError(f"{table.file}, line {line} has no {name!r}. Fill it in, or remove the row.")
        if isinstance(cell, list) and len(cell) != 1:
            raise InputError(
                f'{table.file}, line {line} has a list in {name!r}. Give task="multi-label" or task="tokens".'
            )
    return labels


def _tags(table: Table, name: str, sentences: list[list[str]]) -> list[tuple[str, ...]]:
    found = []
    for line, words, tags in zip(table.lines, sentences, map(lists.items, table.columns[name])):
        if len(tags) != len(words):
            raise InputError(
                f"{table.file}, line {line} has {len(words)} words and {len(tags)} tags in {name!r}. "
                "Give each word one tag."
            )
        found.append(lists.tags_by_word(words, tags))
    return found


def _features(table: Table, names: list[str]) -> np.ndarray:
    """[sample, feature]. A JSON list is as many features as it has numbers."""
    values = read_numbers(
        cell_text(value) for name in names for cell in table.columns[name] for value in _values(cell)
    )
    rows: list[list[float]] = []
    for index, line in enumerate(table.lines):
        row = []
        for name in names:
            for text in map(cell_text, _values(table.columns[name][index])):
                row.append(values[text])
                if not math.isfinite(row[-1]):
                    raise InputError(
                        f"{table.file}, line {line}: {text[:40]!r} in column {name!r} is not a plain number. "
                        "Write all alike, as in 1234.5, or choose the columns with inputs= and labels=."
                    )
        if rows and len(row) != len(rows[0]):
            raise InputError(
                f"{table.file}, line {line} has {len(row)} numbers, "
                f"but line {table.lines[0]} has {len(rows[0])}. Give every sample as many."
            )
        rows.append(row)
    numbers = np.array(rows)
    return numbers.astype(np.int64) if (numbers % 1 == 0).all() and abs(numbers).max() < 2**53 else numbers


def _values(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]
