"""How do each public function's time and memory grow at ten times the samples, classes, channels or tokens?

    python -m experiments.benchmark_growth

The models are small and have random weights: a CNN, and for tokens a transformer. Only one layer of the CNN is
widened, so that a plain pass grows tenfold at most. The row `forward` shows what it does.
"""

import argparse
import ctypes
import gc
import platform
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

import effpath
from experiments import measuring
from experiments.tables import Results


class Size(NamedTuple):
    samples: int = 60
    classes: int = 3
    channels: int = 32
    tokens: int = 0
    """With none, the samples are pictures."""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, width)
        block = partial(nn.TransformerEncoderLayer, width, 2, 2 * width, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(block(), block())

    def forward(self, ids: Tensor) -> Tensor:
        return self.blocks(self.embedding(ids)).mean(1)


def model_and_samples(size: Size) -> tuple[nn.Module, Tensor]:
    """The last layer is scaled and shifted, so that the predictions are spread over the classes."""
    torch.manual_seed(0)
    body: nn.Module
    if size.tokens:
        body, x = Transformer(32), torch.randint(100, (size.samples, size.tokens))
    else:
        convolutions = [nn.Conv2d(a, b, 3) for a, b in [(3, 16), (16, size.channels), (size.channels, 32)]]
        layers = [layer for each in convolutions for layer in (each, nn.ReLU())]
        body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        x = torch.randn(size.samples, 3, 12, 12)
    model = nn.Sequential(body, head := nn.Linear(32, size.classes)).eval()
    with torch.no_grad():
        spread, mean = torch.std_mean(model(x), 0)
        head.weight /= spread[:, None]
        head.bias.copy_((head.bias - mean) / spread + 2)
    return model, x


def calls(size: Size, folder: Path) -> dict[str, Callable[[], Any]]:
    """A call of each function. What it takes from other functions is made here, outside the measurement."""
    model, x = model_and_samples(size)
    y, half, relevance = model(x).argmax(1), size.samples // 2, effpath.Relevance()
    labelled = list(zip(x.split(32), y.split(32)))
    circuits = effpath.circuits(model, x, edges=False)
    units = effpath.importance(circuits, [0]).head(8)
    paths = effpath.extract(model, x)

    def on_model(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
        return partial(function, model, *args, **options)

    def run_inside(context: Callable[..., AbstractContextManager[Any]], *args: Any, **options: Any) -> None:
        with context(model, *args, **options), torch.no_grad():
            for batch, _ in labelled:
                model(batch)

    with suppress(KeyboardInterrupt), effpath.record(model, folder / "interrupted.h5"):
        for batch, _ in labelled:
            model(batch)
        raise KeyboardInterrupt

    def on_results(found: Any) -> dict[str, Callable[[], Any]]:
        return {
            "faithfulness": on_model(effpath.faithfulness, x, found, shares=[0.1]),
            "differences": partial(effpath.differences, found[:half], found[half:]),
            "outliers": partial(effpath.outliers, found),
            "clusters": partial(effpath.clusters, found),
            "importance": partial(effpath.importance, found),
            "show": lambda: effpath.show(found[0])._repr_html_(),
        }

    def on_paths(name: str, found: effpath.SamplePaths, **options: Any) -> dict[str, Callable[[], Any]]:
        classes, file = effpath.ClassPaths.from_paths(found), folder / f"{name}.h5"
        return on_results(found) | {
            "extract": on_model(effpath.extract, x, **options),
            "profile": on_model(effpath.profile, labelled, progress=False, **options),
            "ablate": on_model(effpath.ablate, x, found),
            "compare classes": partial(effpath.compare, classes),
            "compare samples": partial(effpath.compare, classes, found),
            "compare checkpoints": partial(effpath.compare, found, found),
            "save": partial(found.save, file),
            "load": lambda: [each.size() for each in effpath.load(file)],
        }

    by_kind = {
        "paths": on_paths("paths", paths),
        "relevance": on_paths("relevance", effpath.extract(model, x, select=relevance), select=relevance),
        "circuits": on_results(circuits),
    }
    classes = effpath.ClassPaths.from_paths(paths)
    return {
        "forward": torch.no_grad()(partial(model, x)),
        "load_model": on_model(effpath.load_model),
        "load_data": lambda: list(effpath.load_data((x, y), model)),
        "circuits": on_model(effpath.circuits, x),
        "circuits with 40 edges": on_model(effpath.circuits, x, edges=40),
        "means": on_model(effpath.means, x),
        "describe": on_model(effpath.describe, units, x),
        "calibrate": on_model(effpath.calibrate, x),
        "unsupported_ops": on_model(effpath.unsupported_ops, x),
        "patch": on_model(effpath.patch, x, units),
        "steer": partial(run_inside, effpath.steer, units, scale=2),
        "choose_repair": on_model(effpath.choose_repair, x, x, units, target=0, until=0),
        "switch_off": on_model(effpath.switch_off, x, units),
        "record": partial(run_inside, effpath.record, folder / "run.h5"),
        "recover": lambda: effpath.recover(folder / "interrupted.h5").close(),
        "intervene": partial(run_inside, effpath.intervene, "0", output=torch.neg),
        "Detector": lambda: effpath.Detector(model, classes).fit(x).suspicion(x),
        **{f"{name}, {kind}": call for kind, each in by_kind.items() for name, call in each.items()},
        "report_figures": partial(effpath.report_figures, classes, paths=paths),
        "write_report": partial(
            effpath.write_report, classes, folder / "report.html", paths=paths, progress=False
        ),
        "explain": lambda: effpath.explain(model, (x, y), progress=False).save(folder / "explained.html"),
    }


def cost_of(call: Callable[[], Any]) -> Cost:
    """CPU time, and how far the resident memory rose. Freed memory is handed back first, or it would hide the rise."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    resident, start = psutil.Process().memory_info().rss / 1e6, time.process_time()
    peak = measuring.peak_megabytes(call)
    return Cost(time.process_time() - start, peak - resident)


def costs(size: Size, only: list[str] | None) -> dict[str, Cost]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, call in calls(size, Path(folder)).items():
            if not only or name.startswith(tuple(only)):
                found[name] = cost_of(call)
                gc.freeze()  # So that the next collection does not go through every imported object again.
    return found


def growth(usual: Cost, large: Cost) -> str:
    """Less than a megabyte cannot be told from noise, so it counts as one."""
    memory = max(large.megabytes, 1) / max(usual.megabytes, 1)
    return f"{large.seconds / usual.seconds:.1f}×, {memory:.1f}× ({large.megabytes:.0f} MB)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="the rows whose names start so")
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    results = Results(given.out, "benchmark_growth")
    for usual, axes in [(Size(), ["samples", "classes", "channels"]), (Size(tokens=12), ["tokens"])]:
        costs(usual._replace(samples=20), given.only)  # The first calls import modules and load kernels.
        base = costs(usual, given.only)
        rows = {name: {"usual": f"{1e3 * s:.0f} ms, {mb:.0f} MB"} for name, (s, mb) in base.items()}
        for axis in axes:
            large = usual._replace(**{axis: given.factor * getattr(usual, axis)})
            for name, cost in costs(large, given.only).items():
                rows[name][axis] = growth(base[name], cost)
        title = f"Growth of CPU time and of memory at {given.factor} times {usual} ({measuring.machine()})"
        results.table(title, rows)


if __name__ == "__main__":
    main()
