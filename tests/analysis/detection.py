"""A small trained network, its class paths and an attack, for the detector's tests."""

from functools import cache
from types import SimpleNamespace

import torch
from sklearn.datasets import load_digits
from torch import nn

import effpath


@cache
def digits():
    """`known` was profiled. `fit` is for fitting, and `clean` and `attacked` are for judging."""
    data = load_digits()
    x, y = torch.tensor(data.images / 16, dtype=torch.float32)[:, None], torch.tensor(data.target)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        order = torch.randperm(len(x))
        model = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"),
            nn.ReLU(),
            nn.Conv2d(4, 8, 3),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(3),
            nn.Flatten(),
            nn.Linear(72, 10),
        )
    known, labels, clean, truth = x[order[:600]], y[order[:600]], x[order[600:1000]], y[order[600:1000]]
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(known), labels).backward()
        optimizer.step()
    model.eval().requires_grad_(False)

    start = clean.clone().requires_grad_()
    nn.functional.cross_entropy(model(start), truth).backward()
    attacked = (clean + 0.2 * start.grad.sign()).clamp(0, 1)
    attacked = attacked[model(attacked).argmax(1) != truth]
    right = model(known).argmax(1) == labels
    return SimpleNamespace(
        model=model,
        known=known[right],
        labels=labels[right],
        classes=effpath.profile(model, [(known, labels)], theta=0.7),
        fit=(clean[:200], attacked[: len(attacked) // 2]),
        clean=clean[200:],
        attacked=attacked[len(attacked) // 2 :],
    )
