"""Numbers in a table's cells, in the way of writing them that fits the table."""

import math
import unicodedata
from collections.abc import Iterable

from babel import Locale
from babel.numbers import get_group_symbol, parse_decimal

#: 1,234.5 and 1.234,5. In both, a space may part the thousands.
_LOCALES = tuple(map(Locale, ("en", "de")))
_TRUTHS = {"true": "1", "false": "0"}


def read_numbers(cells: Iterable[str]) -> dict[str, float]:
    """The value of each cell, in the way that reads the most of them. Plain numbers win a tie.

    A cell is NaN if that way cannot read it, or if two ways do equally well and disagree on it, as on 1,234.
    """
    texts = {cell: _tidied(cell) for cell in set(cells)}
    plain = {cell: _value(text, None) for cell, text in texts.items()}
    if _read(plain) == len(plain):
        return plain
    readings = [{cell: _value(text, locale) for cell, text in texts.items()} for locale in _LOCALES]
    most = max(map(_read, readings))
    if _read(plain) >= most:
        return plain
    first, *others = (reading for reading in readings if _read(reading) == most)
    return {
        cell: value if all(other[cell] == value for other in others) else math.nan
        for cell, value in first.items()
    }


def is_number(cell: str) -> bool:
    return any(math.isfinite(_value(_tidied(cell), locale)) for locale in (None, *_LOCALES))


def _tidied(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    return _TRUTHS.get(text.lower(), text)


def _value(text: str, locale: Locale | None) -> float:
    try:
        if locale is None:
            return float(text)
        return float(parse_decimal(text.replace(" ", get_group_symbol(locale)), locale, strict=True))
    except (ValueError, ArithmeticError):
        return math.nan


def _read(values: dict[str, float]) -> int:
    return sum(map(math.isfinite, values.values()))
