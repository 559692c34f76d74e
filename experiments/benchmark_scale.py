"""How do a profile's time, memory and disk grow with samples and classes, and what would ImageNet take?

    python -m experiments.benchmark_scale --photos FOLDER

Pretrained ResNet-18 profiles random crops of the photos. So that any folder gives any number of classes, the
model is wrapped: sample i is labelled i modulo the number of classes, and that class's score is the logit which
ResNet-18 predicts. Every sample therefore counts, with its own real path. The disk figures are rough: such a
class mixes unlike images, which overlap less than a real class's, and repeats photos, which overlap more.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import RandomResizedCrop

import effpath
from experiments import measuring, photos
from experiments.results import Results

IMAGENET, IMAGENET_CLASSES = 1_281_167, 1000


class Crops(Dataset):
    def __init__(self, folder: Path, samples: int, classes: int) -> None:
        self.images = (photos.load(folder, 256)[0] * 255).byte()
        self.samples, self.classes = samples, classes

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, i: int) -> tuple[tuple[Tensor, int], int]:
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


def measure(folder: Path, samples: int, classes: int, units: tuple[str, ...], out: Path) -> dict[str, float]:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".*the data has no sample of class")
    model, loader = AlwaysRight(classes), DataLoader(Crops(folder, samples, classes), 8)
    effpath.profile(model, [next(iter(loader))], progress=False)  # loads the kernels
    found = {}

    def job() -> None:
        options = {"units": units, "out": out, "if_exists": "replace", "progress": False}
        found["seconds"] = measuring.seconds(lambda: effpath.profile(model, loader, **options))

    memory = measuring.peak_megabytes(job)
    with effpath.load(out) as counted:
        assert counted.samples.sum() == samples
    return {"memory": memory, "disk": out.stat().st_size / 1e6} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=120)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    results, n, k = Results(arguments.out, "benchmark_scale"), arguments.samples, arguments.classes
    every, few = ("synapse", "weight", "neuron", "channel"), ("weight", "channel")
    settings = [
        (n, k, every),
        (10 * n, k, every),
        (10 * n, 10 * k, every),
        (10 * n, 1, every),
        (10 * n, 1, few),
    ]
    with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
        found = {
            s: measuring.in_fresh_process(measure, arguments.photos, *s, Path(folder) / "classes.h5")
            for s in settings
        }
    rows = {
        f"{samples:,} samples, {classes} classes, {'all units' if units == every else 'weights and channels'}": {
            "ms per image": f"{each['seconds'] / samples * 1000:.0f}",
            "peak MB": f"{each['memory']:,.0f}",
            "file MB": f"{each['disk']:,.0f}",
        }
        for (samples, classes, units), each in found.items()
    }
    results.table(f"Measured ({measuring.machine()})", rows)
    scale = IMAGENET / (10 * n)  # one class of the default 1,200 samples is about one of ImageNet's
    rows = {
        ", ".join(units): {
            "hours": f"{found[10 * n, 1, units]['seconds'] * scale / 3600:.0f}",
            "peak GB": f"{found[10 * n, 1, units]['memory'] / 1000:.1f}",
            "file GB": f"{found[10 * n, 1, units]['disk'] * scale / 1000:,.0f}",
        }
        for units in (every, few)
    }
    results.table(f"Projected to {IMAGENET:,} images in {IMAGENET_CLASSES:,} classes", rows)


if __name__ == "__main__":
    main()
