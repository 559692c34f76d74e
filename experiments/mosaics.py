"""Do the maps point at the right thing?

    python -m experiments.mosaics --cifar FOLDER --weights FILE

Each mosaic holds four CIFAR-10 test images of four classes, and the network is asked about each class in turn.
A map scores the share of its positive mass that lies in that class's tile. Chance is 0.25.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import InputXGradient, IntegratedGradients, LayerGradCam
from torch import Tensor, nn

import effpath
from experiments import cifar
from experiments.tables import Results

LAST_BLOCK = "layer3"


def mosaics(images: Tensor, labels: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Mosaics [count, 3, 64, 64], and the classes of their tiles in reading order."""
    random = np.random.default_rng(seed)
    classes = np.stack([random.permutation(10)[:4] for _ in range(count)])
    tiles = images[[random.choice(np.flatnonzero(labels == k)) for k in classes.flat]].view(
        count, 2, 2, 3, 32, 32
    )
    return tiles.permute(0, 3, 1, 4, 2, 5).reshape(count, 3, 64, 64), torch.from_numpy(classes)


def share_in_tile(maps: Tensor, tile: Tensor) -> Tensor:
    """Maps of any resolution are compared as they are. One with no positive mass scores chance."""
    masses = F.adaptive_avg_pool2d(maps.detach().double().clamp(min=0), 2).flatten(1) + 1e-30
    return masses[torch.arange(len(maps)), tile] / masses.sum(1)


def strongest(maps: Tensor, share: float) -> Tensor:
    """A control for sparseness, which this score rewards: only the largest cells, up to a share of the mass."""
    ranked, order = maps.detach().flatten(1).clamp(min=0).sort(descending=True)
    kept = ranked * (ranked.cumsum(1) - ranked < share * ranked.sum(1, keepdim=True))
    return torch.zeros_like(kept).scatter_(1, order, kept).view_as(maps)


def maps_of(model: nn.Module, x: Tensor, target: Tensor) -> dict[str, Tensor]:
    def path_maps(signed: bool = True, **options: Any) -> Tensor:
        paths = effpath.extract(model, x, target=target, **options)
        return torch.tensor(np.stack([path.input_map(signed=signed) for path in paths]))

    def log_odds(images: Tensor) -> Tensor:
        return model(images).double().softmax(1).logit(1e-15)

    def grad_cam(function: Callable[[Tensor], Tensor]) -> Tensor:
        return LayerGradCam(function, model.get_submodule(LAST_BLOCK)).attribute(x, target)[:, 0]

    with warnings.catch_warnings(
        action="ignore"
    ):  # of the negative logits, which this row is meant to include
        plain = path_maps(signed=False)
    contrast, cam = path_maps(against="rest"), grad_cam(model)
    both = contrast + path_maps(against="rest", direction=-1)
    integrated = IntegratedGradients(model).attribute(
        x, target=target, n_steps=16, internal_batch_size=len(x)
    )
    return {
        "Path of the logit": plain,
        "Path against the rest": contrast,
        "Signed map: the paths for and against": both,
        "Gradient × input": InputXGradient(model).attribute(x.clone().requires_grad_(), target).sum(1),
        "Integrated gradients": integrated.sum(1),
        "Grad-CAM": cam,
        "Grad-CAM of the log odds": grad_cam(log_odds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cifar.add_options(parser, required=True)
    parser.add_argument("--mosaics", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    model = cifar.resnet20(options.cifar, options.weights)
    x, classes = mosaics(*cifar.load("test", options.cifar), options.mosaics, options.seed)
    shares, tile = defaultdict(list), torch.arange(4)
    for mosaic, asked in zip(x, classes):
        for name, maps in maps_of(model, mosaic.expand(4, -1, -1, -1), asked).items():
            shares[name].append([share_in_tile(each, tile).mean() for each in (maps, strongest(maps, 0.5))])
    rows = {
        name: {
            column: f"{np.mean(each):.3f} ± {np.std(each, ddof=1) / len(x) ** 0.5:.3f}"
            for column, each in zip(("whole map", "strongest half of its mass"), np.array(found).T)
        }
        for name, found in shares.items()
    }
    Results(options.out, "mosaics").table(f"{4 * len(x)} maps, ± the standard error over mosaics", rows)


if __name__ == "__main__":
    main()
