"""Splits a CSV, JSON Lines or CoNLL file into named columns, as spreadsheets and people save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from effpath.core.messages import InputError, some

#: Tables are read whole.
MAX_BYTES = 256 * 2**20
DELIMITERS = ",\t;|"
_ROWS_TO_FIND_THE_HEADER = 50


@dataclass(frozen=True)
class Table:
    file: Path | str
    #: The line on which each row starts, or in a data frame its number.
    lines: list[int]
    #: By :func:`column_key`. A cell of a CSV file is a string; one of JSON Lines is any JSON value.
    columns: dict[str, list[Any]]
    #: A data frame's index.
    index: list[str] | None = None

    def place(self, row: int) -> str:
        return f"{self.file}, " + (
            f"line {self.lines[row]}" if self.index is None else f"row {self.index[row]}"
        )


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def cell_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def frame_table(frame: Any) -> Table:
    """From a data frame, what turns into one, or a mapping of columns."""
    import pandas as pd

    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else pd.DataFrame(frame)
    names = [column_key(str(name)) for name in frame.columns]
    _check_unique("The data frame", names)
    cells = frame.astype(object).where(frame.notna(), None).to_numpy().T.tolist()
    plain = ([cell.tolist() if hasattr(cell, "tolist") else cell for cell in column] for column in cells)
    return Table(
        "The data frame", list(range(len(frame))), dict(zip(names, plain)), list(map(str, frame.index))
    )


def read_csv(file: Path, expected: Collection[str], *, exact: bool = False) -> Table:
    """``expected`` has the keys of columns that the header may have, which tell it from a title.

    With ``exact``, cells keep the white space at their ends, but for spaces that the header shows to be layout.
    """
    text = _text(file)
    delimiter, header_line = _layout(file, text, expected)
    spaced = re.search(r"(^|[,;|\t]) ", text.split("\n", header_line)[header_line - 1])
    tidy = str.strip if not exact else (lambda cell: cell.rstrip(" ")) if spaced else None
    rows = (row for row in _rows(file, text, delimiter, strict=True, tidy=tidy) if row[0] >= header_line)
    header = [column_key(cell) for cell in next(rows)[1]]
    if all(re.fullmatch(r"[\d.,e+ ]*", name) for name in header) and header[-2:] != _counted(header)[-2:]:
        raise InputError(f"{file} starts with numbers. Add a first row that names the columns.")
    _check_unique(f"{file}, line {header_line}", header)
    table = Table(file, [], {name: [] for name in header if name})  # pandas leaves its index unnamed
    for line, cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{file}, line {line} has {len(cells)} cells, but the header on line {header_line} has "
                f"{len(header)}. Put quotes around a cell that contains {delimiter!r}."
            )
        if len(header) > 1 and [column_key(cell) for cell in cells] == header:  # files joined end to end
            continue
        table.lines.append(line)
        for name, cell in zip(header, cells + [""] * len(header)):
            if name:
                table.columns[name].append(cell)
    return table


def read_json_lines(file: Path) -> Table:
    records = {}
    for line, text in enumerate(io.StringIO(_text(file), newline=None), 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{file}, line {line} is not a JSON object. Write one whole object on each line."
            )
        _check_unique(f"{file}, line {line}", [column_key(name) for name in record])
        records[line] = {column_key(name): value for name, value in record.items()}
    names = dict.fromkeys(name for record in records.values() for name in record)
    return Table(
        file, list(records), {name: [record.get(name) for record in records.values()] for name in names}
    )


def read_conll(file: Path) -> Table:
    """The columns ``words`` and ``tags``, from a line for each word and an empty line after each sentence."""
    lines = [
        (line, re.split(r"\t+" if "\t" in text else " +", text.strip()) if text.strip() else [])
        for line, text in enumerate(io.StringIO(_text(file)), 1)
        if not re.match(r"-DOCSTART-|# [\w ]+ = ", text)
    ]
    width = next((len(cells) for _, cells in lines if cells), 0)
    table = Table(file, [], {"words": []} | ({"tags": []} if width > 1 else {}))
    for filled, group in groupby(lines, lambda each: bool(each[1])):
        if not filled:
            continue
        sentence = list(group)
        for line, cells in sentence:
            if len(cells) != width:
                raise InputError(
                    f"{file}, line {line} has {len(cells)} columns, but the first word has {width}. Write a "
                    "word and its tag on each line, or for whole sentences a first line with the word 'text'."
                )
        table.lines.append(sentence[0][0])
        for column, index in zip(table.columns.values(), (0, -1)):
            column.append([cells[index] for _, cells in sentence])
    return table


def read_texts(file: Path) -> Table:
    """The column ``text``, from a file with one on each line."""
    texts = {line: text for line, text in enumerate(_text(file).split("\n"), 1) if text.strip()}
    return Table(file, list(texts), {"text": list(texts.values())})


def read_lines(file: Path) -> list[str]:
    return [line.strip() for line in _text(file).split("\n") if line.strip()]


def has_header(file: Path, expected: Collection[str], lines: int = 1) -> bool:
    """Whether the first lines name one of the ``expected`` columns, as those of a CoNLL file do not."""
    first = ",".join(_text(file).lstrip().split("\n", lines)[:lines])
    return any(column_key(cell.strip('"')) in expected for cell in re.split(f"[{DELIMITERS}]", first))


def _counted(header: list[str]) -> list[str]:
    """The header that pandas gives a frame without column names."""
    return [str(index) for index in range(sum(map(bool, header)))]


def _text(file: Path) -> str:
    if (size := file.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{file} has {size / 2**20:,.0f} MiB, and the limit for a table is {MAX_BYTES / 2**20:g} MiB. "
            "Split it and merge the class paths, or save numbers as .npy."
        )
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def _check_unique(place: str, names: list[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{place} names {some(twice)} twice. Give each column its own name.")


def _rows(
    file: Path, text: str, delimiter: str, *, strict: bool, tidy: Callable[[str], str] | None = str.strip
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line. Without ``tidy``, cells are as written."""
    # Tab-separated text, such as GLUE's, has quotation marks that belong to the sentences.
    literal = delimiter == "\t" and re.search(r'(?:^|\t)"(?:[^"\t\n]|"")*+"[^\t\n]', text, re.MULTILINE)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=tidy is not None,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells if tidy is None else list(map(tidy, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{file}, line {line}: {error}. Check its quotation marks; "
                f"a cell holds up to {csv.field_size_limit():,} characters."
            ) from error


def _layout(file: Path, text: str, expected: Collection[str]) -> tuple[str, int]:
    """The delimiter and the header's line: a header has expected names, and rows as wide as itself."""
    best: tuple[tuple[float, ...], str, int] | None = None
    for delimiter in DELIMITERS:
        rows = list(islice(_rows(file, text, delimiter, strict=False), _ROWS_TO_FIND_THE_HEADER))
        filled = [sum(map(bool, cells)) for _, cells in rows]
        usual = max(filled, key=lambda count: (filled.count(count), count), default=0)
        for index, (line, cells) in enumerate(rows):
            names = sum(column_key(cell) in expected for cell in cells)
            full = filled[index] >= max(usual - 1, min(usual, 2))
            regular = sum(len(other) == len(cells) for _, other in rows[index:]) / len(rows[index:])
            named = sum(bool(cell) and not re.fullmatch(r"[-+\d.,eE]+", cell) for cell in cells)
            rank = (names, full and len(cells) > 1 and regular > 0.8, full, named > 0, -index, named)
            if best is None or rank > best[0]:
                best = rank, delimiter, line
    if best is None:
        raise InputError(f"{file} is empty. It needs a header and one row for each sample.")
    return best[1], best[2]
