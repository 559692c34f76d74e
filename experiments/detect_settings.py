"""How do AUC and cost vary with θ, depth and variant, and how do class paths grow with the samples?"""

import time
from collections.abc import Callable

import torch
from matplotlib.figure import Figure

import effpath
from effpath import Absolute, Cumulative, Forward, Hybrid, LastLayers
from effpath.core.selection import Selection
from experiments.attacks import CORE_ATTACKS
from experiments.layers import weighted
from experiments.protocol import CLEAN, Contest, Trial, fashion_parser, fashion_trial
from experiments.results import Results
from experiments.roc import Estimate, detection

DETECTORS = {"Default": {}, "Paper": {"measure": "overlap"}}


def mean_auc(trial: Trial, classes: effpath.ClassPaths) -> dict[str, Estimate]:
    contest = Contest(trial, classes, DETECTORS, baselines=False)
    scores = {method: contest.scores(method, fit_on=trial.attacks) for method in DETECTORS}
    return {
        method: detection(s[CLEAN], [s[name] for name in trial.attacks]).auc for method, s in scores.items()
    }


def cpu_seconds(work: Callable[[], object]) -> float:
    """The least processor time of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


@torch.no_grad()
def cost(trial: Trial, select: Selection) -> float:
    """Extracting both ranks of a batch, in forward passes."""
    images = trial.sets[CLEAN].images[:256]
    extraction = cpu_seconds(lambda: effpath.extract(trial.model, images, select=select, rank=(1, 2)))
    return round(extraction / cpu_seconds(lambda: trial.model(images)), 1)


def main(arguments: list[str] | None = None) -> None:
    options = fashion_parser(__doc__, ["lenet"]).parse_args(arguments)
    results, stride = Results(options.out, "settings"), 3 if options.quick else 1
    for network in options.networks:
        trial = fashion_trial(network, options, CORE_ATTACKS)
        layers = weighted(trial.model)
        sweeps = {
            "θ": {str(theta): Cumulative(theta) for theta in (0.1, 0.3, 0.5, 0.7, 0.9, 1.0)[::stride]},
            "Last layers": {
                str(n): LastLayers(n, Cumulative(0.9)) for n in range(1, len(layers) + 1, stride)
            },
            "Variant": {
                "Absolute": Absolute(0.1),
                "Forward": Forward(1.0),
                "Hybrid": Hybrid(
                    dict.fromkeys(layers[: len(layers) // 2], Absolute(0.1)), default=Cumulative(0.9)
                ),
            },
        }
        tables = {
            sweep: {
                k: mean_auc(trial, trial.profile(s)) | {"Cost": cost(trial, s)} for k, s in settings.items()
            }
            for sweep, settings in sweeps.items()
        }

        growth = tables["Profiled images"] = {}
        for count in (100, 300, 1000, 3000, 10_000, 20_000)[: 2 if options.quick else None]:
            classes = trial.profile(Cumulative(0.9), count)
            sizes = [sum(len(classes[c].synapses(layer).source) for layer in layers) for c in classes]
            growth[str(count)] = mean_auc(trial, classes) | {"Synapses per class": sum(sizes) // len(sizes)}

        figure = Figure(figsize=(12, 5), layout="constrained")
        panels = figure.subplots(2, len(tables), sharex="col")
        for (above, below), (sweep, rows) in zip(panels.T, tables.items()):
            results.table(f"{network}: mean AUC by {sweep}", rows)
            *methods, price = next(iter(rows.values()))
            for method in methods:
                style = "o" if sweep == "Variant" else "o-"
                above.plot(list(rows), [row[method].value for row in rows.values()], style, label=method)
            above.set(ylabel="Mean AUC", ylim=(0.5, 1.02))
            above.grid(alpha=0.3)
            below.bar(list(rows), [row[price] for row in rows.values()], color="grey")
            below.set(xlabel=sweep, ylabel="Cost, in forward passes" if price == "Cost" else price)
            below.tick_params("x", labelrotation=30)
        panels[0, 0].legend()
        results.figure(network, figure)


if __name__ == "__main__":
    main()
