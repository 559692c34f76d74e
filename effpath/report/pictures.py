"""Thumbnails, and a path's map over its input, for the page."""

from __future__ import annotations

import base64
import io
import re
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from effpath.kernels.select import Array
from effpath.paths.sample import SamplePath
from effpath.trace.graph import ENDS

SIDE = 160
"""The longest side of a picture in the page."""
MOST_TOKENS = 256
MOST_FEATURES = 12
_SMALL = 64  # up to this side, single pixels are meant to be seen
_HEAT = np.array([(120, 28, 109), (207, 68, 70), (251, 155, 6), (252, 255, 164)])


def text(path: SamplePath) -> str | None:
    """A sample's tokens as a line of text, with word pieces joined and padding dropped."""
    if path.tokens is None:
        return None
    words = [each for each in path.tokens if each not in ("[PAD]", "[CLS]", "[SEP]", "<pad>", "<s>", "</s>")]
    line = re.sub(r" ##| (?=[.,;:!?)])| (') ", r"\1", " ".join(words))
    if "Ġ" in line or "▁" in line:
        line = "".join(words).replace("Ġ", " ").replace("▁", " ").strip()
    return line if len(line) <= 300 else line[:299] + "…"


def thumbnail(path: SamplePath) -> str | None:
    return None if path.thumbnail is None or not path.thumbnail.size else _data_url(_image(path.thumbnail))


def input_map(path: SamplePath) -> dict[str, Any] | None:
    """The map as shaded ``tokens``, an ``image`` or the strongest ``features``. None if it has no end."""
    if not any(layer.kind in ENDS for layer in path.layer_table):
        return None
    shares = path.input_map()
    if not shares.any():
        return None
    if path.tokens is not None and shares.size == len(path.tokens):
        return {"tokens": list(zip(path.tokens, shares.ravel().round(4).tolist()))[:MOST_TOKENS]}
    if shares.ndim == 1 and path.thumbnail is not None and shares.size == np.prod(path.thumbnail.shape[:2]):
        shares = shares.reshape(path.thumbnail.shape[:2])
    if shares.ndim > 1 and min(shares.shape[-2:]) > 1:
        return {"image": _data_url(_overlay(shares.reshape(-1, *shares.shape[-2:]).sum(0), path.thumbnail))}
    flat = shares.ravel()
    strongest = np.argsort(-flat, kind="stable")[: min(MOST_FEATURES, np.count_nonzero(flat))]
    return {"features": list(zip(strongest.tolist(), flat[strongest].round(4).tolist()))}


def _image(array: Array) -> Image.Image:
    image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array).convert("RGB")
    image.thumbnail((SIDE, SIDE))
    return image


def _overlay(shares: Array, picture: Array | None) -> Image.Image:
    if max(shares.shape) > _SMALL:
        shares = gaussian_filter(shares, max(shares.shape) / 100)  # lone pixels would not show
    heat = Image.fromarray(np.sqrt(shares / shares.max()).astype(np.float32))
    heat.thumbnail((SIDE, SIDE))
    level = np.asarray(heat).clip(0, 1)
    colour = np.stack([np.interp(level, np.linspace(0, 1, len(_HEAT)), each) for each in _HEAT.T], -1)
    ground = np.zeros_like(colour)
    if picture is not None and picture.size:
        ground += np.asarray(_image(picture).convert("L").resize(heat.size))[..., None] * 0.55
    cover = (level * 3).clip(0, 0.92)[..., None]
    return Image.fromarray((ground * (1 - cover) + colour * cover).astype(np.uint8))


def _data_url(image: Image.Image) -> str:
    kind, file = "png" if max(image.size) <= _SMALL else "jpeg", io.BytesIO()
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
