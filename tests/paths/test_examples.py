"""Units' strongest examples, against plain loops over the paths and against planted inputs."""

import numpy as np
import pytest
import torch
from torch import nn

import effpath
from effpath.paths import examples
from effpath.paths.examples import Examples, illustrated
from tests.helpers import Lambda


def network():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4)
    norm.weight.data, norm.bias.data = torch.tensor([1.0, -1, 2, -2]), torch.ones(4)
    layers = nn.Conv2d(3, 4, 3, padding=1), norm, nn.ReLU(), nn.Conv2d(4, 5, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(80, 3)).eval()


@pytest.fixture(scope="module")
def paths():
    model, x = network(), torch.rand(30, 3, 8, 8)
    pictures = (255 * x).byte().permute(0, 2, 3, 1)
    return effpath.extract(model, x).annotate(thumbnails=pictures, labels=torch.arange(30) % 3)


def summary(found):
    return {
        (layer, unit): [
            (e.id, e.strength, e.place, e.box, e.label, e.picture.tobytes()) for e in found[layer, unit]
        ]
        for layer, units in found.units.items()
        for unit in range(units)
    }


@pytest.mark.parametrize(("layer", "valued_at", "places"), [("0", "1", 64), ("3", "3", 16), ("6", "6", 1)])
def test_a_channels_examples_are_its_largest_values_on_any_path(paths, layer, valued_at, places):
    found = Examples.from_paths(paths, most=3)
    for unit in range(found.units[layer]):
        peaks = []
        for path in paths:
            pairs = zip(path.neurons(valued_at), path.activations(valued_at))
            if mine := [(abs(value), n % places) for n, value in pairs if n // places == unit]:
                peaks.append((*max(mine), path.id))
        assert [(e.strength, e.place or 0, e.id) for e in found[layer, unit]] == sorted(peaks, reverse=True)[
            :3
        ]
        assert all(np.array_equal(e.picture, paths[e.id].thumbnail) for e in found[layer, unit])
    assert any(found[layer, unit] for unit in range(found.units[layer]))


def test_order_batches_repeats_joining_and_arrays_change_nothing(paths):
    order = np.random.default_rng(0).permutation(30).tolist()
    parts = [paths[order[:7]], paths[order[7:20]] + paths[order[:3]], paths[order[20:]]]
    joined = Examples.joined([None, *(Examples.from_paths(part, most=3) for part in parts)])
    restored = Examples.from_arrays(joined.to_arrays().__getitem__)
    assert summary(restored) == summary(Examples.from_paths(paths, most=3))


def test_only_the_examples_samples_are_held_and_their_pictures_within_a_budget(paths, monkeypatch):
    whole = Examples.from_paths(paths, most=1)
    assert len(whole.sources) <= 4 + 5 + 3
    monkeypatch.setattr(examples, "MOST_BYTES", 1000)
    found = Examples.from_paths(paths, most=1)
    assert 0 < sum(len(each.picture) for each in found.sources.values()) <= 1000
    assert [e.id for u in range(5) for e in found["3", u]] == [e.id for u in range(5) for e in whole["3", u]]


def test_the_crop_holds_the_spot_that_fired():
    spot = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    nn.init.ones_(spot.weight)
    head = nn.Linear(1, 2)
    nn.init.ones_(head.weight)
    model = nn.Sequential(spot, nn.AdaptiveMaxPool2d(1), nn.Flatten(), head)
    x = torch.zeros(1, 1, 40, 60)
    x[..., 29:32, 9:12] = 1
    batches = illustrated(effpath.extract(model, x, target=0, direction=1).batches, [x], {})
    (example,) = Examples.from_paths(effpath.SamplePaths(batches))["0", 0]
    assert (example.id, example.strength, example.place) == (None, 9, 30 * 60 + 10)
    assert example.crop.sum() == 9 * 255
    assert example.crop.size < 0.05 * example.picture.size


@pytest.mark.parametrize("fused", [True, False])
def test_a_heads_example_marks_the_token_that_it_reads(fused):
    def forward(m, ids):
        values = m.embed(ids).view(len(ids), -1, 2, 2).transpose(1, 2)
        flat = torch.zeros(len(ids), 2, 4, 2)
        mixed = (
            nn.functional.scaled_dot_product_attention(flat, flat, values)
            if fused
            else (0 * values @ values.mT).softmax(-1) @ values
        )
        return m.head(mixed.transpose(1, 2).flatten(2)[:, 0])

    embed = nn.Embedding.from_pretrained(torch.tensor([[0.0, 0, 0, 0], [4, 4, 0, 0], [0, 0, 8, 4]]))
    model = Lambda(forward, embed=embed, head=nn.Linear(4, 2))
    nn.init.ones_(model.head.weight)
    paths = effpath.extract(model, torch.tensor([[0, 2, 0, 1]]), theta=1, target=0, direction=1)
    found = Examples.from_paths(paths.annotate(tokens=[["a", "second", "b", "first"]]))
    (step,) = set(found.units) - {"head"}
    marked = [(e.tokens[e.place], e.strength) for head in (0, 1) for e in found[step, head]]
    assert marked == [("first", 2), ("second", 3)]


@pytest.mark.parametrize(
    ("which", "error", "words"),
    [
        (("conv", 0), KeyError, "no layer 'conv'"),
        (("0", 4), IndexError, "4 units"),
        ("0", TypeError, "a layer and"),
    ],
)
def test_a_wrong_unit_is_named(paths, which, error, words):
    with pytest.raises(error, match=words):
        Examples.from_paths(paths[:1])[which]
