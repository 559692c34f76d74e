"""Foolbox's attacks on the correctly classified images of a set, and harmless noise of the same sizes."""

import copy
from dataclasses import dataclass

import foolbox
import numpy as np
import torch
from foolbox import attacks as fb
from torch import Tensor, nn

from experiments.caching import cached

BATCH = 50
SIZES = {"8/255": 8 / 255, "2/255": 2 / 255}


@dataclass(frozen=True)
class Examples:
    """Images, each with the index of the source image that it was made from."""

    images: Tensor
    sources: np.ndarray

    def __len__(self) -> int:
        return len(self.sources)

    def where(self, keep: np.ndarray) -> "Examples":
        return Examples(self.images[keep], self.sources[keep])


@dataclass(frozen=True)
class Attack:
    """A foolbox attack and its budget (None: the least that works)."""

    method: foolbox.Attack
    epsilon: float | None
    batch: int = BATCH


def pgd(epsilon: float, steps: int = 10) -> Attack:
    """From a random start, in steps that together could cover 2.5 times the budget."""
    return Attack(fb.LinfPGD(steps=steps, rel_stepsize=2.5 / steps), epsilon)


ATTACKS = {
    **{f"FGSM {name}": Attack(fb.FGSM(), size) for name, size in SIZES.items()},
    **{f"PGD {name}": pgd(size) for name, size in SIZES.items()},
    # A batch runs until its slowest image is done, so small ones are quicker.
    "DeepFool": Attack(fb.L2DeepFoolAttack(candidates=4), None, batch=6),
}


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(BATCH)])


def predictions(model: nn.Module, images: Tensor) -> Tensor:
    return cached(lambda: logits(model, images).argmax(1), "classes", images, *model.state_dict().values())


def correct(model: nn.Module, images: Tensor, labels: Tensor) -> Examples:
    """The images that the model classifies correctly."""
    return Examples(images, np.arange(len(images))).where((predictions(model, images) == labels).numpy())


def successful(model: nn.Module, clean: Examples, attack: Attack) -> Examples:
    """The attacked images whose class changed."""
    labels = predictions(model, clean.images)

    def run() -> Tensor:
        quicker = copy.deepcopy(model).to(memory_format=torch.channels_last)
        victim = foolbox.PyTorchModel(quicker, bounds=(0, 1), device="cpu")
        batches = zip(clean.images.split(attack.batch), labels.split(attack.batch))
        return torch.cat([attack.method(victim, *batch, epsilons=attack.epsilon)[1] for batch in batches])

    images = cached(run, repr(attack), clean.images, *model.state_dict().values())
    return Examples(images, clean.sources).where((predictions(model, images) != labels).numpy())


def harmless(model: nn.Module, clean: Examples, size: float) -> Examples:
    """Copies with every pixel moved up or down by `size` at random, whose class stayed as it was."""
    generator = torch.Generator().manual_seed(round(size * 255))
    signs = torch.randint(2, clean.images.shape, generator=generator) * 2 - 1
    images = (clean.images + size * signs).clamp(0, 1)
    kept = predictions(model, images) == predictions(model, clean.images)
    return Examples(images, clean.sources).where(kept.numpy())
