"""Patched passes that are not traced again."""

import pytest
import torch
from torch import nn

import effpath
from effpath.effects import patching


class Branching(nn.Module):
    """Which of two like layers runs depends on the first layer's first unit."""

    def __init__(self):
        super().__init__()
        self.first, self.usual, self.other, self.head = (nn.Linear(4, 4) for _ in range(4))
        self.first.bias.data[0] = 50

    def forward(self, x):
        x = self.first(x).relu_()
        return self.head((self.usual if x[0, 0] > 0 else self.other)(x).tanh())


@pytest.mark.parametrize(("unit", "traced"), [(1, 0), (0, 1)])
def test_only_a_pass_that_makes_other_calls_is_traced_again(monkeypatch, unit, traced):
    model, x, finders, finder = Branching(), torch.randn(3, 4), [], patching.EditingFinder
    monkeypatch.setattr(patching, "EditingFinder", lambda edits: finders.append(edits) or finder(edits))
    found = effpath.patch(model, x, {"first": [unit], "usual": [2]})
    hidden = model.first(x).relu().index_fill(1, torch.tensor(unit), 0)
    inner = model.usual(hidden).index_fill(1, torch.tensor(2), 0) if unit else model.other(hidden)
    torch.testing.assert_close(found, model.head(inner.tanh()).detach())
    assert len(finders) == traced
