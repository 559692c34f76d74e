"""Tables as samples: a column of text, or columns of numbers, and the columns of labels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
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
    read_texts,
)
from effpath.sources.data.source import LABEL_NAMES, Source, Unreadable
from effpath.sources.models.names import literal
from effpath.sources.models.text import is_chat

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tweet")
PROMPT_NAMES = ("prompt", "messages", "conversation", "chat", "question")
ANSWER_NAMES = ("answer", "completion", "response")
WORD_NAMES = ("tokens", "words")
TAG_NAMES = ("tags", "ner tags", "ner", *LABEL_NAMES)
ID_NAMES = ("id", "idx", "index")


@dataclass(frozen=True)
class Columns:
    """What the user and the model say of a table's columns."""

    inputs: Sequence[str] = ()
    labels: str | None = None
    #: Whether the model is known to read text. Otherwise the columns tell.
    text: bool = False
    task: str = "classification"
    #: Outputs that may have a column each.
    class_names: Sequence[str] = ()
    #: The feature columns of an earlier table. If this one has the same, they are read in that order.
    order: Sequence[str] = ()

    @property
    def usual_labels(self) -> Sequence[str]:
        return TAG_NAMES if self.task in ("tokens", "multi-label") else LABEL_NAMES


def read_table(file: Path, asked: Columns) -> Source:
    task, suffix = asked.task, file.suffix.lower()
    inputs = asked.inputs or TEXT_NAMES + PROMPT_NAMES + WORD_NAMES * (task == "tokens")
    expected = set(
        map(column_key, (*inputs, *(asked.labels.split(",") if asked.labels else asked.usual_labels)))
    )
    if suffix in JSON_SUFFIXES:
        table = read_json_lines(file)
    elif task == "tokens" and suffix != ".csv" and not has_header(file, expected):
        table = read_conll(file)
    elif (
        suffix == ".txt"
        and asked.text
        and not (asked.inputs or asked.labels or has_header(file, expected, 5))
    ):
        table = read_texts(file)
    else:
        table = read_csv(file, expected, exact=task == "next-token")
    return table_source(table, asked)


def table_source(table: Table, asked: Columns, *, find_labels: bool = True) -> Source:
    if not table.lines:
        raise InputError(
            f"{table.file} has no samples. It needs one row for each, and a CSV file a header above them."
        )
    text, task = asked.text, asked.task
    chosen, classes = (list(map(column_key, names)) for names in (asked.inputs, asked.class_names))
    _check_columns(table, chosen)
    usual = [name for name in asked.usual_labels if name not in chosen]
    label_columns = _label_columns(table, asked.labels, usual, task, classes) if find_labels else []
    if task == "next-token" and find_labels and not label_columns and len(table.columns) > 1:
        label_columns = [name for name in ANSWER_NAMES if name in table.columns and name not in chosen][:1]
    identifier = next((name for name in ID_NAMES if name in table.columns and name not in chosen), None)
    if not chosen:
        chosen = _input_columns(table, label_columns, text, task)
        chosen = list(asked.order) if set(chosen) == set(asked.order) else chosen
        text = text or chosen[0] in TEXT_NAMES
    text = text or (len(chosen) <= 2 and all(_is_text(table.columns[name]) for name in chosen))
    if text and len(chosen) > (1 if task == "tokens" else 2):
        raise InputError(
            f"A text model takes one text or, unless it tags words, a pair; but inputs= names {len(chosen)}."
        )
    labelled = (
        f"labels from {some(label_columns, 8)}"
        if label_columns
        else "no labels" + " in it" * (not find_labels)
    )
    kind = "text" if text else "features, in this order,"
    note(f"{Path(table.file).name}: {kind} from {some(chosen, 8)}; {labelled}.")

    ids = [f"{'line' if table.index is None else 'row'} {line}" for line in table.lines]
    for given in (table.index, identifier and list(map(cell_text, table.columns[identifier]))):
        ids = list(given) if given and len(set(given)) == len(ids) else ids
    columns = [table.columns[name] for name in chosen]
    if task == "tokens":
        words = list(map(lists.items, columns[0]))
        columns = [list(map(" ".join, words))]
        text = text or _is_text(columns[0])
    read = partial(_texts, table, columns) if text else _features(table, chosen).__getitem__
    lines = table.lines if table.index is None else None
    source = partial(Source, ids, read, lines=lines, feature_columns=() if text else tuple(chosen))
    if not label_columns or task == "regression":
        return source(None)
    cells = table.columns[label_columns[0]]
    if task == "next-token":
        answers = [cell if isinstance(cell, str | list) else cell_text(cell) for cell in cells]
        return source(answers if any(answers) else None)
    if task == "tokens":
        return source(_tags(table, label_columns[0], words))
    if task == "classification":
        return source(_labels(table, label_columns[0]))
    if len(label_columns) == 1:
        return source([lists.label_set(cell, set(classes)) for cell in cells])
    rows = _features(table, label_columns).tolist()
    return source([tuple(map(str, row)) for row in rows], label_columns=tuple(label_columns))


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
        or _only(table, [name for name in PROMPT_NAMES if name in rest and text], "inputs=")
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


def _texts(table: Table, columns: list[list[Any]], index: int) -> Any:
    return text_of([column[index] for column in columns], table.place(index))


def text_of(cells: list[Any], place: str) -> Any:
    """A sample's texts exactly as they are, or its messages, which a CSV file has as JSON or as Python prints them."""
    first = cells[0]
    chat = literal(first) if isinstance(first, str) and re.match(r"\s*\[\s*\{", first) else first
    if is_chat(chat) and len(cells) == 1:
        return list(chat)
    if odd := [cell for cell in cells if not isinstance(cell, str | int | float | None)]:
        raise InputError(
            f"{place} has a {type(odd[0]).__name__} in place of a text. "
            "A chat is a list of messages, each with a 'role' and a 'content'."
        )
    if not all(cell_text(cell) and cell == cell for cell in cells):  # pandas has NaN for a missing text
        raise Unreadable("its text is empty")
    return tuple(map(str, cells))


def _labels(table: Table, name: str) -> list[str] | None:
    cells = table.columns[name]
    labels = list(map(cell_text, cells))
    if not any(labels):
        return None
    for row, (cell, label) in enumerate(zip(cells, labels)):
        if not label:
            raise InputError(f"{table.place(row)} has no {name!r}. Fill it in, or remove the row.")
        if isinstance(cell, list) and len(cell) != 1:
            raise InputError(
                f'{table.place(row)} has a list in {name!r}. Give task="multi-label" or task="tokens".'
            )
    return labels


def _tags(table: Table, name: str, sentences: list[list[str]]) -> list[tuple[str, ...]]:
    found = []
    for row, (words, tags) in enumerate(zip(sentences, map(lists.items, table.columns[name]))):
        if len(tags) != len(words):
            raise InputError(
                f"{table.place(row)} has {len(words)} words and {len(tags)} tags in {name!r}. "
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
    for index in range(len(table.lines)):
        row = []
        for name in names:
            for text in map(cell_text, _values(table.columns[name][index])):
                row.append(values[text])
                if not math.isfinite(row[-1]):
                    raise InputError(
                        f"{table.place(index)}: {text[:40]!r} in column {name!r} is not a plain number. "
                        "Write all alike, as in 1234.5, or choose the columns with inputs= and labels=."
                    )
        if rows and len(row) != len(rows[0]):
            raise InputError(
                f"{table.place(index)} has {len(row)} numbers, "
                f"but the first has {len(rows[0])}. Give every sample as many."
            )
        rows.append(row)
    numbers = np.array(rows)
    return numbers.astype(np.int64) if (numbers % 1 == 0).all() and abs(numbers).max() < 2**53 else numbers


def _values(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]
