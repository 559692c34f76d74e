"""Detectors that use neither paths nor circuits. Each gives features for a logistic regression."""

import numpy as np
import torch
from torch import Tensor, nn

from experiments.attacks import BATCH, correct
from experiments.layers import outputs, pooled, weighted

NEIGHBOURS = "Margin with neighbours"


class Baselines:
    """The margin; each weighted layer's 10 nearest training images; and the size of each layer's gradient."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        self.model, self.layers = model, weighted(model)
        known = correct(model, images, labels)
        self.labels = labels[known.sources]
        with torch.no_grad():
            parts = [
                [*map(pooled, outputs(model, batch, self.layers))] for batch in known.images.split(BATCH)
            ]
        self.known = [torch.cat(layer) for layer in zip(*parts)]

    def features(self, images: Tensor) -> dict[str, np.ndarray]:
        """The network's last weighted layer must give its logits."""
        values = outputs(self.model, images.clone().requires_grad_(), self.layers)
        best, classes = values[-1].topk(2)
        predicted = classes[:, :1]
        odds = best[:, 0] - values[-1].scatter(1, predicted, -torch.inf).logsumexp(1)
        gradients = [each.flatten(1).norm(dim=1).log() for each in torch.autograd.grad(odds.sum(), values)]

        # With its logarithm, a linear model can suspect both a tiny margin (DeepFool) and a huge one (PGD).
        gap = (best[:, 0] - best[:, 1]).detach()
        margin, neighbours = [gap, (gap + 0.01).log()], []
        for layer, known in zip(values, self.known):
            nearest = torch.cdist(pooled(layer.detach()), known).topk(10, largest=False)
            neighbours += [
                nearest.values.mean(1),
                (self.labels[nearest.indices] != predicted).float().mean(1),
            ]
        methods = {
            NEIGHBOURS: margin + neighbours,
            f"{NEIGHBOURS} and gradients' sizes": margin + neighbours + gradients,
        }
        return {name: torch.stack(columns, 1).numpy() for name, columns in methods.items()}
