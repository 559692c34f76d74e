"""Patching, against plain hooks."""

import pytest
import torch

import effpath
from tests.effects.models import STYLES, convnet, hooked, images, outputs, tokens, transformer
from tests.helpers import has_hooks


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("stand_in", ["zero", "baseline", "reference"])
def test_each_sample_has_its_own_channels_replaced_in_one_pass(stand_in, keep):
    model, x, other = convnet(), images(), images()
    masks = {"first": torch.rand(3, 8) < 0.4, "grouped": torch.rand(3, 6) < 0.4}
    theirs = outputs(model, other, masks)[0]
    means = {name: each.mean((0, 2, 3), keepdim=True) for name, each in theirs.items()}
    new = {"zero": dict.fromkeys(masks, 0), "baseline": theirs, "reference": means}[stand_in]
    edits = {
        name: lambda out, n=name: out.where(masks[n][:, :, None, None] == keep, new[n]) for name in masks
    }
    each = [{"first": masks["first"][i], "grouped": masks["grouped"][i].nonzero()[:, 0]} for i in range(3)]
    calls = []
    with model.register_forward_pre_hook(lambda _, args: calls.append(len(args[0]))):
        found = effpath.patch(model, x, each, keep=keep, **({} if stand_in == "zero" else {stand_in: other}))
    torch.testing.assert_close(found, hooked(model, x, edits))
    assert calls == [3] * (2 + (stand_in != "zero")) and not found.allclose(model(x)) and not has_hooks(model)


@pytest.mark.parametrize(("style", "groups"), STYLES)
def test_only_a_circuits_top_heads_are_kept(style, groups):
    model, x, other = transformer(style, groups), tokens(), tokens()
    circuit = effpath.circuits(model, x, baseline=other, edges=False).mean()
    strength = torch.tensor(circuit.heads()).abs()
    kept = {
        f"blocks.{n}.attention.heads": row >= strength.flatten().topk(3).values[-1]
        for n, row in enumerate(strength)
    }
    theirs = outputs(model, other, kept)[0]
    expected = hooked(
        model, x, {name: lambda out, n=name: out.where(kept[n][:, None, None], theirs[n]) for name in kept}
    )
    torch.testing.assert_close(
        effpath.patch(model, x, circuit.top(3, kind="head"), keep=True, baseline=other), expected
    )


def test_a_circuit_brings_its_means_and_a_block_is_replaced_whole():
    model, x, many = transformer(), tokens(), tokens(5)
    top = effpath.circuits(model, x, reference=many).mean().top(1, kind="mlp")
    (block,) = top.nodes
    mean = outputs(model, many, [block])[0][block].mean((0, 1))
    torch.testing.assert_close(effpath.patch(model, x, top), hooked(model, x, {block: mean.expand_as}))


@pytest.mark.parametrize(
    ("units", "error", "words"),
    [
        ({"first": [8]}, ValueError, "'first' has 8 channels"),
        ({"first": [True, False]}, ValueError, "mask has 2"),
        ({"first": [0.5]}, ValueError, "whole indices"),
        ({"frist": [0]}, KeyError, "Nearest names: 'first'"),
        ([{"first": [0]}] * 2, ValueError, "2 sets of units for 3"),
        ([1, 2, 3], TypeError, "or a mapping"),
        (effpath.ClassCircuits({}), TypeError, "Pick from the classes"),
    ],
)
def test_wrong_units_are_refused(units, error, words):
    with pytest.raises(error, match=words):
        effpath.patch(convnet(), images(), units)


def test_a_baseline_is_not_forgotten():
    model, x = convnet(), images()
    with pytest.raises(ValueError, match="found with baseline="):
        effpath.patch(model, x, effpath.circuits(model, x, baseline=images())[0].top(2))
