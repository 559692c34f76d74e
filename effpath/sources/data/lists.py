"""Cells that hold several things: the words of a sentence with their tags, or a sample's labels."""

import json
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from effpath.sources.data.rows import cell_text, column_key

NO_TAG = "-100"


def items(cell: Any) -> list[str]:
    """A list, as it is or as JSON, Python or NumPy prints it; or else words with spaces between them."""
    listed = _listed(cell)
    return cell_text(cell).split() if listed is None else listed


def label_set(cell: Any, names: Collection[str]) -> tuple[str, ...]:
    """A list, or labels with commas, semicolons or bars between them. ``names`` has the keys of the classes."""
    if (listed := _listed(cell)) is not None:
        return tuple(listed)
    text = cell_text(cell)
    pieces = [text] if column_key(text) in names else re.split(r"[,;|]", text)
    labels: list[str] = []
    for piece in pieces:
        words = piece.split()
        spaced = all(column_key(word) in names or word.isdecimal() for word in words)
        labels += words if spaced and column_key(piece) not in names else [piece.strip()]
    return tuple(labels)


def tags_by_word(words: list[str], tags: list[str]) -> tuple[str, ...]:
    """One tag for each word of ``" ".join(words).split()``: a listed word may be blank, or hold a space."""
    return tuple(
        NO_TAG if part else tag for word, tag in zip(words, tags) for part in range(len(word.split()))
    )


def _listed(cell: Any) -> list[str] | None:
    if isinstance(cell, list):
        return list(map(cell_text, cell))
    if isinstance(cell, str) and re.fullmatch(r"""\[(\s*['"\d-].*)?\]""", cell, re.DOTALL):
        with suppress(ValueError, RecursionError):
            return list(map(cell_text, json.loads(cell)))
        parts = shlex.shlex(cell[1:-1], posix=True)
        parts.whitespace, parts.whitespace_split = ", \t\n", True
        parts.commenters, parts.escapedquotes = "", "'\""
        with suppress(ValueError):
            return list(parts)
    return None
