"""A trace's values and samples, and its stored form, against the tensors of the pass itself."""

import json

import pytest
import torch
from torch import nn

from effpath.capture.running import ModelInputs, evaluating, traced
from effpath.trace import codec
from effpath.trace.graph import ancestors
from effpath.trace.samples import SampleLayout
from tests.helpers import Lambda


def trace_of(function, x, **parts):
    with evaluating(Lambda(function, **parts)) as model:
        tracer, output = traced(model, ModelInputs.of(x, model))
    return tracer.trace, tracer.value(output), output


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_is_not_held_but_recomputed_as_it_was_rounded(dtype):
    _, value, output = trace_of(lambda m, x: x * 3 - x.relu(), torch.randn(4, 5).to(dtype))
    assert value.data is None and value.dense().equal(output)
    assert value.at(torch.tensor([3, 17])).equal(output.flatten()[[3, 17]].float())


def test_what_is_overwritten_keeps_its_old_content():
    x, layer = torch.randn(4, 5), nn.Linear(5, 5)
    trace, _, _ = trace_of(lambda m, x: m.layer(x).relu_().mul_(x.zero_()), x, layer=layer)
    expected = x, layer(x), layer(x).relu()
    assert all(step.output.dense().equal(each) for step, each in zip(trace.steps, expected))


def test_a_trace_survives_json():
    trace, _, output = trace_of(lambda m, x: m.a(x).T.tanh()[1:] + 1, torch.randn(4, 5), a=nn.Linear(5, 3))
    stored = []
    text = json.dumps(codec.to_json(trace, lambda tensor: stored.append(tensor) or len(stored) - 1))
    back = codec.from_json(json.loads(text), stored.__getitem__)
    assert [(each.kind, each.name) for each in back.steps] == [(each.kind, each.name) for each in trace.steps]
    assert back.outputs[""].dense().equal(output)


def test_ancestors_leave_out_a_side_branch():
    trace, value, _ = trace_of(lambda m, x: (x.tanh(), x.relu().exp())[1], torch.randn(2, 3))
    assert [step.name for step in ancestors(trace.steps, [value])] == ["input", "relu", "exp"]


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.permute(1, 0, 2).reshape(-1, 2),
        lambda x: torch.cat([x, x]).transpose(0, 2),
        lambda x: x[torch.tensor([2, 0, 0, 1])],
        lambda x: x.flip(0).roll(1, 1),
        lambda x: x.flatten(0, 1)[3:],
    ],
)
def test_each_element_s_sample_is_followed_through_moves(move):
    """Each element holds the number of its own sample."""
    trace, value, output = trace_of(lambda m, x: move(x), torch.arange(3.0)[:, None, None].repeat(1, 4, 2))
    assert SampleLayout.follow(trace.steps, 3).owners(value).tolist() == output.flatten().tolist()


def test_a_sum_over_the_batch_belongs_to_no_sample():
    trace, value, _ = trace_of(lambda m, x: x.sum(0), torch.randn(3, 3))
    assert value not in SampleLayout.follow(trace.steps, 3)
