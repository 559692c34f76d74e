"""The benchmarks of ``profile`` and of the report command, on a tiny network."""

import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import effpath

pytest.importorskip("timm")
pytest.importorskip("matplotlib")
from experiments import benchmark_report, benchmark_scale, benchmark_waiting, measuring, photos
from tests.sources import tiny

pytestmark = pytest.mark.slow


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)):
        (tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / str(number % 2) / f"{number}.png")
    monkeypatch.setattr(sys, "argv", ["", "--photos", str(tmp_path / "photos"), "--out", str(tmp_path)])
    return tmp_path


@pytest.mark.filterwarnings("ignore:.*negative logit")
def test_the_projection_uses_the_size_of_one_class_of_all_samples(folder, monkeypatch, capsys):
    monkeypatch.setattr(photos.timm, "create_model", lambda *_, **__: network())
    monkeypatch.setattr(measuring, "in_fresh_process", lambda function, *args: function(*args))
    sys.argv += ["--samples", "2", "--classes", "2"]
    benchmark_scale.main()
    assert re.search(r"20 samples, 2 classes, all units \|(.*\n)+\| all units \| \d", capsys.readouterr().out)

    x = torch.rand(8, 3, 32, 32)
    paths = effpath.extract(network(), x, against="rest")
    halves, whole = (effpath.ClassPaths.from_paths(paths, groups) for groups in ([0, 1] * 4, [0] * 8))
    for found, expected in zip(
        benchmark_scale.AsOneClass(halves.counts).read(0, "neuron"), whole.counts.read(0, "neuron")
    ):
        np.testing.assert_array_equal(found, expected)


def test_both_reports_are_timed(capsys):
    sys.argv += ["--model", f"{__file__}:network"]
    benchmark_report.main()
    assert re.search(
        r"4 photos.*\| report --brief \| \d.*\| report \| \d", capsys.readouterr().out, re.DOTALL
    )


def test_a_text_report_and_a_prompt_are_timed(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    tiny.saved(*tiny.gpt2("GPT2ForSequenceClassification", pad_token_id=0), "classifier")
    tokenizer = tiny.gpt2()[1]
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("classifier")
    sys.argv[1:3] = [
        "--classifier",
        "classifier",
        "--language-model",
        "model",
        "--against",
        "R",
        "--rounds",
        "1",
    ]
    benchmark_waiting.main()
    assert re.search(r"64 reviews \| \d.*one prompt \| \d", capsys.readouterr().out, re.DOTALL)
