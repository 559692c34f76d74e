import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import effpath
from effpath.walk.collect import Collector
from tests.helpers import Lambda, assert_same_synapses, golden, lively


def test_recording_changes_nothing_in_training():
    model, x, _ = golden("residual")
    model = nn.Sequential(model, nn.Dropout(0.3)).train()
    twin = copy.deepcopy(model)

    def step(net):
        torch.manual_seed(1)
        out = net(x)
        out.square().sum().backward()
        return [out, torch.rand(3), *(p.grad for p in net.parameters()), *net.buffers()]

    with effpath.record(model, gradients=True, paths=True, on_backward=lambda call: None):
        recorded = step(model)
    assert all(a.equal(b) for a, b in zip(recorded, step(twin), strict=True))


def test_grad_input_is_the_calls_own_share_and_grad_output_the_total():
    model = Lambda(
        lambda m, x: m.left(h := m.stem(x)) * m.right(h),
        **{k: nn.Linear(3, 3) for k in ("stem", "left", "right")},
    )
    x = torch.randn(4, 3)
    with effpath.record(model, gradients=True) as run:
        model(x).sum().backward()
    h = model.stem(x)
    shares = model.right(h) @ model.left.weight, model.left(h) @ model.right.weight
    torch.testing.assert_close((run["left"].grad_input, run["right"].grad_input), shares)
    torch.testing.assert_close(run["stem"].grad_output, sum(shares))
    torch.testing.assert_close(run["mul"].grad_input, (model.right(h), model.left(h)))


def test_callbacks_come_once_per_call_from_output_to_input_with_everything_in_hand():
    model, x, _ = golden("residual")
    seen, events = {}, []

    def callback(call):
        events.append(call.name)
        seen[call.name] = call.input, call.output, call.grad_input, call.grad_output, call.grad_parameters

    model.stem[0].weight.register_hook(lambda _: events.append("first layer"))
    with effpath.record(model, gradients=True, on_backward=callback) as run:
        model(x).square().sum().backward()
    assert events.index("first layer") > events.index("stem.2"), "callbacks must run while backward() does"
    events.remove("first layer")
    assert events == run.names[::-1]
    for name, found in seen.items():
        call = run[name]
        torch.testing.assert_close(
            found, (call.input, call.output, call.grad_input, call.grad_output, call.grad_parameters)
        )
    assert seen["fc"][4]["weight"].equal(model.fc.weight.grad)


def test_two_batches_under_one_backward_keep_their_own_gradients():
    model, (a, b) = nn.Sequential(nn.Linear(3, 2)), torch.randn(2, 4, 3)
    with effpath.record(model, gradients=True) as run:
        (model(a) * model(b)).sum().backward()
    assert run.batches[0]["0"].grad_output.equal(model(b)) and run.batches[1]["0"].grad_output.equal(model(a))
    assert run["0"].grad_parameters["weight"].equal(model[0].weight.grad)


def test_checkpointed_layers_are_recorded_once():
    inner = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    model, x = Lambda(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=inner), torch.randn(4, 3)
    with effpath.record(model, gradients=True, paths=True) as run:
        model(x).sum().backward()
    assert len(run.batches) == 1 and run.names == ["net", "net.0", "net.1", "net.2"]
    torch.testing.assert_close(run["net.1"].grad_output, inner[2].weight.sum(0).expand(4, 5))
    assert_same_synapses(run.paths, effpath.extract(inner, x))


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: torchvision.models.resnet18(num_classes=7), 64),
        (lambda: torchvision.models.inception_v3(num_classes=7, init_weights=False), 75),
    ],
    ids=["resnet18", "inception_v3"],
)
def test_backward_hooks_select_the_paths_that_extract_does(build, size, monkeypatch):
    model, x = lively(build()), torch.randn(2, 3, size, size)
    expected, walked = effpath.extract(model, x), []
    back_to = Collector.back_to
    monkeypatch.setattr(Collector, "back_to", lambda self, step: walked.append(step) or back_to(self, step))
    with effpath.record(model, layers=[], paths=True) as run:
        loss = F.cross_entropy(model(x), torch.tensor([0, 1]))
        assert not walked
        loss.backward()
        assert len(set(walked)) > 50 and walked == sorted(walked, reverse=True), "autograd drives the walk"
    assert run.paths == expected and all(len(path.neurons("input")) for path in expected)


def test_training_mode_batch_norm_uses_the_batchs_statistics():
    model = lively(nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 3))).train()
    x, frozen = torch.randn(12, 5) + 2, copy.deepcopy(model).eval()
    with effpath.record(model, paths=True) as run:
        model(x).sum().backward()
    frozen[1].running_var, frozen[1].running_mean = torch.var_mean(model[0](x).detach(), 0, correction=0)
    assert_same_synapses(run.paths, effpath.extract(frozen, x))


@pytest.mark.parametrize("file", [None, "run.h5"])
@pytest.mark.parametrize("backward", [True, False])
def test_paths_use_the_weights_of_their_own_batch(file, backward, tmp_path):
    model, x, _ = golden("lenet")
    expected = []
    with effpath.record(model, file and tmp_path / file, paths=True) as run:
        for part in x.split(6):
            expected += effpath.extract(model, part)
            loss = model(part).sum()
            if backward:
                loss.backward()
            model.fc1.weight.data.normal_()
    assert_same_synapses(run.paths, expected)
    assert_same_synapses(effpath.extract(run), expected)
    with pytest.raises(effpath.MismatchError, match="model weights"):
        effpath.ClassPaths.from_paths(run.paths)
    assert effpath.ClassPaths.from_paths(run.paths, mixed_weights=True).samples.sum() == 16


def test_a_loss_on_a_live_output_trains_even_after_an_overwrite():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.randn(1, 5, 3)
    (expected,) = torch.autograd.grad(model[0](x).square().sum(), model[0].weight)
    with effpath.record(model) as run:
        out = model(x)
        assert run["2"].live_output is out
        run["0"].live_output.square().sum().backward()
        assert model[0].weight.grad.equal(expected)
        model(x)
        with pytest.raises(effpath.NotRecordedError, match="latest"):
            run.batches[0]["0"].live_output  # noqa: B018


def test_earlier_batches_are_let_go_without_the_collector(tmp_path):
    model, x, _ = golden("residual")
    outputs = []
    model.stem[0].register_forward_hook(lambda m, i, out: outputs.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        with effpath.record(model, tmp_path / "run.h5", gradients=True, paths=True):
            for _ in range(3):
                model(x).sum().backward()
            effpath.extract(model, x)
            assert [each() is None for each in outputs[:2] + outputs[3:]] == [True] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("fc", ["fc"]),
        ("blocks.0.relu", ["blocks.0.relu", "blocks.0.relu#2"]),
        (["blocks.0.relu#2", "blocks.1.add"], ["blocks.0.relu#2", "blocks.1.add"]),
        ("blocks.*.conv1", ["blocks.0.conv1", "blocks.1.conv1", "blocks.2.conv1"]),
        ([nn.MaxPool2d, nn.Linear], ["stem.3", "fc"]),
    ],
)
def test_layers_are_chosen_by_name_pattern_or_type(layers, names):
    model, x, _ = golden("residual")
    with effpath.record(model, layers=layers) as run:
        model(x)
    assert run.names == names
    with pytest.raises(effpath.NotRecordedError, match="lacks the op graph"):
        effpath.extract(run)


def test_wrong_names_get_the_nearest_right_ones():
    model, x, _ = golden("lenet")
    with pytest.raises(KeyError, match="'conv2'"), effpath.record(model, layers="conv22"):
        pass
    with pytest.warns(UserWarning, match="'gelu'.*'relu'"), effpath.record(model, layers="gelu"):
        model(x)
    with effpath.record(model) as run:
        model(x)
    with pytest.raises(KeyError, match="Nearest names: 'fc2'"):
        run["fc22"]
    with pytest.raises(effpath.NotRecordedError, match="without gradients=True"):
        run["fc2"].grad_output  # noqa: B018
    assert ["conv2", "Conv2d", "float32[16,", "6,", "12,", "12]"] in [
        row.split()[:6] for row in str(run).splitlines()
    ]


@pytest.mark.parametrize("file", [None, "run.h5"])
def test_samples_are_read_across_batches_of_any_size_and_length(file, tmp_path):
    model = Lambda(
        lambda m, x: m.head(m.inner(x.transpose(0, 1)).mean(0)), inner=nn.Linear(3, 4), head=nn.Linear(4, 2)
    )
    batches = [torch.randn(2, 5, 3), torch.randn(1, 5, 3), torch.randn(4, 7, 3)]
    with effpath.record(model, file and tmp_path / file) as run:
        for i, x in enumerate(batches):
            model(x)
            run.annotate(labels=[i % 2] * len(x), class_names=["no", "yes"])
            run.annotate(
                tokens=[list("abcdefg"[: x.shape[1]])] * len(x),
                thumbnails=np.full((len(x), 2, 3), i, np.uint8),
            )
    scores = torch.cat([model(x) for x in batches])
    assert run["head"].output.equal(scores) and run["head"][[6, 0, 1]].output.equal(scores[[6, 0, 1]])
    assert run["inner"][1:3].input.equal(torch.cat(batches[:2])[1:].transpose(0, 1))
    assert run["inner"][-1].input.equal(batches[2][-1])
    with pytest.raises(ValueError, match="differs in shape between batches"):
        run["inner"].input  # noqa: B018
    paths = effpath.extract(run)
    assert paths.labels.tolist() == run.labels.tolist() == [
        0,
        0,
        1,
        0,
        0,
        0,
        0,
    ] and paths.ids == run.ids == list(range(7))
    assert (
        paths.class_names == ("no", "yes")
        and paths[6].tokens[-1] == "g"
        and paths[6].thumbnail.tolist() == [[2] * 3] * 2
    )


def test_last_layers_records_only_what_they_need(tmp_path):
    model, x, _ = golden("residual")
    select = effpath.LastLayers(2)
    with effpath.record(model, tmp_path / "run.h5", select=select, paths=True) as run:
        model(x)
    assert "blocks.2.conv2" in run and "blocks.2.conv1" not in run
    assert run.paths == effpath.extract(run, select=select) == effpath.extract(model, x, select=select)
    with pytest.raises(effpath.NotRecordedError, match="last layers"):
        effpath.extract(run)


def test_interventions_reach_the_recording_and_the_path():
    model, x, _ = golden("lenet")
    mask = torch.rand(120) < 0.5
    with effpath.intervene(model, "fc1", output=lambda out: out * mask), effpath.record(model) as run:
        out, paths = model(x), effpath.extract(model, x)
    assert run["fc1"].output.equal(model.fc1(run["fc1"].input) * mask) and not out.equal(model(x))
    model.fc1.weight.data[~mask], model.fc1.bias.data[~mask] = 0, 0
    torch.testing.assert_close(out, model(x))
    assert_same_synapses(paths, effpath.extract(model, x))


def test_interventions_on_functions_and_on_one_branchs_gradient():
    model, x = Lambda(lambda m, x: m.fc(x) + x, fc=nn.Linear(3, 3)), torch.randn(2, 3, requires_grad=True)
    with effpath.intervene(model, "add", input=lambda pair: (pair[0], 2 * pair[1])):
        found = model(x)
    assert found.equal(model.fc(x) + 2 * x)
    with effpath.intervene(model, "fc", grad_input=torch.full((3,), 4.0)):
        model(x).sum().backward()
    assert x.grad.equal(torch.full((2, 3), 5.0))
    with (
        pytest.raises(ValueError, match="'fc' needs no gradient"),
        effpath.intervene(model, "fc", grad_input=torch.neg),
    ):
        model(x.detach())


def test_a_copy_made_inside_the_block_is_not_recorded():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    with effpath.record(model, paths=True) as run:
        out = model(x)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert all(each(x).equal(out) for each in copies)
    assert len(run.batches) == 1 and effpath.extract(copies[1], x) == run.paths


def test_a_finished_run_frees_its_graph_without_the_collector():
    model, x, _ = golden("residual")
    gc.disable()
    try:
        with effpath.record(model, gradients=True, paths=True) as run:
            model(x).sum().backward()
        storage, whole = weakref.ref(run["stem.0"].live_output.untyped_storage()), weakref.ref(run)
        assert storage() is not None
        del run
        assert storage() is None and whole() is None
    finally:
        gc.enable()
