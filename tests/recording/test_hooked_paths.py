"""Backward hooks take every choice that ``extract`` takes, and give its paths."""

import warnings

import h5py
import pytest
import torch
from torch import nn

import effpath
from tests.helpers import Lambda, golden

pytestmark = pytest.mark.filterwarnings("ignore:.*negative logit")

LABELS = torch.arange(12) % 5


def classifier():
    return nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 5))


def recorded(model, batches, file=None, backward=True, **choices):
    with effpath.record(model, file, paths=True, **choices) as run, torch.set_grad_enabled(backward):
        for x in batches:
            out = model(**x) if isinstance(x, dict) else model(x.clone())  # a slice may round differently
            if backward:
                out.sum().backward()
    return run


CHOICES = {
    "a rank": {"rank": 3},
    "several ranks": {"rank": (1, 2)},
    "a list of one rank": {"rank": [2]},
    "a target": {"target": 4, "direction": -1},
    "a target for each": {"target": LABELS},
    "the rest": {"against": "rest", "rank": [1, 3]},
    "the runner-up": {"against": "runner-up"},
    "a contrast for each": {"target": LABELS, "against": (LABELS + 1) % 5},
    "scores": {"scores": lambda out: out[:, 1:4], "against": "rest"},
    "a hidden start": {"start": "2", "target": 6},
    "the last layers from a hidden start": {"start": "2", "select": effpath.LastLayers(2)},
    "regression": {"task": "regression"},
    "multi-label": {"task": "multi-label", "target": torch.eye(5)[LABELS] + torch.eye(5)[(LABELS + 2) % 5]},
}


@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize("choices", CHOICES.values(), ids=CHOICES)
def test_each_choice_gives_the_paths_of_extract(choices, backward, tmp_path):
    model, x = classifier(), torch.randn(12, 6)
    expected = effpath.extract(model, x, batch_size=5, **choices)
    assert expected != effpath.extract(model, x, batch_size=5), "the choice must matter"
    run = recorded(model, x.split(5), tmp_path / "run.h5" if backward else None, backward, **choices)
    assert run.paths == expected == effpath.extract(run, **choices)
    if backward:
        assert effpath.load(tmp_path / "run.h5").paths == expected


def test_a_contrast_through_a_residual_network():
    model, x, _ = golden("residual")
    run = recorded(model, [x], layers=[], against="rest")
    assert run.paths == effpath.extract(model, x, against="rest")
    assert all(len(path.neurons("input")) for path in run.paths)


def tagger():
    parts = {"embed": nn.Embedding(9, 6), "head": classifier()}
    model = Lambda(lambda m, ids, attention_mask: m.head(m.embed(ids).cumsum(1)), **parts)
    return model, {
        "ids": torch.randint(9, (3, 4)),
        "attention_mask": torch.arange(4) < torch.tensor([[4], [2], [3]]),
    }


@pytest.mark.parametrize(
    ("choices", "count"),
    [
        ({"task": "tokens"}, 9),
        ({"task": "next-token", "against": "rest"}, 3),
        ({"task": "tokens", "positions": [0, -1]}, 6),
    ],
)
def test_token_tasks_skip_padding(choices, count):
    model, x = tagger()
    run = recorded(model, [x], **choices)
    assert run.samples == 3 and len(run.paths) == count
    assert run.paths == effpath.extract(model, x, **choices) == effpath.extract(run, **choices)


def test_token_labels_of_several_lengths():
    model, x = tagger()
    labels = torch.tensor([[0, 1, 2, 3], [4, 0, -100, -100], [1, 1, 2, -100]])
    with effpath.record(model, paths=True, task="tokens") as run:
        for length in (4, 2):
            model(**{name: each[:, :length] for name, each in x.items()})
            run.annotate(labels=labels[:, :length])
    assert run.paths.labels.tolist() == [0, 1, 2, 3, 4, 0, 1, 1, 2, 0, 1, 4, 0, 1, 1]
    assert run.labels[3:].tolist() == [[0, 1, -100, -100], [4, 0, -100, -100], [1, 1, -100, -100]]


def test_targets_that_come_with_each_batch():
    model, x = classifier(), torch.randn(12, 6)
    with effpath.record(model, paths=True, against=(others := (LABELS + 1) % 5)) as run:
        for part, labels in zip(x.split(5), LABELS.split(5)):
            with run.explaining(target=labels):
                loss = model(part.clone()).sum()
            loss.backward()
    assert run.paths == effpath.extract(model, x, target=LABELS, against=others, batch_size=5)


def test_explaining_ends_with_its_block():
    model, x = classifier(), torch.randn(12, 6)
    with effpath.record(model, paths=True) as run:
        with run.explaining(target=LABELS, against="rest"):
            model(x)
        model(x)
    assert run.batches[0].paths == effpath.extract(model, x, target=LABELS, against="rest")
    assert run.batches[1].paths == effpath.extract(model, x)


def test_targets_that_do_not_fit_are_named():
    model, x = classifier(), torch.randn(12, 6)
    with pytest.raises(ValueError, match="8 targets for 10 samples"):
        recorded(model, x.split(5), target=LABELS[:8])
    with pytest.warns(UserWarning, match="12 targets for 5 samples"):
        recorded(model, [x[:5]], target=LABELS)
    with effpath.record(model, paths=True) as run:
        with pytest.raises(ValueError, match="12 targets for 5 samples"), run.explaining(target=LABELS):
            model(x[:5])
        with pytest.raises(ValueError, match="not called inside"), run.explaining(target=LABELS[:5]):
            pass


def test_negative_logits_get_one_warning_with_their_count():
    model, x = classifier(), torch.randn(12, 6)
    nn.init.constant_(model[4].bias, -9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".*their maps are empty")
        recorded(model, x.split(5), against="rest")
        assert not caught
        recorded(model, x.split(5))
    (warning,) = caught
    assert str(warning.message).startswith("12 of 12 paths") and warning.filename == __file__


def test_scores_may_call_a_layer_and_run_once_for_each_batch():
    model, calls = Lambda(lambda m, x: m.body(x), body=classifier(), probe=nn.Linear(5, 3)), []
    x = torch.randn(4, 6)
    run = recorded(model, [x], scores=lambda out: calls.append(1) or model.probe(out))
    assert len(calls) == len(run.batches) == 1
    assert (
        run.paths == effpath.extract(model, x, scores=model.probe) == effpath.extract(run, scores=model.probe)
    )


@pytest.mark.parametrize("when", ["before backward", "after backward"])
def test_annotations_lie_in_the_stored_paths(when, tmp_path):
    model = classifier()
    with effpath.record(model, tmp_path / "run.h5", paths=True, rank=(1, 2)) as run:
        loss = model(torch.randn(4, 6)).sum()
        if when == "after backward":
            loss.backward()
        run.annotate(labels=[2, 0, 1, 2])
        run.annotate(ids=list("abcd"))
    with h5py.File(tmp_path / "run.h5") as file:
        for group in ("batches/0/paths", "batches/0/paths:1:0"):
            assert file[group]["sample_label"][:].tolist() == [2, 0, 1, 2]
            assert b'"ids":["a","b","c","d"]' in file[group]["annotations"][()]
