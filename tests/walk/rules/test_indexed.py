"""Sums and maxima by index, and other listed sums, against the dense forms that they stand for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, pairs
from tests.walk.rules.sandwich import Sandwich, assert_same_alone, assert_same_path, inputs

INDEX = torch.tensor([2, 0, 2, 2, 3, 0])
MATRIX = F.one_hot(INDEX, 4).T.double()
"""Row 1 gets nothing."""
MEANS = MATRIX / MATRIX.sum(1, keepdim=True).clamp(min=1)
WEIGHTS = MATRIX * torch.tensor([1.5, -2, 0.5, -1, 3, 1])
pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|[Ss]parse)")


def zeros(x):
    return x.new_zeros(len(x), 4, x.shape[2])


def wide(x):
    return INDEX.to(x.device)[:, None].expand_as(x)


def mixed(matrix, x):
    """A dense sum that is no weighted layer."""
    return (matrix.to(x)[:, :, None] * x[:, None]).sum(2)


def by_rows(product):
    return lambda x: product(x.transpose(0, 1).flatten(1)).view(4, len(x), -1).transpose(0, 1)


def largest(x):
    groups = [x[:, (row == INDEX).nonzero()[:, 0]] for row in range(4)]
    return torch.stack([each.amax(1) if each.numel() else zeros(x)[:, 0] for each in groups], 1)


def with_base(x):
    terms = torch.cat([x, x[:, :4].tanh()], 1)
    return torch.cat([MATRIX, torch.eye(4)], 1), terms


def mean_with_base(x):
    matrix, terms = with_base(x)
    return mixed(matrix / matrix.sum(1, keepdim=True), terms)


def put(x):
    return zeros(x).index_put_((torch.arange(len(x))[:, None], INDEX), x, accumulate=True)


def segments(x):
    return torch.segment_reduce(
        x.transpose(0, 1)[INDEX.argsort()], "mean", lengths=INDEX.bincount(), initial=0
    )


FORMS = {
    "index_add": (lambda x: zeros(x).index_add(1, INDEX, x, alpha=-2), lambda x: mixed(-2 * MATRIX, x)),
    "in place, onto neurons": (
        lambda x: x[:, :4].tanh().index_add_(1, INDEX, x),
        lambda x: mixed(*with_base(x)),
    ),
    "scatter_add": (lambda x: zeros(x).scatter_add_(1, wide(x), x), lambda x: mixed(MATRIX, x)),
    "an index for each element": (
        lambda x: zeros(x).scatter_add(1, wide(x).clone(), x),
        lambda x: mixed(MATRIX, x),
    ),
    "mean": (
        lambda x: zeros(x).scatter_reduce(1, wide(x), x, "mean", include_self=False),
        lambda x: mixed(MEANS, x),
    ),
    "mean with the base": (lambda x: x[:, :4].tanh().scatter_reduce(1, wide(x), x, "mean"), mean_with_base),
    "index_reduce": (
        lambda x: zeros(x).index_reduce(1, INDEX, x, "mean", include_self=False),
        lambda x: mixed(MEANS, x),
    ),
    "amax": (lambda x: zeros(x).scatter_reduce(1, wide(x), x, "amax", include_self=False), largest),
    "amin": (lambda x: -zeros(x).scatter_reduce_(1, wide(x), -x, "amin", include_self=False), largest),
    "amax with the base": (
        lambda x: x[:, :4].tanh().scatter_reduce_(1, wide(x), x, "amax"),
        lambda x: torch.maximum(x[:, :4].tanh(), largest(x).masked_fill(MATRIX.sum(1)[:, None] == 0, -9)),
    ),
    "index_put": (put, lambda x: mixed(MATRIX, x)),
    "segment_reduce": (lambda x: segments(x).transpose(0, 1), lambda x: mixed(MEANS, x)),
    "sparse.mm": (by_rows(lambda x: torch.sparse.mm(WEIGHTS.to_sparse(), x)), lambda x: mixed(WEIGHTS, x)),
    "CSR": (by_rows(lambda x: WEIGHTS.to_sparse_csr() @ x), lambda x: mixed(WEIGHTS, x)),
    "mm": (by_rows(lambda x: torch.mm(WEIGHTS.to_sparse(), x)), lambda x: mixed(WEIGHTS, x)),
    "sparse on the right": (
        by_rows(lambda x: (x.T @ WEIGHTS.T.to_sparse()).T.contiguous()),
        lambda x: mixed(WEIGHTS, x),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_sum_by_index_is_the_dense_sum(form):
    assert_same_path(*FORMS[form], inputs(3, 6, 5))


def test_rows_that_are_sorted_and_put_back_into_an_empty_tensor():
    order = torch.tensor([4, 0, 5, 2, 1, 3])

    def there_and_back(x):
        rows = x.flatten(0, 1)[order].tanh()
        return torch.empty_like(rows).index_copy_(0, order, rows)

    assert_same_path(there_and_back, torch.tanh, inputs(2, 3, 5))


def test_a_hub_among_small_sums(device):
    index = torch.cat([torch.zeros(150), torch.ones(40), torch.arange(2, 12)]).long()
    matrix = F.one_hot(index).T.double()

    def summed(x):
        return x.new_zeros(len(x), 12, 2).index_add(1, index.to(x.device), x)

    assert_same_path(summed, lambda x: mixed(matrix, x), inputs(2, 200, 2), device)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_sampling_at_a_grid_is_interpolation(mode):
    grid = F.affine_grid(torch.eye(2, 3).double().expand(2, 2, 3), (2, 2, 6, 8), align_corners=True)
    assert_same_path(
        lambda x: F.grid_sample(x, grid, mode, "border", align_corners=True),
        lambda x: F.interpolate(x, (6, 8), mode=mode, align_corners=True),
        inputs(2, 2, 4, 5),
    )


@pytest.mark.parametrize(("aligned", "ratio"), [(True, 2), (False, -1)])
def test_boxes_are_sums_of_the_pixels_that_autograd_names(aligned, ratio):
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor(
        [[0, 1.0, 2, 9, 7], [1, -3, 0.5, 4, 13], [0, 3, 3, 3.5, 4], [1, 2, 1, 11, 6]]
    ).double()
    x = inputs(2, 2, 5, 6)

    def pooled(x):
        return ops.roi_align(x, boxes, (2, 3), 0.5, ratio, aligned)[[0, 2, 1, 3]].view(2, -1)

    slopes = torch.autograd.functional.jacobian(pooled, x)
    matrices = torch.stack([slopes[i, :, i].flatten(1) for i in range(2)])
    assert_same_path(pooled, lambda x: (matrices * x.flatten(1)[:, None]).sum(2), x)


@pytest.mark.parametrize("order", [1, 2])
def test_a_vector_norm_is_its_sum_of_powers(order):
    x = inputs(3, 4, 6)
    assert_same_path(lambda x: x.norm(order, 2), lambda x: x.abs().pow(order).sum(2) ** (1 / order), x)


@pytest.mark.parametrize("pool", [torch.std, torch.var, lambda *args: torch.std_mean(*args)[0]])
def test_a_spread_leads_to_the_elements_furthest_from_the_mean(pool):
    x = torch.tensor([[[10.0, 4, 11, 12, 13], [1, 1, 2, 0, 6]]])
    model = Lambda(lambda m, x: m.head(pool(x, 2)), head=nn.Linear(2, 2, bias=False))
    model.head.weight.data = torch.tensor([[1.0, 1], [0, 0]])
    (path,) = effpath.extract(
        model, x, select=effpath.Hybrid({"head": effpath.Cumulative(1)}, default=effpath.Cumulative(0.8))
    )
    layer = path.layers[1]
    assert pairs(path, layer) == [(1, 0), (4, 0), (8, 1), (9, 1)]  # 36 + 9 of 50, and 4 + 16 of 22
    shares = torch.tensor([36 / 50, 9 / 50, 4 / 22, 16 / 22]) * pool(x, 2)[0].repeat_interleave(2)
    assert path.synapses(layer).contribution == pytest.approx(shares.numpy())


def test_a_low_outlier_raises_the_spread_by_being_low():
    first = nn.Linear(2, 3, bias=False)
    first.weight.data = torch.tensor([[3.0, -2], [5, 4], [5, 5]])
    (path,) = effpath.extract(
        Lambda(lambda m, x: m.first(x).std(1, keepdim=True), first=first), torch.ones(1, 2)
    )
    assert pairs(path, "first") == [(1, 0)]


def test_logsumexp_pooling_is_a_mean_under_the_softmax():
    x = inputs(2, 3, 6)
    model = Sandwich(lambda x: x.logsumexp(2), x)
    for path, hidden in zip(assert_same_alone(model, x, theta=1), model.first(x).detach()):
        found = path.synapses("logsumexp")
        assert len(found.source) and (found.source // 6 == found.target).all()
        assert found.contribution == pytest.approx(
            (hidden.softmax(1) * hidden).flatten()[found.source].numpy()
        )


def test_a_bilinear_layer_is_its_two_products():
    layer = nn.Bilinear(2, 4, 3, bias=False).double()
    matrix = layer.weight.detach().transpose(0, 1).flatten(1)
    x = inputs(3, 6)
    fused = Sandwich(Lambda(lambda m, x: m.layer(x[:, :2], x[:, 2:]), layer=layer), x)
    plain = Sandwich(lambda x: torch.einsum("boj,bj->bo", (x[:, :2] @ matrix).view(-1, 3, 4), x[:, 2:]), x)
    assert_same_synapses(effpath.extract(fused, x, theta=0.9), effpath.extract(plain, x, theta=0.9))
