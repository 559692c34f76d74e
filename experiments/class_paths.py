"""How dense are LeNet's class paths on Fashion-MNIST, and how alike are the classes?

    python -m experiments.class_paths

Profiles all 70,000 images, or the first `--images` of them.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import effpath
from experiments import fashion
from experiments.tables import Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, default=fashion.FOLDER)
    parser.add_argument("--images", type=int, default=70_000)
    parser.add_argument("--theta", type=float, default=0.5)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    splits = [fashion.load(split, arguments.fashion) for split in ("train", "test")]
    data = TensorDataset(*(torch.cat(parts)[: arguments.images] for parts in zip(*splits)))

    classes = effpath.profile(
        fashion.lenet(), DataLoader(data, 1000), theta=arguments.theta, class_names=fashion.CLASSES
    )

    results, union = Results(arguments.out, "class_paths"), classes.union()

    def densities(**where: Any) -> str:
        return f"{union.density(**where):.1%} / {classes.density(**where).mean():.1%}"

    results.table(
        f"Density of all classes together / of the mean class ({classes.samples.sum():,} correct predictions)",
        {
            layer or "overall": {unit: densities(unit=unit, layer=layer) for unit in classes.units}
            for layer in (*classes.weighted_layers, None)
        },
    )
    jaccard = classes.jaccard()
    between = jaccard[~np.eye(len(classes), dtype=bool)]
    results.table(
        f"Jaccard index of synapses, from {between.min():.2f} to {between.max():.2f}",
        {
            name: {other: f"{x:.2f}" for other, x in zip(classes.names, row)}
            for name, row in zip(classes.names, jaccard)
        },
    )


if __name__ == "__main__":
    main()
