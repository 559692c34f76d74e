"""What is left of detection when the attacker copies a clean image's activations over the last n layers?"""

from dataclasses import replace

import effpath
from experiments.adaptive import match_activations
from experiments.attacks import correct
from experiments.layers import weighted
from experiments.protocol import CLEAN, Contest, fashion_parser, fashion_trial
from experiments.results import Results
from experiments.roc import detection

DETECTORS = {"Default": {}, "Paper, synapses, linear": {"measure": "overlap"}}


def main(arguments: list[str] | None = None) -> None:
    options = fashion_parser(__doc__, ["lenet", "residual"]).parse_args(arguments)
    results = Results(options.out, "adaptive")
    for network in options.networks:
        trial = fashion_trial(network, options)
        model, clean, layers = trial.model, trial.sets[CLEAN], weighted(trial.model)

        # The attacker has the model and 2,000 of the very images that the class paths were made from.
        guides = correct(model, trial.images[:2000], trial.labels[:2000]).images
        victims, steps = clean.where(clean.sources < 1000), 8 if options.quick else 100
        adaptive = {
            f"Last {n}{', black kept' * keep_black}": match_activations(
                model, victims, guides, layers[-n:], epsilon=0.1, steps=steps, keep_black=keep_black
            )
            for keep_black in (False, True)
            for n in (1, 3, len(layers))
        }
        success = {name: f"{len(images) / len(victims):.2f}" for name, images in adaptive.items()}
        results.table(f"{network}: attacks that reach their class", {"Share": success})

        # The defender has seen the ordinary attacks only.
        ordinary = trial.attacks
        trial = replace(trial, sets=trial.sets | adaptive)
        contest = Contest(trial, trial.profile(effpath.Cumulative(0.9)), DETECTORS)
        found = {}
        for method in contest.methods:
            scores = contest.scores(method, fit_on=ordinary)
            found[method] = {
                name: detection(scores[CLEAN], [scores[name]]) for name in ["PGD 0.1", *adaptive]
            }
        results.detections(network, f"{network}, adaptive attack", found)


if __name__ == "__main__":
    main()
