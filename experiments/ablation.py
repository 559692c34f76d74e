"""Does removing a path hurt more than removing as many other units?

    python -m experiments.ablation --photos FOLDER

In each weighted layer that a path can enter, its neurons or weights are set to zero. Each control zeroes as many
in each layer: at random, the largest in magnitude, or the largest gradient × value toward the predicted logit.
For weights, the value is the weight itself.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import effpath
from experiments import benchmark, fashion
from experiments.tables import Results

MODELS = {
    "LeNet": ("lenet", 500),
    "ResNet-18": ("resnet18.a1_in1k", 24),
    "ViT-B/16": ("google/vit-base-patch16-224", 8),
}


def logits(output: object) -> Tensor:
    return getattr(output, "logits", output)


def controls(
    model: nn.Module, x: Tensor, path: effpath.SamplePath
) -> dict[tuple[str, str], dict[str, Tensor]]:
    """For each unit and control, the indices to remove from one sample's layers."""
    with effpath.record(model, layers=path.weighted_layers, gradients=True) as run:
        logits(model(x[None]))[0, path.target].backward()
    chosen: dict[tuple[str, str], dict[str, Tensor]] = {}
    for layer in path.weighted_layers:
        call, weight = run[layer], model.get_submodule(layer).weight.detach()
        units = {"weight": (weight, call.grad_parameters["weight"])}
        if layer != path.weighted_layers[-1]:  # its one critical neuron is the logit
            units["neuron"] = call.output, call.grad_output
        for unit, (value, gradient) in units.items():
            merits = {
                "random": torch.rand_like(value),
                "largest": value.abs(),
                "gradient × value": gradient * value,
            }
            for control, merit in merits.items():
                index = merit.flatten().topk(path.size(unit=unit, layer=layer), sorted=False).indices
                chosen.setdefault((unit, control), {})[layer] = index
    return chosen


def effects(model: nn.Module, images: Tensor) -> dict[str, dict[str, str]]:
    paths = effpath.extract(model, images)
    after: dict[tuple[str, str], list[Tensor]] = {}
    for x, path in zip(images, paths):
        for (unit, method), units in (
            {("neuron", "path"): path, ("weight", "path"): path} | controls(model, x, path)
        ).items():
            after.setdefault((unit, method), []).append(effpath.ablate(model, x[None], units, unit=unit)[0])
    targets, rows = torch.tensor(paths.targets), {}
    for (unit, method), found in after.items():
        scores = torch.stack(found)
        drop = torch.tensor(paths.logits) - scores[range(len(scores)), targets]
        changed = (scores.argmax(1) != targets).float().mean()
        rows.setdefault(unit, {})[method] = (
            f"{drop.mean():.2f} ± {drop.std() / len(drop) ** 0.5:.2f} ({changed:.0%})"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="an image folder; without it, only LeNet runs")
    parser.add_argument("--fashion", type=Path, default=fashion.FOLDER)
    parser.add_argument("--only", nargs="+", choices=MODELS)
    parser.add_argument("--images", type=int, help="how many, in place of each model's default")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = {}
    for title in arguments.only or (MODELS if arguments.photos else ["LeNet"]):
        name, count = MODELS[title]
        model, images = benchmark.prepare(name, arguments.images or count, arguments)
        rows |= {
            f"{title}, {len(images)} images, {unit}s": row for unit, row in effects(model, images).items()
        }
    Results(arguments.out, "ablation").table("Drop in the logit ± standard error (predictions changed)", rows)


if __name__ == "__main__":
    main()
