"""The templates, and data for their scripts. Whatever a user named is escaped on its way in."""

from __future__ import annotations

import json
from functools import cache
from typing import Any
from urllib.parse import urlencode

import jinja2
import numpy as np
from markupsafe import Markup

from effpath.paths.unit_layers import UnitId
from effpath.report import graph_layout
from effpath.report.figures.style import AGAINST, FOR
from effpath.report.pictures import Marker
from effpath.report.wording import counted, number, percent, plural, signed

_ESCAPES = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("effpath.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"number": number, "percent": percent, "counted": counted, "signed": signed}
    environment.filters |= {"link": _link, "shade": _shade, "plural": plural}
    environment.globals |= {"FOR": FOR, "AGAINST": AGAINST, "NODE": graph_layout.NODE, "zip": zip}
    environment.tests["special"] = lambda word: isinstance(word, Marker)
    return environment


def _link(unit: UnitId) -> str:
    return "#units?" + urlencode({"unit-layer": unit.layer, "unit": unit.number}, errors="backslashreplace")


def _shade(level: float, colour: str | None = None) -> str:
    """The background for a value between -1 and 1, pale enough to read text on."""
    return f"{colour or (FOR if level >= 0 else AGAINST)}{round(175 * min(abs(level), 1) ** 0.8):02x}"


def as_json(content: Any) -> Markup:
    """For a ``<script>`` element. NaN in an array becomes null."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False, default=_plain)
    return Markup(text.translate(_ESCAPES))


def _plain(array: np.ndarray | np.generic) -> Any:
    if array.dtype.kind != "f":
        return array.tolist()
    exact = (
        np.asarray(array).astype(str).astype(float)
    )  # the shortest digits, where float32 would get seventeen
    return np.where(np.isfinite(exact), exact.astype(object), None).tolist()  # type: ignore[call-overload]
