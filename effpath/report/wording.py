"""Numbers and names as the page writes them."""

import math
from collections import Counter
from collections.abc import Sequence

_MANY_CLASSES = 100


def plural(thing: str) -> str:
    return thing + ("es" if thing.endswith(("s", "ch")) else "s")


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing if number == 1 else plural(thing)}"


def number(value: float, pattern: str = ".2f") -> str:
    return "–" if math.isnan(value) else format(value, pattern).replace("-", "−")


def signed(value: float) -> str:
    """With its sign and at least two significant digits, as "+4.0" and "−120"."""
    return number(value, "+.0f" if abs(value) >= 9.95 else "+#.2g")


def shown_names(names: Sequence[str], task: str) -> list[str]:
    """Tokens in quotes, and ImageNet's "ant, emmet, pismire" as "ant". In a short list, a comma is part of the name."""
    if task == "next-token":
        return ["“" + name.replace("\n", "↵").replace(" ", "\xa0") + "”" for name in names]
    if len(names) < _MANY_CLASSES:
        return list(names)
    firsts = [name.partition(", ")[0] for name in names]
    repeats = Counter(firsts)
    return [first if first and repeats[first] == 1 else name for first, name in zip(firsts, names)]


def percent(share: float) -> str:
    """Two significant digits, and never 100% for less than all."""
    if 0.995 <= share < 1:
        return f"{share:.1%}" if share <= 0.999 else "over 99.9%"
    return f"{share * 100:.2g}%" if 0 < share < 0.1 else number(share, ".0%")
