"""Contrasts, held to the same model with its head changed by hand."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, golden, lively, pairs, weighted_synapses


def cnn():
    model, x, _ = golden("residual")
    return model.double(), x[:5].double(), "fc"


def transformer():
    model = Lambda(
        lambda m, x: m.head(m.norm(m.block(m.embed(x))))[:, -1],
        embed=nn.Embedding(20, 16),
        block=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        norm=nn.LayerNorm(16),
        head=nn.Linear(16, 20),
    )
    return lively(model).double(), torch.randint(20, (5, 6)), "head"


def squeezenet():
    model = torchvision.models.squeezenet1_1(num_classes=6).eval().double()
    nn.init.normal_(model.classifier[1].weight, std=0.1)
    return model, torch.randn(3, 3, 48, 48).double(), "classifier.1"


def seeds(logits, target, against):
    """The gradient of the explained score, from autograd."""
    z = logits.detach().clone().requires_grad_()
    others = z.masked_fill(torch.arange(len(z)) == target, -torch.inf)
    rival = (
        {"rest": others.logsumexp(0), "runner-up": others.max()}.get(against)
        if isinstance(against, str)
        else z[against]
    )
    score = z[target] - rival
    return torch.autograd.grad(score, z)[0], score.item()


def with_changed_head(model, head, seed, target):
    changed = copy.deepcopy(model)
    layer = changed.get_submodule(head)
    with torch.no_grad():
        layer.weight[target], layer.bias[target] = seed @ layer.weight, seed @ layer.bias
    return changed


@pytest.mark.parametrize("direction", [None, -1])
@pytest.mark.parametrize("against", ["rest", "runner-up", "each"])
@pytest.mark.parametrize("build", [cnn, transformer])
def test_a_contrast_is_the_path_of_the_changed_head(build, against, direction, device):
    """Where it is lost, that is the head without the weights whose terms speak against it."""
    model, x, head = build()
    model, x = model.to(device), x.to(device)
    logits = model(x).detach().cpu()
    target = logits.argsort(1)[torch.arange(5), torch.tensor([-1, -1, -2, 0, -1])]
    other = (target + 3) % logits.shape[1] if against == "each" else against
    found = effpath.extract(model, x, target=target, against=other, direction=direction)

    for i, path in enumerate(found):
        seed, score = seeds(logits[i], int(target[i]), int(other[i]) if against == "each" else against)
        changed = with_changed_head(model, head, seed.to(device), int(target[i]))
        layer, read = changed.get_submodule(head), []
        with (
            layer.register_forward_pre_hook(lambda _, args, read=read: read.append(args[0])),
            torch.no_grad(),
        ):
            changed(x[i : i + 1])
            row, hidden = layer.weight[target[i]], read[0].reshape(-1, layer.in_features)[-1]
            if (terms := row * hidden * (direction or 1)).sum() <= 0:
                layer.bias[target[i]] += (row * hidden)[terms < 0].sum()
                row[terms < 0] = 0
        (expected,) = effpath.extract(changed, x[i : i + 1], target=target[i], direction=direction or 1)
        assert (path.score, path.logit) == pytest.approx((score, logits[i, target[i]].item()))
        assert path.size(layer=head) and path.layers == expected.layers
        for layer in path.layers:
            assert pairs(path, layer) == pairs(expected, layer), layer
            np.testing.assert_allclose(path.activations(layer), expected.activations(layer), atol=1e-9)
        np.testing.assert_allclose(path.synapses(head).contribution, expected.synapses(head).contribution)
        assert path.weights(head).tolist() == expected.weights(head).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("against", ["rest", "runner-up"])
@pytest.mark.parametrize("build", [cnn, transformer])
def test_what_all_classes_share_does_not_count(build, against, seed):
    model, x, head = build()
    before = effpath.extract(model, x, against=against)
    plain = effpath.extract(model, x, direction=1)
    torch.manual_seed(seed)
    layer = model.get_submodule(head)
    with torch.no_grad():
        layer.bias += 20 * torch.randn(())
        assert weighted_synapses(effpath.extract(model, x, against=against)) == weighted_synapses(before)
        layer.weight += 3 * torch.randn(layer.in_features)
    assert weighted_synapses(effpath.extract(model, x, against=against)) == weighted_synapses(before)
    assert weighted_synapses(effpath.extract(model, x, direction=1)) != weighted_synapses(plain)


@pytest.mark.parametrize("against", ["rest", "runner-up"])
def test_squeezenet_is_unmoved_by_a_shift_of_its_logits(against):
    """Its head's own biases and rows come before a ReLU, so only what is added after that is shared."""
    inner, x, _ = squeezenet()
    found = [
        effpath.extract(Lambda(lambda m, x, k=k: m.inner(x) + k, inner=inner), x, against=against)
        for k in (0.5, -11, 40)
    ]
    assert_same_synapses(found[0], found[1])
    assert_same_synapses(found[0], found[2])


@pytest.mark.parametrize("against", ["rest", "runner-up"])
def test_classes_with_maps_of_their_own_compete(against):
    model, x, _ = squeezenet()
    maps = model.classifier[:3](model.features(x)).detach().flatten(2)
    for path, own, logits in zip(effpath.extract(model, x, against=against), maps, model(x)):
        terms = (seeds(logits, path.target, against)[0][:, None] * own / own.shape[1]).flatten()
        ranked, order = terms.sort(descending=True)
        count = int((ranked.cumsum(0)[ranked > 0] < terms.sum() / 2).sum()) + 1
        found = path.synapses("classifier.3")
        assert found.source.tolist() == sorted(order[:count].tolist())
        assert set(found.target) == {path.target}
        np.testing.assert_allclose(found.contribution, terms[found.source])


def body(m, x):
    return m.hidden(x).relu()


HEADS = {
    "temperature": lambda m, x: m.head(body(m, x)) / 7 + 3,
    "softmax": lambda m, x: m.head(body(m, x)).softmax(1),
    "moved": lambda m, x: m.head(body(m, x)).T.flip(0).flip(0).T,
    "cut and joined": lambda m, x: torch.cat(m.head(body(m, x)).split([2, 3], 1), 1),
    "negated twice": lambda m, x: -F.linear(body(m, x), -m.head.weight, -m.head.bias),
    "convolution": lambda m, x: F.conv1d(body(m, x)[..., None], m.head.weight[..., None], m.head.bias)[
        ..., 0
    ],
    "a layer for each class": lambda m, x: (
        lambda h: torch.cat(
            [F.linear(h, w[None].clone(), b[None]) for w, b in zip(m.head.weight, m.head.bias)], 1
        )
    )(body(m, x)),
}


@pytest.mark.parametrize("against", ["rest", "runner-up"])
@pytest.mark.parametrize("head", HEADS)
def test_the_way_that_a_head_is_written_does_not_count(head, against, device):
    parts = {"hidden": nn.Linear(8, 24).double().to(device), "head": nn.Linear(24, 5).double().to(device)}
    x, scale = torch.randn(12, 8).double().to(device), 7 if head == "temperature" else 1
    plain = Lambda(lambda m, x: F.linear(body(m, x), m.head.weight / scale, m.head.bias / scale), **parts)
    expected = effpath.extract(plain, x, against=against)
    found = effpath.extract(Lambda(HEADS[head], **parts), x, against=against)
    for path, other in zip(found, expected, strict=True):
        assert pairs(path, "hidden") == pairs(other, "hidden") != []
        assert path.score == pytest.approx(other.score)
        np.testing.assert_allclose(path.input_map(signed=True), other.input_map(signed=True), atol=1e-9)
        assert path.input_map().sum() == pytest.approx(1)


def test_an_activation_on_the_logits_acts_as_a_scale():
    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 5), nn.Tanh()).double()
    x = 5 * torch.randn(1, 8).double()
    (path,) = effpath.extract(model, x, against="rest")
    seed = seeds(model(x)[0], path.target, "rest")[0] * (model(x) / model[:3](x)).detach()[0]
    expected = effpath.extract(
        with_changed_head(model[:3], "2", seed, path.target), x, target=path.target, direction=1
    )
    assert_same_synapses([path], expected)


@pytest.mark.parametrize("select", [effpath.LastLayers(2), effpath.Absolute(0.05), effpath.Forward(1.0)])
def test_the_variants_take_a_contrast(select):
    model, x, head = cnn()
    (path,) = effpath.extract(model, x[:1], against="rest", select=select)
    changed = with_changed_head(model, head, seeds(model(x)[0], path.target, "rest")[0], path.target)
    expected = effpath.extract(changed, x[:1], target=path.target, direction=1, select=select)
    assert path.size() and weighted_synapses([path]) == weighted_synapses(expected)


def test_a_recording_a_split_batch_and_a_profile_agree(tmp_path):
    model, x, _ = golden("lenet")
    other, labels = (model(x).argmax(1) + 1) % 10, model(x).argmax(1)
    with effpath.record(model, tmp_path / "run.h5") as run:
        for part, y in zip(x.split(6), labels.split(6)):
            model(part)
            run.annotate(labels=y)
    for against in ("runner-up", other):
        live = effpath.extract(model, x, against=against)
        assert_same_synapses(effpath.extract(run, against=against), live)
        assert_same_synapses(effpath.extract(model, x, against=against, batch_size=5), live)
    expected = effpath.ClassPaths.from_paths(effpath.extract(model, x, against="rest"))
    with pytest.warns(UserWarning, match="no correctly predicted"):
        found = [
            effpath.profile(*source, against="rest", progress=False)
            for source in [(model, [(x, labels)]), (run,)]
        ]
    assert all(pairs(each[k], "conv1") == pairs(expected[k], "conv1") for each in found for k in expected)


def test_paths_remember_their_contrast(tmp_path):
    model, x, _ = golden("lenet")
    names = list("abcdefghij")
    paths = effpath.extract(model, x, against="runner-up").annotate(class_names=names)
    first, second = model(x[:1])[0].topk(2).indices.tolist()
    assert f"{names[first]} rather than {names[second]}" in repr(paths[0])
    paths.save(tmp_path / "paths.h5")
    assert effpath.load(tmp_path / "paths.h5") == paths
    assert effpath.load(tmp_path / "paths.h5")[0].against == second

    rest = effpath.ClassPaths.from_paths(effpath.extract(model, x, against="rest"))
    rest.save(tmp_path / "classes.h5")
    with effpath.load(tmp_path / "classes.h5") as loaded:
        assert loaded.against == "rest" and "against the rest" in repr(loaded)
        assert 0 < loaded.jaccard(effpath.ClassPaths.from_paths(paths))[0, 0] < 1
        with pytest.raises(effpath.MismatchError, match="contrast"):
            loaded.merge(effpath.ClassPaths.from_paths(paths))


@pytest.mark.parametrize("variant", [effpath.Absolute, effpath.Forward])
def test_calibration_matches_the_contrast(variant):
    model, x, _ = golden("lenet")
    select = effpath.calibrate(model, x, against="rest", variant=variant)
    found, expected = (effpath.extract(model, x, against="rest", **each) for each in ({"select": select}, {}))
    unit = "synapse" if variant is effpath.Absolute else "neuron"
    for layer in found[0].weighted_layers:
        sizes = [sum(path.size(unit=unit, layer=layer) for path in paths) for paths in (found, expected)]
        assert sizes[0] == pytest.approx(sizes[1], rel=0.02), layer


def test_negative_logits_are_counted_in_one_warning():
    model, x = nn.Linear(4, 3), torch.randn(30, 4)
    model.bias.data -= 0.5
    negative = int((model(x).max(1).values < 0).sum())
    assert 0 < negative < 30
    for job in (
        lambda: effpath.extract(model, x, batch_size=7),
        lambda: effpath.profile(
            model, [(part, model(part).argmax(1)) for part in x.split(7)], progress=False
        ),
    ):
        with pytest.warns(UserWarning) as caught:
            job()
        (warning,) = [each for each in caught if "negative" in str(each.message)]
        assert f"{negative} of 30" in str(warning.message) and 'against="rest"' in str(warning.message)
        assert warning.filename == __file__
    with warnings.catch_warnings(action="error"):
        effpath.extract(model, x, against="rest")
        effpath.extract(model, x, direction=1)
        effpath.extract(nn.Linear(4, 1), x)
    with warnings.catch_warnings(action="ignore"):
        assert sum("what lowered" in repr(path) for path in effpath.extract(model, x)) == negative


@pytest.mark.parametrize(
    "scores",
    [
        lambda z: z[:, 0] - z[:, 1],
        lambda z: (-z[:, 1] + z[:, 0])[:, None] * 2,
        lambda z: torch.sigmoid(z[:, 0] - z[:, 1:].mean(1)),
        lambda z: z[:, 0] - z[:, 1:].max(1).values,
        lambda z: z @ torch.tensor([1.0, -1, 0]),
        lambda z: (z * torch.tensor([1.0, -1, 0])).sum(1),
        lambda z: z.log_softmax(1)[:, 0] - z.log_softmax(1)[:, 1],
        lambda z: z[:, 0] - z[:, 1:].logsumexp(1),
    ],
)
def test_a_difference_in_scores_points_to_against(scores):
    with pytest.raises(ValueError, match="against="):
        effpath.extract(nn.Linear(4, 3), torch.randn(5, 4), scores=scores)


def head_of(*rows):
    head = nn.Linear(len(rows[0]), len(rows), bias=False)
    head.weight.data = torch.tensor(rows, dtype=torch.float32)
    return head


@pytest.mark.parametrize("against", [1, "rest"])
@pytest.mark.parametrize(
    "head",
    [
        head_of([4, 3, 2, 1, 0, 0], [0, 0, 0, 0, 9, 9]),
        head_of([4, 3, 2, 1, 0, 0], [0, 0, 0, 0, 5, 5]),
        head_of([-4, -3, -2, -1, 9, 9]),
        Lambda(lambda m, x: (m.one(x) / 2).sigmoid(), one=head_of([-4, -3, -2, -1, 9, 9])),
        Lambda(
            lambda m, x: torch.cat([m.a(x), m.b(x)], 1),
            a=head_of([4, 3, 2, 1, 0, 0]),
            b=head_of([0, 0, 0, 0, 9, 9]),
        ),
    ],
    ids=["lost", "tied", "one logit", "one probability", "two layers"],
)
def test_a_lost_contrast_takes_theta_of_its_positive_terms(head, against, device):
    head, x = copy.deepcopy(head).to(device), torch.ones(2, 6, device=device)
    for theta, kept in {0.3: [0], 0.5: [0, 1], 0.8: [0, 1, 2], 1: [0, 1, 2, 3]}.items():
        for path in effpath.extract(head, x, target=0, against=against, theta=theta):
            assert path.input_map().nonzero()[0].tolist() == kept


def test_a_plain_logit_with_no_positive_total_keeps_one_term_as_in_the_paper():
    (path,) = effpath.extract(head_of([4, 3, 2, -20], [0, 0, 0, 0]), torch.ones(1, 4), target=0, direction=1)
    assert path.synapses("linear").source.tolist() == [0]


@pytest.mark.parametrize("rows", [([4, 3, 2, 1, 0], [0, 0, 0, 0, 1]), ([-4, -3, -2, -1, 1],)])
def test_near_ties_and_empty_maps_are_counted_in_a_warning(rows):
    head, x = head_of(*rows), torch.ones(4, 5)
    x[1, 4], x[2, 4], x[3, :4] = 9.9, 20, 0
    with pytest.warns(UserWarning) as caught:
        paths = effpath.extract(head, x, target=0, against=1, batch_size=3)
    assert [path.size() for path in paths] == [2, 1, 2, 0]
    tie, empty = (str(each.message) for each in caught)
    assert "1 of 4 paths explain a near tie" in tie
    assert "1 of 4 paths end before they reach the input" in empty
    with warnings.catch_warnings(action="error"):
        effpath.extract(head, x[[0, 2]], target=0, against=1)


def test_a_class_against_itself():
    model, x = nn.Linear(4, 3), torch.randn(30, 4)
    with pytest.raises(ValueError, match="two different classes"):
        effpath.extract(model, x, target=1, against=1)
    ones = model(x).argmax(1) == 1
    with pytest.warns(UserWarning, match=f"{int(ones.sum())} of 30 paths are empty"):
        paths = effpath.extract(model, x, against=1)
    assert [path.size() == 0 for path in paths] == ones.tolist()
    with pytest.warns(UserWarning, match="no correctly predicted"):
        assert effpath.profile(model, [(x, model(x).argmax(1))], against=1, progress=False)[1].samples == 0


@pytest.mark.parametrize("against", ["others", 1.5, True, 3, [0, 1], [0] * 6])
def test_a_bad_contrast_is_named(against):
    with pytest.raises(ValueError, match="against"):
        effpath.extract(nn.Linear(4, 3), torch.randn(5, 4), against=against)


def test_one_logit_is_a_contrast_already():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(9, 4)
    assert_same_synapses(effpath.extract(model, x, against="rest"), effpath.extract(model, x))


def test_a_signed_map_tells_for_from_against():
    """The hidden neuron is negative, and its weight too: what lowered it speaks for the class."""
    model = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Linear(1, 2))
    model[0].weight.data, model[1].weight.data = torch.tensor([[-3.0, 1, 0.5]]), torch.tensor([[-1.0], [1]])
    nn.init.zeros_(model[1].bias)
    x = torch.tensor([[1.0, -1, 1]])
    (raised,) = effpath.extract(model, x, theta=1, target=0)
    with pytest.warns(UserWarning, match="negative"):
        (lowered,) = effpath.extract(model, x, theta=1, target=1)
    assert raised.input_map(signed=True) == pytest.approx([0.75, 0.25, 0])
    assert lowered.input_map(signed=True) == pytest.approx([-0.75, -0.25, 0])
    assert lowered.input_map() == pytest.approx([0.75, 0.25, 0])
