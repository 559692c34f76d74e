"""How the files in this folder were made. They stand for released files, so they are never made again."""

from pathlib import Path

import torch
from torch import nn

import effpath


def example():
    """A network of small whole numbers, whose sums are exact on any machine."""
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) * 3 % 7 - 2.0).view_as(parameter)
    return model, (torch.arange(100) ** 2 % 11 - 4.0).view(4, 1, 5, 5), [0, 1, 1, 0]


if __name__ == "__main__":
    model, x, labels = example()
    folder = Path(__file__).parent
    with effpath.record(model, folder / "run.h5", gradients=True, paths=True) as run:
        model(x).sum().backward()
        run.annotate(labels=labels)
    run.paths.save(folder / "paths.h5")
    effpath.ClassPaths.from_paths(run.paths, labels).save(folder / "classes.h5")
