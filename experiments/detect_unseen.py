"""Does detection carry over to attacks that it was not fitted on, and to out-of-distribution images?"""

from dataclasses import replace

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import effpath
from experiments.attacks import Examples, logits
from experiments.protocol import CLEAN, Contest, fashion_parser, fashion_trial
from experiments.results import Results
from experiments.roc import detection

# Kindred attacks are left out together, or each would stand in for the other.
FAMILIES = {
    "FGSM and PGD": ["FGSM 0.1", "PGD 0.1", "PGD 0.03"],
    "DeepFool and CW": ["DeepFool", "CW L2"],
    "Sparse": ["Sparse"],
    "Noise 0.2": ["Noise 0.2"],
}
DETECTORS = {"Default": {}, "Paper, synapses, linear": {"measure": "overlap"}}


def strangers(model: nn.Module, clean: Examples) -> dict[str, Examples]:
    """Images from other distributions, and clean ones with faint noise that leaves their class as it was."""
    noise = torch.rand(clean.images.shape, generator=torch.Generator().manual_seed(0))
    digits = torch.tensor(load_digits().images[: len(clean), None] / 16, dtype=torch.float32)
    digits = nn.functional.pad(nn.functional.interpolate(digits, 20, mode="bilinear"), [4] * 4)
    faint = (clean.images + 0.03 * (2 * noise - 1)).clamp(0, 1)
    harmless = logits(model, faint).argmax(1) == logits(model, clean.images).argmax(1)
    return {
        "Digits": Examples(digits, -1 - np.arange(len(digits))),
        "Turned by 90°": Examples(clean.images.rot90(1, (2, 3)), clean.sources),
        "Uniform noise": Examples(noise, clean.sources),
        "Harmless noise 0.03": Examples(faint, clean.sources).where(harmless.numpy()),
    }


def main(arguments: list[str] | None = None) -> None:
    options = fashion_parser(__doc__, ["lenet", "residual"]).parse_args(arguments)
    results = Results(options.out, "unseen")
    for network in options.networks:
        trial = fashion_trial(network, options)
        attacks, others = trial.attacks, strangers(trial.model, trial.sets[CLEAN])
        trial = replace(trial, sets=trial.sets | others)
        contest = Contest(trial, trial.profile(effpath.Cumulative(0.9)), DETECTORS)

        # Each group is judged by detectors that saw every attack outside it, and by one that saw no attack.
        groups = FAMILIES | {name: [name] for name in others}
        found: dict[str, dict] = {method: {} for method in ["Default, clean only", *contest.methods]}
        clean_only = contest.scores("Default", fit_on=[])
        for group, names in groups.items():
            seen = [name for name in attacks if name not in names]
            fitted = {method: contest.scores(method, fit_on=seen) for method in contest.methods}
            for method, scores in (fitted | {"Default, clean only": clean_only}).items():
                found[method][group] = detection(scores[CLEAN], [scores[name] for name in names])
        results.detections(network, f"{network}, not fitted on", found)


if __name__ == "__main__":
    main()
