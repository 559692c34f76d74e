"""Data movement leads to the element that autograd says an output came from."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import effpath
from tests.helpers import assert_same_synapses
from tests.walk.rules.sandwich import Sandwich, assert_same_alone, inputs


def at(x, *indices):
    return torch.tensor(indices, device=x.device)


def every(x):
    return torch.arange(len(x), device=x.device)


def checks(x):
    return torch.arange(x.shape[-1], device=x.device) % 2 == 0


def overwrite_a_slice(x):
    x[:, 1] = x[:, 3].flip(1)
    return x


def fill_a_buffer(x):
    out = torch.zeros(len(x), 6, 4, 6, dtype=x.dtype, device=x.device)
    out[:, :2] = x[:, 2:]
    out[:, 3:, 1:3] = x[:, :3, :2]
    out[:, 4, :, ::2] = 7
    return out


def fill_an_empty_buffer(x):
    out = torch.empty_like(x)
    out[..., ::2], out[..., 1::2] = x[..., 3:], x[..., :3]
    return out


def write_through_an_older_view(x):
    early, other = x.transpose(1, 2), x.clone()
    x.view(len(x), -1)[:, 10:40].copy_(other.view(len(x), -1)[:, 50:80])
    return early


def keep_the_old_values(x):
    before = x.clone()
    x[:, :2].zero_()
    return torch.cat([before[:, :1], x], 1)


def assign_by_index(x):
    x[:, at(x, 2, 0)] = x[:, :2].clone()
    return x


def assign_by_mask(x):
    x[x < -1] = 0.5
    return x


def broadcast_into_a_slice(x):
    x[:, :2] = x[:, 3:, :1]
    return x


def reshape_in_place(x):
    return x.transpose_(1, 3).unsqueeze_(1).squeeze_(1)


def write_each_sample(x):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = x[i].flip(0)
    return out


def out_argument(x):
    out = x.new_empty(len(x), 8, 4, 6)
    torch.cat([x, x.flip(1)], 1, out=out)
    return out


MOVES = {
    "permute": lambda x: x.permute(0, 3, 1, 2),
    "batch last and back": lambda x: x.movedim(0, -1).reshape(6, -1, len(x)).permute(2, 1, 0),
    "fold the batch": lambda x: x.reshape(-1, 2, 6).transpose(1, 2).reshape(len(x), -1),
    "fold the batch inside": lambda x: x.transpose(0, 1).reshape(-1, 24).T.reshape(-1, len(x)).T,
    "slices": lambda x: x[:, 1:, None, ::2, -1],
    "narrow": lambda x: x.narrow(2, 1, 2).select(1, 3),
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "tile": lambda x: x.tile(2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "uneven repeats": lambda x: x.repeat_interleave(at(x, 1, 0, 3, 2), 2),
    "diagonal": lambda x: x.diagonal(1, 1, 3),
    "unfold": lambda x: x.unfold(3, 3, 2),
    "im2col": lambda x: F.unfold(x, 2, padding=1, stride=2),
    "as_strided": lambda x: x.as_strided((len(x), 5, 7), (96, 3, 9), 2),
    "chunk": lambda x: torch.cat(x.chunk(3, -1)[::-1], 1),
    "split": lambda x: x.split([1, 3], 1)[1],
    "tensor_split": lambda x: x.tensor_split([1, 4], -1)[1],
    "unbind and stack": lambda x: torch.stack(x.unbind(2)[::-1], -1),
    "stack before the batch": lambda x: torch.stack([x, x.flip(2)]).transpose(0, 1),
    "two batches joined": lambda x: torch.cat(torch.cat([x, x.flip(1)]).chunk(2)[::-1], 1),
    "concatenate constants": lambda x: torch.cat([torch.ones_like(x), x, x.new_empty(0), x[:, :0], x], 1),
    "hstack": lambda x: torch.hstack([x, x.mT.reshape(x.shape)]),
    "roll": lambda x: x.roll((1, -2), (2, 3)),
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "tril": lambda x: x.tril(1),
    "diag_embed": lambda x: x[:, 0].diag_embed(),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=3),
    "crop by padding": lambda x: F.pad(x, (-1, 2, 1, -2)),
    "reflect": lambda x: F.pad(x, (2, 1, 1, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (2, 1, 1, 3), "replicate"),
    "circular": lambda x: F.pad(x, (2, 1, 1, 3), "circular"),
    "nearest": lambda x: F.interpolate(x, size=(7, 5)),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=1.5, mode="nearest-exact"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "index with a list": lambda x: x[:, [3, 0, 0]],
    "index two axes": lambda x: x[:, at(x, 0, 3), :, at(x, 5, 1)].transpose(0, 1),
    "index with a mask": lambda x: x[..., checks(x)],
    "index by the data": lambda x: x[every(x), x.sum((2, 3)).argmax(1)],
    "index_select": lambda x: x.index_select(3, at(x, 4, 4, 1)),
    "gather": lambda x: x.gather(3, x.argsort(3)[..., :2]),
    "take_along_dim": lambda x: x.take_along_dim(x.argmin(1, keepdim=True), 1),
    "scatter": lambda x: torch.zeros_like(x).scatter(3, x.argsort(3)[..., :4], x[..., 2:]),
    "scatter a constant": lambda x: x.scatter(1, x.argmax(1, keepdim=True), 2.0),
    "index_copy": lambda x: x.index_copy(1, at(x, 3, 0), x[:, 1:3]),
    "index_fill": lambda x: x.index_fill(2, at(x, 1), 4.0),
    "masked_scatter": lambda x: x.masked_scatter(checks(x), x[:, :2].flip(1)),
    "slice_scatter": lambda x: x.slice_scatter(x[:, 2:], 1, 0, 2),
    "masked_fill": lambda x: x.masked_fill(checks(x), 2),
    "masked_fill in place": lambda x: x.masked_fill_(x > 1, -2),
    "where": lambda x: torch.where(x > 0, x.flip(1), x[:, :, :1]),
    "where with a constant": lambda x: torch.where(checks(x), 1.5, x),
    "maximum": lambda x: torch.maximum(x, x.flip(3)),
    "minimum": lambda x: torch.min(x, x.flip(3)),
    "max": lambda x: x.max(1).values,
    "min": lambda x: x.min(-1, keepdim=True)[0],
    "amax": lambda x: x.amax((1, 3)),
    "topk": lambda x: x.topk(2, 2).values,
    "sort": lambda x: x.sort(dim=1, stable=True, descending=True).values,
    "median": lambda x: x.median(3).values,
    "mode": lambda x: x.mode(1).values,
    "kthvalue": lambda x: x.kthvalue(2, 1).values,
    "cummax": lambda x: x.cummax(2).values,
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last)[:, 1:].flatten(2),
    "dropout in eval mode": lambda x: F.dropout(x, 0.5, training=False),
    **{
        function.__name__: function
        for function in (
            overwrite_a_slice,
            fill_a_buffer,
            fill_an_empty_buffer,
            write_through_an_older_view,
            keep_the_old_values,
            assign_by_index,
            assign_by_mask,
            broadcast_into_a_slice,
            reshape_in_place,
        )
    },
}


def check_origins(function, x, device, by_autograd=None):
    model = Sandwich(function, x).to(device)
    hidden = model.first(x.to(device))
    moved = (by_autograd or function)(hidden.clone()).reshape(len(x), -1)
    paths = effpath.extract(model, x, theta=1)
    for i, path in enumerate(paths):
        (uses,) = torch.autograd.grad(moved[i, path.synapses("head").source].sum(), hidden, retain_graph=True)
        assert path.neurons("first").tolist() == uses[i].flatten().nonzero()[:, 0].tolist()
    assert any(len(path.neurons("first")) for path in paths)
    return model


@pytest.mark.parametrize("name", MOVES)
def test_each_element_leads_to_its_origin(name, device):
    x = inputs(2, 4, 4, 6)
    assert_same_alone(check_origins(MOVES[name], x, device), x, theta=1)


@pytest.mark.parametrize("name", MOVES)
def test_inference_mode_inside_forward(name):
    x = inputs(4, 4, 4, 6)  # the batch has the size of other axes
    inside, plain = (Sandwich(MOVES[name], x, context) for context in (torch.inference_mode, nullcontext))
    assert effpath.extract(inside, x, theta=1) == effpath.extract(plain, x, theta=1)


def test_out_argument():
    check_origins(out_argument, inputs(2, 4, 4, 6), "cpu", by_autograd=lambda x: torch.cat([x, x.flip(1)], 1))


def test_a_loop_over_samples():
    x = inputs(2, 4, 4, 6)
    model = check_origins(write_each_sample, x[:1], "cpu")
    assert_same_synapses(effpath.extract(model, x), effpath.extract(model, x, batch_size=1))
