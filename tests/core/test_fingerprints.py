"""A model's fingerprint is stored in files, so it must stay what it is, and see every edit."""

import copy

import pytest
import torch
import xxhash
from torch import nn

from effpath.core.fingerprints import content_digest, model_fingerprint, tensor_digest


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[0].weight.data = torch.randn(3, 3).T
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    return model


def test_it_is_the_digest_of_the_checkpoint_tensor_by_tensor():
    model = tied()
    parts = (
        f"{each.dtype}{tuple(each.shape)}{xxhash.xxh3_128_hexdigest(each.numpy().tobytes())}"
        for each in model.state_dict().values()
    )
    assert model_fingerprint(model) == xxhash.xxh3_128_hexdigest("".join(parts).encode())


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m[0].weight.data[1, 2].add_(1e-6),
        lambda m: m[0].weight.data.copy_(m[0].weight.data.flip(0)),
        lambda m: m[2].bias.detach().numpy().fill(0),
        lambda m: m[1].running_var.mul_(2),
        lambda m: m.bfloat16(),
    ],
)
def test_it_sees_an_edit_that_leaves_no_other_sign(edit):
    before = model_fingerprint(model := tied())
    model.cache += 1
    assert model_fingerprint(copy.deepcopy(model)) == model_fingerprint(model) == before
    edit(model)
    assert model_fingerprint(model) != before


def test_digests_go_by_content_shape_and_type_and_not_by_memory_format():
    x = torch.arange(6.0).view(2, 3)
    assert tensor_digest(x) == tensor_digest(x.T.contiguous().T) == tensor_digest(x.to_sparse())
    others = x, x.view(3, 2), x.view(torch.int32), x + 1
    assert len({content_digest({"x": each}) for each in others}) == 4
