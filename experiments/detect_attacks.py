"""How well does the detector tell attacked images from clean and from harmlessly noisy ones?"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np

from experiments import cifar, fashion
from experiments.adaptive import lower_suspicion, match_activations
from experiments.attacks import ATTACKS, correct
from experiments.baselines import NEIGHBOURS
from experiments.layers import weighted
from experiments.protocol import (
    CLEAN,
    MISTAKEN,
    NEGATIVES,
    NETWORKS,
    PATHS,
    SPLITS,
    WITH_REFERENCE,
    Contest,
    Trial,
    against_negatives,
)
from experiments.roc import advantage, detection
from experiments.tables import Results

FIVE = list(ATTACKS)
#: What the names of each part's features hold.
PARTS = {"paths": ", rank ", "circuits": ": effects' ", "neighbours": ": neighbours' "}


def five_attacks(contest: Contest, results: Results) -> None:
    """Each detector is fitted once, on all attacks pooled, and judged on each attack."""
    scores = {method: contest.scores(method, FIVE) for method in contest.features}
    groups = {name: [name] for name in FIVE} | {"Mean": FIVE}
    found = {
        method: {name: detection(*against_negatives(each, group)) for name, group in groups.items()}
        for method, each in scores.items()
    }
    results.detections("attacks", "Five attacks", found)
    ours = against_negatives(scores.pop(WITH_REFERENCE), FIVE)
    leads = {
        method: {"Mean AUC": advantage(ours, against_negatives(s, FIVE))} for method, s in scores.items()
    }
    results.table("The lead of the detector with a reference", leads)


def what_each_part_adds(contest: Contest, results: Results) -> None:
    """The detector with a reference is fitted again on the margin and each choice of its other features."""
    names = contest.detectors[WITH_REFERENCE].feature_names
    rows, whole = {}, against_negatives(contest.scores(WITH_REFERENCE, FIVE), FIVE)
    for left_out in (chosen for count in (3, 2, 1, 0) for chosen in combinations(PARTS, count)):
        used = np.array([not any(PARTS[part] in name for part in left_out) for name in names])
        scores = against_negatives(contest.scores(WITH_REFERENCE, FIVE, used), FIVE)
        rows[", ".join(["Margin", *(part for part in PARTS if part not in left_out)])] = {
            "Mean AUC": detection(*scores).auc,
            "Below the whole": advantage(whole, scores),
        }
    results.table("What each part adds", rows)


def unseen_attacks(contest: Contest, results: Results) -> None:
    """Each kind of attack is judged by detectors that were fitted on the other two, and on no attack."""
    rows = {}
    no_attack = {
        f"{method}, fitted on no attack": contest.scores(method, []) for method in (WITH_REFERENCE, PATHS)
    }
    for kind in ("FGSM", "PGD", "DeepFool"):
        unseen = [name for name in FIVE if name.startswith(kind)]
        seen = [name for name in FIVE if name not in unseen]
        scores = {method: contest.scores(method, seen) for method in (WITH_REFERENCE, PATHS, NEIGHBOURS)}
        rows[kind] = {
            m: detection(*against_negatives(s, unseen)).auc for m, s in (scores | no_attack).items()
        }
    results.table("Attacks that were not fitted on: AUC", rows)


def false_alarms(contest: Contest, results: Results) -> None:
    """A threshold for 5% is set on half of the clean evaluation images, and tried on copies of the others."""
    rows, trial = {}, contest.trial
    held_out = np.flatnonzero(~trial.fits(CLEAN))[::2]
    spent = np.concatenate([trial.fit_sources, trial.sets[CLEAN].sources[held_out]])
    for method in (WITH_REFERENCE, PATHS):
        contest.scores(method, FIVE)
        features = contest.features[method]
        detector = contest.detectors[method].calibrate(features[CLEAN][held_out], false_positive_rate=0.05)
        flags = {name: detector.flag(features[name]) for name in (*NEGATIVES, MISTAKEN)}
        rows[method] = {
            n: f"{f[~np.isin(trial.sets[n].sources, spent)].mean():.3f}" for n, f in flags.items()
        }
    results.table("Share flagged at a threshold for 5% of clean images", rows)


def adaptive_attacks(contest: Contest, results: Results, count: int, steps: int) -> None:
    """The attacker has the model, profiled images and the fitted detector. The defender saw the five attacks."""
    trial, layers = contest.trial, weighted(contest.trial.model)
    victims = trial.sets[CLEAN].where(np.flatnonzero(~trial.fits(CLEAN))[:count])
    guides = correct(trial.model, trial.images[:1000], trial.labels[:1000]).images
    attacks = {
        f"Matching the last {n} layers": match_activations(
            trial.model, victims, guides, layers[-n:], steps=steps
        )
        for n in (3, len(layers))
    }
    contest.scores(WITH_REFERENCE, FIVE)
    attacks["Lowering the detector's score"] = lower_suspicion(
        contest.detectors[WITH_REFERENCE], victims, steps=steps
    )
    success = {name: f"{len(images) / len(victims):.2f}" for name, images in attacks.items()}
    results.table("Adaptive attacks that reach their class", {"Share": success})

    worked = [name for name, images in attacks.items() if len(images)]
    for name in worked:
        contest.add(name, attacks[name])
    scores = {method: contest.scores(method, FIVE) for method in (WITH_REFERENCE, PATHS, NEIGHBOURS)}
    found = {
        m: {name: detection(*against_negatives(s, [name])) for name in worked} for m, s in scores.items()
    }
    results.detections("adaptive", "Adaptive attacks", found)


def main(arguments: list[str] | None = None) -> None:
    parser = cifar.add_options(argparse.ArgumentParser(description=__doc__), required=False)
    parser.add_argument("--network", choices=NETWORKS, default="resnet20", help="lenet is for Fashion-MNIST")
    parser.add_argument("--fashion", type=Path, default=fashion.FOLDER, help="the folder of Fashion-MNIST")
    parser.add_argument("--split", choices=SPLITS, default="report", help="choose settings on tune only")
    parser.add_argument("--judged", type=int, default=800, help="how many test images of the split to use")
    parser.add_argument("--victims", type=int, default=50, help="images to attack adaptively; 0 for none")
    parser.add_argument("--theta", type=float, default=0.5)
    parser.add_argument("--against", choices=["rest", "runner-up"], help="the class paths' contrast")
    parser.add_argument("--quick", action="store_true", help="a few images and steps, to check that it runs")
    parser.add_argument("--out", type=Path, default=Path("experiments/out"), help="folder for the results")
    options = parser.parse_args(arguments)
    if options.network != "lenet" and options.cifar is None:
        parser.error(f"--network {options.network} needs --cifar")

    trial, results = Trial.of(options), Results(options.out, f"detection-{options.network}")
    results.table("Images", {"Count": {name: len(examples) for name, examples in trial.sets.items()}})
    contest = Contest(trial, trial.detector(options.theta, options.against, options.out))
    five_attacks(contest, results)
    what_each_part_adds(contest, results)
    unseen_attacks(contest, results)
    false_alarms(contest, results)
    if options.victims:
        adaptive_attacks(contest, results, *((20, 10) if options.quick else (options.victims, 100)))


if __name__ == "__main__":
    main()
