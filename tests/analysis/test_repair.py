"""The choice of units, on a network whose backdoor is wired by hand."""

import pandas as pd
import pytest
import torch
from torch import nn

import effpath

HONEST_0, HONEST_1, TRIGGER, SECOND_TRIGGER, SHARED, IDLE = range(6)
UNITS = pd.DataFrame({"layer": "0", "unit": [SHARED, IDLE, HONEST_1, HONEST_0, SECOND_TRIGGER, TRIGGER]})


def wired(*closing):
    """Inputs 0 and 1 speak for their classes. Input 2 forces class 1, most strongly through a shared unit."""
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2, bias=False), *closing)
    reads = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 1, 1], [0, 0, 0]]
    model[0].weight.data, model[0].bias.data = torch.tensor(reads).float(), torch.zeros(6)
    model[2].weight.data = torch.tensor([[6.0, 0, 0, 0, 0, 1], [0, -1, 4, 3, 5, 0]])
    return model


CLEAN = torch.eye(3)[[0, 1] * 4]
ATTACKED = torch.tensor([[1.0, 0, 1]] * 3 + [[1.4, 0, 1]])


@pytest.mark.parametrize("closing", [(), (nn.Softmax(1),)])
def test_the_triggers_own_units_go_and_the_stronger_shared_one_stays(closing):
    model = wired(*closing)
    chosen = effpath.choose_repair(model, ATTACKED, CLEAN, UNITS, target=1)
    assert chosen["unit"].tolist() == [TRIGGER, SECOND_TRIGGER]
    assert chosen["fooled"].tolist() == [0.75, 0] and chosen["changed"].tolist() == [0, 0]
    assert effpath.switch_off(model, CLEAN, chosen)(ATTACKED).argmax(1).tolist() == [0] * 4
    assert model(ATTACKED).argmax(1).tolist() == [1] * 4


def test_it_stops_at_the_share_asked_for():
    counts = [
        len(effpath.choose_repair(wired(), ATTACKED, CLEAN, UNITS, target=1, until=u)) for u in (0.8, 1)
    ]
    assert counts == [1, 0]


def test_the_cost_of_a_shared_unit_is_told():
    chosen = effpath.choose_repair(wired(), ATTACKED, CLEAN, UNITS[UNITS["unit"] != TRIGGER], target=1)
    assert chosen["unit"].tolist() == [SECOND_TRIGGER, SHARED] and chosen["changed"].tolist() == [0, 0.5]


def test_units_are_held_at_the_means_of_a_reference():
    with pytest.warns(UserWarning, match="100% of the attacked samples still"):
        effpath.choose_repair(wired(), ATTACKED, CLEAN, UNITS, target=1, reference=ATTACKED)


def test_units_that_do_not_help_are_left_with_a_warning():
    with pytest.warns(UserWarning, match="100% of the attacked samples still"):
        chosen = effpath.choose_repair(wired(), ATTACKED, CLEAN, UNITS[1:4], target=1)
    assert chosen.empty and "fooled" in chosen


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"target": 2}, "0 to 1"),
        ({"target": True}, "0 to 1"),
        ({"until": 5}, "share"),
        ({"units": 3}, "must be a table"),
        ({"clean": CLEAN / 0}, "NaN"),
    ],
)
def test_mistakes_are_named(given, message):
    usual = {"attacked": ATTACKED, "clean": CLEAN, "units": UNITS, "target": 1}
    with pytest.raises((ValueError, TypeError, effpath.EffpathError), match=message):
        effpath.choose_repair(wired(), **usual | given)
