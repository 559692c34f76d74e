"""Warnings about paths that may not answer the question that the caller had in mind."""

import warnings

import numpy as np

from effpath.paths.batch import PathBatch, SampleFacts


class PathWarnings:
    """Counts such paths over all batches of a call, so that it warns once."""

    def __init__(self) -> None:
        self._paths = self._negative = self._void = 0

    def note(self, batch: PathBatch, kept: np.ndarray | slice = slice(None)) -> None:
        """Look at the paths of a batch, or at those in the mask ``kept``."""
        origin, samples = batch.origin, SampleFacts(*(column[kept] for column in batch.samples))
        self._paths += len(samples.target)
        self._void += int((samples.against == samples.target).sum())
        if origin.direction is None and origin.start is None:
            self._negative += int((batch.directions[kept] < 0).sum())

    def warn(self, stacklevel: int = 3) -> None:
        if self._negative:
            warnings.warn(
                f"{self._negative:,} of {self._paths:,} paths start at a negative logit, so they show what "
                'lowered it. Pass against="rest" to ask why this class and not the others, or direction=+1 to '
                "ask what raised the logit.",
                stacklevel=stacklevel,
            )
        if self._void:
            warnings.warn(
                f"{self._void:,} of {self._paths:,} paths are empty, since against= is the very class that they "
                'explain. Pass target= as well, or against="runner-up".',
                stacklevel=stacklevel,
            )
