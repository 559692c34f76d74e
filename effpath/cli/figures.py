"""Prints a command's figures on standard output: for a person, or as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import click

_ROWS_SHOWN = 40
_NAMES = {"auc": "AUC", "csv": "CSV", "jaccard": "Jaccard"}


def show(figures: Mapping[str, Any], as_json: bool) -> None:
    """A figure is a plain value, a list of them, or a table: a data frame, or a list of dicts with the same keys."""
    plain = _plain(figures)
    if as_json:
        click.echo(json.dumps(plain, indent=2, allow_nan=False))
        return
    tables = {
        key: rows
        for key, rows in plain.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    lines = [
        [_title(key), _text(value)]
        for key, value in plain.items()
        if key not in tables and value not in (None, [])
    ]
    click.echo(_aligned(lines))
    for key, rows in tables.items():
        cells = [list(map(_title, rows[0])), *(list(map(_cell, row.items())) for row in rows[:_ROWS_SHOWN])]
        click.echo(f"\n{_title(key)}\n{_aligned(cells, indent='  ')}")
        if len(rows) > _ROWS_SHOWN:
            click.echo(f"  and {len(rows) - _ROWS_SHOWN:,} more, which --json lists")


def _plain(value: Any) -> Any:
    if hasattr(value, "columns"):
        value = value.to_dict("records")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def _title(key: str) -> str:
    return " ".join(_NAMES.get(word.lower(), word) for word in key.capitalize().split("_"))


def _cell(item: tuple[str, Any]) -> str:
    key, value = item
    return _text(str(value) if key in ("id", "class") else value)  # as options take them, with no separator


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"
    return "-" if value is None else "".join(char if char.isprintable() else " " for char in str(value))


def _aligned(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
