"""The page's pictures, each stored once, and maps over a sample's pixels, tokens or features."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image
from scipy.ndimage import gaussian_filter

from effpath.kernels.jit import Array
from effpath.paths.pictures import SMALL, packed
from effpath.paths.tokens import is_special, words
from effpath.report.figures.style import AGAINST, FOR

MOST_TOKENS = 512
MOST_FEATURES = 12


class Picture(NamedTuple):
    id: str
    width: int
    """In the page's drawings, a picture is 100 high."""
    small: bool
    """Whether single pixels are meant to be seen."""


class PictureStore:
    """Pictures that the page's drawings refer to by id."""

    def __init__(self) -> None:
        self.urls: dict[Picture, str] = {}
        self.nbytes = 0

    def add(self, content: bytes) -> Picture:
        """From a PNG or JPEG file."""
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as image:
            name = f"p{xxhash.xxh3_64_hexdigest(content)[:10]}"
            picture = Picture(name, max(1, round(100 * image.width / image.height)), max(image.size) <= SMALL)
        if picture not in self.urls:
            self.urls[picture] = _data_url(content)
            self.nbytes += len(self.urls[picture]) + 100
        return picture

    def thumbnail(self, array: Array | None) -> Picture | None:
        return None if array is None or not array.size else self.add(packed(array, quality=85))


def phrase(text: Sequence[str], place: int, context: int) -> tuple[str, str, str]:
    """The words before a place, its own and those after. With no place, the first words."""

    def joined(some: Sequence[str]) -> str:
        return "".join(word for word in some if not is_special(word))

    if place < 0:
        return "", "", joined([word for word in text if word][: 6 * context])
    word = text[place].lstrip()
    before = joined(text[max(place - context, 0) : place]) + text[place].removesuffix(word)
    return before, word, joined(text[place + 1 :][:context])


def text(tokens: Sequence[str] | None) -> str | None:
    """A sample's tokens as a line of text."""
    if tokens is None:
        return None
    line = "".join(word for word, token in zip(words(tokens), tokens) if not is_special(token)).strip()
    return line if len(line) <= 300 else line[:299] + "…"


class Marker(str):
    """A token that is no word of the sample: the tokenizer or a chat template put it there."""


@dataclass(frozen=True)
class Map:
    """Values over a sample, as one of three things."""

    image: str | None = None
    """To be laid over the picture."""
    blocky: bool = False
    tokens: list[tuple[str, float, float]] | None = None
    """Each word, its value, and that over the largest."""
    features: list[tuple[int, float, float]] | None = None
    of_effects: bool = False
    """Whether the values are effects on the score, and not shares of the path."""


def signed_map(
    values: Array, thumbnail: Array | None, tokens: Sequence[str] | None, hue: int = 1
) -> Map | None:
    """Positive values in one colour and negative ones in another. None if all are zero."""
    if not values.any():
        return None
    if (plane := _plane(values, thumbnail, tokens)) is None:
        return _listed(values, tokens)
    level, blocky = _smoothed(plane, thumbnail, 64)
    colours = np.array([tuple(bytes.fromhex(each[1:])) for each in (AGAINST, FOR)])
    pixels = np.dstack([colours[(hue * level >= 0).astype(int)], 235 * np.abs(level) ** 0.8])
    return Map(image=_png(pixels), blocky=blocky)


def spotlight(values: Array, thumbnail: Array | None, tokens: Sequence[str] | None) -> Map | None:
    """A veil that is clear where the values are large. It is grey, to show on white and on black."""
    if not values.any():
        return None
    if (plane := _plane(values, thumbnail, tokens)) is None:
        return _listed(values, tokens)
    level, blocky = _smoothed(np.abs(plane), thumbnail, 28)
    pixels = np.dstack([np.full(level.shape, 180), 208 * (1 - (1.6 * level**0.6).clip(max=1))])
    return Map(image=_png(pixels), blocky=blocky)


def _plane(values: Array, thumbnail: Array | None, tokens: Sequence[str] | None) -> Array | None:
    """The values as rows and columns over the picture, if that is what they are."""
    if tokens is not None and len(values) == len(tokens):
        return None
    if thumbnail is not None and values.size == np.prod(thumbnail.shape[:2]):
        return values.reshape(thumbnail.shape[:2])
    if thumbnail is not None and values.shape == thumbnail.shape:
        return values.sum(-1)
    if values.ndim > 1 and min(values.shape[-2:]) > 1:
        return values.reshape(-1, *values.shape[-2:]).sum(0)
    return None


def _listed(values: Array, tokens: Sequence[str] | None) -> Map:
    by_token = tokens is not None and len(values) == len(tokens)
    flat = values.reshape(len(values), -1).sum(1) if by_token else values.ravel()
    if tokens is not None and by_token:
        return Map(tokens=shaded_words(flat, [Marker(w) if is_special(w) else w for w in words(tokens)]))
    columns = flat.round(4).tolist(), (flat / (np.abs(flat).max() or 1)).round(2).tolist()
    order = np.argsort(-np.abs(flat), kind="stable")[: min(MOST_FEATURES, np.count_nonzero(flat))]
    return Map(features=[(i, columns[0][i], columns[1][i]) for i in order.tolist()])


def shaded_words(values: Array, text: Sequence[str]) -> list[tuple[str, float, float]]:
    """Shades are scaled to the largest word, so that a special token never pales the others."""
    rows: list[tuple[str, float]] = []
    carried = 0.0
    for word, value in zip(text, values.tolist()):
        carried += value  # a token that holds part of a character is empty
        if isinstance(word, Marker) and word and rows and isinstance(rows[-1][0], Marker):
            before, earlier = rows.pop()  # a template's tokens count as one
            word, carried = Marker(before + word), earlier + carried
        if word:
            rows.append((word, carried))
            carried = 0
    largest = max((abs(value) for word, value in rows if not isinstance(word, Marker)), default=0) or 1
    rows = [row for row in rows if not is_special(row[0]) or abs(row[1]) > 0.02 * largest][:MOST_TOKENS]
    return [(word, round(value, 4), round(min(max(value / largest, -1), 1), 2)) for word, value in rows]


def _smoothed(plane: Array, thumbnail: Array | None, side: int) -> tuple[Array, bool]:
    """Scaled to ±1 and at most ``side`` across, and whether its cells are to be drawn as blocks."""
    blocky = max(plane.shape if thumbnail is None else thumbnail.shape[:2]) <= 16
    if not blocky:
        ratio = side / max(plane.shape)
        size = [max(1, round(each * ratio)) for each in plane.shape[::-1]]
        how = Image.Resampling.BOX if ratio < 1 else Image.Resampling.BILINEAR
        resized = np.asarray(Image.fromarray(plane.astype(np.float32)).resize((size[0], size[1]), how))
        plane = gaussian_filter(resized, side / 36)  # lone pixels would not show
    return plane / (np.abs(plane).max() or 1), blocky


def _png(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels.round().astype(np.uint8) // 4 * 4).save(file, "png")
    return _data_url(file.getvalue())


def _data_url(content: bytes) -> str:
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
