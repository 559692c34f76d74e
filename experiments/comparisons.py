"""Does the noise floor's interval hold real groups of one class, and is a retrained layer found?

    python -m experiments.comparisons [--network ResNet-20 --cifar FOLDER --weights FILE]

Two groups are drawn from one class, again and again, and their Jaccard index is set against the interval that
their counts give. Then each weighted layer is retrained in turn, and the two checkpoints are compared.
"""

import argparse
import copy
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import effpath
from experiments import backdoors
from experiments.tables import Results

SIZES = ((5, 5), (20, 20), (100, 100), (10, 100))


def draws(
    first: effpath.SamplePaths, second: effpath.SamplePaths, sizes: tuple[int, int], count: int
) -> pd.DataFrame:
    """A row for each draw, unit and layer. The groups share no sample, even if both are of the same paths."""
    rng, tables = np.random.default_rng(0), []
    for _ in range(count):
        rows = rng.permutation(min(len(first), len(second)))[: sum(sizes)]
        drawn = first[np.sort(rows[: sizes[0]])] + second[np.sort(rows[sizes[0] :])]
        classes = effpath.ClassPaths.from_paths(drawn, np.repeat(["a", "b"], sizes))
        for unit in classes.units:
            found = effpath.compare(classes, unit=unit)
            tables += [found.tables["pairs"].assign(layer="all", unit=unit), found.layers.assign(unit=unit)]
    table = pd.concat(tables, ignore_index=True).dropna(subset="floor")
    return table.assign(inside=table["jaccard"].between(table["low"] - 1e-9, table["high"] + 1e-9))


def floors(
    subject: backdoors.Subject, classes: list[int], count: int, select: Any
) -> dict[str, dict[str, str]]:
    """The first two classes are also set against each other, both explained as the first."""
    x, y = subject.test

    def paths(label: int, target: int) -> effpath.SamplePaths:
        return effpath.extract(
            subject.model, x[y == label][:400], target=target, select=select, against="rest", batch_size=100
        )

    own, rival, rows = [paths(label, label) for label in classes], paths(classes[1], classes[0]), {}
    for sizes in SIZES:
        table = pd.concat(draws(each, each, sizes, count).assign(of=i) for i, each in enumerate(own))
        overall, unlike = table.query("layer == 'all'"), draws(own[0], rival, sizes, count // 2)
        finest = overall[overall["unit"] == overall["unit"].iloc[0]]
        rows["{} and {}".format(*sizes)] = {
            "Index of the finest unit": f"{finest['jaccard'].mean():.3f}",
            "Floor": f"{finest['floor'].mean():.3f}",
            "Half the interval": f"{(finest['high'] - finest['low']).mean() / 2:.3f}",
            "Inside": f"{overall['inside'].mean():.1%}",
            "Worst class and unit": f"{overall.groupby(['of', 'unit'])['inside'].mean().min():.0%}",
            "Single layers": f"{table[table['layer'] != 'all']['inside'].mean():.1%}",
            "False differences": f"{overall['differ'].mean():.1%}",
            "Two classes told apart": "{:.0%}".format(unlike.query("layer == 'all'")["differ"].mean()),
        }
    return rows


def retraining(subject: backdoors.Subject, samples: int) -> dict[str, dict[str, object]]:
    """Five steps of Adam on one layer, with all else frozen."""
    (x, y), (images, labels), rows = subject.test, subject.train, {}
    asked = {"target": y[:samples], "against": "rest"}
    before = effpath.extract(subject.model, x[:samples], **asked)
    for layer in before[0].weighted_layers:
        later = copy.deepcopy(subject.model).requires_grad_(False)
        optimiser = torch.optim.Adam(later.get_submodule(layer).requires_grad_().parameters(), 1e-3)
        for batch in torch.arange(160).split(32):
            optimiser.zero_grad()
            F.cross_entropy(later(images[batch]), labels[batch]).backward()
            optimiser.step()
        found = effpath.compare(before, effpath.extract(later, x[:samples], **asked))
        rows[layer] = {
            "First layer": found.first_layer,
            "Unseen before it": ", ".join(found.unseen),
            "Lowest Jaccard index": found.layers.set_index("layer")["jaccard"].idxmin(),
        }
    return rows


def main() -> None:
    parser = backdoors.add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--classes", nargs="+", type=int, default=[0, 3, 9])
    parser.add_argument("--draws", type=int, default=30, help="for each class and pair of sizes")
    parser.add_argument("--samples", type=int, default=32, help="on which the checkpoints are compared")
    parser.add_argument("--relevance", action="store_true", help="take the floors of relevance paths")
    options = parser.parse_args()
    select = effpath.Relevance() if options.relevance else None
    subject = backdoors.subject_of(options)
    results = Results(options.out, f"comparisons-{subject.name}")
    results.table(
        f"{subject.name}: two groups of one class", floors(subject, options.classes, options.draws, select)
    )
    results.table(f"{subject.name}: one layer retrained", retraining(subject, options.samples))


if __name__ == "__main__":
    main()
