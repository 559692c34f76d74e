"""Regression, several labels and tokens, held to one plain extraction for each path."""

import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, assert_same_synapses, lively, pairs, weighted_synapses

pytestmark = pytest.mark.filterwarnings("ignore:.*no correctly predicted")


def network(outputs):
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, outputs, bias=False))


@pytest.mark.parametrize("direction", [None, 1, -1])
def test_one_value_is_no_pair_of_classes(direction):
    model, x = nn.Linear(6, 1), torch.randn(20, 6)
    paths = effpath.extract(model, x, task="regression", direction=direction, theta=1)
    terms = (x * model.weight).detach() * (direction or 1)
    assert [path.synapses(path.layers[-1]).source.tolist() for path in paths] == [
        row.gt(0).nonzero()[:, 0].tolist() for row in terms
    ]
    assert set(paths.targets) == {0} and paths.scores == pytest.approx(model(x).detach()[:, 0].numpy())
    assert f"what {'lowered' if direction == -1 else 'raised'} output 0" in repr(paths[0])


def test_a_regression_has_a_path_for_each_output():
    model, x = network(3), torch.randn(4, 6)
    paths = effpath.extract(model, x, task="regression")
    assert paths.targets.tolist() == [0, 1, 2] * 4 and paths.ids == [i for i in range(4) for _ in range(3)]
    classes = effpath.profile(model, [(x, torch.randn(4, 3))], task="regression", progress=False)
    for k in range(3):
        expected = effpath.extract(model, x, target=k, direction=1)
        assert_same_synapses(paths[k::3], expected)
        assert classes[k].samples == 4
        assert set(pairs(classes[k], "0")) == {pair for path in expected for pair in pairs(path, "0")}


@pytest.mark.parametrize("batch_size", [None, 7])
def test_each_predicted_label_has_a_path(batch_size):
    model, x = nn.Sequential(*network(4), nn.Sigmoid()), torch.randn(20, 6)
    wanted = (model(x) > 0.5).nonzero().tolist()
    paths = effpath.extract(model, x, task="multi-label", batch_size=batch_size)
    assert [[path.id, path.target] for path in paths] == wanted
    assert_same_synapses(paths, [effpath.extract(model, x[i : i + 1], target=k)[0] for i, k in wanted])
    rows = torch.rand(20, 4) < 0.3
    asked = effpath.extract(model, x, task="multi-label", target=rows, batch_size=batch_size)
    assert [[path.id, path.target] for path in asked] == rows.nonzero().tolist()
    assert (asked.predicted >= 0).tolist() == (model(x) > 0.5)[rows].tolist()


def test_rows_of_labels_count_where_they_are_predicted(tmp_path):
    model, x = network(3), torch.randn(40, 6)
    labels = torch.rand(40, 3) < 0.6
    labels[:10] = False
    with effpath.record(model) as run:
        model(x)
        run.annotate(labels=labels)
    loader = list(zip(x.split(10), labels.float().split(10)))
    for source in [(model, loader), (run,)]:
        classes = effpath.profile(*source, progress=False)
        assert classes.task == "multi-label" and classes.seen.tolist() == labels.sum(0).tolist()
        for k in range(3):
            paths = effpath.extract(model, x[labels[:, k] & (model(x)[:, k] > 0)], target=k)
            assert classes[k].samples == len(paths)
            assert set(classes[k].weights("0")) == {weight for path in paths for weight in path.weights("0")}
    with effpath.profile(model, loader, out=tmp_path / "classes.h5", progress=False) as stored:
        assert stored == classes


def tagger():
    def forward(m, input_ids, attention_mask):
        return m.head(m.block(m.embed(input_ids), src_key_padding_mask=attention_mask == 0))

    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = lively(Lambda(forward, embed=nn.Embedding(7, 8), block=block, head=nn.Linear(8, 7)))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    return model, {"input_ids": torch.randint(7, (3, 5)), "attention_mask": mask}


def one_by_one(model, x, places, **options):
    return [effpath.extract(model, x, scores=lambda z, t=t: z[:, t], **options)[i] for i, t in places]


@pytest.mark.parametrize("against", [None, "rest"])
@pytest.mark.parametrize(
    ("task", "positions", "places"),
    [
        ("tokens", None, [(i, t) for i, span in enumerate([range(5), range(3), range(1, 5)]) for t in span]),
        ("tokens", [1, 2], [(i, t) for i in range(3) for t in (1, 2)]),
        ("tokens", [[0], [2], [4]], [(0, 0), (1, 2), (2, 4)]),
        ("tokens", torch.eye(3, 5).bool(), [(0, 0), (1, 1), (2, 2)]),
        ("next-token", None, [(0, 4), (1, 2), (2, 4)]),
        ("next-token", -2, [(0, 3), (1, 1), (2, 3)]),
    ],
)
def test_each_chosen_position_has_a_path_from_one_pass(task, positions, places, against):
    (model, x), passes = tagger(), []
    with effpath.record(model) as run, torch.no_grad():
        model(**x)
    options = {"task": task, "positions": positions, "against": against}
    with model.register_forward_hook(lambda *_: passes.append(1)):
        paths = effpath.extract(model, x, **options)
    assert len(passes) == 1 and [(path.id, path.position) for path in paths] == places
    expected = weighted_synapses(one_by_one(model, x, places, against=against))
    assert all(each[-1] for each in expected) and weighted_synapses(paths) == expected
    assert weighted_synapses(effpath.extract(run, **options)) == expected
    assert weighted_synapses(effpath.extract(model, x, batch_size=2, **options)) == expected


@pytest.mark.parametrize("task", ["tokens", "next-token"])
def test_class_paths_by_token_label(task):
    model, x = tagger()
    predicted = model(**x).argmax(2)
    wanted = predicted.masked_fill(x["attention_mask"] == 0, -100)
    wanted[0, 1], wanted[0, 2], wanted[:, -1] = -100, (wanted[0, 2] + 1) % 7, -100
    labels = wanted.roll(1, 1) if task == "next-token" else wanted
    classes = effpath.profile(model, [x | {"labels": labels}], task=task, against="rest", progress=False)
    assert classes.seen.sum() == (wanted >= 0).sum() == classes.samples.sum() + 1
    for k in wanted[wanted == predicted].unique().tolist():
        paths = one_by_one(model, x, ((wanted == k) & (predicted == k)).nonzero().tolist(), against="rest")
        assert classes[k].samples == len(paths)
        assert set(pairs(classes[k], "block.linear1")) == {
            p for path in paths for p in pairs(path, "block.linear1")
        }
    asked = effpath.extract(model, x, task=task, target=labels)
    assert asked.targets.tolist() == wanted[wanted >= 0].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ner"}, "task must be"),
        ({"positions": 1}, "positions= needs"),
        ({"task": "tokens", "positions": 5}, "Position 5"),
        ({"task": "tokens", "positions": torch.eye(3, 5)}, "mask.bool"),
        ({"task": "tokens", "positions": torch.eye(3, 4).bool()}, "shape"),
        ({"task": "tokens", "scores": lambda z: z[:, 0]}, "position, class"),
        ({"task": "regression", "rank": 2}, "no rank"),
        ({"task": "multi-label", "scores": lambda z: z[:, 0], "target": torch.full((3, 7), 2)}, "0s and 1s"),
    ],
)
def test_a_task_that_does_not_fit_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        effpath.extract(*tagger(), **options)
