"""Detectors that don't use paths. Each gives features, for the same linear model as the path detector's."""

import math

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from torch import Tensor, nn

from experiments.attacks import batches, correct, logits
from experiments.layers import outputs, weighted


class Baselines:
    """The logit margin, and two distances to the training images at each weighted layer."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        self.model = model
        known = correct(model, images, labels)
        self.labels = labels[known.sources]
        self.known = self._activations(known.images)
        self.gaussians = [self._gaussians(layer) for layer in self.known]

    def features(self, images: Tensor) -> dict[str, np.ndarray]:
        top = logits(self.model, images).topk(2)
        predicted = top.indices[:, 0]
        mahalanobis, neighbours = [], []
        for layer, known, (means, whiten) in zip(self._activations(images), self.known, self.gaussians):
            distances = torch.cdist(layer @ whiten, means @ whiten)
            mahalanobis += [distances.min(1).values, distances.gather(1, predicted[:, None])[:, 0]]
            nearest = torch.cdist(layer, known).topk(10, largest=False)
            disagree = self.labels[nearest.indices] != predicted[:, None]
            neighbours += [nearest.values.mean(1), disagree.float().mean(1)]
        return {
            "Logit margin": (top.values[:, :1] - top.values[:, 1:]).numpy(),
            "Mahalanobis": torch.stack(mahalanobis, 1).numpy(),
            "Nearest neighbours": torch.stack(neighbours, 1).numpy(),
        }

    @torch.no_grad()
    def _activations(self, images: Tensor) -> list[Tensor]:
        """Each weighted layer's output as a vector, with feature maps pooled."""
        layers = weighted(self.model)
        parts = [
            [_pooled(output) for output in outputs(self.model, images[rows], layers)]
            for rows in batches(images)
        ]
        return [torch.cat(layer) for layer in zip(*parts)]

    def _gaussians(self, layer: Tensor) -> tuple[Tensor, Tensor]:
        """The classes' means, and a matrix that whitens the covariance that they share."""
        means = torch.stack([layer[self.labels == label].mean(0) for label in range(self.labels.max() + 1)])
        covariance, _ = ledoit_wolf((layer - means[self.labels]).double().numpy())
        return means, torch.from_numpy(np.linalg.cholesky(np.linalg.inv(covariance))).float()


def _pooled(output: Tensor) -> Tensor:
    """A 4 × 4 grid, which detects better than one mean per map, or a coarser one where maps are many."""
    if output.ndim != 4:
        return output
    side = min(4, max(1, math.isqrt(512 // output.shape[1])))
    return nn.functional.adaptive_avg_pool2d(output, side).flatten(1)
