"""How do a profile's time, memory and disk grow with its samples, and what would ImageNet take?

    python -m experiments.benchmark_scale --photos FOLDER

Pretrained ResNet-18 profiles random crops of the photos. So that any folder gives any number of classes, the
model is wrapped: sample i is labelled i modulo the number of classes, and that class's score is the logit which
ResNet-18 predicts. Every sample therefore counts, with its own real path. The disk figures are rough: such a
class mixes unlike images, which overlap less than a real class's, and repeats photos, which overlap more.
"""

import argparse
import itertools
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import RandomResizedCrop

import effpath
from effpath.paths.class_files import save_counts
from effpath.paths.counts import Counts, Group
from effpath.paths.tally import Sum, Tally, stored_units
from experiments import measuring, photos
from experiments.tables import Results

IMAGENET, IMAGENET_CLASSES = 1_281_167, 1000
EVERY, FEW = ("synapse", "weight", "neuron", "channel"), ("weight", "channel")


class Crops(Dataset):
    def __init__(self, folder: Path, samples: int, classes: int) -> None:
        self.images = (photos.load(folder, 256)[0] * 255).byte()
        self.samples, self.classes = samples, classes

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, i: int) -> tuple[tuple[Tensor, int], int]:
        torch.manual_seed(i)
        image = RandomResizedCrop(224, scale=(0.4, 1))(self.images[i % len(self.images)])
        return (image / 255, i % self.classes), i % self.classes


class AlwaysRight(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            photos.Normalize(), photos.timm.create_model("resnet18.a1_in1k", pretrained=True)
        )
        self.classes = max(classes, 2)  # a single logit would stand for two classes, told apart by its sign

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        best = self.net(images).amax(1, keepdim=True)
        return torch.where(torch.arange(self.classes) == labels[:, None], best, -1e4)


class Timed:
    """A loader that notes how long it takes itself, so that cropping can be left out of the times."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader, self.seconds = loader, 0.0

    def __iter__(self) -> Iterator[Any]:
        batches, taken = iter(self.loader), []
        for _ in range(len(self.loader)):
            self.seconds += measuring.seconds(lambda: taken.append(next(batches)))
            yield taken.pop()


def forward_seconds(model: nn.Module, loader: DataLoader) -> float:
    """The plain forward pass, for one image."""
    with torch.no_grad():
        times = [measuring.seconds(partial(model, *x)) / len(y) for x, y in itertools.islice(loader, 15)]
    return statistics.median(times)


@contextmanager
def watching_disk(folder: Path) -> Iterator[list[int]]:
    """Yields a list that ends with the most bytes in `folder`. That is reached just before some file is renamed."""
    peak, replace = [0], Path.replace

    def measured(file: Path, target: Path) -> Path:
        peak[0] = max(peak[0], sum(each.stat().st_size for each in folder.rglob("*") if each.is_file()))
        return replace(file, target)

    with mock.patch.object(Path, "replace", measured):
        yield peak


def measure(
    folder: Path, samples: int, classes: int, units: tuple[str, ...], scratch: Path
) -> dict[Any, float]:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".*(the data has no sample of class|start at a negative logit)")
    model, loader = AlwaysRight(classes).eval(), DataLoader(Crops(folder, samples, classes), 8)
    effpath.profile(model, itertools.islice(loader, 3), progress=False)  # loads the kernels
    before, timed, taken = forward_seconds(model, loader), Timed(loader), []
    with tempfile.TemporaryDirectory(dir=scratch) as name, watching_disk(Path(name)) as peak:
        out = Path(name, "classes.h5")
        job = partial(effpath.profile, model, timed, units=units, out=out, progress=False)
        memory = measuring.peak_megabytes(lambda: taken.append(measuring.seconds(lambda: job().close())))
        with effpath.load(out) as counted:
            assert counted.samples.sum() == samples
        size = out.stat().st_size
        figures = {
            "seconds": (taken[0] - timed.seconds) / samples,
            "forward": (before + forward_seconds(model, loader)) / 2,
            "memory": memory,
            "file": size / 1e6,
            "compression": sum(raw for raw, _ in dataset_bytes(out).values()) / size,
            "peak disk": peak[0] / size,
        }
        with effpath.load(out) as counted:
            save_counts(AsOneClass(counted.counts), one := Path(name, "one.h5"), "error")
        return figures | {kept: counts_bytes(one, kept) for kept in (EVERY, FEW)}


class AsOneClass(Counts):
    """What the counts would be if all samples had one class. Examples, which do not grow with classes, stay out."""

    def __init__(self, counts: Counts) -> None:
        self.counts, self.header = counts, counts.header.only([0])

    def read(self, group: Group, unit: str) -> Tally:
        return Sum(self.counts.read(each, unit) for each in self.counts.header.samples).total()


def dataset_bytes(file: Path) -> dict[str, tuple[int, int]]:
    """Each dataset's size in memory, and in the file."""
    with h5py.File(file) as opened:
        opened.visit((names := []).append)
        datasets = [each for each in map(opened.get, names) if isinstance(each, h5py.Dataset)]
        return {each.name: (each.nbytes, each.id.get_storage_size()) for each in datasets}


def counts_bytes(file: Path, units: tuple[str, ...]) -> int:
    groups = tuple(f"/units/{unit}/" for unit in stored_units(units))
    return sum(stored for name, (_, stored) in dataset_bytes(file).items() if name.startswith(groups))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=120)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    results, n, k = Results(arguments.out, "benchmark_scale"), arguments.samples, arguments.classes
    every, few = (10 * n, k, EVERY), (n, k, FEW)
    settings = [(n, k, EVERY), every, few]
    found = {s: measuring.in_fresh_process(measure, arguments.photos, *s, arguments.out) for s in settings}
    rows = {
        f"{samples:,} samples, {classes} classes, {'all units' if units == EVERY else 'weights and channels'}": {
            "ms per image": f"{each['seconds'] * 1000:.0f}",
            "forward passes": f"{each['seconds'] / each['forward']:.2f}",
            "peak MB": f"{each['memory']:,.0f}",
            "file MB": f"{each['file']:,.1f}",
            "compression": f"{each['compression']:.1f}",
            "peak disk / file": f"{each['peak disk']:.2f}",
        }
        for (samples, classes, units), each in found.items()
    }
    results.table(f"Measured ({measuring.machine()})", rows)
    rows = {}
    for name, timing in [("all units", every), ("weights and channels", few)]:
        # As one class, the default 1,200 samples are about one of ImageNet's.
        gigabytes = found[every][timing[-1]] * IMAGENET_CLASSES / 1e9
        rows[name] = {
            "hours": f"{found[timing]['seconds'] * IMAGENET / 3600:.0f}",
            "file GB": f"{gigabytes:,.1f}",
            "peak disk GB": f"{2 * gigabytes:,.1f}",
        }
    results.table(f"Projected to {IMAGENET:,} images in {IMAGENET_CLASSES:,} classes", rows)


if __name__ == "__main__":
    main()
