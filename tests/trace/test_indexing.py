"""Arithmetic on flat indices, against what torch's own views do to numbered elements."""

import pytest
import torch

from effpath.trace.indexing import constants_at, restride, take, unbroadcast, unpermute
from effpath.trace.layout import Coordinate, axis_holding, sample_shape

NUMBERS = torch.arange(120).view(2, 3, 4, 5)


@pytest.mark.parametrize("view", [NUMBERS.permute(2, 0, 3, 1), NUMBERS[1:, ::2, 1], NUMBERS.unfold(3, 3, 1)])
def test_a_view_s_elements_are_found_from_its_strides(view, device):
    index = torch.arange(view.numel(), device=device)
    assert (
        restride(index, view.shape, view.stride(), view.storage_offset()).tolist() == view.flatten().tolist()
    )


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 1), (2, 1, 4, 1), (2, 3, 4, 5)])
def test_broadcasting_is_undone(shape, device):
    source = torch.arange(torch.Size(shape).numel(), device=device).view(shape)
    index, expected = NUMBERS.flatten().to(device), source.expand(NUMBERS.shape).flatten()
    assert unbroadcast(index, NUMBERS.shape, shape).equal(expected)
    found, number = constants_at([source, 2.0], index, NUMBERS.shape)
    assert found.equal(expected) and number == 2


def test_a_permutation_is_undone(device):
    found = unpermute(NUMBERS.flatten().to(device), NUMBERS.shape, (3, 1, 0, 2))
    assert found.tolist() == NUMBERS.permute(3, 1, 0, 2).flatten().tolist()


@pytest.mark.parametrize("count", [7, 2000])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_elements_are_taken_in_row_major_order(count, layout):
    index = torch.randint(120, (count,))
    assert take(NUMBERS.contiguous(memory_format=layout), index).equal(index)


def test_a_batch_axis_that_is_folded_with_the_heads():
    samples = Coordinate(stride=60, size=2)
    assert axis_holding((6, 4, 5), samples) == 0 and sample_shape((6, 4, 5), samples) == (3, 4, 5)
    assert axis_holding((4, 2, 15), Coordinate(15, 2)) == 1
    assert axis_holding((3, 40), samples) is None
