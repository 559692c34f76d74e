import pytest
import torch
from torch import nn

import effpath


class TwoGroups(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, left, right):
        parts = [part for each in (left, right) for part in (each.values() if type(each) is dict else each)]
        return self.head(sum(parts))


@pytest.mark.parametrize("group", [list, tuple, lambda parts: dict(zip("uv", parts))])
def test_a_list_that_fits_only_as_arguments_is_no_loader(group):
    torch.manual_seed(0)
    model, x = TwoGroups(), [group(torch.rand(2, 5, 4).unbind()) for _ in range(2)]
    paths = effpath.extract(model, x, against="rest")
    assert paths.targets.tolist() == model(*x).argmax(1).tolist()
    assert list(paths) == list(effpath.extract(model, tuple(x), against="rest"))
