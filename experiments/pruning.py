"""Which channels can go, if only a few classes are needed?

    python -m experiments.pruning [--network ResNet-20 --cifar FOLDER --weights FILE]

Each method ranks all channels from training images of the kept classes, and the last are switched off, with no
retraining. The accuracy is that of choosing among the kept classes, on their test images.
"""

import argparse
from collections import defaultdict
from functools import reduce

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import effpath
from experiments import backdoors
from experiments.tables import Results

KEPT = ((0, 1, 2), (3, 4, 5), (7, 8, 9))
SHARES = (0.1, 0.3, 0.5)


def of_classes(data: tuple[Tensor, Tensor], kept: tuple[int, ...], each: int) -> tuple[Tensor, Tensor]:
    rows = torch.cat([torch.nonzero(data[1] == label)[:each, 0] for label in kept])
    return data[0][rows], data[1][rows]


def ranked(by_layer: dict[str, Tensor]) -> pd.DataFrame:
    rows = [(layer, *each) for layer, values in by_layer.items() for each in enumerate(values.tolist())]
    table = pd.DataFrame(rows, columns=["layer", "unit", "importance"])
    return table.sort_values("importance", ascending=False)


def magnitude(model: nn.Module, layers: list[str]) -> pd.DataFrame:
    """Each filter's L1 norm (arXiv 1608.08710), over the mean of its layer."""
    norms = {name: model.get_submodule(name).weight.flatten(1).abs().sum(1) for name in layers}
    return ranked({name: each / each.mean() for name, each in norms.items()})


def taylor(model: nn.Module, layers: list[str], x: Tensor, y: Tensor) -> pd.DataFrame:
    """The mean |activation × gradient of the loss|, over its layer's L2 norm (arXiv 1611.06440)."""
    outputs = []
    hooks = [
        model.get_submodule(name).register_forward_hook(lambda *call: outputs.append(call[2]))
        for name in layers
    ]
    gradients = torch.autograd.grad(F.cross_entropy(model(x), y), outputs)
    for hook in hooks:
        hook.remove()
    merits = [
        (out * grad).reshape(*out.shape[:2], -1).sum(2).abs().mean(0) for out, grad in zip(outputs, gradients)
    ]
    return ranked({name: each / each.norm() for name, each in zip(layers, merits)})


def accuracies(
    subject: backdoors.Subject, kept: tuple[int, ...], images: int
) -> dict[tuple[str, str], float]:
    """By method and setting."""
    model, (x, y) = subject.model, of_classes(subject.train, kept, images)
    test, labels = of_classes(subject.test, kept, images)

    def accuracy(logits: Tensor) -> float:
        return float((torch.tensor(kept)[logits[:, kept].argmax(1)] == labels).float().mean())

    found = effpath.circuits(model, x, target=y, reference=x, edges=False, batch_size=64)
    paths = effpath.extract(model, x, target=y, against="rest", batch_size=64)
    classes, layers = effpath.ClassPaths.from_paths(paths, y), list(found.layers)
    by_effect = effpath.importance(found)
    rankings = {
        "Samples' circuits": by_effect,
        "Class circuits": effpath.importance(found.mean("target")),
        "Class paths": effpath.importance(classes, kept),
        "Magnitude": magnitude(model, layers),
        "Taylor": taylor(model, layers, x, y),
        "Random": by_effect.sample(frac=1, random_state=0),
    }
    result = {("Whole model", "mean"): accuracy(backdoors.logits(model, test))}
    for name, table in rankings.items():
        for level, reference in (("zero", None), ("mean", found.reference)):
            for share in SHARES:
                pruned = effpath.switch_off(
                    model, x[:2], table.tail(round(share * len(table))), reference=reference
                )
                result[name, f"{share:.0%} at {level}"] = accuracy(backdoors.logits(pruned, test))
    unions = {
        "one path of each class": reduce(lambda a, b: a.union(b), paths[::images]),
        "the class paths": classes.union(),
    }
    for name, union in unions.items():
        result[f"Only the weights on {name}", "mean"] = accuracy(
            effpath.ablate(model, test, union, unit="weight", keep=True)
        )
        result[f"Share of the weights on {name}", "mean"] = union.density(unit="weight")
    return result


def main() -> None:
    parser = backdoors.add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--images", type=int, default=100, help="of each class, to rank by and to test on")
    parser.add_argument("--sets", type=int, default=len(KEPT), help="how many sets of three classes")
    options = parser.parse_args()
    results = Results(options.out, f"pruning-{options.network}")
    subject = backdoors.subject_of(options)
    runs = [accuracies(subject, kept, options.images) for kept in KEPT[: options.sets]]
    rows = defaultdict(dict)
    for name, setting in runs[0]:
        rows[name][setting] = f"{np.mean([run[name, setting] for run in runs]):.1%}"
    results.table(
        f"{subject.name}: accuracy by channels off", {k: v for k, v in rows.items() if "mean" not in v}
    )
    results.table(
        f"{subject.name}: whole, and pruned to weights", {k: v for k, v in rows.items() if "mean" in v}
    )


if __name__ == "__main__":
    main()
