"""Batches whose samples are not the first input's rows. Each sample reads as it would if it ran alone."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.testing import assert_close

import effpath
from tests.helpers import Lambda


@pytest.fixture(params=["in memory", "loaded"])
def recorded(request, tmp_path):
    def record(model, *batches, **options):
        file = tmp_path / "run.h5" if request.param == "loaded" else None
        with effpath.record(model, file, gradients=True, **options) as run:
            for arguments in batches:
                if isinstance(out := model(*arguments), torch.Tensor):
                    out.sum().backward()
        return effpath.load(file) if file else run

    return record


@pytest.mark.parametrize("layers", [None, ["", "conv"]])
def test_a_list_of_images(recorded, layers):
    model = Lambda(lambda m, images: m.conv(torch.stack(images)).mean((2, 3)), conv=nn.Conv2d(3, 4, 3))
    images = [torch.randn(3, 6, 6) for _ in range(6)]
    run = recorded(model, (images[:2],), (images[2:3],), (images[3:],), layers=layers)
    assert [batch.samples for batch in run.batches] == [2, 1, 3]
    assert_close(run[""].input, images)
    assert_close(run[""][1:4].input, images[1:4])
    for i, image in enumerate(images):
        assert_close(run[""][i].input, image)
        assert_close(run["conv"][i].output, model.conv(image))
        assert_close(run[""][i].grad_input, run["conv"][i].grad_input)


def test_a_detector_with_a_result_for_each_image(recorded):
    def forward(m, images):
        maps = m.conv(torch.stack([each[:, :4, :4] for each in images]))
        return [{"boxes": each[each > 0], "best": each.amax()} for each in maps]

    model, images = Lambda(forward, conv=nn.Conv2d(3, 4, 3)), [torch.randn(3, 5, 6), torch.randn(3, 7, 4)]
    run = recorded(model, (images,))
    assert run.samples == 2
    assert_close(run[""][1].input, images[1])
    assert_close(run[""][1].output, model(images)[1])


def test_a_list_of_feature_maps_as_long_as_the_batch_is_not_its_samples(recorded):
    model, x = Lambda(lambda m, x: [m.fc(x), x.relu()], fc=nn.Linear(3, 4)), torch.randn(2, 3)
    assert_close(recorded(model, (x,))[""][1].output, [model.fc(x[1]), x[1].relu()])


def test_bags_with_offsets(recorded):
    parts = {"bag": nn.EmbeddingBag(20, 6), "head": nn.Linear(6, 4)}
    model = Lambda(lambda m, tokens, offsets: m.head(m.bag(tokens, offsets)), **parts)
    tokens, offsets = torch.randint(20, (9,)), torch.tensor([0, 2, 6])
    run = recorded(model, (tokens, offsets))
    assert run.samples == 3
    for i, text in enumerate(tokens.tensor_split(offsets[1:])):
        assert run["bag"][i].input[0].equal(text)
        assert_close(run["head"][i].output, model(text[None], None)[0])


def test_packed_sequences(recorded):
    model = Lambda(lambda m, x: m.head(m.rnn(x)[1][-1]), rnn=nn.GRU(3, 6), head=nn.Linear(6, 2))
    sequences = [torch.randn(length, 3, requires_grad=True) for length in (2, 4, 1, 3, 3)]
    batches = [(pack_sequence(part, enforce_sorted=False),) for part in (sequences[:3], sequences[3:])]
    run = recorded(model, *batches)
    assert [batch.samples for batch in run.batches] == [3, 2]
    assert_close(unpack_sequence(run["rnn"].input), sequences)
    assert_close(unpack_sequence(run["rnn"][2:4].input), sequences[2:4])
    for i, sequence in enumerate(sequences):
        assert_close(run["rnn"][i].output, model.rnn(sequence))
        assert_close(run["rnn"][i].grad_input, sequence.grad)


class Graphs:
    """As graph libraries have it: no tuple, mapping or dataclass."""

    def __init__(self, x, graph, count):
        self.x, self.graph, self.count = x, graph, count


def graph_network():
    def forward(m, graphs):
        return m.head(torch.zeros(graphs.count, 8).index_add(0, graphs.graph, m.node(graphs.x).relu()))

    return Lambda(forward, node=nn.Linear(4, 8), head=nn.Linear(8, 2))


def test_a_batch_of_graphs(recorded):
    model, x, graph = graph_network(), torch.randn(7, 4), torch.tensor([0, 0, 1, 2, 2, 2, 2])
    run = recorded(model, (batch := Graphs(x.requires_grad_(), graph, 3),), paths=True, against="rest")
    assert run.samples == 3
    for i in range(3):
        assert_close(run["node"][i].output, model.node(x[graph == i]))
        assert_close(run["node"][i].grad_input, run["node"].grad_input[graph == i])
    assert_close(run["node"][[2, 0]].input, torch.cat([x[3:], x[:2]]))
    assert run.paths == effpath.extract(model, batch, against="rest") == effpath.extract(run, against="rest")


def test_a_batch_of_one_does_not_decide_the_batch_axis(recorded):
    model = Lambda(lambda m, x: m.fc(x.transpose(0, 1)).mean(0), fc=nn.Linear(4, 2))
    x = torch.randn(3, 1, 4)
    assert recorded(model, (x[:1],), (x[1:],))["fc"].input.equal(x.transpose(0, 1))


def test_rows_that_mix_samples_come_whole_with_a_warning(recorded):
    model = Lambda(lambda m, x: m.fc(torch.rand(5, len(x)) @ x), fc=nn.Linear(4, 2))
    call = recorded(model, (torch.randn(3, 4),))["fc"]
    with pytest.warns(UserWarning, match="'fc'.*cannot be told apart"):
        assert call[1].output.equal(call.output)


def test_a_graph_that_the_model_overwrites_keeps_its_key():
    def forward(m, graph):
        graph.x = m.node(graph.x).relu()
        return m.head(graph.x.mean(0, keepdim=True))

    model, x = Lambda(forward, node=nn.Linear(4, 8), head=nn.Linear(8, 2)), torch.randn(5, 4)
    with effpath.record(model, paths=True, against="rest") as run:
        model(Graphs(x, None, 1))
    expected = effpath.extract(model, Graphs(x, None, 1), against="rest")
    assert run.paths == expected and run.batches[0].sample_keys == expected.batches[0].samples.key


def test_a_numpy_input():
    model, x = Lambda(lambda m, x: m.fc(torch.as_tensor(x)), fc=nn.Linear(4, 2)), torch.randn(5, 4)
    with effpath.record(model, paths=True, against="rest") as run:
        model(x.numpy())
    assert run.samples == len(run.paths) == 5 and run["fc"][3].input.equal(x[3])


def test_tokens_that_are_routed_to_an_expert(recorded):
    def forward(m, x):
        rows, steps = torch.where(x[..., 0] > 0)
        return m.head(torch.zeros(len(x), 4).index_add(0, rows, m.expert(x[rows, steps])))

    model, x = Lambda(forward, expert=nn.Linear(4, 4), head=nn.Linear(4, 2)), torch.randn(3, 5, 4)
    x[1, :, 0] = -1
    run = recorded(model, (x,))
    for i, tokens in enumerate(x):
        assert run["expert"][i].input.equal(tokens[tokens[:, 0] > 0])


def test_samples_that_are_interleaved(recorded):
    def forward(m, x):
        return m.fc(x.transpose(0, 1).flatten(0, 1)).view(5, len(x), 2).mean(0)

    model, x = Lambda(forward, fc=nn.Linear(4, 2)), torch.randn(3, 5, 4)
    assert recorded(model, (x,))["fc"][1].input.equal(x[1])
