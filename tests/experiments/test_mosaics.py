"""The mosaics' score, on maps whose answer is known."""

import pytest
import torch

pytest.importorskip("captum")
from experiments import cifar, mosaics

pytestmark = pytest.mark.slow


def test_each_tile_holds_an_image_of_its_class():
    labels = torch.arange(30) % 10
    x, classes = mosaics.mosaics(labels.view(-1, 1, 1, 1).expand(-1, 3, 32, 32).float(), labels, 5, seed=0)
    assert x[:, 0, ::32, ::32].flatten(1).tolist() == classes.tolist()
    assert all(len(set(row)) == 4 for row in classes.tolist())


def test_only_positive_mass_counts_and_an_empty_map_scores_chance():
    maps = torch.zeros(2, 4, 4)
    maps[0, 0, 3], maps[0, 3, 0], maps[0, 3, 3] = 3, 1, -5
    assert mosaics.share_in_tile(maps, torch.tensor([1, 2])).tolist() == pytest.approx([0.75, 0.25])
    assert mosaics.strongest(maps, 0.5).nonzero().tolist() == [[0, 0, 3]]


def test_every_method_gives_a_map():
    found = mosaics.maps_of(cifar.ResNet20().eval(), torch.rand(1, 3, 32, 32), torch.tensor([3]))
    assert len(found) == 7 and all(each.ndim == 3 and each.abs().sum() > 0 for each in found.values())
