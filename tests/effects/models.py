"""Tiny models for the circuits' tests, and effects by plain hooks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Lambda, lively

STYLES = [("fused", 4), ("fused", 2), ("matmul", 2), ("einsum", 4), ("folded", 4), ("by group", 2)]
HEADS, WIDTH = 4, 3
SIZE = HEADS * WIDTH


class Attention(nn.Module):
    """One attention, written in several ways. ``heads`` passes on their output as [sample, head, token, width]."""

    def __init__(self, style, groups=HEADS):
        super().__init__()
        self.style, self.groups = style, groups
        self.q, self.o = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)
        self.k, self.v = (nn.Linear(SIZE, groups * WIDTH) for _ in range(2))
        self.heads = nn.Identity()

    def forward(self, x):
        q, k, v = (each(x).unflatten(2, (-1, WIDTH)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.o(self.heads(self.attend(q, k, v)).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        if self.style == "fused":
            return F.scaled_dot_product_attention(q, key=k, value=v, enable_gqa=self.groups < HEADS)
        if self.style == "by group":
            weights = torch.einsum("bgrtd,bgsd->bgrts", q.unflatten(1, (self.groups, -1)), k) / WIDTH**0.5
            return torch.einsum("bgrts,bgsd->bgrtd", weights.softmax(-1), v).flatten(1, 2)
        k, v = (each.repeat_interleave(HEADS // self.groups, 1) for each in (k, v))
        if self.style == "matmul":
            return (q @ k.mT / WIDTH**0.5).softmax(-1) @ v
        if self.style == "einsum":
            weights = (torch.einsum("bhsd,bhtd->bhts", k, q) / WIDTH**0.5).softmax(-1)
            return torch.einsum("bhts,bhsd->bthd", weights, v).transpose(1, 2)
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        return torch.bmm((torch.bmm(q, k.mT) / WIDTH**0.5).softmax(-1), v).unflatten(0, (-1, HEADS))


class Block(nn.Module):
    def __init__(self, style, groups, norm_first):
        super().__init__()
        self.attention, self.norm_first = Attention(style, groups), norm_first
        self.mlp = nn.Sequential(nn.Linear(SIZE, 10), nn.GELU(), nn.Linear(10, SIZE))
        self.norms = nn.ModuleList(nn.LayerNorm(SIZE) for _ in range(2))

    def forward(self, x):
        for part, norm in zip((self.attention, self.mlp), self.norms):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x


def transformer(style="fused", groups=HEADS, norm_first=True):
    blocks = nn.Sequential(*(Block(style, groups, norm_first) for _ in range(2)))
    model = Lambda(
        lambda m, ids: m.head(m.blocks(m.embed(ids))[:, -1]),
        embed=nn.Embedding(20, SIZE),
        blocks=blocks,
        head=nn.Linear(SIZE, 5),
    )
    return lively(model).double()


def tokens(samples=3, length=6):
    return torch.randint(20, (samples, length))


def convnet(between=nn.Identity):
    """With a shortcut, a concatenation, groups, pooling, in-place ops and a flattening."""

    def forward(m, x):
        x = m.norm(m.stem(x)).relu_()
        y = m.second(m.between(m.first(x).relu_()))
        y += x
        y = F.max_pool2d(torch.cat([y, x], 1), 2)
        return m.head(m.hidden(m.grouped(y).tanh().flatten(1)).relu_())

    model = Lambda(
        forward,
        stem=nn.Conv2d(2, 6, 3, padding=1),
        norm=nn.BatchNorm2d(6),
        first=nn.Conv2d(6, 8, 3, padding=2, dilation=2),
        between=between(),
        second=nn.Conv2d(8, 6, 1, bias=False),
        grouped=nn.Conv2d(12, 6, 2, stride=2, groups=3),
        hidden=nn.Linear(24, 7),
        head=nn.Linear(7, 4),
    )
    return lively(model).double()


def images(samples=3):
    return torch.randn(samples, 2, 8, 8, dtype=torch.float64)


def log_odds(logits, target):
    target = torch.as_tensor(target)[:, None]
    return logits.gather(1, target)[:, 0] - logits.scatter(1, target, -torch.inf).logsumexp(1)


def hooked(model, x, edits):
    """The model's output, with each named module's output passed through a function."""
    handles = [
        model.get_submodule(name).register_forward_hook(lambda _, __, out, edit=edit: edit(out))
        for name, edit in edits.items()
    ]
    try:
        return model(**x) if isinstance(x, dict) else model(x)
    finally:
        for handle in handles:
            handle.remove()


def outputs(model, x, names):
    """The named modules' outputs, each in the graph and safe from in-place ops, and the model's output."""
    found = {}

    def keeper(name):
        return lambda out: found.setdefault(name, out).clone()

    return found, hooked(model, x, {name: keeper(name) for name in names})


def products(model, x, names, score, stand_ins=None):
    """Gradient × (value − stand-in) for each element of the named modules' outputs."""
    found, output = outputs(model, x, names)
    gradients = torch.autograd.grad(score(output).sum(), [found[name] for name in names])
    return {
        name: (gradient * (found[name] - (stand_ins[name] if stand_ins else 0))).detach()
        for name, gradient in zip(names, gradients)
    }


def assert_edges_add_up(circuit):
    graph = circuit.to_networkx()
    sent = dict(graph.out_degree(weight="effect"))
    effects = {node: effect for node, effect in graph.nodes(data="effect") if node != "score"}
    scale = max(map(abs, effects.values()))
    assert scale > 1e-4 and sum(effect != 0 for effect in effects.values()) > len(effects) / 3
    precision = 1e-9 if circuit.row.dtype == np.float64 else 1e-4
    assert {node: sent[node] for node in effects} == pytest.approx(effects, abs=precision * scale)
