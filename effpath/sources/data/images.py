"""Folders of pictures: one folder for each class, or no folders and no labels."""

import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from effpath.core.messages import InputError, cause, note, some
from effpath.sources.data.source import Source, Unreadable

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_PICTURES_TO_FIND_WHITE = 100
_FINDING_WHITE = threading.Lock()


def read_folder(root: Path) -> Source:
    files = _pictures(root)
    if not files:
        raise InputError(f"{root} holds no pictures ({', '.join(SUFFIXES)}). Give a file or another folder.")
    tops = sorted({parts[0] for parts in files if len(parts) > 1})
    depth = 0
    if tops and all(top.lower() in SPLITS for top in tops):
        depth = 1
        if len(tops) > 1:
            note(f"Reading {some(tops)} together. To use one of them, give {root / tops[0]}.")
    labelled = [parts for parts in files if len(parts) > depth + 1]
    if labelled and len(labelled) < len(files):
        loose = ["/".join(parts) for parts in files if len(parts) <= depth + 1]
        note(f"Ignoring pictures that are in no class folder: {some(loose, 3)}.")
    ids = ["/".join(parts) for parts in labelled or files]
    labels = [parts[depth] for parts in labelled] or None
    return Source(
        [_printable(name) for name in ids], _Pictures([root / name for name in ids]), labels, folders=True
    )


def read_pictures(pictures: Sequence[Any]) -> Source:
    """Files or PIL images, without labels."""
    files = [getattr(each, "filename", "") if isinstance(each, Image.Image) else each for each in pictures]
    ids = [_printable(Path(os.fsdecode(file)).name) for file in files]
    if not all(ids) or len(set(ids)) < len(ids):
        ids = [f"{index} {name}".strip() for index, name in enumerate(ids)]
    return Source(ids, _Pictures(list(pictures)), None)


@contextmanager
def _opened(picture: Any) -> Iterator[Image.Image]:
    """Given a file's name, Pillow maps an uncompressed TIFF into memory, and garbles one that is turned."""
    if isinstance(picture, Image.Image):
        yield picture
    else:
        with open(picture, "rb") as stream, Image.open(stream) as image:
            yield image


class _Pictures:
    """Reads each picture as a viewer shows it: upright, 8-bit grey or RGB, and white behind any transparency."""

    def __init__(self, files: list[Any]) -> None:
        self._files = files
        self._whites: dict[str, float] = {}

    def __call__(self, index: int) -> Image.Image:
        try:
            with _opened(self._files[index]) as image:
                cut = any(re.search("(RGBA?|LA);16", str(tile[3])) for tile in getattr(image, "tile", ()))
                white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
                image.load()
                if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    image = ImageOps.exif_transpose(image)
                if image.mode[0] in "IF":
                    pixels = np.asarray(image)
                    with _FINDING_WHITE:
                        grey = self._in_eight_bits(pixels, image.mode[:2])
                    return (
                        ImageOps.invert(grey) if white_is_zero else grey
                    )  # Pillow inverts only up to 8 bits
                picture = flattened(image)
        except Unreadable:
            raise
        except UnidentifiedImageError as error:
            raise Unreadable("it is no picture of a kind that Pillow reads") from error
        except Exception as error:  # Pillow's decoders raise many kinds, from SyntaxError to struct.error
            raise Unreadable(cause(error)) from error
        if cut and 0 < np.asarray(picture).max() < 16:  # Pillow keeps only the upper byte of deep colours
            raise Unreadable(
                "its 16-bit colours use 12 bits at most, and would be black. Save it with 8 bits"
            )
        return picture

    def _in_eight_bits(self, pixels: np.ndarray, kind: str) -> Image.Image:
        """A file does not say how many of its bits are used, so the folder's pictures of one kind share a white."""
        if not np.isfinite(pixels).all() or pixels.min() < 0:
            raise Unreadable(
                "it has negative or undefined pixels. Save them as an array, which is not scaled"
            )
        if kind not in self._whites or pixels.max() > self._whites[kind]:
            whites = (1, *_WHITES) if kind == "F" else _WHITES
            brightest = max(float(pixels.max()), self._brightest(kind))
            self._whites[kind] = white = next((each for each in whites if brightest <= each), brightest)
            note(f"Grey pictures of more than 8 bits reach {brightest:,g}, so {white:,g} is taken for white.")
        return Image.fromarray((pixels * (255 / self._whites[kind])).round().astype(np.uint8))

    def _brightest(self, kind: str) -> float:
        found = [0.0]
        for file in self._files[:: max(1, len(self._files) // _PICTURES_TO_FIND_WHITE)]:
            with suppress(Exception), _opened(file) as image:  # a bad picture is named when its turn comes
                if image.mode[:2] == kind:
                    found.append(float(np.asarray(image).max()))
        return max(filter(math.isfinite, found))


def flattened(image: Image.Image) -> Image.Image:
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if grey else "RGB")


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _pictures(root: Path) -> list[tuple[str, ...]]:
    """The parts of each picture's path below the root, in an order that is the same on every system."""
    found = []
    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}  # a link back up would never end
        folders[:] = [name for name in folders if not _hidden(name) and (here / name).resolve() not in above]
        parts = here.relative_to(root).parts
        found += [(*parts, name) for name in names if name.lower().endswith(SUFFIXES) and not _hidden(name)]
    return sorted(found)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
