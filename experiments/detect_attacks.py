"""How well do paths tell attacked Fashion-MNIST images from clean ones, beside three baselines?"""

import effpath
from experiments.attacks import CORE_ATTACKS
from experiments.protocol import CLEAN, DETECTORS, Contest, fashion_parser, fashion_trial
from experiments.results import Results
from experiments.roc import detection


def main(arguments: list[str] | None = None) -> None:
    options = fashion_parser(__doc__, ["lenet", "residual"]).parse_args(arguments)
    results = Results(options.out, "attacks")
    for network in options.networks:
        trial = fashion_trial(network, options)
        results.table(f"{network}: images", {"Count": {name: len(s) for name, s in trial.sets.items()}})

        # One detector of each kind is fitted on all attacks pooled, and judged on each attack.
        contest = Contest(trial, trial.profile(effpath.Cumulative(0.9)), DETECTORS)
        groups = {name: [name] for name in trial.attacks}
        groups |= {"Mean of the first four": CORE_ATTACKS, "Mean of all": trial.attacks}
        found = {}
        for method in contest.methods:
            scores = contest.scores(method, fit_on=trial.attacks)
            found[method] = {g: detection(scores[CLEAN], [scores[n] for n in groups[g]]) for g in groups}
        results.detections(network, network, found)

        # A threshold is set on half of the clean evaluation images, and checked on the other half.
        held_out = contest.features["Default"][CLEAN][~trial.fits(CLEAN)]
        detector = contest.detectors["Default"].calibrate(held_out[::2], false_positive_rate=0.05)
        flagged = f"{detector.flag(held_out[1::2]).mean():.3f}"
        results.table(f"{network}: threshold for 5%", {"Default": {"Other clean images flagged": flagged}})


if __name__ == "__main__":
    main()
