"""How many of a CNN's predictions change when a few neurons are set to zero?

    python -m experiments.relevance_cnns --cifar FOLDER --weights FILE --photos FOLDER

The score is the predicted class against the rest. Each method names the neurons that raise it most.
"""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import effpath
from experiments import cifar, photos
from experiments import relevance_methods as methods
from experiments.tables import Results


def changed(model: Any, images: torch.Tensor, counts: tuple[int, ...], choose: bool) -> dict:
    random, found = np.random.default_rng(0), defaultdict(lambda: defaultdict(list))
    most = max(counts)
    selections = {"Relevance, by default": effpath.Relevance(4 * most)} | {
        name: select
        for name, select in methods.selections(choose, 4 * most).items()
        if name in (methods.GRADIENT, methods.INTEGRATED)
    }
    for x in images.split(10):
        tables = {}
        for name, select in selections.items():
            paths = effpath.extract(model, x, select=select, against="rest")
            tables[name] = [path.top(most) for path in paths]
        with warnings.catch_warnings(action="ignore"):
            walks = effpath.extract(model, x, against="rest")
        tables[methods.WALK] = [methods.walk_neurons(walk, path, most) for walk, path in zip(walks, paths)]
        tables[methods.RANDOM] = [
            methods.random_neurons(path, most, random).sample(frac=1, random_state=0) for path in paths
        ]
        for name, each in tables.items():
            for count in counts:
                after = effpath.patch(model, x, [table.head(count) for table in each]).argmax(1).numpy()
                found[name][f"{count} neurons"] += list(after != paths.predicted)
    return {name: {k: methods.mean_and_error(v) for k, v in row.items()} for name, row in found.items()}


def main() -> None:
    parser = cifar.add_options(methods.parser(__doc__, 100))
    parser.add_argument("--photos", type=Path, required=True, help="a folder with train/ and val/")
    options = parser.parse_args()
    results, count = Results(options.out, "relevance_cnns" + "_choice" * options.choose), options.samples
    images = cifar.load("train" if options.choose else "test", options.cifar)[0][:count]
    model = cifar.resnet20(options.cifar, options.weights)
    results.table("ResNet-20, ± the standard error", changed(model, images, (10, 50), options.choose))
    images = photos.load(options.photos / ("train" if options.choose else "val"), 224)[0]
    images = photos.Normalize()(images[np.random.default_rng(0).permutation(len(images))[:count]])
    model = effpath.load_model("timm:resnet18.a1_in1k")
    results.table("ResNet-18, ± the standard error", changed(model, images, (10, 50), options.choose))


if __name__ == "__main__":
    main()
