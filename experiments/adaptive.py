"""Two attacks that know the defence. Each returns the images that took the class that it aimed at."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

import effpath
from effpath.analysis.detection.neighbours import MEASURES
from experiments.attacks import BATCH, Examples, logits
from experiments.caching import cached
from experiments.layers import outputs, pooled

EPSILON = 8 / 255
ORDINARY_MARGIN = 5.0


def match_activations(
    model: nn.Module, clean: Examples, guides: Tensor, layers: Sequence[str], *, steps: int
) -> Examples:
    """Copy the outputs at `layers` of a clean image of another class.

    Each image's guide is the one whose outputs are nearest already, which is the attacker's easiest choice.
    Every layer weighs the same in the loss, whatever its size and scale.
    """
    scales = [1 / output.flatten(1).var(0).sum().sqrt() for output in outputs(model, guides, layers)]

    def embed(images: Tensor) -> Tensor:
        return torch.cat([o.flatten(1) * s for o, s in zip(outputs(model, images, layers), scales)], 1)

    goals, guide_classes = embed(guides), logits(model, guides).argmax(1)
    same_class = logits(model, clean.images).argmax(1)[:, None] == guide_classes
    chosen = torch.cdist(embed(clean.images), goals).masked_fill(same_class, torch.inf).argmin(1)

    def loss(images: Tensor, rows: Tensor) -> Tensor:
        return (embed(images) - goals[chosen[rows]]).square().sum()

    return _descend(model, clean, guide_classes[chosen], loss, steps, f"match {list(layers)}", guides)


def lower_suspicion(detector: effpath.Detector, clean: Examples, *, steps: int) -> Examples:
    """Give the runner-up an ordinary margin, and lower the neighbours' part of a fitted detector's own score."""
    model, reference, (scaling, scorer) = detector.model, detector.reference, detector.fitted_parts()
    slopes = dict(zip(detector.feature_names, scorer.weights / scaling.scale))
    layers = list(reference.neighbours)
    weights = torch.tensor([[slopes[f"{layer}: {measure}"] for measure in MEASURES] for layer in layers])
    wanted = logits(model, clean.images).topk(2).indices.flip(1)  # the first two classes change places
    of_class = wanted[..., None] == torch.from_numpy(reference.classes[reference.groups])
    candidates = torch.cat([of_class, ~of_class[:, :1]], 1)

    def loss(images: Tensor, rows: Tensor) -> Tensor:
        values, target = outputs(model, images, layers), wanted[rows, :1]
        margin = values[-1].gather(1, target)[:, 0] - values[-1].scatter(1, target, -torch.inf).amax(1)
        measures = [
            reference.neighbours[layer].measures(pooled(each), wanted[rows], candidates[rows])
            for layer, each in zip(layers, values)
        ]
        return (torch.stack(measures, 1) * weights).sum() + (ORDINARY_MARGIN - margin).abs().sum()

    return _descend(model, clean, wanted[:, 0], loss, steps, "lower suspicion", weights)


def _descend(
    model: nn.Module,
    clean: Examples,
    targets: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    steps: int,
    name: str,
    knowledge: Tensor,
) -> Examples:
    """PGD with shrinking steps. `name` and `knowledge` tell one cached attack from another."""

    def attack(rows: Tensor) -> Tensor:
        images = clean.images[rows]
        low, high = (images - EPSILON).clamp(min=0), (images + EPSILON).clamp(max=1)
        for size in np.linspace(EPSILON / 4, EPSILON / 100, steps):
            (gradient,) = torch.autograd.grad(loss(images.requires_grad_(), rows), images)
            images = (images.detach() - size * gradient.sign()).clamp(low, high)
        return images

    images = cached(
        lambda: torch.cat([attack(rows) for rows in torch.arange(len(clean)).split(BATCH)]),
        f"{name} {steps}",
        clean.images,
        knowledge,
        *model.state_dict().values(),
    )
    return Examples(images, clean.sources).where((logits(model, images).argmax(1) == targets).numpy())
