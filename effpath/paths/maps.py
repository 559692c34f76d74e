"""The map that a story shows, and that the deletion test judges."""

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.sample import SamplePath


def evidence_map(path: SamplePath, opposite: SamplePath | None = None) -> Array:
    """A walk holds one side of the evidence, and its opposite the other. Each counts by its part of the score."""
    evidence = path.input_map(signed=True)
    if opposite is not None and path.weighted_layers and (own := _chosen_terms(path)):
        evidence = evidence + opposite.input_map(signed=True) * _chosen_terms(opposite) / own
    return evidence


def _chosen_terms(path: SamplePath) -> float:
    """The size of the terms that a path took from its last weighted layer."""
    layers = path.layer_table
    return float(np.abs(path.found_in(layers.index(layers.weighted[-1])).contribution).sum())
