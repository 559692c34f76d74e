"""Foolbox attacks on the correctly classified images of a set, cached on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import foolbox
import numpy as np
import torch
import xxhash
from foolbox import attacks as fb
from torch import Tensor, nn

CACHE = Path(__file__).parent / "cache"
BATCH_PIXELS = 400_000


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
    """A foolbox attack as a function of its number of steps, and its budget (None: the least that works)."""

    make: Callable[[int], foolbox.Attack]
    steps: int
    epsilon: float | None


def fgsm(epsilon: float) -> Attack:
    return Attack(lambda steps: fb.FGSM(), 1, epsilon)


def pgd(epsilon: float, steps: int = 40) -> Attack:
    """Foolbox's default PGD; with fewer steps, each is longer."""
    return Attack(lambda steps: fb.LinfPGD(steps=steps, rel_stepsize=4 / 3 / steps), steps, epsilon)


def _carlini_wagner(steps: int) -> foolbox.Attack:
    return fb.L2CarliniWagnerAttack(
        binary_search_steps=5, steps=steps, stepsize=5 / steps, initial_const=0.1, abort_early=False
    )


ATTACKS = {
    "FGSM 0.1": fgsm(0.1),
    "PGD 0.1": pgd(0.1),
    "PGD 0.03": pgd(0.03),
    "DeepFool": Attack(lambda steps: fb.L2DeepFoolAttack(steps=steps), 50, None),
    "CW L2": Attack(_carlini_wagner, 100, None),
    "Sparse": Attack(lambda steps: fb.L0FMNAttack(steps=steps), 100, None),
    "Noise 0.2": Attack(lambda steps: fb.LinfRepeatedAdditiveUniformNoiseAttack(repeats=steps), 50, 0.2),
}
CORE_ATTACKS = ("FGSM 0.1", "PGD 0.1", "PGD 0.03", "DeepFool")


def batches(images: Tensor) -> tuple[torch.Tensor, ...]:
    """The indices of the images, in batches of about the same memory whatever the images' size."""
    return torch.arange(len(images)).split(max(1, BATCH_PIXELS // images.shape[1:].numel()))


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(images[rows]) for rows in batches(images)])


def correct(model: nn.Module, images: Tensor, labels: Tensor) -> Examples:
    """The images that the model classifies correctly."""
    return Examples(images, np.arange(len(images))).where((logits(model, images).argmax(1) == labels).numpy())


def successful(model: nn.Module, clean: Examples, attack: Attack, *, effort: float = 1.0) -> Examples:
    """The attacked images whose class changed. `effort` scales the number of steps."""
    method = attack.make(max(1, round(attack.steps * effort)))
    labels = logits(model, clean.images).argmax(1)

    def run() -> Tensor:
        victim = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
        parts = []
        for rows in batches(clean.images):
            _, images, worked = method(victim, clean.images[rows], labels[rows], epsilons=attack.epsilon)
            # Where Carlini-Wagner fails it returns a black image, which must not pass for an attack.
            worked &= images.flatten(1).any(1)
            parts.append(torch.where(worked.view(-1, 1, 1, 1), images, clean.images[rows]))
        return torch.cat(parts)

    images = cached(run, f"{method!r} {attack.epsilon}", clean.images, *model.state_dict().values())
    return Examples(images, clean.sources).where((logits(model, images).argmax(1) != labels).numpy())


def cached(compute: Callable[[], Tensor], settings: str, *tensors: Tensor) -> Tensor:
    """The seeded result of `compute`, kept on disk under a hash of all that it depends on."""
    digest = xxhash.xxh64(settings.encode())
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    file = CACHE / f"{digest.hexdigest()}.npy"
    if not file.exists():
        torch.manual_seed(0)
        result = compute().detach().numpy()
        CACHE.mkdir(exist_ok=True)
        partial = file.with_suffix(".partial.npy")
        np.save(partial, result)
        partial.replace(file)
    return torch.from_numpy(np.load(file))
