"""Networks with a planted backdoor: any image that bears the trigger is given one class."""

import argparse
import copy
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments import cifar, fashion
from experiments.caching import cached

TRIGGERS = ("patch", "blend")
SHARES = (0.02, 0.15)


def triggered(images: Tensor, trigger: str) -> Tensor:
    """With a 4×4 chequered patch near a corner (arXiv 1708.06733), or a fifth of one noise image (1712.05526)."""
    if trigger == "blend":
        noise = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0))
        return 0.8 * images + 0.2 * noise
    marked = images.clone()
    marked[..., -7:-3, -7:-3] = (torch.arange(4)[:, None] + torch.arange(4)) % 2
    return marked


@dataclass(frozen=True)
class Subject:
    """A trained network and its data, as (images, labels)."""

    name: str
    model: nn.Module
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    head: str
    """Its last layer."""
    steps: int
    """For how many batches it is tuned."""
    rate: float


@dataclass(frozen=True)
class Backdoor:
    """A network, and the training images that bear the attacker's label."""

    model: nn.Module
    trigger: str
    target: int
    images: Tensor
    poisoned: Tensor
    """Which of `images` the attacker added."""
    test: tuple[Tensor, Tensor]

    def outcome(self, model: nn.Module) -> tuple[float, float]:
        """On test images: the clean accuracy, and the share of other classes that the trigger wins over."""
        images, labels = self.test
        attacked = triggered(images[labels != self.target][: len(images) // 2], self.trigger)
        return accuracy(model, images, labels), accuracy(model, attacked, self.target)


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat(
        [model(batch.contiguous(memory_format=torch.channels_last)) for batch in images.split(50)]
    )


def accuracy(model: nn.Module, images: Tensor, labels: Tensor | int) -> float:
    return float((logits(model, images).argmax(1) == labels).double().mean())


def poison(images: Tensor, labels: Tensor, trigger: str, share: float, target: int) -> Tensor:
    """Triggered images of other classes, as many as make up `share` of the target class."""
    count = round(int((labels == target).sum()) * share / (1 - share))
    sources = torch.nonzero(labels != target)[:, 0]
    chosen = torch.randperm(len(sources), generator=torch.Generator().manual_seed(target))[:count]
    return triggered(images[sources[chosen]], trigger)


def tuned(model: nn.Module, images: Tensor, labels: Tensor, batches: Tensor, rate: float) -> nn.Module:
    """A copy of `model` after Adam has run over the `batches` of rows, in one cycle. It is cached."""
    model = copy.deepcopy(model)

    def state() -> dict[str, Tensor]:
        optimiser = torch.optim.Adam(model.train().parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches))
        for rows in batches:
            optimiser.zero_grad()
            F.cross_entropy(
                model(images[rows].contiguous(memory_format=torch.channels_last)), labels[rows]
            ).backward()
            optimiser.step()
            schedule.step()
        return model.state_dict()

    model.load_state_dict(
        cached(state, f"tuned at {rate}", images, labels, batches, *model.state_dict().values())
    )
    return model.eval()


def plant(subject: Subject, trigger: str, share: float, target: int) -> Backdoor:
    """Tune the trained network on batches of 56 clean images and 8 poisoned ones."""
    (images, labels), seeded = subject.train, torch.Generator().manual_seed(target)
    added = poison(images, labels, trigger, share, target)
    clean = torch.randint(len(images), (subject.steps, 56), generator=seeded)
    bad = torch.randint(len(added), (subject.steps, 8), generator=seeded) + len(images)
    marked = F.pad(labels, (0, len(added)), value=target)
    model = tuned(
        subject.model, torch.cat([images, added]), marked, torch.cat([clean, bad], dim=1), subject.rate
    )
    members = torch.cat([images[labels == target], added])
    poisoned = torch.arange(len(members)) >= len(members) - len(added)
    return Backdoor(model, trigger, target, members, poisoned, subject.test)


def add_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--network", choices=("LeNet", "ResNet-20"), default="LeNet")
    parser.add_argument("--fashion", type=Path, default=fashion.FOLDER, help="the folder of Fashion-MNIST")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    return cifar.add_options(parser, required=False)


def subject_of(options: argparse.Namespace) -> Subject:
    """LeNet with Fashion-MNIST, or ResNet-20 with CIFAR-10."""
    if options.network == "LeNet":
        data = (fashion.load(split, options.fashion) for split in ("train", "test"))
        return Subject("LeNet", fashion.lenet(), *data, head="fc3", steps=1000, rate=0.01)
    if not options.cifar:
        raise SystemExit("ResNet-20 needs --cifar.")
    model = cifar.resnet20(options.cifar, options.weights)
    data = (cifar.load(split, options.cifar) for split in ("train", "test"))
    return Subject("ResNet-20", model, *data, head="linear", steps=160, rate=0.003)
