"""Folders of pictures: one folder for each class, or no folders and no labels."""

import os
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from effpath.cli.data.source import Source, Unreadable
from effpath.cli.messages import InputError, cause, note, some

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def read_folder(root: Path) -> Source:
    files = _pictures(root)
    if not files:
        raise InputError(
            f"{root} holds no pictures ({', '.join(SUFFIXES)}). Give --data a file or another folder."
        )
    tops = sorted({parts[0] for parts in files if len(parts) > 1})
    depth = 0
    if tops and all(top.lower() in SPLITS for top in tops):
        depth = 1
        if len(tops) > 1:
            note(f"Reading {some(tops)} together. To use one of them, give --data {root / tops[0]}.")
    labelled = [parts for parts in files if len(parts) > depth + 1]
    if labelled and len(labelled) < len(files):
        loose = ["/".join(parts) for parts in files if len(parts) <= depth + 1]
        note(f"Ignoring pictures that are in no class folder: {some(loose, 3)}.")
    ids = ["/".join(parts) for parts in labelled or files]
    labels = [parts[depth] for parts in labelled] or None
    return Source([_printable(name) for name in ids], partial(_read, root, ids), labels, folders=True)


def open_picture(file: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit grey or RGB, with white behind any transparency."""
    try:
        with Image.open(file) as stored:
            return flattened(ImageOps.exif_transpose(stored))
    except Exception as error:  # Pillow's decoders raise many kinds, from SyntaxError to struct.error
        raise Unreadable(cause(error)) from error


def flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey to white
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if grey else "RGB")


def _read(root: Path, names: list[str], index: int) -> Image.Image:
    return open_picture(root / names[index])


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
