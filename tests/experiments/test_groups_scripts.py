"""The experiments on backdoors, labels and pruning, at small settings."""

import re
import sys

import pytest
import torch

pytest.importorskip("cleanlab")
from experiments import backdoor_hunt, backdoors, comparisons, labels, pruning

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def figures(script, options, row):
        """The numbers in each printed row of that name."""
        monkeypatch.setenv("EFFPATH_EXPERIMENTS_CACHE", str(tmp_path))
        monkeypatch.setattr(sys, "argv", ["script", *options.split(), "--out", str(tmp_path)])
        script.main()
        lines = re.findall(rf"^\| {row} (.*)", capsys.readouterr().out, re.MULTILINE)
        return [list(map(float, re.findall(r"[\d.]+", line.replace(",", "")))) for line in lines]

    return figures


def test_poison_is_its_share_of_the_class_and_comes_from_other_classes():
    classes = torch.arange(170) % 2
    added = backdoors.poison(classes.view(-1, 1, 1, 1).expand(-1, 1, 9, 9).float(), classes, "patch", 0.15, 1)
    assert len(added) == 15 and added.sum((1, 2, 3)).tolist() == [8] * 15


def test_a_backdoor_takes_and_is_found(run):
    options = "--target 1 --triggers blend --shares 0.15 --steps 80 --every 30 --trusted 100 --test 200"
    outcomes, aucs, _, halves = run(backdoor_hunt, options, "blend, 15%")
    assert outcomes[1] < 20 and outcomes[3] > 80
    assert min(aucs[2:4]) > 0.8
    assert halves[0] + halves[2] <= 2


def test_flipped_labels_are_found(run):
    true = torch.arange(300) % 10
    assert (labels.flipped(true) != true).sum() == 30
    ((_, *aucs),) = run(labels, "--images 300 --epochs 1", "LeNet, unseen images")
    assert min(aucs) > 0.8


def test_pruning_by_effect_beats_chance(run):
    by_effect, random = run(pruning, "--images 30 --sets 1", "(?:Samples' circuits|Random)")
    assert sum(by_effect) > sum(random) and by_effect[0] > 90


def test_floors_hold_real_groups_and_retrained_layers_are_named(run, monkeypatch, tmp_path):
    monkeypatch.setattr(comparisons, "SIZES", [(20, 20)])
    ((index, floor, *_, told_apart),) = run(comparisons, "--classes 0 3 --draws 2 --samples 8", "20 and 20")
    assert index == pytest.approx(floor, abs=0.03) and told_apart == 100
    assert "| conv2 | conv2 |" in (tmp_path / "comparisons-LeNet.md").read_text()
