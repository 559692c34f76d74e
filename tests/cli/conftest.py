import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.cli.running import NAMES, NET


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test runs in a folder of its own, and whatever it imports from there is forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def task():
    """Three classes of noisy 6×6 patterns, and a network that has learnt them. Every tenth label is wrong."""
    random = np.random.default_rng(0)
    y = torch.arange(120) % 3
    pixels = (random.integers(0, 2, (3, 6, 6))[y] * 150 + random.integers(0, 100, (120, 6, 6))).astype(
        np.uint8
    )
    x = torch.tensor(pixels[:, None]) / 255
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    y[::10] = (y[::10] + 1) % 3
    return model.eval(), x, y, pixels


@pytest.fixture
def files(task, scratch_folder):
    model, _, y, pixels = task
    Path("net.py").write_text(NET)
    Path("names.txt").write_text("\n".join(NAMES))
    torch.save(model.state_dict(), "net.pt")
    np.savez("data.npz", x=pixels, y=y)
    np.save("noise.npy", np.random.default_rng(1).integers(0, 256, (60, 6, 6), dtype=np.uint8))
