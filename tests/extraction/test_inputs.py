"""Inputs as people pass them, and the promise never to cut or repeat one behind their back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, pairs


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    "array",
    [lambda x: x, lambda x: x.astype(float), lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1]],
    ids=["float32", "float64", "big-endian", "negative strides"],
)
def test_a_numpy_array_gives_the_tensors_paths(array):
    model, x = mlp(), torch.randn(5, 4)
    assert effpath.extract(model, array(x.numpy()), batch_size=2) == effpath.extract(model, x, batch_size=2)


def test_a_recorded_model_that_converts_an_array_itself():
    inner, x = mlp(), np.random.default_rng(0).normal(size=(5, 4))
    model = Lambda(lambda m, x: m.inner(torch.as_tensor(x, dtype=torch.float32)), inner=inner)
    with effpath.record(model, paths=True) as run, torch.no_grad():
        logits = model(x)
    assert run.samples == 5 and len(set(run.paths.column("key"))) == 5
    torch.testing.assert_close(run["inner.2"][3].output, logits[3])
    assert_same_synapses(run.paths, effpath.extract(model, x))


class Detector(nn.Module):
    """Like torchvision's, it prepares each image of a list on its own."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, images: list[torch.Tensor], targets=None):
        resized = [F.interpolate((each[None] - 0.5) / 0.2, (6, 6), mode="bilinear")[0] for each in images]
        return self.conv(torch.stack(resized)).mean((2, 3))


@pytest.mark.parametrize("sides", [(6, 6), (5, 9, 7), (6, 6, 6)])
def test_a_list_of_images(sides):
    model, images = Detector().double(), [torch.rand(3, side, side + 1).double() for side in sides]
    paths, alone = effpath.extract(model, images), [effpath.extract(model, [each])[0] for each in images]
    assert_same_synapses(paths, alone)
    for path, right, side in zip(paths, alone, sides):
        assert len(path.layers) == len(right.layers) and path.input_map().shape == (side, side + 1)
        np.testing.assert_allclose(path.input_map(), right.input_map())
    with effpath.record(model, paths=True) as run, torch.no_grad():
        model(images)
    assert run.samples == len(sides) and run.paths == paths
    torch.testing.assert_close(run["conv"][1].output.mean((1, 2)), model(images[1:2])[0])


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_a_list_is_cut_between_its_images(batch_size):
    model, images, lengths = Detector().double(), [torch.rand(3, 6, 6).double() for _ in range(5)], []
    whole = effpath.extract(model, images)
    model.register_forward_pre_hook(lambda _, args: lengths.append(len(args[0])))
    parts = effpath.extract(model, images, batch_size=batch_size)
    assert_same_synapses(parts, whole)
    assert parts.ids == [0, 1, 2, 3, 4] and max(lengths[1:]) == batch_size  # after the trial


def test_a_list_of_modalities_is_cut_by_rows():
    model = Lambda(lambda m, parts: m.inner(parts[0] + parts[1]), inner=mlp())
    x = ([torch.randn(4, 4), torch.randn(4, 4)],)
    assert_same_synapses(effpath.extract(model, x, batch_size=1), effpath.extract(model, x))


def test_a_list_is_counted_where_the_output_is_no_scores():
    inner = Detector()
    model = Lambda(lambda m, images: [{"boxes": each} for each in m.inner(images)], inner=inner)
    with effpath.record(model, layers="inner.conv") as run:
        model([torch.rand(3, 6, 6), torch.rand(3, 8, 8)])
    assert run.samples == 2


def test_a_list_of_arguments_is_still_arguments():
    model, x = Lambda(lambda m, a, b: m.inner(a + b), inner=mlp()), [torch.randn(2, 4), torch.randn(2, 4)]
    assert effpath.extract(model, x) == effpath.extract(model, tuple(x))


@pytest.mark.parametrize("last_offset", [False, True])
def test_bags_with_offsets(last_offset):
    bag = nn.EmbeddingBag(20, 4, include_last_offset=last_offset)
    model, tokens = Lambda(lambda m, *x: m.inner(m.bag(*x)), bag=bag, inner=mlp()), torch.randperm(20)[:9]
    x = tokens, torch.tensor([0, 2, 6, 9][: 3 + last_offset])
    texts = tokens.tensor_split([2, 6])
    alone = [
        effpath.extract(model, (text, torch.tensor([0, len(text)][: 1 + last_offset])))[0] for text in texts
    ]
    assert_same_synapses(effpath.extract(model, x), alone)
    with effpath.record(model) as run:
        model(*x)
    assert run.samples == 3 and run["bag"][1].input[0].equal(texts[1])
    with pytest.raises((ValueError, RuntimeError), match="split the batch yourself"):
        effpath.extract(model, x, batch_size=2)


def clip():
    def forward(m, images, prompts):
        return F.normalize(m.image(images)) @ F.normalize(m.text(prompts).mean(1)).T

    return Lambda(forward, image=nn.Linear(6, 8), text=nn.Embedding(20, 8))


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 3}, {"memory": 200}])
@pytest.mark.parametrize("keyword", [False, True])
def test_shared_prompts_meet_every_image(options, keyword):
    model, images, prompts = clip(), torch.randn(4, 6), torch.randint(20, (4, 4))
    expected = [effpath.extract(model, (image[None], prompts))[0] for image in images]
    x, shared = ({"images": images, "prompts": prompts}, "prompts") if keyword else ((images, prompts), 1)
    found = effpath.extract(model, x, shared=shared, **options)
    assert found.targets.tolist() == model(images, prompts).argmax(1).tolist()
    assert [pairs(path, "image") for path in found] == [pairs(path, "image") for path in expected]
    with pytest.raises((ValueError, effpath.UnsupportedError), match="shared=") as refusal:
        effpath.extract(model, x, **options)
    assert "batch_size=1" not in str(refusal.value)


def test_an_input_of_another_size_is_passed_whole():
    model, x = clip(), (torch.randn(4, 6), torch.randint(20, (2, 3)))
    assert effpath.extract(model, x, batch_size=1).targets.tolist() == model(*x).argmax(1).tolist()


def test_a_pooled_second_input_is_not_cut_unasked():
    model = Lambda(lambda m, x, support: m.inner(x - support.mean(0)), inner=mlp())
    x = torch.randn(4, 4), torch.randn(4, 4)
    with pytest.raises(ValueError, match="shared="):
        effpath.extract(model, x, batch_size=1)
    logits = effpath.extract(model, x, batch_size=1, shared=1).logits
    np.testing.assert_allclose(logits, model(*x).amax(1).detach(), rtol=1e-5)
    assert len(effpath.extract(model, x, batch_size=1, shared=())) == 4


def test_inputs_that_belong_together_are_cut_together():
    model, x = Lambda(lambda m, a, b: m.inner(a + b), inner=mlp()), (torch.randn(4, 4), torch.randn(4, 4))
    assert_same_synapses(effpath.extract(model, x, batch_size=1), effpath.extract(model, x))


@pytest.mark.parametrize("shared", [2, "mask", (0, 1)])
def test_shared_must_name_some_of_the_arguments(shared):
    with pytest.raises(ValueError, match="shared= names"):
        effpath.extract(clip(), (torch.randn(4, 6), torch.randint(20, (4, 3))), shared=shared)


def test_a_key_value_cache_is_never_run_as_it_was_left():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (4, 5))
    with torch.no_grad():
        cache, logits = model(tokens[:, :-1]).past_key_values, model(tokens).logits[:, -1].amax(1)
    x = {"input_ids": tokens[:, -1:], "past_key_values": cache}

    paths = effpath.extract(model, x, task="next-token")
    np.testing.assert_allclose(paths.logits, logits, rtol=1e-4)
    assert cache.get_seq_length() == 4
    with pytest.warns(UserWarning, match="runs whole"):
        assert effpath.extract(model, x, task="next-token", memory=100) == paths
    with pytest.raises(ValueError, match=r"batch_size=.*past_key_values"):
        effpath.extract(model, x, task="next-token", batch_size=2)


def test_an_empty_cache_is_empty_for_every_part():
    def forward(m, x, cache):
        cache.append(x)
        return m.inner(x) * len(cache)

    model, x = Lambda(forward, inner=mlp()), torch.randn(4, 4)
    logits = effpath.extract(model, {"x": x, "cache": []}, batch_size=2).logits
    np.testing.assert_allclose(logits, model.inner(x).amax(1).detach(), rtol=1e-5)


class Graph:
    def __init__(self, edges, x):
        self.edges, self.x = edges, x


def test_any_object_with_tensors():
    plain = Lambda(lambda m, x, edges: m.inner(x.relu_()[edges[0]].mean(0, keepdim=True)), inner=mlp())
    model = Lambda(lambda m, graph: plain.function(m, graph.x, graph.edges), inner=plain.inner)
    graph = Graph(torch.tensor([[0, 1, 1, 3], [1, 0, 2, 4]]), torch.randn(5, 4))
    assert effpath.extract(model, graph) == effpath.extract(plain, (graph.x, graph.edges))
    assert (graph.x < 0).any()
    with pytest.raises(ValueError, match="cannot split argument 0, a Graph"):
        effpath.extract(model, graph, batch_size=2)


def test_threads_that_share_a_model_take_turns():
    """The second call is made while the first is running. Neither may see the model in training mode."""
    inside = threading.Event()

    def forward(m, x):
        inside.set()
        threading.Event().wait(0.05)
        return m.body(x)

    model = Lambda(forward, body=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    x = torch.randn(16, 4)
    alone = effpath.extract(model, x)
    inside.clear()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(effpath.extract, model, x)
        assert inside.wait(60)
        second = pool.submit(effpath.extract, model, x)
    assert first.result() == second.result() == alone
    assert model.body[1].training and not model.body[1].num_batches_tracked
