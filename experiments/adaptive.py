"""An attack that knows the defence: it copies the activations of a clean image of another class."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from experiments.attacks import Examples, batches, cached, logits
from experiments.layers import outputs


def match_activations(
    model: nn.Module,
    clean: Examples,
    guides: Tensor,
    layers: Sequence[str],
    *,
    epsilon: float,
    steps: int,
    keep_black: bool,
) -> Examples:
    """PGD towards a guide image's outputs at `layers`; returns the images that took the guide's class.

    Each image's guide is the one of another class whose outputs are nearest already, which is the attacker's
    easiest choice. Every layer weighs the same in the loss, whatever its size and scale. With
    `keep_black`, black pixels stay black, so that no path can start on the background.
    """
    with torch.no_grad():
        wanted = outputs(model, guides, layers)
        scales = [1 / output.flatten(1).var(0).sum().sqrt() for output in wanted]

    def embed(images: Tensor) -> Tensor:
        return torch.cat([o.flatten(1) * s for o, s in zip(outputs(model, images, layers), scales)], 1)

    goals, guide_classes = embed(guides), logits(model, guides).argmax(1)
    same_class = logits(model, clean.images).argmax(1)[:, None] == guide_classes
    chosen = torch.cdist(embed(clean.images), goals).masked_fill(same_class, torch.inf).argmin(1)

    def descend(start: Tensor, goal: Tensor) -> Tensor:
        low, high = (start - epsilon).clamp(min=0), (start + epsilon).clamp(max=1)
        if keep_black:
            high = high * (start > 0)
        images = start
        for step_size in np.linspace(epsilon / 4, epsilon / 100, steps):
            images = images.detach().requires_grad_()
            (gradient,) = torch.autograd.grad((embed(images) - goal).square().sum(), images)
            images = (images - step_size * gradient.sign()).clamp(low, high)
        return images.detach()

    images = cached(
        lambda: torch.cat(
            [descend(clean.images[rows], goals[chosen[rows]]) for rows in batches(clean.images)]
        ),
        f"match {list(layers)} {epsilon} {steps} {keep_black}",
        clean.images,
        guides,
        *model.state_dict().values(),
    )
    arrived = logits(model, images).argmax(1) == guide_classes[chosen]
    return Examples(images, clean.sources).where(arrived.numpy())
