"""The ways in which hand-written hooks go wrong, each with its right result."""

import copy
import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, golden, has_hooks, pairs


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize("shape", [(3, 2), (1, 3, 2)])
def test_an_in_place_relu_spoils_nothing(shape):
    model, x, weights = (
        nn.Sequential(nn.Linear(2, 4), nn.ReLU(inplace=True)),
        torch.randn(shape),
        torch.randn(4),
    )
    with effpath.record(model, gradients=True) as run:
        (model(x) * weights).sum().backward()
    before = model[0](x).detach()
    assert (before < 0).any()
    assert run["0"].output.equal(before) and run["1"].input.equal(before)
    assert run["1"].output.equal(before.relu())
    assert run["1"].grad_output.equal(weights.expand_as(before))
    through = weights * (before > 0)
    assert run["1"].grad_input.equal(through) and run["0"].grad_output.equal(through)
    torch.testing.assert_close(run["0"].grad_input, through @ model[0].weight)


@pytest.mark.parametrize("shape", [(3, 2), (1, 3, 2)])
@pytest.mark.parametrize("part", [slice(None), slice(1, 3)])
def test_a_view_changed_through_an_alias(shape, part):
    def change(_, x):
        x[..., part].mul_(3).add_(1)
        return x

    model, x = nn.Sequential(nn.Linear(2, 4), Lambda(change), nn.Linear(4, 2)), torch.randn(shape)
    with effpath.record(model, gradients=True) as run:
        model(x).square().sum().backward()
    before = model[0](x)
    after = change(None, before.clone())
    expected = torch.autograd.grad(model[2](after).square().sum(), [before, after])
    assert run["0"].output.equal(before) and run["1"].input.equal(before) and run["1"].output.equal(after)
    torch.testing.assert_close((run["0"].grad_output, run["1"].grad_output), expected)
    torch.testing.assert_close(run["1"].grad_input, expected[0])


def test_one_module_called_twice_at_two_sizes():
    model = Lambda(lambda m, x: m.conv(F.avg_pool2d(m.conv(x), 2)), conv=nn.Conv2d(2, 2, 3, padding=1))
    x = torch.randn(2, 2, 8, 8)
    with effpath.record(model, gradients=True) as run:
        model(x).square().sum().backward()
    first = model.conv(x)
    second = model.conv(pooled := F.avg_pool2d(first, 2))
    expected = torch.autograd.grad(second.square().sum(), [first, pooled, second, model.conv.weight])
    assert run["conv"].output.equal(first) and run["conv#2"].output.equal(second)
    found = run["conv"].grad_output, run["conv#2"].grad_input, run["conv#2"].grad_output
    torch.testing.assert_close((*found, run["conv#2"].grad_parameters["weight"]), expected)
    assert run["conv"].grad_parameters["weight"].equal(expected[3])


def test_unregistered_modules_functions_and_skips_are_on_the_path():
    model = Lambda(
        lambda m, x: m.head(nn.Tanh()(m.fc(x)) + F.relu(x)), fc=nn.Linear(4, 4), head=nn.Linear(4, 2)
    )
    x = torch.randn(20, 4)
    paths = effpath.extract(model, x, theta=1)
    assert paths[0].layers == ["input", "fc", "tanh", "relu", "add", "head"]
    assert all(any(len(path.neurons(layer)) for path in paths) for layer in paths[0].layers)
    with effpath.record(model) as run:
        model(x)
    assert run["add"].output.equal(model.fc(x).tanh() + x.relu())


def test_the_branch_that_ran_is_traced():
    def forward(m, x, flip=False):
        return (m.a if bool(x.sum() > 0) != flip else m.b)(x)

    model, x = Lambda(forward, a=nn.Linear(4, 2), b=nn.Linear(4, 2)), torch.rand(2, 4)
    ran = [effpath.extract(model, each)[0].weighted_layers for each in (x, -x, {"x": x, "flip": True})]
    assert ran == [["a"], ["b"], ["b"]]


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extra: dict


def test_structures_and_keywords_keep_their_shape_and_gradients(tmp_path):
    pair = Lambda(lambda m, a, *, b, scale: (a * scale, {"product": a * b}))
    model = Lambda(lambda m, a, b: Result(*m.pair(a, b=b, scale=2)), pair=pair)
    a, b = torch.randn(3, 2), torch.randn(3, 2)
    with effpath.record(model, tmp_path / "run.h5", layers=["", "pair"], gradients=True) as run:
        out = model(a, b=b)
        (out.logits.sum() + out.extra["product"].sum()).backward()
    assert isinstance(run[""].output, Result)
    for each in (run, effpath.load(tmp_path / "run.h5")):
        call = each["pair"]
        assert call.input[0].equal(a) and call.input["b"].equal(b) and call.input["scale"] == 2
        assert call.grad_input[0].equal(2 + b) and call.grad_input["b"].equal(a)
        assert isinstance(call.output, tuple) and call.output[1]["product"].equal(a * b)
        assert call.grad_output[1]["product"].equal(torch.ones(3, 2))
        assert each[""].output.logits.equal(2 * a) and each[""].grad_output.logits.equal(torch.ones(3, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_paths_work_and_gradients_say_why_not(mode):
    model, x = mlp(), torch.randn(5, 4)
    expected = effpath.extract(model, x)
    with mode(), effpath.record(model, gradients=True, paths=True) as run:
        assert effpath.extract(model, x.clone()) == expected
        model(x.clone())
    assert len(run.batches) == 1 and run.paths == expected
    for field in ("grad_input", "grad_output", "grad_parameters"):
        with pytest.raises(effpath.NotRecordedError, match="'0'.*no_grad or inference_mode"):
            getattr(run["0"], field)


def test_frozen_layers_have_gradients_but_their_parameters_say_why_not():
    model, x = mlp().requires_grad_(False), torch.randn(5, 4)
    with effpath.record(model, gradients=True) as run:
        model(x).sum().backward()
    torch.testing.assert_close(run["0"].grad_input, torch.func.grad(lambda x: model(x).sum())(x))
    assert not x.requires_grad
    with pytest.raises(effpath.NotRecordedError, match="frozen"):
        run["0"].grad_parameters  # noqa: B018


def test_the_hooks_path_passes_a_frozen_backbone():
    model, x, _ = golden("residual")
    model.requires_grad_(False).fc.requires_grad_(True)
    with effpath.record(model, paths=True) as run:
        model(x).sum().backward()
    assert all(len(path.neurons("input")) for path in run.paths)
    assert run.paths == effpath.extract(model, x)


def test_a_batch_of_one_that_loses_its_axis():
    model, x = Lambda(lambda m, x: m.net(x.view(-1)), net=mlp()), torch.randn(1, 2, 2)
    paths = effpath.extract(model, x)
    assert len(paths) == 1
    assert_same_synapses(paths, effpath.extract(model.net, x.view(1, 4)))


@pytest.mark.parametrize("swap", [lambda p, w: setattr(p, "data", w.clone()), lambda p, w: p.data.copy_(w)])
def test_a_hook_that_swaps_the_weights(swap, tmp_path):
    model, x = mlp(), torch.randn(6, 4)
    original, other = model[0].weight.detach().clone(), copy.deepcopy(model)
    other[0].weight.data = torch.randn(8, 4)
    model[0].register_forward_pre_hook(lambda m, _: _swap(swap, m, other[0].weight.data))
    model[0].register_forward_hook(lambda m, *_: _swap(swap, m, original))
    with effpath.record(model, tmp_path / "run.h5") as run, torch.no_grad():
        model(x)
    for paths in (effpath.extract(model, x), effpath.extract(run)):
        assert_same_synapses(paths, effpath.extract(other, x))
    assert model[0].weight.equal(original)


def _swap(swap, module, weights):
    swap(module.weight, weights)


def test_a_layer_in_another_thread_is_refused():
    errors = []

    def forward(m, x):
        def work():
            try:
                m.side(x)
            except Exception as error:
                errors.append(error)

        (thread := threading.Thread(target=work)).start()
        thread.join()
        return m.main(x)

    model = Lambda(forward, side=nn.Linear(4, 2), main=nn.Linear(4, 2))
    with pytest.raises(effpath.UnsupportedError, match="'side' runs in another thread"):
        effpath.extract(model, torch.randn(2, 4))
    assert len(errors) == 1 and not has_hooks(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, "autocast"])
def test_other_precisions_give_paths_and_the_same_bits_back(dtype, tmp_path):
    model, x, _ = golden("residual")
    exact = effpath.extract(model, x)
    if dtype != "autocast":
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        expected, live = model.stem[0](x), effpath.extract(model, x)
        with effpath.record(model, tmp_path / "run.h5", gradients=True, paths=True):
            model(x).sum().backward()
    run = effpath.load(tmp_path / "run.h5")
    assert run["stem.0"].output.dtype == run["stem.0"].grad_output.dtype == expected.dtype != torch.float32
    assert run["stem.0"].output.equal(expected)
    assert run.paths == live == effpath.extract(run)
    assert sum(pairs(a, "fc") == pairs(b, "fc") for a, b in zip(live, exact)) >= 14


@pytest.mark.parametrize("wrapper", ["compile", "compile in place", "DataParallel", "DDP"])
def test_wrappers_give_the_inner_models_names_and_results(wrapper, request):
    model, x = mlp(), torch.randn(5, 4)
    expected, wrapped = effpath.extract(model, x), model
    if wrapper == "compile":
        wrapped = torch.compile(model, backend="eager")
    elif wrapper == "compile in place":
        model.compile(backend="eager")
    elif wrapper == "DataParallel":
        wrapped = nn.DataParallel(model)
    else:
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        request.addfinalizer(torch.distributed.destroy_process_group)
        wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(x).sum().backward()
    with effpath.record(wrapped, gradients=True, paths=True) as run:
        wrapped(x).sum().backward()
    assert run.names == ["0", "1", "2"] and run["2"].grad_output.equal(torch.ones(5, 3))
    assert run.paths == expected == effpath.extract(wrapped, x)


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_nothing_behind(fault):
    def maybe_fail(_, x):
        if len(x) == 1:
            raise fault
        return x

    model, x = nn.Sequential(mlp(), Lambda(maybe_fail)), torch.randn(5, 4)
    expected = effpath.extract(model, x)
    with pytest.raises(fault):
        effpath.extract(model, x[:1])
    with pytest.raises(fault), effpath.record(model, gradients=True):
        model(x[:1])
    assert not has_hooks(model) and model.training
    with effpath.record(model, paths=True) as run:
        with pytest.raises(fault):
            model(x[:1])
        model(x)
    assert run.paths == expected == effpath.extract(model, x) and not has_hooks(model)


def test_an_exception_in_a_callback_leaves_nothing_behind():
    model, x = mlp(), torch.randn(5, 4)
    with pytest.raises(ZeroDivisionError), effpath.record(model, on_backward=lambda call: 1 / 0):
        loss = model(x).sum()
        loss.backward(retain_graph=True)
    assert not has_hooks(model)
    model.zero_grad()
    loss.backward()
    assert model[2].bias.grad.equal(torch.full((3,), 5.0))


def test_a_model_in_training_mode_is_left_as_it_was():
    model, x, _ = golden("residual")
    expected = effpath.extract(model, x)
    model.train().stem.eval()
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    assert effpath.extract(model, x) == expected
    with pytest.warns(UserWarning, match="no correctly predicted"):
        effpath.profile(model, [(x, expected.predicted)], progress=False)
    assert [m.training for m in model.modules()] == modes
    assert all(state[key].equal(value) for key, value in model.state_dict().items())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_transformer_encoder_with_a_padding_mask(mode, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    parts = {"encoder": nn.TransformerEncoder(layer, 2), "head": nn.Linear(8, 3)}
    model = Lambda(lambda m, x, mask: m.head(m.encoder(x, src_key_padding_mask=mask)[:, 0]), **parts).eval()
    x, mask = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [3], [2]])
    with mode(), effpath.record(model, tmp_path / "run.h5", gradients=True, paths=True) as run:
        if (out := model(x, mask)).requires_grad:
            out.sum().backward()
    assert run.paths == effpath.extract(model, (x, mask), theta=0.5) == effpath.extract(run)
    assert all(
        path.input_map().any() and not path.input_map()[mask[i]].any() for i, path in enumerate(run.paths)
    )
    if out.requires_grad:
        attention = model.encoder.layers[0].self_attn
        found = run["encoder.layers.0.self_attn"].grad_parameters
        torch.testing.assert_close(found, {name: each.grad for name, each in attention.named_parameters()})
