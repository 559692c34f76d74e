"""CIFAR-10, the 20-layer residual network that He et al. (arXiv 1512.03385) made for it, and a plain one."""

import argparse
import copy
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from experiments.caching import cached

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
EPOCHS = 30


def add_options(parser: argparse.ArgumentParser, *, required: bool = True) -> argparse.ArgumentParser:
    """Add --cifar and --weights, which `load` and `resnet20` take."""
    parser.add_argument(
        "--cifar",
        type=Path,
        required=required,
        help="a folder with images.zip, which holds CIFAR-10 as SPLIT/CLASS/NUMBER.jpg",
    )
    parser.add_argument("--weights", type=Path, help="ResNet-20's safetensors; without it, one is trained")
    return parser


def load(split: str, folder: str | Path) -> tuple[Tensor, Tensor]:
    """The "train" or "test" split: float32 images [N, 3, 32, 32] in 0..1, and int64 labels.

    They come in one fixed, shuffled order, so that any slice holds all classes.
    """
    if split not in ("train", "test"):
        raise ValueError(f'split must be "train" or "test", not {split!r}')
    file = Path(folder) / "images.zip"
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing: it should hold CIFAR-10 as SPLIT/CLASS/NUMBER.jpg")
    with zipfile.ZipFile(file) as archive:
        names = sorted(n for n in archive.namelist() if n.startswith(f"{split}/") and not n.endswith("/"))
        names = [names[i] for i in np.random.default_rng(0).permutation(len(names))]

        def decode() -> Tensor:
            images = [np.array(Image.open(archive.open(name)).convert("RGB")) for name in names]
            return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()

        pixels = cached(decode, "CIFAR-10", torch.tensor([archive.getinfo(name).CRC for name in names]))
    return pixels / 255, torch.tensor([CLASSES.index(name.split("/")[1]) for name in names])


class Standardising(nn.Module):
    """The base of networks that take pixels in 0..1 and standardise each colour themselves."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def standardised(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut. A block that widens halves the map, and pads the shortcut with zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.padding = outputs // inputs, (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=self.stride, padding=1, bias=False)
        self.bn1, self.relu1 = nn.BatchNorm2d(outputs), nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2, self.relu2 = nn.BatchNorm2d(outputs), nn.ReLU()

    def forward(self, shortcut: Tensor) -> Tensor:
        hidden = self.relu1(self.bn1(self.conv1(shortcut)))
        branch = self.bn2(self.conv2(hidden))
        if self.padding:
            halved = shortcut[:, :, :: self.stride, :: self.stride]
            shortcut = F.pad(halved, (0, 0, 0, 0, self.padding, self.padding))
        return self.relu2(branch + shortcut)


class ResNet20(Standardising):
    """Its tensors are named as in the published weights of github.com/akamaster/pytorch_resnet_cifar10."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1, self.relu = nn.BatchNorm2d(16), nn.ReLU()
        self.layer1 = self._stage(16, 16)
        self.layer2 = self._stage(16, 32)
        self.layer3 = self._stage(32, 64)
        self.linear = nn.Linear(64, len(CLASSES))

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(*(ResidualBlock(width, outputs) for width in (inputs, outputs, outputs)))

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.relu(self.bn1(self.conv1(self.standardised(pixels))))
        for stage in (self.layer1, self.layer2, self.layer3):
            maps = stage(maps)
        return self.linear(maps.mean(dim=(2, 3)))


class PlainNetwork(Standardising):
    """A small network in the style of VGG, with max pooling and a hidden linear layer, and no shortcuts."""

    def __init__(self) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

        stages = [unit(3, 16), unit(16, 32) + unit(32, 32), unit(32, 64) + unit(64, 64)]
        self.features = nn.Sequential(*(each for stage in stages for each in (*stage, nn.MaxPool2d(2))))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, len(CLASSES)))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(self.standardised(pixels)))


def resnet20(folder: str | Path, weights: str | Path | None = None, *, epochs: int = EPOCHS) -> nn.Module:
    """ResNet-20 in eval mode, with `weights` or else trained on the folder's training images."""
    if weights is None:
        return trained(ResNet20, folder, epochs=epochs)
    model = ResNet20()
    model.load_state_dict(load_file(weights))
    return model.eval()


def trained(network: type[nn.Module], folder: str | Path, *, epochs: int) -> nn.Module:
    """A new `network` in eval mode, trained on the folder's training images. The weights are cached."""
    images, labels = load("train", folder)
    torch.manual_seed(0)
    model = network()
    quicker = copy.deepcopy(model).to(memory_format=torch.channels_last)
    state = cached(
        lambda: train(quicker, images, labels, epochs=epochs).state_dict(), f"{model} {epochs}", images
    )
    model.load_state_dict(state)
    return model.eval()


def train(model: nn.Module, images: Tensor, labels: Tensor, *, epochs: int, rate: float = 0.1) -> nn.Module:
    """Train in place, by SGD in one cycle, on randomly mirrored and shifted images. Ends in eval mode."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(128)]
    optimiser = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches))
    model.train()
    for rows in batches:
        mirror = torch.rand(len(rows), 1, 1, 1) < 0.5
        batch = torch.where(mirror, images[rows].flip(3), images[rows])
        batch = batch.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(2, 3))
        optimiser.zero_grad()
        F.cross_entropy(model(batch), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()
