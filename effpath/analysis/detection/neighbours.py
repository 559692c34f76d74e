"""Where a layer's values for an input lie among its values for clean, labelled inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

DIMENSIONS = 128
NEAREST = 5
MEASURES = (
    "neighbours' similarity, predicted class",
    "neighbours' similarity, runner-up class",
    "neighbours' similarity, other classes",
    "neighbours' distance, predicted class",
    "neighbours' distance, runner-up less predicted class",
    "neighbours' residual",
)
_FLOOR = 1e-3  # of a layer's spread: what is smaller than this is rounding


@dataclass(frozen=True, eq=False)
class Neighbours:
    """One layer's values on the reference, in their main directions, scaled to the spread within a class."""

    centre: np.ndarray
    """[width]"""
    basis: np.ndarray
    """[width, dimension], orthonormal."""
    whitening: np.ndarray
    """[dimension, dimension]"""
    means: np.ndarray
    """[class, dimension], whitened."""
    directions: np.ndarray
    """[sample, dimension], whitened and of length 1."""
    spread: np.ndarray
    """The root mean square of the samples' distances from ``centre``."""

    @classmethod
    def fit(cls, values: np.ndarray, groups: np.ndarray) -> Neighbours:
        """From values [sample, width], and each sample's class. The classes are numbered without gaps."""
        from sklearn.decomposition import PCA

        centre = values.mean(0)
        centred = values - centre
        spread = np.sqrt(np.square(centred).sum(1).mean(dtype=np.float64)) or np.float64(1)
        dimensions = min(DIMENSIONS, values.shape[1], max(1, len(values) // 4))
        with np.errstate(invalid="ignore"):  # a dead layer has no variance to share out
            basis = PCA(dimensions, random_state=0).fit(centred).components_.T
        reduced = centred @ basis.astype(np.float64)
        means = np.stack([reduced[groups == group].mean(0) for group in range(groups.max() + 1)])
        within = reduced - means[groups]
        covariance = within.T @ within / len(within)
        ridge = _FLOOR * max(covariance.trace(), _FLOOR * spread**2) / dimensions
        whitening = np.linalg.cholesky(np.linalg.inv(covariance + ridge * np.eye(dimensions)))
        directions = normalize(torch.from_numpy(reduced @ whitening)).half().numpy()
        parts = (each.astype(np.float32) for each in (centre, basis, whitening, means @ whitening))
        return cls(*parts, directions, np.asarray(spread))  # type: ignore[call-arg]

    def accepts(self, samples: int, classes: int) -> bool:
        """Whether arrays from a file fit each other, and a reference of this size."""
        if self.basis.ndim != 2 or any(each.dtype.kind != "f" for each in vars(self).values()):
            return False
        width, dimensions = self.basis.shape
        found = [
            each.shape for each in (self.centre, self.whitening, self.means, self.directions, self.spread)
        ]
        return found == [(width,), (dimensions,) * 2, (classes, dimensions), (samples, dimensions), ()]

    @cached_property
    def _tensors(self) -> list[Tensor]:
        arrays = self.centre, self.basis, self.whitening, self.means, self.directions
        return [torch.tensor(each, dtype=torch.float32) for each in arrays]

    def measures(self, values: Tensor, classes: Tensor, candidates: Tensor) -> Tensor:
        """[sample, measure], with NaN where the reference lacks a class.

        ``classes`` is [sample, 2]: the numbers of the predicted and the runner-up class, or -1. ``candidates``
        is [sample, 3, reference sample]: who may be a neighbour for each of the three similarities.
        """
        centre, basis, whitening, means, directions = self._tensors
        centred = values - centre
        reduced = centred @ basis
        whitened = reduced @ whitening
        cosines = (normalize(whitened) @ directions.T)[:, None].where(candidates, -torch.inf)
        nearest = cosines.topk(min(NEAREST, len(directions))).values
        similarities = nearest.where(nearest.isfinite(), torch.nan).nanmean(2)
        distances = (whitened[:, None] - means[classes]).square().sum(2).where(classes >= 0, torch.nan)
        predicted, runner_up = distances.T
        residual = (centred - reduced @ basis.T).norm(dim=1).clamp(min=_FLOOR * float(self.spread))
        logs = predicted.clamp(min=_FLOOR).log(), runner_up - predicted, residual.log()
        return torch.column_stack([similarities, *logs])
