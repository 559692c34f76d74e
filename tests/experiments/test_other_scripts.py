"""The benchmarks, the class-path and ablation experiments, and the examples, at small settings."""

import importlib
import re
import runpy
import sys

import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import effpath

pytestmark = pytest.mark.slow


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "any").mkdir(parents=True)
    for name in ("china.jpg", "flower.jpg"):
        Image.fromarray(load_sample_image(name)).save(tmp_path / "photos" / "any" / name)
    return tmp_path / "photos"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def script(name, *args):
        example = name.startswith("example")
        monkeypatch.setattr(
            sys, "argv", [name, *map(str, args), *([] if example else ["--out", str(tmp_path)])]
        )
        if example:
            runpy.run_module(f"experiments.{name}", run_name="__main__")
        else:
            importlib.import_module(f"experiments.{name}").main()
        return capsys.readouterr().out

    return script


def test_class_paths_match_an_independent_trial(run):
    """A separate implementation found a density of 16%, and Jaccard indices from 0.17 to 0.49."""
    printed = run("class_paths", "--images", 20_000)
    assert round(float(re.search(r"overall \| ([\d.]+)%", printed)[1])) == 16
    assert "from 0.17 to 0.49" in printed


def test_the_benchmarks_run(run):
    assert re.search(r"LeNet \| 1000 .*\d× \| [\d.]+×", run("benchmark", "--rounds", 1))
    assert "batches of 4" in run("benchmark_recording", "--batches", 1, "--rounds", 1, "--samples", 1000)


def test_on_vit_the_path_matters_more_than_random_neurons(run, photos):
    """Two photos and one random draw show which is larger. The experiment itself measures by how much."""
    printed = run("ablation", "--photos", photos, "--only", "ViT-B/16", "--images", 2)
    path, random = map(float, re.search(r"neurons \| (\S+) .*?\| (\S+) ", printed).groups())
    assert path > 2 * abs(random)


def test_the_example_of_entities_runs_a_pretrained_model_unedited(run):
    printed = run("example_entities")
    assert "Darwin: I-PER rather than the rest" in printed and "Darwin: B-LOC rather than the rest" in printed


def test_growth_has_a_row_for_each_public_function_that_takes_a_job(tmp_path):
    growth = pytest.importorskip("experiments.benchmark_growth")
    rows = {re.match(r"\w+", name)[0] for name in growth.calls(growth.Size(samples=20), tmp_path)}
    assert {name for name in effpath.__all__ if name.islower()} - rows <= {"register_rule", "__version__"}
