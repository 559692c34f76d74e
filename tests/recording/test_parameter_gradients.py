"""Recorded parameter gradients are the totals that autograd leaves in ``.grad``."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import effpath
from tests.helpers import Lambda


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def without_grad(function, x):
    with torch.no_grad():
        return function(x)


def network(middle):
    parts = {name: nn.Linear(4, 4) for name in ("stem", "shared", "head")}
    return Lambda(lambda m, x: m.head(middle(m.shared, m.stem(x))), **parts)


def assert_totals(run, model):
    checked = 0
    for name in run.names:
        module = dict(model.named_modules()).get(name.partition("#")[0], nn.Module())
        if expected := {key: each.grad for key, each in module.named_parameters(recurse=False)}:
            assert_close(run[name].grad_parameters, expected)
            checked += 1
    assert checked


MIDDLES = {
    "only in a checkpoint": reentrant,
    "before a checkpoint": lambda f, x: reentrant(f, f(x).tanh()),
    "after a checkpoint": lambda f, x: f(reentrant(f, x).tanh()),
    "in two checkpoints": lambda f, x: reentrant(f, reentrant(f, x).tanh()),
    "in nested checkpoints": lambda f, x: reentrant(lambda h: f(reentrant(f, h)), x),
    "in a checkpoint that is not reentrant": lambda f, x: checkpoint(f, f(x), use_reentrant=False),
    "detached first": lambda f, x: f(x).detach() * f(x),
    "detached last": lambda f, x: f(x) * f(x).detach(),
    "under no_grad": lambda f, x: without_grad(f, x) * f(x),
    "tied, with its call detached": lambda f, x: f(x).detach() * (x @ f.weight + f.bias),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("layers", [None, "shared"])
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_every_call_of_a_layer_has_its_total(middle, layers):
    model = network(middle)
    with effpath.record(model, layers=layers, gradients=True) as run:
        for x in torch.randn(2, 5, 4):
            model(x).square().sum().backward()
    assert_totals(run, model)


def test_a_block_that_checkpoints_its_own_parameter():
    parts = {"linear": nn.Linear(4, 4), "scale": nn.Parameter(torch.rand(4))}
    block = Lambda(lambda m, x: reentrant(lambda x: x + m.scale * m.linear(x), x), **parts)
    model = nn.Sequential(nn.Linear(4, 4), block, nn.Linear(4, 3))
    with effpath.record(model, gradients=True) as run:
        model(torch.randn(5, 4)).square().sum().backward()
    assert_totals(run, model)
    assert_close(run["1"].grad_output, run["2"].grad_input)
    with pytest.raises(effpath.NotRecordedError, match="reentrant checkpoint"):
        run["1.linear"].grad_output  # noqa: B018


LOSSES = {
    "one is detached": lambda model, a, b: model(a) * model(b).detach(),
    "one is under no_grad": lambda model, a, b: without_grad(model, a) * model(b),
    "one is checkpointed whole": lambda model, a, b: model(a) * reentrant(model, b.requires_grad_()),
    "one is of a layer alone": lambda model, a, b: model(a) * model.shared(b),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_two_batches_under_one_loss(loss, tmp_path):
    model = network(lambda f, x: f(x))
    with effpath.record(model, tmp_path / "run.h5", gradients=True) as run:
        loss(model, torch.randn(5, 4), torch.randn(5, 4)).sum().backward()
    assert_totals(run, model)


def test_a_layer_that_some_batches_skip():
    model = network(lambda f, x: f(x) if len(x) > 2 else x)
    with effpath.record(model, gradients=True) as run:
        for size in (2, 3, 2, 4):
            model(torch.randn(size, 4)).sum().backward()
    assert_totals(run, model)


def test_a_later_pass_through_other_layers_does_not_double_a_total():
    model = Lambda(lambda m, x: (m.left(x), m.right(x)), left=nn.Linear(4, 4), right=nn.Linear(4, 4))
    with effpath.record(model, gradients=True) as run:
        (a, other), (b, _) = map(model, torch.randn(2, 5, 4))
        (a * b).sum().backward(retain_graph=True)
        other.sum().backward()
    assert_totals(run, model)


def test_a_callback_is_never_given_a_share_for_the_total():
    model, seen = network(MIDDLES["after a checkpoint"]), []

    def callback(call):
        with pytest.raises(effpath.NotRecordedError, match="not complete"):
            call.grad_parameters  # noqa: B018
        seen.append(call.name)

    with effpath.record(
        model, layers=["stem", "shared"], on_backward=lambda c: c.name == "stem" or callback(c)
    ):
        model(torch.randn(5, 4)).sum().backward()
    assert seen == ["shared#2"]


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_an_intervention_holds_while_a_checkpoint_runs_again(is_reentrant):
    model, x = (
        network(lambda f, x: checkpoint(lambda h: f(h).tanh(), x, use_reentrant=is_reentrant)),
        torch.randn(5, 4),
    )
    expected = torch.autograd.grad(
        model.head((3 * model.shared(model.stem(x))).tanh()).sum(), model.stem.weight
    )
    with effpath.intervene(model, "shared", output=lambda out: 3 * out):
        model(x).sum().backward()
    assert_close(model.stem.weight.grad, expected[0])


def test_an_intervention_in_one_call_of_a_checkpointed_layer_is_refused():
    model = network(MIDDLES["before a checkpoint"])
    with effpath.intervene(model, "shared#2", output=torch.neg):
        loss = model(torch.randn(5, 4)).sum()
        with pytest.raises(effpath.UnsupportedError, match="by number"):
            loss.backward()
