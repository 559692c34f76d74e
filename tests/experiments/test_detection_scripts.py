"""The detection experiment runs at its quick setting and keeps to its protocol, and CIFAR-10 loads."""

import re
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from experiments import cifar, fashion

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EFFPATH_EXPERIMENTS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def test_the_detector_beats_chance_and_every_table_is_written(tmp_path):
    pytest.importorskip("foolbox")
    from experiments.detect_attacks import main

    main(["--quick", "--network", "lenet", "--out", str(tmp_path)])
    tables = (tmp_path / "detection-lenet.md").read_text(encoding="utf-8")
    assert "nan" not in tables.split() and len(list(tmp_path.glob("*.png"))) == 2
    assert float(re.search(r"\| Mean \| (\S+)", tables)[1]) > 0.6
    assert (
        "| Margin, paths, circuits, neighbours |" in tables and "| Lowering the detector's score |" in tables
    )


def test_attacks_change_the_class_noise_does_not_and_both_have_their_size():
    pytest.importorskip("foolbox")
    from experiments.protocol import CLEAN, MISTAKEN, NEGATIVES, Trial

    trial = Trial.of(SimpleNamespace(network="lenet", fashion=fashion.FOLDER, quick=True, split="report"))
    images, labels = fashion.load("test")
    for name, examples in trial.sets.items():
        right = trial.model(examples.images).argmax(1) == labels[examples.sources]
        assert right.all() if name in NEGATIVES else not right.any()
        if name.endswith("/255"):
            moved = (examples.images - images[examples.sources]).flatten(1).abs().amax(1)
            np.testing.assert_allclose(moved * 255, int(name[-5]), atol=1e-3)
    assert trial.fits(CLEAN).mean() == pytest.approx(0.2, abs=0.01) and not trial.fits(MISTAKEN).any()


def test_cifar_loads_with_its_labels_and_a_network_trains_or_loads(tmp_path):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for label, name in enumerate(cifar.CLASSES):
            with archive.open(f"train/{name}/0000.jpg", "w") as file:
                Image.new("RGB", (32, 32), (25 * label, 0, 255)).save(file, "JPEG")
    images, labels = cifar.load("train", tmp_path)
    assert sorted(labels.tolist()) == list(range(10)) != labels.tolist()
    np.testing.assert_allclose(
        images.mean((2, 3)) * 255, [(25 * each, 0, 255) for each in labels.tolist()], atol=3
    )

    trained = cifar.resnet20(tmp_path, epochs=2)
    save_file(trained.state_dict(), tmp_path / "weights.safetensors")
    assert trained.bn1.num_batches_tracked == 2
    assert torch.equal(cifar.resnet20(tmp_path, tmp_path / "weights.safetensors")(images), trained(images))
