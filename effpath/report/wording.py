"""Numbers and names as the page writes them."""

import math


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}" + ("" if number == 1 else "es" if thing.endswith("s") else "s")


def number(value: float, pattern: str = ".2f") -> str:
    return "–" if math.isnan(value) else format(value, pattern).replace("-", "−")


def percent(share: float) -> str:
    """Two significant digits, and never 100% for less than all."""
    if 0.995 <= share < 1:
        return f"{share:.1%}" if share <= 0.999 else "over 99.9%"
    return f"{share * 100:.2g}%" if 0 < share < 0.1 else number(share, ".0%")
