"""Pictures of samples: made from a model's input, and packed as image files."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from effpath.kernels.jit import Array

SIDE = 256
"""The longest side of a packed picture."""
SMALL = 64
"""Up to this side single pixels are meant to be seen, and a picture is packed without loss."""


def pictures_of(x: Any) -> Array | None:
    """A batch of images as uint8 [sample, height, width, channel], or None if ``x`` is something else.

    The normalisation is not known, so values outside 0 to 1 are stretched to fit.
    """
    if not isinstance(x, torch.Tensor) or x.ndim != 4 or x.shape[1] not in (1, 3) or min(x.shape[2:]) < 2:
        return None
    pixels = x.detach().float()
    if (step := -(-max(x.shape[2:]) // (2 * SIDE))) > 1:
        pixels = pixels[:, :, ::step, ::step]
    low = pixels.amin((1, 2, 3), keepdim=True).clamp(max=0)
    high = pixels.amax((1, 2, 3), keepdim=True).clamp(min=1)
    return (pixels - low).mul_(255 / (high - low)).round_().byte().permute(0, 2, 3, 1).cpu().numpy()


def packed(picture: Array, quality: int = 75) -> bytes:
    """A uint8 picture as a PNG file if it is small, and else as a JPEG file."""
    image = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    image = image.convert("L" if image.mode == "L" else "RGB")
    image.thumbnail((SIDE, SIDE))
    file = io.BytesIO()
    image.save(file, "png" if max(image.size) <= SMALL else "jpeg", quality=quality)
    return file.getvalue()


def unpacked(content: bytes) -> Array:
    with Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as image:
        return np.asarray(image)
