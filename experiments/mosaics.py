"""Do the maps point at the right thing?

    python -m experiments.mosaics --cifar FOLDER --weights FILE

Each mosaic holds four CIFAR-10 test images of four classes, and the network is asked about each class in turn.
A map scores the share of its positive mass that lies in that class's tile. Chance is 0.25.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import InputXGradient, IntegratedGradients, LayerGradCam
from torch import Tensor, nn

import effpath
from experiments import cifar
from experiments.results import Results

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


def methods(model: nn.Module, x: Tensor, target: Tensor) -> dict[str, Callable[[], Tensor]]:
    def path_maps(layer: str | None = None, signed: bool = True, **options: object) -> Callable[[], Tensor]:
        def maps() -> Tensor:
            paths = effpath.extract(model, x, target=target, **options)
            return torch.tensor(np.stack([path.input_map(layer=layer, signed=signed) for path in paths]))

        return maps

    def log_odds(images: Tensor) -> Tensor:
        return model(images).double().softmax(1).logit(1e-15)

    def grad_cam(function: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        return lambda: LayerGradCam(function, model.get_submodule(LAST_BLOCK)).attribute(x, target)[:, 0]

    return {
        "Path of the logit, at the pixels": path_maps(signed=False),
        "Path against the rest, at the pixels": path_maps(against="rest"),
        "Path against the rest, at the last block": path_maps(LAST_BLOCK, against="rest"),
        "Path against the rest at θ = 0.25, at the pixels": path_maps(against="rest", theta=0.25),
        "Gradient × input": lambda: (
            InputXGradient(model).attribute(x.clone().requires_grad_(), target).sum(1)
        ),
        "Integrated gradients": lambda: (
            IntegratedGradients(model)
            .attribute(x, target=target, n_steps=16, internal_batch_size=len(x))
            .sum(1)
        ),
        "Grad-CAM, at the last block": grad_cam(model),
        "Grad-CAM of the log odds, at the last block": grad_cam(log_odds),
        "Grad-CAM cut to the cells that hold half its mass": lambda: strongest(grad_cam(model)(), 0.5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cifar.add_options(parser, required=True)
    parser.add_argument("--mosaics", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    model = cifar.resnet20(options.cifar, options.weights)
    x, classes = mosaics(*cifar.load("test", options.cifar), options.mosaics, options.seed)
    tile, rows = torch.arange(4).repeat(len(x)), {}
    for name, maps in methods(model, x.repeat_interleave(4, 0), classes.flatten()).items():
        shares = share_in_tile(maps(), tile).view(-1, 4).mean(1)
        rows[name] = {"share in the asked tile": f"{shares.mean():.3f} ± {shares.std() / len(x) ** 0.5:.3f}"}
    Results(options.out, "mosaics").table(f"{4 * len(x)} maps, ± the standard error over mosaics", rows)


if __name__ == "__main__":
    main()
