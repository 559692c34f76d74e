"""How the files in this folder were made. They stand for released files, so they are never made again."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

import effpath
from tests.store.format_1.make import example
from tests.store.format_1.make_unfinished import batches

NAMES = ["even", "odd"]


def paths():
    model, x, labels = example()
    return effpath.extract(model, x, against="rest").annotate(
        labels=labels, ids=list("abcd"), class_names=NAMES
    )


def classes(loader=None, **options):
    return effpath.profile(example()[0], loader or batches(), class_names=NAMES, progress=False, **options)


def circuits():
    model, x, _ = example()
    return effpath.circuits(model, x, reference=x + 1, edges=True, by_position=True)


if __name__ == "__main__":
    model, x, labels = example()
    folder = Path(__file__).parent
    paths().save(folder / "paths.h5")
    circuits().save(folder / "circuits.h5")
    classes(out=folder / "classes.h5")
    with suppress(ValueError):  # the fourth item is no batch
        classes([*batches()[:3], "stop"], out=folder / "profile.h5", checkpoint_seconds=0)
    detector = effpath.Detector(model, classes(), reference=batches()).fit(batches())
    detector.save(folder / "detector.h5")
    np.savetxt(folder / "suspicion.txt", detector.suspicion(x * 2))
    with effpath.record(model, folder / "run.h5", gradients=True, paths=True, compression="gzip") as run:
        model(x.repeat(3, 1, 1, 1)).sum().backward()
        run.annotate(labels=labels * 3)
    with effpath.record(model, folder / "killed.h5", layers=["0"]):
        model(x)
        os._exit(0)
