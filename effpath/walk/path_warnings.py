"""Warnings about paths that may not answer the question that the caller had in mind."""

import warnings

import numpy as np

from effpath.paths.batch import PathBatch, SampleFacts
from effpath.trace.graph import ENDS

_ENDS = ENDS | {"boundary"}


class PathWarnings:
    """Counts such paths over all batches of a call, so that it warns once."""

    def __init__(self) -> None:
        self._paths = self._negative = self._void = self._near_ties = self._no_map = 0

    def note(self, batch: PathBatch, kept: np.ndarray | slice = slice(None)) -> None:
        """Look at the paths of a batch, or at those in the mask ``kept``."""
        origin, samples = batch.origin, SampleFacts(*(column[kept] for column in batch.samples))
        self._paths += len(samples.target)
        void = samples.against == samples.target
        self._void += int(void.sum())
        self._near_ties += int(samples.near_tie.sum())
        ends = [found for layer, found in zip(batch.layers, batch.found) if layer.kind in _ENDS]
        if ends:
            arrived = sum(np.diff(found.neuron_offsets) for found in ends)
            self._no_map += int(((np.asarray(arrived)[kept] == 0) & ~void).sum())
        if origin.direction is None and origin.start is None:
            self._negative += int((batch.directions[kept] < 0).sum())

    def warn(self, stacklevel: int = 3) -> None:
        causes = {
            'start at a negative logit, so they show what lowered it. Pass against="rest" to ask why this class '
            "and not the others, or direction=+1 to ask what raised the logit.": self._negative,
            "are empty, since against= is the very class that they explain. Pass target= as well, or "
            'against="runner-up".': self._void,
            "explain a near tie: the terms for and against all but cancel, so θ of their total takes only a few, "
            "and most of the evidence is left out. Pass direction=-1 for the other side, or theta=1 for all "
            "terms.": self._near_ties,
            "end before they reach the input, so their maps are empty: on the way, no term spoke for the score. "
            "Try the other direction=, or a selection that keeps more.": self._no_map,
        }
        for cause, count in causes.items():
            if count:
                warnings.warn(f"{count:,} of {self._paths:,} paths {cause}", stacklevel=stacklevel)
