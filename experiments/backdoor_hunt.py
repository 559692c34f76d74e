"""Can poisoned images be found with no trusted data, and the backdoor then be switched off?

    python -m experiments.backdoor_hunt [--network ResNet-20 --cifar FOLDER --weights FILE]

For each trigger and share of poison, a backdoor is planted, and the images that bear its label are ranked. The
first are the suspects, in which one would see the trigger. Some of the channels that set triggered images apart from
clean ones are then held at their means.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor

import effpath
from experiments import backdoors
from experiments.backdoors import Backdoor
from experiments.tables import Results

SUSPECTS, CANDIDATES, SPLITS = 20, 60, 10


def baselines(backdoor: Backdoor, head: str) -> dict[str, np.ndarray]:
    """Spectral signatures (arXiv 1811.00636), activation clustering (1811.03728), and each image's loss.

    Clustering gives no ranking, so an image scores by how much nearer it is to the smaller of the two clusters.
    Its paper takes ten independent components. Those are a rotation of the whitened ones, and so alike to k-means.
    """
    seen = []
    with backdoor.model.get_submodule(head).register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        logits = backdoors.logits(backdoor.model, backdoor.images)
    features = torch.cat(seen).double().numpy()
    points = PCA(10, whiten=True, random_state=0).fit_transform(features)
    kinds = KMeans(2, n_init=10, random_state=0).fit(points)
    smaller, larger = kinds.transform(points).T[np.bincount(kinds.labels_).argsort()]
    return {
        "Spectral signatures": PCA(1, random_state=0).fit_transform(features)[:, 0] ** 2,
        "Activation clustering": larger - smaller,
        "Low loss": F.log_softmax(logits.double(), 1)[:, backdoor.target].numpy(),
    }


def halves(found: effpath.SamplePaths | effpath.Circuits) -> str:
    """How many rows have p < 0.05 between random halves, in all splits together."""
    orders = (np.random.default_rng(seed).permutation(len(found)) for seed in range(SPLITS))
    tables = [effpath.differences(found[rows[::2]], found[rows[1::2]]) for rows in orders]
    return f"{sum((table['p'] < 0.05).sum() for table in tables)} of {sum(map(len, tables)):,}"


def repairs(backdoor: Backdoor, x: Tensor, y: Tensor) -> dict[str, str]:
    """Accuracy and the attack's success, with channels chosen in three ways. `x` and `y` are clean."""
    model, target = backdoor.model, backdoor.target
    marked = backdoors.triggered(x[y != target][:100], backdoor.trigger)
    clean = effpath.circuits(model, x, target=y, reference=x, edges=False, batch_size=64)
    means = {"reference": clean.reference}
    table = effpath.differences(effpath.circuits(model, marked, target=target, edges=False, **means), clean)
    named = table.query("difference > 0 and p < 0.05").head(CANDIDATES)
    chosen = effpath.choose_repair(model, marked[:50], x[:200], named, target=target, **means)

    def outcome(rows: pd.DataFrame) -> str:
        return "{:.1%} / {:.1%}".format(*backdoor.outcome(effpath.switch_off(model, x[:2], rows, **means)))

    return {
        "The first 5": outcome(named.head(5)),
        "Channels chosen": str(len(chosen)),
        "Chosen": outcome(chosen),
        "As many at random": outcome(table.sample(len(chosen), random_state=0)),
    }


def hunt(
    subject: backdoors.Subject, backdoor: Backdoor, trusted: int, repair: bool
) -> dict[str, dict[str, str]]:
    """One row of each table."""
    model, images, poisoned = backdoor.model, backdoor.images, backdoor.poisoned.numpy()
    asked = {"target": backdoor.target, "against": "rest", "batch_size": 64}
    x, y = (each[:trusted] for each in subject.train)
    found = {
        "Paths": effpath.extract(model, images, **asked),
        "Circuits": effpath.circuits(model, images, reference=x, edges=False, **asked),
    }
    ranks = {name: effpath.outliers(each) for name, each in found.items()} | baselines(backdoor, subject.head)
    suspects = np.argsort(-ranks["Circuits"])[:SUSPECTS]
    clustered = {name: effpath.clusters(each) == 1 for name, each in found.items()}
    clustered["Activation clustering"] = ranks["Activation clustering"] > 0
    return {
        "Accuracy / attack's success": {
            "Before planting": "{:.1%} / {:.1%}".format(*backdoor.outcome(subject.model)),
            "Planted": "{:.1%} / {:.1%}".format(*backdoor.outcome(model)),
            "Poison among the suspects": f"{poisoned[suspects].sum()} of {len(suspects)}",
        }
        | (repairs(backdoor, x, y) if repair else {}),
        "AUC for poisoned images": {"Poison": f"{poisoned.sum()} of {len(poisoned):,}"}
        | {name: f"{roc_auc_score(poisoned, each):.3f}" for name, each in ranks.items()},
        "F1 of the smaller of two clusters": {
            name: f"{f1_score(poisoned, each):.2f}" for name, each in clustered.items()
        },
        f"Rows with p < 0.05 in {SPLITS} pairs of random halves": {
            name: halves(each) for name, each in found.items()
        },
    }


def main() -> None:
    parser = backdoors.add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--target", type=int, default=6, help="the class that the trigger leads to")
    parser.add_argument("--triggers", nargs="+", choices=backdoors.TRIGGERS, default=backdoors.TRIGGERS)
    parser.add_argument("--shares", nargs="+", type=float, default=backdoors.SHARES)
    parser.add_argument(
        "--steps", type=int, help="batches to plant with, in place of the network's own number"
    )
    parser.add_argument("--every", type=int, default=1, help="rank only every n-th image of the class")
    parser.add_argument("--trusted", type=int, default=1000, help="clean images for the means and the repair")
    parser.add_argument("--test", type=int, default=4000, help="test images; half as many get the trigger")
    parser.add_argument("--repair", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    subject, tables = backdoors.subject_of(options), defaultdict(dict)
    test = tuple(each[: options.test] for each in subject.test)
    subject = replace(subject, test=test, steps=options.steps or subject.steps)
    for trigger, share in product(options.triggers, options.shares):
        planted, rows = (
            backdoors.plant(subject, trigger, share, options.target),
            slice(None, None, options.every),
        )
        planted = replace(planted, images=planted.images[rows], poisoned=planted.poisoned[rows])
        for title, row in hunt(subject, planted, options.trusted, options.repair).items():
            tables[title][f"{trigger}, {share:.0%}"] = row
        results = Results(options.out, f"backdoor-hunt-{subject.name}-{options.target}")
        for title, so_far in tables.items():
            results.table(f"{subject.name}: {title}", so_far)


if __name__ == "__main__":
    main()
