"""How the unfinished work in this folder was made, by the release that wrote format version 1."""

import os
from contextlib import suppress
from pathlib import Path

import effpath
from tests.store.format_1.make import example


def batches():
    """Six batches of two samples, labelled as the model predicts."""
    model, x, _ = example()
    return [(part, model(part).argmax(1)) for shift in (0, 1, -2) for part in (x + shift).split(2)]


if __name__ == "__main__":
    model, x, labels = example()
    folder = Path(__file__).parent
    with suppress(ValueError):  # the fourth item is no batch
        effpath.profile(model, [*batches()[:3], "stop"], out=folder / "profile.h5", checkpoint_seconds=0)
    with effpath.record(model, folder / "killed.h5", compression="gzip") as run:
        for _ in range(2):
            model(x.repeat(3, 1, 1, 1))
            run.annotate(labels=labels * 3)
        os._exit(0)
