"""How the files in this folder were made. They stand for released files, so they are never made again."""

from pathlib import Path

import torch
from torch import nn

import effpath
from tests.store.format_1.make import example
from tests.store.format_2 import make as walk

SELECT = effpath.Relevance(6, synapses=True)


def tagger():
    """Fixed weights, and two texts of one template."""
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) * 1.7 + number).sin().view(parameter.shape)
    return model, torch.tensor([[0, 1, 2], [0, 3, 4]])


def relevance_paths():
    model, x, labels = example()
    return effpath.extract(model, x, select=SELECT, against="rest", reference=x + 1).annotate(labels=labels)


def relevance_classes():
    return effpath.ClassPaths.from_paths(relevance_paths())


def circuits():
    model, x = tagger()
    means = effpath.means(model, x, by_position=True)
    return effpath.circuits(model, x, task="tokens", positions=-1, reference=means, rule="relp")


if __name__ == "__main__":
    folder, (model, x, _) = Path(__file__).parent, example()
    walk.paths().save(folder / "paths.h5")
    walk.classes(out=folder / "classes.h5")
    relevance_paths().save(folder / "relevance.h5")
    relevance_classes().save(folder / "relevance_classes.h5")
    circuits().save(folder / "circuits.h5")
    with effpath.record(model, folder / "run.h5", paths=True, against="rest"):
        model(x)
