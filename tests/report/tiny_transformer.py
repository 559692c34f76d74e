"""A tiny transformer's results, as a report takes them."""

from functools import cache

import torch
from torch import nn

import effpath
from effpath.analysis.faithfulness.neurons import replaced_alone
from effpath.report.content import Answer, Content, Steering, identity
from tests.helpers import Lambda

VOCABULARY = ["<s>", "<b>", *(f" w{number}" for number in range(2, 12))]


@cache
def language_model():
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(3))

    def forward(m, x):
        hidden = m.embed(x)
        for block in m.blocks:
            hidden = block(hidden, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))
        return m.head(hidden)

    return Lambda(forward, embed=nn.Embedding(12, 8), blocks=blocks, head=nn.Linear(8, 12)).eval()


@cache
def answered():
    """A prompt of four tokens, and the paths of its answer " w6 w7"."""
    model, x = language_model(), torch.tensor([[0, 1, 3, 4, 6, 7]] * 2)
    asked = {"task": "next-token", "positions": [[3], [4]], "target": [6, 7], "against": "rest"}
    texts = torch.randint(2, 12, (6, 5), generator=torch.Generator().manual_seed(0))
    select = effpath.Relevance(60, synapses=True)
    paths = effpath.extract(model, x, select=select, class_names=VOCABULARY, reference=texts, **asked)
    paths = paths.annotate(tokens=[[VOCABULARY[each] for each in row] for row in x])
    tokens = [[VOCABULARY[each] for each in row] for row in texts]
    described = effpath.describe(model, paths[0].table(), [(texts, None, {"tokens": tokens})])
    replaced = replaced_alone(model, x, paths, [path.table() for path in paths])
    return Content(
        paths=paths,
        answers=[Answer([" w6", " w7"], [0.5, 0.25], [0, 1])],
        steering={1: Steering(5, -1, [(" w7", 0.25)], [("<b>", 0.75)], (" w7 w7", "<b> w2"))},
        descriptions=described,
        replaced=dict(zip(map(identity, paths), replaced)),
    )


def classifier():
    return Lambda(lambda m, x: m.inner(x)[:, -1, :2], inner=language_model())


def heads_that_differ():
    model, x = classifier(), torch.randint(12, (24, 5), generator=torch.Generator().manual_seed(0))
    labels = torch.arange(24) % 2
    found = effpath.circuits(model, x, target=labels, reference=x, edges=True)
    paths = effpath.extract(model, x, target=labels, against="rest")
    return {
        "classes": effpath.ClassPaths.from_paths(paths, labels.tolist(), units=["channel"]),
        "class_circuits": found.mean("target"),
        "differences": effpath.differences(found[::2], found[1::2], unit="head"),
    }
