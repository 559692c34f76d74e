"""Which channels decide ResNet-20's predictions on CIFAR-10?

    python -m experiments.circuits_cifar --cifar FOLDER --weights FILE

Each method ranks the 688 channels for each test image. The first few are then replaced by their means over 1,000
training images. Captum's methods explain the same log odds as the circuits do, and are summed over each channel.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from captum.attr import LayerConductance, LayerGradientXActivation
from torch import Tensor, nn

import effpath
from experiments import cifar
from experiments.tables import Results

SHARES = (0.005, 0.01, 0.02, 0.05)
PATCHED = 4
"""For how many images each channel is replaced on its own."""


def log_odds(model: nn.Module, x: Tensor) -> Tensor:
    logits = model(x)
    others = logits[:, None].masked_fill(torch.eye(logits.shape[1], dtype=torch.bool), -torch.inf)
    return logits - others.logsumexp(2)


def captum_rankings(
    model: nn.Module, x: Tensor, found: effpath.Circuits, blank: Tensor | None
) -> dict[str, Tensor]:
    """Conductance is measured only if there is a `blank` input for it to start from."""
    layers, score = [model.get_submodule(name) for name in found.layers], partial(log_odds, model)
    target = torch.tensor(found.targets)
    by_layer = {"Captum, gradient × activation": LayerGradientXActivation(score, layers).attribute(x, target)}
    if blank is not None:
        by_layer["Captum, conductance in 8 steps"] = (
            LayerConductance(score, each).attribute(
                x, blank, target, n_steps=8, internal_batch_size=2 * len(x)
            )
            for each in layers
        )
    return {
        name: torch.cat([each.detach().sum((2, 3)) for each in maps], 1) for name, maps in by_layer.items()
    }


def changed(model: nn.Module, x: Tensor, found: effpath.Circuits, merit: Tensor, share: float) -> float:
    first = merit.argsort(1, descending=True).argsort(1) < round(share * merit.shape[1])
    each = [dict(zip(found.layers, row.split([layer.size for layer in found.units]))) for row in first]
    return float(
        (effpath.patch(model, x, each, reference=found.reference).argmax(1).numpy() != found.predicted).mean()
    )


def row(values: np.ndarray) -> dict[str, str]:
    return {f"{share:.1%}": f"{value:.0%}" for share, value in zip(SHARES, values)}


def rankings(
    model: nn.Module, x: Tensor, found: effpath.Circuits, blank: Tensor | None
) -> dict[str, dict[str, str]]:
    measure = partial(effpath.faithfulness, model, x, reference=found.reference, shares=SHARES)
    curves = measure(found).replaced
    rows = {"Effect": curves["ranked"].changed}
    for name, merit in captum_rankings(model, x, found, blank).items():
        rows[name] = np.array([changed(model, x, found, merit, share) for share in SHARES])
    rows["Path"] = measure(effpath.extract(model, x, direction=1)).replaced["ranked"].changed
    rows["Path against the rest"] = (
        measure(effpath.extract(model, x, against="rest")).replaced["ranked"].changed
    )
    rows |= {"Effect for a wrong class": curves["wrong class"].changed, "Random": curves["random"].changed}
    return {name: row(values) for name, values in rows.items()}


def thetas(model: nn.Module, x: Tensor, found: effpath.Circuits) -> dict[str, dict[str, str]]:
    def measured(explanation: object) -> dict[str, str]:
        result = effpath.faithfulness(
            model, x, explanation, reference=found.reference, shares=(0.01, 0.1, 0.5)
        )
        cells = {"changed, 1% replaced": result.replaced["ranked"].changed[0]}
        for number in (1, 2):
            kept = f"{result.shares[number]:.0%} kept"
            cells[f"same class, {kept}"] = result.kept["ranked"].aimed[number]
            cells[f"wrong class, {kept}"] = result.kept["wrong class"].aimed[number]
        return {name: f"{value:.0%}" for name, value in cells.items()}

    rows = {}
    for theta in (0.1, 0.3, 0.5, 0.7, 0.9):
        paths = effpath.extract(model, x, theta=theta, against="rest")
        rows[f"Path, θ = {theta}"] = {
            "synapses": f"{np.mean([each.size() for each in paths]):,.0f}"
        } | measured(paths)
    return rows | {"Effect": {"synapses": ""} | measured(found)}


def steps(model: nn.Module, x: Tensor, found: effpath.Circuits) -> dict[str, dict[str, str]]:
    """How well effects foretell what each channel's replacement by its mean really costs."""
    units, lost = [{layer: [i]} for layer, i in zip(found.units.layers, found.units.indices)], []
    for image, circuit in zip(x[:PATCHED], found):
        after = effpath.patch(model, image.repeat(len(units), 1, 1, 1), units, reference=found.reference)
        lost.append(circuit.score - log_odds(nn.Identity(), after)[:, circuit.target].numpy())
    rows = {}
    for count in (1, 5):
        effects = effpath.circuits(model, x, reference=found.reference, steps=count, edges=False).array
        correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(effects, lost)]
        rows[f"steps={count}"] = {
            f"correlation with real patching, {len(lost)} images": f"{np.mean(correlations):.2f}",
            "changed, 1% replaced": f"{changed(model, x, found, torch.from_numpy(effects), 0.01):.0%}",
        }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cifar.add_options(parser, required=True)
    parser.add_argument("--images", type=int, default=100, help="half of them serve for θ and steps")
    parser.add_argument("--conductance", action="store_true", help="add it, at 170 passes over the images")
    parser.add_argument("--only", choices=("rankings", "theta", "steps"))
    parser.add_argument("--out", type=Path, default=Path("experiments/out"))
    options = parser.parse_args()
    model, train = (
        cifar.resnet20(options.cifar, options.weights),
        cifar.load("train", options.cifar)[0][:1000],
    )
    x = cifar.load("test", options.cifar)[0][: options.images]
    found, half = effpath.circuits(model, x, reference=train, edges=False), len(x) // 2
    results = Results(options.out, "circuits-cifar")
    if options.only in (None, "rankings"):
        blank = train.mean((0, 2, 3), keepdim=True).expand_as(x) if options.conductance else None
        results.table(
            f"Predictions changed, of {len(x)}, by the share of channels replaced",
            rankings(model, x, found, blank),
        )
    if options.only in (None, "theta"):
        results.table(f"Paths against the rest, {half} images", thetas(model, x[:half], found[:half]))
    if options.only in (None, "steps"):
        results.table(f"steps= with a reference, {half} images", steps(model, x[:half], found[:half]))


if __name__ == "__main__":
    main()
