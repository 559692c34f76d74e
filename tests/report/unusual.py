"""Inputs that lack something, each with words that its report must say."""

import numpy as np
import torch
from torch import nn

import effpath
from tests.helpers import Lambda
from tests.report.digits import SCRIPT, digits

from_paths = effpath.ClassPaths.from_paths


def one_class_and_no_samples():
    classes = from_paths(digits().counted[:1], units=["neuron"])
    return {"classes": classes}, ["only one class", "no sample paths were given", "synapses and weights and"]


def last_layers():
    paths = effpath.extract(digits().model, digits().x[:3], select=effpath.LastLayers(1))
    given = {"classes": from_paths(paths, units=["synapse"]), "paths": list(paths)}
    return given, ["stop before the input", "rank-2 paths, which were not given"]


def named_groups():
    classes = from_paths(digits().counted[:6], ["a", "b"] * 3, units=["channel"])
    given = {"classes": classes, "paths": digits().paths[:2], "other": digits().other[:1]}
    return given | {"other_runner_up": digits().other_runner_up[:1]}, [
        "for 2 samples of clean, as that class"
    ]


def sentences_of_any_length_and_an_empty_layer():
    parts = {"embed": nn.Embedding(9, 8), "idle": nn.Linear(8, 8), "head": nn.Linear(8, 3)}
    model = Lambda(lambda m, x: m.head((m.embed(x) + m.idle(m.embed(x))).mean(1)), **parts)
    model.embed.weight.data.abs_()
    nn.init.zeros_(model.idle.weight), nn.init.zeros_(model.idle.bias)
    counted = effpath.extract(model, torch.randint(9, (6, 4)), target=[0, 1, 2] * 2)
    paths = [
        effpath.extract(model, torch.randint(9, (1, n))).annotate(tokens=[[SCRIPT] * n])[0] for n in (2, 3)
    ]
    return {"classes": from_paths(counted, units=["synapse", "weight"]), "paths": paths}, ["another shape"]


def two_classes_with_only_circuits():
    classes = from_paths(digits().counted[:6], ["a", "b"] * 3, units=["weight"])
    return {"classes": classes, "class_circuits": digits().class_circuits}, ["no sample paths were given"]


UNUSUAL = [
    one_class_and_no_samples,
    last_layers,
    named_groups,
    sentences_of_any_length_and_an_empty_layer,
    two_classes_with_only_circuits,
]


def many_classes(count, name=str):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, count))
    x = torch.randn(2 * count, 16)
    names = list(map(name, range(count)))
    classes = from_paths(effpath.extract(model, x, target=np.arange(2 * count) % count, class_names=names))
    return dict(
        zip(("paths", "runner_up"), effpath.extract(model, x[:100] + 1, rank=(1, 2))), classes=classes
    )
