"""Do outliers find wrong labels as well as cleanlab does?

    python -m experiments.labels [--network ResNet-20 --cifar FOLDER --weights FILE]

A tenth of the labels are flipped, each to another class drawn by chance. First the network has never seen the
images, which is what cleanlab asks for. Then LeNet is tuned on the images and their flipped labels.
"""

import argparse

import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import effpath
from experiments import backdoors
from experiments.tables import Results

SHARE = 0.1


def flipped(labels: Tensor) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    chosen = torch.randperm(len(labels), generator=seeded) < SHARE * len(labels)
    return (labels + chosen * torch.randint(1, 10, labels.shape, generator=seeded)) % 10


def aucs(model: nn.Module, x: Tensor, given: Tensor, true: Tensor) -> dict[str, str]:
    chances = backdoors.logits(model, x).double().softmax(1).numpy()
    paths = effpath.extract(model, x, target=given, against="rest", batch_size=64)
    found = effpath.circuits(model, x, target=given, reference=x[:500], edges=False, batch_size=64)
    suspicions = {
        "Paths": effpath.outliers(paths),
        "Circuits": effpath.outliers(found),
        "cleanlab": -get_label_quality_scores(given.numpy(), chances),
    }
    learnt = (chances.argmax(1) == given.numpy())[given != true].mean()
    return {"Wrong labels predicted": f"{learnt:.0%}"} | {
        name: f"{roc_auc_score(given != true, each):.3f}" for name, each in suspicions.items()
    }


def main() -> None:
    parser = backdoors.add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--images", type=int, default=1500)
    parser.add_argument("--epochs", type=int, default=40)
    options, rows = parser.parse_args(), {}
    subject = backdoors.subject_of(options)
    x, true = (each[: options.images] for each in subject.test)
    given = flipped(true)
    rows[f"{subject.name}, unseen images"] = aucs(subject.model, x, given, true)
    if subject.name == "LeNet":
        shape = (options.epochs * len(x) // 64, 64)
        batches = torch.randint(len(x), shape, generator=torch.Generator().manual_seed(0))
        model = backdoors.tuned(subject.model, x, given, batches, subject.rate)
        rows["LeNet, tuned on them"] = aucs(model, x, given, true)
    Results(options.out, f"labels-{options.network}").table(
        f"AUC for flipped labels among {options.images:,} images", rows
    )


if __name__ == "__main__":
    main()
