"""``extract`` as a whole: bad input, splitting, ranks, and users' own rules."""

import pytest
import torch
from torch import nn

import effpath
from effpath.walk.rules.custom import USER_RULES
from tests.helpers import Lambda, assert_same_synapses, golden, has_hooks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"theta": 0}, "theta"),
        ({"theta": 1.1}, "theta"),
        ({"theta": float("nan")}, "theta"),
        ({"theta": 0.5, "select": effpath.Absolute(1)}, "not both"),
        ({"rank": 0}, "rank counts from 1"),
        ({"rank": 11}, "beyond the 10 classes"),
        ({"target": 10}, "target 10 is outside the 10 classes"),
        ({"target": -1}, "outside"),
        ({"target": [1, 2]}, "16 samples"),
        ({"target": [1] * 17}, "16 samples"),
        ({"target": 1, "rank": 2}, "not both"),
        ({"direction": 0}, "direction"),
        ({"scores": lambda out: out.argmax(1)}, "not class scores"),
        ({"scores": lambda out: out[:, :, None].expand(-1, -1, 3)}, "not class scores"),
        ({"scores": lambda out: torch.ones(16, 10)}, "do not depend on the input"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_model_alone(options, message):
    model, x, _ = golden("lenet")
    with pytest.raises(ValueError, match=message):
        effpath.extract(model.train(), x, **options)
    assert model.training and not has_hooks(model)


def test_an_empty_batch_is_refused():
    model, x, _ = golden("lenet")
    with pytest.raises(ValueError, match="empty"):
        effpath.extract(model, x[:0])


@pytest.mark.parametrize("select", [None, effpath.LastLayers(1)])
def test_the_first_layer_with_nan_or_infinity_is_named(select):
    model, x, _ = golden("residual")
    model.blocks[1].bn1.running_var[3] = -1
    with pytest.raises(ValueError, match=r"'blocks.1.bn1' is the first"):
        effpath.extract(model, x, select=select)
    x[2, 0, 5, 5] = torch.inf
    with pytest.raises(ValueError, match="'input' is the first"):
        effpath.extract(model, x, select=select)


def test_infinity_that_a_relu_hides_is_still_named():
    model, x, _ = golden("lenet")
    model.fc1.bias.data[0] = -torch.inf
    with pytest.raises(ValueError, match="'fc1' is the first"):
        effpath.extract(model, x)


def batch_sizes(model):
    sizes = []
    model.register_forward_hook(lambda module, args, out: sizes.append(len(out)))
    return sizes


def test_two_ranks_share_one_forward_pass():
    model, x, _ = golden("lenet")
    expected, sizes = [effpath.extract(model, x, rank=rank) for rank in (1, 2)], batch_sizes(model)
    assert list(effpath.extract(model, x, rank=(1, 2))) == expected and sizes == [16]


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize("memory", [1, 40_000])
def test_a_batch_is_split_to_fit_memory(sequence_first, memory):
    model = Lambda(
        lambda m, x: m.head(m.fc(x).relu().mean(int(not sequence_first))),
        fc=nn.Linear(8, 200),
        head=nn.Linear(200, 3),
    )
    x = torch.randn(7, 11, 8) if sequence_first else torch.randn(11, 7, 8)
    targets = [i % 3 for i in range(11)]
    expected, sizes = effpath.extract(model, x, target=targets), batch_sizes(model)
    found = effpath.extract(model, x, target=targets, memory=memory)
    assert_same_synapses(found, expected)
    assert found.ids == list(range(11)) and sum(sizes[1:]) == 11
    assert effpath.extract(model, x, target=targets, memory=memory) == found and sum(sizes[1:]) == 22
    assert max(sizes[1:]) == 1 if memory == 1 else 1 < max(sizes[1:]) <= 40_000 // (2 * 7 * 200 * 4)


def test_the_callers_input_is_not_overwritten():
    x = torch.randn(3, 4)
    before = x.clone()
    effpath.extract(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), x)
    assert x.equal(before)


@pytest.fixture
def own_rules():
    yield
    USER_RULES.clear()


def test_a_rule_for_an_op(own_rules, tmp_path):
    parts = {"fc": nn.Linear(4, 6), "head": nn.Linear(6, 3)}
    model, x = Lambda(lambda m, x: m.head(m.fc(x).cumsum(1)), **parts), torch.randn(9, 4)

    @effpath.register_rule(torch.cumsum)
    def cumsum(call):
        (values,) = call.inputs
        back = torch.arange(values.shape[call.arguments[1]])
        sources = torch.where(back <= call.neurons[:, None] % len(back), call.neurons[:, None] - back, -1)
        return call.sum(sources, values.flatten()[sources])

    by_matrix = Lambda(lambda m, x: m.head(m.fc(x) @ torch.ones(6, 6).triu()), **parts)
    for found, expected in zip(
        effpath.extract(model, x, theta=0.8), effpath.extract(by_matrix, x, theta=0.8)
    ):
        assert (found.to_sparse("cumsum") != expected.to_sparse("matmul")).nnz == 0
        assert found.weights("fc").tolist() == expected.weights("fc").tolist()
    with effpath.record(model, tmp_path / "run.h5") as run:
        model(x)
    assert effpath.extract(run) == effpath.extract(model, x)
    USER_RULES.clear()
    with pytest.raises(effpath.UnsupportedError, match="'cumsum'.*not registered"):
        effpath.extract(run)


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.0, -2, 3, -4, 5, 0]))

    def forward(self, x):
        return torch.from_numpy(x.numpy() * self.gain.detach().numpy())


def test_a_rule_for_a_module(own_rules):
    model, x = nn.Sequential(nn.Linear(4, 6), Foreign(), nn.Linear(6, 3)), torch.randn(9, 4)
    with pytest.raises(effpath.UnsupportedError, match="NumPy"):
        effpath.extract(model, x)
    effpath.register_rule(Foreign)(
        lambda call: call.hand_on(call.neurons, sign=call.arguments["gain"][call.neurons % 6])
    )
    plain = nn.Sequential(model[0], Lambda(lambda _, x: x * model[1].gain), model[2])
    assert_same_synapses(effpath.extract(model, x), effpath.extract(plain, x))
    effpath.register_rule(Foreign)(lambda call: call.hand_on(call.neurons + 1000))
    with pytest.raises(ValueError, match="layer '1' gave a source that lies outside"):
        effpath.extract(model, x)
    effpath.register_rule(Foreign)(lambda call: call.hand_on(call.neurons % 6))
    with pytest.raises(effpath.UnsupportedError, match="'1' mixes the samples"):
        effpath.extract(model, x)


def test_the_check_lists_the_ops_that_a_path_could_reach(own_rules):
    model = Lambda(lambda m, x: m.fc(x.lgamma() * x.digamma().sigmoid()), fc=nn.Linear(4, 2))
    x = torch.rand(2, 4)
    (found,) = effpath.unsupported_ops(model, x)
    assert (found.layer, found.op) == ("lgamma", "lgamma")
    effpath.register_rule(found.op)(lambda call: call.hand_on(call.neurons, sign=-1))
    assert effpath.unsupported_ops(model, x) == [] and len(effpath.extract(model, x)[0].neurons("input"))
