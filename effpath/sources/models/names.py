"""A model's class names, from the forms in which libraries and people keep them."""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from effpath.core.messages import InputError

_WORDNET_ID = re.compile(r"n\d{8}")
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;.=]\s*|\s+)(?=\S)(.*)")


def in_order(names: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
    """From a list, or a mapping from indices to names or from names to indices. Indices may count from 1."""
    if not isinstance(names, Mapping):
        return list(names)
    if all(isinstance(index, int) for index in names.values()):
        names = {index: name for name, index in names.items()}
    by_index = {int(index): name for index, name in names.items()}
    first = min(by_index, default=0)
    if first not in (0, 1) or sorted(by_index) != list(range(first, first + len(by_index))):
        raise ValueError("their indices do not count up from 0 or 1")
    return [by_index[index] for index in sorted(by_index)]


def read_names(given: Any) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    """The names in a file, a list or a mapping, and their WordNet ids if there is one for each."""
    is_file = isinstance(given, str | os.PathLike)
    try:
        entries = _entries(Path(given)) if is_file else in_order(given)
    except (ValueError, OSError) as error:
        problem = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        where, remedy = (
            (f" in {given}", " Save them as UTF-8, with one name a line.") if is_file else ("", "")
        )
        raise InputError(f"The class names{where} cannot be read: {problem}.{remedy}") from error
    names = [" ".join(map(str, each)) if isinstance(each, list) else str(each) for each in entries]
    if not names or not all(map(_WORDNET_ID.match, names)):
        return tuple(names), None
    return tuple(name[9:].strip(" \t,:") or name for name in names), tuple(name[:9] for name in names)


def _entries(file: Path) -> list[Any]:
    text = file.read_text(encoding="utf-8-sig")
    if (parsed := literal(text)) is not None:
        return in_order(parsed.get("id2label", parsed) if isinstance(parsed, dict) else parsed)
    if file.suffix.lower() == ".json" or re.match(r"""\s*(```|[\[{]\s*(["']|\d+\s*:))""", text):
        raise ValueError("it is meant as a JSON list or mapping, and does not parse as one")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = {int(found[1]): found[2] for found in map(_NUMBERED.fullmatch, lines) if found}
    distinct = len(set(numbered.values())) > 0.9 * len(lines)  # unlike "0 stars", "1 star", "2 stars"
    if (
        distinct
        and sorted(numbered) == list(range(len(lines)))
        and not any(map(str.isdecimal, numbered.values()))
    ):
        return [name.strip('"') for name in in_order(numbered)]
    return lines


def literal(text: str) -> Any:
    """A list or a dict, as JSON or Python writes it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := parse(text.strip()), list | dict):
                return found
    return None
