"""What ``describe`` gives: each unit's strongest examples and tokens, as objects, a table or a notebook view."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from effpath.paths.examples import Example
from effpath.paths.pictures import SMALL, packed

if TYPE_CHECKING:
    import pandas as pd

_BEFORE, _AFTER = 8, 2
"""How many tokens are quoted around the one at which a unit fired."""


class Token(NamedTuple):
    """A token whose logit a unit moves directly."""

    text: str
    id: int
    weight: float
    """How far, in standard deviations over the vocabulary."""


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """What one neuron, channel or head responds to."""

    layer: str
    kind: str
    unit: int
    sign: int
    """-1 if this describes the unit's negative values, as a gated neuron has them. Strengths are then negated."""
    examples: list[Example] = field(default_factory=list)
    """The strongest first, one for each sample."""
    promotes: tuple[Token, ...] = ()
    """The logit lens: the tokens that it raises most when it fires so. Empty where it has no direct route."""
    suppresses: tuple[Token, ...] = ()

    @property
    def fires_on(self) -> list[Any]:
        """For each example, the token at which it fired, or else the sample's id."""
        return [each.id if (parts := quoted(each)) is None else parts[1] for each in self.examples]

    def __repr__(self) -> str:
        fires = f"fires on {_some(self.fires_on)}" if self.examples else "never fires on this data"
        promotes = f"; promotes {_some(each.text for each in self.promotes)}" if self.promotes else ""
        return f"<Description of {self.kind} {self.unit} of {self.layer}: {fires}{promotes}>"

    def _repr_html_(self) -> str:
        return _html(repr(self), [self])


class Descriptions(Sequence[Description]):
    """A description for each unit, in the order given. Index it by number, or as ``found[layer, unit]``."""

    def __init__(self, members: Iterable[Description], samples: int) -> None:
        self._members = {(each.layer, each.unit): each for each in members}
        self.samples = samples
        """How many samples the examples were chosen from."""

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Descriptions(list(self._members.values())[index], self.samples)
        if isinstance(index, Integral):
            return list(self._members.values())[int(index)]
        if index not in self._members:
            raise KeyError(f"{index!r} is not the layer and the index of a unit that was described.")
        return self._members[index]

    def get(self, layer: str, unit: int) -> Description | None:
        return self._members.get((layer, unit))

    def table(self) -> pd.DataFrame:
        """A unit table with the ``strength`` of each unit's first example, and lists of what it fires on and moves."""
        import pandas as pd

        rows = [
            (
                *(each.layer, each.kind, each.unit, each.sign),
                each.examples[0].strength if each.examples else 0.0,
                each.fires_on,
                *([token.text for token in tokens] for tokens in (each.promotes, each.suppresses)),
            )
            for each in self._members.values()
        ]
        columns = ["layer", "kind", "unit", "sign", "strength", "fires_on", "promotes", "suppresses"]
        return pd.DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        return f"<Descriptions: {len(self):,} units, with examples from {self.samples:,} samples>"

    def _repr_html_(self) -> str:
        return _html(repr(self), self._members.values())


def quoted(example: Example) -> tuple[str, str, str] | None:
    """The text before the token at which a unit fired, that token, and the text after it."""
    tokens, place = example.tokens, example.place
    if not tokens or place is None or place >= len(tokens):
        return None
    spaced = any(each[:1].isspace() for each in tokens)  # WordPiece marks where a word goes on instead
    words = tokens if spaced else [each[2:] if each.startswith("##") else f" {each}" for each in tokens]
    before, after = words[max(place - _BEFORE, 0) : place], words[place + 1 : place + 1 + _AFTER]
    return "".join(before) + " " * (not spaced and words[place][:1] == " "), tokens[place], "".join(after)


def _some(items: Iterable[Any]) -> str:
    return ", ".join(map(repr, list(dict.fromkeys(items))[:4]))


def _example_html(example: Example) -> str:
    title = escape(f"{example.id}: {example.strength:.3g}")
    if parts := quoted(example):
        before, token, after = (escape(each.replace("\n", "↵")) for each in parts)
        return f'<div title="{title}" style="white-space:pre">{before}<mark>{token}</mark>{after}</div>'
    if (crop := example.crop) is None:
        return f"<div>{title}</div>"
    kind = "png" if max(crop.shape[:2]) <= SMALL else "jpeg"
    source = f"data:image/{kind};base64,{base64.b64encode(packed(crop)).decode()}"
    return f'<img src="{source}" alt="{title}" title="{title}" style="display:inline;height:64px;margin:1px">'


def _html(title: str, members: Iterable[Description]) -> str:
    members = list(members)
    lens = ("promotes", "suppresses") if any(each.promotes for each in members) else ()
    rows = [["unit", "strongest examples", *lens]]
    for each in members:
        name = f"{escape(each.layer)}<br>{each.kind} {each.unit}{', when negative' * (each.sign < 0)}"
        moved = (escape(", ".join(repr(token.text) for token in getattr(each, side))) for side in lens)
        rows.append([name, "".join(map(_example_html, each.examples)) or "It never fired.", *moved])
    cells = (
        "".join(f'<{tag} style="text-align:left;vertical-align:top">{cell}</{tag}>' for cell in row)
        for tag, row in zip(["th", *["td"] * len(members)], rows)
    )
    return f"<b>{escape(title)}</b><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
