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


class SecondIsOptional(TwoGroups):
    def forward(self, left, right=None):
        return super().forward(left if type(left) in (list, dict) else [left], right or [])


@pytest.mark.parametrize("group", [list, lambda parts: {"left": parts[0]}])
def test_a_list_that_fits_both_ways_is_arguments_if_the_model_runs_on_it(group):
    torch.manual_seed(0)
    model, x = SecondIsOptional(), [group(torch.rand(2, 5, 4).unbind()) for _ in range(2)]
    scores = model(*x).detach()
    paths = effpath.extract(model, x)
    torch.testing.assert_close(torch.tensor(paths.scores).float(), scores.max(1).values)
    torch.testing.assert_close(effpath.patch(model, x, {"head": [0]}, baseline=x), scores)
    torch.testing.assert_close(effpath.ablate(model, x, {}), scores)
    assert effpath.calibrate(model, x) == effpath.calibrate(model, tuple(x))
    assert not len(effpath.unsupported_ops(model, x))
    assert effpath.switch_off(model, x, {"head": [0]})(*x)[:, 0].tolist() == [0] * 5


def test_a_list_of_batches_that_happens_to_fit_the_signature_is_a_loader():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    torch.manual_seed(0)
    model, x = Masked(4, 3), torch.rand(6, 4)
    paths = effpath.extract(model, [{"x": each} for each in x.split(3)], against="rest")
    assert paths.targets.tolist() == model(x).argmax(1).tolist()


def test_circuits_read_a_list_of_pairs_as_a_loader_even_if_the_model_could_take_it():
    class TakesPairs(nn.Sequential):
        def forward(self, x):
            return super().forward(x[0] if isinstance(x, tuple) else x)

    torch.manual_seed(0)
    model, labels = TakesPairs(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)), torch.tensor([2, 0, 1])
    assert effpath.circuits(model, [(torch.rand(3, 4), labels)], edges=False).labels.tolist() == [2, 0, 1]
