"""What do circuits cost, as a multiple of a plain forward and backward pass?

    python -m experiments.circuits_cost --photos FOLDER

The plain pass is a training step's, with the weights' gradients. Captum's gradient × activation runs on the same
layers, and is summed over each channel. Each model runs in a process of its own, in which the jobs take turns.
Times are medians of the CPU time on one thread, after a round to warm up.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from captum.attr import LayerGradientXActivation
from torch import Tensor

import effpath
from experiments import benchmark, circuits_ioi, measuring
from experiments.tables import Results

MODELS = {"ResNet-50": ("resnet50.a1_in1k", 8), "GPT-2": (circuits_ioi.NAME, 16)}


def jobs(title: str, options: argparse.Namespace) -> dict[str, Any]:
    name, batch = MODELS[title]
    model, x = benchmark.prepare(name, batch, options)
    task = circuits_ioi.prompts(batch, 0) if title == "GPT-2" else {"x": x, "baseline": x.flip(0)}
    x, baseline = task["x"], task.pop("baseline")
    circuits = partial(effpath.circuits, model, **task)
    found = circuits(reference=baseline, edges=False)
    layers = [model.get_submodule(each.name) for each in found.units if each.kind == "channel"]
    target = torch.tensor(found.targets)

    def logits(x: Tensor) -> Tensor:
        return task.get("scores", lambda output: output)(model(x))

    def plain() -> None:
        logits(x).gather(1, target[:, None]).sum().backward()
        model.zero_grad()

    def captum() -> None:
        for each in LayerGradientXActivation(logits, layers).attribute(x, target):
            each.detach().sum((2, 3) if each.ndim == 4 else 1)

    return {
        "plain pass": plain,
        "Captum": captum,
        "effects": partial(circuits, edges=False),
        "effects, stored means": partial(circuits, reference=found.reference, edges=False),
        "effects, baseline": partial(circuits, baseline=baseline, edges=False),
        "default": circuits,
        "edges": partial(
            circuits, **{"baseline": baseline, "edges": True} if title == "GPT-2" else {"edges": 50}
        ),
    }


def times(title: str, options: argparse.Namespace) -> dict[str, str]:
    turns = jobs(title, options)
    rounds = [[circuits_ioi.cpu_seconds(job) for job in turns.values()] for _ in range(1 + options.rounds)]
    found = dict(zip(turns, map(statistics.median, zip(*rounds[1:]))))
    plain = found.pop("plain pass")
    return {"plain pass": f"{plain:.2f} s"} | {name: f"{time / plain:.2f}×" for name, time in found.items()}


def edges(title: str, options: argparse.Namespace) -> dict[str, str]:
    job, found = jobs(title, options)["edges"], []
    peak = measuring.peak_megabytes(lambda: found.append(job()))
    return {
        "edges of a sample": f"{len(found[0][0].table('edges')['effect']):,}",
        "peak memory": f"{peak / 1e3:.1f} GB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="an image folder; without it, only GPT-2 runs")
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    rows = {
        title: measuring.in_fresh_process(times, title, options)
        | measuring.in_fresh_process(edges, title, options)
        for title in ([options.only] if options.only else MODELS if options.photos else ["GPT-2"])
    }
    Results(options.out, "circuits-cost").table(f"CPU time on one thread, torch {torch.__version__}", rows)


if __name__ == "__main__":
    main()
