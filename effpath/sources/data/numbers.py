"""Numbers in a table's cells, in the way of writing them that fits the table."""

import math
import re
import unicodedata
from collections.abc import Iterable

#: The marks that group thousands and begin decimals, as in 1,234.5 and 1.234,5. A space may part thousands too.
_STYLES = ((",", "."), (".", ","))
_TRUTHS = {"true": "1", "false": "0"}


def read_numbers(cells: Iterable[str]) -> dict[str, float]:
    """The value of each cell, in the way that reads the most of them. Plain numbers win a tie.

    A cell is NaN if that way cannot read it, or if two ways do equally well and disagree on it, as on 1,234.
    """
    texts = {cell: _tidied(cell) for cell in set(cells)}
    plain = {cell: _value(text, None) for cell, text in texts.items()}
    if _read(plain) == len(plain):
        return plain
    readings = [{cell: _value(text, style) for cell, text in texts.items()} for style in _STYLES]
    most = max(map(_read, readings))
    if _read(plain) >= most:
        return plain
    first, *others = (reading for reading in readings if _read(reading) == most)
    return {
        cell: value if all(other[cell] == value for other in others) else math.nan
        for cell, value in first.items()
    }


def is_number(cell: str) -> bool:
    return any(math.isfinite(_value(_tidied(cell), style)) for style in (None, *_STYLES))


def _tidied(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    return _TRUTHS.get(text.lower(), text)


def _value(text: str, style: tuple[str, str] | None) -> float:
    if style:
        group, point = style
        text = text.replace(" ", group)
        if group in text and not re.fullmatch(rf"[-+]?[1-9]\d?\d?([{group}]\d\d\d)+([{point}]\d*)?", text):
            return math.nan
        text = text.replace(group, "").replace(point, ".")
    try:
        return float(text)
    except ValueError:
        return math.nan


def _read(values: dict[str, float]) -> int:
    return sum(map(math.isfinite, values.values()))
