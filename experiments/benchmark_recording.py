"""What does recording to disk cost, and does it stay flat?

    python -m experiments.benchmark_recording

Recording ResNet-18 takes turns with a forward pass plus plain h5py writing arrays of the same sizes. Both write a
new file, and neither waits for the disk. Peak memory is measured in fresh processes, at one and ten times the samples.
"""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import torchvision

import effpath
from experiments import measuring
from experiments.tables import Results

BATCH = 8


def clear(folder: Path) -> None:
    for file in folder.iterdir():
        file.unlink()


def record(model: torch.nn.Module, batches: int, file: Path) -> None:
    with effpath.record(model, file), torch.no_grad():
        for _ in range(batches):
            model(torch.randn(BATCH, 3, 224, 224))


def speed(batches: int, rounds: int, folder: Path) -> dict[str, str]:
    model = torchvision.models.resnet18().eval()
    record(model, batches, folder / "run.h5")
    sizes: list[int] = []
    with h5py.File(folder / "run.h5") as file:  # each dataset is visited once, however many names it has
        file.visititems(lambda _, item: sizes.append(item.nbytes) if isinstance(item, h5py.Dataset) else None)
    content = np.random.default_rng(0).integers(0, 256, max(sizes), np.uint8)

    def plain() -> None:
        with h5py.File(folder / "plain.h5", "w") as file, torch.no_grad():
            for part in np.array_split(np.arange(len(sizes)), batches):
                model(torch.randn(BATCH, 3, 224, 224))
                for i in part:
                    file[str(i)] = content[: sizes[i]]

    jobs = {"plain": plain, "record": lambda: record(model, batches, folder / "run.h5")}
    seconds = measuring.interleaved(jobs, rounds, before=lambda: clear(folder))
    return {
        "MB per image": f"{sum(sizes) / batches / BATCH / 1e6:.0f}",
        "forward + h5py": f"{seconds['plain']:.2f} s",
        "record": f"{seconds['record'] / seconds['plain']:.2f}×",
    }


def peak(batches: int, folder: Path) -> float:
    model = torchvision.models.resnet18().eval()
    clear(folder)
    return measuring.peak_megabytes(lambda: record(model, batches, folder / "run.h5"))


def write_rate(samples: int, batch: int, folder: Path) -> dict[str, str]:
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    rates = []
    clear(folder)
    with effpath.record(model, folder / "run.h5"), torch.no_grad():
        for tenth in torch.randn(10, samples // 10, 32):
            start = time.perf_counter()
            for x in tenth.split(batch):
                model(x)
            rates.append(len(tenth) / (time.perf_counter() - start))
    return {"second tenth": f"{rates[1]:,.0f}/s", "last tenth": f"{rates[-1] / rates[1]:.2f}×"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--samples", type=int, default=100_000, help="for the write rate")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    results = Results(arguments.out, "benchmark_recording")
    with tempfile.TemporaryDirectory(dir=arguments.out) as name:
        folder, few = Path(name), arguments.batches
        results.table(
            f"Time ({measuring.machine()})", {f"{few * BATCH} images": speed(few, arguments.rounds, folder)}
        )
        peaks = {batches: measuring.in_fresh_process(peak, batches, folder) for batches in (few, 10 * few)}
        rows = {
            f"{n * BATCH} images": {"MB": f"{mb:,.0f}", "ratio": f"{mb / peaks[few]:.2f}×"}
            for n, mb in peaks.items()
        }
        results.table("Peak memory", rows)
        rates = {f"batches of {batch}": write_rate(arguments.samples, batch, folder) for batch in (100, 4)}
        results.table(f"Samples per second while {arguments.samples:,} are recorded", rates)


if __name__ == "__main__":
    main()
