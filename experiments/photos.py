"""A folder of ImageNet photos, and a pretrained ResNet-18 that chooses between the folder's classes."""

from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torchvision import datasets, transforms


def load(folder: Path, size: int, stride: int = 1) -> tuple[Tensor, Tensor, list[str]]:
    """Every `stride`-th image in 0..1, their labels, and the names of the classes' subfolders."""
    crop = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size), transforms.ToTensor()]
    photos = datasets.ImageFolder(folder, transforms.Compose(crop))
    images, labels = zip(*(photos[index] for index in range(0, len(photos), stride)))
    return torch.stack(images), torch.tensor(labels), photos.classes


class Normalize(nn.Module):
    """ImageNet's normalisation as a layer, so that attacks can work on pixels in 0..1."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(timm.data.IMAGENET_DEFAULT_STD).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def resnet18(classes: list[str]) -> nn.Module:
    """ResNet-18 with its logits cut to `classes`, which are WordNet ids such as n02206856."""
    synsets = timm.data.ImageNetInfo().label_names()
    if unknown := sorted(set(classes) - set(synsets)):
        raise ValueError(f"{unknown} are no ImageNet classes: name each subfolder by its WordNet id")
    rows = [synsets.index(name) for name in classes]
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    head = nn.Linear(network.fc.in_features, len(rows))
    head.load_state_dict({key: value[rows] for key, value in network.fc.state_dict().items()})
    network.fc = head
    return nn.Sequential(Normalize(), network).eval().requires_grad_(False)
