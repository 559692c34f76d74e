"""Effects, against plain hooks and against real replacement."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import effpath
from tests.effects.models import (
    STYLES,
    convnet,
    hooked,
    images,
    log_odds,
    outputs,
    products,
    tokens,
    transformer,
)
from tests.helpers import Lambda, has_hooks

CONVOLUTIONS = ["stem", "first", "second", "grouped"]
HEADS = ["blocks.0.attention.heads", "blocks.1.attention.heads"]


def close(found, expected):
    assert np.abs(np.asarray(expected)).max() > 1e-5, "the expected effects are too small for a check"
    np.testing.assert_allclose(found, expected, atol=1e-10 if found.dtype == np.float64 else 2e-5)


def values(model, x, names):
    return {name: each.detach() for name, each in outputs(model, x, names)[0].items()}


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)).double()


def rows(samples=5):
    return torch.randn(samples, 4, dtype=torch.float64)


@pytest.mark.parametrize("stand_in", ["zero", "baseline", "reference"])
def test_channels_effects_equal_those_from_plain_hooks(stand_in):
    model, x, other, many = convnet(), images(), images(), images(20)
    names = [*CONVOLUTIONS, "hidden"]
    means = {k: v.mean((0, *range(2, v.ndim)), keepdim=True) for k, v in values(model, many, names).items()}
    options, stand_ins = {
        "zero": ({}, None),
        "baseline": ({"baseline": other}, values(model, other, names)),
        "reference": ({"reference": many}, means),
    }[stand_in]
    found = effpath.circuits(model, x, by_position=["s*"], edges=False, **options)
    logits = model(x).detach()
    expected = products(model, x, names, lambda out: log_odds(out, logits.argmax(1)), stand_ins)
    assert found.layers == names and found.targets.tolist() == logits.argmax(1).tolist()
    close(found.scores, log_odds(logits, found.targets))
    for name in names:
        close(found.effects(name), expected[name].reshape(*expected[name].shape[:2], -1).sum(2))
    close(found[1].effects("second", by_position=True), expected["second"][1])
    with pytest.raises(effpath.NotRecordedError, match="by_position="):
        found[1].effects("first", by_position=True)


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize(("style", "groups"), STYLES)
def test_heads_effects_equal_those_from_plain_hooks(style, groups, samples):
    model, x, many = transformer(style, groups), tokens(samples), tokens(5, 9)
    means = {name: each.mean((0, 2), keepdim=True) for name, each in values(model, many, HEADS).items()}
    found = effpath.circuits(model, x, target=1, against=3, reference=many, by_position=True, edges=False)
    expected = products(model, x, HEADS, lambda out: out[:, 1] - out[:, 3], means)
    close(found.heads(), torch.stack([expected[name].sum((2, 3)) for name in HEADS], 1))
    step = next(layer.name for layer in found.units if layer.kind == "head")
    close(found[0].effects(step, by_position=True), expected[HEADS[0]][0].sum(2))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("weights", [False, True])
def test_a_head_of_torchs_own_attention_is_its_slice_of_the_output_projection(weights, batch_first):
    def forward(m, x):
        mixed = m.attention(x, x, x, need_weights=weights, key_padding_mask=padding)[0]
        return m.head(mixed.tanh().sum(int(batch_first)))

    padding = torch.arange(5) >= torch.tensor([5, 3])[:, None]
    attention = nn.MultiheadAttention(6, 3, batch_first=batch_first)
    model, x = (
        Lambda(forward, attention=attention, head=nn.Linear(6, 3)).double(),
        torch.randn(2, 5, 6).double(),
    )
    x = x if batch_first else x.transpose(0, 1)
    found = effpath.circuits(model, x, target=0, against=None)
    for sample in range(2):
        (gradient,) = torch.autograd.grad(model(x)[sample, 0], attention.out_proj.weight)
        close(
            found[sample].heads()[0],
            (gradient * attention.out_proj.weight).view(6, 3, 2).sum((0, 2)).detach(),
        )


def test_in_a_linear_network_an_effect_is_exactly_what_replacing_the_unit_gives():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3),
        nn.AvgPool2d(2),
        nn.Conv2d(3, 4, 2),
        nn.Flatten(),
        nn.Linear(16, 5),
        nn.Linear(5, 3),
    ).double()
    x, other = images(), images()
    found, stand_ins = (
        effpath.circuits(model, x, target=0, against=2, baseline=other),
        values(model, other, "024"),
    )
    for layer, index, effects in zip(found.units.layers, found.units.indices, found.array.T):
        unit = torch.tensor([index])
        after = hooked(model, x, {layer: lambda out: out.index_copy(1, unit, stand_ins[layer][:, unit])})  # noqa: B023
        close(effects, found.scores - (after[:, 0] - after[:, 2]).detach().numpy())
    assert len(found.units) == 12


@pytest.mark.parametrize("kind", ["numbers", "tokens", "reference"])
def test_steps_average_the_gradient_along_the_line_from_the_baseline(kind):
    if kind == "tokens":
        model, x, other, layer = transformer(), tokens(), tokens(), "blocks.0.mlp.0"
    else:
        model, x, other, layer = mlp(), rows(3), rows(3), "2"
    found = effpath.circuits(model, x, steps=4, **{"reference" if kind == "reference" else "baseline": other})
    stand_in, gradient = values(model, other, [layer])[layer], 0
    start, end = (model.embed(other), model.embed(x)) if kind == "tokens" else (other, x)
    if kind == "reference":
        start, stand_in = start.mean(0), stand_in.mean(0)
    for share in (0.25, 0.5, 0.75, 1):
        point = start + share * (end - start)
        with model.embed.register_forward_hook(lambda *_: point) if kind == "tokens" else torch.enable_grad():  # noqa: B023
            seen, logits = outputs(model, x if kind == "tokens" else point, [layer])
        gradient += torch.autograd.grad(log_odds(logits, found.targets).sum(), seen[layer])[0] / 4
    expected = (gradient * (seen[layer] - stand_in)).detach()
    close(found.effects(layer), expected.sum(1) if kind == "tokens" else expected)


def test_other_layers_can_be_chosen_even_where_they_work_in_place():
    def forward(m, x):
        x = m.first(x)
        m.relu(x)
        return m.head(x.mean(1))

    model = Lambda(forward, first=nn.Linear(4, 6), relu=nn.ReLU(inplace=True), head=nn.Linear(6, 3)).double()
    x = torch.randn(2, 3, 4).double()
    found = effpath.circuits(model, x, layers=["relu", model.head], target=2, against=None)
    close(found.effects("relu"), (model.first(x).relu().mean(1) * model.head.weight[2]).detach())
    close(found.effects("head"), (model(x) * torch.tensor([0, 0, 1])).detach())
    after = effpath.patch(model, x, {"relu": [1]})
    close(found.scores - after[:, 2].numpy(), found.effects("relu")[:, 1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_works_without_autograd_and_is_left_as_it_was(mode):
    model, x = convnet(), images()
    expected = effpath.circuits(model, x).array
    assert all(each.grad is None for each in model.parameters())
    model.stem.weight.grad = marker = torch.ones_like(model.stem.weight)
    with mode():
        found = effpath.circuits(model.requires_grad_(False).train(), x.clone())
    close(found.array, expected)
    assert (
        model.training and not has_hooks(model) and not any(each.requires_grad for each in model.parameters())
    )
    assert model.stem.weight.grad is marker and marker.eq(1).all()


@pytest.mark.parametrize(
    "closing", [nn.Softmax(1), nn.LogSoftmax(1), Lambda(lambda _, z: z.exp() / z.exp().sum(1, True))]
)
def test_a_closing_softmax_is_passed_over(closing):
    model, x = mlp(), rows()
    close(effpath.circuits(nn.Sequential(*model, closing), x).array, effpath.circuits(model, x).array)


def test_a_single_logit_and_a_regression():
    model, x = nn.Sequential(*mlp()[:-1], nn.Linear(5, 1)).double(), rows()
    expected = products(model, x, ["0"], lambda out: out)["0"]
    close(effpath.circuits(model, x, task="regression").effects("0"), expected)
    found = effpath.circuits(nn.Sequential(*model, Lambda(lambda _, z: z.sigmoid_())), x, target=0)
    close(found.effects("0"), -expected)


def test_a_vocabulary_is_scored_at_each_samples_own_token():
    model = Lambda(
        lambda m, ids, attention_mask: m.head(m.mix(m.embed(ids).cumsum(1)).tanh()),
        embed=nn.Embedding(20, 3),
        mix=nn.Linear(3, 3),
        head=nn.Linear(3, 60),
    ).double()
    x = {"ids": tokens(2, 5), "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    for edges in (False, True):
        found = effpath.circuits(model, x, task="next-token", edges=edges)
        expected = products(model, x, ["mix"], lambda out: log_odds(out[[0, 1], [4, 2]], found.targets))  # noqa: B023
        close(found.effects("mix"), expected["mix"].sum(1))
    assert [each.position for each in found] == [4, 2]
    with pytest.raises(ValueError, match="one token of each sample"):
        effpath.circuits(model, x, task="tokens")


def test_a_loader_and_parts_give_the_batchs_circuits():
    model, x, other, labels = mlp(), rows(7), rows(7), torch.arange(7) % 3
    whole = effpath.circuits(model, x, target=labels, baseline=other)
    loader = DataLoader(TensorDataset(x, labels), 3)
    streamed = effpath.circuits(
        model, loader, target="label", baseline=DataLoader(other, 3), class_names=list("abc")
    )
    close(streamed.array, whole.array)
    close(effpath.circuits(model, x, target=labels, baseline=other, batch_size=2).array, whole.array)
    assert streamed.ids == list(range(7)) and streamed.labels.tolist() == labels.tolist()
    assert streamed[1].explains == "b rather than the rest" and streamed[0].edges is None
    assert [each.key for each in streamed] == effpath.extract(model, x, against="rest").column("key").tolist()
    close(effpath.circuits(model, x, reference=loader).array, effpath.circuits(model, x, reference=x).array)


def test_class_circuits_stream_without_holding_the_samples():
    model, x, labels = mlp(), rows(40), torch.arange(40) % 3
    each = effpath.circuits(model, x, target=labels).array
    alive = []

    def batches():
        for batch in zip(x.split(4), labels.split(4)):
            alive.append(
                sum(type(item) is effpath.Circuit for item in gc.get_objects()) if len(alive) in (2, 9) else 0
            )
            yield batch

    classes = effpath.circuits(model, batches(), target="label", mean="label", edges=True)
    close(classes.array, [each[labels == label].mean(0) for label in range(3)])
    assert classes.samples.tolist() == [14, 13, 13] and alive[9] <= alive[2]


@pytest.mark.parametrize("edges", [False, True])
def test_activations_are_freed_without_the_collector(edges):
    model, seen = convnet(), []
    model.second.register_forward_pre_hook(
        lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        effpath.circuits(model, images(), baseline=images(), steps=2, edges=edges)
        assert [each() for each in seen] == [None] * 3
    finally:
        gc.enable()


def broken(function):
    return Lambda(lambda m, x: m.net[2:](function(m.net[:2](x))), net=mlp())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"baseline": rows(4)},
            effpath.MismatchError,
            r"baseline has shape \(4, 4\), and the input has \(5, 4\)",
        ),
        ({"baseline": rows(), "reference": rows()}, ValueError, "not both"),
        ({"baseline": rows() * torch.nan}, ValueError, "baseline gives NaN or infinity, first in the input"),
        ({"reference": rows() / 0}, ValueError, "reference gives NaN or infinity, first in the input"),
        ({"x": rows() * torch.nan}, ValueError, "NaN or infinity appears first in the input"),
        ({"model": broken(torch.log)}, ValueError, "first in layer 'net.2'"),
        ({"model": broken(lambda x: (x * 0).sqrt())}, ValueError, "layer 'net.0' are NaN .* square root"),
        ({"scores": lambda out: out.detach()}, ValueError, "score has no gradient"),
        ({"scores": lambda out: out.argsort(1)}, ValueError, "no gradient: it is a torch.int64"),
        ({"scores": lambda out: torch.ones(5, 3)}, ValueError, "no gradient: it does not depend"),
        ({"model": nn.Linear(4, 3).double()}, ValueError, "layers="),
        ({"baseline": 0}, TypeError, "baseline= takes inputs of the model, not 0"),
        ({"reference": "mean"}, TypeError, "reference= takes inputs of the model"),
        ({"reference": effpath.Circuits([])}, TypeError, "found.reference"),
        ({"reference": TensorDataset(rows())}, TypeError, "Wrap it in a DataLoader"),
        ({"x": TensorDataset(rows())}, TypeError, "Wrap it in a DataLoader"),
        ({"steps": 0}, ValueError, "steps must be"),
        ({"edges": "all"}, ValueError, "edges must be"),
        ({"target": "label"}, ValueError, "needs labels"),
        ({"target": [0, 1]}, ValueError, "2 targets for 5"),
        ({"target": [0] * 6}, ValueError, "6 targets for 5"),
        ({"mean": "label"}, ValueError, "has no label"),
        ({"x": iter([])}, ValueError, "no batch"),
        ({"layers": "7"}, KeyError, "no layer '7'"),
        ({"by_position": "7"}, KeyError, "no layer '7'"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(options, error, words):
    given = {"model": mlp(), "x": rows()} | options
    with pytest.raises(error, match=words):
        effpath.circuits(**given)
    assert not has_hooks(given["model"])


def test_a_baseline_needs_the_samples_tokens_and_a_reference_its_weights():
    with pytest.raises(effpath.MismatchError, match="as many tokens"):
        effpath.circuits(transformer(), tokens(3, 6), baseline=tokens(3, 5))
    model = Lambda(lambda m, ids, attention_mask: m.net(ids), net=transformer())
    x, other = (
        {"ids": tokens(1, 3), "attention_mask": torch.tensor([mask])} for mask in ([1, 1, 1], [1, 1, 0])
    )
    with pytest.raises(effpath.MismatchError, match="has 2 tokens and the sample has 3"):
        effpath.circuits(model, x, baseline=other)
    with pytest.raises(effpath.MismatchError, match="other weights"):
        effpath.circuits(mlp(), rows(), reference=effpath.circuits(mlp(), rows(), reference=rows()).reference)


def test_a_layer_that_no_gradient_reaches_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="'net.0' gets no gradient"):
        assert effpath.circuits(broken(torch.detach), rows()).layers == ["net.2"]


def test_an_op_without_a_rule_is_no_obstacle():
    model, x = broken(lambda x: F.normalize(torch.fft.fft(x).abs()).cumprod(1)), rows()
    found = effpath.circuits(model, x)
    close(
        found.effects("net.0"),
        products(model, x, ["net.0"], lambda out: log_odds(out, found.targets))["net.0"],
    )
